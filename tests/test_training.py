"""The train step and the training loop: reference results, grouping, devices, precision and compilation."""

import dataclasses
import functools
import os
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import jax
import linen_models
import numpy as np
import optax
import pytest
import tiny
from etils import epath
from flax.traverse_util import unflatten_dict
from jax.experimental.compilation_cache import compilation_cache
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ltd_jax.config import parsing
from ltd_jax.config.schema import ModelSettings
from ltd_jax.data.pipeline import BatchChunk
from ltd_jax.errors import UserError
from ltd_jax.models import MODELS
from ltd_jax.models.adapters.flat_model import FlatModel
from ltd_jax.models.registry import load_model_spec
from ltd_jax.runtime import devices
from ltd_jax.study import planning, progress
from ltd_jax.study.executors import local
from ltd_jax.study.memory import MemoryBudget
from ltd_jax.tasks.examples import Examples
from ltd_jax.training import compilation, optimizer, train_step, trainer
from ltd_jax.workdir import validation


def test_loss_mask_covers_string_or_completion():
    tokens = Examples.from_texts(["x1ab1y2", "1aa12"], ["ab2", "2"]).tokens
    for loss, expected in [
        ("string", ["xxxxxxxxxx", "xxxxxx...."]),
        ("completion", [".......xxx", ".....x...."]),
    ]:
        mask = train_step.get_loss_mask(tokens, loss).tolist()
        assert ["".join("x" if is_counted else "." for is_counted in row) for row in mask] == expected


def test_train_step_matches_optax_loop(monkeypatch):
    monkeypatch.setattr(train_step, "_MIN_CPU_MICROBATCH_TOKENS", 8)
    model = FlatModel(load_model_spec("mamba"), ModelSettings(8, 1))
    tokens = Examples.from_texts(["x1ab1y2", "1aa12"] * 2, ["ab2", "2", "ba2", "2"]).tokens
    assert train_step._get_microbatch_count(2, tokens.shape[1]) == 2  # On each of two devices.
    static_config = train_step.StaticTrainConfig(
        model, (tokens.shape[1],), 4, 0.2, "string", "float32", has_dropout=False
    )
    compiled_step = compilation.get_compiled_train_step(static_config, 1, jax.devices())
    initial_params = model.init_flat_params(0)
    compiled_step.compile()
    state = compiled_step.put_state([optimizer.create_train_state("adamw", model, initial_params)])
    hyperparameters = train_step.Hyperparameters.stack(
        [train_step.Hyperparameters(0.01, 2.0, 0, 0.5, 10, 32, 0)]
    )
    chunk = BatchChunk(0, np.tile(tokens, (10, 1, 1, 1)), np.zeros(10, int), np.full((10, 1), 32))
    state, losses = compilation.fetch_replicated(compiled_step.dispatch_chunk(state, hyperparameters, chunk))

    def compute_loss(params):
        logits = MODELS["mamba"](56, 8, 1).apply({"params": unflatten_dict(params, sep="/")}, tokens[:, :-1])
        token_losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:].astype(int))
        return token_losses.mean(where=tokens[:, 1:] != 0)

    schedule = optax.warmup_cosine_decay_schedule(0, 0.01, 2, 10, 1e-4)
    params = model.unflatten_params(initial_params)
    weight_decay_mask = {name: leaf.ndim == 2 and "A_log" not in name for name, leaf in params.items()}
    adamw = optax.adamw(lambda step: schedule(step + 0.5), b2=0.98, weight_decay=2.0, mask=weight_decay_mask)
    reference_optimizer = optax.chain(optax.clip_by_global_norm(0.5), adamw)

    @jax.jit
    def run_reference_step(params, opt_state):
        loss, gradient = jax.value_and_grad(compute_loss)(params)
        updates, opt_state = reference_optimizer.update(gradient, opt_state, params)
        return loss, optax.apply_updates(params, updates), opt_state

    opt_state = reference_optimizer.init(params)
    for step in range(10):
        loss, params, opt_state = run_reference_step(params, opt_state)
        assert losses[step, 0] == pytest.approx(float(loss), rel=1e-4)
    np.testing.assert_allclose(state.flat_params[0], model.flatten_params(params), atol=1e-4)


