"""The PyTorch, NNX and Equinox adapters, against each framework's own results and the built-in models."""

import os
import re
import shlex
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import tiny
from flax import linen, nnx

import ltd_jax
from ltd_jax.config import parsing
from ltd_jax.config.schema import ModelSettings
from ltd_jax.data.pipeline import BatchChunk
from ltd_jax.evaluation import causality
from ltd_jax.evaluation.evaluator import Evaluator
from ltd_jax.models import probing, signing
from ltd_jax.models.adapters.flat_model import FlatModel, create_run_keys
from ltd_jax.models.registry import load_model_spec
from ltd_jax.runtime import devices, files
from ltd_jax.study import planning, scheduler
from ltd_jax.tasks.examples import Examples
from ltd_jax.training import compilation, optimizer, train_step

torch = pytest.importorskip("torch")
eqx = pytest.importorskip("equinox")

import framework_models  # noqa: E402
from framework_models import EquinoxFeatures, NnxFeatures, TorchBase, TorchFeatures  # noqa: E402
from torch import nn  # noqa: E402

from analysis.benchmark.ours import create_torch_twin  # noqa: E402

pytestmark = pytest.mark.usefixtures("implicit_rank_promotion")
torch.set_num_threads(1)  # Idle OpenMP threads spin, on the cores of concurrent tests.

MANUAL = (Path(__file__).parents[1] / "docs/frameworks.md").read_text(encoding="utf-8")
STEP_COUNT = 20
TOKENS = np.random.default_rng(0).integers(4, 16, (STEP_COUNT, 4, 14), dtype=np.uint8)
TOKENS[:, 0, 10:] = 0  # PAD.


def create_model(module_class, width=8, layers=2):
    return FlatModel(load_model_spec(module_class), ModelSettings(width, layers))


def train_group(model, run_params, seeds, dropout_rate=0.0, optimizer_name="adamw"):
    """Train one group on TOKENS. Returns the losses, by step and run."""
    config = train_step.StaticTrainConfig(
        model, (14,), 4, 0.1, "string", "float32", bool(dropout_rate), optimizer_name, dropout_rate
    )
    step = compilation.get_compiled_train_step(config, len(seeds), jax.devices()[:1])
    step.compile()
    states = [optimizer.create_train_state(optimizer_name, model, flat_params) for flat_params in run_params]
    hyperparameters = train_step.Hyperparameters.stack(
        [train_step.Hyperparameters(0.01, 1.0, dropout_rate, 1.0, STEP_COUNT, 48, seed) for seed in seeds]
    )
    tokens = np.repeat(TOKENS[:, None], len(seeds), axis=1)
    chunk = BatchChunk(0, tokens, np.zeros(STEP_COUNT, int), np.full(tokens.shape[:2], 48))
    _, losses = step.dispatch_chunk(step.put_state(states), hyperparameters, chunk)
    return compilation.fetch_replicated(losses)[:STEP_COUNT]


def compute_loss_and_gradient(model, flat_params, dtype=jnp.float32):
    """On the first batch. The gradient is in the format of `weights.npz`."""

    def compute_loss(flat_params):
        params, dropout = model.unflatten_params(flat_params), (None, jax.random.key(0))
        return model.adapter.compute_loss(
            params, jnp.asarray(TOKENS[0]), TOKENS[0, :, 1:] > 0, dtype, dropout
        )

    loss, gradient = jax.device_get(jax.jit(jax.value_and_grad(compute_loss))(flat_params))
    return loss, model.decode_params(gradient)


def compute_reference_loss(logits):
    labels = TOKENS[0, :, 1:].astype(int)
    return (optax.softmax_cross_entropy_with_integer_labels(logits, labels) * (labels > 0)).sum()


def compute_logits(model, flat_params, tokens):
    return jax.jit(lambda *inputs: model.compute_logits(*inputs))(model.unflatten_params(flat_params), tokens)


@pytest.mark.parametrize("name", ["lstm", "transformer"])
def test_pytorch_twin_follows_losses_of_built_in_model(name):
    model = create_model(name, width=16)
    run_params = [model.init_flat_params(0)]
    twin, twin_params = create_torch_twin(model, run_params, "cpu")
    expected = train_group(model, run_params, [0])
    assert twin.param_count == model.param_count and np.ptp(expected) > 0.1
    np.testing.assert_allclose(train_group(twin, twin_params, [0]), expected, rtol=1e-4)


