"""A model is identified by its numerical signature, and a task by the checksum of its data."""

import dataclasses
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import synthetic_runs
import tiny
from etils import epath

import ltd_jax
from ltd_jax.config import parsing
from ltd_jax.config.schema import ModelSettings
from ltd_jax.models import MODELS, signing
from ltd_jax.models.adapters.flat_model import FlatModel
from ltd_jax.models.registry import load_model_spec
from ltd_jax.report.statistics.comparisons import group_comparisons
from ltd_jax.study import identity, planning
from ltd_jax.workdir.signature import Signature

pytestmark = pytest.mark.usefixtures("implicit_rank_promotion")

FIXTURE_DIRECTORY = tiny.FORMAT_1_WORKDIR
FIXTURE_CONFIG_FLAG = f"--config={FIXTURE_DIRECTORY}/config.py"
FORMAT_1_SIGNATURES = {
    name: Signature.from_json(stored)
    for name, stored in json.loads(identity.FORMAT_1_SIGNATURES.read_text()).items()
}

USER_SOURCE = """
import flax.linen as nn
import jax
import jax.numpy as jnp

RESIDUAL_SCALE = 1.0

def twice(target):
    return target * 2

def create_table(key, shape):
    return jnp.sin(jnp.arange(shape[0] * shape[1]).reshape(shape))

class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        gate = self.param("gate", nn.initializers.zeros, ())
        delayed = jnp.pad(x, ((0, 0), (12, 0), (0, 0)))[:, :-12]
        return RESIDUAL_SCALE * x + gate * jnp.tanh(delayed)

class Net(nn.Module):
    vocab_size: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens, train=False):
        x = nn.remat(Block)()(self.param("table", create_table, (self.vocab_size,) * 2)[tokens])
        return x * (0.9 if train else 1)
"""
USER_CODE_FLAGS = [
    tiny.CONFIG_FLAG,
    "--config.task=user_model.py:twice",
    "--config.model.name=user_model.py:Net",
    "--workdir=w",
    "--config.train.buckets=1",
    "--config.train.validations=1",
]


def compute_source_signature(path, source):
    path.write_text(source)
    return signing.compute_signature(
        FlatModel(load_model_spec(f"{path}:Net"), ModelSettings(1, 1)), 16, False
    )


@pytest.fixture(scope="module")
def original_signature(tmp_path_factory):
    return compute_source_signature(tmp_path_factory.mktemp("original") / "user_model.py", USER_SOURCE)


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("RESIDUAL_SCALE = 1.0", "RESIDUAL_SCALE = 1.001", False),
        ("jnp.tanh(delayed)", "delayed", False),  # Gated by zero, and only past position 12.
        ("gate * jnp", "jax.lax.stop_gradient(gate) * jnp", False),
        ("0.9 if train", "0.8 if train", False),
        ("jnp.sin", "jnp.cos", False),
        ("    layers: int\n", "    layers: int\n    no_decay = ('table',)\n", False),
        ("jnp.tanh(delayed)", "(2 * nn.sigmoid(2 * delayed) - 1)  # Equal up to rounding.", True),
    ],
)
def test_signature_changes_only_with_behavior(tmp_path, original_signature, old, new, is_same):
    signature = compute_source_signature(tmp_path / "user_model.py", USER_SOURCE.replace(old, new))
    assert original_signature.matches(signature) == is_same


