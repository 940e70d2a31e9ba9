"""Pallas helpers for the fused kernels: shared memory (SMEM) tiles, their product, and kernel creation."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

TILE_ROWS = 64  # Fixed by the tensor cores' WGMMA instruction.

Ref = Any
Tile = Float[Array, "row column"]


def create_swizzle_transforms(column_count: int = 64) -> tuple[Any, ...]:
    """The SMEM layout in which the tensor cores read bfloat16 slices of `column_count` columns."""
    column_count = min(column_count, 64)
    tiling = plgpu.TilingTransform((8, column_count))  # type: ignore[abstract]
    return tiling, plgpu.SwizzleTransform(2 * column_count)  # type: ignore[abstract]


def create_smem_buffer(shape: tuple[int, ...], column_count: int = 64) -> Any:
    """The scratch type of a swizzled bfloat16 buffer that is read in slices of `column_count` columns."""
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=create_swizzle_transforms(column_count))


def transpose_ref(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def create_zeros(row_count: int, column_count: int) -> Tile:
    return plgpu.layout_cast(jnp.zeros((row_count, column_count)), plgpu.Layout.WGMMA)


def broadcast_vector(vector: Float[Array, " size"], shape: tuple[int, ...], axis: int) -> Tile:
    """Broadcast `vector`, which lies along `axis`, to a tile of `shape`."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, shape, [axis]), plgpu.Layout.WGMMA)


def load_vector(ref: Ref, shape: tuple[int, ...], axis: int) -> Tile:
    """Load the vector in `ref`, and broadcast it as `broadcast_vector` does."""
    vector = plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return broadcast_vector(vector, shape, axis)


def multiply_tiles(left: Ref | Tile, right: Ref) -> Tile:
    """Compute `left @ right` on the tensor cores, with a float32 accumulator."""

    def accumulate_product(accumulator: Ref) -> Tile:
        plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(accumulate_product, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def create_kernel(
    body: Callable[..., None],
    output_types: Sequence[Any],
    scratch_types: Sequence[Any],
    grid: dict[str, int],
    auto_barriers: bool = True,
    **options: Any,
) -> Callable[..., Any]:
    """Wrap `body` as a function from input arrays to a list of output arrays.

    Args:
        body: Takes the refs of the inputs, the outputs and the scratch buffers, in that order.
        output_types: Objects with the shape and the dtype of each output.
        scratch_types: The SMEM buffers and barriers.
        grid: The number of thread blocks along each named axis.
        auto_barriers: If False, `body` must synchronize its own SMEM accesses.
        **options: Passed to `plgpu.kernel`.
    """
    return plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(output.shape, output.dtype) for output in output_types],
        scratch_types=scratch_types,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=not auto_barriers),
        **options,
    )
