"""Comparisons of benchmark results, and their Markdown tables."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from analysis.benchmark.cases import SCAN, TORCH_VARIANT, BenchmarkCase
from analysis.benchmark.results import BenchmarkResult

# Both frameworks get the same initial parameters and batches, so their losses differ only by rounding.
_LOSS_TOLERANCE = 0.1  # A fraction of the decrease in our loss.
_SCAN_RELATIVE_TOLERANCE = 1e-3

_COST_HEADER = ["peak MB", "compile s", "% of peak rate"]
_TRAINING_HEADER = [
    *["model", "width", "runs", "ours", "usual", "tuned", "tuned variant"],
    *["ours / usual", "ours / tuned", "losses match", *_COST_HEADER],
]
_SCAN_HEADER = [
    *["length", "batch", "width", "ours", "baseline", "baseline library"],
    *["ours / baseline", "outputs match", *_COST_HEADER],
]
_ADAPTER_HEADER = ["model", "width", "our loop", "plain loop", "ours / plain", "losses match"]
_DETAIL_HEADER = ["case", "tokens/s", "parameters", "peak MB", "compile s", "of peak rate", "idle", "note"]


def matches_baseline(ours: BenchmarkResult, baseline: BenchmarkResult) -> bool:
    """Return whether our loss decreased and `baseline` tracked it. For a scan, compare output norms."""
    step_count = min(len(ours.losses), len(baseline.losses))
    expected, actual = np.array(ours.losses[:step_count]), np.array(baseline.losses[:step_count])
    if ours.case.model == SCAN:
        return bool(np.allclose(actual, expected, rtol=_SCAN_RELATIVE_TOLERANCE))
    loss_decrease = expected[: ours.steps_per_round].mean() - expected[-ours.steps_per_round :].mean()
    return bool(np.abs(actual - expected).max() < _LOSS_TOLERANCE * loss_decrease)


def compute_speedups(results: Sequence[BenchmarkResult]) -> dict[BenchmarkCase, dict[str, float]]:
    """Return our throughput divided by PyTorch's for each training case, keyed by "usual" and "tuned".

    An unmeasured side is omitted.
    """
    return {
        ours.case: {
            side: speedup
            for side, baseline in _get_fastest_by_side(_get_baselines(ours, results)).items()
            if (speedup := _compute_speedup(ours, baseline)) is not None
        }
        for ours in _get_our_results(results)
        if ours.case.model != SCAN
    }


def render_comparison_tables(results: Sequence[BenchmarkResult]) -> dict[str, str]:
    """Return the Markdown tables "training", "scan" and "adapter". A table without results is omitted."""
    our_results = _get_our_results(results)
    training_rows = [_make_training_row(ours, results) for ours in our_results if ours.case.model != SCAN]
    scan_rows = [_make_scan_row(ours, results) for ours in our_results if ours.case.model == SCAN]
    adapter_rows = [_make_adapter_row(ours, results) for ours in _get_our_results(results, TORCH_VARIANT)]
    tables = {
        "training": (_TRAINING_HEADER, training_rows),
        "scan": (_SCAN_HEADER, scan_rows),
        "adapter": (_ADAPTER_HEADER, adapter_rows),
    }
    return {name: render_markdown_table(header, rows) for name, (header, rows) in tables.items() if rows}


def render_tables(results: Sequence[BenchmarkResult]) -> str:
    """Return the comparison tables, followed by a table of every case, as Markdown sections."""
    tables = {
        f"{name.title()}, in tokens per second": table
        for name, table in render_comparison_tables(results).items()
    }
    tables["All cases"] = render_markdown_table(_DETAIL_HEADER, map(_make_detail_row, results))
    return "\n\n".join(f"### {title}\n\n{table}" for title, table in tables.items())


def render_markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Return `header` and `rows` as a Markdown table. A "|" in a value becomes "/"."""
    return "\n".join(
        "| " + " | ".join(str(value).replace("|", "/") for value in row) + " |"
        for row in [header, ["---"] * len(header), *rows]
    )


def _get_our_results(results: Sequence[BenchmarkResult], variant: str = "default") -> list[BenchmarkResult]:
    return sorted(
        (result for result in results if (result.case.side, result.case.variant) == ("ours", variant)),
        key=lambda ours: (-ours.case.run_count, ours.case.model, ours.case.width, ours.case.seq_len),
    )


def _get_baselines(ours: BenchmarkResult, results: Sequence[BenchmarkResult]) -> list[BenchmarkResult]:
    """Return the PyTorch results on the workload of `ours`. A single run stands for sequential runs."""
    return [
        result
        for result in results
        if result.case.side != "ours"
        and not result.error
        and result.case.run_count in (1, ours.case.run_count)
        and replace(result.case, side="ours", variant=ours.case.variant, run_count=ours.case.run_count)
        == ours.case
    ]


