"""The order of the steps, and their time limits."""

import argparse
import copy
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import platform
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from analysis.benchmark import cases, measure, results, tables
from analysis.benchmark.processes import MeasurementError, WorkerManager
from analysis.benchmark.timing import TimingSettings
from analysis.validate_gpu import steps
from analysis.validate_gpu.store import OutputStore
from ltd_jax.cli.commands import EXIT_STOPPED
from ltd_jax.errors import UserError
from ltd_jax.report import paper
from ltd_jax.study.run_spec import RunSpec

Result = dict[str, Any]

_KERNEL_TIMEOUT_SECONDS = 120
_TIMING_TIMEOUT_SECONDS = 180
_SAVE_SECONDS = 20  # Training stops this long before the time limit.
_BENCHMARK_RUN_COUNT = 9
_TIMING_SETTINGS = TimingSettings(seconds=2, check_rounds=4)
# One column uses the GPU while the other compiles, validates or saves.
_CONCURRENT_COLUMN_COUNT = 2


class GpuValidation:
    def __init__(self, flags: argparse.Namespace, config: ConfigDict, deadline: float) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        self._flags, self._config, self._deadline = flags, config, deadline
        self._columns: dict[str, list[RunSpec]] = {}
        for run in steps.plan_runs(config):
            self._columns.setdefault(run.model_spec.name, []).append(run)
        if unknown_models := self._columns.keys() - set(paper.MODELS):
            raise UserError(
                f"{min(unknown_models)} is not one of the paper's models: {', '.join(paper.MODELS)}."
            )
        settings = [
            [run.task.name, run.settings.to_flat_dict()] for runs in self._columns.values() for run in runs
        ]
        digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]
        conditions = {"--device": flags.device, "--benchmark-width": flags.benchmark_width}
        self._store = OutputStore(flags.out, conditions | {"the hash of the study's settings": digest})
        # Checkpoints are too large for --out. They stay on this machine, where a later call resumes them.
        self._scratch_directory = Path(tempfile.gettempdir(), f"ltd-jax-validation-{flags.device}-{digest}")
        self._workers = WorkerManager(self._get_remaining_seconds(), self._store.log_path)
        self._is_incomplete = False

    def run(self) -> int:
        timer = threading.Timer(self._get_remaining_seconds(), self._workers.close)
        timer.start()
        try:
            self._run_steps()
        finally:
            timer.cancel()
            self._workers.close()
        if benchmark_results := list(results.read_results(self._store.benchmark_path).values()):
            print(tables.render_tables(benchmark_results))
        failures = [name for name, result in self._store.steps.items() if result.get("error")]
        print(f"Finished runs: {len(self._store.get_archived_runs())}")
        print(f"Failed steps: {', '.join(failures) or 'none'}")
        if self._is_incomplete:
            print("The time limit was reached. The same command resumes.")
        return 1 if failures else EXIT_STOPPED if self._is_incomplete else 0

    def _run_steps(self) -> None:
        try:
            device = measure.probe_device(self._workers, self._flags.device, "auto")
        except MeasurementError as error:
            raise UserError(
                f"JAX cannot use a {self._flags.device}: {error}. --device=cpu rehearses."
            ) from None
        self._versions = {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax")}
        self._versions |= {"python": platform.python_version(), "device": device.name}
        job_count = device.core_count if device.platform == "gpu" else 1
        with ThreadPoolExecutor(job_count) as pool, tempfile.TemporaryDirectory() as workload_directory:
            try:
                wait(self._submit_kernel_checks(pool))
                # From here, all compile at once. Each is timed alone, with every other process paused.
                runner = measure.BenchmarkRunner(
                    self._workers, device, _TIMING_SETTINGS, job_count, Path(workload_directory), None
                )
                timed_steps = self._submit_benchmark(pool, runner, is_compiled=False) + self._submit_profiles(
                    pool
                )
                # torch.compile takes minutes, so Table 1 does not wait for it.
                compiled_steps = (
                    [] if self._flags.no_compile else self._submit_benchmark(pool, runner, is_compiled=True)
                )
                wait(timed_steps)
                with ThreadPoolExecutor(min(job_count, _CONCURRENT_COLUMN_COUNT)) as column_pool:
                    columns = [
                        column_pool.submit(self._train_column, model, seed)
                        for seed in range(self._flags.seeds)
                        for model in self._columns
                    ]
                    try:
                        for future in timed_steps + columns + compiled_steps:
                            future.result()
                    finally:
                        self._abort()
            finally:
                self._abort()

    def _abort(self) -> None:
        """End every process and skip every queued step, so that the thread pools can shut down."""
        self._deadline = time.monotonic()
        self._workers.close()

    def _submit_kernel_checks(self, pool: ThreadPoolExecutor) -> list[Future[None]]:
        return [
            pool.submit(
                self._run_step,
                f"kernels/{model}/bucket{index}",
                functools.partial(
                    self._call_step, model, _KERNEL_TIMEOUT_SECONDS, steps.check_kernels, index
                ),
            )
            for model, runs in self._columns.items()
            for index in range(runs[0].settings.train.buckets)
        ]

    def _submit_benchmark(
        self, pool: ThreadPoolExecutor, runner: measure.BenchmarkRunner, is_compiled: bool
    ) -> list[Future[None]]:
        def measure_case(case: cases.BenchmarkCase) -> Result:
            result = runner.measure_case(case)
            if self._get_remaining_seconds() > 0:
                results.append_result(self._store.benchmark_path, result)
            if result.error:
                raise MeasurementError(result.error)
            return {"tokens_per_second": result.tokens_per_second}

        runner = dataclasses.replace(runner, timeout=None if is_compiled else _TIMING_TIMEOUT_SECONDS)
        device, width = runner.device, self._flags.benchmark_width
        base_case = cases.BenchmarkCase(
            device.name, device.platform, device.precision, "", width, layers=2, batch_size=128
        )
        return [
            pool.submit(
                self._run_step,
                f"benchmark/{case.model}/{case.side}/{case.variant}",
                functools.partial(measure_case, case),
            )
            for case in cases.make_training_cases(
                base_case, list(self._columns), [width], [_BENCHMARK_RUN_COUNT]
            )
            if case.side != "usual" and case.is_compiled == is_compiled
        ]

    def _submit_profiles(self, pool: ThreadPoolExecutor) -> list[Future[None]]:
        return [
            pool.submit(
                self._run_step,
                f"profile/{model}",
                functools.partial(self._call_step, model, _TIMING_TIMEOUT_SECONDS, steps.profile_step),
            )
            for model in self._columns
        ]

    def _train_column(self, model: str, seed_offset: int) -> None:
        workdir, run_count = self._scratch_directory / f"{model}-seed{seed_offset}", len(self._columns[model])

        def train_column() -> Result | None:
            if (seconds := self._get_remaining_seconds() - _SAVE_SECONDS) <= 0:
                return None
            try:
                arguments = workdir, time.time() + seconds
                result = self._call_step(model, None, steps.train_column, *arguments, seed_offset=seed_offset)
            finally:
                self._store.archive_runs(workdir)
            return result if result["finished_run_count"] == run_count else None

        self._run_step(f"table/{model}/seed{seed_offset}", train_column)

    def _run_step(self, name: str, run: Callable[[], Result | None]) -> None:
        """Record the result or the failure of `run`. A step that the time limit cuts short has neither."""
        if name in self._store.steps and not (self._flags.retry and self._store.steps[name].get("error")):
            return
        start_time = time.monotonic()
        try:
            result = run() if self._get_remaining_seconds() > 0 else None
        except MeasurementError as error:
            result = {"error": str(error), "is_crash": True} if self._get_remaining_seconds() > 0 else None
        if result is None:
            self._is_incomplete = True
            return
        seconds = round(time.monotonic() - start_time, 1)
        self._store.save_step(name, result | {"seconds": seconds, "environment": self._versions})
        print(f"{name}: {result.get('error') or 'done'} ({seconds} s)", file=sys.stderr, flush=True)

    def _call_step(
        self,
        model: str,
        timeout: float | None,
        step: Callable[..., Result],
        *arguments: Any,
        seed_offset: int = 0,
    ) -> Result:
        """Call `step` in a new process, with the config of one column."""
        config = copy.deepcopy(self._config)
        config.model.name, config.seed = model, config.seed + seed_offset
        environment = measure.get_device_environment(self._flags.device)
        environment["XDG_CACHE_HOME"] = str(self._scratch_directory / "cache")
        # A kernel that hangs or crashes its process leaves no verdict, so later steps must not try it.
        checks = [
            result for name, result in list(self._store.steps.items()) if name.startswith(f"kernels/{model}/")
        ]
        if step is not steps.check_kernels and any(result.get("is_crash") for result in checks):
            environment["LTD_JAX_KERNELS"] = "none"
        request = {"function": functools.partial(step, config, *arguments), "needs_exclusive_access": True}
        return self._workers.run_request(request, environment, timeout)

    def _get_remaining_seconds(self) -> float:
        return self._deadline - time.monotonic()
