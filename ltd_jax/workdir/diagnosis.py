"""The schema of a run's `diagnosis.json`. `docs/diagnosis.md` describes the method.

Each field's alias is its stored key. Accuracies are in percent.
"""

from typing import Annotated, Literal, get_args

import pydantic
from etils import epath
from pydantic import Field

from ltd_jax.errors import UserError
from ltd_jax.runtime import files
from ltd_jax.workdir import layout

Cause = Literal["not_learned", "shortcut", "position", "distance", "length", "stopping"]
CAUSES: tuple[Cause, ...] = get_args(Cause)
SOLVED_ACCURACY = 90.0

# What a probe varies. The factors that it does not name are spread over their training ranges.
Condition = Literal[
    "trained",  # Nothing. The value only selects a sample.
    "padding",  # The prompt's letter count, reached by padding.
    "padding_control",  # The same count, reached by the gap or, if possible, within the training ranges.
    "gap",
    "gap_control",  # The same prompt size, with the gap's extra letters in the padding.
    "length",  # The target's length.
    "length_control",  # A trained length at the same prompt size and distance.
    "length_padding_control",  # A trained length at the same prompt size.
]
# "exact" is exact match. "letters" disregards where the answer ends. "size" regards only that.
Metric = Literal["exact", "letters", "size"]


class _StoredModel(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class Caps(_StoredModel):
    """The largest values that a diagnosis tries."""

    gap: Annotated[int, Field(alias="gap")]
    padding: Annotated[int, Field(alias="padding")]
    length: Annotated[int, Field(alias="length")]


class Probe(_StoredModel):
    """One measurement, on fresh examples."""

    condition: Annotated[Condition, Field(alias="condition")]
    value: Annotated[int, Field(alias="value")]
    metric: Annotated[Metric, Field(alias="metric")]
    correct_count: Annotated[int, Field(alias="correct")]
    total_count: Annotated[int, Field(alias="total")]

    @property
    def accuracy(self) -> float:
        return 100 * self.correct_count / self.total_count


class Limit(_StoredModel):
    """The largest value of a factor at which accuracy holds."""

    value: Annotated[int, Field(alias="value")]
    # The largest value that holds, and the last before one that fails, each with 95% confidence.
    low: Annotated[int | None, Field(alias="low")]
    high: Annotated[int | None, Field(alias="high")]
    trained_max: Annotated[int, Field(alias="trained_max")]
    # True if no failure was found: the search ended at its cap, its budget, or an error of the model.
    is_lower_bound: Annotated[bool, Field(alias="is_lower_bound")]


class Finding(_StoredModel):
    """The verdict on one cause.

    With `is_detected` None and a `limit` that is no lower bound, the model fails past `limit`, but controls
    could not attribute the failure to this cause.
    """

    cause: Annotated[Cause, Field(alias="cause")]
    is_detected: Annotated[bool | None, Field(alias="detected")]  # None if it could not be tested.
    evidence: Annotated[str, Field(alias="evidence")]  # Complete sentences, with the measured accuracies.
    # In prompt letters for position, gap letters for distance, and target letters for length and stopping.
    limit: Annotated[Limit | None, Field(alias="limit")] = None
    rule: Annotated[str | None, Field(alias="rule")] = None  # The rule of a detected shortcut.


class DependencyMap(_StoredModel):
    """How each completion token responds to a change of each prompt letter, for one example."""

    # None for an example that the model solves. Otherwise the cause whose probe it failed.
    cause: Annotated[Cause | None, Field(alias="cause")]
    prompt: Annotated[str, Field(alias="prompt")]
    completion: Annotated[str, Field(alias="completion")]
    predicted: Annotated[str, Field(alias="predicted")]  # The model's greedy completion.
    # The indices into `prompt` of the changed letters: all of them, unless the prompt is long.
    prompt_indices: Annotated[list[int], Field(alias="prompt_indices")]
    # [token of `predicted`][changed letter]: the mean fall in that token's probability, in percent of it.
    measured: Annotated[list[list[int]], Field(alias="measured")]
    # [token of `completion`][changed letter]: the percentage of changes that alter that token of the answer.
    expected: Annotated[list[list[int]], Field(alias="expected")]


class Diagnosis(_StoredModel):
    caps: Annotated[Caps, Field(alias="caps")]
    accuracy: Annotated[float, Field(alias="accuracy")]  # On the test set's `in` region.
    chance: Annotated[float, Field(alias="chance")]  # Of uniform letters, given each answer's length.
    threshold: Annotated[float, Field(alias="threshold")]  # The accuracy below which a probe fails.
    findings: Annotated[list[Finding], Field(alias="findings")]  # One for each of `CAUSES`, in that order.
    probes: Annotated[list[Probe], Field(alias="probes")]
    dependency_maps: Annotated[list[DependencyMap], Field(alias="dependency_maps")] = []
    notes: Annotated[list[str], Field(alias="notes")] = []  # Sentences on how the model was prompted.

    def get_finding(self, cause: Cause) -> Finding:
        return self.findings[CAUSES.index(cause)]

    @pydantic.field_validator("findings")
    @classmethod
    def _check_causes(cls, findings: list[Finding]) -> list[Finding]:
        if tuple(finding.cause for finding in findings) != CAUSES:
            raise ValueError(f"expected one finding for each of {', '.join(CAUSES)}")
        return findings


def write_diagnosis(run_directory: epath.Path, diagnosis: Diagnosis) -> None:
    files.write_bytes(run_directory / layout.DIAGNOSIS_FILE, diagnosis.model_dump_json().encode())


def read_diagnosis(run_directory: epath.Path) -> Diagnosis | None:
    """None if the run has no diagnosis. Raises UserError if its file is malformed."""
    path = run_directory / layout.DIAGNOSIS_FILE
    if not path.exists():
        return None
    try:
        return Diagnosis.model_validate_json(path.read_bytes())
    except pydantic.ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise UserError(f"{path} is damaged ({cause}). Delete it, and run ltd-jax diagnose.") from None
