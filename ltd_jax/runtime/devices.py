"""The devices: their capabilities, their memory, and the compiler options for each platform."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import psutil

from ltd_jax.errors import UserError
from ltd_jax.runtime import compilation_cache

Device = Any

_AMPERE_CAPABILITY = 8.0
CUDNN_ATTENTION_CAPABILITY = _AMPERE_CAPABILITY
_USABLE_MEMORY_FRACTION = 0.85
# In this half-open range, batched LAPACK calls block inside XLA's thread pool and can exhaust it.
_LAPACK_DEADLOCK_VERSIONS = (0, 10), (0, 11, 1)
_GPU_COMPILER_OPTIONS: dict[str, Any] = {
    # Merging products that share an operand copies the other operands, which costs more than it saves.
    "xla_gpu_dot_merger_threshold_mb": 0,
    "xla_gpu_enable_triton_gemm": False,
}


class OutOfMemoryError(UserError):
    """A compiled function or a PyTorch module needs more memory than its device has."""


_CALLBACK_ERRORS = {error.__name__: error for error in (UserError, OutOfMemoryError, KeyboardInterrupt)}


def configure_jax() -> None:
    """Set JAX's global options. Call before the first computation."""
    # Synchronous dispatch computes on the calling thread, so runs on different threads use different cores.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    compilation_cache.enable_cache()
    disable_gpu_preallocation()


def disable_gpu_preallocation() -> None:
    """Leave PyTorch the GPU memory that JAX does not use. By default JAX takes 75% when its backend starts.

    This applies whenever PyTorch is installed, since a notebook may define a PyTorch model at any later time.
    """
    if importlib.util.find_spec("torch"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def get_platform() -> str:
    return jax.default_backend()


def is_cpu() -> bool:
    return get_platform() == "cpu"


def get_compute_capability(device: Device | None = None) -> float:
    """The NVIDIA compute capability of `device` (default: the first local one), or 0 for another vendor."""
    # AMD GPUs report a name, such as "gfx942". CPUs and TPUs report nothing.
    reported = str(getattr(device or jax.local_devices()[0], "compute_capability", ""))
    return float(reported) if reported.replace(".", "").isdigit() else 0


def has_cudnn_attention() -> bool:
    return get_compute_capability() >= CUDNN_ATTENTION_CAPABILITY


def get_core_count() -> int:
    """The number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1


def get_first_local_device(devices: Sequence[Device]) -> Device:
    return next(device for device in devices if device in jax.local_devices())


def resolve_precision(precision: str, device: Device) -> str:
    """Replace "auto" by "bfloat16" where `device` supports that natively, and by "float32" elsewhere."""
    if precision != "auto":
        return precision
    is_ampere_or_later = device.platform == "gpu" and get_compute_capability(device) >= _AMPERE_CAPABILITY
    return "bfloat16" if device.platform == "tpu" or is_ampere_or_later else "float32"


def get_memory_limit(device: Device) -> int:
    """The bytes that compiled functions may plan to use on `device`."""
    limit = (device.memory_stats() or {}).get("bytes_limit") if device.platform != "cpu" else None
    return int(_USABLE_MEMORY_FRACTION * (limit or psutil.virtual_memory().available))


def compile_for_device(device: Device, lowered: Any, is_optimized: bool = True) -> Any:
    """Compile a lowered function with the options for `device`'s platform.

    On a CPU, `is_optimized=False` compiles sooner, which suits a function that runs only a few times.

    Raises:
        UserError: the function calls LAPACK under a JAX version in which that can deadlock.
    """
    if device.platform != "cpu":
        return lowered.compile(_GPU_COMPILER_OPTIONS if device.platform == "gpu" else None)
    first_faulty, first_fixed = _LAPACK_DEADLOCK_VERSIONS
    if first_faulty <= jax.__version_info__ < first_fixed and "@lapack_" in lowered.as_text():
        raise UserError(
            "This model calls jnp.linalg or jax.scipy.linalg, which can deadlock on a CPU in JAX "
            f"{jax.__version__}. Upgrade JAX to {'.'.join(map(str, first_fixed))} or later."
        )
    # XLA defaults to 256-bit vectors, with which Mamba trains a third slower on an AVX-512 CPU.
    return lowered.compile(
        {"xla_cpu_prefer_vector_width": 512} if is_optimized else {"xla_backend_optimization_level": 0}
    )


def get_required_bytes(compiled: Any) -> int:
    """The peak device memory of one call of a compiled function."""
    sizes = compiled.memory_analysis()
    buffer_bytes = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return buffer_bytes + sizes.temp_size_in_bytes


def is_out_of_memory(error: BaseException) -> bool:
    # TensorStore reports a full disk under the same status, but that arrives here as an OSError.
    is_exhausted = isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)
    return is_exhausted or isinstance(error, OutOfMemoryError | MemoryError)


@contextlib.contextmanager
def unwrap_callback_errors() -> Iterator[None]:
    """Raise again the error of a compiled program's Python callback, of which XLA keeps only the text."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        names = "|".join(_CALLBACK_ERRORS)
        if "callback" in str(error) and (matches := re.findall(rf"(?m)\b({names})(?:: (.*))?$", str(error))):
            name, message = matches[-1]
            raise _CALLBACK_ERRORS[name](message) from None
        raise
