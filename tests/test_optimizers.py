"""SOAP compared with a NumPy reference and an eigendecomposition, and Muon compared with Optax."""

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from scipy.linalg import block_diag

from ltd_jax.config.schema import ModelSettings
from ltd_jax.models.adapters.flat_model import FlatModel
from ltd_jax.models.registry import ModelSpec, load_model_spec
from ltd_jax.runtime import devices
from ltd_jax.training import optimizer, soap

PARAM_SHAPES = {"bias": (5,), "exempt": (3, 3), "first": (6, 4), "second": (6, 4), "stacked": (2, 3, 12)}


class ParamsOnlyModel(nn.Module):
    vocab_size: int
    width: int
    layers: int
    no_decay = ("exempt",)

    @nn.compact
    def __call__(self, tokens):
        return [self.param(name, nn.initializers.normal(1), shape) for name, shape in PARAM_SHAPES.items()]


def run_reference_soap(params, gradients, block_sizes, refresh_interval):
    """Apply SOAP to one float64 matrix. The eigenbases are dense, with eigenvectors as columns."""
    statistics = [np.zeros((size, size)) for size in params.shape]
    left_basis, right_basis = map(np.eye, params.shape)
    first_moment = second_moment = np.zeros_like(params)

    def refresh_basis(matrix, basis, size):
        blocks = []
        for start in range(0, len(matrix), size):
            block = np.s_[start : start + size, start : start + size]
            vectors = (matrix[block] / np.trace(matrix[block]) + 1e-6 * np.eye(size)) @ basis[block]
            order = np.argsort(-np.diag(basis[block].T @ vectors))
            blocks.append(np.linalg.qr(vectors[:, order])[0])
        return block_diag(*blocks)

    for step, gradient in enumerate(gradients, 1):
        products = gradient @ gradient.T, gradient.T @ gradient
        statistics = [0.95 * old + 0.05 * new for old, new in zip(statistics, products, strict=True)]
        rotated_gradient = left_basis.T @ gradient @ right_basis
        first_moment = 0.95 * first_moment + 0.05 * rotated_gradient
        second_moment = 0.99 * second_moment + 0.01 * rotated_gradient**2
        update = first_moment / (1 - 0.95**step) / (np.sqrt(second_moment / (1 - 0.99**step)) + 1e-8)
        params = params - 0.1 * (left_basis @ update @ right_basis.T + 0.5 * params)
        if step % refresh_interval == 0:
            new_left_basis, new_right_basis = map(
                refresh_basis, statistics, (left_basis, right_basis), block_sizes
            )
            left_rotation, right_rotation = new_left_basis.T @ left_basis, right_basis.T @ new_right_basis
            first_moment = left_rotation @ first_moment @ right_rotation
            second_moment = left_rotation**2 @ second_moment @ right_rotation**2
            left_basis, right_basis = new_left_basis, new_right_basis
    return params


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_soap_matches_numpy_reference(platform, monkeypatch):
    monkeypatch.setattr(devices, "get_platform", lambda: platform)
    monkeypatch.setattr(soap, "MAX_BLOCK_SIZE", 6)
    model = FlatModel(ModelSpec("parameters", ParamsOnlyModel), ModelSettings(1, 1))
    initial_params = model.init_flat_params(0)
    gradients = np.random.default_rng(0).standard_normal((12, len(initial_params)), np.float32)
    state = optimizer.create_train_state("soap", model, initial_params)
    apply_gradient = jax.jit(lambda *inputs: optimizer.apply_gradient("soap", model, *inputs, 0.1, 0.5))
    refresh_eigenbases = jax.jit(lambda state: optimizer.refresh_eigenbases(model, state))
    for step, gradient in enumerate(gradients):
        state = apply_gradient(state, gradient, step)
        state = refresh_eigenbases(state) if step % 4 == 3 else state

    def get_matrix(flat_params, name):
        return np.float64(model.unflatten_params(flat_params)[name]).reshape(6, -1)

    for name, block_sizes in {"first": (6, 4), "second": (6, 4), "stacked": (6, 6)}.items():
        matrix_gradients = [get_matrix(gradient, name) for gradient in gradients]
        expected = run_reference_soap(get_matrix(initial_params, name), matrix_gradients, block_sizes, 4)
        np.testing.assert_allclose(get_matrix(state.flat_params, name), expected, atol=1e-4)

    adam = optax.adam(0.1, 0.95, 0.99)
    expected, opt_state = initial_params[:14], adam.init(initial_params[:14])  # `bias` and `exempt`.
    for gradient in gradients:
        updates, opt_state = adam.update(gradient[:14], opt_state)
        expected = expected + updates
    np.testing.assert_allclose(state.flat_params[:14], expected, atol=1e-5)


