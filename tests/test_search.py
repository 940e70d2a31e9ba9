"""Hyperparameter search: rounds, pruning, budgets, resuming and `tuned.json`."""

import contextlib
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny

import ltd_jax
from ltd_jax.config import keys, parsing
from ltd_jax.runtime import devices, files
from ltd_jax.study import planning, tuned_settings
from ltd_jax.study.executors import local

UNSET_FLAGS = ["--config.model.width=none", "--config.train.learning_rate=none"]
SEARCH_FLAGS = [tiny.CONFIG_FLAG, *UNSET_FLAGS, "--config.search.widths=16", "--config.search.dropouts=0"]
EIGHT_TRIAL_FLAGS = [*SEARCH_FLAGS, "--config.search.trials=8"]


def get_best_trial(trials):
    return trials.sort_values(["validation_accuracy", "validation_loss"], ascending=[False, True]).iloc[0]


def test_top_half_of_trials_continues_and_best_settings_are_written(command):
    command(*EIGHT_TRIAL_FLAGS, "--workdir=w", "--config.task=base,rev")
    trials, tuned_json = pd.read_csv("w/trials.csv"), json.loads(Path("w/tuned.json").read_text())
    assert trials["train.learning_rate"].nunique() == 16
    for (task, _), trial_batch in trials.groupby(["task", "round"]):
        pruning_scores = {}
        for trial_number in trial_batch["trial"]:
            metrics = tiny.read_summary("w", f"{task}-lstm-trial={trial_number}-seed0")["metrics"][:2]
            pruning_scores[trial_number] = max(
                (row["validation_accuracy"], -row["validation_loss"]) for row in metrics
            )
        top_half = sorted(pruning_scores, key=pruning_scores.get)[2:]
        assert set(trial_batch.query("status == 'finished'")["trial"]) == set(top_half)
    for task, task_trials in trials.query("status == 'finished'").groupby("task"):
        best = get_best_trial(task_trials)
        tuned_values = tuned_json["models"]["lstm"]["tasks"][task]
        assert tuned_values["train.learning_rate"] == pytest.approx(best["train.learning_rate"])

    def is_tuned(**overrides):
        values = keys.flatten_config(tiny.get_config()) | {"tuned": "w", "train.learning_rate": None}
        return planning.plan_runs(parsing.parse_config(values | overrides), files.resolve_path("study"))[
            0
        ].is_tuned

    assert is_tuned() and is_tuned(seed=3)
    for override in ({"train.learning_rate": 0.5}, {"train.steps": 9}, {"task": "odd"}, {"model.width": 8}):
        assert not is_tuned(**override)


def test_search_is_independent_of_test_split(command):
    command(*EIGHT_TRIAL_FLAGS, "--workdir=a")
    command(*EIGHT_TRIAL_FLAGS, "--workdir=b", "--config.data.test_size=8")
    assert Path("a/trials.csv").read_text() == Path("b/trials.csv").read_text()


def test_search_stopped_after_every_group_runs_each_trial_once(command, monkeypatch):
    command(*EIGHT_TRIAL_FLAGS, "--workdir=expected")
    executed_groups, run_group, permits = [], local.run_group, []

    def run_group_if_permitted(group, allocation, monitor):
        try:
            permits.pop()
        except IndexError:
            return False
        executed_groups.append((group.runs[0].variant, group.target_step))
        return run_group(group, allocation, monitor)

    monkeypatch.setattr(local, "run_group", run_group_if_permitted)
    # Eight groups train to the pruning step, four train to the end, and those four are evaluated.
    for remaining_count in reversed(range(16)):
        permits.append(1)
        command(*EIGHT_TRIAL_FLAGS, "--workdir=resumed", status=75 if remaining_count else 0)
    assert tiny.read_results("resumed") == tiny.read_results("expected")
    assert len(set(executed_groups[:12])) == 12


def test_failed_trials_are_recorded_and_search_continues(command, monkeypatch):
    command(*EIGHT_TRIAL_FLAGS, "--workdir=diverged", "--config.search.learning_rates=1e30,1e31")
    assert set(pd.read_csv("diverged/trials.csv")["status"]) == {"diverged"}
    monkeypatch.setattr(devices, "get_memory_limit", lambda device: 1000)
    command(*EIGHT_TRIAL_FLAGS, "--workdir=out_of_memory")
    assert pd.read_csv("out_of_memory/trials.csv")["status"].tolist() == ["out_of_memory"] * 8


def test_expired_time_budget_keeps_completed_rounds(command):
    command(*SEARCH_FLAGS, "--workdir=w", "--config.search.trials=4")
    shutil.copy("w/tuned.json", "first.json")
    assert "The search is over" in command(*SEARCH_FLAGS, "--workdir=w", "--config.search.minutes=1e-6").err
    assert Path("w/tuned.json").read_text() == Path("first.json").read_text()


