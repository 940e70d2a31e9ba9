"""The worker process of one measurement, which therefore starts cold and fails in isolation.

Imports are deferred, so that a worker loads only the framework that it measures.
"""

import dataclasses
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from analysis.benchmark import timing
from analysis.benchmark.cases import SCAN, BenchmarkCase
from analysis.benchmark.timing import Timing, TimingSettings

READY = "ready"


def _time_case(case: BenchmarkCase, settings: TimingSettings, core_count: int, workload_path: Path) -> Timing:
    if case.model == SCAN:
        from analysis.benchmark import scans

        return (scans.time_jax_scan if case.side == "ours" else scans.time_torch_scan)(case, settings)
    run_count = case.get_concurrent_run_count(core_count)
    if case.side == "ours":
        from analysis.benchmark import ours

        return ours.time_training(case, run_count, settings)
    from analysis.benchmark import torch_training

    return torch_training.time_training(case, run_count, core_count, settings, workload_path)


def _handle_request(request: dict[str, Any]) -> Any:
    """Call the request's "function", time its "case", or else probe the device at its "precision"."""
    if "function" in request:
        return request["function"]()
    if "case" in request:
        return _time_case(
            request["case"], request["settings"], request["core_count"], request["workload_path"]
        )
    from analysis.benchmark import probe

    return probe.measure_device(request["precision"])


def main() -> None:
    """Respond to one request on the connection whose file descriptor is the first argument."""
    connection = Connection(int(sys.argv[1]))
    request = connection.recv()

    def wait_for_exclusive_access() -> float:
        connection.send(READY)
        return float(connection.recv())

    if request.get("needs_exclusive_access"):
        timing.wait_for_exclusive_access = wait_for_exclusive_access
    response = _handle_request(request)
    connection.send(dataclasses.asdict(response) if dataclasses.is_dataclass(response) else response)


if __name__ == "__main__":
    main()
