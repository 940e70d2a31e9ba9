"""`hf:NAME`: a Hugging Face causal LM and its tokenizer, as a text model."""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ltd_jax import user_code
from ltd_jax.errors import UserError
from ltd_jax.evaluation.prompt_format import DEFAULT_CHAT_INSTRUCTION, Message, PromptFormat
from ltd_jax.evaluation.text_models import GenerationError, TextModel, TextOptions
from ltd_jax.tasks.examples import parse_prompt
from ltd_jax.tasks.registry import Task

try:
    import torch
    import transformers
except ImportError as error:
    raise UserError(
        f"hf:NAME needs the package {error.name}. {user_code.describe_missing_extra('transformers')}"
    ) from None

from ltd_jax.evaluation.batched_decoding import BatchedDecoder, Request

_SEPARATORS = (" ", ",", "|")  # In order of preference.
_OVERRUN_LETTER_COUNT = 2  # Enough to see that an answer runs on.
_CONTEXT_WINDOW_KEYS = ("max_position_embeddings", "max_seq_len", "context_length")
_DEFAULT_BATCH_SIZES = {"cpu": 32, "mps": 32, "cuda": 256}


class PretrainedModel(TextModel):
    """`location` is a repository of the Hub, or a directory that `save_pretrained` wrote."""

    default_budget = 10_000
    default_shot_count = 12

    def __init__(self, location: str, options: TextOptions) -> None:
        self._location, self._options = os.path.expanduser(location), options
        self.name = Path(os.path.abspath(self._location)).name
        self._description = f"The model hf:{location}"
        self._tokenizer, self._model = self._load_pretrained()
        config = self._model.config.get_text_config()
        windows = (getattr(config, key, None) or 0 for key in _CONTEXT_WINDOW_KEYS)
        self._context_window = next((window for window in windows if window > 0), None)
        end_tokens = self._model.generation_config.eos_token_id
        self._end_tokens = {*(end_tokens if isinstance(end_tokens, list) else [end_tokens])}
        self._end_tokens.add(self._tokenizer.eos_token_id)
        self.signature = _hash_parameters(self._model)
        self._count_text_tokens = functools.cache(lambda text: len(self._encode_text(text)))
        batch_size = options.batch_size or _DEFAULT_BATCH_SIZES[self._model.device.type]
        with user_code.wrap_user_errors(self._description):
            self._decoder = BatchedDecoder(self._model, self._is_answer_complete, batch_size)

    def create_format(self, examples: Sequence[tuple[str, str]], alphabet: str) -> PromptFormat:
        options, separator = self._options, self._choose_separator(f"{alphabet}12")
        if not options.chat:
            return PromptFormat(examples, separator, options.instruction or "")
        instruction = DEFAULT_CHAT_INSTRUCTION if options.instruction is None else options.instruction
        return PromptFormat(examples, separator, instruction, self._apply_chat_template)

    def complete_prompts(
        self, prompts: list[str], task: Task, prompt_format: PromptFormat
    ) -> Iterator[tuple[str, str]]:
        requests = {self._create_request(prompt, task, prompt_format): prompt for prompt in prompts}
        max_seq_len = max((request.max_seq_len for request in requests), default=0)
        if self._context_window and max_seq_len > self._context_window:
            raise GenerationError(
                f"A prompt and its answer need {max_seq_len:,} tokens, and the model's context window "
                f"holds {self._context_window:,}."
            )
        # Two prompts that differ in their first character share exactly the instruction and the examples.
        prefix_tokens: Any = os.path.commonprefix([self._encode_prompt(text, prompt_format) for text in "a1"])
        with user_code.wrap_user_errors(self._description):
            for request in self._decoder.decode_requests(list(requests), prefix_tokens):
                first_line = self._decode_answer(request.new_tokens).partition("\n")[0]
                yield requests[request], prompt_format.remove_separators(first_line).replace(" ", "")

    def is_within_context(self, prompt: str, task: Task, prompt_format: PromptFormat) -> bool:
        window = self._context_window
        return not window or self._create_request(prompt, task, prompt_format).max_seq_len <= window

    def count_tokens(self, prompt: str, prompt_format: PromptFormat) -> int:
        return len(self._encode_prompt(prompt, prompt_format))

    def describe_model(self) -> list[str]:
        model, window = self._model, self._context_window
        source = self.name if os.path.isdir(self._location) else self._location
        window_text = f" and a context window of {window:,} tokens" if window else ""
        notes = [
            f"The model is {source}, with {model.num_parameters():,} parameters{window_text}. "
            f"It decodes greedily in {str(model.dtype).removeprefix('torch.')} on {model.device.type}."
        ]
        if self._options.spaced is False:
            notes.append("Letters are not spaced, so the tokenizer may merge several into one token.")
        return notes

    def _load_pretrained(self) -> tuple[Any, Any]:
        location, is_trusted = self._location, bool(self._options.trust_remote_code)
        if not location or (location.startswith((".", os.sep)) and not os.path.isdir(location)):
            raise UserError(
                f"There is no directory {location!r}. Name a model as hf:OWNER/NAME, or as hf:DIRECTORY."
            )
        device = (
            "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        )
        has_bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        try:
            # With its default, trust_remote_code=None, transformers would ask on the terminal.
            config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=is_trusted)
            if any(name.endswith("ForMaskedLM") for name in config.architectures or []):
                raise ValueError("it is a masked language model")
            tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=is_trusted)
            if self._options.chat and not tokenizer.chat_template:
                raise UserError(f"{self._description} has no chat template. Omit --chat.")
            model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
                location,
                trust_remote_code=is_trusted,
                dtype="auto" if has_bfloat16 else torch.float32,
                output_loading_info=True,
            )
            if missing_keys := sorted(loading_info["missing_keys"]):  # They would be random.
                raise ValueError(f"its checkpoint has no weights for {missing_keys[0]}")
            return tokenizer, model.to(device).eval()
        except UserError:
            raise
        except torch.OutOfMemoryError:
            raise UserError(
                f"{self._description} does not fit in the GPU's memory. To use the CPU, set "
                "CUDA_VISIBLE_DEVICES to an empty string."
            ) from None
        except Exception as error:
            if "trust_remote_code" in str(error) and not is_trusted:
                raise UserError(
                    f"{self._description} needs Python code from its repository, which was not executed. "
                    "Read that code, and pass --trust-remote-code if you trust it."
                ) from None
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise UserError(
                f"{self._description} cannot be loaded ({type(error).__name__}: {cause}). Name a causal "
                "language model on the Hugging Face Hub, or a directory that save_pretrained wrote."
            ) from error

    def _choose_separator(self, symbols: str) -> str:
        """The first separator with which every pair of `symbols` has separate tokens and decodes intact."""
        pairs = "".join(map("".join, itertools.product(symbols, repeat=2)))
        for separator in ("",) if self._options.spaced is False else _SEPARATORS:
            tokens = self._encode_text(separator.join(pairs))
            is_intact = "".join(filter(str.isalnum, self._decode_tokens(tokens))) == pairs
            is_separated = all(
                sum(map(str.isalnum, self._decode_tokens([token]))) <= 1 for token in {*tokens}
            )
            if is_intact and (is_separated or not separator):
                return separator
        raise UserError(
            f"{self._description} has a tokenizer that merges or alters the letters {symbols}, even if "
            "they are spaced. Use a model whose tokenizer is case-sensitive and keeps them apart."
        )

    def _apply_chat_template(self, messages: list[Message]) -> str:
        with user_code.wrap_user_errors(f"The chat template of {self.name}"):
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )

    def _encode_text(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _encode_prompt(self, prompt: str, prompt_format: PromptFormat) -> list[int]:
        """A chat template writes its own special tokens. An appended end token would end the document."""
        is_plain = not prompt_format.apply_chat_template
        tokens = self._encode_text(prompt_format.render_prompt(prompt), add_special_tokens=is_plain)
        return tokens[:-1] if is_plain and tokens[-1] == self._tokenizer.eos_token_id else tokens

    def _decode_tokens(self, tokens: list[int]) -> str:
        tokens = [token for token in tokens if token not in self._end_tokens]
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _decode_answer(self, tokens: list[int]) -> str:
        """A chat reply may begin with a newline. In plain text, that would begin another example."""
        text = self._decode_tokens(tokens)
        return text.lstrip() if self._options.chat else text

    def _is_answer_complete(self, tokens: list[int]) -> bool:
        text = self._decode_answer(tokens)
        return tokens[-1] in self._end_tokens or "2" in text or "\n" in text

    def _create_request(self, prompt: str, task: Task, prompt_format: PromptFormat) -> Request:
        """Leave room for the true answer, and for a trivial rule's, which is no longer than the target."""
        target, separator = parse_prompt(prompt)[1], prompt_format.separator
        answer = task.answer(target)
        tokens_per_letter = max(self._count_text_tokens(separator + letter) for letter in {*answer, *target})
        letter_count = max(len(answer), len(target)) + _OVERRUN_LETTER_COUNT
        max_new_tokens = tokens_per_letter * letter_count + self._count_text_tokens(f"{separator}2")
        return Request(self._encode_prompt(prompt, prompt_format), max_new_tokens)


def _hash_parameters(model: Any) -> str:
    """A sample of every tensor tells checkpoints apart, without reading gigabytes."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        sample = parameter.detach().flatten()[:: max(1, parameter.numel() // 1_021)]
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
