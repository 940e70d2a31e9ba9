"""The documentation against the committed results and the repository, and the publishing scripts."""

import ast
import re
import shutil
from pathlib import Path

import pytest

from analysis import collect, redraw, table1
from ltd_jax.report.results import Results
from ltd_jax.runtime import files
from ltd_jax.workdir import records

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "analysis/README.md", *ROOT.glob("docs/*.md")]
CONFIGS = sorted(ROOT.glob("configs/*.py"))


@pytest.fixture(scope="module")
def studies():
    return redraw.load_studies()


@pytest.fixture
def documentation_copy(tmp_path):
    for path in [*PAGES, *CONFIGS]:
        target = tmp_path / path.relative_to(ROOT)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
    return tmp_path


def list_outdated_names(studies, root_directory):
    paths = redraw.find_outdated_files(studies, root_directory)
    return {path.relative_to(root_directory).as_posix() for path in paths}


def test_pages_and_configs_match_committed_results(studies):
    assert not list_outdated_names(studies, ROOT), "Run `python -m analysis.redraw`."


def test_edited_number_is_detected_and_restored(studies, documentation_copy):
    prefixes = {
        "README.md": "<!-- table 1 coverage -->",
        "analysis/README.md": "<!-- ood -->",
        "docs/generalisation.md": "<!-- pointer summary -->",
        "docs/speed.md": "<!-- cpu training -->",
        "configs/odd.py": "Expected:",
    }
    for name, prefix in prefixes.items():
        path = documentation_copy / name
        edited_text = re.sub(rf"({prefix}\D*)", r"\g<1>7", path.read_text(encoding="utf-8"), count=1)
        path.write_text(edited_text, encoding="utf-8")

    assert redraw.find_outdated_files(studies, documentation_copy) == {
        documentation_copy / name: (ROOT / name).read_text(encoding="utf-8") for name in prefixes
    }


def test_changed_results_outdate_every_file_that_quotes_them(studies, documentation_copy):
    without_rev = Results(run for run in studies["paper"].records if run.task != "rev")
    outdated_names = list_outdated_names(studies | {"paper": without_rev}, documentation_copy)
    assert outdated_names == {"README.md", "analysis/README.md", "configs/paper.py", "configs/rev.py"}


def test_unknown_marker_is_rejected(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("<!-- misspelled -->\n\n| 1 |\n")
    with pytest.raises(ValueError, match="unknown marker 'misspelled'"):
        redraw.render_page(path, {"spelled": "text"})


@pytest.mark.parametrize(
    ("cells", "has_figure"),
    [
        ({("rev", "lstm"), ("rev", "lstm_attention")}, True),
        ({("rev", "transformer"), ("rev", "transformer_nope")}, True),
        ({("rev", "lstm"), ("base", "lstm_attention"), ("rev", "transformer")}, False),
    ],
)
def test_figure3_needs_both_models_of_a_pair_on_one_task(studies, cells, has_figure):
    results = Results(run for run in studies["small"].records if (run.task, run.model) in cells)
    assert ("figure3_length.png" in table1.embed_figure3(table1.select_cells(results))) == has_figure


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_config_docstring_has_command_time_and_expected_result(path):
    docstring = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8")))
    assert re.search(rf"(?ms)--config=configs/{path.name}\b.*^Time: \w.*^Expected: \w", docstring)


def list_anchors(path):
    """GitHub's anchors for the headings of the page at `path`."""
    headings = re.findall(r"(?m)^#+ (.+)", path.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_links_and_cited_test_files_exist(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or anchor in list_anchors(path)
    for name in re.findall(r"(?:`|\btests/)(test_\w+\.py|(?<=/)\w+\.py)", text):
        assert (ROOT / "tests" / name).exists()


@pytest.mark.parametrize("weights_bytes", [collect.MAX_WEIGHTS_BYTES, collect.MAX_WEIGHTS_BYTES + 1])
def test_collect_keeps_better_validation_and_only_small_weights(tmp_path, weights_bytes):
    def read_copied_run(study_name):
        run_directory = tmp_path / study_name
        shutil.copytree(
            ROOT / "analysis/results" / study_name / "runs/sort-lstm_attention-seed0", run_directory
        )
        (run_directory / "weights.npz").write_bytes(bytes(weights_bytes))
        return records.read_run(files.resolve_path(run_directory))

    worse, better = sorted(
        map(read_copied_run, ["paper", "paper_muon"]),
        key=lambda run: run.metrics["validation_accuracy"].max(),
    )
    collect.add_runs([worse, better, worse], tmp_path / "published")

    (published,) = records.read_runs(files.resolve_path(tmp_path / "published"))
    assert published.settings == better.settings
    assert (published.run_directory / "weights.npz").exists() == (weights_bytes <= collect.MAX_WEIGHTS_BYTES)
