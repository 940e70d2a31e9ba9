"""Teacher-forced scoring against naive greedy decoding, and the commands `complete` and `evaluate`."""

import shutil
import signal
import threading
import zipfile
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import tiny

import ltd_jax
from ltd_jax.errors import TerminationRequested
from ltd_jax.evaluation import evaluator, grid
from ltd_jax.evaluation.evaluator import Evaluator
from ltd_jax.runtime import signals
from ltd_jax.tasks import splits, vocabulary
from ltd_jax.tasks.examples import Examples, parse_prompt


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    """A workdir with one partly trained run, which has both correct and incorrect completions."""
    config, directory = tiny.get_config(), tmp_path_factory.mktemp("trained")
    config.train.steps, config.model.width = 600, 32
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ltd_jax.report.page.write_report", lambda records, directory, baseline: directory)
        ltd_jax.run(config, directory)
    return directory


@pytest.fixture(scope="module")
def trained_model(workdir):
    return ltd_jax.load(workdir)


@pytest.fixture(scope="module")
def data(trained_model):
    return splits.generate_splits(trained_model.task, trained_model.settings.data)


def test_outcomes_and_complete_match_naive_greedy_decoding(workdir, trained_model, data, command):
    model, seq_len = trained_model.flat_model, 40
    params = model.unflatten_params(trained_model.flat_params)
    predict_tokens = jax.jit(lambda tokens: model.compute_logits(params, tokens).argmax(axis=-1))

    def decode_greedily(prompt):
        tokens = [vocabulary.START, *vocabulary.encode_texts([prompt])[0]]
        while len(tokens) < seq_len and tokens.count(vocabulary.MARKER_2) < 2:
            padded_tokens = np.array([tokens + [vocabulary.PAD] * (seq_len - len(tokens))])
            tokens.append(np.asarray(predict_tokens(padded_tokens))[0, len(tokens) - 1])
        return vocabulary.decode_tokens(np.array(tokens[1 + len(prompt) :], np.uint8))

    prompts, completions = zip(*data.test.to_texts(), strict=True)
    predictions = list(map(decode_greedily, prompts))
    is_correct = np.array(predictions) == np.array(completions)
    assert 5 < is_correct.sum() < 75
    assert pd.read_csv(trained_model.folder / "outcomes.csv.gz")["correct"].tolist() == is_correct.tolist()
    assert command("complete", workdir, *prompts).out.split() == predictions

    results = pd.read_csv(workdir / "results.csv").set_index("region")
    expected_counts = [*is_correct.reshape(4, 20).sum(axis=1), is_correct[20:].sum()]
    assert results.loc[["in", "gap", "length", "both", "ood"], "correct"].tolist() == expected_counts
    assert results.loc["ood", "accuracy"] == pytest.approx(100 * is_correct[20:].mean(), abs=0.01)


def test_saved_params_are_from_best_validation(workdir, trained_model, data):
    accuracy, loss = Evaluator(trained_model.flat_model, jax.devices()[0]).compute_validation_metrics(
        data.validation, trained_model.flat_params
    )
    metrics = tiny.read_summary(workdir)["metrics"]
    expected = max((row["validation_accuracy"], -row["validation_loss"]) for row in metrics)
    assert (accuracy, -loss) == pytest.approx(expected)


@pytest.mark.parametrize(("batch_size", "padded_seq_len"), [(1, 24), (7, 61)])
def test_scores_are_independent_of_batch_size_padding_order_and_device(
    trained_model, data, monkeypatch, batch_size, padded_seq_len
):
    model, flat_params = trained_model.flat_model, trained_model.flat_params
    expected = Evaluator(model, jax.devices()[0]).score_examples(flat_params, data.test)
    order = np.random.default_rng(0).permutation(len(data.test))
    monkeypatch.setattr(evaluator, "get_padded_seq_len", lambda seq_len: padded_seq_len)
    actual = Evaluator(model, jax.devices()[1], batch_size).score_examples(flat_params, data.test[order])
    np.testing.assert_array_equal(actual.error_mask, expected.error_mask[order])
    np.testing.assert_allclose(actual.loss, expected.loss[order], atol=1e-4)


def test_padded_seq_len_never_truncates_and_has_bounded_overhead():
    for seq_len in range(1, 140_000):
        assert seq_len <= evaluator.get_padded_seq_len(seq_len) <= 1.25 * seq_len + 24


def test_grid_cells_share_targets_and_control_moves_gap_to_padding(trained_model, monkeypatch):
    scored_prompts, score_examples = [], Evaluator.score_examples

    def record_prompts(self, flat_params, examples):
        scored_prompts.append([parse_prompt(prompt) for prompt, _ in examples.to_texts()])
        return score_examples(self, flat_params, examples)

    monkeypatch.setattr(Evaluator, "score_examples", record_prompts)
    cells = pd.concat(grid.evaluate_grid(trained_model, gaps=[0, 4096], lengths=[2], paddings=[1], count=6))
    short_gap, long_gap, control = ([target for _, target, _ in prompts] for prompts in scored_prompts)
    assert short_gap == long_gap == control
    part_lengths = [tuple(map(len, prompts[0])) for prompts in scored_prompts]
    assert part_lengths == [(1, 2, 0), (1, 2, 4096), (4094, 2, 3)]
    assert cells["total"].tolist() == [6, 6]


