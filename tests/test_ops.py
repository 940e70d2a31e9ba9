"""Every portable fast path against its reference, in outputs and gradients."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ltd_jax.models import positions
from ltd_jax.ops import attention, lstm, mlp, selective_scan
from ltd_jax.ops.attention import reference as attention_reference
from ltd_jax.ops.convolution import causal_convolution
from ltd_jax.ops.dense import project
from ltd_jax.ops.lstm import reference as lstm_reference
from ltd_jax.ops.mlp import reference as mlp_reference
from ltd_jax.ops.noise import sample_uniform
from ltd_jax.ops.norm import normalize_rows
from ltd_jax.ops.selective_scan import chunked, sequential
from ltd_jax.ops.selective_scan import reference as scan_reference
from ltd_jax.runtime import devices


@pytest.fixture(params=["cpu", "gpu"])
def platform(request, monkeypatch):
    """The implementations selected for an accelerator are plain JAX, so they also run on a CPU."""
    monkeypatch.setattr(devices, "get_platform", lambda: request.param)


def sample_normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_matches_reference(function, reference, inputs):
    @functools.partial(jax.jit, static_argnums=0)
    def compute_output_and_gradients(function, inputs):
        output, pullback = jax.vjp(function, *inputs)
        return output, *pullback(sample_normal(output.shape)[0])

    actual_results = compute_output_and_gradients(function, inputs)
    expected_results = compute_output_and_gradients(reference, inputs)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * max(1, np.abs(expected).max()), rtol=0)


@pytest.mark.parametrize("output_size", [3, 9])
def test_project_matches_dot(output_size, platform):
    assert_matches_reference(project, jnp.dot, sample_normal((2, 4, 5), (5, output_size)))


@pytest.mark.parametrize("subtract_mean", [True, False])
def test_norm_matches_definition(subtract_mean, platform):
    def normalize_by_definition(x, gain):
        x = x - subtract_mean * x.mean(axis=-1, keepdims=True)
        return gain * x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-5)

    x, gain = sample_normal((6, 10), (1, 10))
    assert_matches_reference(
        lambda x, gain: normalize_rows(x, gain, subtract_mean), normalize_by_definition, [x + 2, gain]
    )


@pytest.mark.parametrize(("seq_len", "conv_width"), [(7, 4), (2, 4), (3, 1)])
def test_convolution_matches_lax(seq_len, conv_width):
    def convolve_with_lax(x, conv_kernel):
        return jax.lax.conv_general_dilated(
            x,
            conv_kernel[:, None],
            window_strides=(1,),
            padding=[(conv_width - 1, 0)],
            dimension_numbers=("NWC", "WIO", "NWC"),
            feature_group_count=5,
        )

    inputs = sample_normal((2, seq_len, 5), (conv_width, 5))
    assert_matches_reference(causal_convolution, convolve_with_lax, inputs)


def test_mlp_matches_reference(platform):
    assert_matches_reference(mlp.relu_mlp, mlp_reference.relu_mlp, sample_normal((2, 3, 4), (4, 16), (16, 4)))


@pytest.mark.parametrize("seq_len", [1, 9])
def test_lstm_matches_reference(seq_len, platform):
    inputs = sample_normal((seq_len, 3, 20), (5, 20), (1, 20))
    assert_matches_reference(lstm.lstm_scan, lstm_reference.lstm_scan, inputs)


@pytest.mark.parametrize("seq_len", [3, 8, 19], ids=["below head_dim", "one block", "partial last block"])
def test_attention_matches_reference(seq_len, platform, monkeypatch):
    monkeypatch.setattr(attention.portable, "QUERY_BLOCK_SIZE", 8)
    inputs = sample_normal(*[(2, seq_len, 3, 4)] * 3)
    assert_matches_reference(attention.causal_attention, attention_reference.causal_attention, inputs)


@pytest.mark.parametrize(
    ("compute_bias", "get_expected_bias"),
    [
        (positions.compute_alibi_bias, lambda head, distance: -distance / [4, 16, 64, 256][head]),
        (
            positions.compute_hard_alibi_bias,
            lambda head, distance: 0 if distance < [1, 2, 99, 99][head] else -1e9,
        ),
    ],
    ids=["alibi", "hard_alibi"],
)
def test_biased_attention_matches_reference(compute_bias, get_expected_bias, monkeypatch):
    bias = np.zeros((1, 4, 11, 11), np.float32)
    for head, query_index, key_index in np.ndindex(4, 11, 11):
        bias[0, head, query_index, key_index] = get_expected_bias(head, query_index - key_index)
    monkeypatch.setattr(attention.portable, "QUERY_BLOCK_SIZE", 8)
    assert_matches_reference(
        functools.partial(attention.causal_attention, bias=functools.partial(compute_bias, 4)),
        functools.partial(attention_reference.causal_attention, bias=bias),
        sample_normal(*[(2, 11, 4, 4)] * 3),
    )


def test_stick_breaking_attention_matches_reference(monkeypatch):
    monkeypatch.setattr(attention.portable, "QUERY_BLOCK_SIZE", 3)
    inputs = sample_normal(*[(2, 5, 3, 4)] * 3)
    assert_matches_reference(
        attention.stick_breaking_attention, attention_reference.stick_breaking_attention, inputs
    )


@pytest.mark.parametrize("block_size", [3, 8])
def test_moving_attention_matches_reference(block_size, monkeypatch):
    monkeypatch.setattr(attention.moving, "QUERY_BLOCK_SIZE", block_size)
    inputs = sample_normal(*[(2, 5, 3, 4)] * 3, (2, 5, 3, 3))
    assert_matches_reference(attention.moving_attention, attention_reference.moving_attention, inputs)


def test_attention_does_not_overflow_on_large_scores():
    query, key, value = sample_normal(*[(1, 6, 1, 4)] * 3)
    np.testing.assert_allclose(
        attention.causal_attention(1e4 * query, key, value),
        attention_reference.causal_attention(1e4 * query, key, value),
        atol=1e-5,
    )


@pytest.mark.skipif(not devices.has_cudnn_attention(), reason="needs an Ampere or later NVIDIA GPU")
@pytest.mark.parametrize("seq_len", [45, 84])
def test_cudnn_attention_matches_portable(seq_len):
    *inputs, d_output = (jnp.asarray(x, jnp.bfloat16) for x in sample_normal(*[(2, seq_len, 4, 16)] * 4))
    results = []
    for implementation in ("cudnn", "portable"):
        attend = functools.partial(attention.causal_attention, implementation=implementation)
        output, pullback = jax.vjp(attend, *inputs)
        results.append(np.float32([output, *pullback(d_output)]))
    np.testing.assert_allclose(*results, atol=0.08)


@pytest.mark.parametrize(
    ("capability", "is_supported"), [("7.5", False), ("8.0", True), ("10.0", True), ("gfx942", False)]
)
def test_cudnn_attention_requires_ampere(capability, is_supported, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability=capability)])
    assert devices.has_cudnn_attention() == is_supported


def sample_scan_inputs(seq_len):
    x, delta, a, b, c = sample_normal(*[(5, seq_len, 6)] * 2, (3, 6), *[(5, seq_len, 3)] * 2)
    return x, 0.3 * np.abs(delta), -np.abs(a), b, c


@pytest.mark.parametrize(("seq_len", "chunk_size"), [(1, None), (11, 4), (11, 16)])
def test_chunked_scan_matches_reference(seq_len, chunk_size):
    scan = functools.partial(chunked.chunked_scan, chunk_size=chunk_size)
    assert_matches_reference(scan, scan_reference.selective_scan, sample_scan_inputs(seq_len))


@pytest.mark.parametrize(("seq_len", "sequences_per_tile"), [(1, 5), (11, 2), (11, 0.5)])
def test_sequential_scan_matches_reference(seq_len, sequences_per_tile, monkeypatch):
    monkeypatch.setattr(sequential, "_MAX_TILE_STATE_ELEMENTS", int(3 * 6 * sequences_per_tile))
    inputs = sample_scan_inputs(seq_len)
    assert_matches_reference(sequential.sequential_scan, scan_reference.selective_scan, inputs)


@pytest.mark.parametrize(
    ("platform_name", "implementation", "expected"),
    [
        ("cpu", "auto", sequential.sequential_scan),
        ("gpu", "auto", chunked.chunked_scan),
        ("tpu", "auto", chunked.chunked_scan),
        ("cpu", "associative", chunked.chunked_scan),
        ("gpu", "sequential", sequential.sequential_scan),
    ],
)
def test_scan_is_selected_by_name_or_platform(platform_name, implementation, expected, monkeypatch):
    monkeypatch.setenv("LTD_JAX_KERNELS", "none")
    monkeypatch.setattr(devices, "get_platform", lambda: platform_name)
    assert selective_scan.select_implementation(implementation, (128, 8, 256), 16, "float32") is expected


def test_noise_is_uniform_and_uncorrelated():
    noise, other_noise = (np.asarray(sample_uniform(jax.random.key(seed), (1024, 256))) for seed in (0, 1))
    assert noise.min() >= 0 and noise.max() < 1
    # Both bounds are five standard deviations.
    bin_counts = np.histogram(noise, bins=64, range=(0, 1))[0]
    assert np.abs(bin_counts - 4096).max() < 5 * 64
    for other in (other_noise, np.roll(noise, 1, axis=0), np.roll(noise, 1, axis=1)):
        assert abs(np.corrcoef(noise.ravel(), other.ravel())[0, 1]) < 5 / 512