def _get_fastest(results: Iterable[BenchmarkResult]) -> BenchmarkResult | None:
    return max(results, key=lambda result: result.tokens_per_second or 0, default=None)


def _get_fastest_by_side(baselines: Sequence[BenchmarkResult]) -> dict[str, BenchmarkResult | None]:
    """The tuned baseline is the fastest of all variants, eager included, once any tuned one is measured."""
    has_tuned = any(baseline.case.side == "tuned" for baseline in baselines)
    return {
        "usual": _get_fastest(baseline for baseline in baselines if baseline.case.side == "usual"),
        "tuned": _get_fastest(baselines) if has_tuned else None,
    }


def _compute_speedup(ours: BenchmarkResult, baseline: BenchmarkResult | None) -> float | None:
    if not (ours.tokens_per_second and baseline and baseline.tokens_per_second):
        return None
    return ours.tokens_per_second / baseline.tokens_per_second


def _make_training_row(ours: BenchmarkResult, results: Sequence[BenchmarkResult]) -> list[object]:
    case, baselines = ours.case, _get_baselines(ours, results)
    fastest = _get_fastest_by_side(baselines)
    usual, tuned = fastest["usual"], fastest["tuned"]
    tuned_variant = tuned.case.variant if tuned else "-"
    if tuned and tuned.case.run_count < case.run_count:
        tuned_variant += ", sequential"
    return [
        case.model,
        case.width,
        case.run_count,
        *map(_format_throughput, (ours, usual, tuned)),
        tuned_variant,
        _format_speedup(ours, usual),
        _format_speedup(ours, tuned),
        _format_agreement(ours, baselines),
        *_format_costs(ours, tuned),
    ]


def _make_scan_row(ours: BenchmarkResult, results: Sequence[BenchmarkResult]) -> list[object]:
    case, baselines = ours.case, _get_baselines(ours, results)
    fastest = _get_fastest(baselines)
    return [
        case.seq_len,
        case.batch_size,
        case.width,
        *map(_format_throughput, (ours, fastest)),
        fastest.case.variant if fastest else "-",
        _format_speedup(ours, fastest),
        _format_agreement(ours, baselines),
        *_format_costs(ours, fastest),
    ]


def _make_adapter_row(ours: BenchmarkResult, results: Sequence[BenchmarkResult]) -> list[object]:
    """Compare one PyTorch module in our loop and in the eager script."""
    plain = _get_fastest_by_side(_get_baselines(ours, results))["usual"]
    return [
        ours.case.model,
        ours.case.width,
        *map(_format_throughput, (ours, plain)),
        _format_speedup(ours, plain),
        _format_agreement(ours, [plain] if plain else []),
    ]


def _make_detail_row(result: BenchmarkResult) -> list[object]:
    measurements = [
        (result.param_count or None, ","),
        (result.peak_megabytes, ",.0f"),
        (result.compile_seconds, ".1f"),
        (result.peak_rate_fraction, ".1%"),
        (result.idle_fraction, ".0%"),
    ]
    formatted = ["-" if value is None else format(value, spec) for value, spec in measurements]
    return [result.case.label, _format_throughput(result), *formatted, result.error or result.note]


def _format_costs(ours: BenchmarkResult, baseline: BenchmarkResult | None) -> list[str]:
    """Return the columns of `_COST_HEADER`, each as "ours; baseline"."""
    costs = [
        (
            f"{result.peak_megabytes:,.0f}",
            f"{result.compile_seconds:.0f}",
            f"{100 * result.peak_rate_fraction:.1f}",
        )
        if result and result.peak_rate_fraction
        else ("-",) * 3
        for result in (ours, baseline)
    ]
    return ["; ".join(column) for column in zip(*costs, strict=True)]


def _format_throughput(result: BenchmarkResult | None) -> str:
    if result is None:
        return "not measured"
    return "failed" if result.error else f"{result.tokens_per_second:,.0f}"


def _format_speedup(ours: BenchmarkResult, baseline: BenchmarkResult | None) -> str:
    if (speedup := _compute_speedup(ours, baseline)) is None:
        return "-"
    return f"{speedup:.2f}x" if speedup >= 1 else f"**{speedup:.2f}x**"


def _format_agreement(ours: BenchmarkResult, baselines: Sequence[BenchmarkResult]) -> str:
    if ours.error or not baselines:
        return "-"
    mismatched_variants = dict.fromkeys(
        baseline.case.variant for baseline in baselines if not matches_baseline(ours, baseline)
    )
    return f"NO: {', '.join(mismatched_variants)}" if mismatched_variants else "yes"