def test_pytorch_gradient_equals_autograd_after_one_forward_pass(monkeypatch):
    model = create_model(TorchFeatures)
    torch.manual_seed(3)
    module = TorchFeatures(vocab_size=56, width=8, layers=2)
    tokens = torch.tensor(TOKENS[0]).long()
    logits = module(nn.functional.pad(tokens[:, :-1], (0, 3)))[:, :13]
    expected_loss = nn.functional.cross_entropy(logits.mT, tokens[:, 1:], ignore_index=0, reduction="sum")
    expected_loss.backward()

    batch_sizes, forward, generator_state = [], TorchFeatures.forward, torch.get_rng_state()
    monkeypatch.setattr(
        TorchFeatures, "forward", lambda *inputs: batch_sizes.append(len(inputs[1])) or forward(*inputs)
    )
    flat_params = model.init_flat_params(3)
    loss, gradients = compute_loss_and_gradient(model, flat_params)
    assert batch_sizes.count(4) == 1 and torch.equal(torch.get_rng_state(), generator_state)
    np.testing.assert_allclose(loss, expected_loss.item(), rtol=1e-6)
    for name, param in module.named_parameters():
        expected = 0 if param.grad is None else param.grad.numpy()
        np.testing.assert_allclose(gradients[name], expected, atol=1e-5, rtol=1e-5, err_msg=name)

    assert module.state_dict().keys() - gradients.keys() == {"head.weight", "mask"}
    assert model.param_count == 56 * 8 + 56 + 2 * (8 * 8 + 8) + 2 * 8 + 3
    assert model.matrix_names == ["body.0.weight", "embedding.weight", "lazy.weight"]
    assert list(optimizer._get_hidden_dimensions(model)) == ["body.0.weight", "lazy.weight"]


def test_nnx_gradient_equals_nnx_grad():
    model = create_model(NnxFeatures)
    module = NnxFeatures(56, 8, 2, nnx.Rngs(create_run_keys(3)[0]))
    compute_expected = nnx.value_and_grad(lambda module: compute_reference_loss(module(TOKENS[0, :, :-1])))
    expected_loss, expected = nnx.jit(compute_expected)(module)
    loss, gradients = compute_loss_and_gradient(model, model.init_flat_params(3))
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    assert not gradients.pop("constants:projection").any()
    assert len(gradients) == 4
    for actual, leaf in zip(gradients.values(), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual, leaf, atol=1e-4, rtol=1e-4)


def test_equinox_gradient_equals_filter_grad():
    model = create_model(EquinoxFeatures)
    module = eqx.filter_jit(EquinoxFeatures)(56, 8, 2, create_run_keys(3)[0])
    expected_loss, expected = eqx.filter_jit(
        eqx.filter_value_and_grad(lambda module: compute_reference_loss(jax.vmap(module)(TOKENS[0, :, :-1])))
    )(module)
    loss, gradients = compute_loss_and_gradient(model, model.init_flat_params(3))
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    np.testing.assert_allclose(gradients["rotation"], expected.rotation.conj(), atol=1e-5)
    np.testing.assert_allclose(gradients["mlp/layers/1/weight"], expected.mlp.layers[1].weight, atol=1e-5)
    assert model.param_count == 56 * 8 + 2 * (8 * 8 + 8) + 8 * 56 + 56 + 2 * 8


@pytest.mark.parametrize("module_class", [TorchBase, NnxFeatures, EquinoxFeatures])
def test_dropout_depends_on_seed_and_not_on_group(module_class):
    model = create_model(module_class)
    flat_params = model.init_flat_params(0)
    group_losses = train_group(model, [flat_params] * 2, [0, 1], dropout_rate=0.5)
    assert np.abs(group_losses[:, 0] - group_losses[:, 1]).min() > 1e-6
    alone_losses = train_group(model, [flat_params], [1], dropout_rate=0.5)
    np.testing.assert_allclose(group_losses[:, 1:], alone_losses, rtol=1e-4)


def test_pytorch_dropout_differs_by_step_and_ignores_concurrent_runs():
    noise_sums = []

    class Noisy(TorchBase):
        def mix(self, x):
            noise = torch.rand_like(x)
            noise_sums.extend([noise.sum().item()] * (len(x) == 4))
            return x * noise

    model = create_model(Noisy)

    def train_run(seed):
        return train_group(model, [model.init_flat_params(seed)], [seed], optimizer_name="soap")

    expected = list(map(train_run, range(4)))
    assert len(set(noise_sums)) == 4 * STEP_COUNT
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(train_run, range(4))), expected)


