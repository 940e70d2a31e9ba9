"""The PyTorch baselines: a typical eager training script, and its tuned variants."""

import contextlib
import multiprocessing
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from analysis.benchmark import meters, torch_models
from analysis.benchmark.cases import BenchmarkCase
from analysis.benchmark.timing import LossFetcher, Timing, TimingSettings, merge_concurrent_timings, time_job
from analysis.benchmark.torch_models import Tokens
from ltd_jax.tasks.vocabulary import PAD

_ADAM_BETAS = (0.9, 0.98)
_CAPTURE_WARMUP_ROUND_COUNT = 3

type Loss = Float[Tensor, ""]
type TrainStep = Callable[[Tokens], Loss]


def get_torch_device(platform: str) -> str:
    """Return PyTorch's name for JAX's `platform`."""
    return "cuda" if platform == "gpu" else "cpu"


def get_peak_bytes(platform: str) -> int:
    """Return this process's peak memory on the device of `platform`."""
    # Reserved, because the memory of a CUDA graph does not count as allocated.
    return torch.cuda.max_memory_reserved() if platform == "gpu" else meters.get_peak_resident_bytes()


def _compute_summed_loss(model: torch.nn.Module, tokens: Tokens) -> Loss:
    logits = model(tokens[:, :-1]).flatten(0, 1).float()
    return functional.cross_entropy(logits, tokens[:, 1:].flatten(), ignore_index=PAD, reduction="sum")


class _TorchRun:
    """The model, optimizer and batches of run `run_index` in the arrays that `Workload.save` wrote."""

    def __init__(self, case: BenchmarkCase, workload: Mapping[str, Any], run_index: int) -> None:
        self._case, self._device, is_tuned = case, get_torch_device(case.platform), case.side == "tuned"
        jax_params = {
            key.partition(":")[2]: workload[key] for key in workload if key.startswith(f"{run_index}:")
        }
        model = torch_models.build_torch_model(case.model, case.layers, jax_params, case.platform)
        self._model = model.to(self._device)
        params_by_name = {
            name: param for name, param in self._model.named_parameters() if param.requires_grad
        }
        self.params = list(params_by_name.values())
        params_by_decay: dict[bool, list[Tensor]] = {True: [], False: []}
        for name, param in params_by_name.items():
            params_by_decay[param.ndim > 1 and not name.endswith("A_log")].append(param)
        learning_rate, weight_decay, self._clip_norm, self._batch_tokens = (
            float(workload[key][run_index])
            for key in ("learning_rate", "weight_decay", "clip_norm", "batch_tokens")
        )
        self._optimizer = torch.optim.AdamW(
            [
                {"params": params, "weight_decay": weight_decay * is_decayed}
                for is_decayed, params in params_by_decay.items()
            ],
            lr=learning_rate,
            betas=_ADAM_BETAS,
            fused=is_tuned or None,
            capturable=case.uses_cuda_graphs,
        )
        self._compute_loss = (
            torch.compile(_compute_summed_loss, dynamic=False) if case.is_compiled else _compute_summed_loss
        )

        bucket_seq_lens = workload["bucket_seq_lens"].tolist()
        bucket_count = len(bucket_seq_lens)
        self._batches = [
            torch.tensor(tokens[run_index, :, : bucket_seq_lens[step % bucket_count]], dtype=torch.long)
            for step, tokens in enumerate(workload["tokens"])
        ]
        if is_tuned:
            self._batches = [batch.to(self._device) for batch in self._batches]
        # One stream per run lets the kernels of several runs overlap.
        self.stream = torch.cuda.Stream() if is_tuned and self._device == "cuda" else None
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream())
        self._train_steps: list[TrainStep] = (
            self._capture_graphs(bucket_count) if case.uses_cuda_graphs else [self._train_step]
        )

    def dispatch_step(self, step: int) -> Loss:
        tokens = self._batches[step % len(self._batches)]
        train_step = self._train_steps[step % len(self._train_steps)]
        with self._use_stream():
            return train_step(tokens.to(self._device, non_blocking=True))

    def _use_stream(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext()

    def _train_step(self, tokens: Tokens) -> Loss:
        self._optimizer.zero_grad(set_to_none=True)
        is_mixed_precision, can_cache = self._case.precision == "bfloat16", not self._case.uses_cuda_graphs
        losses = []
        for microbatch in tokens.split(self._case.microbatch_size):
            with torch.autocast(
                self._device, torch.bfloat16, enabled=is_mixed_precision, cache_enabled=can_cache
            ):
                loss = self._compute_loss(self._model, microbatch) / self._batch_tokens
            loss.backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(self.params, self._clip_norm)
        self._optimizer.step()
        return sum(losses[1:], losses[0])

    def _capture_graphs(self, bucket_count: int) -> list[TrainStep]:
        """Capture one CUDA graph per bucket, and then revert the warm-up steps that capturing requires."""
        with self._use_stream():
            initial_params = [param.detach().clone() for param in self.params]
            bucket_batches = self._batches[:bucket_count]
            for tokens in bucket_batches * _CAPTURE_WARMUP_ROUND_COUNT:
                self._train_step(tokens)
            memory_pool = torch.cuda.graph_pool_handle()
            train_steps = [self._capture_graph(tokens.clone(), memory_pool) for tokens in bucket_batches]
            for param, initial_param in zip(self.params, initial_params, strict=True):
                param.detach().copy_(initial_param)
                for state_tensor in self._optimizer.state[param].values():
                    state_tensor.zero_()
        return train_steps

    def _capture_graph(self, input_buffer: Tokens, memory_pool: Any) -> TrainStep:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory_pool, stream=self.stream):
            loss = self._train_step(input_buffer)

        def replay_graph(tokens: Tokens) -> Loss:
            input_buffer.copy_(tokens)
            graph.replay()
            return loss.clone()

        return replay_graph