def test_edited_file_is_rejected_and_edited_object_gets_new_version(command):
    Path("user_model.py").write_text(USER_SOURCE)
    command(*USER_CODE_FLAGS)
    original_files = tiny.read_all_files("w")
    for old, new, message in [
        ("RESIDUAL_SCALE = 1.0", "RESIDUAL_SCALE = 0.0", "another model called Net"),
        ("target * 2", "target * 3", "the data's checksum"),
    ]:
        Path("user_model.py").write_text(USER_SOURCE.replace(old, new))
        assert message in command(*USER_CODE_FLAGS, "--config.seed=1", status=2).err
        output = command("evaluate", "w", "--model=user_model.py:Net", "--task=user_model.py:twice", status=2)
        assert "differ" in output.err
    assert tiny.read_all_files("w") == original_files
    assert "--model=FILE.py:Net" in command("complete", "w", "1a12", status=2).err
    Path("user_model.py").write_text(
        USER_SOURCE.replace("target * 2", "target + target  # The same strings.")
    )
    assert "(1 finished)" in command(*USER_CODE_FLAGS).err

    namespace, config = {"__name__": __name__}, tiny.get_config()
    exec(USER_SOURCE, namespace)
    config.task, config.model.name = namespace["twice"], namespace["Net"]
    for scale, expected in [(1.0, "twice-Net-seed0"), (0.0, "twice-Net_v2-seed0")]:
        namespace["RESIDUAL_SCALE"] = scale  # The class is the same object.
        (run,) = planning.plan_runs(parsing.parse_config(config), epath.Path("w"))
        assert run.directory.name == expected


@pytest.mark.parametrize("name", FORMAT_1_SIGNATURES)
def test_builtin_model_matches_format_1_signature(name):
    """A failure means that the results published for `name` no longer describe this model."""
    assert signing.matches_signature(load_model_spec(name), FORMAT_1_SIGNATURES[name])


def test_signature_is_independent_of_scan_implementation():
    options = (("scan", "associative"),)
    signature = signing.compute_signature(
        FlatModel(load_model_spec("mamba"), ModelSettings(16, 2, options)), 24, False
    )
    expected = FORMAT_1_SIGNATURES["mamba"]
    assert signature.logits != expected.logits and signature.matches(expected)


class EditedLstm(MODELS["lstm"]):
    def read_out(self, states):
        return 1.01 * states


def copy_workdir_without_weights(destination):
    shutil.copytree(
        FIXTURE_DIRECTORY / "workdir", destination, ignore=shutil.ignore_patterns("rev-*", "*.npz")
    )


def test_unsigned_builtin_runs_without_weights_are_extended_and_pooled(command):
    copy_workdir_without_weights("w")
    copy_workdir_without_weights("published")
    command(f"{FIXTURE_CONFIG_FLAG}:lstm", "--workdir=w", "--config.seeds=2")
    assert json.loads(Path("w/runs/base-lstm-seed0/config.json").read_text())["model_signature"]
    shutil.rmtree("w/runs/base-lstm-seed0")
    table = ltd_jax.compare("w", "published", out="merged").table.set_index("model")
    assert table.loc["lstm", "seeds"] == 2


def test_edited_builtin_model_is_rejected_with_or_without_weights(command, monkeypatch):
    shutil.copytree(FIXTURE_DIRECTORY / "workdir", "w")
    copy_workdir_without_weights("without_weights")
    monkeypatch.setitem(MODELS, "lstm", EditedLstm)
    for workdir in ("w", "without_weights"):
        error = command(
            f"{FIXTURE_CONFIG_FLAG}:lstm", f"--workdir={workdir}", "--config.seed=1", status=2
        ).err
        assert "another model called lstm" in error


def test_format_1_user_model_runs_are_verified_resumed_and_signed(command):
    """The `own` workdir has a finished run on the user task, and a run on `base` stopped at step 100."""
    shutil.copytree(FIXTURE_DIRECTORY / "own", "w")
    source, finished_run_directory = (FIXTURE_DIRECTORY / "own.py").read_text(), "w/runs/twice-Gru-seed0"
    flags = [f"{FIXTURE_CONFIG_FLAG}:own.py:Gru", "--config.train.dropout=0.1", "--workdir=w"]
    Path("own.py").write_text(source.replace("(self, x,", "(self, 1.01 * x,"))
    assert "another model called Gru" in command(*flags, status=2).err

    Path("own.py").write_text(source)
    assert command("complete", finished_run_directory, "1a12", "--model=own.py:Gru").out.strip()
    assert "Resuming base-Gru-seed0 at step 100" in command(*flags, "--config.task=base,own.py:twice").err
    losses = [row["validation_loss"] for row in tiny.read_summary("w", "base-Gru-seed0")["metrics"]]
    expected = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())["resumed_own_validation_losses"]
    assert losses == pytest.approx(expected, rel=0.01)
    assert all(
        json.loads(path.read_text())["model_signature"] for path in Path("w").glob("runs/*/config.json")
    )
    assert set(pd.read_csv("w/results.csv")["model"]) == {"Gru"}


