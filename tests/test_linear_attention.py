"""The linear-attention family against its recurrence, and against independent implementations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from ltd_jax.models import MODELS
from ltd_jax.ops.linear_attention import chunked, linear_attention, reference
from ltd_jax.ops.linear_attention.shapes import MIN_CHANNEL_LOG_DECAY

RECURRENT_MODELS = ["mamba2", "gla", "gated_deltanet"]
WIDTH, HEADS = 16, 2


def sample_inputs(seq_len, key_heads, decay_dim, has_beta):
    rng = np.random.default_rng(0)
    query, key = rng.standard_normal((2, 2, seq_len, key_heads, 5), np.float32)
    # Decays from nearly 1 down to the lower bound.
    log_decay = MIN_CHANNEL_LOG_DECAY * rng.random((2, seq_len, 3, decay_dim), np.float32) ** 6
    beta = 2 * rng.random((2, seq_len, 3, 1), np.float32) if has_beta else None
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    return query, key, rng.standard_normal((2, seq_len, 3, 4), np.float32), log_decay, beta


def compute_output_and_gradients(function, inputs):
    def differentiate(inputs):
        output, pullback = jax.vjp(function, *inputs)
        return output, pullback(jnp.cos(jnp.arange(output.size)).reshape(output.shape))

    return jax.tree.leaves(jax.jit(differentiate)(inputs))


@pytest.mark.parametrize(
    ("seq_len", "key_heads", "decay_dim", "has_beta"),
    [(37, 1, 1, False), (37, 3, 5, False), (37, 3, 1, True), (11, 3, 5, True), (1, 3, 1, True)],
)
def test_chunked_form_equals_the_recurrence(seq_len, key_heads, decay_dim, has_beta):
    inputs = sample_inputs(seq_len, key_heads, decay_dim, has_beta)
    actual = compute_output_and_gradients(
        functools.partial(chunked.linear_attention, max_chunk_size=16), inputs
    )
    expected = compute_output_and_gradients(reference.linear_attention, inputs)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-4)


def test_strongest_channel_decay_and_repeated_reflections_stay_exact():
    query, key, value, log_decay, beta = sample_inputs(64, 3, 5, True)
    cases = [
        (query, key, value, np.full_like(log_decay, MIN_CHANNEL_LOG_DECAY), None),
        # One key with beta = 2 is the worst case for the triangular inverse.
        (query, np.broadcast_to(key[:, :1], key.shape), value, 0 * beta, np.full_like(beta, 2)),
    ]
    for inputs in cases:
        expected = jax.jit(reference.linear_attention)(*inputs)
        np.testing.assert_allclose(
            jax.jit(linear_attention)(*inputs), expected, atol=2e-4 * np.abs(expected).max()
        )


@pytest.mark.parametrize("name", RECURRENT_MODELS)
def test_gradient_is_finite_over_16384_tokens_in_bfloat16(name):
    options = {"negative_eigenvalues": True} if name == "gated_deltanet" else {}
    model, rng = MODELS[name](8, 8, 1, jnp.bfloat16, heads=2, **options), np.random.default_rng(0)
    tokens = rng.integers(8, size=(1, 16_384))
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens)
    # Large parameters give decays of nearly 0 and of nearly 1.
    variables = jax.tree.map(lambda leaf: 3 * rng.standard_normal(leaf.shape, np.float32), shapes)
    gradients = jax.jit(jax.grad(lambda variables: model.apply(variables, tokens).var()))(variables)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize(("name", "min_rate"), [("mamba2", 1), ("gated_deltanet", 0), ("gla", None)])
def test_assembled_model_has_its_authors_initialization(name, min_rate):
    model = MODELS[name](56, 256, 2, heads=128)
    params = flatten_dict(
        jax.jit(model.init)(jax.random.key(0), np.zeros((1, 2), int))["params"]["mixer_1"], sep="/"
    )
    if min_rate is not None:
        log10_deltas = np.log10(np.logaddexp(0, params["decay/delta_bias"]))
        assert -3.001 < log10_deltas.min() < -2.8 and -1.2 < log10_deltas.max() < -0.999
        rates = np.exp(params["decay/A_log"])
        assert min_rate <= rates.min() < min_rate + 1 and 15 < rates.max() <= 16
    if name == "mamba2":
        np.testing.assert_array_equal(params["D"], 1)
        assert np.abs(params["output/kernel"]).max() == pytest.approx((512 * 2) ** -0.5, rel=0.01)
    else:
        deviations = [np.std(value) for path, value in params.items() if path.endswith("kernel")]
        np.testing.assert_allclose(deviations, 0.02, rtol=0.1)


def convert_convolution(torch, params, names):
    return torch.cat([params[f"{name}_conv_kernel"] for name in names], dim=1).T[:, None]


def apply_peer_mamba2(torch, params, x):
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    config = Mamba2Config(
        hidden_size=WIDTH, num_heads=HEADS, head_dim=WIDTH, state_size=6, n_groups=1, chunk_size=8
    )
    projections = [params[f"{name}/kernel"] for name in ("gate", "input", "b", "c", "decay/delta")]
    peer_params = {
        "in_proj.weight": torch.cat(projections, dim=1).T,
        "conv1d.weight": convert_convolution(torch, params, ["input", "b", "c"]),
        "conv1d.bias": torch.cat([params[f"{name}_conv_bias"] for name in ("input", "b", "c")]),
        "dt_bias": params["decay/delta_bias"],
        "A_log": params["decay/A_log"],
        "D": params["D"],
        "norm.weight": params["norm/gain"],
        "out_proj.weight": params["output/kernel"].T,
    }
    return torch.func.functional_call(Mamba2Mixer(config, 0), peer_params, x, strict=True)


def apply_peer_gated_deltanet(torch, params, x, negative_eigenvalues):
    from transformers.models.olmo_hybrid.modeling_olmo_hybrid import OlmoHybridConfig, OlmoHybridGatedDeltaNet

    config = OlmoHybridConfig(
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        linear_num_key_heads=HEADS,
        linear_num_value_heads=HEADS,
        linear_key_head_dim=WIDTH // HEADS,
        linear_value_head_dim=2 * WIDTH // HEADS,
        linear_allow_neg_eigval=negative_eigenvalues,
    )
    names = {"q": "query", "k": "key", "v": "value", "a": "decay/delta", "b": "beta"}
    names |= {"g": "output/gate", "o": "output/projection"}
    peer_params = {f"{letter}_proj.weight": params[f"{name}/kernel"].T for letter, name in names.items()} | {
        "conv1d.weight": convert_convolution(torch, params, ["query", "key", "value"]),
        "dt_bias": params["decay/delta_bias"],
        "A_log": params["decay/A_log"],
        "o_norm.weight": params["output/norm/gain"],
    }
    return torch.func.functional_call(OlmoHybridGatedDeltaNet(config, 0), peer_params, x, strict=True)


def apply_peer_gla(torch, params, x):
    """The library's layer needs Triton kernels, so its recurrence is wrapped as the paper describes."""
    from fla.ops.gla.naive import naive_recurrent_gla

    functional = torch.nn.functional
    decay_logits = x @ params["decay_down/kernel"] @ params["decay_up/kernel"] + params["decay_up/bias"]
    inputs = [x @ params[f"{name}/kernel"] for name in ("query", "key", "value")]
    inputs.append(functional.logsigmoid(decay_logits) / 16)
    y, _ = naive_recurrent_gla(*(array.unflatten(-1, (HEADS, -1)) for array in inputs))
    y = functional.rms_norm(y, y.shape[-1:], params["output/norm/gain"], eps=1e-5).flatten(2)
    return (y * functional.silu(x @ params["output/gate/kernel"])) @ params["output/projection/kernel"]


