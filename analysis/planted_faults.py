"""Diagnose text models with planted faults, and compare each finding with what was planted.

    python -m analysis.planted_faults

It writes analysis/planted_faults.csv, with a row for each model and cause. `analysis.redraw` turns
that file into the tables of docs/diagnosis.md.
"""

import argparse
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from analysis import planted_faults_models as planted
from ltd_jax.config.schema import DataSettings
from ltd_jax.diagnosis.caps import get_full_caps
from ltd_jax.diagnosis.causes import diagnose_subject
from ltd_jax.diagnosis.conditions import ExampleSampler
from ltd_jax.diagnosis.subject import Subject
from ltd_jax.diagnosis.text_subject import TextSubject
from ltd_jax.tasks.registry import TASKS
from ltd_jax.workdir.diagnosis import CAUSES, Caps, Diagnosis

RESULTS_PATH = Path(__file__).parent / "planted_faults.csv"
# The method was developed on seeds below this. After a change to it, publish from seeds that were never run.
_FIRST_SEED = 20_000
_MODEL_COUNT = 10 * len(planted.FAULT_SETS)
_IN_DISTRIBUTION_COUNT = 1_000  # As in the test set of `quick`.
_VERDICTS = {True: "detected", False: "ruled out", None: "not tested"}
_CORRECT_VERDICTS = {
    "planted": ["detected"],
    "hidden": ["detected", "not tested"],
    "absent": ["ruled out", "not tested"],
}


def diagnose_with_ranges(
    subject: Subject, task_name: str, ranges: str, caps: Caps | None = None
) -> Diagnosis:
    """Diagnose `subject` under the training ranges named `ranges`, without a workdir."""
    task, settings = TASKS[task_name], DataSettings(**dataclasses.asdict(planted.RANGES[ranges]))
    sampler = ExampleSampler(task, settings, task.list_lengths(1, settings.max_length))
    examples = sampler.sample_examples("trained", 1, _IN_DISTRIBUTION_COUNT)
    outcomes = pd.DataFrame(
        {
            "region": "in",
            "completion_length": examples.completion_length,
            "correct": subject.respond(examples).is_exact,
        }
    )
    return diagnose_subject(subject, task, settings, outcomes, caps or get_full_caps(settings))


def score_model(model: planted.PlantedModel) -> list[dict[str, Any]]:
    """A row for each cause: what was planted, and what the diagnosis reports."""
    prompts: list[str] = []

    def generate(batch: list[str]) -> list[str]:
        prompts.extend(batch)
        return model(batch)

    diagnosis = diagnose_with_ranges(TextSubject(generate), model.task, model.ranges)
    expected_causes, rows = planted.list_expected_causes(model), []
    for finding in diagnosis.findings:
        cause, fault = finding.cause, model.faults.get(finding.cause)
        truth = "absent"
        if cause in expected_causes:
            truth = "hidden" if planted.is_hidden(model, cause) else "planted"
        row = {
            "seed": model.seed,
            "task": model.task,
            "ranges": model.ranges,
            "faults": "+".join(planted.get_fault_names(model.seed)),
            "noise": model.noise,
            "error_style": model.error_style,
            "prompts": len(prompts),
            "cause": cause,
            "truth": truth,
            "verdict": _VERDICTS[finding.is_detected],
        }
        if fault:
            row |= {"measure": fault.measure, "fault_limit": fault.limit, "ramp_width": fault.ramp_width}
        if truth == "planted" and finding.is_detected and finding.limit:
            row["true_limit"] = planted.compute_true_limit(model, cause, diagnosis.threshold / 100)
            row |= {"limit": finding.limit.value, "low": finding.limit.low, "high": finding.limit.high}
        rows.append(row)
    return rows


def score_models(seeds: Iterable[int]) -> pd.DataFrame:
    rows = [row for seed in seeds for row in score_model(planted.sample_model(seed))]
    return pd.DataFrame(rows).convert_dtypes()


def check_verdicts(results: pd.DataFrame) -> pd.Series:
    """Whether each row's verdict is right. A model is diagnosed exactly if all of its rows are."""
    return results.apply(lambda row: row["verdict"] in _CORRECT_VERDICTS[row["truth"]], axis=1)


