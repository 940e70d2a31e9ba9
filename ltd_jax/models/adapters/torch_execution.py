"""Running a PyTorch module on given flat parameters, with a given seed.

PyTorch has one random generator per device, and already spreads each operation over the cores. So each device
has one thread, on which the runs take turns. A result then never depends on which other runs are training.
"""

import contextlib
import ctypes
import functools
import math
import platform
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from ltd_jax.models.adapters.variables import VariableSpec
from ltd_jax.runtime import devices
from ltd_jax.tasks.vocabulary import VOCAB_SIZE

CPU = torch.device("cpu")

Tokens = Int[Tensor, "batch time"]
Logits = Float[Tensor, "batch time vocab"]

# For glibc's mallopt: M_TOP_PAD is the size of a thread's heap, and M_MMAP_THRESHOLD is its maximum.
_MALLOC_OPTIONS = {-2: 64 << 20, -3: 32 << 20}

_executors: dict[torch.device, futures.ThreadPoolExecutor] = {}


class Mode(NamedTuple):
    is_training: bool
    uses_autocast: bool
    dropout_rate: float


class Probe(NamedTuple):
    """What one call of a module did."""

    is_random: bool
    mutated_names: list[str]  # Of the tensors in its state dict.


class TableOverflowError(IndexError):
    """An index is outside an `nn.Embedding`."""


class Replica:
    """One instance of a module on `device`, which all runs share. Call its methods through `run_seeded`.

    Parameters are copied into the module's own tensors. Views of the flat vector would lose their ties, their
    alignment and cuDNN's layout.
    """

    def __init__(self, module: nn.Module, device: torch.device, specs: dict[str, VariableSpec]) -> None:
        self.module, self._device = module.to(device), device
        tensors = list_tensors(self.module)
        self._tensors, self._specs = [tensors[name] for name in specs], list(specs.values())
        self._sizes = [math.prod(spec.stored_shape) for spec in self._specs]
        self._is_training: bool | None = None
        self._synchronize_streams()
        if device.type == "cpu":
            _retain_freed_memory()

    def load_params(self, flat_params: Float[Tensor, " flat_size"]) -> None:
        values = list(map(_decode_tensor, flat_params.split(self._sizes), self._tensors))
        with torch.no_grad():
            torch._foreach_copy_(self._tensors, values)

    def compute_logits(self, mode: Mode, tokens: Tokens) -> Logits:
        with torch.no_grad():
            return self._run_forward(mode, tokens)

    def differentiate(
        self, mode: Mode, tokens: Tokens, compute_loss: Callable[[Logits], Float[Tensor, ""]]
    ) -> tuple[Float[Tensor, ""], Float[Tensor, " flat_size"]]:
        """The loss and its gradient, which is zero for constants."""
        return self._run_backward(compute_loss(self._run_forward(mode, tokens).float()))

    def probe(self, mode: Mode, batch_size: int, seq_len: int, check_logits: Callable[[Any], None]) -> Probe:
        """Run the module on fixed tokens, and in training mode also its backward pass."""
        self._synchronize_streams()
        generator = _get_generator(self._device)
        generator_state, state = generator.get_state(), self.module.state_dict()
        state = {name: tensor.clone() for name, tensor in state.items() if isinstance(tensor, Tensor)}
        with torch.set_grad_enabled(mode.is_training), _check_table_indices(self.module):
            logits = self._run_forward(mode, self._create_tokens(batch_size, seq_len))
            check_logits(logits)
            if mode.is_training:
                self._run_backward(logits.float().logsumexp(-1).sum())
        new_state = self.module.state_dict()
        return Probe(
            is_random=not torch.equal(generator_state, generator.get_state()),
            mutated_names=[name for name in state if not is_same_tensor(state[name], new_state.get(name))],
        )

    def measure_saved_bytes(self, mode: Mode, batch_size: int, seq_len: int) -> int:
        """The size of the activations that a forward pass keeps for the backward pass."""
        storages = {}

        def record_storage(tensor: Tensor) -> None:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: None):
            self._run_forward(mode, self._create_tokens(batch_size, seq_len))
        for tensor in list_tensors(self.module).values():
            storages.pop(tensor.untyped_storage().data_ptr(), None)
        return sum(storage.nbytes() for storage in storages.values())

    def _synchronize_streams(self) -> None:
        """Construction and probes use a GPU's default stream, and compiled programs use XLA's."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _create_tokens(self, batch_size: int, seq_len: int) -> Tokens:
        indices = torch.arange(batch_size * seq_len, device=self._device).view(batch_size, seq_len)
        return VOCAB_SIZE - 1 - indices % VOCAB_SIZE

    def _run_forward(self, mode: Mode, tokens: Tokens) -> Any:
        if self._is_training != mode.is_training:
            self.module.train(mode.is_training)
            self._is_training = mode.is_training
        with torch.autocast(self._device.type, torch.bfloat16, enabled=mode.uses_autocast):
            return self.module(tokens.long())

    def _run_backward(self, loss: Float[Tensor, ""]) -> tuple[Float[Tensor, ""], Float[Tensor, " flat_size"]]:
        try:
            loss.backward()  # Reentrant checkpointing does not support torch.autograd.grad.
            gradients = map(_encode_gradient, self._tensors, self._sizes)
            return loss.detach(), torch.cat(list(gradients))
        finally:
            for tensor in self._tensors:
                tensor.grad = None


def run_seeded[Result](device: torch.device, seed: int, function: Callable[[], Result]) -> Result:
    """Call `function` on the thread of `device`, with that device's generator seeded. Restores its state."""

    def run_function() -> Result:
        generator = _get_generator(device)
        previous_state = generator.get_state()
        generator.manual_seed(seed)
        try:
            with _use_cuda_device(device) if device.type == "cuda" else contextlib.nullcontext():
                return function()
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                cause = str(error).partition("\n")[0].partition(" If reserved")[0]
                raise devices.OutOfMemoryError(f"PyTorch ran out of memory: {cause}") from None
            raise
        finally:
            generator.set_state(previous_state)

    executor = _executors.get(device) or _executors.setdefault(device, futures.ThreadPoolExecutor(1))
    future = executor.submit(run_function)
    try:
        return future.result()
    except KeyboardInterrupt:
        futures.wait([future])  # `function` may be writing to a buffer that the caller is about to free.
        raise


