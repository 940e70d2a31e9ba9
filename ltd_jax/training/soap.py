"""SOAP's preconditioner (Vyas et al., arXiv 2409.11321): the eigenbases in which Adam updates each matrix.

A matrix with gradient G has a running mean of G Gᵀ for its rows and of Gᵀ G for its columns. Both are kept
block-diagonal, so time and memory grow in proportion to the parameter count. An eigenbasis holds its
vectors in rows. Each layer of a stacked parameter, and each part of a complex one, is a matrix of its own.
"""

import collections
import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ltd_jax.models.adapters.flat_model import FlatModel
from ltd_jax.models.adapters.variables import VariableSpec
from ltd_jax.ops.dense import multiply_transposed
from ltd_jax.runtime import devices

REFRESH_INTERVAL = 20  # In steps.
MAX_BLOCK_SIZE = 256
STATISTICS_DECAY = 0.95
# As a fraction of the trace. It keeps the power iteration full rank in float32.
_EIGENVALUE_SHIFT = 1e-6
_EPSILON = 1e-30

FlatVector = Float[Array, " parameters"]
FlatBlocks = Float[Array, " block_entries"]
Stack = Float[Array, "matrix row column"]
Block = Float[Array, "size size"]
Blocks = Float[Array, "block size size"]
BlockRows = Float[Array, "block size column"]


class Side(NamedTuple):
    """The rows (axis 0) or the columns (axis 1) of every matrix of one shape."""

    block_size: int
    matrix_shape: tuple[int, int]
    axis: int


