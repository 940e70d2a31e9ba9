"""A text model's completions so far, so that a repeated or resumed diagnosis does not pay for them again."""

import functools
import hashlib
import logging
import time
from typing import Self

from etils import epath

from ltd_jax.errors import UserError
from ltd_jax.evaluation.prompt_format import PromptFormat
from ltd_jax.evaluation.text_models import TextModel
from ltd_jax.runtime import files, signals
from ltd_jax.runtime.saved_work import SavedWork
from ltd_jax.tasks.registry import Task
from ltd_jax.workdir import layout

logger = logging.getLogger(__name__)

_SAVE_INTERVAL_SECONDS = 10.0
_VERIFICATION_COUNT = 16
_MIN_AGREEMENT = 0.75  # Batching changes a model's rounding, and with it a few completions.


class CompletionCache:
    """A context that calls `model` for new prompts, logs its progress, and saves on exit.

    A function has no signature, so stored completions are used only if the model repeats a sample of them.
    """

    def __init__(
        self,
        run_directory: epath.Path,
        model: TextModel,
        task: Task,
        prompt_format: PromptFormat,
        saved_work: SavedWork,
    ) -> None:
        self._run_directory, self._path = run_directory, run_directory / layout.COMPLETIONS_FILE
        self._complete_prompts = functools.partial(
            model.complete_prompts, task=task, prompt_format=prompt_format
        )
        self._key = hashlib.sha256(
            (model.signature + prompt_format.render_prompt("1a12")).encode()
        ).hexdigest()
        self._has_signature, self._saved_work = bool(model.signature), saved_work
        self._completions: dict[str, str] = {}
        self._saved_count, self._last_save_time = 0, time.monotonic()

    def generate(self, prompts: list[str]) -> list[str]:
        if new_prompts := [prompt for prompt in prompts if prompt not in self._completions]:
            for prompt, completion in self._complete_prompts(new_prompts):
                self._completions[prompt] = completion
                self._save_if_due(len(prompt))
        return [self._completions[prompt] for prompt in prompts]

    def __enter__(self) -> Self:
        if not self._path.exists():
            return self
        with layout.wrap_schema_errors(self._path):
            content = files.read_json(self._path)
            stored = {str(prompt): str(text) for prompt, text in content["completions"].items()}
            has_same_key = content["key"] == self._key
        run_name = self._run_directory.name
        if self._has_signature and not has_same_key and layout.is_finished(self._run_directory):
            raise UserError(
                f"{self._run_directory} holds the results of other weights or another prompt format. "
                "Give another --name or --out."
            )
        if has_same_key and self._is_reproducible(stored):
            self._completions, self._saved_count = stored, len(stored)
            logger.info("Resuming %s with %s stored completions.", run_name, f"{len(stored):,}")
        else:
            logger.warning("%s no longer gives its stored completions, so it starts again.", run_name)
        return self

    def __exit__(self, *_: object) -> None:
        self._save_completions()

    def _is_reproducible(self, stored: dict[str, str]) -> bool:
        prompts = list(stored)[:: max(1, len(stored) // _VERIFICATION_COUNT)][:_VERIFICATION_COUNT]
        repeated_count = sum(stored[prompt] == text for prompt, text in self._complete_prompts(prompts))
        return repeated_count >= _MIN_AGREEMENT * len(prompts)

    def _save_if_due(self, prompt_length: int) -> None:
        if time.monotonic() - self._last_save_time > _SAVE_INTERVAL_SECONDS:
            self._save_completions()
            counts = f"{len(self._completions):,}", f"{prompt_length:,}"
            logger.info("%s: %s prompts completed, now at %s characters", self._run_directory.name, *counts)

    def _save_completions(self) -> None:
        if len(self._completions) > self._saved_count:
            with signals.delay_exit():
                files.write_json(self._path, {"key": self._key, "completions": self._completions})
            self._saved_count = len(self._completions)
            self._saved_work.note = f"Saved: {self._saved_count:,} completions of {self._run_directory.name}."
        self._last_save_time = time.monotonic()
