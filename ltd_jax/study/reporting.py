"""Rebuilding `results.csv`, `diagnosis.csv` and the report from a workdir's runs."""

import logging
from collections.abc import Sequence

from etils import epath

from ltd_jax.errors import UserError
from ltd_jax.report.results import Results, write_diagnosis_table, write_results
from ltd_jax.runtime import files
from ltd_jax.workdir import access, layout, records, run_configs

logger = logging.getLogger(__name__)


def write_reports(
    workdir: epath.Path,
    sources: Sequence[epath.Path] = (),
    is_complete: bool | None = None,
    baseline: str | None = None,
) -> Results:
    """Report the finished runs of `sources` (default: of `workdir`) in `workdir`. The caller holds its lock.

    Unless the caller gives `is_complete`, the results are complete if every planned run is finished.
    """
    sources = sources or [workdir]
    run_records = [record for source in sources for record in records.read_runs(source)]
    if is_complete is None:
        run_directories = [path for source in sources for path in layout.list_run_directories(source)]
        is_complete = not any(files.map_parallel(_is_unfinished_run, run_directories))
    results = Results(run_records, workdir, is_complete, baseline=baseline)
    if run_records:
        from ltd_jax.report.page import write_report

        write_results(run_records, workdir / layout.RESULTS_FILE)
        write_diagnosis_table(run_records, workdir / layout.DIAGNOSIS_TABLE_FILE)
        logger.info("Report:    %s", write_report(run_records, workdir / layout.REPORT_DIRECTORY, baseline))
    return results


def compare_workdirs(
    workdirs: Sequence[epath.PathLike], out: epath.PathLike | None, baseline: str | None
) -> Results:
    """See `api.compare`."""
    sources = [files.resolve_path(workdir) for workdir in workdirs]
    for source in sources:
        if not any(files.map_parallel(layout.is_finished, layout.list_run_directories(source))):
            raise UserError(f"{source} has no finished run yet. Run its study's command again to finish it.")
    is_single_workdir = len(sources) == 1 and (sources[0] / layout.MARKER_FILE).exists()
    output_directory = files.resolve_path(out or (sources[0] if is_single_workdir else "runs/comparison"))
    if sources != [output_directory] and run_configs.read_stored_configs(output_directory):
        raise UserError(
            f"{output_directory} holds a study, whose own report this would replace. Give another --out."
        )
    with access.open_workdir(output_directory):
        return write_reports(output_directory, sources, baseline=baseline)


def _is_unfinished_run(run_directory: epath.Path) -> bool:
    """Trials do not count, because pruned ones never get outcomes."""
    return not layout.is_finished(run_directory) and run_configs.read_config(run_directory).kind == "run"
