"""Greedy decoding with a Hugging Face causal LM, in batches that need no padding.

Padding between a shared prefix and a prompt would corrupt sliding windows, ALiBi and recurrent states.
Instead a batch reads as many tokens as its shortest prompt has, and then one token a step: each row's next
prompt token or, once its prompt is read, its last generated token.
"""

import copy
import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers import cache_utils

from ltd_jax.evaluation.text_models import GenerationError
from ltd_jax.runtime import signals

_HOST_MEMORY_BYTES = 4 << 30  # Fixed, so that batches and their rounding errors are reproducible.
_ACTIVATION_WIDTH_FACTOR = 24  # One layer's activations for a token, as a multiple of the hidden size.
_ATTENTION_CACHE_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


@dataclass(eq=False)
class Request:
    prompt_tokens: list[int]
    max_new_tokens: int
    new_tokens: list[int] = field(default_factory=list)

    @property
    def max_seq_len(self) -> int:
        return len(self.prompt_tokens) + self.max_new_tokens


class BatchedDecoder:
    """`is_answer_complete` takes the tokens generated so far."""

    def __init__(self, model: Any, is_answer_complete: Callable[[list[int]], bool], batch_size: int) -> None:
        self._model, self._is_answer_complete, self._batch_size = model, is_answer_complete, batch_size
        if (
            model.config.model_type == "rwkv"
        ):  # Its cached step broadcasts each row's state to the other rows.
            self._batch_size = 1
        parameters = inspect.signature(model.forward).parameters
        self._forward_options = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self._cache_key = (
            "cache" if "cache" in parameters else "past_key_values"
        )  # Renamed in transformers 5.
        self._prefix_tokens: list[int] = []
        self._prefix_cache = None
        self.can_share_prefix = self._has_attention_cache()

    def decode_requests(self, requests: Sequence[Request], prefix_tokens: list[int]) -> Iterator[Request]:
        """Fill in each request's `new_tokens`, and yield it when its batch ends.

        The keys and values of `prefix_tokens` are computed once, as far as every prompt begins with them.

        Raises:
            GenerationError: one request does not fit in the GPU's memory, or a logit is NaN.
        """
        pending = sorted(requests, key=lambda request: -len(request.prompt_tokens))
        prefix_tokens = os.path.commonprefix(  # type: ignore[assignment]
            [prefix_tokens, *(request.prompt_tokens[:-1] for request in requests)]
        )
        batch_size = self._batch_size
        while pending:
            batch = self._select_batch(pending, batch_size)
            try:
                if self.can_share_prefix:
                    self._decode_with_shared_prefix(batch, prefix_tokens)
                else:
                    self._decode_with_generate(batch)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise GenerationError(
                        f"A sequence of {batch[0].max_seq_len:,} tokens does not fit in the GPU's memory."
                    ) from None
                batch_size = len(batch) // 2
                for request in batch:
                    request.new_tokens.clear()
                continue
            del pending[: len(batch)]
            yield from batch

    @torch.inference_mode()
    def _has_attention_cache(self) -> bool:
        """Whether the cache holds only keys and values, which stay valid as the sequence grows."""
        config = self._model.config.get_text_config()
        # LongRoPE changes the frequencies of every position once a sequence passes a threshold.
        if "longrope" in str(getattr(config, "rope_scaling", "")):
            return False
        _, cache = self._run_model([[0]])
        return type(cache) is cache_utils.DynamicCache and all(
            type(layer) in _ATTENTION_CACHE_LAYERS for layer in cache.layers
        )

    def _select_batch(self, pending: list[Request], batch_size: int) -> list[Request]:
        """The first of `pending` that fit in memory together."""
        batch, model = pending[:batch_size], self._model
        if not self.can_share_prefix:
            batch = [
                request for request in batch if len(request.prompt_tokens) == len(batch[0].prompt_tokens)
            ]
        config, width = model.config.get_text_config(), model.get_input_embeddings().weight.shape[1]
        values_per_token = width * (2 * getattr(config, "num_hidden_layers", 1) + _ACTIVATION_WIDTH_FACTOR)
        values_per_token += 0 if self._forward_options else config.vocab_size
        row_bytes = model.dtype.itemsize * values_per_token * max(request.max_seq_len for request in batch)
        # A GPU reports exhaustion, and the batch is then halved. On the host it would kill the process.
        return batch if model.device.type == "cuda" else batch[: max(1, _HOST_MEMORY_BYTES // row_bytes)]

    def _run_model(self, tokens: list[list[int]], cache: Any = None) -> tuple[torch.Tensor, Any]:
        """Returns the logits after each row's last token, and the extended cache."""
        signals.raise_if_stop_requested()
        input_ids = torch.tensor(tokens, device=self._model.device)
        options = self._forward_options | ({} if cache is None else {self._cache_key: cache})
        output = self._model(input_ids=input_ids, use_cache=True, **options)
        return output.logits[:, -1], output.get(self._cache_key)

    def _is_finished(self, request: Request) -> bool:
        tokens = request.new_tokens
        return bool(tokens) and (len(tokens) >= request.max_new_tokens or self._is_answer_complete(tokens))

    @torch.inference_mode()
    def _decode_with_shared_prefix(self, batch: list[Request], prefix_tokens: list[int]) -> None:
        if prefix_tokens != self._prefix_tokens:
            self._prefix_cache = self._run_model([prefix_tokens])[1] if prefix_tokens else None
            self._prefix_tokens = prefix_tokens
        cache, device = copy.deepcopy(self._prefix_cache), self._model.device
        if cache is not None:
            cache.batch_repeat_interleave(len(batch))
        start = len(prefix_tokens)
        for end in itertools.count(min(len(request.prompt_tokens) for request in batch)):
            tokens = [(request.prompt_tokens + request.new_tokens)[start:end] for request in batch]
            logits, cache = self._run_model(tokens, cache)
            start = end
            for request, token in zip(batch, _select_tokens(logits, end), strict=True):
                if end >= len(request.prompt_tokens):
                    request.new_tokens.append(token)
            rows = [row for row, request in enumerate(batch) if not self._is_finished(request)]
            if not rows:
                return
            if len(rows) < len(batch):
                cache.batch_select_indices(torch.tensor(rows, device=device))
                batch = [batch[row] for row in rows]

    def _decode_with_generate(self, batch: list[Request]) -> None:
        """For prompts of one length, with a cache that only the model's own `generate` can manage."""
        input_ids = torch.tensor([request.prompt_tokens for request in batch], device=self._model.device)

        def record_tokens(sequences: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            signals.raise_if_stop_requested()
            for request, token in zip(batch, _select_tokens(logits, sequences.shape[1]), strict=True):
                if not self._is_finished(request):
                    request.new_tokens.append(token)
            return logits

        def get_finished_mask(sequences: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return torch.tensor(list(map(self._is_finished, batch)), device=sequences.device)

        # The repository's own config may sample, or penalize the repetitions that the tasks require.
        self._model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)
        self._model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=max(request.max_new_tokens for request in batch),
            logits_processor=transformers.LogitsProcessorList([record_tokens]),
            stopping_criteria=transformers.StoppingCriteriaList([get_finished_mask]),
        )


def _select_tokens(logits: torch.Tensor, seq_len: int) -> list[int]:
    """The arg-max of each row of `logits`, which is [batch, vocab_size]."""
    max_logits, tokens = logits.max(dim=-1)
    if not max_logits.isfinite().all():
        raise GenerationError(f"The model returned non-finite logits after {seq_len:,} tokens.")
    return tokens.tolist()
