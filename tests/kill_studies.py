"""SIGKILL the CLI repeatedly, and compare each resumed study with an uninterrupted one.

python tests/kill_studies.py [KILL_COUNT]
"""

import collections
import itertools
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import tiny

TRAIN_FLAGS = [
    "--config.train.steps=600",
    "--config.train.checkpoint_every=100",
    "--config.data.train_size=1e5",
]
SEARCH_SPACE_FLAGS = ["--config.train.learning_rate=none", "--config.search.dropouts=0"]
FLAGS_BY_STUDY_TYPE = {
    "study": [*TRAIN_FLAGS, "--config.model.name=lstm,mamba", "--config.seeds=2"],
    "search": [*TRAIN_FLAGS, *SEARCH_SPACE_FLAGS, "--config.search.trials=8"],
}
# For each phase: a glob whose first new match marks its start, and the maximum kill delay in seconds.
PHASES = {
    "startup": (None, 4),
    "training": ("runs/*/tensorboard/*", 0.5),
    "checkpointing": ("runs/*/checkpoints/*", 0.03),
    "evaluation": ("runs/*/weights.npz", 0.05),
    "between search rounds": ("tuned.json", 0.1),
    "reporting": ("results.csv", 3),
}


def start_study(study_type, workdir):
    return tiny.start_cli(*FLAGS_BY_STUDY_TYPE[study_type], f"--workdir={workdir}", page=True)


def kill_during_phase(process, workdir, phase, rng):
    """Kill `process` at a random time in `phase`. Returns False if it had already exited."""
    pattern, max_delay_seconds = PHASES[phase]
    if pattern:
        existing_paths = set(workdir.glob(pattern))
        while process.poll() is None and set(workdir.glob(pattern)) <= existing_paths:
            time.sleep(0.005)
    time.sleep(rng.uniform(0, max_delay_seconds))
    process.kill()
    stderr = process.communicate()[1]
    assert process.returncode in (0, -signal.SIGKILL), stderr
    assert "Traceback" not in stderr and "damaged" not in stderr, stderr
    return process.returncode == -signal.SIGKILL


def read_results_and_report(workdir):
    pages = {path.name: path.read_bytes() for path in workdir.glob("report/*.html")}
    return tiny.read_results(workdir) | pages


def main(min_kill_count, directory):
    rng, kill_counts, expected = random.Random(0), collections.Counter(), {}
    for study_type in FLAGS_BY_STUDY_TYPE:
        tiny.wait_for_exit(start_study(study_type, directory / study_type))
        expected[study_type] = read_results_and_report(directory / study_type)
    for study_count, study_type in enumerate(itertools.cycle(FLAGS_BY_STUDY_TYPE), 1):
        workdir = directory / str(study_count)
        phases = ["startup", *rng.choices(["training", "checkpointing"], k=5)]
        if study_type == "search":
            phases.append("between search rounds")
        for phase in [*phases, "startup", "evaluation", "reporting"]:
            kill_counts[phase] += kill_during_phase(start_study(study_type, workdir), workdir, phase, rng)
        tiny.wait_for_exit(start_study(study_type, workdir))
        assert read_results_and_report(workdir) == expected[study_type], workdir
        print(f"{study_count} studies identical after {kill_counts.total()} kills: {dict(kill_counts)}")
        if kill_counts.total() >= min_kill_count:
            return


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(int(sys.argv[1]) if sys.argv[1:] else 50, Path(temporary_directory))