def list_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and the persistent buffers, by their state dict keys. A tied one is listed once."""
    state = module.state_dict(keep_vars=True)
    buffers = {name: tensor for name, tensor in module.named_buffers() if name in state}
    return dict(module.named_parameters()) | buffers


def is_same_tensor(tensor: Tensor, other: Tensor | None) -> bool:
    """Whether the shapes and the values are equal. A NaN equals a NaN."""
    if other is None or tensor.shape != other.shape:
        return False
    return bool(((tensor == other) | (tensor.isnan() & other.isnan())).all())


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Convert to a dtype that `VariableSpec` stores: float32, complex64, int32 or bool."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32).numpy(force=True)
    return (tensor if tensor.dtype == torch.bool else tensor.int()).numpy(force=True)


@contextlib.contextmanager
def limit_param_count(check_count: Callable[[int], None]) -> Iterator[None]:
    """Call `check_count` with the running total as this thread registers parameters, before it fills them."""
    sizes, thread = {}, threading.current_thread()

    def count_param(module: nn.Module, name: str, param: nn.Parameter) -> None:
        if threading.current_thread() is thread and not nn.parameter.is_lazy(param):
            sizes[id(param)] = param.numel()
            check_count(sum(sizes.values()))

    with nn.modules.module.register_module_parameter_registration_hook(count_param):
        yield


@functools.cache
def _retain_freed_memory() -> None:
    """Off the main thread, glibc unmaps freed activations, so every step would fault their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def _get_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


@contextlib.contextmanager
def _use_cuda_device(device: torch.device) -> Iterator[None]:
    _disable_tf32()
    with torch.cuda.device(device):
        yield


@functools.cache
def _disable_tf32() -> None:
    """By default cuDNN rounds float32 operands to TF32, whose error exceeds the checks' tolerances."""
    torch.backends.cudnn.allow_tf32 = False


@contextlib.contextmanager
def _check_table_indices(module: nn.Module) -> Iterator[None]:
    """On a GPU, an index outside an `nn.Embedding` would fail an assertion that disables the device."""

    def check_indices(table: nn.Embedding, arguments: tuple[Any, ...]) -> None:
        if arguments and (max_index := int(arguments[0].max())) >= table.num_embeddings:
            raise TableOverflowError(f"index {max_index} is outside a table of {table.num_embeddings} rows")

    with contextlib.ExitStack() as stack:
        for table in module.modules():
            if type(table).forward is nn.Embedding.forward:
                stack.enter_context(table.register_forward_pre_hook(check_indices))
        yield


def _decode_tensor(stored: Float[Tensor, " stored_size"], template: Tensor) -> Tensor:
    """`VariableSpec.decode` on the device, to the shape of `template`."""
    if template.is_floating_point():
        return stored.view(template.shape)
    first, second = stored.view(2, *template.shape)
    return torch.complex(first, second) if template.is_complex() else first.int() << 16 | second.int()


def _encode_gradient(tensor: Tensor, stored_size: int) -> Float[Tensor, " stored_size"]:
    if (gradient := tensor.grad) is None:
        return torch.zeros(stored_size, dtype=torch.float32, device=tensor.device)
    if gradient.is_sparse:
        gradient = gradient.to_dense()
    return (torch.stack([gradient.real, gradient.imag]) if gradient.is_complex() else gradient).flatten()
