"""`diagnose` and `evaluate` on whole workdirs, text models, rescoring, and dependency maps."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference_tasks
import tiny
from etils import epath

import ltd_jax
from ltd_jax.diagnosis.dependency_map import compute_dependency_map
from ltd_jax.evaluation.evaluator import Scores
from ltd_jax.tasks import vocabulary
from ltd_jax.tasks.examples import Examples, parse_prompt
from ltd_jax.tasks.registry import TASKS
from ltd_jax.training.trainer import Trainer
from ltd_jax.workdir.diagnosis import CAUSES, read_diagnosis

RUN = "runs/base-lstm-seed0"
WIDER_TEST_FLAGS = ["--config.data.test_gap=9", "--config.data.test_length=7"]
TEXT_FLAGS = ["diagnose", tiny.CONFIG_FLAG, "--config.data.alphabet_size=52", "--out=w"]
TEXT_MODELS = """
import os, re
def generate(prompts):
    with open("prompts.log", "a") as log:
        print(*prompts, sep="\\n", file=log)
    parts = [re.split("[12]", prompt) for prompt in prompts]
    if os.path.exists("outage") and any(len(gap) > 20 for _, _, gap, _ in parts):
        raise ConnectionError("server down")
    return [target + "2" if len(gap) <= 37 else "no2" for _, target, gap, _ in parts]
def return_text(prompts):
    return "abc"
def return_too_few(prompts):
    return prompts[1:]
def return_none(prompts):
    return [None] * len(prompts)
class Model:
    pass
