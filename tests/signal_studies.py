"""Send ltd-jax SIGTERM or SIGINT at random times, and compare each study with an uninterrupted one.

python tests/signal_studies.py [SIGNAL_COUNT]
"""

import collections
import itertools
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import tiny

STUDY_FLAGS = ["--config.train.steps=3000", "--config.train.validations=20", "--config.seeds=2"]
EXIT_STATUSES = {signal.SIGTERM: 75, signal.SIGINT: 130}
# By phase: the pattern of a file that starts it, and the maximum delay of the signal after that, in seconds.
PHASES = {
    "starting": (None, 4),
    "compiling": (".lock-*", 1),
    "training": ("runs/*/tensorboard/*", 0.1),
    "evaluating": ("runs/*/checkpoints/step-3000.zip", 0.05),
    "reporting": ("results.csv", 2),
}


def start_study(workdir, page=True):
    return tiny.start_cli(*STUDY_FLAGS, f"--workdir={workdir}", page=page)


def has_sigterm_handler(process):
    """False during interpreter startup, when SIGTERM still has its default action."""
    mask = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return bool(int(mask, 16) >> (signal.SIGTERM - 1) & 1)


def interrupt_study(workdir, phase, signal_number, rng):
    """Start the study and signal it in `phase`. Returns the seconds to exit, or None if it finished."""
    pattern, max_delay_seconds = PHASES[phase]
    existing_paths = set(workdir.glob(pattern)) if pattern else set()
    existing_locks, process = set(workdir.glob(".lock-*")), start_study(workdir)
    tiny.wait_until(lambda: has_sigterm_handler(process))
    if pattern:
        tiny.wait_until(lambda: process.poll() is not None or set(workdir.glob(pattern)) - existing_paths)
    time.sleep(rng.uniform(0, max_delay_seconds))
    process.send_signal(signal_number)
    signal_time = time.monotonic()
    process.wait(timeout=30)
    exit_latency = time.monotonic() - signal_time
    if process.returncode == 0 and (workdir / "report/index.html").exists():
        tiny.wait_for_exit(process)
        return None
    output = tiny.wait_for_exit(process, EXIT_STATUSES[signal_number])
    check_stop_message(output.err.splitlines()[-1], workdir)
    assert set(workdir.glob(".lock-*")) <= existing_locks
    return exit_latency


def check_stop_message(message, workdir):
    """Assert that no step was lost, and that each run's files agree with `message`."""
    assert message.startswith("Stopped. ") and "Not saved" not in message, message
    for names, step_text in re.findall(r"([\w, -]+) at step ([\d,]+)", message):
        step = int(step_text.replace(",", ""))
        for name in re.findall(r"[\w-]+-seed\d+", names):
            run_directory = workdir / "runs" / name
            assert tiny.get_checkpoint_steps(run_directory)[-1] == step, message
            validation_steps = [int(path.suffix[1:]) for path in run_directory.glob("tensorboard/events*")]
            assert max(validation_steps, default=0) <= step, message
    for names in re.findall(r"Finished: (.*?)\.", message):
        assert all((workdir / "runs" / name / "outcomes.csv.gz").exists() for name in names.split(", "))


def main(signal_count, directory):
    rng, signal_counts, exit_latencies = random.Random(0), collections.Counter(), []
    start_time, process = time.monotonic(), start_study(directory / "uninterrupted")
    tiny.wait_for_paths(directory / "uninterrupted", ".lock-*", process)
    PHASES["starting"] = None, time.monotonic() - start_time  # This machine's measured startup time.
    tiny.wait_for_exit(process)
    for index in itertools.count(1):
        workdir = directory / str(index)
        early_phases = rng.choices(["starting", "compiling", "training"], [2, 1, 1], k=8)
        for phase in [*early_phases, "evaluating", "reporting"]:
            signal_number = rng.choice(list(EXIT_STATUSES))
            if (exit_latency := interrupt_study(workdir, phase, signal_number, rng)) is not None:
                signal_counts.update([phase, signal_number.name])
                exit_latencies.append(exit_latency)
        tiny.wait_for_exit(start_study(workdir))
        assert tiny.read_results(workdir) == tiny.read_results(directory / "uninterrupted"), workdir
        print(
            f"{index} studies identical after {len(exit_latencies)} signals: {dict(signal_counts)}",
            flush=True,
        )
        if len(exit_latencies) >= signal_count:
            median_latency = statistics.median(exit_latencies)
            print(f"Seconds to exit: median {median_latency:.1f}, max {max(exit_latencies):.1f}")
            return


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's children would ignore it.
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(int(sys.argv[1]) if sys.argv[1:] else 100, Path(temporary_directory))