class Preconditioner:
    """Operations on a model's flat statistics and eigenbases, which both hold `Side`s in sorted order."""

    def __init__(self, model: FlatModel) -> None:
        self._model = model
        self._names_by_shape: dict[tuple[int, int], list[str]] = {}
        matrix_counts = collections.Counter[tuple[int, int]]()
        for name in model.matrix_names:
            count, shape = _get_stack_shape(model.variable_specs[name])
            self._names_by_shape.setdefault(shape, []).append(name)
            matrix_counts[shape] += count
        sides = [_get_side(shape, axis) for shape in self._names_by_shape for axis in (0, 1)]
        self._block_counts = {
            side: matrix_counts[side.matrix_shape] * (side.matrix_shape[side.axis] // side.block_size)
            for side in sorted(sides)
        }

    def create_eigenbases(self) -> Float[np.ndarray, " block_entries"]:
        """Identity blocks, under which SOAP is Adam."""
        return np.concatenate(
            [
                np.tile(np.eye(side.block_size, dtype=np.float32).ravel(), count)
                for side, count in self._block_counts.items()
            ]
        )

    def update_statistics(self, statistics: FlatBlocks, gradient: FlatVector) -> FlatBlocks:
        stacks, products = self._stack_matrices(self._model.unflatten_params(gradient)), []
        for side in self._block_counts:
            stack = stacks[side.matrix_shape]
            rows = _split_rows(stack.mT if side.axis else stack, side.block_size)
            products.append((rows @ rows.mT).ravel())
        return STATISTICS_DECAY * statistics + (1 - STATISTICS_DECAY) * jnp.concatenate(products)

    def rotate(self, eigenbases: FlatBlocks, values: FlatVector) -> FlatVector:
        """Express each matrix of `values` in its eigenbases. Other parameters are unchanged."""
        return self._transform_matrices(jnp.matmul, self._split_sides(eigenbases), values)

    def unrotate(self, eigenbases: FlatBlocks, values: FlatVector) -> FlatVector:
        """The inverse of `rotate`."""
        return self._transform_matrices(multiply_transposed, self._split_sides(eigenbases), values)

    def refresh_eigenbases(
        self,
        statistics: FlatBlocks,
        eigenbases: FlatBlocks,
        first_moment: FlatVector,
        second_moment: FlatVector,
    ) -> tuple[FlatBlocks, FlatVector, FlatVector]:
        """Take one step of power iteration. Returns the new eigenbases, and Adam's moments in them."""
        with jax.default_matmul_precision("highest"):
            pairs = zip(self._split_sizes(statistics), self._split_sizes(eigenbases), strict=True)
            refreshed = jnp.concatenate([iterate_eigenbasis(*pair).ravel() for pair in pairs])
        old_blocks = self._split_sides(eigenbases)
        changes = {
            side: blocks @ old_blocks[side].mT for side, blocks in self._split_sides(refreshed).items()
        }
        # The variance of a sum of uncorrelated terms weighs each term by its squared coefficient.
        squares = jax.tree.map(jnp.square, changes)
        return (
            refreshed,
            self._transform_matrices(jnp.matmul, changes, first_moment),
            self._transform_matrices(jnp.matmul, squares, second_moment),
        )

    def _transform_matrices(
        self,
        multiply: Callable[[Blocks, BlockRows], BlockRows],
        blocks: Mapping[Side, Blocks],
        values: FlatVector,
    ) -> FlatVector:
        params = self._model.unflatten_params(values)
        for shape, stack in self._stack_matrices(params).items():
            for axis in (0, 1):
                side = _get_side(shape, axis)
                stack = multiply(blocks[side], _split_rows(stack, side.block_size)).reshape(stack.shape).mT
            start = 0
            for name in self._names_by_shape[shape]:
                spec = self._model.variable_specs[name]
                stop = start + _get_stack_shape(spec)[0]
                params[name], start = _unstack_parameter(spec, stack[start:stop]), stop
        return self._model.flatten_params(params)

    def _stack_matrices(self, params: Mapping[str, Array]) -> dict[tuple[int, int], Stack]:
        return {
            shape: jnp.concatenate(
                [_stack_parameter(self._model.variable_specs[name], params[name]) for name in names]
            )
            for shape, names in self._names_by_shape.items()
        }

    def _split_sides(self, flat: FlatBlocks) -> dict[Side, Blocks]:
        counts = [(side.block_size, count) for side, count in self._block_counts.items()]
        return dict(zip(self._block_counts, _split_blocks(flat, counts), strict=True))

    def _split_sizes(self, flat: FlatBlocks) -> list[Blocks]:
        counts: dict[int, int] = {}
        for side, count in self._block_counts.items():
            counts[side.block_size] = counts.get(side.block_size, 0) + count
        return _split_blocks(flat, list(counts.items()))


get_preconditioner = functools.lru_cache(maxsize=64)(Preconditioner)


def iterate_eigenbasis(statistics: Blocks, eigenbasis: Blocks) -> Blocks:
    """Multiply each vector by `statistics`, then orthonormalize in order of decreasing eigenvalue."""
    trace = jnp.trace(statistics, axis1=1, axis2=2)[:, None, None]
    vectors = eigenbasis @ (statistics / (trace + _EPSILON)) + _EIGENVALUE_SHIFT * eigenbasis
    order = jnp.argsort(-(vectors * eigenbasis).sum(axis=-1), axis=-1)
    return orthonormalize_rows(jnp.take_along_axis(vectors, order[..., None], axis=1))


def orthonormalize_rows(vectors: Blocks) -> Blocks:
    """Gram-Schmidt, applied twice for accuracy.

    `jnp.linalg.qr` would take a GPU's blocks one at a time, and on a CPU calls LAPACK, which can deadlock
    XLA's thread pool.
    """

    def orthonormalize_block(block: Block) -> Block:
        def add_row(index: Array, basis: Block) -> Block:
            row = block[index]
            for _ in range(2):
                row -= (basis @ row) @ basis
            row *= jax.lax.rsqrt(row @ row + _EPSILON)
            return jax.lax.dynamic_update_index_in_dim(basis, row, index, 0)

        return jax.lax.fori_loop(0, len(block), add_row, jnp.zeros_like(block))

    # XLA:CPU's batched matrix-vector product is 30 times slower than its plain one.
    if devices.is_cpu():
        return jax.lax.map(orthonormalize_block, vectors)
    return jax.vmap(orthonormalize_block)(vectors)


def _get_axis_order(spec: VariableSpec) -> list[int]:
    """The stored axes, with those that count matrices first."""
    return [*spec.stored_stack_axes, *spec.stored_matrix_axes]


def _get_stack_shape(spec: VariableSpec) -> tuple[int, tuple[int, int]]:
    """The number of matrices in a parameter, and their shape. Further axes are merged into the rows."""
    *sizes, column_count = (spec.stored_shape[axis] for axis in _get_axis_order(spec))
    stack_rank = len(spec.stored_stack_axes)
    return math.prod(sizes[:stack_rank]), (math.prod(sizes[stack_rank:]), column_count)


def _stack_parameter(spec: VariableSpec, stored: Float[Array, "*stored"]) -> Stack:
    return stored.transpose(_get_axis_order(spec)).reshape(-1, *_get_stack_shape(spec)[1])


def _unstack_parameter(spec: VariableSpec, stack: Stack) -> Float[Array, "*stored"]:
    order = _get_axis_order(spec)
    return stack.reshape([spec.stored_shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def _get_side(matrix_shape: tuple[int, int], axis: int) -> Side:
    block_size = max(size for size in range(1, MAX_BLOCK_SIZE + 1) if matrix_shape[axis] % size == 0)
    return Side(block_size, matrix_shape, axis)


def _split_rows(stack: Stack, block_size: int) -> BlockRows:
    return stack.reshape(-1, block_size, stack.shape[-1])


def _split_blocks(flat: FlatBlocks, sizes_and_counts: list[tuple[int, int]]) -> list[Blocks]:
    ends = np.cumsum([count * size**2 for size, count in sizes_and_counts])
    parts = jnp.split(flat, ends[:-1])
    return [part.reshape(-1, size, size) for part, (size, _) in zip(parts, sizes_and_counts, strict=True)]
