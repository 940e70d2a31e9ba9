"""The one training loop.

`Trainer.train` dispatches a chunk of steps at a time. `Trainer.process_chunk` runs on a second thread, and
fetches each chunk's losses, validates and saves. Chunk boundaries depend on timing, and change no result.
"""

import functools
import math
import operator
import time
from collections.abc import Sequence

import jax
import numpy as np

from ltd_jax.data.batches import BatchSampler
from ltd_jax.data.curriculum import create_curriculum
from ltd_jax.data.pipeline import BatchPipeline
from ltd_jax.evaluation.evaluator import Evaluator
from ltd_jax.runtime import distributed, files
from ltd_jax.training import checkpointing, early_stopping, tensorboard
from ltd_jax.training.chunk_processor import AsyncChunkProcessor, PendingChunk
from ltd_jax.training.compilation import CompiledTrainStep, fetch_replicated
from ltd_jax.training.monitor import Monitor, ProgressEvent
from ltd_jax.training.run_context import RunContext
from ltd_jax.training.train_step import Hyperparameters
from ltd_jax.workdir import layout
from ltd_jax.workdir.validation import get_best_metrics

_TARGET_CHUNK_SECONDS = 1.0
_CHECKPOINT_INTERVAL_SECONDS = 30.0


class Trainer:
    """Trains a group of runs that are at the same step and share `train_step`.

    It saves every `checkpoint_every` steps or, if that is None, every 30 seconds.
    """

    def __init__(
        self,
        train_step: CompiledTrainStep,
        runs: Sequence[RunContext],
        evaluator: Evaluator,
        monitor: Monitor,
        checkpoint_every: int | None,
    ) -> None:
        self.runs = runs
        self._train_step, self._evaluator, self._monitor = train_step, evaluator, monitor
        self._checkpoint_every = checkpoint_every
        self._validation_steps = runs[0].settings.train.validation_steps
        self._run_names = tuple(run.directory.name for run in runs)
        self._last_report_time = time.monotonic()
        self._timed_token_counts, self._timed_seconds = np.zeros(len(runs)), 0.0

    def train(self, target_step: int) -> None:
        """Train until `target_step`, the end of every run or a stop request, and then save."""
        step = self.runs[0].checkpoint.step
        self._monitor.report_progress(
            ProgressEvent(self._run_names, step=step, saved_step=step, has_unsaved_steps=True)
        )
        pipeline = self._create_pipeline(step, target_step)
        state = self._train_step.put_state([run.checkpoint.state for run in self.runs])
        steps_per_chunk, last_save_time, previous_losses, is_last = 1, time.monotonic(), None, False

        with AsyncChunkProcessor(self.process_chunk) as processor:
            while not is_last:
                start_time = time.monotonic()
                # Hosts receive a signal at different steps and run at different speeds, so they agree first.
                should_stop, is_save_overdue, have_all_ended, negated_steps = distributed.all_reduce_max(
                    self._monitor.should_stop(),
                    start_time - last_save_time > _CHECKPOINT_INTERVAL_SECONDS,
                    all(run.has_ended(step) for run in self.runs),
                    -steps_per_chunk,
                )
                if have_all_ended:
                    break
                steps_per_chunk = 1 if should_stop else -negated_steps

                chunk = pipeline.read_chunk(min(step + steps_per_chunk, self._get_next_boundary(step)))
                hyperparameters = Hyperparameters.stack([run.get_hyperparameters() for run in self.runs])
                state, losses = self._train_step.dispatch_chunk(state, hyperparameters, chunk)
                step = chunk.stop_step
                is_last = bool(should_stop) or step == target_step
                should_validate = step in self._validation_steps
                # A stop never waits for more than two chunks, and no step runs during an untimed wait.
                jax.block_until_ready(losses if should_validate or is_last else previous_losses)
                seconds, token_counts = time.monotonic() - start_time, chunk.token_counts.sum(axis=0)
                if previous_losses is not None:  # The first chunk includes compilation.
                    self._timed_token_counts += token_counts
                    self._timed_seconds += seconds
                previous_losses = losses
                if step - chunk.start_step == steps_per_chunk:
                    steps_per_chunk = self._resize_chunk(steps_per_chunk, seconds)

                is_save_due = (
                    step % self._checkpoint_every == 0 if self._checkpoint_every else is_save_overdue
                )
                should_save = bool(is_save_due) or is_last
                last_save_time = start_time if should_save else last_save_time
                processor.submit_chunk(
                    PendingChunk(
                        start_step=chunk.start_step,
                        stop_step=step,
                        token_counts=token_counts.tolist(),
                        losses=losses,
                        snapshot=self._train_step.copy_on_device(state)
                        if should_validate or should_save
                        else None,
                        should_validate=should_validate,
                        should_save=should_save,
                        is_last=is_last,
                    )
                )
                if should_validate:
                    self._synchronize_early_stopping(step, processor)

    def get_throughputs(self) -> list[float | None]:
        """Each run's tokens per second in `train`, without compilation or waits for validation and saving.

        They are None until `train` has taken two steps.
        """
        seconds = self._timed_seconds
        return [count / seconds if seconds else None for count in self._timed_token_counts.tolist()]

    def process_chunk(self, chunk: PendingChunk) -> None:
        """Bring each active run's checkpoint to the end of `chunk`, and validate and save it if due."""
        losses, state = fetch_replicated((chunk.losses, chunk.snapshot))
        losses = losses[: chunk.stop_step - chunk.start_step]
        active_runs = {
            index: run for index, run in enumerate(self.runs) if not run.has_ended(chunk.start_step)
        }
        for index, run in active_runs.items():
            run.checkpoint.step = chunk.stop_step
            run.checkpoint.token_count += chunk.token_counts[index]
            run.checkpoint.recent_losses += losses[:, index].tolist()
            if state is not None:
                run.checkpoint.state = jax.tree.map(operator.itemgetter(index), state)
            if chunk.should_validate:
                self._validate_run(run)
        if state is not None and distributed.is_primary_process():
            files.map_parallel(functools.partial(self._save_run, chunk), active_runs.values())
        self._report_chunk(chunk, losses[-1].tolist())

    def _create_pipeline(self, start_step: int, stop_step: int) -> BatchPipeline:
        config = self._train_step.config
        samplers = [
            BatchSampler(
                run.data.train,
                config.bucket_seq_lens,
                config.batch_size,
                run.settings.seed,
                create_curriculum(run.settings),
            )
            for run in self.runs
        ]
        return BatchPipeline(samplers, start_step, stop_step, self._train_step.max_chunk_steps)

    def _get_next_boundary(self, step: int) -> int:
        """The first step after `step` at which a validation or a scheduled checkpoint is due."""
        boundary_steps = [next(boundary for boundary in self._validation_steps if boundary > step)]
        if self._checkpoint_every:
            boundary_steps.append((step // self._checkpoint_every + 1) * self._checkpoint_every)
        return min(boundary_steps)

    def _resize_chunk(self, step_count: int, seconds: float) -> int:
        """The step count that would take `_TARGET_CHUNK_SECONDS`, within a factor of 2 of `step_count`."""
        max_steps = min(2 * step_count, self._train_step.max_chunk_steps)
        return int(np.clip(step_count * _TARGET_CHUNK_SECONDS / seconds, max(1, step_count // 2), max_steps))

    def _synchronize_early_stopping(self, step: int, processor: AsyncChunkProcessor) -> None:
        """The next learning rate may depend on the validation at `step`, which only one process runs."""
        if any(early_stopping.can_start_decay(run.settings.train, step) for run in self.runs):
            processor.wait_until_idle()
            for run in self.runs:
                decay_start_step = run.checkpoint.decay_start_step if distributed.is_primary_process() else 0
                [run.checkpoint.decay_start_step] = distributed.all_reduce_max(decay_start_step)

    def _validate_run(self, run: RunContext) -> None:
        """Divergence is detected here and not per chunk, so that it never depends on chunk boundaries."""
        checkpoint = run.checkpoint
        flat_params, train_loss = checkpoint.state.flat_params, float(np.mean(checkpoint.recent_losses))
        checkpoint.recent_losses = []
        checkpoint.has_diverged = not (math.isfinite(train_loss) and np.isfinite(flat_params).all())
        if checkpoint.has_diverged or not distributed.is_primary_process():
            return
        accuracy, loss = self._evaluator.compute_validation_metrics(run.data.validation, flat_params)
        metrics = {
            "step": checkpoint.step,
            "train_loss": train_loss,
            "validation_accuracy": accuracy if math.isfinite(accuracy) else None,
            "validation_loss": loss if math.isfinite(loss) else None,
        }
        checkpoint.metrics.append(metrics)
        if get_best_metrics(checkpoint.metrics) is metrics:
            checkpoint.best_params = flat_params
        checkpoint.decay_start_step = early_stopping.update_decay_start(
            run.settings.train, checkpoint.decay_start_step, checkpoint.step, accuracy
        )

    def _save_run(self, chunk: PendingChunk, run: RunContext) -> None:
        checkpoint, names, has_ended = run.checkpoint, (run.directory.name,), run.has_ended(chunk.stop_step)
        # Metrics come first: a run that resumes from the checkpoint does not repeat this validation.
        if chunk.should_validate and not checkpoint.has_diverged:
            metrics = checkpoint.metrics[-1]
            tensorboard.write_metrics(run.directory / layout.TENSORBOARD_DIRECTORY, metrics)
            self._monitor.report_progress(ProgressEvent(names, accuracy=metrics["validation_accuracy"]))
        if chunk.should_save or has_ended:
            directory, will_continue = (
                run.directory / layout.CHECKPOINTS_DIRECTORY,
                not (chunk.is_last or has_ended),
            )
            checkpointing.save_checkpoint(directory, checkpoint)
            self._monitor.report_progress(
                ProgressEvent(names, saved_step=checkpoint.step, has_unsaved_steps=will_continue)
            )
            checkpointing.prune_checkpoints(directory, checkpoint.step)

    def _report_chunk(self, chunk: PendingChunk, last_losses: list[float]) -> None:
        finite_losses = [loss for loss in last_losses if math.isfinite(loss)]
        previous_time, self._last_report_time = self._last_report_time, time.monotonic()
        self._monitor.report_progress(
            ProgressEvent(
                self._run_names,
                step=chunk.stop_step,
                token_count=sum(chunk.token_counts),
                seconds=self._last_report_time - previous_time,
                loss=sum(finite_losses) / len(finite_losses) if finite_losses else math.nan,
            )
        )