@pytest.mark.parametrize("module_class", [TorchBase, NnxFeatures, EquinoxFeatures])
def test_bfloat16_rounds_the_loss(module_class):
    model = create_model(module_class)
    expected, actual = (
        compute_loss_and_gradient(model, model.init_flat_params(0), dtype)[0]
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    assert model.spec.supports_dtype and 1e-6 < abs(actual / expected - 1) < 2e-2


def test_only_traceable_models_form_groups_on_a_gpu(tmp_path):
    config = tiny.get_config()
    config.model.name, config.seeds = [TorchBase, NnxFeatures, EquinoxFeatures], 3
    runs = planning.plan_runs(parsing.parse_config(config), files.resolve_path(tmp_path))
    gpu = types.SimpleNamespace(platform="gpu", compute_capability="9.0")
    groups = scheduler.create_groups(dict.fromkeys(runs, 20), gpu, 1, True)
    sizes = sorted((group.runs[0].model_spec.name, len(group.runs)) for group in groups)
    assert sizes == [("EquinoxFeatures", 3), ("NnxFeatures", 3), *[("TorchBase", 1)] * 3]
    assert {run.get_precision(gpu) for run in runs} == {"bfloat16"}


def test_torch_backbone_passes_layer_index_and_can_omit_the_mlp():
    class Hybrid(ltd_jax.TorchBackbone):
        def mixer(self, layer_index):
            return nn.Linear(8, 8, bias=layer_index == 1)

        def mlp(self):
            return None

    names = [name for name in create_model(Hybrid).shapes if name.startswith("m") and "norm" not in name]
    assert names == ["mixer_0.weight", "mixer_1.bias", "mixer_1.weight"]


def test_torch_backbone_equals_linen_backbone():
    class LinenModel(ltd_jax.Backbone):
        def mixer(self):
            return linen.Conv(self.width, (3,), padding="CAUSAL")

    class Convolution(nn.Conv1d):
        def forward(self, x):
            return super().forward(nn.functional.pad(x.mT, (2, 0))).mT, "state"

    class TorchModel(ltd_jax.TorchBackbone):
        def mixer(self):
            return Convolution(self.width, self.width, 3)

    linen_model, torch_model = create_model(LinenModel, width=64), create_model(TorchModel, width=64)

    def convert_params(flat_params):
        params = linen_model.unflatten_params(flat_params)
        return {"embedding.weight": params.pop("embedding")} | {
            re.sub("kernel|gain", "weight", name).replace("/", "."): array.T for name, array in params.items()
        }

    flat_params = probing.perturb_initial_params(linen_model, 0.3)
    np.testing.assert_allclose(
        compute_logits(torch_model, torch_model.encode_params(convert_params(flat_params)), TOKENS[0]),
        compute_logits(linen_model, flat_params, TOKENS[0]),
        atol=2e-5,
    )
    expected = convert_params(linen_model.init_flat_params(0))
    for name, array in torch_model.unflatten_params(torch_model.init_flat_params(0)).items():
        assert "mixer" in name or array.std() == pytest.approx(expected[name].std(), rel=0.06), name


class TorchFault(TorchBase):
    fault = ""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm, self.positions = nn.BatchNorm1d(8), nn.Embedding(20, 8)

    def mix(self, x):
        match self.fault:
            case "batch_norm":
                return self.norm(x.mT).mT
            case "later_tokens":
                return x.flip(1)
            case "noise":
                return nn.functional.dropout(x)
            case "shape":
                return x[:, :1]
            case "in_place":
                return x.exp().mul_(2)
            case "large_batch" if len(x) > 2:
                raise KeyError("at run time")
            case "memory" if len(x) > 2:
                return torch.empty(2**60, dtype=torch.uint8)
            case "positions":
                return x + self.positions(torch.arange(x.shape[1]))
            case "float32" if x.dtype == torch.float32:
                raise TypeError("This kernel needs half precision.")
        return x


def create_faulty_model(fault):
    return create_model(type("Net", (TorchFault,), {"fault": fault}))


def check_model(model):
    signing.compute_signature(model, 16, False)
    causality.check_causality(model, 16)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("batch_norm", "unsupported mutable state: the forward pass changes norm.running_mean"),
        ("later_tokens", "not causal: a string's logits depend on later tokens"),
        ("noise", "draws random numbers when scored"),
        ("shape", r"returned \(2, 1, 56\) for tokens of shape \(2, 8\)"),
        ("in_place", "RuntimeError: one of the variables needed for gradient computation"),
        (
            "large_batch",
            r"^The model Net, on 16 tokens, failed at .*frameworks.py, line \d+: KeyError: 'at run time'$",
        ),
        ("memory", "^PyTorch ran out of memory"),
    ],
)
def test_faulty_pytorch_model_is_rejected_with_the_cause(fault, message):
    with pytest.raises(ltd_jax.UserError, match=message) as error:
        check_model(create_faulty_model(fault))
    assert devices.is_out_of_memory(error.value) == (fault == "memory")


