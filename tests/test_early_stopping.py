"""Early stopping: the decay schedule, and its interaction with resuming and grouping."""

from pathlib import Path

import pandas as pd
import pytest
import tiny

from ltd_jax.config.schema import TrainSettings
from ltd_jax.training import early_stopping

EARLY_STOPPING_FLAGS = [
    *("--config.train.optimizer=soap", "--config.train.curriculum_fraction=0.2"),
    *("--config.train.early_stopping=true,false", "--config.train.steps=60", "--config.train.validations=12"),
]


def test_early_stopping_is_unchanged_by_resume_and_grouping(command, monkeypatch):
    for threshold in ("DECAY_ACCURACY", "SOLVED_ACCURACY"):
        monkeypatch.setattr(early_stopping, threshold, 0.0)
    flags = [tiny.CONFIG_FLAG, *EARLY_STOPPING_FLAGS, "--config.task=base,rev"]
    command(*flags, "--workdir=ungrouped")
    stopped, full = (
        tiny.read_summary("ungrouped", f"base-lstm-train.early_stopping={is_enabled}-seed0")
        for is_enabled in (True, False)
    )
    # The curriculum ends at step 12, the next validation starts the decay, and the one after ends it.
    assert [row["step"] for row in stopped["metrics"]] == [5, 10, 15, 20]
    assert stopped["metrics"][:3] == full["metrics"][:3] and stopped["metrics"][3] != full["metrics"][3]
    assert stopped["status"] == "finished" and 0.3 < stopped["tokens"] / full["tokens"] < 0.36

    # Without its last checkpoint, each run resumes during its decay or between two eigenbasis refreshes.
    command(*flags, "--workdir=resumed", "--config.train.checkpoint_every=17")
    for run_directory in Path("resumed/runs").iterdir():
        (run_directory / "outcomes.csv.gz").unlink()
        tiny.remove_newest_checkpoint(run_directory)
    assert "at step 17" in command(*flags, "--workdir=resumed").err
    assert tiny.read_results("resumed") == tiny.read_results("ungrouped")

    command(*flags, "--workdir=grouped", "--config.train.group_size=2")
    for run_directory in Path("ungrouped/runs").iterdir():
        expected, actual = (
            tiny.read_summary(workdir, run_directory.name) for workdir in ("ungrouped", "grouped")
        )
        assert actual["tokens"] == expected["tokens"]
        assert pd.DataFrame(actual["metrics"])["train_loss"].tolist() == pytest.approx(
            pd.DataFrame(expected["metrics"])["train_loss"].tolist(), rel=1e-3
        )


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [
        ([100, 96, 99.5], [0, 20, 20]),  # Decay never starts during the curriculum.
        ([0, 96, 99.4, 90, 95, 100], [0, 20, 0, 0, 50, 50]),
        ([36] * 10, [0] * 10),
    ],
)
def test_decay_is_canceled_if_task_remains_unsolved(accuracies, expected):
    settings = TrainSettings(steps=100, validations=10, curriculum_fraction=0.2, early_stopping=True)
    decay_starts = [0]
    for step, accuracy in zip(range(10, 101, 10), accuracies, strict=False):
        decay_starts.append(early_stopping.update_decay_start(settings, decay_starts[-1], step, accuracy))
    assert decay_starts[1:] == expected
