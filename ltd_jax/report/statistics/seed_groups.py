"""`SeedGroup`: the runs of one task, model and variant, and their accuracies."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float

from ltd_jax.config.schema import REGIONS, DataSettings, RunSettings
from ltd_jax.report import paper
from ltd_jax.report.formatting import join_nonempty
from ltd_jax.report.nonfinite import mask_nonfinite
from ltd_jax.report.trivial_rules import find_matching_trivial_rule
from ltd_jax.workdir import layout
from ltd_jax.workdir.diagnosis import SOLVED_ACCURACY
from ltd_jax.workdir.records import RunRecord
from ltd_jax.workdir.validation import get_best_metrics, get_validation_rank

MIN_SOLVED_ACCURACY = SOLVED_ACCURACY  # In percent.
# A measure names the test examples, and the outcome column, that an accuracy is computed from.
REGION_MEASURES = (*REGIONS, "ood")
LONG_TARGET_MEASURE = f"in, T>={paper.MIN_LONG_TARGET_LENGTH}"
_VALIDATION_KEYS = ("validation_accuracy", "validation_loss")


@dataclass(frozen=True, eq=False)
class AccuracySample:
    """One measure's accuracy in percent for each seed, and the number of test examples per seed."""

    accuracy: Float[np.ndarray, " seeds"]
    example_count: int


@dataclass(frozen=True, eq=False)
class SeedGroup:
    """Runs that differ only in their seed. Its names contain only printable characters."""

    task: str
    model: str
    variant: str  # Distinguishes it from other groups of the same task and model.
    records: tuple[RunRecord, ...]
    # Distinguishes it from a group with the same task and label in another comparison.
    data_variant: str = ""

    @property
    def label(self) -> str:
        return layout.format_label(self.model, self.variant)

    @property
    def full_label(self) -> str:
        """A label that is unique within a task, across all comparisons."""
        return layout.format_label(self.model, join_nonempty(self.variant, self.data_variant))

    @property
    def first_record(self) -> RunRecord:
        return self.records[0]

    @property
    def settings(self) -> RunSettings:
        return self.first_record.settings

    @property
    def data(self) -> DataSettings:
        return self.settings.data

    @property
    def seed_count(self) -> int:
        return len(self.records)

    @property
    def param_count(self) -> int | None:
        return self.first_record.param_count

    @property
    def layer_count(self) -> int | None:
        return self.settings.model.layers if self.is_trained else None

    @property
    def mean_token_count(self) -> float:
        return float(pd.Series([record.token_count for record in self.records], dtype=float).mean())

    @property
    def is_trial(self) -> bool:
        return self.first_record.kind == "trial"

    @property
    def is_trained(self) -> bool:
        """False for externally produced predictions."""
        return self.first_record.kind != "outside"

    @property
    def is_paper_model(self) -> bool:
        return self.model in paper.MODELS and self.is_trained and not self.first_record.model_source

    @property
    def is_tuned(self) -> bool:
        return all(record.tuned for record in self.records)

    @property
    def tuning_status(self) -> str:
        if not self.is_trained:
            return "outside"
        return "tuned" if self.is_tuned else "untuned"

    @property
    def diverged_count(self) -> int:
        return sum(record.status == "diverged" for record in self.records)

    @property
    def has_nonfinite(self) -> bool:
        return any("nonfinite" in record.outcomes for record in self.records)

    @cached_property
    def trivial_rules(self) -> dict[int, str]:
        """The matching trivial rule by seed, for the runs that match one."""
        rules = {record.seed: find_matching_trivial_rule(record) for record in self.records}
        return {seed: rule for seed, rule in rules.items() if rule is not None}

    @property
    def training_budget(self) -> int | None:
        """The maximum number of training examples, or None for external predictions."""
        train = self.settings.train
        return train.steps * train.batch_size if self.is_trained else None

    @property
    def paper_accuracy(self) -> dict[str, float]:
        """The paper's accuracy by measure. Empty unless the task, model and data are the paper's."""
        is_comparable = self.is_paper_model and paper.has_same_data(self.data)
        return paper.load_table1().get((self.task, self.model), {}) if is_comparable else {}

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        """The outcomes of all runs, with a `seed` column."""
        outcomes = [mask_nonfinite(record.outcomes).assign(seed=record.seed) for record in self.records]
        return pd.concat(outcomes, ignore_index=True).drop(columns="id", errors="ignore")

    @cached_property
    def _counts(self) -> pd.DataFrame:
        counts_by_seed = {record.seed: _count_outcomes(record.outcomes) for record in self.records}
        return pd.DataFrame.from_dict(counts_by_seed, "index")

    @cached_property
    def correct_counts(self) -> pd.DataFrame:
        """Seeds by measures: `REGION_MEASURES`, `LONG_TARGET_MEASURE`, "control", "valid in", "valid ood"."""
        return self._counts["correct"]

    @cached_property
    def example_counts(self) -> pd.DataFrame:
        """Seeds by measures. Zero where any of the examples has non-finite logits."""
        return self._counts["total"]

    @cached_property
    def accuracy(self) -> pd.DataFrame:
        """Seeds by measures, in percent. NaN where `example_counts` is zero."""
        return 100 * self.correct_counts / self.example_counts

    @cached_property
    def mean_accuracy(self) -> pd.Series:
        """The mean over seeds, by measure."""
        return self.accuracy.mean(skipna=False)

    @cached_property
    def validation_metrics(self) -> dict[str, float]:
        """The mean validation accuracy and loss of the runs' best checkpoints. NaN if a run has none."""
        best_rows = [get_best_metrics(record.metrics.to_dict("records")) or {} for record in self.records]
        means = np.mean([[row.get(key, math.nan) for key in _VALIDATION_KEYS] for row in best_rows], axis=0)
        return dict(zip(_VALIDATION_KEYS, means.tolist(), strict=True))

    def has_accuracy(self, *measures: str) -> bool:
        """Return whether every run has an accuracy for each of `measures`."""
        return all(self.example_counts[measure].all() for measure in measures)

    def get_sample(self, measure: str) -> AccuracySample:
        """Return the per-seed accuracies of `measure`."""
        return AccuracySample(self.accuracy[measure].to_numpy(), int(self.example_counts[measure].min()))

    def get_solved_records(self, measure: str) -> tuple[RunRecord, ...]:
        """Return the runs whose accuracy in `measure` is at least `MIN_SOLVED_ACCURACY`."""
        is_solved = self.accuracy[measure] >= MIN_SOLVED_ACCURACY
        return tuple(record for record in self.records if is_solved[record.seed])


