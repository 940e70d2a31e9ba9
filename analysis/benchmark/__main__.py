"""The benchmark's command line: `python -m analysis.benchmark`."""

import argparse
import functools
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

import jax

from analysis.benchmark import cases, measure, results, tables
from analysis.benchmark.cases import BenchmarkCase, DeviceInfo
from analysis.benchmark.processes import MeasurementError, WorkerManager
from analysis.benchmark.timing import TimingSettings
from ltd_jax.report.paper import MODELS


def _parse_integer(text: str, minimum: int = 1) -> int:
    if not text.isdigit() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"expected an integer of at least {minimum}, got {text!r}")
    return int(text)


def _parse_integers(text: str) -> list[int]:
    return [_parse_integer(item) for item in text.split(",") if item]


def _parse_models(text: str) -> list[str]:
    names = [name for name in text.split(",") if name]
    if unknown_names := set(names) - set(MODELS):
        raise argparse.ArgumentTypeError(f"{min(unknown_names)!r} is not one of {', '.join(MODELS)}")
    return names


def _parse_flags(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m analysis.benchmark",
        description="Compare training throughput with PyTorch. Lists are comma-separated, and may be empty.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add_flag = parser.add_argument
    add_flag("--models", type=_parse_models, default=",".join(MODELS), help="models to train")
    add_flag("--widths", type=_parse_integers, default="64,128,256,512", help="model widths")
    add_flag("--runs", type=_parse_integers, default="1,9", help="numbers of runs that train together")
    add_flag("--layers", type=_parse_integer, default=2, help="layers per model")
    add_flag("--batch-size", type=_parse_integer, default=128, help="examples per step")
    add_flag("--scan-lengths", type=_parse_integers, default="84,1024,4096", help="lengths of the scan cases")
    add_flag("--scan-width", type=_parse_integer, default=256, help="model width of the scan cases")
    add_flag("--seconds", type=float, default=5, help="timed seconds per case")
    add_flag(
        "--check-rounds",
        type=functools.partial(_parse_integer, minimum=2),
        default=8,
        help="rounds whose losses are compared; a round is one step per length bucket",
    )
    add_flag("--jobs", type=_parse_integer, default=1, help="GPU cases that compile at once; timed singly")
    add_flag("--timeout", type=float, default=900, help="seconds after which a case fails")
    add_flag("--device", choices=["auto", "cpu", "gpu"], default="auto", help="for both frameworks")
    add_flag(
        "--precision", choices=["auto", "float32", "bfloat16"], default="auto", help="for both frameworks"
    )
    add_flag("--cpu-time", action="store_true", help="time by CPU seconds, on one core of a busy machine")
    add_flag("--variants", help="measure only these variants, such as eager,torch")
    add_flag("--no-compile", action="store_true", help="skip the cases that use torch.compile")
    add_flag(
        "--torch-cache", type=Path, help="persistent cache directory for torch.compile; noted in results"
    )
    add_flag("--out", type=Path, default="runs/benchmark.csv", help="CSV file that results are appended to")
    add_flag("--resume", action="store_true", help="skip the cases that have a successful result in --out")
    return parser.parse_args(arguments)


def _select_device(workers: WorkerManager, flags: argparse.Namespace) -> DeviceInfo:
    try:
        device = measure.probe_device(workers, flags.device, flags.precision)
    except MeasurementError as error:
        raise SystemExit(f"JAX cannot use --device={flags.device}: {error}") from None
    if device.platform not in ("cpu", "gpu"):
        raise SystemExit(f"PyTorch needs a CPU or an NVIDIA GPU, not {device.platform}. Pass --device=cpu.")
    if device.platform == "cpu" and flags.jobs > 1:
        raise SystemExit(f"--jobs={flags.jobs} needs a GPU, whose host has idle cores. Pass --jobs=1.")
    if flags.cpu_time and (device.platform, device.core_count) != ("cpu", 1):
        raise SystemExit("--cpu-time needs one CPU core. Run under `taskset -c 0`, with --device=cpu.")
    return device


def _plan_cases(device: DeviceInfo, flags: argparse.Namespace) -> list[BenchmarkCase]:
    base_case = BenchmarkCase(
        device.name,
        device.platform,
        device.precision,
        cases.SCAN,
        flags.scan_width,
        flags.layers,
        flags.batch_size,
    )
    scan_cases = cases.make_scan_cases(base_case, flags.scan_lengths)
    training_cases = []
    for case in cases.make_training_cases(base_case, flags.models, flags.widths, flags.runs):
        training_cases.append(case)
        if case.side == "usual":
            training_cases.append(replace(case, side="ours", variant=cases.TORCH_VARIANT))
    unique_cases = dict.fromkeys([*scan_cases, *training_cases])
    known_variants = {case.variant for case in unique_cases}
    variants = set(flags.variants.split(",")) if flags.variants else known_variants
    if unknown_variants := variants - known_variants:
        raise SystemExit(
            f"--variants: {min(unknown_variants)!r} is not one of {', '.join(sorted(known_variants))}."
        )
    return [
        case
        for case in unique_cases
        if case.variant in variants and not (case.is_compiled and flags.no_compile)
    ]


def main(arguments: Sequence[str] | None = None) -> int:
    """Measure the cases that `arguments` select and print the tables. Returns 1 if any failed, else 0."""
    flags = _parse_flags(arguments)
    results_by_case, workers = results.read_results(flags.out), WorkerManager(flags.timeout)
    device = _select_device(workers, flags)
    planned_cases = _plan_cases(device, flags)
    completed_cases = {case for case, result in results_by_case.items() if flags.resume and not result.error}
    pending_cases = [case for case in planned_cases if case not in completed_cases]

    settings = TimingSettings(flags.seconds, flags.check_rounds, flags.cpu_time)
    with tempfile.TemporaryDirectory() as workload_directory, ThreadPoolExecutor(flags.jobs) as executor:
        runner = measure.BenchmarkRunner(
            workers, device, settings, flags.jobs, Path(workload_directory), flags.torch_cache
        )
        try:
            futures = [executor.submit(runner.measure_case, case) for case in pending_cases]
            for finished_count, future in enumerate(as_completed(futures), 1):
                result = future.result()
                results_by_case[result.case] = result
                results.append_result(flags.out, result)
                outcome = result.error or f"{result.tokens_per_second:,.0f} tokens/s"
                print(f"{finished_count}/{len(futures)} {result.case.label}: {outcome}", file=sys.stderr)
        finally:
            executor.shutdown(wait=False, cancel_futures=True)
            workers.close()

    print(
        f"{device.name}, {device.precision}, batch {flags.batch_size}, {flags.layers} layers. "
        f"Measured peak rates: {device.peak_flops_per_second / 1e9:,.0f} GFLOP/s "
        f"and {device.peak_bytes_per_second / 1e9:,.0f} GB/s.\n"
    )
    planned_results = [results_by_case[case] for case in planned_cases]
    print(tables.render_tables(planned_results))
    return int(any(result.error for result in planned_results))


if __name__ == "__main__":
    # This process only builds workloads, and must not allocate on the GPU that the workers time.
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main())
