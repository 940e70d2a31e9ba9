"""The generated tables and summaries of docs/speed.md."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from analysis.benchmark import tables
from analysis.benchmark.cases import BenchmarkCase
from analysis.benchmark.results import read_results

# Our throughput divided by each PyTorch baseline's.
type Speedups = Mapping[BenchmarkCase, Mapping[str, float]]

_SUMMARY_RUN_COUNT = 9
_SUMMARY_MODELS = {"mamba": "Mamba", "transformer": "the Transformer", "lstm": "the LSTM"}
# Model, baseline and minimum speedup.
_CPU_TARGETS = [
    *((model, "tuned", 1) for model in ("lstm", "lstm_attention", "transformer", "transformer_nope")),
    ("mamba", "usual", 8),
    ("mamba", "tuned", 8),
]


def create_blocks(timings_directory: Path) -> dict[str, pd.DataFrame | str]:
    """The tables of each benchmark file in `timings_directory`, and the summaries of cpu.csv."""
    results = {path.stem: list(read_results(path).values()) for path in timings_directory.glob("*.csv")}
    blocks: dict[str, pd.DataFrame | str] = {
        f"{device} {name}": table
        for device, device_results in results.items()
        for name, table in tables.render_comparison_tables(device_results).items()
    }
    speedups = tables.compute_speedups(results["cpu"])
    return blocks | {"cpu summary": _summarize_speedups(speedups), "cpu targets": _check_targets(speedups)}


def _summarize_speedups(speedups: Speedups) -> str:
    tuned_speedups = {
        (case.model, case.width): ratios["tuned"]
        for case, ratios in speedups.items()
        if case.run_count == _SUMMARY_RUN_COUNT and "tuned" in ratios
    }

    def describe_width(width: int) -> str:
        *others, last = (
            f"{tuned_speedups[model, width]:.1f}x for {name}" for model, name in _SUMMARY_MODELS.items()
        )
        return f"{', '.join(others)} and {last}"

    return (
        f"With {_SUMMARY_RUN_COUNT} runs at width 64, training throughput relative to tuned PyTorch is "
        f"{describe_width(64)}. At width 256 it is {describe_width(256)}."
    )


def _check_targets(speedups: Speedups) -> pd.DataFrame:
    rows = []
    for model, baseline, min_speedup in _CPU_TARGETS:
        cases = [case for case, ratios in speedups.items() if case.model == model and baseline in ratios]
        missed = sorted(
            (case.width, case.run_count) for case in cases if speedups[case][baseline] < min_speedup
        )
        rows.append(
            {
                "model": model,
                "target": f"{min_speedup}x {baseline}",
                "met": f"{len(cases) - len(missed)} of {len(cases)}",
                "missed": ", ".join(f"{width} × {run_count}" for width, run_count in missed),
            }
        )
    return pd.DataFrame(rows)