def is_paper_study(groups: Iterable[SeedGroup]) -> bool:
    """Return whether every one of `groups` is one of the paper's models on one of its tasks."""
    return all(group.is_paper_model and group.task in paper.TASKS for group in groups)


def have_equal_budgets(groups: Iterable[SeedGroup]) -> bool:
    """Return whether `groups` share a known `training_budget`. Early stopping varies their token counts."""
    budgets = {group.training_budget for group in groups}
    return len(budgets) == 1 and None not in budgets


def compute_mean_accuracy(groups: Sequence[SeedGroup], measure: str) -> float:
    """Return the unweighted mean over `groups` of the accuracy in `measure`."""
    return statistics.fmean(group.mean_accuracy[measure] for group in groups)


def compute_mean_paper_accuracy(groups: Sequence[SeedGroup], measure: str) -> float | None:
    """Return the paper's mean over `groups` for `measure`, or None unless it reports every one."""
    accuracies = [group.paper_accuracy.get(measure, math.nan) for group in groups]
    return None if any(map(math.isnan, accuracies)) else statistics.fmean(accuracies)


def sort_by_validation(groups: Iterable[SeedGroup]) -> list[SeedGroup]:
    """Sort `groups` by their validation metrics, best first. Ties keep their order."""

    def get_rank(group: SeedGroup) -> tuple[float, float]:
        metrics = group.validation_metrics
        # Rounding error in a mean over seeds must not break a tie in accuracy.
        accuracy = round(metrics["validation_accuracy"], 9)
        return get_validation_rank(metrics | {"validation_accuracy": accuracy})

    return sorted(groups, key=get_rank, reverse=True)


def _count_outcomes(outcomes: pd.DataFrame) -> dict[tuple[str, str], int]:
    """Map ("correct", measure) and ("total", measure) to counts of one run's test examples."""
    outcomes = mask_nonfinite(outcomes)
    region_indices = pd.Index(REGIONS).get_indexer(outcomes["region"])
    is_in_distribution = region_indices == REGIONS.index("in")
    is_long_target = outcomes["length"].to_numpy() >= paper.MIN_LONG_TARGET_LENGTH
    correct, control_correct, valid_repair = (
        outcomes[column].to_numpy() if column in outcomes else np.full(len(outcomes), -1)
        for column in ("correct", "control_correct", "valid_repair")
    )
    scores_by_measure = {region: correct[region_indices == index] for index, region in enumerate(REGIONS)} | {
        "ood": correct[~is_in_distribution],
        LONG_TARGET_MEASURE: correct[is_in_distribution & is_long_target],
        "control": control_correct[control_correct >= 0],
        "valid in": valid_repair[is_in_distribution & (valid_repair >= 0)],
        "valid ood": valid_repair[~is_in_distribution & (valid_repair >= 0)],
    }
    # Counting only the examples with finite logits would bias a measure toward short examples.
    scores_by_measure = {
        measure: scores[:0] if np.isnan(scores).any() else scores
        for measure, scores in scores_by_measure.items()
    }
    correct_counts = {
        ("correct", measure): int(scores.sum()) for measure, scores in scores_by_measure.items()
    }
    return correct_counts | {("total", measure): len(scores) for measure, scores in scores_by_measure.items()}
