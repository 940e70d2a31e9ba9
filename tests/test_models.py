"""The properties that every built-in model must have, then those of individual architectures."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.traverse_util import flatten_dict

from ltd_jax.models import MODELS, Backbone, dropout
from ltd_jax.models.positions import apply_rope, compute_sinusoids
from ltd_jax.models.transformer import POSITION_ENCODINGS
from ltd_jax.runtime import devices

VOCAB_SIZE = 56
TRANSFORMER_VARIANTS = {
    encoding: {"positions": encoding}
    for encoding in POSITION_ENCODINGS
    if encoding not in ("sinusoidal", "none")
} | {"convolution": {"conv_width": 4}, "window": {"window": 4}}
# These two run no operation that the others do not.
ARCHITECTURES = [name for name in MODELS if name not in ("transformer_nope", "hybrid")]
for_each_variant = pytest.mark.parametrize("name", [*MODELS, *TRANSFORMER_VARIANTS])
for_each_architecture = pytest.mark.parametrize("name", ARCHITECTURES)
for_each_operation = pytest.mark.parametrize("name", [*ARCHITECTURES, "hard_alibi", "stick_breaking"])


def build_model(name, **fields):
    fields = (
        {"vocab_size": VOCAB_SIZE, "width": 16, "layers": 2} | TRANSFORMER_VARIANTS.get(name, {}) | fields
    )
    return MODELS["transformer" if name in TRANSFORMER_VARIANTS else name](**fields)


def sample_tokens(*shape):
    return np.random.default_rng(0).integers(VOCAB_SIZE, size=shape, dtype=np.int32)


def init_params(model):
    return jax.jit(model.init)(jax.random.key(0), sample_tokens(1, 2))["params"]


def get_param_shapes(model):
    return jax.eval_shape(model.init, jax.random.key(0), sample_tokens(1, 2))["params"]


@functools.cache
def sample_params(name):
    """Parameters that are all nonzero, because a zero could hide a causality violation."""
    rng, shapes = np.random.default_rng(0), get_param_shapes(build_model(name))
    return jax.tree.map(lambda leaf: 0.4 * rng.standard_normal(leaf.shape, np.float32), shapes)


@functools.partial(jax.jit, static_argnums=0)
def compute_logits(model, params, tokens):
    return model.apply({"params": params}, tokens)


def compute_loss(model, params, tokens, dropout_key=None):
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    logits = model.apply({"params": params}, tokens[:, :-1], rngs=rngs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def compute_flat_gradient(model, params, tokens):
    return flatten_tree(jax.jit(jax.grad(functools.partial(compute_loss, model)))(params, tokens))


@functools.cache
def compute_baseline_gradient(name):
    return compute_flat_gradient(build_model(name), sample_params(name), sample_tokens(4, 12))


@for_each_variant
def test_model_is_causal(name):
    model, params, tokens = build_model(name), sample_params(name), sample_tokens(4, 12)
    logits = np.asarray(compute_logits(model, params, tokens))
    assert logits.shape == (4, 12, VOCAB_SIZE) and logits.dtype == np.float32
    for position in range(11):
        changed_tokens = tokens.copy()
        changed_tokens[:, position] = (tokens[:, position] + 1) % VOCAB_SIZE
        changed_logits = np.asarray(compute_logits(model, params, changed_tokens))
        np.testing.assert_array_equal(changed_logits[:, :position], logits[:, :position])
        assert np.abs(changed_logits - logits)[:, position + 1].max() > 1e-3


@for_each_variant
def test_logits_are_independent_of_batch_and_right_padding(name):
    model, params, tokens = build_model(name), sample_params(name), sample_tokens(4, 12)
    batch_logits = compute_logits(model, params, tokens)
    padded_logits = compute_logits(model, params, np.pad(tokens[2:3], ((0, 0), (0, 289))))
    assert np.isfinite(padded_logits).all()
    np.testing.assert_allclose(padded_logits[0, :12], batch_logits[2], atol=2e-5)


@for_each_variant
def test_model_learns_to_copy(name):
    # Without a position encoding, one layer is invariant to the order of earlier tokens.
    layers = 2 if name in ("transformer_nope", "gla", "hybrid", *TRANSFORMER_VARIANTS) else 1
    model, optimizer = build_model(name, width=32, layers=layers), optax.adam(0.01)
    targets = sample_tokens(901 if name in ("gla", *TRANSFORMER_VARIANTS) else 301, 32, 3) % 4
    batches = np.concatenate([targets, np.full_like(targets[..., :1], 4), targets], axis=-1)

    # Unlike in the other tests, execution takes longer than an optimized compilation.
    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})
    def train_and_predict(key):
        def train_step(carry, tokens):
            params, opt_state = carry
            gradients = jax.grad(compute_loss, argnums=1)(model, params, tokens)
            updates, opt_state = optimizer.update(gradients, opt_state)
            return (optax.apply_updates(params, updates), opt_state), None

        params = model.init(key, batches[0])["params"]
        (params, _), _ = jax.lax.scan(train_step, (params, optimizer.init(params)), batches[:-1])
        return model.apply({"params": params}, batches[-1, :, :-1]).argmax(axis=-1)

    assert np.mean(train_and_predict(jax.random.key(0))[:, 3:] == targets[-1]) > 0.9  # Chance is 0.25.


@for_each_operation
def test_bfloat16_gradient_on_accelerator_path_is_close_to_float32(name, monkeypatch):
    expected = compute_baseline_gradient(name)
    monkeypatch.setattr(devices, "get_platform", lambda: "gpu")
    model, params = build_model(name, dtype=jnp.bfloat16), sample_params(name)
    assert {leaf.dtype for leaf in jax.tree.leaves(get_param_shapes(model))} == {np.dtype("float32")}
    assert jax.eval_shape(model.apply, {"params": params}, sample_tokens(1, 3)).dtype == np.float32
    actual = compute_flat_gradient(model, params, sample_tokens(4, 12))
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.15


@for_each_architecture
def test_dropout_rate_can_be_traced_under_vmap_and_pmap(name):
    def compute_gradient(params, tokens, rate):
        model = build_model(name, dropout_rate=rate)
        return jax.grad(compute_loss, argnums=1)(model, params, tokens, jax.random.key(0))

    def replicate_array(array):
        return np.broadcast_to(array, (jax.local_device_count(), 2, *array.shape))

    params, tokens = jax.tree.map(replicate_array, (sample_params(name), sample_tokens(4, 12)))
    rates = np.tile(np.float32([0, 0.5]), (jax.local_device_count(), 1))
    gradients = jax.device_get(jax.pmap(jax.vmap(compute_gradient))(params, tokens, rates))
    without_dropout = flatten_tree(jax.tree.map(lambda leaf: leaf[-1, 0], gradients))
    with_dropout = flatten_tree(jax.tree.map(lambda leaf: leaf[-1, 1], gradients))
    np.testing.assert_allclose(without_dropout, compute_baseline_gradient(name), atol=1e-5)
    assert np.abs(with_dropout - without_dropout).max() > 1e-2


def test_dropout_preserves_mean_and_is_identity_at_rate_zero():
    class Dropout(nn.Module):
        def __call__(self, x, rate):
            return dropout(self, x, rate)

    apply_dropout = jax.jit(functools.partial(Dropout().apply, {}, rngs={"dropout": jax.random.key(0)}))
    x = np.random.default_rng(0).uniform(1, 2, (300, 300)).astype(np.float32)
    np.testing.assert_array_equal(apply_dropout(x, 0.0), x)
    assert np.mean(apply_dropout(x, 0.3) == 0) == pytest.approx(0.3, abs=0.01)
    assert np.mean(apply_dropout(x, 0.3)) == pytest.approx(x.mean(), rel=0.01)
    assert Dropout().apply({}, x, None) is x


@for_each_variant
def test_gradient_lowers_for_tpu(name, monkeypatch):
    monkeypatch.setattr(devices, "get_platform", lambda: "tpu")
    model = build_model(name, dtype=jnp.bfloat16)
    compute_gradient = jax.jit(jax.grad(functools.partial(compute_loss, model)))
    exported = jax.export.export(compute_gradient, platforms=["tpu"])(
        sample_params(name), sample_tokens(2, 70)
    )
    program = exported.mlir_module()
    assert "bf16" in program and "custom_call" not in program


@for_each_operation
def test_forward_pass_over_16384_tokens_needs_under_500_mb(name):
    model = build_model(name, width=256)
    compiled = compute_logits.lower(model, get_param_shapes(model), sample_tokens(1, 16_384)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 500e6


@pytest.mark.parametrize("scan", ["associative", "sequential"])
def test_mamba_gradient_is_finite_over_8192_tokens_in_bfloat16(scan):
    model = build_model("mamba", dtype=jnp.bfloat16, scan=scan, layers=1)
    # Values from -12 to 12 give channels with decays of nearly 1 and of nearly 0.
    params = jax.tree.map(np.copy, sample_params("mamba"))
    params["mixer_0"]["A_log"] *= 10
    params["mixer_0"]["delta_bias"] *= 10
    assert np.isfinite(compute_flat_gradient(model, params, sample_tokens(1, 8193))).all()


def test_mamba_initialization_matches_paper():
    params = init_params(build_model("mamba", width=64, layers=4))
    for block in (params[f"mixer_{layer_index}"] for layer_index in range(4)):
        log10_deltas = np.log10(np.logaddexp(0, block["delta_bias"]))
        assert -3.001 < log10_deltas.min() < -2.8 and -1.2 < log10_deltas.max() < -0.999
        assert np.median(log10_deltas) == pytest.approx(-2, abs=0.3)
        np.testing.assert_allclose(np.exp(block["A_log"]).T, np.tile(np.arange(1, 17), (128, 1)), rtol=1e-5)
        np.testing.assert_array_equal(block["D"], 1)
        assert block["delta"]["kernel"].shape == (4, 128)
        assert np.abs(block["output"]["kernel"]).max() == pytest.approx((128 * 4) ** -0.5, rel=0.01)
    assert set(MODELS["mamba"].no_decay) == {"A_log", "D"}


def test_only_position_encoding_distinguishes_repeated_tokens():
    params, tokens = sample_params("transformer"), np.full((4, 12), 7, np.int32)
    assert np.ptp(compute_logits(build_model("transformer"), params, tokens), axis=1).max() > 0.1
    assert np.ptp(compute_logits(build_model("transformer_nope"), params, tokens), axis=1).max() < 1e-4


def test_sinusoids_match_definition():
    angles = np.array([20_000, 200])
    expected = np.ravel([np.sin(angles), np.cos(angles)], order="F")
    np.testing.assert_allclose(compute_sinusoids(20_001, 4)[-1], expected)


def test_rope_scores_depend_only_on_distance():
    rng = np.random.default_rng(0)
    query, key = (np.tile(rng.standard_normal(8, np.float32), (1, 9, 1, 1)) for _ in range(2))
    scores = np.einsum("bqhd,bkhd->qk", apply_rope(query), apply_rope(key))
    np.testing.assert_allclose(scores[1:, 1:], scores[:-1, :-1], atol=1e-5)
    assert scores[0, 0] == pytest.approx((query * key)[0, 0].sum(), abs=1e-5)
    assert np.ptp(scores[0]) > 0.1


def test_random_positions_vary_in_training_and_are_sinusoidal_in_evaluation():
    model, params, tokens = build_model("random"), sample_params("transformer"), sample_tokens(4, 12)
    expected = compute_logits(build_model("transformer"), params, tokens)
    np.testing.assert_array_equal(compute_logits(model, params, tokens), expected)
    compute_training_loss = jax.jit(functools.partial(compute_loss, model))
    assert len({float(compute_training_loss(params, tokens, jax.random.key(seed))) for seed in range(4)}) > 2


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("lstm", {"width": 0}, "width is 0. It must be an integer of 1 or more"),
        ("lstm_attention", {"layers": 1.5}, "layers is 1.5. It must be an integer"),
        ("transformer", {"heads": 3}, r"width \(16\) must be a multiple of heads \(3\)"),
        ("transformer", {"heads": True}, "heads is True. It must be an integer"),
        ("pointer", {"heads": 4.0}, "heads is the float 4.0. Pass the integer 4"),
        ("transformer", {"positions": "learned"}, "positions must be one of sinusoidal, none"),
        ("transformer", {"positions": "rope", "heads": 16}, "needs an even width / heads, not 1"),
        ("transformer", {"attention": "flash"}, "attention must be one of"),
        ("transformer", {"attention": "cudnn", "positions": "alibi"}, "needs attention='portable'"),
        ("mamba", {"state_size": "16"}, "state_size is '16'. It must be an integer"),
        ("transformer", {"window": 0}, "window is 0"),
        ("gla", {"heads": 16}, "twice the heads"),
        ("gated_deltanet", {"negative_eigenvalues": "yes"}, "must be true or false"),
        ("hybrid", {"pattern": "mamba3+attention"}, "must be one of attention, mamba, mamba2"),
        ("hybrid", {"pattern": "gla+gla+attention"}, "needs at least 3 layers"),
        ("mamba", {"scan": "fast"}, "scan must be one of"),
    ],
)
def test_invalid_option_is_rejected(name, fields, message):
    with pytest.raises(ValueError, match=message):
        build_model(name, **fields)


def mock_gpu(monkeypatch, capability):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability=capability)])


@pytest.fixture
def cudnn_calls(monkeypatch):
    """Replaces cuDNN's attention by XLA's, and records the query shape of each call."""
    query_shapes, dot_product_attention = [], jax.nn.dot_product_attention

    def record_call(query, key, value, *, implementation, **options):
        assert implementation == "cudnn"
        query_shapes.append(query.shape)
        return dot_product_attention(query, key, value, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", record_call)
    return query_shapes


@pytest.mark.parametrize(
    ("capability", "heads", "message"), [("7.5", 2, "compute capability 8.0"), ("8.0", 4, "multiple of 8")]
)
def test_cudnn_attention_rejects_unsupported_device_or_head_dim(capability, heads, message, monkeypatch):
    mock_gpu(monkeypatch, capability)
    with pytest.raises(ValueError, match=message):
        build_model("transformer", attention="cudnn", dtype=jnp.bfloat16, heads=heads)


def test_cudnn_attention_is_called_only_on_request(cudnn_calls, monkeypatch):
    params, tokens = sample_params("transformer"), sample_tokens(4, 11)
    mock_gpu(monkeypatch, "8.0")
    build_transformer = functools.partial(build_model, "transformer", dtype=jnp.bfloat16, heads=2)

    expected = compute_logits(build_transformer(), params, tokens)
    assert not cudnn_calls
    actual = compute_logits(build_transformer(attention="cudnn"), params, tokens)
    assert cudnn_calls == [(4, 12, 2, 8)] * 2  # One call per layer, padded to an even length.
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.02


def test_model_trained_with_cudnn_evaluates_in_float32_without_it(cudnn_calls, monkeypatch):
    params, tokens = sample_params("transformer"), sample_tokens(4, 12)
    with monkeypatch.context() as patch:
        mock_gpu(patch, "8.0")
        training_model = build_model("transformer", attention="cudnn", dtype=jnp.bfloat16, heads=2)
        jax.eval_shape(jax.grad(functools.partial(compute_loss, training_model)), params, tokens)
    assert cudnn_calls

    cudnn_calls.clear()
    expected = compute_logits(build_model("transformer", heads=2), params, tokens)
    actual = compute_logits(training_model.clone(dtype=jnp.float32), params, tokens)
    np.testing.assert_array_equal(actual, expected)
    assert not cudnn_calls


def test_backbone_accepts_custom_mixer():
    class ConvolutionModel(Backbone):
        conv_width: int = 3

        def mixer(self):
            return nn.Conv(self.width, (self.conv_width,), padding="CAUSAL")

    model = ConvolutionModel(vocab_size=VOCAB_SIZE, width=16, layers=2, conv_width=2)
    params = init_params(model)
    assert params["mixer_1"]["kernel"].shape == (2, 16, 16)
    # With no position encoding, equal tokens give equal logits once the receptive field is past the start.
    logits = compute_logits(model, params, np.full((1, 9), 7, np.int32))
    assert np.ptp(logits[0, 2:], axis=0).max() < 1e-5


def test_backbone_passes_layer_index_to_a_mixer_that_takes_it():
    class WideningModel(Backbone):
        def mixer(self, layer_index):
            return nn.Conv(self.width, (1 + layer_index,), padding="CAUSAL")

    shapes = get_param_shapes(WideningModel(vocab_size=VOCAB_SIZE, width=16, layers=3))
    assert [len(shapes[f"mixer_{index}"]["kernel"]) for index in range(3)] == [1, 2, 3]


def test_hybrid_repeats_its_pattern_with_each_models_own_mixer():
    kinds = ["gated_deltanet", "transformer", "mamba", "gla", "mamba2", "gated_deltanet"]
    model = build_model("hybrid", layers=6, pattern="gated_deltanet + Attention+mamba+gla+mamba2")
    shapes, parts = get_param_shapes(model), [build_model(kind, layers=1) for kind in kinds]
    assert [shapes[f"mixer_{index}"] for index in range(6)] == [
        get_param_shapes(part)["mixer_0"] for part in parts
    ]
    assert model.get_state_size() == tuple(np.sum([part.get_state_size() for part in parts], axis=0))


@pytest.mark.parametrize("encoding", ["none", "alibi"])
def test_window_limits_the_receptive_field(encoding):
    params, tokens = sample_params("transformer"), sample_tokens(4, 12)
    model = build_model("transformer", window=3, positions=encoding)
    logits = compute_logits(model, params, tokens)
    full_logits = compute_logits(build_model("transformer", positions=encoding), params, tokens)
    np.testing.assert_allclose(logits[:, :3], full_logits[:, :3], atol=1e-5)
    tokens[:, 0] = (tokens[:, 0] + 1) % VOCAB_SIZE
    # Each of the two layers reaches two tokens back.
    assert (compute_logits(model, params, tokens) != logits).any(axis=(0, 2)).tolist() == [True] * 5 + [
        False
    ] * 7


def test_backbone_rejects_mixer_that_changes_shape():
    class NarrowingModel(Backbone):
        def mixer(self):
            return nn.Dense(1)

    with pytest.raises(ValueError, match="must keep its input's shape"):
        get_param_shapes(NarrowingModel(vocab_size=VOCAB_SIZE, width=16, layers=1))


COMMON_PARAMS = "embedding:56x16 head/bias:56 head/kernel:16x56 "
LSTM_PARAMS = COMMON_PARAMS + "input_0/kernel:16x64 recurrence_0/bias:64 recurrence_0/kernel:16x64 "
BACKBONE_PARAMS = COMMON_PARAMS + "head_norm/gain:16 mixer_0_norm/gain:16 "
TRANSFORMER_PARAMS = BACKBONE_PARAMS + (
    "mixer_0/query/kernel:16x16 mixer_0/key/kernel:16x16 mixer_0/value/kernel:16x16 "
    "mixer_0/output/kernel:16x16 mlp_0_norm/gain:16 mlp_0/up/kernel:16x64 mlp_0/down/kernel:64x16 "
)
MLP_PARAMS = "mlp_0_norm/gain:16 mlp_0/up/kernel:16x64 mlp_0/down/kernel:64x16 "
DECAY_PARAMS = "mixer_0/decay/A_log:4 mixer_0/decay/delta_bias:4 mixer_0/decay/delta/kernel:16x4 "
STORED_PARAMS = {
    "mamba2": BACKBONE_PARAMS + DECAY_PARAMS + "mixer_0/D:4 mixer_0/gate/kernel:16x32 mixer_0/norm/gain:32 "
    "mixer_0/input/kernel:16x32 mixer_0/input_conv_kernel:4x32 mixer_0/input_conv_bias:32 "
    "mixer_0/b/kernel:16x64 mixer_0/b_conv_kernel:4x64 mixer_0/b_conv_bias:64 mixer_0/c/kernel:16x64 "
    "mixer_0/c_conv_kernel:4x64 mixer_0/c_conv_bias:64 mixer_0/output/kernel:32x16",
    "gla": BACKBONE_PARAMS + MLP_PARAMS + "mixer_0/query/kernel:16x8 mixer_0/key/kernel:16x8 "
    "mixer_0/value/kernel:16x16 mixer_0/decay_down/kernel:16x16 mixer_0/decay_up/kernel:16x8 "
    "mixer_0/decay_up/bias:8 mixer_0/output/norm/gain:4 mixer_0/output/gate/kernel:16x16 "
    "mixer_0/output/projection/kernel:16x16",
    "gated_deltanet": BACKBONE_PARAMS + MLP_PARAMS + DECAY_PARAMS + "mixer_0/beta/kernel:16x4 "
    "mixer_0/query/kernel:16x16 mixer_0/query_conv_kernel:4x16 mixer_0/key/kernel:16x16 "
    "mixer_0/key_conv_kernel:4x16 mixer_0/value/kernel:16x32 mixer_0/value_conv_kernel:4x32 "
    "mixer_0/output/norm/gain:8 mixer_0/output/gate/kernel:16x32 mixer_0/output/projection/kernel:32x16",
    "lstm": LSTM_PARAMS,
    "lstm_attention": LSTM_PARAMS + "query/kernel:16x16 combine/kernel:32x16",
    "transformer": TRANSFORMER_PARAMS,
    "transformer_nope": TRANSFORMER_PARAMS,
    "convolution": TRANSFORMER_PARAMS + "mixer_0/conv_kernel:4x16",
    "pointer": TRANSFORMER_PARAMS
    + "mixer_0/input/kernel:16x64 mixer_0/recurrence/bias:64 mixer_0/recurrence/kernel:16x64 "
    "mixer_0/signed/keep/kernel:16x16 mixer_0/signed/keep/bias:16 mixer_0/signed/write/kernel:16x16 "
    "mixer_0/signed/output/kernel:16x16 mixer_0/norm/gain:16 mixer_0/moves/kernel:16x12 "
    "mixer_0/moves/bias:12",
    "mamba": BACKBONE_PARAMS
    + "mixer_0/A_log:16x32 mixer_0/D:32 mixer_0/conv_bias:32 mixer_0/conv_kernel:4x32 mixer_0/delta_bias:32 "
    "mixer_0/gate/kernel:16x32 mixer_0/input/kernel:16x32 mixer_0/selection/kernel:32x33 "
    "mixer_0/delta/kernel:1x32 mixer_0/output/kernel:32x16",
}


@pytest.mark.parametrize("name", STORED_PARAMS)
def test_param_paths_and_shapes_match_stored_format(name):
    assert set(MODELS) - set(STORED_PARAMS) == {"hybrid"}  # Its mixers are those of the others.
    leaves = flatten_dict(get_param_shapes(build_model(name, layers=1)), sep="/")
    actual = {f"{path}:{'x'.join(map(str, leaf.shape))}" for path, leaf in leaves.items()}
    assert actual == set(STORED_PARAMS[name].split())