def test_evaluate_appends_cells_in_moved_workdir(workdir, command):
    shutil.copytree(workdir, "moved")
    command("evaluate", "moved", "--gaps=0,20", "--lengths=2", "--count=10")
    assert "control" in command("evaluate", "moved", "--gaps=20,30", "--lengths=2", "--count=10").out
    assert pd.read_csv(next(Path("moved").rglob("grid.csv.gz")))["gap"].tolist() == [0, 20, 30]


def return_constant(target):
    return "a"


class ShortPositionTable(nn.Module):
    """Has fewer positions than the padded sequence length. Like attention, it propagates a NaN backward."""

    vocab_size: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens):
        seq_len = tokens.shape[1]
        positions = nn.Embed(18, self.vocab_size, embedding_init=nn.initializers.zeros)(jnp.arange(seq_len))
        bigrams = self.param("bigrams", nn.initializers.zeros, (self.vocab_size,) * 2)[tokens]
        return bigrams + (jnp.tri(seq_len) @ positions)[None] / 1000


def test_short_position_table_is_scored_in_range_and_flagged_out_of_range(command):
    config = tiny.get_config()
    config.model.name, config.task = ShortPositionTable, return_constant
    config.train.update(loss="completion", buckets=1, validations=1)
    assert ltd_jax.run(config, "w").runs.loc[0, ["in", "gap", "length", "both"]].tolist() == [100] * 4

    cells = ltd_jax.evaluate(
        "w", gaps=[3, 64], lengths=[2], paddings=[1], count=4, model=ShortPositionTable, task=return_constant
    )
    assert cells[["total", "nonfinite_position"]].to_numpy().tolist() == [[4, -1], [0, 18]]
    np.testing.assert_array_equal(cells["accuracy"], [100, np.nan])

    loaded_model, long_prompt = ltd_jax.load("w", ShortPositionTable), f"1a1{'a' * 20}2"
    with pytest.raises(ltd_jax.UserError, match="The model returned non-finite logits from position 18,"):
        loaded_model.complete(long_prompt)
    metrics = Evaluator(loaded_model.flat_model, jax.devices()[0]).compute_validation_metrics(
        Examples.from_texts([long_prompt], ["a2"]), loaded_model.flat_params
    )
    assert np.isnan(metrics).all()


def test_region_with_nonfinite_logits_has_no_accuracy(command, monkeypatch, request):
    predict_batch = Evaluator._predict_batch

    def inject_nan_from_position_16(self, flat_params, tokens):
        *predictions, losses = predict_batch(self, flat_params, tokens)
        return *predictions, losses.at[:, 16:].set(jnp.nan)

    monkeypatch.setattr(Evaluator, "_predict_batch", inject_nan_from_position_16)
    # The shared evaluators must neither bypass the patch nor outlive it.
    evaluator.get_shared_evaluator.cache_clear()
    request.addfinalizer(evaluator.get_shared_evaluator.cache_clear)
    assert "non-finite logits from position 16" in command(tiny.CONFIG_FLAG, "--workdir=w").err
    accuracies = pd.read_csv("w/results.csv").set_index("region")["accuracy"]
    assert accuracies[["in", "both"]].isna().tolist() == [False, True]


def test_stop_signal_interrupts_long_batch(trained_model, monkeypatch):
    is_released = threading.Event()

    def block_after_stop_signal(*_):
        signal.raise_signal(signal.SIGINT)
        assert is_released.wait(30)

    monkeypatch.setattr(Evaluator, "_compile_predictor", lambda *_: (1, block_after_stop_signal))
    try:
        with pytest.raises(TerminationRequested), signals.handle_signals():
            next(grid.evaluate_grid(trained_model, gaps=[40_000], lengths=[2], paddings=[1], count=2))
    finally:
        is_released.set()


def test_load_ignores_allow_pickle_member_in_weights(trained_model, tmp_path):
    """Before NumPy 2.2, np.savez stored its `allow_pickle` argument as an array."""
    run_directory = shutil.copytree(trained_model.folder, tmp_path / "run")
    with zipfile.ZipFile(run_directory / "weights.npz", "a") as archive:
        assert "allow_pickle.npy" not in archive.namelist()
        with archive.open("allow_pickle.npy", "w") as member:
            np.save(member, False)
    np.testing.assert_array_equal(ltd_jax.load(run_directory).flat_params, trained_model.flat_params)


@pytest.mark.parametrize(
    ("command_name", "arguments", "message"),
    [
        ("complete", ["abc"], "not in the language"),
        ("complete", ["1xyz12"], "this run's alphabet, ABab"),
        ("complete", [f"1{'a' * 2000}12"], "past the limit"),
        ("complete", ["1a12", "--model=mamba"], "is not the lstm"),
        ("evaluate", ["--task=rev"], "its strings differ"),
        ("evaluate", ["--gaps=-1"], "--gaps is -1. It must be an integer from 0"),
        ("evaluate", ["--gaps=1e9"], "to 65,536"),
        ("evaluate", ["--gaps=far"], "'far'"),
        ("evaluate", ["--count=0"], "--count is 0"),
        ("evaluate", ["--count=1e9"], "past the limit"),
    ],
)
def test_invalid_arguments_are_rejected_without_writing(workdir, command, command_name, arguments, message):
    files_before = tiny.read_all_files(workdir)
    assert message in command(command_name, workdir, *arguments, status=2).err
    assert tiny.read_all_files(workdir) == files_before
