"""The Hopper kernels against their references, in outputs and gradients, and when each is selected.

A CPU runs them in Pallas's interpreter. On a GPU: LTD_JAX_TEST_PLATFORM=cuda pytest tests/test_hopper.py
"""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_ops import sample_normal

from ltd_jax.models import MODELS
from ltd_jax.ops import attention, hopper, lstm, mlp, selective_scan
from ltd_jax.ops.attention import reference as attention_reference
from ltd_jax.ops.hopper import verification
from ltd_jax.ops.lstm import reference as lstm_reference
from ltd_jax.ops.mlp import reference as mlp_reference
from ltd_jax.ops.selective_scan import reference as scan_reference
from ltd_jax.runtime import devices

IS_HOPPER = hopper.is_enabled()
requires_hopper = pytest.mark.skipif(not IS_HOPPER, reason="too slow for the interpreter")
pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels need JAX 0.11")


def combine_cases(small, large):
    return [*small, *(pytest.param(*case, marks=requires_hopper) for case in large)]


@pytest.fixture(autouse=True)
def selected_kernels(monkeypatch):
    """Enables every kernel without verification, and records the names of those that are selected."""
    names = set()

    def record_kernel(kernel_name, create_comparison, **shape):
        names.add(kernel_name)
        return True

    monkeypatch.setenv("LTD_JAX_KERNELS", "all")
    monkeypatch.setattr(verification, "is_verified", record_kernel)
    return names


@pytest.fixture
def hopper_device(monkeypatch):
    """A real Hopper GPU, or else Pallas's interpreter."""
    if IS_HOPPER:
        yield
        return
    from jax.experimental.pallas import mosaic_gpu as plgpu

    monkeypatch.setattr(devices, "get_compute_capability", lambda: 9.0)
    # The interpreter supports neither predicates, which here are always true, nor products from registers.
    copy_smem_to_gmem = plgpu.copy_smem_to_gmem
    monkeypatch.setattr(
        "jax._src.pallas.mosaic_gpu.primitives.copy_smem_to_gmem",
        lambda *refs, predicate=None, **options: copy_smem_to_gmem(*refs, **options),
    )
    monkeypatch.setattr(
        "ltd_jax.ops.attention.hopper_kernel.multiply_tiles",
        lambda left, right: jnp.dot(left[...], right[...], preferred_element_type=jnp.float32),
    )
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
        yield


def assert_close_to_reference(fused, reference, inputs, tolerance):
    """The reference gets the same values in float32. On a GPU, both are mapped over a group of two runs."""

    def compute_output_and_gradients(function, *inputs):
        output, pullback = jax.vjp(function, *inputs)
        return output, *pullback(sample_normal(output.shape)[0].astype(jnp.bfloat16).astype(output.dtype))

    def evaluate_function(function, inputs):
        evaluate_run = functools.partial(compute_output_and_gradients, function)
        if not IS_HOPPER:
            return jax.jit(evaluate_run)(*inputs)
        return jax.jit(jax.vmap(evaluate_run))(*(np.stack([x, x[::-1]]) for x in inputs))

    actual_results = evaluate_function(fused, inputs)
    with jax.default_matmul_precision("highest"):
        expected_results = evaluate_function(reference, [np.float32(x) for x in inputs])
    relative_errors = [
        np.linalg.norm(np.float32(actual) - expected) / np.linalg.norm(expected)
        for actual, expected in zip(actual_results, expected_results, strict=True)
    ]
    np.testing.assert_array_less(relative_errors, tolerance)


@pytest.mark.parametrize(
    ("batch_size", "seq_len", "channel_count", "state_size", "dtype", "segment_length"),
    combine_cases(
        small=[(1, 11, 128, 8, "float32", None), (1, 35, 128, 8, "float32", 8)],
        large=[
            (128, 85, 256, 16, "float32", None),
            (16, 47, 128, 16, "bfloat16", None),
            (3, 2, 384, 64, "float32", None),
            (2, 1000, 256, 16, "float32", None),
        ],
    ),
)
def test_scan_kernel_matches_reference(
    batch_size, seq_len, channel_count, state_size, dtype, segment_length, monkeypatch, hopper_device
):
    from ltd_jax.ops.selective_scan import hopper_kernel

    if segment_length:
        monkeypatch.setattr(hopper_kernel, "_SEGMENT_LENGTH", segment_length)
    x_shape, selection_shape = (batch_size, seq_len, channel_count), (batch_size, seq_len, state_size)
    x, delta, a, b, c = sample_normal(*[x_shape] * 2, (state_size, channel_count), *[selection_shape] * 2)
    inputs = [x.astype(dtype), 0.03 * np.abs(delta), -np.abs(a), b, c]
    tolerance = 1e-5 if dtype == "float32" else 5e-3
    assert_close_to_reference(hopper_kernel.fused_scan, scan_reference.selective_scan, inputs, tolerance)


@pytest.mark.parametrize(
    ("seq_len", "batch_size", "width"),
    combine_cases(
        small=[(4, 16, 64), (3, 64, 192)],
        large=[(85, 128, 64), (47, 128, 128), (35, 128, 256), (85, 128, 512)],
    ),
)
def test_lstm_kernel_matches_reference(seq_len, batch_size, width, hopper_device, selected_kernels):
    input_projection, recurrent_kernel, bias = sample_normal(
        (seq_len, batch_size, 4 * width), (width, 4 * width), (1, 4 * width)
    )
    inputs = [x.astype(jnp.bfloat16) for x in (input_projection, recurrent_kernel / width**0.5, bias)]
    assert_close_to_reference(lstm.lstm_scan, lstm_reference.lstm_scan, inputs, 0.015)
    assert selected_kernels == {"lstm"}


