"""The generated tables and summaries of docs/generalisation.md."""

from pathlib import Path

import pandas as pd

from ltd_jax.report import paper

_SCREENED_TASKS = ["base", "rev", "even", "sort"]
_RECIPE_COLUMNS = ["model", "options", "layers", "parameters", "weight_decay", "steps", "loss"]


def create_result_blocks(cells: pd.DataFrame, longer_targets: pd.DataFrame) -> dict[str, pd.DataFrame | str]:
    """`cells` is the study's `Results.table`, and `longer_targets` the output of longer_targets.py."""
    longer_accuracies = (
        longer_targets.eval("accuracy = 100 * correct / total")
        .pivot_table("accuracy", ["task", "model"], "lengths")
        .add_prefix("T ")
    )
    cells = cells.join(longer_accuracies, on=["task", "model"])
    measures = ["in", "gap", "length", "ood", *longer_accuracies.columns]
    aggregations = {"seeds": "min", "parameters": "first"} | dict.fromkeys(measures, "mean")
    means = cells.groupby("model", sort=False).agg(aggregations)
    return {
        "models": means.reset_index(),
        "pointer": cells.query("model == 'pointer'")[["task", *measures]],
        "pointer summary": _summarize_pointer(means),
    }


def _summarize_pointer(means: pd.DataFrame) -> str:
    pointer, best_baseline = means.loc["pointer"], means.loc[list(paper.MODELS), "ood"].max()
    return (
        f"Our `pointer` model averages **{pointer['ood']:.1f}% out of distribution**, against "
        f"{best_baseline:.1f}% for the best of the paper's five models with the same training budget. "
        f"Trained on lengths up to 8, it falls to {pointer['T 13-21']:.1f}% on lengths 13 to 21, and to "
        f"**{pointer['T 33-64']:.1f}% on lengths 33 to 64**."
    )


def create_screening_blocks(path: Path) -> dict[str, pd.DataFrame | str]:
    """The candidates in the CSV file at `path` that ran on every screened task, best first."""
    runs = pd.read_csv(path, keep_default_na=False, dtype=dict.fromkeys(_RECIPE_COLUMNS, str))
    table = runs.pivot_table("ood", _RECIPE_COLUMNS, "task")[_SCREENED_TASKS].dropna()
    table["mean"] = table.mean(axis=1)
    table = table.sort_values("mean", ascending=False).reset_index().drop(columns=["steps", "loss"])
    hybrid_count = runs.drop_duplicates(_RECIPE_COLUMNS)["model"].isin(["Hybrid", "pointer"]).sum()
    effort = (
        f"The tuning effort is unequal: the hybrids had {hybrid_count} settings, against two for each "
        f"baseline. [`analysis/screening.csv`](../analysis/screening.csv) has all {len(runs)} runs, "
        "including those that refine the best candidate on other tasks."
    )
    return {"screening": table, "screening effort": effort}