def test_format_1_search_reopens_and_applies_only_to_unedited_model(command):
    shutil.copytree(FIXTURE_DIRECTORY / "search", "w")
    source = (FIXTURE_DIRECTORY / "own.py").read_text()
    Path("own.py").write_text(source)
    config = ltd_jax.get_config(f"{FIXTURE_DIRECTORY}/config.py:own.py:Gru")
    config.model.width = None
    config.search.update(trials=2, round_size=2, widths=(8,), layers=(1,))
    ltd_jax.run(config, "w")
    columns = ["status", "validation_loss", "train.weight_decay"]
    assert pd.read_csv("w/trials.csv")[columns].equals(
        pd.read_csv(FIXTURE_DIRECTORY / "search/trials.csv")[columns]
    )

    config.tuned, config.search.trials = "w", None
    for text, expected in [(source, True), (source.replace("(self, x,", "(self, 2 * x,"), False)]:
        Path("own.py").write_text(text)
        assert planning.plan_runs(parsing.parse_config(config), epath.Path("new"))[0].is_tuned == expected


def test_report_pools_by_signature_within_tolerance():
    def scale_logits(factor):
        return dataclasses.replace(
            FORMAT_1_SIGNATURES["lstm"], logits=tuple(factor * x for x in FORMAT_1_SIGNATURES["lstm"].logits)
        )

    def get_pooled_seeds(*origins):
        records = [
            synthetic_runs.make_run(model="Net", seed=seed, model_source=source, model_signature=signature)
            for seed, (source, signature) in enumerate(origins)
        ]
        return sorted(
            [record.seed for record in seed_group.records]
            for seed_group in group_comparisons(records)[0].seed_groups
        )

    original, rounded, edited = map(scale_logits, (1, 1 + 1e-5, 1.01))
    assert get_pooled_seeds(("user", original), ("user", edited), ("user", rounded)) == [[0, 2], [1]]
    assert get_pooled_seeds(("", original), ("", edited)) == [[0], [1]]
    # A format 1 run is identified by its source hash, which it keeps after it is signed.
    assert get_pooled_seeds(("a1", None), ("user", original)) == [[0], [1]]
    origins = [("a1", None), ("user", original), ("a1", rounded), ("b2", None)]
    assert get_pooled_seeds(*origins) == [[0, 1, 2], [3]]


def test_run_directory_without_config_is_rejected(command):
    shutil.copytree(FIXTURE_DIRECTORY / "workdir", "w")
    Path("w/runs/base-lstm-seed0/config.json").unlink()
    original_files = tiny.read_all_files("w/runs")
    for arguments in (
        [f"{FIXTURE_CONFIG_FLAG}:lstm", "--workdir=w", "--config.train.learning_rate=0.5"],
        ["report", "w"],
    ):
        assert "base-lstm-seed0 holds a run's work but no config.json" in command(*arguments, status=2).err
    assert tiny.read_all_files("w/runs") == original_files


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"train.loss":', '"train.momentum": 0.9, "train.loss":', "has the setting train.momentum"),
        ('"train.learning_rate": 0.02,', "", "no value for the setting train.learning_rate"),
        ('"train.steps": 200', '"train.steps": null', "no value for the setting train.steps"),
    ],
)
def test_unknown_or_missing_stored_setting_is_rejected(command, old, new, message):
    shutil.copytree(FIXTURE_DIRECTORY / "workdir", "w")
    path = Path("w/runs/base-lstm-seed0/config.json")
    path.write_text(path.read_text().replace(old, new))
    for arguments in (
        ["report", "w"],
        ["complete", path.parent, "1a12"],
        [FIXTURE_CONFIG_FLAG, "--workdir=w"],
    ):
        assert message in command(*arguments, status=2).err
