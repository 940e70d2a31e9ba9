"""The text that a text model receives for a prompt: an instruction, few-shot examples and spaced letters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

Message = dict[str, str]  # With the keys "role" and "content".

DEFAULT_CHAT_INSTRUCTION = (
    "Each input has the form: padding 1 target 1 gap 2. The answer depends only on the target, by the same "
    "rule every time. Reply with only the answer, followed by 2."
)


@dataclass(frozen=True)
class PromptFormat:
    """With the defaults, a prompt is sent exactly as exported."""

    examples: Sequence[tuple[str, str]] = ()  # Each few-shot prompt and its completion.
    separator: str = ""
    instruction: str = ""
    apply_chat_template: Callable[[list[Message]], str] | None = None

    def render_prompt(self, prompt: str) -> str:
        join = self.separator.join
        if not self.apply_chat_template:
            lines = [join(text + completion) for text, completion in self.examples]
            return "\n".join([*filter(None, [self.instruction]), *lines, join(prompt)])
        turns = [join(text) for example in [*self.examples, [prompt]] for text in example]
        if self.instruction:  # Some templates reject a system message.
            turns[0] = f"{self.instruction}\n\n{turns[0]}"
        roles = ("user", "assistant")
        return self.apply_chat_template(
            [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]
        )

    def remove_separators(self, output: str) -> str:
        return output.replace(self.separator, "") if self.separator else output

    def describe_prompts(self) -> list[str]:
        """Sentences for the report. There are none if prompts are sent as exported."""
        notes = []
        if self.examples or self.apply_chat_template:
            layout = "in the model's chat template" if self.apply_chat_template else "one on each line"
            notes.append(f"Each prompt follows {len(self.examples):,} solved training examples, {layout}.")
        if self.instruction:
            notes.append(f'The text begins with the instruction "{self.instruction}"')
        if self.separator:
            notes.append(
                f'Letters are spaced, as in "{self.separator.join("x1ab1y2")}", so that a tokenizer keeps '
                "them apart. The report omits the separators."
            )
        return notes
