"""The generated tables and summaries of the reproduction: Table 1, the claims and the recipe trials."""

import pandas as pd

from ltd_jax.config.schema import DataSettings
from ltd_jax.report import paper
from ltd_jax.report.results import Results
from ltd_jax.report.statistics.claims import evaluate_claims
from ltd_jax.report.statistics.comparisons import group_comparisons
from ltd_jax.report.statistics.seed_groups import LONG_TARGET_MEASURE, MIN_SOLVED_ACCURACY
from ltd_jax.report.statistics.verdicts import CONTRADICTED, SUPPORTED
from ltd_jax.workdir.diagnosis import Finding

MISSING_MARK = "-"
TRIVIAL_NOTE = "‡ marks a run that only matches a trivial rule."
_TRIAL_BATCH_SIZE, _TRIAL_CURRICULUM_FRACTION = 64, 0.5
_FIGURE3_PAIRS = [("lstm_attention", "lstm"), ("transformer", "transformer_nope")]


def select_cells(results: Results) -> pd.DataFrame:
    """The rows of `results.table` that are cells of Table 1, indexed by task and model."""
    cells = results.table.set_index(["task", "model"])
    return cells[cells.index.isin(list(paper.load_table1()))]


def create_tables(results: Results) -> dict[str, pd.DataFrame]:
    """Table 1 and the claims, by marker name. A cell that has not run shows `MISSING_MARK`."""
    cells = select_cells(results)
    return {
        "in": compare_with_paper(cells, "in").reset_index(),
        "ood": compare_with_paper(cells, "ood").reset_index(),
        "long": create_grid(cells[LONG_TARGET_MEASURE]).reset_index(),
        "tokens": create_grid(cells["tokens"] / 1e6).reset_index(),
        "diagnosis": _summarize_diagnoses(results),
        "claims": _summarize_claims(results),
    }


def create_summaries(results: Results) -> dict[str, pd.DataFrame | str]:
    """The README's view of Table 1, and Figure 3, by marker name. Each covers the cells that have run."""
    cells = select_cells(results)
    return {
        "table 1 coverage": _describe_coverage(results, cells),
        "table 1 means": _average_by_model(cells),
        "table 1 finding": _describe_finding(cells),
        "figure 3": embed_figure3(cells),
    }


def _summarize_diagnoses(results: Results) -> pd.DataFrame:
    """A row for each diagnosed run, with the verdict and the limit of each cause."""
    rows = []
    for record in sorted(results.records, key=lambda run: (run.model, paper.TASKS.index(run.task))):
        if record.diagnosis:
            findings = {finding.cause: _format_finding(finding) for finding in record.diagnosis.findings}
            rows.append({"model": record.model, "task": record.task, **findings})
    return pd.DataFrame(rows)


def _format_finding(finding: Finding) -> str:
    limit = f"{'≥ ' * finding.limit.is_lower_bound}{finding.limit.value:,}" if finding.limit else ""
    if finding.is_detected:
        return f"**{limit or finding.rule or 'yes'}**"
    verdict = "?" if finding.is_detected is None else "no"
    return f"{verdict} ({limit})" if limit else verdict


def create_grid(values: pd.Series, marks: pd.Series | str = "") -> pd.DataFrame:
    """`values`, indexed by task and model, as a table of text with `marks` appended."""
    texts = values.map("{:.1f}".format) + marks
    grid = texts.unstack().reindex(index=list(paper.TASKS), columns=list(paper.MODELS))
    return grid.astype(object).fillna(MISSING_MARK).rename_axis(index="task", columns=None)


def compare_with_paper(cells: pd.DataFrame, region: str) -> pd.DataFrame:
    """The accuracy in `region` as "ours (the paper's)". A model has a mean only once all tasks have run."""

    def create_grid_with_means(accuracies: pd.Series, marks: pd.Series | str = "") -> pd.DataFrame:
        grid, by_model = create_grid(accuracies, marks), accuracies.groupby(level=1)
        means = by_model.mean()[by_model.count() == len(paper.TASKS)]
        grid.loc["mean"] = [
            f"{means[model]:.1f}" if model in means else MISSING_MARK for model in grid.columns
        ]
        return grid

    published = pd.Series({cell: scores[region] for cell, scores in paper.load_table1().items()})
    trivial_marks = cells["trivial"].map(lambda run_count: "‡" if run_count else "")
    return (
        create_grid_with_means(cells[region], trivial_marks) + " (" + create_grid_with_means(published) + ")"
    )


def _describe_coverage(results: Results, cells: pd.DataFrame) -> str:
    min_seeds, max_seeds = cells["seeds"].min(), cells["seeds"].max()
    if min_seeds < max_seeds:
        seeds = f"{min_seeds} to {max_seeds} seeds"
    else:
        seeds = "one seed" if max_seeds == 1 else f"{max_seeds} seeds"
    devices = sorted({"{device} in {precision}".format_map(run.environment) for run in results.records})
    hardware = ", ".join(devices).replace("cpu", "CPU")
    return (
        f"**{len(cells)} of the {len(paper.load_table1())} cells of the paper's Table 1 have run**, with its "
        f"data sizes, ranges and objective, and {seeds} each. Hardware: {hardware}."
    )


