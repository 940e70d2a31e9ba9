"""Models that only generate text: their interface and options, and the one that wraps a user's function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ltd_jax import limits, user_code
from ltd_jax.errors import UserError
from ltd_jax.evaluation.prompt_format import PromptFormat
from ltd_jax.tasks.registry import Task

_RETURN_HINT = "Return a list with one string for each prompt."
_MIN_BUDGET = 200
_MAX_SHOT_COUNT = 1_000


class GenerationError(UserError):
    """The model cannot complete these prompts, which says nothing about its accuracy."""


@dataclass(frozen=True)
class TextOptions:
    """The arguments of `api.diagnose` with these names. None selects the model's default."""

    budget: int | None = None
    shots: int | None = None
    spaced: bool | None = None
    chat: bool = False
    instruction: str | None = None
    batch_size: int | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        ranges = {"budget": (_MIN_BUDGET,), "shots": (0, _MAX_SHOT_COUNT), "batch_size": (1,)}
        for name, bounds in ranges.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, limits.check_integer(format_flag(name), value, *bounds))
        for name in ("spaced", "chat", "trust_remote_code"):  # The string "false" must not enable one.
            if not isinstance(value := getattr(self, name), bool | None):
                raise UserError(f"{name} is {value!r:.80}. It must be True or False.")
        if not isinstance(self.instruction, str | None):
            raise UserError(f"instruction is {self.instruction!r:.80}. It must be a string.")


def format_flag(option_name: str) -> str:
    return "--" + option_name.replace("_", "-")


class TextModel(ABC):
    name: str
    default_budget: int | None = None
    default_shot_count = 0
    signature = ""  # Identifies the weights. Empty if they are unknown.

    @abstractmethod
    def create_format(self, examples: Sequence[tuple[str, str]], alphabet: str) -> PromptFormat:
        """The format with the few-shot `examples`, for strings of the letters in `alphabet`."""

    @abstractmethod
    def complete_prompts(
        self, prompts: list[str], task: Task, prompt_format: PromptFormat
    ) -> Iterator[tuple[str, str]]:
        """Yield each prompt with the model's output, without separators, in any order."""

    def is_within_context(self, prompt: str, task: Task, prompt_format: PromptFormat) -> bool:
        """Whether the context window holds `prompt` and its answer."""
        return True

    def count_tokens(self, prompt: str, prompt_format: PromptFormat) -> int | None:
        """The number of tokens that the model reads for `prompt`, or None if its tokenizer is unknown."""
        return None

    def describe_model(self) -> list[str]:
        """Sentences for the report."""
        return []


class FunctionModel(TextModel):
    """`FILE.py:FUNCTION`, `package.module:function` or a callable. Its errors become UserErrors."""

    def __init__(self, reference: Any, options: TextOptions) -> None:
        for name in ("chat", "batch_size", "trust_remote_code"):
            if getattr(options, name):
                raise UserError(f"{format_flag(name)} applies only to a Hugging Face model, hf:NAME.")
        self._options, self._scope = options, None
        if isinstance(reference, str) and ":" in reference:
            self.name, function, self._scope = user_code.load_definition(reference, "model", ())
        else:  # A lambda, a partial or a callable object need not have a name.
            name, function = getattr(reference, "__name__", ""), reference
            self.name = name if name.isidentifier() else "model"
        if not callable(function) or isinstance(function, type):
            raise UserError(
                f"The model {reference!r:.80} is not a function from prompts to completions. Name one as "
                "FILE.py:FUNCTION, or a Hugging Face model as hf:NAME. To diagnose a trainable model, train "
                "it with --config.model.name, and give its workdir."
            )
        self._function: Callable[[list[str]], Any] = function

    def create_format(self, examples: Sequence[tuple[str, str]], alphabet: str) -> PromptFormat:
        return PromptFormat(examples, " " if self._options.spaced else "", self._options.instruction or "")

    def complete_prompts(
        self, prompts: list[str], task: Task, prompt_format: PromptFormat
    ) -> Iterator[tuple[str, str]]:
        with user_code.wrap_user_errors(f"The model {self.name}", self._scope):
            result = self._function(list(map(prompt_format.render_prompt, prompts)))
            is_list = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping)
            completions = list(result) if is_list else None
        if completions is None or len(completions) != len(prompts):
            actual = f"{len(completions):,} completions" if completions is not None else f"{result!r:.60}"
            raise UserError(
                f"The model {self.name} returned {actual} for {len(prompts):,} prompts. {_RETURN_HINT}"
            )
        for prompt, completion in zip(prompts, completions, strict=True):
            if not isinstance(completion, str):
                raise UserError(
                    f"The model {self.name} returned {completion!r:.60} for {prompt!r:.60}. {_RETURN_HINT}"
                )
        return zip(prompts, map(prompt_format.remove_separators, completions), strict=True)