@pytest.mark.parametrize(
    ("name", "options", "apply_peer"),
    [
        ("mamba2", {"state_size": 6}, apply_peer_mamba2),
        ("gla", {}, apply_peer_gla),
        *[
            ("gated_deltanet", options, functools.partial(apply_peer_gated_deltanet, **options))
            for options in ({"negative_eigenvalues": False}, {"negative_eigenvalues": True})
        ],
    ],
)
@pytest.mark.filterwarnings("ignore:Triton is not supported")
def test_mixer_output_and_gradients_match_an_independent_implementation(name, options, apply_peer):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    pytest.importorskip("fla")
    mixer, rng = MODELS[name](56, WIDTH, 1, heads=HEADS, **options).mixer(), np.random.default_rng(0)
    x, d_output = rng.standard_normal((2, 2, 70, WIDTH), np.float32)
    shapes = jax.eval_shape(mixer.init, jax.random.key(0), x)["params"]
    params = jax.tree.map(lambda leaf: 0.4 * rng.standard_normal(leaf.shape, np.float32), shapes)

    @jax.jit
    def compute_output_and_gradient(params):
        output, pullback = jax.vjp(lambda params: mixer.apply({"params": params}, x), params)
        return output, *pullback(d_output)

    output, gradients = compute_output_and_gradient(params)
    torch_params = {
        path: torch.tensor(value, requires_grad=True) for path, value in flatten_dict(params, sep="/").items()
    }
    expected = apply_peer(torch, torch_params, torch.tensor(x))
    expected.backward(torch.tensor(d_output))
    np.testing.assert_allclose(output, expected.detach(), atol=1e-4 * np.abs(output).max())
    for path, gradient in flatten_dict(gradients, sep="/").items():
        expected_gradient = torch_params[path].grad.numpy()
        np.testing.assert_allclose(
            gradient, expected_gradient, atol=1e-3 * np.abs(expected_gradient).max(), err_msg=path
        )
