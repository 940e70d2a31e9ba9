"""Shared support for the fused kernels, which target NVIDIA Hopper GPUs (H100, H200) in Pallas Mosaic GPU."""

import os

import jax

from ltd_jax.runtime import devices

MAX_GRID_SIZE = 65_535  # CUDA's limit on a grid's y and z axes.

_COMPUTE_CAPABILITY = 9.0  # No other generation has the kernels' instructions.
_MIN_JAX_VERSION = (0, 11)


def is_enabled(is_default: bool = True) -> bool:
    """Whether the device, the JAX version and `LTD_JAX_KERNELS` allow a fused kernel.

    Args:
        is_default: False for a kernel that only `LTD_JAX_KERNELS=all` enables.

    Raises:
        ValueError: `LTD_JAX_KERNELS` has an unknown value.
    """
    mode = os.environ.get("LTD_JAX_KERNELS", "").lower() or "tried"
    if mode not in ("none", "tried", "all"):
        raise ValueError(f"LTD_JAX_KERNELS is {mode!r}. Set it to none, tried or all.")
    return (
        (mode == "all" or (mode == "tried" and is_default))
        and jax.__version_info__ >= _MIN_JAX_VERSION
        and devices.get_compute_capability() == _COMPUTE_CAPABILITY
    )