def test_soap_preconditions_each_layer_and_each_complex_part_separately():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + self.param("kernel", nn.initializers.ones, (6, 4), np.complex64).real.sum(), None

    class ScannedModel(ParamsOnlyModel):
        @nn.compact
        def __call__(self, tokens):
            return nn.scan(Layer, variable_axes={"params": 1}, split_rngs={"params": True}, length=3)()(
                0.0, None
            )

    model = FlatModel(load_model_spec(ScannedModel), ModelSettings(1, 1))
    gradients = np.random.default_rng(0).standard_normal((8, 2, 6, 3, 4), np.float32)
    state = optimizer.create_train_state("soap", model, np.ones(model.flat_size, np.float32))
    apply_gradient = jax.jit(lambda *inputs: optimizer.apply_gradient("soap", model, *inputs, 0.1, 0.5))
    refresh_eigenbases = jax.jit(lambda state: optimizer.refresh_eigenbases(model, state))
    for step, gradient in enumerate(gradients):
        state = apply_gradient(state, gradient.ravel(), step)
        state = refresh_eigenbases(state) if step % 4 == 3 else state
    for part, layer in np.ndindex(2, 3):
        expected = run_reference_soap(np.ones((6, 4)), np.float64(gradients[:, part, :, layer]), (6, 4), 4)
        np.testing.assert_allclose(state.flat_params.reshape(2, 6, 3, 4)[part, :, layer], expected, atol=1e-4)


@pytest.mark.parametrize("rank", [0, 3, 64])
def test_power_iteration_stays_orthonormal_and_finds_eigenvectors(rank):
    expected = np.linalg.qr(np.random.default_rng(0).standard_normal((64, 64)))[0]
    eigenvalues = 1e-6 * 0.5 ** np.arange(64) * (np.arange(64) < rank)
    statistics = np.float32(expected * eigenvalues @ expected.T)[None]
    basis, iterate_eigenbasis = np.eye(64, dtype=np.float32)[None], jax.jit(soap.iterate_eigenbasis)
    for _ in range(20):
        basis = iterate_eigenbasis(statistics, basis)
        np.testing.assert_allclose(basis[0] @ basis[0].T, np.eye(64), atol=1e-4)
    np.testing.assert_allclose(np.abs(np.diag(basis[0] @ expected))[: min(rank, 10)], 1, atol=1e-4)


@pytest.mark.parametrize("hidden_count", [0, 2])
def test_muon_matches_optax_on_hidden_matrices_and_adamw_elsewhere(hidden_count):
    class Model(ParamsOnlyModel):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Conv(4, (2,))(nn.Embed(self.vocab_size, 4)(tokens))
            for index in range(hidden_count):
                x = nn.Dense(6 - 3 * index, name=f"hidden_{index}")(x)
            return nn.Dense(self.vocab_size)(x)

    model = FlatModel(load_model_spec(Model), ModelSettings(1, 1))
    state = optimizer.create_train_state("muon", model, model.init_flat_params(0))
    params = model.unflatten_params(state.flat_params)
    labels = {name: "muon" if name.startswith("hidden") and "kernel" in name else "adamw" for name in params}
    transforms = {
        "muon": optax.contrib.muon(0.1, consistent_rms=0.2),
        "adamw": optax.adamw(0.1, b2=0.98, weight_decay=0),
    }
    reference = optax.partition(transforms, labels)
    opt_state, update_reference = reference.init(params), jax.jit(reference.update)
    apply_gradient = jax.jit(lambda *inputs: optimizer.apply_gradient("muon", model, *inputs, 0.1, 0))
    gradients = np.random.default_rng(0).standard_normal((4, model.flat_size), np.float32)
    for step, gradient in enumerate(gradients):
        state = apply_gradient(state, gradient, step)
        updates, opt_state = update_reference(model.unflatten_params(gradient), opt_state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(state.flat_params, model.flatten_params(params), atol=1e-5)