@pytest.mark.parametrize(
    ("row_count", "width"), combine_cases(small=[(256, 64)], large=[(8192, 64), (5120, 128)])
)
def test_mlp_kernel_matches_reference(row_count, width, hopper_device, selected_kernels):
    x, up, down = sample_normal((row_count, width), (width, 4 * width), (4 * width, width))
    inputs = [array.astype(jnp.bfloat16) for array in (x, up / width**0.5, down)]
    assert_close_to_reference(mlp.relu_mlp, mlp_reference.relu_mlp, inputs, 0.01)
    assert selected_kernels == {"mlp"}


@pytest.mark.parametrize(
    ("batch_size", "seq_len", "head_count", "head_dim"),
    combine_cases(
        small=[(1, 13, 2, 32), (1, 72, 1, 64)],
        large=[(128, 35, 4, 16), (128, 85, 4, 32), (128, 59, 4, 64), (64, 128, 2, 128)],
    ),
)
def test_attention_kernel_matches_reference(batch_size, seq_len, head_count, head_dim, hopper_device):
    from ltd_jax.ops.attention.hopper_kernel import fused_attention

    qkv = sample_normal((batch_size, seq_len, 3 * head_count * head_dim))[0].astype(jnp.bfloat16)
    assert_close_to_reference(
        functools.partial(fused_attention, head_count=head_count),
        functools.partial(attend_by_reference, head_count=head_count),
        [qkv],
        0.01,
    )


def attend_by_reference(qkv, head_count):
    query, key, value = (x.reshape(*qkv.shape[:2], head_count, -1) for x in jnp.split(qkv, 3, axis=-1))
    return attention_reference.causal_attention(query, key, value).reshape(*qkv.shape[:2], -1)


@pytest.mark.parametrize(
    ("name", "width", "kernel_count"),
    [("lstm", 256, 2), ("lstm_attention", 64, 4), ("transformer", 64, 4), ("mamba", 64, 2)],
)
def test_vmapped_gradient_lowers_for_cuda(name, width, kernel_count, monkeypatch):
    model, tokens = MODELS[name](56, width, 1, jnp.bfloat16), np.zeros((64, 11), np.int32)
    with monkeypatch.context() as patch:
        patch.setenv("LTD_JAX_KERNELS", "none")
        init_group = jax.vmap(lambda seed: model.init(jax.random.key(seed), tokens))
        variables = jax.eval_shape(init_group, np.arange(2))
    monkeypatch.setattr(devices, "get_compute_capability", lambda: 9.0)
    monkeypatch.setattr(devices, "get_platform", lambda: "gpu")
    compute_gradients = jax.jit(jax.vmap(jax.grad(lambda variables: model.apply(variables, tokens).sum())))
    program = compute_gradients.trace(variables).lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("custom_call @mosaic_gpu") == kernel_count


@pytest.mark.parametrize(
    ("name", "options", "default_kernels", "opt_in_kernels"),
    [
        ("lstm_attention", {}, {"lstm", "attention"}, set()),
        ("transformer", {}, {"attention"}, {"mlp"}),
        ("transformer", {"attention": "portable"}, set(), {"mlp"}),
        ("transformer", {"positions": "rope"}, set(), {"mlp"}),
        ("mamba", {}, {"selective_scan"}, set()),
    ],
)
def test_kernels_are_selected_only_on_hopper(
    name, options, default_kernels, opt_in_kernels, selected_kernels, monkeypatch
):
    model, tokens = MODELS[name](56, 64, 1, jnp.bfloat16, **options), np.zeros((16, 8), np.int32)

    def trace_selected_kernels(mode, capability="9.0", jax_version=(0, 11)):
        selected_kernels.clear()
        monkeypatch.setenv("LTD_JAX_KERNELS", mode)
        monkeypatch.setattr(hopper, "jax", SimpleNamespace(__version_info__=jax_version))
        monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability=capability)])
        jax.eval_shape(lambda: model.apply(model.init(jax.random.key(0), tokens), tokens))
        return selected_kernels

    assert trace_selected_kernels("") == default_kernels
    assert trace_selected_kernels("all") == default_kernels | opt_in_kernels
    assert not trace_selected_kernels("none")
    for capability in ("7.5", "8.0", "10.0", "gfx942"):  # A T4, an A100, a B200 and an AMD GPU.
        assert not trace_selected_kernels("all", capability)
    assert not trace_selected_kernels("all", jax_version=(0, 10))
    with pytest.raises(ValueError, match="none, tried or all"):
        trace_selected_kernels("off")


@pytest.mark.parametrize(
    ("operation", "shape"),
    [
        (lstm, {"seq_len": 3, "batch_size": 16, "width": 64}),
        (mlp, {"row_count": 128, "width": 64}),
        (attention, {"batch_size": 1, "seq_len": 8, "width": 64, "head_count": 1}),
        (
            selective_scan,
            {"batch_size": 1, "seq_len": 5, "channel_count": 128, "state_size": 8, "dtype": "bfloat16"},
        ),
    ],
    ids=["lstm", "mlp", "attention", "selective_scan"],
)
def test_real_kernel_passes_verification(operation, shape, hopper_device, monkeypatch):
    def map_sequentially(function):
        return lambda *inputs: jax.lax.map(lambda run_inputs: function(*run_inputs), inputs)

    comparison = operation._create_comparison(**shape)
    if not IS_HOPPER:  # The interpreter has no rule for vmap.
        monkeypatch.setattr(verification, "jax", SimpleNamespace(**vars(jax) | {"vmap": map_sequentially}))
    assert max(verification.compute_relative_errors(comparison)) < comparison.tolerance / 2
