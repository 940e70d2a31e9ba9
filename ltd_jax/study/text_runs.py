"""Scoring and diagnosing a model that only generates text, as runs of a workdir."""

import dataclasses
import functools
import logging
from typing import Any

import numpy as np
from etils import epath

from ltd_jax.config.parsing import StudyConfig, validate_value
from ltd_jax.config.schema import REGIONS, DataSettings
from ltd_jax.diagnosis.caps import get_full_caps
from ltd_jax.diagnosis.causes import diagnose_subject
from ltd_jax.diagnosis.subject import ProbeUnavailableError
from ltd_jax.diagnosis.text_subject import TextSubject
from ltd_jax.errors import UserError
from ltd_jax.evaluation.external_scoring import score_completions
from ltd_jax.evaluation.prompt_format import PromptFormat
from ltd_jax.evaluation.text_models import FunctionModel, TextModel, TextOptions
from ltd_jax.report.results import Results
from ltd_jax.runtime import files
from ltd_jax.runtime.saved_work import SavedWork
from ltd_jax.study import datasets, external_runs
from ltd_jax.study.completion_cache import CompletionCache
from ltd_jax.study.reporting import write_reports
from ltd_jax.study.selection import resolve_components
from ltd_jax.study.token_notes import describe_token_counts
from ltd_jax.tasks import splits, vocabulary
from ltd_jax.tasks.examples import Examples
from ltd_jax.tasks.registry import Task
from ltd_jax.tasks.user_tasks import get_task
from ltd_jax.workdir import access, layout
from ltd_jax.workdir.diagnosis import Caps, write_diagnosis

logger = logging.getLogger(__name__)

_TEST_BUDGET_FRACTION = 0.25
_MAX_BUDGETED_TEST_SIZE = 1_000  # So that raising the default budget extends a run, on the same test set.


def add_text_runs(
    model: Any,
    config: StudyConfig,
    out: epath.PathLike,
    name: str | None,
    seed: int,
    cap_overrides: tuple[int | None, ...],
    options: TextOptions,
    saved_work: SavedWork,
) -> Results:
    """See `api.diagnose`. There is one run for each of `config`'s tasks."""
    [seed] = validate_value("seed", [seed])
    workdir, settings = files.resolve_path(out), datasets.get_data_settings(config)
    tasks, caps = resolve_components(config.tasks, "task", get_task), get_full_caps(settings, *cap_overrides)
    text_model = _load_text_model(model, options)
    runner = _TextRunner(
        text_model,
        workdir,
        name or text_model.name,
        seed,
        settings,
        caps,
        options.budget or text_model.default_budget,
        text_model.default_shot_count if options.shots is None else options.shots,
        saved_work,
    )
    with access.open_workdir(workdir):
        run_directories = [runner.diagnose_task(task) for task in tasks]
        if not text_model.signature:  # A later edit to a function need not show in a sample of completions.
            for run_directory in run_directories:
                files.remove_path(run_directory / layout.COMPLETIONS_FILE)
        saved_work.note = ""
        return write_reports(workdir)


def _load_text_model(reference: Any, options: TextOptions) -> TextModel:
    if not (isinstance(reference, str) and reference.startswith("hf:")):
        return FunctionModel(reference, options)
    from ltd_jax.evaluation.pretrained_model import PretrainedModel

    return PretrainedModel(reference.removeprefix("hf:"), options)


@dataclasses.dataclass(frozen=True)
class _TextRunner:
    model: TextModel
    workdir: epath.Path
    name: str
    seed: int
    settings: DataSettings
    caps: Caps
    budget: int | None
    shot_count: int
    saved_work: SavedWork

    def diagnose_task(self, task: Task) -> epath.Path:
        """Score the test set, diagnose, and store both. Returns the run's directory."""
        model, settings = self.model, self.settings
        run_directory = layout.get_run_directory(self.workdir, task.name, self.name, "", self.seed)
        data = datasets.load_splits(task, settings, None)
        alphabet = vocabulary.decode_tokens(vocabulary.get_alphabet(settings.alphabet_size))
        prompt_format = model.create_format(self._select_few_shot_examples(data.train), alphabet)
        test, test_notes = self._select_test_examples(data.test, task, prompt_format)
        regions, checksum = splits.get_regions(test, settings), data.checksum
        if len(test) < len(data.test):
            settings = dataclasses.replace(settings, test_size=len(test))
            checksum = splits.compute_checksum(test)
        config = external_runs.create_config(task.name, self.name, self.seed, settings, checksum)
        external_runs.check_conflicts(self.workdir, config)  # Before any prompt is paid for.

        budget_text = f", within a budget of {self.budget:,} prompts" if self.budget else ""
        logger.info("%s: %s test strings, then probes%s.", run_directory.name, f"{len(test):,}", budget_text)
        with CompletionCache(run_directory, model, task, prompt_format, self.saved_work) as cache:
            subject = TextSubject(cache.generate, self.budget)
            try:
                answers = subject.get_answers([prompt for prompt, _ in test.to_texts()])
            except ProbeUnavailableError as error:
                raise UserError(f"{self.name} cannot complete the test set: {error}.") from None
            predictions = [f"{answer}2" for answer in answers]
            result = score_completions(task.name, settings, checksum, test, regions, predictions)
            external_runs.store_external_results(self.workdir, self.name, self.seed, [result])
            diagnosis = diagnose_subject(subject, task, self.settings, result.outcomes, self.caps)

        count_tokens = functools.partial(model.count_tokens, prompt_format=prompt_format)
        notes = [
            *diagnosis.notes,
            *model.describe_model(),
            *prompt_format.describe_prompts(),
            *describe_token_counts(count_tokens, alphabet, test, regions, diagnosis),
            *test_notes,
        ]
        write_diagnosis(run_directory, diagnosis.model_copy(update={"notes": notes}))
        self.saved_work.record_finished(run_directory.name)
        return run_directory

    def _select_few_shot_examples(self, train: Examples) -> list[tuple[str, str]]:
        """Each seed takes the next training examples, so that seeds measure the effect of that choice."""
        if self.shot_count > len(train):
            raise UserError(f"--shots is {self.shot_count:,}, but data.train_size is only {len(train):,}.")
        return train[(self.seed * self.shot_count + np.arange(self.shot_count)) % len(train)].to_texts()

    def _select_test_examples(
        self, test: Examples, task: Task, prompt_format: PromptFormat
    ) -> tuple[Examples, list[str]]:
        """The examples that fit the budget and the context window, and a sentence on any omission."""
        notes, regions = [], splits.get_regions(test, self.settings)
        max_count = (
            min(int(_TEST_BUDGET_FRACTION * self.budget), _MAX_BUDGETED_TEST_SIZE) if self.budget else 0
        )
        if 0 < max_count < len(test):
            region_size = max_count // len(REGIONS)
            rows = np.concatenate([np.flatnonzero(regions == region)[:region_size] for region in REGIONS])
            test, regions = test[rows], regions[rows]
            notes.append(
                f"Under the budget of {self.budget:,} prompts, the test set is the first {region_size:,} "
                "strings of each region."
            )
        is_within = np.array(
            [self.model.is_within_context(prompt, task, prompt_format) for prompt, _ in test.to_texts()]
        )
        if not is_within[regions == "in"].all():
            raise UserError(
                f"With {self.shot_count:,} few-shot examples, strings in the training ranges exceed the "
                f"context window of {self.name}. Decrease --shots, or use a config with shorter strings."
            )
        if not is_within.all():
            notes.append(f"{(~is_within).sum():,} test strings exceed the context window, and are omitted.")
            logger.warning(notes[-1])
        return test[is_within], notes