"""


def read_findings(workdir):
    table = pd.read_csv(Path(workdir, "diagnosis.csv"), dtype=str, keep_default_na=False)
    return {row.cause: (row.detected, row.limit) for row in table.itertuples()}


@pytest.fixture
def text_models(command):
    Path("mine.py").write_text(TEXT_MODELS)


def test_study_ends_with_a_diagnosis_that_the_command_extends(command):
    command(tiny.CONFIG_FLAG, "--workdir=w", "--config.seeds=2")
    table = pd.read_csv("w/diagnosis.csv", dtype=str, keep_default_na=False)
    assert table["cause"].tolist() == [*CAUSES, *CAUSES] and set(table["seed"]) == {"0", "1"}
    assert table["detected"].tolist()[0::6] == ["true", "true"] and set(table["detected"][2:6]) == {""}
    bounded = read_diagnosis(epath.Path("w", RUN))
    outcomes = pd.read_csv(f"w/{RUN}/outcomes.csv.gz").query("region == 'in'")
    assert bounded.accuracy == pytest.approx(100 * outcomes["correct"].mean())
    assert bounded.chance == pytest.approx(100 * np.mean(0.25 ** outcomes["length"]))

    Path("w/runs/base-lstm-seed1/weights.npz").unlink()
    assert "Skipping base-lstm-seed1" in command("diagnose", "w").err
    caps = read_diagnosis(epath.Path("w", RUN)).caps
    assert (caps.gap, caps.padding, caps.length) == (1024, 1024, 128) and bounded.caps.gap == 12
    command(tiny.CONFIG_FLAG, "--workdir=w", "--config.seeds=2")  # It never narrows a diagnosis.
    assert read_diagnosis(epath.Path("w", RUN)).caps == caps

    assert command("evaluate", "w", "--gaps=1,7", "--count=4").out.count("base-lstm-seed") == 4
    assert len(ltd_jax.evaluate(f"w/{RUN}", gaps=[2], count=4)) == 1


def test_resumed_study_diagnoses_runs_stored_without_a_diagnosis(command):
    command(tiny.CONFIG_FLAG, "--workdir=w")
    expected = tiny.read_results("w")
    Path("w", RUN, "diagnosis.json").unlink()
    command(tiny.CONFIG_FLAG, "--workdir=w")
    assert tiny.read_results("w") == expected


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_wider_test_set_rescores_to_the_results_of_a_new_study(command, monkeypatch, has_checkpoints):
    command(tiny.CONFIG_FLAG, "--workdir=expected", *WIDER_TEST_FLAGS)
    command(tiny.CONFIG_FLAG, "--workdir=w")
    narrow_results = tiny.read_results("w")
    if not has_checkpoints:
        shutil.rmtree(f"w/{RUN}/checkpoints")
    monkeypatch.setattr(Trainer, "train", lambda *_: pytest.fail("Unexpected training."))
    command(tiny.CONFIG_FLAG, "--workdir=w", *WIDER_TEST_FLAGS)
    assert tiny.read_results("w") == tiny.read_results("expected") != narrow_results

    Path("w", RUN, "outcomes.csv.gz").unlink()  # As a kill during the rescoring leaves it.
    command(tiny.CONFIG_FLAG, "--workdir=w", *WIDER_TEST_FLAGS)
    assert tiny.read_results("w") == tiny.read_results("expected")

    Path("w", RUN, "weights.npz").unlink()
    files = tiny.read_all_files("w")
    assert "Nothing was changed" in command(tiny.CONFIG_FLAG, "--workdir=w", status=2).err
    assert tiny.read_all_files("w") == files


def test_wider_test_set_does_not_hide_an_edited_task(command):
    flags = [tiny.CONFIG_FLAG, "--workdir=w", "--config.task=mine.py:own"]
    Path("mine.py").write_text("def own(target): return target")
    command(*flags)
    Path("mine.py").write_text("def own(target): return target[::-1]")
    assert "another task called own" in command(*flags, *WIDER_TEST_FLAGS, status=2).err


def test_text_model_is_diagnosed_and_resumes_without_repeating_prompts(command, text_models):
    Path("outage").touch()
    error = command(*TEXT_FLAGS, "--model=mine.py:generate", status=2).err
    assert "line 8: ConnectionError: server down" in error and "completions of base-generate-seed0" in error
    first_prompts = Path("prompts.log").read_text().split()
    Path("outage").unlink()
    Path("prompts.log").unlink()
    command(*TEXT_FLAGS, "--model=mine.py:generate")
    findings = read_findings("w")
    assert findings["distance"] == ("true", "37")
    assert {cause for cause, (detected, _) in findings.items() if detected != "false"} == {"distance"}
    # Only the verification sample and the failed call are sent again.
    assert len(set(first_prompts) & set(Path("prompts.log").read_text().split())) <= 16 + 64
    assert not list(Path("w").rglob("completions.json"))


def test_budget_bounds_the_prompts_and_leaves_causes_untested(tmp_path, no_page):
    prompts = []

    def generate(batch):
        prompts.extend(batch)
        return [parse_prompt(prompt)[1] for prompt in batch]

    results = ltd_jax.diagnose(generate, config="quick", task="base", out=tmp_path, budget=700)
    findings = read_findings(tmp_path)
    assert 500 < len(prompts) <= 700 and len(results.examples) == 172
    assert findings["not_learned"][0] == "false" and findings["position"][0] == ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=mine.py:return_text"], "returned 'abc' for 80 prompts"),
        (["--model=mine.py:return_too_few"], "returned 79 completions"),
        (["--model=mine.py:return_none"], "returned None for"),
        (["--model=mine.py:Model"], "not a function from prompts"),
        (["--model=mine.py:generate", "--max-gap=2"], "--max-gap is 2"),
        (["--model=mine.py:generate", "--config.data.max_gap=1,2"], "one set of data settings"),
        (["--model=mine.py:generate", "workdir"], "--config applies only to a text model"),
        ([], "Give a workdir"),
    ],
)
def test_invalid_diagnose_arguments_are_rejected(command, text_models, flags, message):
    assert message in command(*TEXT_FLAGS, *flags, status=2).err


class OracleSubject:
    """Gives the task's true completion probability 1, and any other token probability 0."""

    flat_params = None

    def __init__(self, task_name):
        self.evaluator, self._answer = self, reference_tasks.ANSWER_FUNCTIONS[task_name]

    def generate_completions(self, _, examples, __):
        return [self._answer(parse_prompt(prompt)[1]) + "2" for prompt, _ in examples.to_texts()]

    def score_examples(self, examples):
        completions = [completion for _, completion in examples.to_texts()]
        answers = [
            text.ljust(len(completions[0])) for text in self.generate_completions(None, examples, None)
        ]
        is_wrong = np.array([list(map(str.__ne__, *pair)) for pair in zip(completions, answers, strict=True)])
        return Scores(None, is_wrong, 50.0 * is_wrong, None)


def compute_map(task_name, prompt, subject):
    example = Examples.from_texts([prompt], [TASKS[task_name].answer(parse_prompt(prompt)[1]) + "2"])
    return compute_dependency_map(subject, TASKS[task_name], vocabulary.get_alphabet(52), example, None)


@pytest.mark.parametrize("task_name", ["base", "rev", "case", "sort", "odd"])
def test_dependency_map_of_a_perfect_model_equals_the_true_dependencies(task_name):
    dependency_map = compute_map(task_name, "xy1dBdca1z2", OracleSubject(task_name))
    assert dependency_map.measured == dependency_map.expected and np.any(dependency_map.expected)
    assert dependency_map.prompt_indices == [0, 1, 3, 4, 5, 6, 7, 9]


@pytest.mark.parametrize(
    ("task_name", "target", "expected"),
    [
        ("rev", "abc", ["..x", ".x.", "x..", "..."]),
        ("period", "abab", ["x.x.", ".x.x", "...."]),
        ("pal", "abcba", ["x...x", ".x.x.", "..x..", "..x..", ".x.x.", "x...x", "....."]),
        ("dyck", "abB", ["x..", ".xx", ".xx", "x..", "..."]),
    ],
)
def test_true_dependencies_stay_in_the_tasks_domain(task_name, target, expected):
    dependency_map = compute_map(task_name, f"1{target}12", OracleSubject("base"))
    assert ["".join(".x"[value > 0] for value in row) for row in dependency_map.expected] == expected
