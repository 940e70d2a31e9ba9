"""Checks a fused kernel against the portable implementation on the device, once per shape, before its use."""

import contextlib
import functools
import hashlib
import json
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jaxtyping import Array

from ltd_jax.errors import UserError
from ltd_jax.runtime import files

log = logging.getLogger(__name__)

_RUN_COUNT = 2  # A group of runs calls each kernel under vmap.

# This process's results, by kernel name and shape: the cause of the failure, or "" for a pass.
verdicts: dict[tuple[str, str], str] = {}
_verdicts_lock = threading.Lock()


@dataclass(frozen=True)
class Comparison:
    """Two implementations of an operation, and the inputs on which they must agree."""

    fused: Callable[..., Array]
    portable: Callable[..., Array]
    inputs: Sequence[np.ndarray]  # Each has a leading run axis, as from `sample_inputs`.
    tolerance: float  # For each of `compute_relative_errors`.


def sample_inputs(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    """Sample one standard normal float32 array per shape, with a leading run axis."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal((_RUN_COUNT, *shape), np.float32) for shape in shapes]


def is_verified(kernel_name: str, create_comparison: Callable[..., Comparison], **shape: Any) -> bool:
    """Whether a kernel compiles for `shape`, and its output and gradients are within tolerance.

    Logs a warning at each kernel's first failure.

    Args:
        kernel_name: Identifies the kernel in the warning and in the cache of verdicts.
        create_comparison: Called with `shape` unless the verdict is cached. An exception counts as a
            failure, so this is where the kernel's module must first be imported.
        **shape: Every size and dtype that the kernel is specialized to.
    """
    description = ", ".join(f"{name} {value}" for name, value in shape.items())
    with _verdicts_lock:
        if (kernel_name, description) not in verdicts:
            cause = _load_or_compute_verdict(
                _get_verdict_path(kernel_name, description), functools.partial(create_comparison, **shape)
            )
            if cause and not any(verdict for (name, _), verdict in verdicts.items() if name == kernel_name):
                log.warning(
                    "The fused %s kernel (%s) %s. Using the portable implementation instead.",
                    kernel_name,
                    description,
                    cause,
                )
            verdicts[kernel_name, description] = cause
        return not verdicts[kernel_name, description]


def compute_relative_errors(comparison: Comparison) -> list[float]:
    """The L2 error of the fused output, then of each input's gradient, relative to portable float32."""

    def evaluate_run(function: Callable[..., Array], *inputs: Array) -> tuple[Array, ...]:
        output, pullback = jax.vjp(function, *inputs)
        cotangent = jax.random.normal(jax.random.key(0), output.shape, "bfloat16")
        return output, *pullback(cotangent.astype(output.dtype))

    def evaluate_group(function: Callable[..., Array], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = jax.jit(jax.vmap(functools.partial(evaluate_run, function)))(*inputs)
        return [np.asarray(result, np.float32) for result in results]

    fused_results = evaluate_group(comparison.fused, comparison.inputs)
    float32_inputs = [x.astype(np.float32) for x in comparison.inputs]
    with jax.default_matmul_precision("highest"):
        portable_results = evaluate_group(comparison.portable, float32_inputs)
    return [
        float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30))
        for actual, expected in zip(fused_results, portable_results, strict=True)
    ]


def _load_or_compute_verdict(path: epath.Path | None, create_comparison: Callable[[], Comparison]) -> str:
    if path:
        with contextlib.suppress(OSError, UserError):  # A missing or corrupt verdict is computed again.
            return files.read_json(path)
    # The caller is being traced. Another thread is outside that trace, and so computes concrete values.
    with ThreadPoolExecutor(1) as executor:
        cause = executor.submit(_compute_verdict, create_comparison).result()
    if path and "RESOURCE_EXHAUSTED" not in cause:  # Another process may have more free memory.
        with contextlib.suppress(OSError):
            files.write_json(path, cause)
    return cause


def _compute_verdict(create_comparison: Callable[[], Comparison]) -> str:
    try:
        comparison = create_comparison()
        max_error = np.max(compute_relative_errors(comparison))
    except Exception as error:  # Pallas, Mosaic and XLA each raise their own types.
        first_line = str(error).strip().partition("\n")[0]
        return f"failed with {type(error).__name__}: {first_line:.200}"
    if max_error <= comparison.tolerance:
        return ""
    return f"has a relative error of {max_error:.2g}, above the tolerance of {comparison.tolerance:g}"


def _get_verdict_path(kernel_name: str, shape_description: str) -> epath.Path | None:
    """A path in the compilation cache that changes with the device, the compiler and the source of `ops`."""
    if not (cache_directory := jax.config.values["jax_compilation_cache_dir"]):
        return None
    device = jax.local_devices()[0]
    environment = [device.device_kind, device.client.platform_version, jax.__version__]
    digest = hashlib.sha256(json.dumps([kernel_name, shape_description, *environment]).encode())
    for source_path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source_path.read_bytes())
    return epath.Path(cache_directory, "kernel-verdicts", f"{kernel_name}-{digest.hexdigest()[:32]}.json")