def test_pytorch_error_during_evaluation_is_one_message_with_its_line():
    model = create_faulty_model("large_batch")
    examples = Examples.from_texts(["1ab12"] * 3, ["ab2"] * 3)
    with pytest.raises(ltd_jax.UserError, match=r"line \d+: KeyError: 'at run time'$"):
        Evaluator(model, jax.devices()[0]).score_examples(model.init_flat_params(0), examples)


def test_half_precision_kernel_always_runs_under_autocast():
    model = create_faulty_model("float32")
    check_model(model)
    assert signing.compute_signature(model, 16, False).tolerance > 0.01


def test_logits_past_a_pytorch_position_table_are_not_finite():
    model = create_faulty_model("positions")
    for seq_len in (20, 21):
        logits = compute_logits(model, model.init_flat_params(0), np.ones((1, seq_len), np.uint8))
        assert np.isfinite(logits).all() == (seq_len == 20)


def test_pytorch_memory_is_planned_before_it_is_used(monkeypatch):
    estimate_bytes = create_model(TorchBase).adapter.estimate_external_bytes
    # Each token keeps its int64 index, and the inputs of two linear layers.
    assert estimate_bytes(200, 10) - estimate_bytes(100, 10) == 1000 * (8 + 2 * 8 * 4)
    monkeypatch.setattr("ltd_jax.limits.MAX_PARAM_COUNT", 1000)
    monkeypatch.setattr(nn.Embedding, "reset_parameters", lambda _: pytest.fail("It was initialized."))
    with pytest.raises(ltd_jax.UserError, match="parameter count of TorchBase is 3,584"):
        create_model(TorchBase, width=64).shapes  # noqa: B018


class NnxBatchNorm(nnx.Module):
    def __init__(self, vocab_size, width, layers, rngs):
        self.norm = nnx.BatchNorm(width, rngs=rngs)


class EquinoxBatchNorm(eqx.Module):
    norm: eqx.nn.BatchNorm

    def __init__(self, vocab_size, width, layers, key):
        self.norm = eqx.nn.BatchNorm(width, "batch", mode="batch")


class EquinoxBatched(EquinoxFeatures):
    def __call__(self, tokens):
        return super().__call__(tokens)[None]


@pytest.mark.parametrize(
    ("module_class", "message"),
    [
        (NnxBatchNorm, "unsupported mutable state: norm/mean"),
        (EquinoxBatchNorm, "unsupported mutable state: norm/"),
        (EquinoxBatched, "An Equinox module maps one sequence"),
        (nn.Linear, r"lacks the field layers\. It is built as Linear\(vocab_size=\.\.\., width"),
        (dict, "diagnose --model=FILE.py:FUNCTION.*diagnose --model=hf:NAME.*ltd-jax data.*ltd-jax score"),
        ("hf:gpt2", "Run `ltd-jax diagnose --model=hf:gpt2`"),
    ],
)
def test_unsupported_model_is_rejected_with_the_remedy(module_class, message):
    with pytest.raises(ltd_jax.UserError, match=message):
        create_model(module_class).shapes  # noqa: B018


@pytest.mark.parametrize(
    ("source", "extra"),
    [
        ("import torch.nn", "torch"),
        ("from ltd_jax import TorchBackbone", "torch"),
        ("import equinox", "equinox"),
        ("import transformers", "transformers"),
    ],
)
def test_missing_package_names_its_extra(tmp_path, monkeypatch, source, extra):
    for name in ("ltd_jax.models.torch_backbone", "torch.nn"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, extra, None)
    (tmp_path / "net.py").write_text(source)
    with pytest.raises(ltd_jax.UserError, match=rf'with its {extra} extra: .* pip install ".\[{extra}\]"'):
        load_model_spec(f"{tmp_path}/net.py:Net")


