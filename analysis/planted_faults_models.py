"""Text models with planted faults, and the diagnosis that each should get.

The models follow the definitions of the causes alone, and use nothing from `ltd_jax.diagnosis`.
"""

import hashlib
import itertools
import random
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from jaxtyping import Float, Int

from ltd_jax.tasks import vocabulary
from ltd_jax.tasks.registry import TASKS

type Counts = Int[np.ndarray, "*examples"] | int
type Probabilities = Float[np.ndarray, "*examples"]
# What a fault's limit is counted in. "span" is the dependency distance, T + D + 2.
type Measure = Literal["prompt_letters", "gap", "span", "length", "padding"]

NOISE_RATE = 0.03
CAPS = {"position": 1_024, "distance": 1_024, "padding_only": 1_024, "length": 128, "stopping": 128}
LIMIT_CAUSES = ("position", "distance", "length", "stopping")
# "padding_only" is a decoy: long padding fails and a long gap does not, which is none of the causes.
FAULT_SETS: tuple[tuple[str, ...], ...] = (
    (),
    ("padding_only",),
    *itertools.combinations(("not_learned", "shortcut", *LIMIT_CAUSES), 1),
    *itertools.combinations(("not_learned", "shortcut", *LIMIT_CAUSES), 2),
    ("padding_only", "length"),
    ("padding_only", "stopping"),
    # Repeated, so that the pairs with not_learned or shortcut, which are the easiest, do not dominate.
    (),
    *itertools.combinations(LIMIT_CAUSES, 1),
    *itertools.combinations(LIMIT_CAUSES, 2),
)
_RULES: dict[str, Callable[[str], str]] = {
    "copy": lambda target: target,
    "once": lambda target: "".join(letter for letter in target if target.count(letter) == 1),
}


@dataclass(frozen=True)
class TrainedRanges:
    max_padding: int
    max_gap: int
    max_length: int


RANGES = {"quick": TrainedRanges(4, 4, 6), "paper": TrainedRanges(16, 16, 24)}


def compute_measure(measure: Measure, padding: Counts, length: Counts, gap: Counts) -> Counts:
    return {
        "prompt_letters": padding + length + gap,
        "gap": gap,
        "span": length + gap + 2,
        "length": length,
        "padding": padding,
    }[measure]


@dataclass(frozen=True)
class Fault:
    """Never fails up to `limit`. The failure rate then rises linearly, to 1 at `limit + ramp_width`."""

    measure: Measure
    limit: int
    ramp_width: int

    def compute_failure_rate(self, padding: Counts, length: Counts, gap: Counts) -> Probabilities:
        excess = np.asarray(compute_measure(self.measure, padding, length, gap)) - self.limit
        return np.clip(excess / self.ramp_width, 0, 1)