def test_results_are_independent_of_device_count_and_grouping(command):
    command(tiny.CONFIG_FLAG, "--workdir=data_parallel")
    command(tiny.CONFIG_FLAG, "--workdir=run_per_device", "--config.seeds=2")
    assert tiny.read_summary("data_parallel")["environment"]["device"] == "2 x cpu"
    assert tiny.read_summary("run_per_device")["environment"]["device"] == "cpu"
    tiny.assert_params_close("data_parallel", "run_per_device")
    assert np.abs(np.subtract(*tiny.load_flat_params("run_per_device").values())).max() > 0.1

    sweep_flags = ["--config.task=base,rev", "--config.train.dropout=0,0.2", "--config.seeds=2"]
    command(tiny.CONFIG_FLAG, *sweep_flags, "--workdir=ungrouped")
    command(tiny.CONFIG_FLAG, *sweep_flags, "--workdir=grouped", "--config.train.group_size=4")
    assert len(tiny.load_flat_params("grouped")) == 8
    tiny.assert_params_close("grouped", "ungrouped")


def test_compilation_count_is_independent_of_run_and_step_counts(command, monkeypatch):
    compile_calls, compile_lowered = [], jax.stages.Lowered.compile

    def record_and_compile(lowered, *arguments, **options):
        compile_calls.append(lowered)
        return compile_lowered(lowered, *arguments, **options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", record_and_compile)
    flags = ["--config.model.width=12", "--config.task=base,rev,case", "--config.seeds=2"]
    command(tiny.CONFIG_FLAG, *flags, "--config.train.steps=20,33")
    assert len(compile_calls) == 7  # The signature, then two buckets and the evaluator on each device.


def test_concurrent_groups_match_sequential_groups(command, monkeypatch):
    command(tiny.CONFIG_FLAG, "--config.seeds=4", "--workdir=sequential")
    init, train = local.LocalExecutor.__init__, trainer.Trainer.train
    barrier = threading.Barrier(4, timeout=60)
    monkeypatch.setattr(
        local.LocalExecutor,
        "__init__",
        lambda executor, is_single_run: (
            init(executor, is_single_run) or setattr(executor, "groups_per_worker", 2)
        ),
    )
    monkeypatch.setattr(
        trainer.Trainer, "train", lambda *arguments: barrier.wait() >= 0 and train(*arguments)
    )
    command(tiny.CONFIG_FLAG, "--config.seeds=4", "--workdir=concurrent")
    assert tiny.read_results("concurrent") == tiny.read_results("sequential")


def test_memory_reservation_blocks_until_capacity_is_available():
    budget, is_reserved = MemoryBudget(), threading.Event()

    def reserve_memory():
        with budget.reserve_bytes(5, capacity_bytes=10):
            is_reserved.set()

    with budget.reserve_bytes(4, capacity_bytes=10):
        with budget.reserve_bytes(6, capacity_bytes=10):
            threading.Thread(target=reserve_memory, daemon=True).start()
            assert not is_reserved.wait(0.1)
        assert is_reserved.wait(30)


def test_metrics_are_written_to_tensorboard(command):
    command(tiny.CONFIG_FLAG, "--workdir=w")
    events = EventAccumulator("w/runs/base-lstm-seed0/tensorboard").Reload().Scalars("validation_loss")
    expected = {row["step"]: row["validation_loss"] for row in tiny.read_summary("w")["metrics"]}
    assert {event.step: event.value for event in events} == pytest.approx(expected)
    assert list(expected) == [5, 10, 15, 20]


def test_best_metrics_are_ranked_by_accuracy_then_loss():
    scores = [(50, 0.1), (100, 0.3), (100, 0.2), (100, None), (90, 0.01)]
    rows = [{"validation_accuracy": accuracy, "validation_loss": loss} for accuracy, loss in scores]
    assert validation.get_best_metrics(rows) is rows[2]
    assert (
        validation.get_best_metrics([rows[3], {"validation_accuracy": np.nan, "validation_loss": 1}]) is None
    )


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [("cpu", "", "float32"), ("gpu", "7.5", "float32"), ("gpu", "9.0", "bfloat16"), ("tpu", "", "bfloat16")],
)
def test_auto_precision_is_bfloat16_only_with_native_support(platform, capability, expected):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    assert devices.resolve_precision("auto", device) == expected


@pytest.mark.parametrize("target", ["tpu", "cuda"])
@pytest.mark.parametrize("name", MODELS)
def test_grouped_train_step_lowers_for_accelerators(name, target, monkeypatch):
    monkeypatch.setattr(devices, "get_platform", lambda: "tpu" if target == "tpu" else "gpu")
    model = FlatModel(load_model_spec(name), ModelSettings(16, 2 if name == "hybrid" else 1))
    static_config = train_step.StaticTrainConfig(
        model, (40,), 4, 0.05, "string", "bfloat16", has_dropout=True
    )
    flat_params = np.zeros((3, model.param_count), np.float32)
    hyperparameters = train_step.Hyperparameters.stack([train_step.Hyperparameters._make([1] * 9)] * 3)
    chunk = train_step.ChunkInputs(hyperparameters, np.zeros((2, 3, 4, 40), np.uint8), 0)
    inputs = (
        optimizer.create_train_state("adamw", model, flat_params),
        train_step.LossBuffer(0, np.zeros((2, 3), np.float32)),
        chunk,
    )
    pmapped_step = jax.pmap(
        functools.partial(train_step.train_step, static_config, 40), train_step.DEVICE_AXIS
    )
    stacked_inputs = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), inputs)
    mlir_module = jax.export.export(jax.jit(pmapped_step), platforms=[target])(*stacked_inputs).mlir_module()
    assert "bf16" in mlir_module and "all_reduce" in mlir_module


