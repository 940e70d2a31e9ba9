"""The report's sentences that restate distances and limits in a text model's own tokens."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ltd_jax.tasks.examples import Examples
from ltd_jax.tasks.splits import Regions
from ltd_jax.workdir.diagnosis import Diagnosis


def describe_token_counts(
    count_tokens: Callable[[str], Any], alphabet: str, test: Examples, regions: Regions, diagnosis: Diagnosis
) -> list[str]:
    """`count_tokens` counts a prompt's tokens, with its few-shot examples, or returns None if it cannot."""
    if count_tokens("1") is None:
        return []

    def describe_max_distance(examples: Examples) -> str:
        row = int(np.argmax(examples.length + examples.gap))
        [(prompt, _)] = examples[row : row + 1].to_texts()
        before_target = prompt[: examples.padding[row] + 1]
        token_count = count_tokens(prompt) - count_tokens(before_target)
        return f"{len(prompt) - len(before_target):,} characters ({token_count:,} tokens)"

    def repeat_alphabet(letter_count: int) -> str:
        return "".join(itertools.islice(itertools.cycle(alphabet), letter_count))

    notes = [
        "In the model's tokens: the distance from the target's start to the answer's is at most "
        f"{describe_max_distance(test[regions == 'in'])} in distribution, and "
        f"{describe_max_distance(test)} in the test set."
    ]
    empty_count = count_tokens("112")
    for finding in diagnosis.findings:
        if limit := finding.limit:
            token_count = count_tokens(f"11{repeat_alphabet(limit.value)}2")
            tokens = (
                f"{token_count:,} tokens with the markers and all earlier text"
                if finding.cause == "position"
                else f"{token_count - empty_count:,} tokens"
            )
            bound = "at least " if limit.is_lower_bound else ""
            notes.append(f"The {finding.cause} limit is {bound}{limit.value:,} letters, or {tokens}.")
    return notes
