"""The PyTorch adapter. It is imported only for a PyTorch model.

A compiled program calls back into PyTorch, which reads and writes the program's buffers through DLPack. A
trace first runs the module on a small batch of that length, so most errors are raised while tracing, as
they are for the other frameworks.
"""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Bool, Float, Int

from ltd_jax import user_code
from ltd_jax.errors import UserError
from ltd_jax.models.adapters import base, torch_execution
from ltd_jax.models.adapters.base import Adapter, Dropout, Params
from ltd_jax.models.adapters.torch_execution import Mode, Probe, Replica, TableOverflowError
from ltd_jax.models.adapters.variables import VariableSpec
from ltd_jax.tasks.vocabulary import VOCAB_SIZE

logger = logging.getLogger(__name__)

_IGNORED_LABEL = -1
_PROBE_BATCH_SIZE = 2
_MAX_REPLICA_COUNT = 32

FlatVector = Float[Array, " flat_size"]


class TorchAdapter(Adapter):
    """Parameters that require a gradient are trained. Other tensors are stored if they depend on the seed."""

    reserved_fields = (*Adapter.reserved_fields, "device")
    is_traceable = False
    package_name = "torch"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._device = _select_device()
        self._needs_autocast = False
        self._probes: dict[tuple[int, int, Mode], Probe] = {}
        self._inspect_tensors()
        try:
            probe = self._probe_any_length()
        except UserError:
            raise
        except Exception as error:
            self._needs_autocast = True  # Some kernels accept only half precision.
            try:
                probe = self._probe_any_length()
            except Exception:
                raise error from None
        self.has_scoring_noise = probe.is_random
        self.hides_half_precision |= self._needs_autocast

    @classmethod
    def supports_dtype(cls, module_class: Any) -> bool:
        return True  # Through autocast.

    def init_params(self, seed: int) -> Params:
        with self.wrap_build_errors():
            tensors = torch_execution.list_tensors(self._build_module(self._device, seed))
        return {
            name: spec.encode(torch_execution.to_numpy(tensors[name]))
            for name, spec in self.variable_specs.items()
        }

    def build_scoring_module(self) -> Any:
        return _get_replica(self, self._device, 0.0).module

    def apply(
        self, params: Params, tokens: Int[Array, "batch time"], dtype: Any, dropout: Dropout | None
    ) -> Float[Array, "batch time vocab"]:
        mode = self._get_mode(dtype, dropout)
        logits_spec = jax.ShapeDtypeStruct((*tokens.shape, VOCAB_SIZE), jnp.float32)
        try:
            seed = self._get_seed(tokens, mode, dropout)
        except TableOverflowError:
            return jnp.full(logits_spec.shape, jnp.nan)  # As a lookup past the end of a table does in JAX.

        @jax.custom_vjp
        def compute_logits(flat_params: FlatVector, tokens: Array, seed: Array | None) -> Array:
            return self._call_torch(Replica.compute_logits, logits_spec, mode, seed, flat_params, tokens)

        def compute_gradient(inputs: Any, cotangent: Array) -> tuple[FlatVector, None, None]:
            # This repeats the forward pass. Training uses `compute_loss`, which does not.
            flat_params, tokens, seed = inputs
            arguments = flat_params, tokens, cotangent
            return self._call_torch(_compute_pullback, flat_params, mode, seed, *arguments), None, None

        compute_logits.defvjp(lambda *inputs: (compute_logits(*inputs), inputs), compute_gradient)
        return compute_logits(self._flatten_params(params), tokens, seed)

    def compute_loss(
        self,
        params: Params,
        tokens: Int[Array, "batch seq_len"],
        loss_mask: Bool[Array, "batch seq_len-1"],
        dtype: Any,
        dropout: Dropout,
    ) -> Float[Array, ""]:
        mode = self._get_mode(dtype, dropout)
        inputs, seed = self.call_with_padding(
            lambda inputs: (inputs, self._get_seed(inputs, mode, dropout)), tokens[:, :-1]
        )
        labels = jnp.where(loss_mask, tokens[:, 1:].astype(jnp.int32), _IGNORED_LABEL)

        def compute_loss_and_gradient(flat_params: FlatVector, seed: Array | None, *batch: Array) -> Any:
            specs = jax.ShapeDtypeStruct((), jnp.float32), flat_params
            return self._call_torch(_compute_loss_and_gradient, specs, mode, seed, flat_params, *batch)

        compute_loss = jax.custom_vjp(lambda *arguments: compute_loss_and_gradient(*arguments)[0])
        compute_loss.defvjp(
            compute_loss_and_gradient, lambda gradient, cotangent: (cotangent * gradient, None, None, None)
        )
        return compute_loss(self._flatten_params(params), seed, inputs, labels)

    def estimate_external_bytes(self, batch_size: int, seq_len: int) -> int:
        if self._device.type != "cpu":
            return 0  # A GPU reports that it is out of memory. A CPU's process is killed.
        mode = self._get_mode(jnp.float32, None)._replace(is_training=True)

        def measure_saved_bytes(padded_seq_len: int) -> int:
            arguments = _PROBE_BATCH_SIZE, padded_seq_len
            return self._run_on_replica(self._device, mode, 0, Replica.measure_saved_bytes, *arguments)

        try:
            saved_bytes = base.try_seq_lens(measure_saved_bytes, seq_len)
        except RuntimeError:  # A module that calls torch.func.grad does not support the measurement.
            saved_bytes = 0
        # The replica's parameters and their gradients, and the concatenation of those.
        return saved_bytes * batch_size // _PROBE_BATCH_SIZE + 3 * 4 * sum(self._get_stored_sizes())

    def create_replica(self, device: torch.device, dropout_rate: float) -> Replica:
        module = self._build_module(device, 0, dropout_rate)
        # By order and not by name, since a dropout layer may shift the indices in an nn.Sequential.
        tensors = torch_execution.list_tensors(module)
        if [tensor.shape for tensor in tensors.values()] != list(self._tensor_shapes.values()):
            raise UserError(
                f"The parameters or buffers of the model {self.name} depend on dropout_rate or on the seed. "
                "Create the same tensors for every value of those."
            )
        names = dict(zip(self._tensor_shapes, tensors, strict=True))
        return Replica(module, device, {names[name]: spec for name, spec in self.variable_specs.items()})

    def _build_module(self, device: torch.device, seed: int, dropout_rate: float = 0.0) -> Any:
        """Unless the constructor uses `device`, it runs on the CPU, and its result is the same everywhere."""

        def construct_module() -> Any:
            with base.seed_global_generators(seed), torch_execution.limit_param_count(self.check_flat_size):
                module = self.construct_module(dropout_rate=dropout_rate, device=device)
            if lazy_params := list(filter(torch.nn.parameter.is_lazy, module.parameters())):
                create_tokens = functools.partial(torch.zeros, dtype=torch.long, device=lazy_params[0].device)
                base.try_seq_lens(
                    lambda seq_len: module(create_tokens(1, seq_len)), base.SEQ_LEN_MULTIPLES[0]
                )
            return module

        def construct_with_gpu_seed() -> Any:
            return torch_execution.run_seeded(device, seed, construct_module)

        function = construct_with_gpu_seed if device.type == "cuda" else construct_module
        return torch_execution.run_seeded(torch_execution.CPU, seed, function)

    def _inspect_tensors(self) -> None:
        tensors, other_tensors = (
            torch_execution.list_tensors(self._build_module(self._device, seed)) for seed in (0, 1)
        )
        self._tensor_shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.variable_specs = {}
        for name, tensor in sorted(tensors.items()):
            is_trainable = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
            if is_trainable or not torch_execution.is_same_tensor(tensor, other_tensors.get(name)):
                self.variable_specs[name] = VariableSpec(
                    tuple(tensor.shape),
                    torch_execution.to_numpy(tensor.new_zeros(())).dtype,
                    is_trainable,
                    is_output_axis_first=True,
                    is_decay_exempt=getattr(tensor, "_no_weight_decay", False),  # As Mamba's authors mark it.
                )
        if not any(spec.is_trainable for spec in self.variable_specs.values()):
            raise UserError(
                f"The model {self.name} has no parameters. Assign its layers to attributes, and put a list "
                "of layers in an nn.ModuleList."
            )
        self.hides_half_precision = any(
            tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors.values()
        )

    def _get_mode(self, dtype: Any, dropout: Dropout | None) -> Mode:
        rate = dropout[0] if dropout and self.has_static_dropout else None
        uses_autocast = self._needs_autocast or jnp.dtype(dtype) == jnp.bfloat16
        return Mode(dropout is not None, uses_autocast, float(rate or 0))

    def _get_seed(self, tokens: Array, mode: Mode, dropout: Dropout | None) -> Int[Array, " 2"] | None:
        """None if the module draws no random numbers, since reading a seed would stall a GPU."""
        is_random = self._probe_module(min(len(tokens), _PROBE_BATCH_SIZE), tokens.shape[1], mode).is_random
        return jax.random.key_data(dropout[1]).view(jnp.int32) if dropout and is_random else None

    def _probe_any_length(self) -> Probe:
        mode = self._get_mode(jnp.float32, None)
        return base.try_seq_lens(
            lambda seq_len: self._probe_module(_PROBE_BATCH_SIZE, seq_len, mode), base.SEQ_LEN_MULTIPLES[0]
        )

    def _probe_module(self, batch_size: int, seq_len: int, mode: Mode) -> Probe:
        """Run the module once per shape and mode. Raises its error, or UserError if it is unsupported."""

        def check_logits(logits: Any) -> None:
            self.check_logits(logits, (batch_size, seq_len), lambda: logits.is_floating_point())

        if (key := (batch_size, seq_len, mode)) not in self._probes:
            probe = self._run_on_replica(
                self._device, mode, 0, Replica.probe, batch_size, seq_len, check_logits
            )
            if probe.mutated_names:
                raise self.make_mutable_state_error(f"the forward pass changes {probe.mutated_names[0]}.")
            self._probes[key] = probe
        return self._probes[key]

    def _run_on_replica(
        self, device: torch.device, mode: Mode, seed: int, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        replica = _get_replica(self, device, mode.dropout_rate)
        return torch_execution.run_seeded(device, seed, lambda: function(replica, mode, *arguments))

    def _call_torch(
        self, function: Callable[..., Any], result_specs: Any, mode: Mode, seed: Array | None, *arrays: Array
    ) -> Any:
        """Stage `function(replica, mode, *arrays)`, whose tensors have the shapes of `result_specs`."""
        description = f"The model {self.name}, on {arrays[1].shape[1]} tokens,"

        def run_callback(context: Any, output_buffers: Any, seed_buffer: Any, *input_buffers: Any) -> None:
            inputs = [torch.from_dlpack(buffer) for buffer in input_buffers]
            outputs = [torch.from_dlpack(buffer) for buffer in jax.tree.leaves(output_buffers)]
            is_on_gpu = inputs[0].is_cuda
            device = inputs[0].device if is_on_gpu else self._device
            # XLA orders the reads and writes of its buffers only on its own stream.
            stream = torch.cuda.ExternalStream(context.stream, device) if is_on_gpu else None

            def use_stream() -> contextlib.AbstractContextManager[Any]:
                return torch.cuda.stream(stream) if is_on_gpu else contextlib.nullcontext()

            def write_outputs(replica: Replica, mode: Mode) -> None:
                with use_stream():
                    flat_params, *others = (tensor.to(device) for tensor in inputs)
                    replica.load_params(flat_params)
                    results = jax.tree.leaves(function(replica, mode, *others))
                    for output, result in zip(outputs, results, strict=True):
                        output.copy_(result)

            with use_stream():
                high, low = (0, 0) if seed_buffer is None else torch.from_dlpack(seed_buffer).tolist()
            run = functools.partial(
                self._run_on_replica, device, mode, (high << 32 ^ low) % 2**63, write_outputs
            )
            with user_code.wrap_user_errors(description):
                try:
                    run()
                except ImportError:  # The scope is not entered for every call, because it holds a lock.
                    with user_code.wrap_user_errors(description, self.import_scope):
                        run()

        return buffer_callback(run_callback, result_specs, vmap_method="sequential")(seed, *arrays)

    def _flatten_params(self, params: Params) -> FlatVector:
        return jnp.concatenate([params[name].ravel() for name in self.variable_specs])

    def _get_stored_sizes(self) -> list[int]:
        return [math.prod(spec.stored_shape) for spec in self.variable_specs.values()]


_get_replica = functools.lru_cache(maxsize=_MAX_REPLICA_COUNT)(TorchAdapter.create_replica)


def _compute_pullback(
    replica: Replica, mode: Mode, tokens: torch.Tensor, cotangent: torch.Tensor
) -> torch.Tensor:
    return replica.differentiate(mode, tokens, lambda logits: (logits * cotangent).sum())[1]


def _compute_loss_and_gradient(
    replica: Replica, mode: Mode, tokens: torch.Tensor, labels: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    def compute_loss(logits: torch.Tensor) -> torch.Tensor:
        rows = logits[:, : labels.shape[1]].flatten(0, 1)
        return torch.nn.functional.cross_entropy(
            rows, labels.flatten().long(), ignore_index=_IGNORED_LABEL, reduction="sum"
        )

    return replica.differentiate(mode, tokens, compute_loss)


@functools.cache
def _select_device() -> torch.device:
    """The device for checks, and for every call if JAX is on the CPU. Raises UserError if there is none."""
    device, has_cuda = jax.local_devices()[0], torch.cuda.is_available()
    if device.platform == "gpu" and has_cuda:
        return torch.device("cuda", device.local_hardware_id)
    if device.platform != "cpu":
        raise UserError(
            f"PyTorch cannot use JAX's device, {device.device_kind}. Set JAX_PLATFORMS=cpu or, for a GPU, "
            "install a CUDA build of PyTorch."
        )
    if not has_cuda or os.environ.get("JAX_PLATFORMS") == "cpu":
        return torch_execution.CPU
    logger.warning(
        "PyTorch models run on the GPU, but the optimizer runs on the CPU, where JAX is. To avoid the "
        "transfers, install ltd-jax with its cuda12 or cuda13 extra."
    )
    return torch.device("cuda", torch.cuda.current_device())
