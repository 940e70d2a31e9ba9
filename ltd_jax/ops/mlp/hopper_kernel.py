"""The MLP's two products in one Hopper kernel. A thread block computes all hidden units of some rows.

A narrow MLP is bound by the memory traffic of its hidden units, which this kernel writes once and does not
read back.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ltd_jax.ops.dense import multiply_transposed
from ltd_jax.ops.hopper import tiles
from ltd_jax.ops.hopper.tiles import Ref, Tile
from ltd_jax.ops.mlp.shapes import HOPPER_ROWS_PER_BLOCK as ROWS_PER_BLOCK
from ltd_jax.ops.mlp.shapes import DownKernel, Hidden, Rows, UpKernel

_UNITS_PER_STEP = 64

Residuals = tuple[Rows, UpKernel, DownKernel, Hidden]


@jax.custom_vjp
def fused_mlp(x: Rows, up: UpKernel, down: DownKernel) -> Rows:
    """Compute `relu(x @ up) @ down` in bfloat16."""
    return _run_forward(x, up, down)[0]


@jax.jit
def _run_forward(x: Rows, up: UpKernel, down: DownKernel) -> tuple[Rows, Residuals]:
    hidden, y = _chain_products(x, up, down)
    return y, (x, up, down, hidden)


@jax.jit
def _run_backward(residuals: Residuals, d_y: Rows) -> tuple[Rows, UpKernel, DownKernel]:
    x, up, down, hidden = residuals
    d_hidden, d_x = _chain_products(d_y, down.T, up.T, mask_source=hidden)
    return d_x, multiply_transposed(x, d_hidden), multiply_transposed(hidden, d_y)


fused_mlp.defvjp(_run_forward, _run_backward)


def _chain_products(
    x: Rows, first: UpKernel, second: DownKernel, mask_source: Hidden | None = None
) -> tuple[Hidden, Rows]:
    """Compute `hidden = where(mask_source > 0, x @ first, 0)` and `hidden @ second`.

    `mask_source` defaults to `x @ first`, which gives a ReLU.
    """
    width, hidden_size = first.shape
    mask_sources = [] if mask_source is None else [mask_source]

    def create_spec(shape: tuple[int, int], index_map: Callable[..., Any]) -> Any:
        return plgpu.BlockSpec(shape, index_map, transforms=tiles.create_swizzle_transforms())

    def run_block(x: Ref, operands: list[Ref], hidden: Ref, y: Ref, rows: Ref, load_barrier: Ref) -> None:
        block = jax.lax.axis_index("block")
        plgpu.copy_gmem_to_smem(x.at[pl.ds(block * ROWS_PER_BLOCK, ROWS_PER_BLOCK)], rows, load_barrier)

        def accumulate_output(accumulator: Ref) -> Tile:
            def add_units(indices: tuple[Array], first: Ref, second: Ref, *refs: Ref) -> None:
                *mask_tiles, hidden_tile = refs
                pl.when(indices[0] == 0)(lambda: plgpu.barrier_wait(load_barrier))
                units = tiles.multiply_tiles(rows, first)
                mask_values = mask_tiles[0][...].astype(jnp.float32) if mask_tiles else units
                # Testing `<= 0` instead of `> 0` propagates NaN.
                hidden_tile[...] = jnp.where(mask_values <= 0, 0, units).astype(rows.dtype)
                plgpu.commit_smem()
                plgpu.wgmma(accumulator, hidden_tile, second)
                plgpu.wgmma_wait(0)

            hidden_spec = create_spec((ROWS_PER_BLOCK, _UNITS_PER_STEP), lambda step: (block, step))
            weight_specs = [
                create_spec((width, _UNITS_PER_STEP), lambda step: (0, step)),
                create_spec((_UNITS_PER_STEP, width), lambda step: (step, 0)),
            ]
            plgpu.emit_pipeline(
                add_units,
                grid=(hidden_size // _UNITS_PER_STEP,),
                in_specs=weight_specs + [hidden_spec] * len(mask_sources),
                out_specs=[hidden_spec],
                max_concurrent_steps=2,
            )(*operands, hidden)
            return accumulator[...]

        rows[...] = pl.run_scoped(accumulate_output, plgpu.ACC(rows.shape, jnp.float32)).astype(rows.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(rows, y.at[pl.ds(block * ROWS_PER_BLOCK, ROWS_PER_BLOCK)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    output_types = [jax.ShapeDtypeStruct((len(x), hidden_size), x.dtype), x]
    scratch_types = [tiles.create_smem_buffer((ROWS_PER_BLOCK, width)), plgpu.Barrier()]
    kernel = tiles.create_kernel(run_block, output_types, scratch_types, {"block": len(x) // ROWS_PER_BLOCK})
    return kernel(x, [first, second, *mask_sources])
