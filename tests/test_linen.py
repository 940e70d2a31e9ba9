"""The Linen adapter: models in many styles match a plain Flax and Optax loop, or are rejected."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import linen_models
import numpy as np
import optax
import pytest
import tiny
from etils import epath

import ltd_jax
from ltd_jax.config import parsing
from ltd_jax.config.schema import ModelSettings
from ltd_jax.data.pipeline import BatchChunk
from ltd_jax.errors import UserError
from ltd_jax.models import signing
from ltd_jax.models.adapters.flat_model import FlatModel, create_run_keys
from ltd_jax.models.registry import load_model_spec
from ltd_jax.study import planning, scheduler
from ltd_jax.tasks.examples import Examples
from ltd_jax.training import compilation, optimizer, train_step

TOKENS = Examples.from_texts(["x1abc1yzzy2", "1aa12"], ["abcba2", "2"]).tokens[:, :17]
STEP_COUNT = 6
LEARNING_RATE, WEIGHT_DECAY, CLIP_NORM, WARMUP_FRACTION = 0.05, 2.0, 0.5, 0.2


pytestmark = pytest.mark.usefixtures("implicit_rank_promotion")


class ReferenceUsage(NamedTuple):
    """How a model's author would call it in plain Flax."""

    decayed_names: tuple[str, ...] = ("kernel", "embedding")
    dropout_rate: float = 0.0
    init_fields: dict = {}
    init_args: tuple = ()
    train_args: tuple = ()
    init_kwargs: dict = {}
    train_kwargs: dict = {}


USAGES = {
    linen_models.ComplexParameters: ReferenceUsage(),
    linen_models.BatchedByVmap: ReferenceUsage(
        ("kernel", "embedding", "mixing"), init_fields={"training": False}
    ),
    linen_models.ScannedLayers: ReferenceUsage(),
    linen_models.VmappedChannels: ReferenceUsage(),
    linen_models.FlaxAttention: ReferenceUsage(
        dropout_rate=0.2, init_kwargs={"deterministic": True}, train_kwargs={"deterministic": False}
    ),
    linen_models.TrainArgument: ReferenceUsage(
        dropout_rate=0.2, init_fields={"dropout_rate": 0}, train_args=(True,)
    ),
    linen_models.Constants: ReferenceUsage(),
    linen_models.TiedEmbedding: ReferenceUsage(),
    linen_models.Chunked: ReferenceUsage(),
    linen_models.Recurrent: ReferenceUsage(),
    linen_models.Rematerialized: ReferenceUsage(init_args=(False,), train_args=(True,)),
    linen_models.FixedPositions: ReferenceUsage(),
}


def create_flat_model(module_class, width=4, **options):
    return FlatModel(load_model_spec(module_class), ModelSettings(width, 2, tuple(sorted(options.items()))))


def run_reference_loop(module_class, usage):
    module = module_class(56, 4, 2, **({"dropout_rate": usage.dropout_rate} if usage.dropout_rate else {}))
    init_key, dropout_key = create_run_keys(0)
    inputs, labels = TOKENS[:, :-1].astype(int), TOKENS[:, 1:].astype(int)
    schedule = optax.warmup_cosine_decay_schedule(
        0, LEARNING_RATE, WARMUP_FRACTION * STEP_COUNT, STEP_COUNT, LEARNING_RATE / 100
    )

    def get_decay_mask(params):
        return jax.tree.map_with_path(
            lambda path, _: getattr(path[-1], "key", "") in usage.decayed_names, params
        )

    adamw = optax.adamw(
        lambda count: schedule(count + 0.5), b2=0.98, weight_decay=WEIGHT_DECAY, mask=get_decay_mask
    )
    transform = optax.chain(optax.clip_by_global_norm(CLIP_NORM), adamw)

    @jax.jit
    def compute_losses():
        init = module.clone(**usage.init_fields).init
        variables = nn.meta.unbox(init(init_key, inputs, *usage.init_args, **usage.init_kwargs))

        def compute_loss(params, key):
            rngs = {"dropout": key, "noise": jax.random.fold_in(key, 1)}
            logits = module.apply(
                variables | {"params": params},
                inputs,
                *usage.train_args,
                rngs=rngs,
                **usage.train_kwargs,
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(where=labels != 0)

        def apply_step(carry, step):
            (params, opt_state), key = carry, jax.random.fold_in(jax.random.fold_in(dropout_key, step), 0)
            loss, grads = jax.value_and_grad(compute_loss)(params, key)
            updates, opt_state = transform.update(jax.tree.map(jnp.conj, grads), opt_state, params)
            return (optax.apply_updates(params, updates), opt_state), loss

        carry = variables["params"], transform.init(variables["params"])
        return jax.lax.scan(apply_step, carry, jnp.arange(STEP_COUNT))[1]

    return compute_losses()


@pytest.mark.parametrize("module_class", USAGES, ids=lambda module_class: module_class.__name__)
def test_losses_equal_plain_flax_and_optax_loop(module_class):
    model, dropout_rate = create_flat_model(module_class), USAGES[module_class].dropout_rate
    static_config = train_step.StaticTrainConfig(
        model,
        (17,),
        2,
        WARMUP_FRACTION,
        "string",
        "float32",
        bool(dropout_rate),
        static_dropout_rate=dropout_rate,
    )
    compiled_step = compilation.CompiledTrainStep(static_config, 1, jax.devices()[:1])
    compiled_step.compile()
    state = optimizer.create_train_state("adamw", model, model.init_flat_params(0))
    label_count = np.count_nonzero(TOKENS[:, 1:])
    run_hyperparameters = train_step.Hyperparameters(
        LEARNING_RATE, WEIGHT_DECAY, dropout_rate, CLIP_NORM, STEP_COUNT, label_count, seed=0
    )
    hyperparameters = train_step.Hyperparameters.stack([run_hyperparameters])
    tokens = np.tile(TOKENS, (STEP_COUNT, 1, 1, 1))
    chunk = BatchChunk(0, tokens, np.zeros(STEP_COUNT, int), np.full((STEP_COUNT, 1), label_count))
    _, losses = compilation.fetch_replicated(
        compiled_step.dispatch_chunk(compiled_step.put_state([state]), hyperparameters, chunk)
    )
    expected = run_reference_loop(module_class, USAGES[module_class])
    np.testing.assert_allclose(losses[:STEP_COUNT, 0], expected, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"scan_axis": 1}, {"is_jitted": True}])