@pytest.mark.parametrize(("dtype", "is_exact"), [("float32", True), ("bfloat16", False)])
def test_float32_matmuls_request_highest_precision(dtype, is_exact, monkeypatch):
    monkeypatch.setattr(devices, "get_platform", lambda: "tpu")
    model = FlatModel(load_model_spec("lstm_attention"), ModelSettings(8, 1))
    static_config = train_step.StaticTrainConfig(model, (9,), 2, 0.05, "string", dtype, False, "soap")
    state = optimizer.create_train_state("soap", model, np.zeros(model.flat_size, np.float32))
    chunk = train_step.ChunkInputs(
        train_step.Hyperparameters.stack([train_step.Hyperparameters._make([1] * 9)]),
        np.zeros((1, 1, 2, 9), np.uint8),
        0,
    )
    inputs = (
        jax.tree.map(lambda leaf: leaf[None], state),
        train_step.LossBuffer(0, np.zeros((1, 1), np.float32)),
        chunk,
    )
    pmapped_step = jax.pmap(
        functools.partial(train_step.train_step, static_config, 9), train_step.DEVICE_AXIS
    )
    lines = pmapped_step.lower(*jax.tree.map(lambda leaf: np.stack([leaf]), inputs)).as_text().splitlines()
    assert {"HIGHEST" in line for line in lines if "dot_general" in line} == {is_exact}


def test_model_without_dtype_field_trains_and_is_recorded_in_float32(tmp_path):
    config = tiny.get_config()
    config.model.name = [linen_models.Recurrent, "lstm"]
    runs = planning.plan_runs(parsing.parse_config(config), epath.Path(tmp_path))
    tpu = SimpleNamespace(platform="tpu")
    assert [run.get_static_config(tpu).dtype for run in runs] == ["float32", "bfloat16"]


@pytest.mark.parametrize("version", [(0, 9, 2), (0, 10, 0), (0, 11, 0), (0, 11, 1)])
def test_lapack_is_rejected_only_on_jax_versions_that_deadlock(version, monkeypatch):
    lowered = jax.jit(jax.numpy.linalg.cholesky).lower(np.eye(2, dtype=np.float32))
    monkeypatch.setattr(jax, "__version_info__", version)
    if version in [(0, 10, 0), (0, 11, 0)]:
        with pytest.raises(UserError, match="Upgrade JAX to 0.11.1"):
            devices.compile_for_device(jax.devices()[0], lowered)
    else:
        cholesky = devices.compile_for_device(jax.devices()[0], lowered)
        assert cholesky(4 * np.eye(2, dtype=np.float32))[0, 0] == 2


def test_truncated_compilation_cache_entry_is_replaced():
    def compile_and_run():
        def cached_function(x):
            return x * 1234.5

        devices.configure_jax()
        return jax.jit(cached_function)(2.0)

    compilation_cache.reset_cache()  # JAX initializes the cache once, possibly before it was configured.
    compile_and_run()
    (entry,) = Path(jax.config.values["jax_compilation_cache_dir"]).glob("jit_cached_function-*-cache")
    size = entry.stat().st_size
    for truncated_size in (size // 2, 0):
        os.truncate(entry, truncated_size)
        with warnings.catch_warnings(action="error"):
            assert compile_and_run() == 2469
        assert entry.stat().st_size > size // 2


def test_long_study_suggests_quick_config_within_a_minute(monkeypatch):
    now, messages = [100.0], []
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(progress.logger, "warning", lambda text, *values: messages.append(text % values))
    display = progress.ProgressDisplay({"run": progress.RunProgress("lstm", 72_000, step_cost=1)}, 1)
    progress_event = progress.ProgressEvent(("run",), token_count=100, seconds=1, loss=1)
    for second in range(1, 31):
        now[0] += 1
        display.record_event(dataclasses.replace(progress_event, step=10 * second))
        display.refresh()
    assert len(messages) == 1 and "2.0 hours" in messages[0] and "--config=quick" in messages[0]