def test_gpu_preallocation_is_disabled_unless_the_user_chose(monkeypatch):
    for environment, expected in [({}, "false"), ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true")]:
        monkeypatch.setattr(os, "environ", environment)
        devices.disable_gpu_preallocation()
        assert environment == {"XLA_PYTHON_CLIENT_PREALLOCATE": expected}


@pytest.mark.parametrize("module_class", [TorchBase, NnxFeatures, EquinoxFeatures])
def test_identity_follows_behavior(module_class):
    method_name = "forward" if module_class is TorchBase else "__call__"

    def scale_logits(factor):
        method = getattr(module_class, method_name)
        members = {method_name: lambda self, tokens: factor * method(self, tokens)}
        return load_model_spec(type(module_class)("Net", (module_class,), members))

    signature = signing.compute_signature(create_model(module_class, layers=1), 8, False)
    assert signing.matches_signature(scale_logits(1), signature)
    assert not signing.matches_signature(scale_logits(1.1), signature)


def test_notebook_class_is_size_matched_and_searched(tmp_path, no_page):
    class Gated(ltd_jax.TorchBackbone):
        heads: int = 3
        search_space = {"heads": [3]}

        def mixer(self):
            return nn.Sequential(nn.Unflatten(-1, (self.heads, -1)), nn.Softmax(-1), nn.Flatten(-2))

        def get_state_size(self):
            return self.heads, 0

    config = tiny.get_config()
    config.model.name, config.model.width, config.model.parameters = Gated, None, 2_500
    (run,) = planning.plan_runs(parsing.parse_config(config), files.resolve_path(tmp_path))
    # The widths 9, 12 and 15 have 1,739, 2,588 and 3,581 parameters.
    assert (run.settings.model.width, run.get_resources().state_size) == (12, 3)

    config.model.width, config.model.parameters, config.train.buckets = 12, None, 1
    config.search.update(trials=2, dropouts=[0.1], optimizers=["muon"])
    assert ltd_jax.run(config, tmp_path).is_complete
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert trials[["train.dropout", "model.options.heads"]].values.tolist() == [[0.1, 3]] * 2


KILL_AT_STEP_15_PRELUDE = """
import os, signal
from ltd_jax.tasks.examples import Examples
from ltd_jax.training import checkpointing
def save_or_kill(directory, checkpoint, save=checkpointing.save_checkpoint):
    os.kill(os.getpid(), signal.SIGKILL) if checkpoint.step == 15 else save(directory, checkpoint)
checkpointing.save_checkpoint = save_or_kill
"""


def test_kill_changes_nothing_in_a_pytorch_run_with_dropout(command):
    flags = [f"--config.model.name={framework_models.__file__}:TorchBase", "--config.train.dropout=0.2"]
    flags += ["--config.train.checkpoint_every=5", "--config.train.buckets=1"]
    options = {"prelude": KILL_AT_STEP_15_PRELUDE, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    tiny.wait_for_exit(tiny.start_cli(*flags, "--workdir=killed", **options), status=-9)
    assert tiny.get_checkpoint_steps("killed/runs/base-TorchBase-seed0")[-1] == 10
    command(tiny.CONFIG_FLAG, *flags, "--workdir=killed", "--config.seeds=2")
    command(tiny.CONFIG_FLAG, *flags, "--workdir=expected", "--config.seeds=2")
    assert tiny.read_results("killed") == tiny.read_results("expected")


@pytest.mark.parametrize("file_name", re.findall(r"as `(\w+\.py)`:", MANUAL))
def test_manual_example_runs(command, file_name):
    source, script = re.search(
        rf"(?s)`{file_name}`:\n\n```python\n(.*?)```\n\n```sh\n(.*?)```", MANUAL
    ).groups()
    if "transformers" in source:
        pytest.importorskip("transformers")
    Path(file_name).write_text(source)
    for line in script.splitlines():
        arguments = shlex.split(
            line.replace(
                "--config=quick:", f"{tiny.CONFIG_FLAG} --config.train.buckets=1 --config.model.name="
            )
        )
        assert command(*arguments[1:]).out
    results = pd.read_csv(next(Path("runs").glob("*/results.csv")))
    assert set(results["model"]) >= set(re.findall(r"\.py:(\w+)", script))
    assert set(results["status"]) == {"finished"}