def test_stacked_vectors_get_no_weight_decay(options):
    for _ in range(2):  # The second iteration hits nn.jit's trace cache.
        model = create_flat_model(linen_models.ScannedLayers, **options)
        assert model.matrix_names == ["Dense_0/kernel", "Embed_0/embedding", "stack/Dense_0/kernel"]
        assert model.variable_specs["stack/Dense_0/kernel"].stack_axes == (options.get("scan_axis", 0),)


def test_constants_round_trip_and_are_not_counted():
    model = create_flat_model(linen_models.Constants)
    arrays = model.decode_params(flat_params := model.init_flat_params(0))
    expected = jax.jit(linen_models.Constants(56, 4, 2).init)(create_run_keys(0)[0], TOKENS)["constants"][
        "salts"
    ]
    np.testing.assert_array_equal(arrays["constants:salts"], expected, strict=True)
    np.testing.assert_array_equal(model.encode_params(arrays), flat_params)
    assert model.param_count == 56 * 4 + 4 * 56 + 56
    assert not any("losses" in name for name in arrays)


def test_complex_parameters_train_with_soap_and_are_saved_as_complex64(tmp_path, no_page):
    config = tiny.get_config()
    config.model.name, config.model.width = linen_models.ComplexParameters, 4
    config.train.update(buckets=1, validations=1, optimizer="soap", steps=30)
    ltd_jax.run(config, tmp_path)
    trained = ltd_jax.load(tmp_path, linen_models.ComplexParameters)
    saved = np.load(trained.folder / "weights.npz")["decays"]
    initial = trained.flat_model.decode_params(trained.flat_model.init_flat_params(0))["decays"]
    assert saved.dtype == np.complex64 and np.abs(saved.imag - initial.imag).min() > 1e-3
    assert tiny.read_summary(tmp_path, trained.folder.name)["metrics"][0]["validation_loss"] < 3.5


def test_static_dropout_rates_form_separate_groups(tmp_path):
    config = tiny.get_config()
    config.model.name, config.train.dropout = [linen_models.FlaxAttention, "lstm"], [0, 0.1, 0.2]
    config.seeds, config.train.group_size = 2, 8
    runs = planning.plan_runs(parsing.parse_config(config), epath.Path(tmp_path))
    groups = scheduler.create_groups(dict.fromkeys(runs, 20), jax.devices()[0], 1, True)
    rates = [[run.settings.train.dropout for run in group.runs] for group in groups]
    assert rates == [[0, 0], [0.1, 0.1], [0.2, 0.2], [0, 0.1, 0.2] * 2]


class Unsupported(linen_models.BaseModel):
    defect: str = ""

    @nn.compact
    def __call__(self, tokens, train):
        x = self.embed_tokens(tokens)
        match self.defect:
            case "batch norm":
                x = nn.BatchNorm(use_running_average=not train)(x)
            case "integer parameter":
                x = x + self.param("offsets", lambda key: jnp.arange(self.width))
            case "length-dependent parameter":
                x = x + self.param("positions", nn.initializers.zeros, x.shape[1:])
            case "while loop":
                x = jax.lax.while_loop(lambda x: (x * x).sum() > 1e9, lambda x: x / 2, x)
            case "permanent dropout":
                x = nn.Dropout(0.5, deterministic=False)(x)
            case "short table":
                x = x + nn.Embed(18, self.width)(jnp.arange(x.shape[1]))
            case "complex logits":
                x = x + 0j
        return self.compute_logits(x)


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ("batch norm", 'mutable state: .*"mean"'),
        ("integer parameter", "offsets .* has the type int32"),
        ("length-dependent parameter", "shape depends on the input's shape"),
        ("while loop", "The gradient of the model .*while_loop"),
        ("permanent dropout", "draws random numbers when scored"),
        ("short table", "not finite on 2[0-9] tokens"),
        ("complex logits", "returned complex64 values"),
    ],
)
def test_unsupported_model_is_rejected_with_cause_before_any_write(tmp_path, defect, message):
    config = tiny.get_config()
    config.model.name, config.model.options.defect = Unsupported, defect
    with pytest.raises(UserError, match=message):
        ltd_jax.run(config, tmp_path / "w")
    assert not (tmp_path / "w").exists()


def test_unseeded_numpy_initializer_has_stable_signature():
    class Unseeded(linen_models.BaseModel):
        @nn.compact
        def __call__(self, tokens):
            return self.param("table", lambda key: jnp.asarray(np.random.rand(56, 56)))[tokens]

    first, second = (signing.compute_signature(create_flat_model(Unseeded), 8, False) for _ in range(2))
    assert first == second