@dataclass
class PlantedModel:
    """A function from prompts to completions that solves `task`, except for its faults."""

    seed: int
    task: str
    ranges: str
    faults: dict[str, Fault] = field(default_factory=dict)
    base_error_rate: float = 0.0  # Above 0 for not_learned.
    rule: str | None = None  # The shortcut that replaces the task.
    noise: Literal["none", "per_string", "random"] = "none"
    error_style: Literal["garbage", "empty", "first", "last", "any"] = "garbage"
    stopping_style: Literal["at_limit", "one_short", "run_on"] = "at_limit"
    # Whether the stopping fault also moves the end of an answer with wrong letters, or is overridden by it.
    stops_wrong_answers: bool = False

    def __post_init__(self) -> None:
        self._noise_rng = random.Random(self.seed)

    def __call__(self, prompts: list[str]) -> list[str]:
        fields = [prompt.removesuffix("2").split("1") for prompt in prompts]
        padding, length, gap = np.array([list(map(len, parts)) for parts in fields]).T
        targets = [target for _, target, _ in fields]
        answers = list(map(_RULES[self.rule], targets)) if self.rule else compute_answers(self.task, targets)
        success_rate = np.full(len(prompts), 1 - self.base_error_rate)
        stopping_rate = np.zeros(len(prompts))
        for name, fault in self.faults.items():
            if name == "stopping":
                stopping_rate = fault.compute_failure_rate(padding, length, gap)
            else:
                success_rate *= 1 - fault.compute_failure_rate(padding, length, gap)

        completions = []
        for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            digest = hashlib.blake2b(f"{self.seed} {prompt}".encode(), digest_size=16).digest()
            error_draw, stopping_draw, noise_draw = (
                int.from_bytes(digest[i : i + 4]) / 2**32 for i in (0, 4, 8)
            )
            if self.noise == "random":
                noise_draw = self._noise_rng.random()
            is_wrong = error_draw >= success_rate[index] or (self.noise != "none" and noise_draw < NOISE_RATE)
            if is_wrong:
                answer = self._corrupt_answer(answer, random.Random(digest))
            if stopping_draw < stopping_rate[index] and (self.stops_wrong_answers or not is_wrong):
                answer = self._move_answer_end(answer, len(targets[index]), random.Random(digest))
            completions.append(answer + "2")
        return completions

    def _corrupt_answer(self, answer: str, rng: random.Random) -> str:
        if not answer or self.error_style == "garbage":
            return "".join(rng.choices(string.ascii_letters, k=max(1, len(answer) + rng.randint(-2, 2))))
        if self.error_style == "empty":
            return ""
        index = {"first": 0, "last": len(answer) - 1, "any": rng.randrange(len(answer))}[self.error_style]
        return (
            answer[:index] + rng.choice(string.ascii_letters.replace(answer[index], "")) + answer[index + 1 :]
        )

    def _move_answer_end(self, answer: str, length: int, rng: random.Random) -> str:
        if self.stopping_style == "run_on" or len(answer) < 2:
            return answer + "".join(rng.choices(string.ascii_letters, k=rng.randint(1, 5)))
        if self.stopping_style == "one_short":
            return answer[:-1]
        # In proportion, because the answers of odd and period are shorter than their targets.
        return answer[: max(1, len(answer) * self.faults["stopping"].limit // length)]


def compute_answers(task: str, targets: Sequence[str]) -> list[str]:
    answers = {}
    for _, group in itertools.groupby(sorted(targets, key=len), key=len):
        texts = list(group)
        for text, tokens in zip(
            texts, TASKS[task].compute_answers(vocabulary.encode_texts(texts)), strict=True
        ):
            answers[text] = vocabulary.decode_tokens(tokens[tokens != vocabulary.PAD])
    return [answers[target] for target in targets]


def get_fault_names(seed: int) -> tuple[str, ...]:
    """Consecutive seeds cycle through `FAULT_SETS`."""
    return FAULT_SETS[seed % len(FAULT_SETS)]


def sample_model(seed: int) -> PlantedModel:
    """A model with the faults of `get_fault_names(seed)`. Every other parameter is random."""
    rng, names = random.Random(seed), get_fault_names(seed)
    while True:
        task, ranges, rule = rng.choice(list(TASKS)), rng.choice(list(RANGES)), None
        if "shortcut" in names:
            # Only "once" on odd is right often enough to leave the other causes testable.
            task, rule = ("odd", "once") if rng.random() < 0.5 else (rng.choice(list(TASKS)[1:]), "copy")
        model = PlantedModel(
            seed,
            task,
            ranges,
            {name: _sample_fault(name, task, RANGES[ranges], rng) for name in names if name in CAPS},
            base_error_rate=rng.uniform(0.15, 0.6 if rule else 1.0) if "not_learned" in names else 0.0,
            rule=rule,
            noise=rng.choice(["none", "none", "per_string", "random"]),
            error_style=rng.choice(["garbage", "empty", "first", "last", "any"]),
            stopping_style=rng.choice(["at_limit", "one_short", "run_on"]),
            stops_wrong_answers=rng.random() < 0.5,
        )
        # Within 2 points of 90%, whether the model has not_learned is itself uncertain.
        if abs(compute_trained_accuracy(model) - 0.9) > 0.02:
            return model


def _sample_fault(name: str, task: str, ranges: TrainedRanges, rng: random.Random) -> Fault:
    measures: dict[str, list[Measure]] = {
        "position": ["prompt_letters"],
        "distance": ["gap", "span"],
        "padding_only": ["padding"],
    }
    measure = rng.choice(measures.get(name, ["length"]))
    min_limit = int(compute_measure(measure, ranges.max_padding, ranges.max_length, ranges.max_gap))
    relative_width = rng.choice([0, 0, 0, 0.25, 0.5, 1])
    max_limit = int(0.97 * CAPS[name] / (1 + relative_width))
    limit = rng.choice(
        [
            min_limit + rng.randint(0, 2),
            round(max_limit * rng.uniform(0.85, 1)),
            *(round(min_limit * (max_limit / min_limit) ** rng.random()) for _ in range(2)),
        ]
    )
    return Fault(measure, limit, max(1, round(relative_width * limit)))


def compute_trained_accuracy(model: PlantedModel) -> float:
    """The fraction of in-distribution examples that `model` solves. Estimated by sampling, for a shortcut."""
    accuracy = (1 - model.base_error_rate) * (1 if model.noise == "none" else 1 - NOISE_RATE)
    if model.rule is None:
        return accuracy
    task, rng = TASKS[model.task], np.random.RandomState(0)
    lengths = task.list_lengths(1, RANGES[model.ranges].max_length)
    letters = vocabulary.encode_texts([string.ascii_letters])[0]
    targets = [
        vocabulary.decode_tokens(tokens)
        for length in lengths
        for tokens in task.sample_targets(rng, 4_000 // len(lengths), length, letters)
    ]
    pairs = zip(targets, compute_answers(model.task, targets), strict=True)
    return accuracy * float(np.mean([_RULES[model.rule](target) == answer for target, answer in pairs]))


def list_expected_causes(model: PlantedModel) -> set[str]:
    """The planted causes. A shortcut that scores under 90% is also not_learned, by definition."""
    causes = set(model.faults) - {"padding_only"}
    if model.rule:
        causes.add("shortcut")
    if compute_trained_accuracy(model) < 0.9:
        causes.add("not_learned")
    return causes


def _get_trained_grid(model: PlantedModel) -> Sequence[Int[np.ndarray, "padding length gap"]]:
    ranges = RANGES[model.ranges]
    lengths = TASKS[model.task].list_lengths(1, ranges.max_length)
    return np.meshgrid(range(ranges.max_padding + 1), lengths, range(ranges.max_gap + 1), indexing="ij")


def _list_factor_sizes(model: PlantedModel, cause: str) -> list[tuple[int, tuple[Counts, Counts, Counts]]]:
    """Each value of `cause`'s factor from the trained maximum on, with its (padding, length, gap)."""
    padding, length, gap = _get_trained_grid(model)
    if cause == "position":
        values = range((padding + length + gap).max(), CAPS[cause] + 1)
        return [(value, (0, value, 0)) for value in values]  # Only the sum matters to this fault.
    if cause == "distance":
        return [
            (value, (padding[..., 0], length[..., 0], value)) for value in range(gap.max(), CAPS[cause] + 1)
        ]
    lengths = TASKS[model.task].list_lengths(length.max(), CAPS[cause])
    return [(value, (padding, value, gap)) for value in lengths]


def compute_true_limit(model: PlantedModel, cause: str, min_accuracy: float) -> int:
    """The largest value of `cause`'s factor that keeps the fraction `min_accuracy`, noise included."""
    fault, sizes = model.faults[cause], _list_factor_sizes(model, cause)
    max_failure_rate = 1 - min_accuracy / (1 if model.noise == "none" else 1 - NOISE_RATE)
    return max(
        value for value, size in sizes if fault.compute_failure_rate(*size).mean() <= max_failure_rate + 1e-9
    )


def is_hidden(model: PlantedModel, cause: str) -> bool:
    """Whether "not tested" is a right answer for the planted `cause`.

    not_learned hides every limit. Otherwise, take the first value at which the cause's own fault fails half
    of the examples. It is hidden if another fault fails over 10% of those examples or of their controls.
    """
    if cause not in LIMIT_CAUSES:
        return False
    if compute_trained_accuracy(model) < 0.9:
        return True
    if cause == "position":
        return False  # No other fault responds to the padding.
    padding, length, gap = next(
        size
        for _, size in _list_factor_sizes(model, cause)
        if model.faults[cause].compute_failure_rate(*size).mean() >= 0.5
    )
    sizes = [(padding, length, gap)]
    if cause == "length":
        trained_length = _get_trained_grid(model)[1]
        sizes.append((padding, trained_length, gap + length - trained_length))
    # A stopping fault leaves the letters visible, unless it cuts off the wrong one.
    cuts_off_errors = (
        cause == "length"
        and model.stops_wrong_answers
        and model.stopping_style != "run_on"
        and model.error_style in ("last", "any")
    )
    other_faults = [
        fault
        for name, fault in model.faults.items()
        if name != cause and (name != "stopping" or cuts_off_errors)
    ]
    return any(fault.compute_failure_rate(*size).mean() > 0.1 for fault in other_faults for size in sizes)
