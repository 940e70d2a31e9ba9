"""Our side of the benchmark: the product's compiled step, dispatched as a study dispatches it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax

from analysis.benchmark import meters
from analysis.benchmark.cases import TORCH_VARIANT, BenchmarkCase
from analysis.benchmark.timing import LossFetcher, Timing, TimingSettings, merge_concurrent_timings, time_job
from analysis.benchmark.workload import Workload, build_workload
from ltd_jax.data.pipeline import load_chunk
from ltd_jax.models.adapters.flat_model import FlatModel, FlatParams
from ltd_jax.models.registry import load_model_spec
from ltd_jax.runtime import devices
from ltd_jax.training.compilation import fetch_replicated, get_compiled_train_step
from ltd_jax.training.optimizer import create_train_state
from ltd_jax.training.train_state import TrainState
from ltd_jax.training.train_step import Hyperparameters


class GroupJob:
    """A `timing.Job` for the runs `run_indices` of `workload`, starting from `states`."""

    def __init__(self, workload: Workload, run_indices: slice, states: list[TrainState]) -> None:
        config = workload.static_config
        self.steps_per_round, self.param_count = len(config.bucket_seq_lens), config.model.param_count
        self._samplers = workload.run_batches[run_indices]
        self._hyperparameters = Hyperparameters.stack(workload.hyperparameters[run_indices])
        self._train_step = get_compiled_train_step(config, len(self._samplers), jax.local_devices()[:1])
        self._train_step.compile()
        self._state = self._train_step.put_state(states[run_indices])

    def dispatch_steps(self, start_step: int, stop_step: int) -> LossFetcher:
        pending_losses, max_steps = [], self._train_step.max_chunk_steps
        for step in range(start_step, stop_step, max_steps):
            chunk = load_chunk(self._samplers, step, min(stop_step, step + max_steps))
            self._state, losses = self._train_step.dispatch_chunk(self._state, self._hyperparameters, chunk)
            pending_losses.append((losses, len(chunk.tokens)))
        return lambda: [
            float(loss) for losses, count in pending_losses for loss in fetch_replicated(losses)[:count, 0]
        ]


def time_training(case: BenchmarkCase, run_count: int, settings: TimingSettings) -> Timing:
    """An accelerator trains all the runs as one group. A CPU trains each on a thread of its own."""
    devices.configure_jax()
    workload = build_workload(case, run_count)
    model, optimizer = workload.static_config.model, workload.static_config.optimizer
    run_params = [
        model.init_flat_params(hyperparameters.seed) for hyperparameters in workload.hyperparameters
    ]
    if case.variant == TORCH_VARIANT:
        model, run_params = create_torch_twin(model, run_params, case.platform)
        workload = replace(workload, static_config=replace(workload.static_config, model=model))
    states = [create_train_state(optimizer, model, flat_params) for flat_params in run_params]
    group_size = 1 if case.platform == "cpu" else run_count
    barrier = threading.Barrier(run_count // group_size)

    def time_group(first_run: int) -> Timing:
        run_indices = slice(first_run, first_run + group_size)
        return time_job(
            lambda: GroupJob(workload, run_indices, states), group_size, case.platform, settings, barrier
        )

    with ThreadPoolExecutor(barrier.parties) as pool:
        timing = merge_concurrent_timings(list(pool.map(time_group, range(0, run_count, group_size))))
    timing.peak_bytes = get_peak_bytes(case.platform)
    return timing


def create_torch_twin(
    model: FlatModel, run_params: list[FlatParams], platform: str
) -> tuple[FlatModel, list[FlatParams]]:
    """Return the PyTorch equivalent of the built-in `model`, and `run_params` converted for it."""
    from analysis.benchmark import torch_models

    options = ("architecture", model.spec.name), ("platform", platform)
    twin = FlatModel(load_model_spec(torch_models.Twin), replace(model.settings, options=options))

    def convert_params(flat_params: FlatParams) -> FlatParams:
        params = model.unflatten_params(flat_params)
        module = torch_models.build_torch_model(model.spec.name, model.settings.layers, params, platform)
        return twin.flatten_params({name: tensor.numpy() for name, tensor in module.state_dict().items()})

    return twin, list(map(convert_params, run_params))


def get_peak_bytes(platform: str) -> int:
    if platform == "cpu":
        return meters.get_peak_resident_bytes()
    return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