def _average_by_model(cells: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for model in paper.MODELS:
        model_cells = cells[cells.index.get_level_values("model") == model]
        if model_cells.empty:
            continue
        means = model_cells.mean(numeric_only=True)
        rows.append(
            {
                "model": f"`{model}`",
                "tasks": f"{len(model_cells)} of {len(paper.TASKS)}",
                "in": f"{means['in']:.1f} ({means['paper in']:.1f})",
                "gap": means["gap"],
                "length": means["length"],
                "ood": f"{means['ood']:.1f} ({means['paper ood']:.1f})",
            }
        )
    return pd.DataFrame(rows)


def _describe_finding(cells: pd.DataFrame) -> str:
    threshold = MIN_SOLVED_ACCURACY
    solved = cells[cells["in"] >= threshold]
    return (
        f"Accuracy reaches {threshold:.0f}% in distribution in {len(solved)} of these {len(cells)} cells. It "
        f"stays there on longer gaps in {(solved['gap'] >= threshold).sum()} of them, and on longer "
        f"targets in {(solved['length'] >= threshold).sum()}."
    )


def embed_figure3(cells: pd.DataFrame) -> str:
    """Markdown for analysis/README.md. Figure 3 covers only the tasks with both models of a pair."""
    if any(
        (task, first) in cells.index and (task, second) in cells.index
        for task in paper.TASKS
        for first, second in _FIGURE3_PAIRS
    ):
        return "\n".join(
            f"![The effect of attention and of positions, by {factor}](figure3_{factor}.png)"
            for factor in ("gap", "length")
        )
    return (
        "Figure 3 needs both LSTMs or both Transformers on one task, and no such pair has run. "
        "[The report of `small`](small.html) has it at a third of the lengths."
    )


def _summarize_claims(results: Results) -> pd.DataFrame:
    """One row per claim that has a case: the range of its estimates, and its verdict counts."""
    (comparison,) = group_comparisons(results.records)
    rows = []
    for claim_result in evaluate_claims(comparison.seed_groups):
        if not claim_result.findings:
            continue
        cases = [case for case in claim_result.findings if not case.is_exception]
        estimates = pd.Series([case.interval.estimate for case in cases if case.interval], dtype=float)
        verdicts = [case.verdict for case in cases]
        rows.append(
            {
                "claim": claim_result.claim.number,
                "cases": len(estimates),
                "lowest": estimates.min(),
                "median": estimates.median(),
                "highest": estimates.max(),
                "supported": verdicts.count(SUPPORTED),
                "contradicted": verdicts.count(CONTRADICTED),
            }
        )
    return pd.DataFrame(rows)


def compare_optimizers(cells_by_recipe: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Test accuracy by region, for the model that every recipe has trained."""
    table = pd.concat(cells_by_recipe, names=["recipe"]).query("model == 'lstm_attention'")
    table = table.reset_index("recipe").melt(["recipe", "task"], ["in", "gap", "length"], var_name="region")
    return table.pivot_table("value", ["region", "recipe"], "task", sort=False).reset_index()


def create_recipe_tables(trials: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The tables of recipes.csv: the optimizer and learning rate grid, other short trials, and full runs."""
    trials = trials.rename(columns=lambda name: name.removeprefix("train.").removeprefix("model."))
    trials["size"] = trials["width"].astype(str) + " x " + trials["layers"].astype(str)
    is_full = trials["data.validation_size"] == DataSettings().validation_size
    is_in_grid = (
        trials["model"].isin(paper.MODELS)
        & (trials["batch_size"] == _TRIAL_BATCH_SIZE)
        & (trials["curriculum_fraction"] == _TRIAL_CURRICULUM_FRACTION)
    )
    index = ["model", "size", "task", "optimizer"]
    grid = trials[is_in_grid & ~is_full].pivot_table("validation_accuracy", index, "learning_rate")
    columns = [*index, "learning_rate", "batch_size", "steps", "curriculum_fraction"]
    other_trials = trials.loc[~is_in_grid & ~is_full, columns].astype(str)
    full_runs = trials[is_full].astype({"learning_rate": str})
    full_runs["result"] = [
        f"{run.validation_accuracy:.1f} ({run.tokens / 1e6:.0f}M)" for run in full_runs.itertuples()
    ]
    full_runs = full_runs.pivot(
        index=["model", "optimizer", "learning_rate"], columns="task", values="result"
    )
    return {
        "optimizers": grid.rename(columns=str).reset_index(),
        "variants": other_trials.assign(accuracy=trials["validation_accuracy"]),
        "full runs": full_runs.reindex(columns=list(paper.TASKS)).reset_index(),
    }