def test_time_budget_stops_mid_round_and_uses_only_completed_rounds(command, step_clock):
    # A round has 60 steps: four trials train to step 10, and two of them continue to step 20.
    output = command(*SEARCH_FLAGS, "--workdir=w", "--config.search.minutes=75.5")
    assert "The search is over" in output.err
    assert 75 < step_clock() < 100
    assert list(Path("w/runs").glob("base-lstm-trial=[4-7]-seed0/checkpoints/step-*.zip"))

    command(*SEARCH_FLAGS, "--workdir=expected", "--config.search.trials=4")
    for name in ("tuned.json", "trials.csv", "results.csv"):
        assert Path("w", name).read_text() == Path("expected", name).read_text()


def test_time_budget_shorter_than_one_round_writes_no_settings(command, step_clock):
    command(*SEARCH_FLAGS, "--workdir=w", "--config.search.minutes=15.5", status=75)
    assert 15 < step_clock() < 40
    assert not Path("w/tuned.json").exists()


class UserModel(ltd_jax.Backbone):
    kernel_size: int = 1
    search_space = {"kernel_size": [3], "width": [8]}

    def mixer(self):
        return ltd_jax.models.layers.Linear(self.width)


def test_user_model_defines_its_own_search_space(command):
    flags = [*SEARCH_FLAGS, "--config.search.trials=2", "--workdir=w"]
    command(*flags)
    command(*flags, f"--config.model.name={__file__}:UserModel")
    models = json.loads(Path("w/tuned.json").read_text())["models"]
    assert {name: entry["trials"] for name, entry in models.items()} == {"lstm": 2, "UserModel": 2}
    assert (
        models["UserModel"]["settings"].items() >= {"model.width": 8, "model.options.kernel_size": 3}.items()
    )
    assert pd.read_csv("w/trials.csv")["model"].tolist() == ["lstm", "lstm", "UserModel", "UserModel"]


def test_summaries_cover_every_trial_in_workdir(command):
    command(*EIGHT_TRIAL_FLAGS, "--workdir=w")
    expected_files = {name: Path("w", name).read_text() for name in ("tuned.json", "trials.csv")}
    command(*SEARCH_FLAGS, "--workdir=w", "--config.search.trials=4")
    assert {name: Path("w", name).read_text() for name in expected_files} == expected_files

    other_task_flags = ["--config.task=rev", "--config.search.widths=8", "--config.search.trials=1"]
    command(tiny.CONFIG_FLAG, *UNSET_FLAGS, *other_task_flags, "--workdir=w")
    assert pd.read_csv("w/trials.csv")["task"].tolist() == ["base"] * 8 + ["rev"]
    settings = tuned_settings.load_tuned_settings("w")
    expected = json.loads(expected_files["tuned.json"])["models"]["lstm"]["settings"]
    assert settings.get_values("lstm", "base") == expected
    assert settings.get_values("lstm", "rev")["model.width"] == 8
    output = command(
        *EIGHT_TRIAL_FLAGS, "--workdir=w", "--config.task=case", "--config.train.steps=21", status=2
    )
    assert "train.steps is 20 in its trials and 21 now" in output.err


WIDTH_SETTING = {"model.width": 24}


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ({"default": WIDTH_SETTING}, None),
        ({"Models": {"LSTM": {"settings": WIDTH_SETTING}}}, None),
        ({"models": {"lstm": {"tasks": {"Rev": WIDTH_SETTING, "even": {}}}, "lstm_attention": {}}}, None),
        ({"models": {"lstm": WIDTH_SETTING}}, "at models.lstm: 'model.width'"),
        ({"defaults": WIDTH_SETTING}, "Did you mean 'default'"),
        ({"models": {"lsmt": {"settings": WIDTH_SETTING}}}, "the model 'lsmt', and not 'lstm'"),
        ({"models": {"lstm": {"tasks": {"revv": WIDTH_SETTING}}}}, "the task 'revv', and not 'rev'"),
        ({"models": {"lstm": {"tasks": WIDTH_SETTING}}}, "tasks.model.width is 24"),
        ({"default": {"width": 24}}, "sets width at default"),
        ([WIDTH_SETTING], "must be a JSON object"),
    ],
)
def test_user_tuned_file_is_applied_or_rejected(content, error, tmp_path):
    path = tmp_path / "tuned.json"
    path.write_text(json.dumps(content), encoding="utf-8-sig")
    with pytest.raises(ltd_jax.UserError, match=error) if error else contextlib.nullcontext():
        assert tuned_settings.load_tuned_settings(path).get_values("lstm", "rev") == WIDTH_SETTING


def test_search_covers_optimizer_and_curriculum(command):
    search_space_flags = ["--config.search.optimizers=soap", "--config.search.curriculum_fractions=0.2,0.5"]
    command(
        tiny.CONFIG_FLAG,
        *search_space_flags,
        "--config.search.trials=2",
        "--config.search.round_size=1",
        "--workdir=search",
    )
    best = get_best_trial(pd.read_csv("search/trials.csv"))
    tuned_values = json.loads(Path("search/tuned.json").read_text())["models"]["lstm"]["tasks"]["base"]
    assert tuned_values["train.optimizer"] == best["train.optimizer"] == "soap"
    assert tuned_values["train.curriculum_fraction"] == best["train.curriculum_fraction"] > 0
