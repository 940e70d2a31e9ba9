"""User-defined models and tasks: the documented examples, helper modules and validation."""

import random
import re
import shlex
import tracemalloc
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import pandas as pd
import pytest
import tiny

import ltd_jax
from ltd_jax.config.schema import DataSettings, ModelSettings
from ltd_jax.errors import UserError
from ltd_jax.evaluation import causality
from ltd_jax.models import MODELS
from ltd_jax.models.adapters.flat_model import FlatModel
from ltd_jax.models.registry import load_model_spec
from ltd_jax.tasks import splits

pytestmark = pytest.mark.usefixtures("implicit_rank_promotion")

DOC_PAGE = (Path(__file__).parents[1] / "docs/own.md").read_text()
(EXAMPLE_SOURCE,) = re.findall(r"```python\n(.*?)```", DOC_PAGE, re.DOTALL)


def test_documented_examples_run(command):
    Path("mine.py").write_text(EXAMPLE_SOURCE)
    size_flags = ["--config.train.steps=10", "--config.train.buckets=1", "--config.data.train_size=500"]
    size_flags += ["--config.data.test_size=40", "--config.data.validation_size=10"]
    for line in "".join(re.findall(r"```sh\n(.*?)```", DOC_PAGE, re.DOTALL)).splitlines():
        arguments = shlex.split(line)[1:]
        assert command(*arguments, *(size_flags if arguments[0].startswith("--") else [])).out
    results = pd.concat(map(pd.read_csv, Path("runs").glob("*/results.csv")))
    assert set(results["task"]) == {"twice", "halve", "base"}
    assert set(results["model"]) == {
        "Gru",
        "lstm",
        "Convolution",
        "Gru (model.options.residual=True)",
        "Gru (model.options.residual=False)",
    }


def test_edited_helper_module_is_reloaded(tmp_path):
    (tmp_path / "main.py").write_text(
        "from helper import repeat_text\ndef task(t):\n    return repeat_text(t)\n"
    )
    answers = []
    for count in (2, 3):
        (tmp_path / "helper.py").write_text(f"def repeat_text(t):\n    return t * {count}\n")
        answers.append(ltd_jax.get_task(f"{tmp_path}/main.py:task").answer("a"))
    assert answers == ["aa", "aaa"]


LAZY_MODEL_SOURCE = """
import flax.linen as nn

class Lazy(nn.Module):
    vocab_size: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens):
        from lazy_helper import OFFSET

        return self.param("table", nn.initializers.zeros, (self.vocab_size,) * 2)[tokens] + OFFSET
"""


def test_lazy_import_resolves_in_model_directory(tmp_path):
    models = []
    for offset in (1, 2):
        (directory := tmp_path / str(offset)).mkdir()
        (directory / "model.py").write_text(LAZY_MODEL_SOURCE)
        (directory / "lazy_helper.py").write_text(f"OFFSET = {offset}")
        models.append(FlatModel(load_model_spec(f"{directory}/model.py:Lazy"), ModelSettings(1, 1)))
    params = {"table": jnp.zeros((56, 56))}
    assert [model.compute_logits(params, [[1]]).max() for model in models * 2] == [1, 2, 1, 2]


def repeat_letter(target):
    return "a" * 8000


def repeat_letter_for_one_target(target):
    return "a" * 8000 if target == "AaBbAa" else target


@pytest.mark.parametrize("function", [repeat_letter, repeat_letter_for_one_target])
def test_long_answers_are_rejected_with_bounded_memory(function):
    settings = DataSettings(train_size=300_000, alphabet_size=4, max_length=6)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="answer of 8,00. letters.* past the limit"):
            splits.generate_splits(ltd_jax.get_task(function), settings)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


CAUSALITY_LEAKS = {
    "next token": lambda x: jnp.roll(x, -1, axis=1),
    "mean over positions": lambda x: x.mean(axis=1, keepdims=True),
    "mean over the batch": lambda x: x.mean(axis=0, keepdims=True),
    "sequence length": lambda x: x * 10 / x.shape[1],
    "within blocks of four": lambda x: x[:, jnp.minimum(jnp.arange(x.shape[1]) | 3, x.shape[1] - 1)],
}


class NonCausal(nn.Module):
    vocab_size: int
    width: int
    layers: int
    leak: str = "next token"

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocab_size, self.width)(tokens)
        gate = self.param("gate", nn.initializers.zeros, ())
        return nn.Dense(self.vocab_size)(x + gate * CAUSALITY_LEAKS[self.leak](x))


def run_study(workdir, model="lstm", task="base", steps=20, **options):
    config = tiny.get_config()
    config.model.name, config.task, config.train.steps = model, task, steps
    config.model.options.update(options)
    return ltd_jax.run(config, workdir)


@pytest.mark.parametrize("leak", CAUSALITY_LEAKS)
def test_zero_gated_causality_leak_is_rejected_before_training(tmp_path, leak):
    with pytest.raises(UserError, match="NonCausal is not causal"):
        run_study(tmp_path / "w", NonCausal, leak=leak)
    assert not (tmp_path / "w").exists()


@pytest.mark.parametrize("name", MODELS)
def test_builtin_models_pass_causality_check(name):
    settings = ModelSettings(16, 2 if name == "hybrid" else 1)
    assert causality.check_causality(FlatModel(load_model_spec(name), settings), 30) is None


def test_undetected_causality_leak_fails_decoding_check(tmp_path, monkeypatch):
    monkeypatch.setattr(causality, "check_causality", lambda *_: None)
    with pytest.raises(UserError, match="decoding from the prompt disagrees"):
        run_study(tmp_path, NonCausal, steps=300)
    assert not list(tmp_path.rglob("outcomes*"))


def return_digits(target):
    return str(len(target))


def return_unknown_letter(target):
    return "z"


def return_random_letter(target):
    return random.choice("ab")


def return_list(target):
    return sorted(target)


def raise_index_error(target):
    return target[2]


@ltd_jax.with_targets(lambda rng, length, letters: "a")
def copy_too_short_target(target):
    return target


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (return_digits, "leaves the alphabet"),
        (return_unknown_letter, "leaves the alphabet ABab"),
        (return_list, "Return a string"),
        (return_random_letter, "must depend on the target alone"),
        (raise_index_error, r"test_user_code.py, line \d+: IndexError"),
        (copy_too_short_target, "when asked for 2 letters"),
        (lambda target: target, "has no name"),
    ],
)
def test_invalid_task_is_rejected(tmp_path, task, message):
    with pytest.raises(UserError, match=message):
        run_study(tmp_path, task=task)