class _TorchJob:
    """Runs whose steps are interleaved in one process."""

    def __init__(self, case: BenchmarkCase, workload: Mapping[str, Any], run_indices: range) -> None:
        self._runs = [_TorchRun(case, workload, run_index) for run_index in run_indices]
        self._is_gpu = case.platform == "gpu"
        self.steps_per_round = len(workload["bucket_seq_lens"])
        self.param_count = sum(map(torch.numel, self._runs[0].params))

    def dispatch_steps(self, start_step: int, stop_step: int) -> LossFetcher:
        losses = [[run.dispatch_step(step) for run in self._runs][0] for step in range(start_step, stop_step)]
        streams = [run.stream or torch.cuda.current_stream() for run in self._runs if self._is_gpu]
        end_events = [stream.record_event() for stream in streams]

        def fetch_losses() -> list[float]:
            for event in end_events:
                event.synchronize()
            return torch.stack(losses).tolist()

        return fetch_losses


def time_training(
    case: BenchmarkCase, run_count: int, core_count: int, settings: TimingSettings, workload_path: Path
) -> Timing:
    """Time `run_count` concurrent runs of the workload saved at `workload_path`.

    On a GPU, one process trains all runs. On a CPU, each run has a process and an equal part of `core_count`.
    """
    if case.platform == "gpu" or run_count == 1:
        return _time_runs(case, range(run_count), core_count, settings, workload_path)
    context, thread_count = multiprocessing.get_context("spawn"), core_count // run_count
    with context.Manager() as manager, ProcessPoolExecutor(run_count, context) as executor:
        barrier = manager.Barrier(run_count)
        futures = [
            executor.submit(
                _time_runs, case, range(index, index + 1), thread_count, settings, workload_path, barrier
            )
            for index in range(run_count)
        ]
        return merge_concurrent_timings([future.result() for future in futures])


def _time_runs(
    case: BenchmarkCase,
    run_indices: range,
    thread_count: int,
    settings: TimingSettings,
    workload_path: Path,
    barrier: threading.Barrier | None = None,
) -> Timing:
    torch.set_num_threads(thread_count)
    if case.platform == "gpu":
        torch.set_float32_matmul_precision("high")  # Matches JAX's default.
    if case.side == "tuned":
        torch.set_flush_denormal(True)
        torch.backends.cudnn.benchmark = True
    if case.is_compiled:
        # Beyond its recompilation limit, torch.compile silently falls back to eager execution.
        torch.compiler.config.recompile_limit = 256
    workload = dict(np.load(workload_path))
    timing = time_job(
        lambda: _TorchJob(case, workload, run_indices), len(run_indices), case.platform, settings, barrier
    )
    timing.peak_bytes = get_peak_bytes(case.platform)
    timing.note = torch_models.select_mamba_library(case.platform) if case.model == "mamba" else ""
    return timing
