"""The notebooks, executed at a small size."""

import importlib.util
import types
from pathlib import Path

import nbclient
import nbformat
import pandas as pd
import pytest
from IPython.core.inputtransformer2 import TransformerManager

ANALYSIS_DIRECTORY = Path(__file__).parents[1] / "analysis"
SMALL_SETTINGS = """
config.train.update(steps=20, batch_size=16, buckets=1, validations=1)
config.data.update(train_size=400, validation_size=40, test_size=1000)
config.model.update(width=16, layers=1)
backup_directory = Path("backup")
"""


def execute_notebook(name, working_directory, create_extra_cells=lambda sources: []):
    """Return the outputs of all cells. `create_extra_cells` maps the code cells' sources to more sources."""
    notebook = nbformat.read(ANALYSIS_DIRECTORY / name, as_version=4)
    (settings_cell,) = (cell for cell in notebook.cells if "settings" in cell.metadata.get("tags", []))
    settings_cell.source += SMALL_SETTINGS
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells += map(nbformat.v4.new_code_cell, create_extra_cells(sources))
    nbclient.execute(notebook, cwd=working_directory, timeout=300)
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_tour_displays_progress_table_and_heatmap(tmp_path):
    outputs = execute_notebook("tour.ipynb", tmp_path)
    assert any("tokens/s" in output.get("text", "") for output in outputs)
    assert any("lstm_attention" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert (tmp_path / "backup/runs/rev-lstm-seed0/grid.csv.gz").exists()


def test_rerun_reuses_runs_and_edited_class_creates_new_run(tmp_path):
    def rerun_then_edit(sources):
        model_source, study_source = sources[-3:-1]
        disable_report = "ltd_jax.report.page.write_report = lambda *_: ''"
        return [
            disable_report,
            model_source,
            study_source,
            model_source.replace("Dense(self.vocab_size)(x)", "Dense(self.vocab_size)(2 * x)"),
            study_source,
        ]

    execute_notebook("own_model.ipynb", tmp_path, rerun_then_edit)
    models = pd.read_csv(tmp_path / "backup/results.csv")["model"]
    assert set(models) == {"Gru", "Gru_v2", "lstm", "lstm_attention"}


@pytest.mark.parametrize("name", ["tour.ipynb", "own_model.ipynb"])
def test_install_cell_requires_source_outside_checkout(name, tmp_path, monkeypatch):
    cell = next(
        cell
        for cell in nbformat.read(ANALYSIS_DIRECTORY / name, as_version=4).cells
        if cell.cell_type == "code"
    )
    commands = []
    shell = types.SimpleNamespace(run_line_magic=lambda *command: commands.append(command))
    code, namespace = TransformerManager().transform_cell(cell.source), {"get_ipython": lambda: shell}
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)

    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="Set SOURCE.*URL.*wheel"):
        exec(code, namespace)
    assert not commands

    monkeypatch.chdir(ANALYSIS_DIRECTORY)
    with pytest.raises(ValueError, match=r"Could not install ltd-jax from \.\.:"):
        exec(code, namespace)
    assert [magic for magic, _ in commands] == ["pip"]
