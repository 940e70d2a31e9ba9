"""Config overrides and validation: an invalid value gives one error message, before any file is written."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import ltd_jax
from ltd_jax.cli import overrides
from ltd_jax.config import keys, loading, parsing
from ltd_jax.errors import UserError
from ltd_jax.runtime import files
from ltd_jax.study import planning
from ltd_jax.tasks.registry import TASKS


def parse_config(*arguments, name="quick"):
    return parsing.parse_config(overrides.build_config(name, overrides.parse_overrides(arguments)))


def get_parsed_value(key, *arguments):
    config = overrides.build_config("quick", overrides.parse_overrides(arguments))
    parsing.parse_config(config)
    return parsing.validate_value(key, keys.flatten_config(config)[key])


def plan_runs(workdir, *arguments, name="quick"):
    return planning.plan_runs(parse_config(*arguments, name=name), files.resolve_path(workdir))


@pytest.mark.parametrize(
    ("arguments", "key", "expected"),
    [
        (["--config.train.steps=1e4"], "train.steps", 10_000),
        (["--config.train.steps", "10_000"], "train.steps", 10_000),
        (["--config.train.batch-size=32"], "train.batch_size", 32),
        (["--config.model.options.gated", "false"], "model.options.gated", False),
        (["--config.model.options.sizes=(1,2)"], "model.options.sizes", (1, 2)),
        (["--config.model.width=64,128"], "model.width", [64, 128]),
        (["--config.train.loss=String, COMPLETION"], "train.loss", ["string", "completion"]),
        (["--config.search.widths=32"], "search.widths", (32,)),
    ],
)
def test_override_is_parsed_to_expected_value_and_type(arguments, key, expected):
    actual = get_parsed_value(key, *arguments)
    assert actual == expected and type(actual) is type(expected)


INVALID_ARGUMENTS = [
    ("--config.task=od", "Did you mean 'odd'"),
    ("--config.task=", "Unknown task"),
    ("--config.task=absent.py:f", "There is no file absent.py"),
    ("--config.model.name=gru", "Unknown model 'gru'"),
    ("--config.train.step=5", "Did you mean 'train.steps'"),
    ("--config.steps=5", "train.steps"),
    ("--config.train=5", "Unknown config key"),
    ("--config.model.options.heads=2", "Unknown model option"),
    ("--config.model.name=transformer --config.model.width=30", "multiple of heads"),
    ("--config.data.train_size=-5", "integer from 1"),
    ("--config.data.train_size=1e12", "to 20,000,000"),
    ("--config.data.train_size=1e7 --config.data.test_gap=6e4", "past the limit"),
    ("--config.model.width=16000 --config.model.layers=100", "past the limit"),
    ("--config.seeds=1e4 --config.task=base,rev", "past the limit"),
    ("--config.train.steps=2.5", "integer"),
    ("--config.train.steps=1,000", "could be one number or a list"),
    ("--config.train.learning_rate=0,01", "could be one number or a list"),
    ("--config.train.learning_rate=nan", "above 0"),
    ("--config.train.dropout=1", "not including, 1"),
    ("--config.train.steps", "has no value"),
    ("--config.seed=1 --config.seed=2", "given twice"),
    ("--config.seeds=2,3", "cannot be swept"),
    ("--config.model.parameters=1e4", "each decides the width"),
    ("--config.data.max_gap=9", "Raise data.test_gap"),
    ("--config.data.alphabet_size=5", "Make it even"),
    ("--config.task=period", "has no target of 1 to 3 letters"),
    ("--config.data.alphabet_size=2 --config.data.train_size=1e5", "too few distinct strings"),
    ("--config.search.widths=32", "not a search"),
    ("--config.tuned=absent", "Unknown tuned settings"),
    ("--config=odd", "given twice"),
    ("--steps=5", "--config.KEY=VALUE"),
    ("stray", "Unexpected argument 'stray'"),
    ("--processes=2", "need --distributed"),
    ("--workdir=s3://bucket/study", "gs://BUCKET"),
]


@pytest.mark.parametrize(("arguments", "message"), INVALID_ARGUMENTS)
def test_invalid_argument_prints_one_error_and_writes_nothing(command, arguments, message):
    output = command(tiny.CONFIG_FLAG, *arguments.split(), status=2)
    assert message in output.err.splitlines()[-1] and output.err.count("error:") == 1
    assert not output.out and not list(Path().iterdir())


@settings(max_examples=400)
@given(
    st.sampled_from(sorted(set(keys.DEFAULTS) - set(keys.TEXT_KEYS)) + ["model.options.custom"]),
    st.text("0123456789.,e-_[]()'a {}:", max_size=7) | st.floats().map(str) | st.integers().map(str),
)
def test_arbitrary_override_is_parsed_exactly_or_rejected(key, text):
    try:
        value = get_parsed_value(key, f"--config.{key}={text}")
    except UserError as error:
        assert key in str(error)
        return
    if isinstance(value, int | float) and not set(text) & set("()[]"):
        assert float(value) == float(text)


def test_names_are_case_insensitive(tmp_path):
    runs = plan_runs(tmp_path, "--config.task=ODD, Rev", name="QUICK:Mamba")
    assert [run.directory.name for run in runs] == ["odd-mamba-seed0", "rev-mamba-seed0"]


@pytest.mark.parametrize("task", TASKS)
def test_task_config_matches_paper_config(task, tmp_path):
    expected = [run for run in plan_runs(tmp_path, name="paper") if run.task.name == task]
    assert len(expected) == 5 and plan_runs(tmp_path, name=task) == expected


@pytest.mark.parametrize(
    "path", sorted(loading.get_builtin_config_directory().glob("*.py")), ids=lambda path: path.stem
)
def test_builtin_config_plans_valid_runs(path, tmp_path):
    assert all(run.model.param_count for run in plan_runs(tmp_path, name=str(path)))


def test_default_workdir_includes_only_overrides_that_change_a_run():
    def get_workdir(*arguments):
        return overrides.get_default_workdir("odd:mamba", parse_config(*arguments, name="odd"))

    assert get_workdir("--config.seeds=5", "--config.task=rev", "--config.train.minutes=1") == "runs/odd"
    assert get_workdir("--config.train.steps=1e3") == "runs/odd-train.steps=1000"
    assert Path(get_workdir("--config.model.options.x=../../up")).parent == Path("runs")


def test_parameter_budget_selects_nearest_width(tmp_path):
    models_flag = "--config.model.name=lstm,transformer"
    widths = ",".join(map(str, range(16, 44, 4)))
    candidates = plan_runs(tmp_path, "--config.task=base", models_flag, f"--config.model.width={widths}")
    for run in plan_runs(tmp_path, "--config.task=base", models_flag, "--config.model.parameters=12e3"):
        param_counts = [
            candidate.model.param_count for candidate in candidates if candidate.model_spec == run.model_spec
        ]
        assert min(param_counts) < 12_000 < max(param_counts)
        assert abs(run.model.param_count - 12_000) <= min(abs(count - 12_000) for count in param_counts)


def test_unknown_config_attribute_raises():
    with pytest.raises(AttributeError, match="steps"):
        ltd_jax.default_config().train.step = 5


def test_unknown_key_is_rejected_without_importing_jax():
    code = (
        "import sys; from ltd_jax.cli import commands; "
        "status = commands.run_command(['--config=odd', '--config.x=1']); "
        "sys.exit(status + ('jax' in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 2


def test_given_keys_exclude_builtin_config_values():
    config = ltd_jax.get_config("small")
    assert keys.get_given_keys(config) == set()
    config.train.steps = config.train.steps
    config.data.update(seed=1)
    assert keys.get_given_keys(copy.deepcopy(config)) == {"train.steps", "data.seed"}
    assert "train.batch_size" in keys.get_given_keys(config.to_dict())
    user_config_keys = keys.get_given_keys(ltd_jax.get_config(tiny.__file__))
    assert "train.steps" in user_config_keys and "train.clip_norm" not in user_config_keys