def create_blocks(results: pd.DataFrame) -> dict[str, pd.DataFrame | str]:
    """The generated blocks of docs/diagnosis.md, by marker name."""
    is_exact = check_verdicts(results).groupby(results["seed"]).all()
    models = results.drop_duplicates("seed").set_index("seed").assign(is_exact=is_exact)
    return {
        "planted headline": f"It names exactly the planted causes for {_format_fraction(is_exact)} models.",
        "planted summary": _create_summary(results, models),
        "planted groups": _create_group_table(models),
        "planted confusion": _create_confusion_matrix(results),
        "planted limits": _create_limit_table(results.dropna(subset="true_limit")),
    }


def _format_fraction(mask: pd.Series) -> str:
    return f"{mask.sum():,} of {len(mask):,} ({100 * mask.mean():.1f}%)"


def _create_summary(results: pd.DataFrame, models: pd.DataFrame) -> str:
    is_unlearned = results.eval("cause == 'not_learned' and truth == 'planted'")
    learned = results[~is_unlearned.groupby(results["seed"]).transform("any")]
    absent = learned[(learned["truth"] == "absent") & learned["cause"].isin(planted.LIMIT_CAUSES)]
    return (
        f"The diagnosis names the planted causes and no others for {_format_fraction(models['is_exact'])} "
        f"models. Among the {learned['seed'].nunique()} models that solve their training distribution, an "
        "absent `position`, `distance`, `length` or `stopping` comes out as not tested, instead of "
        f"ruled out, in {_format_fraction(absent['verdict'] == 'not tested')} cases. The median model "
        f"received {models['prompts'].median():,.0f} prompts, and none over {models['prompts'].max():,}."
    )


def _create_group_table(models: pd.DataFrame) -> pd.DataFrame:
    faults = models["faults"].fillna("")
    has_decoy, is_pair = faults.str.contains("padding_only"), faults.str.contains("+", regex=False)
    groups = {
        "no fault": faults == "",
        "one fault": (faults != "") & ~is_pair & ~has_decoy,
        "two faults": is_pair & ~has_decoy,
        "the padding decoy, alone or with a fault": has_decoy,
        "without noise": models["noise"] == "none",
        "with 3% noise": models["noise"] != "none",
        "`quick`'s ranges": models["ranges"] == "quick",
        "the paper's ranges": models["ranges"] == "paper",
    }
    rows = [(name, _format_fraction(models.loc[mask, "is_exact"])) for name, mask in groups.items()]
    return pd.DataFrame(rows, columns=["models", "diagnosed exactly"])


def _create_confusion_matrix(results: pd.DataFrame) -> pd.DataFrame:
    counts = results.value_counts(["cause", "truth", "verdict"]).to_dict()
    rows = []
    for cause in CAUSES:
        for truth, correct_verdicts in _CORRECT_VERDICTS.items():
            row = {verdict: counts.get((cause, truth, verdict), 0) for verdict in _VERDICTS.values()}
            if any(row.values()):
                cells = {
                    verdict: f"**{count}**" if count and verdict not in correct_verdicts else str(count)
                    for verdict, count in row.items()
                }
                rows.append({"cause": f"`{cause}`", "truth": truth, **cells})
    return pd.DataFrame(rows)


def _create_limit_table(results: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for cause in planted.LIMIT_CAUSES:
        for shape, is_sharp in (("sharp", True), ("gradual", False)):
            group = results[(results["cause"] == cause) & ((results["ramp_width"] == 1) == is_sharp)]
            true_limit = group["true_limit"]
            error = 100 * (group["limit"] - true_limit).abs() / true_limit
            # A missing end of an interval is unbounded.
            is_covered = ~((group["low"] > true_limit) | (group["high"] < true_limit))
            rows.append(
                {
                    "cause": f"`{cause}`",
                    "limit": shape,
                    "models": len(group),
                    "exact": int((error == 0).sum()),
                    "median error, %": error.median(),
                    "largest error, %": error.max(),
                    "interval covers": int(is_covered.fillna(True).sum()),
                }
            )
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Diagnose text models with planted faults.")
    parser.add_argument("--first-seed", type=int, default=_FIRST_SEED)
    parser.add_argument("--count", type=int, default=_MODEL_COUNT, help="the number of models")
    parser.add_argument("--out", type=Path, default=RESULTS_PATH, help="the CSV file to write")
    arguments = parser.parse_args()
    results = score_models(range(arguments.first_seed, arguments.first_seed + arguments.count))
    results.to_csv(arguments.out, index=False)
    print(create_blocks(results)["planted summary"])


if __name__ == "__main__":
    main()
