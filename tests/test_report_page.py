"""Tests of the report's files, and of its page in a headless browser."""

import dataclasses
import os
import re
import shutil
from pathlib import Path

import matplotlib
import pytest
from selenium import webdriver
from synthetic_runs import (
    SMALL_DATA,
    make_cutoff,
    make_diagnosis,
    make_grid,
    make_run,
    make_study,
    mark_nonfinite,
)

from ltd_jax.report.page import write_report

UNSAFE_NAME = '_$\\x^{$ <img src=x onerror="document.title=1"> ../模%'
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1280,900"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium_path, driver_path = shutil.which("chromium"), shutil.which("chromedriver")
    if not chromium_path or not driver_path:
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium_path
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*CHROMIUM_FLAGS.split(), f"--user-data-dir={tmp_path_factory.mktemp('profile')}"]:
        options.add_argument(flag)
    if is_root:
        options.add_argument("--no-sandbox")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("SE_AVOID_STATS", "true")
        with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
            yield driver


@pytest.fixture(scope="module")
def single_run_page(tmp_path_factory):
    diagnosis = make_diagnosis(length=6, has_maps=True)
    record = make_run(data=dataclasses.replace(SMALL_DATA, test_size=40), diagnosis=diagnosis)
    return Path(write_report([record], tmp_path_factory.mktemp("single_run")))


@pytest.fixture(scope="module")
def edge_case_page(tmp_path_factory):
    """A page with `UNSAFE_NAME` in every field, a sweep, a grid, a diverged run and external predictions."""
    grid = make_grid(make_cutoff(256, 6), make_cutoff(length=6))
    diagnosis = make_diagnosis(rule=UNSAFE_NAME, notes=[UNSAFE_NAME], has_maps=True, distance=5)
    unsafe_map = diagnosis.dependency_maps[1].model_copy(update={"prompt": "<" * 10, "predicted": "<&>"})
    fields = {
        "diagnosis": diagnosis.model_copy(update={"dependency_maps": [unsafe_map]}),
        "failures": [dict.fromkeys(("region", "prompt", "completion"), UNSAFE_NAME) | {"predicted": "<b>"}],
        "baselines": {UNSAFE_NAME: {"in": 1.0}},
        "environment": {UNSAFE_NAME: UNSAFE_NAME},
        "settings": {f"model.options.{UNSAFE_NAME}": UNSAFE_NAME},
    }
    records = [
        make_run(
            UNSAFE_NAME,
            UNSAFE_NAME,
            variant=f"{UNSAFE_NAME}={param_count}",
            param_count=param_count,
            grid=grid,
            status=status,
            **fields,
        )
        for param_count, status in ((1000, "diverged"), (2000, "finished"))
    ]
    records.append(make_run(UNSAFE_NAME, "=llm", kind="outside"))
    records[1] = mark_nonfinite(records[1], "gap > 10")
    return Path(write_report(records, tmp_path_factory.mktemp("edge_cases"), "=llm"))


def query_elements(browser, selector, expression="e.textContent.trim()"):
    return browser.execute_script(
        f"return [...document.querySelectorAll('{selector}')].map(e => {expression})"
    )


def get_dark_cells(browser, map_index):
    """Return the [row label, column label] of each filled cell of a dependency map, by their positions."""
    script = """
        const map = document.querySelectorAll('svg.map')[arguments[0]];
        const frame = map.querySelector('rect').getBBox();
        const labels = [...map.querySelectorAll('text:not(.title)')].map(text => {
            const box = text.getBBox();
            return {text: text.textContent, x: box.x + box.width / 2, y: box.y + box.height / 2};
        });
        const rows = labels.filter(label => label.x < frame.x);
        const columns = labels.filter(label => label.y < frame.y);
        const cells = map.querySelector('.cells');
        return rows.flatMap(row => columns
            .filter(column => cells.isPointInFill(new DOMPoint(column.x, row.y)))
            .map(column => [row.text, column.text]));
    """
    return browser.execute_script(script, map_index)


def open_and_check_page(browser, page_path, directory):
    """Open a copy of the page without the report's other files, and assert the invariants of every page."""
    browser.get(Path(shutil.copy(page_path, directory / "standalone.html")).as_uri())
    assert query_elements(browser, "#causes", "e.getBoundingClientRect().bottom < innerHeight") == [True]
    assert not all(query_elements(browser, "details", "e.open"))
    query_elements(browser, "details", "e.open = true")
    assert set(query_elements(browser, "img", "e.complete && e.naturalWidth > 500")) == {True}
    assert query_elements(browser, "html", "e.scrollWidth <= innerWidth") == [True]
    assert not re.search(r"\b(nan|NaN|None|inf)\b", query_elements(browser, "body", "e.innerText")[0])
    assert browser.get_log("browser") == []


def test_single_run_page_in_browser(browser, single_run_page, tmp_path):
    open_and_check_page(browser, single_run_page, tmp_path)
    (sentence,) = query_elements(browser, "header li")
    assert sentence == "lstm fails on long targets (past 1×); holds to gap 16, the largest tried."
    assert query_elements(
        browser, "#causes a.badge", "[e.textContent, !!document.querySelector(e.hash)]"
    ) == [["length 6 (1×)", True]]
    assert len(query_elements(browser, "svg.probes")) == 3
    assert query_elements(browser, ".map .title") == ["measured", "expected"] * 2
    assert query_elements(browser, ".map .error") == ["c"]
    assert get_dark_cells(browser, map_index=2) == [["a", "a"], ["c", "c"], ["2", "1"]]
    assert not {"Evaluation grid", "Model size", "Search"} & set(query_elements(browser, "summary"))


def test_225_run_page_in_browser(browser, tmp_path):
    open_and_check_page(browser, write_report(make_study(), tmp_path / "report"), tmp_path)
    assert len(query_elements(browser, "header li")) == 5
    fits_width = query_elements(browser, "#causes .scroll, #table1 .scroll", "e.scrollWidth <= e.clientWidth")
    assert fits_width == [True, True]
    assert len(query_elements(browser, "#table1 tbody tr")) == 10
    assert "paper 15.31" in query_elements(browser, "#table1")[0]
    assert len(query_elements(browser, "summary:has(.badge)")) == 9
    figure_ids = set(query_elements(browser, "figure", "e.id"))
    assert {"figure1_gap", "figure2_length", "figure3_gap", "figure3_length", "gap_by_length"} <= figure_ids


def test_user_supplied_names_are_escaped_in_browser(browser, edge_case_page, tmp_path):
    open_and_check_page(browser, edge_case_page, tmp_path)
    assert all(
        source.startswith("data:image/png") for source in query_elements(browser, "img", "e.src.slice(0, 20)")
    )
    assert f"{UNSAFE_NAME} ({UNSAFE_NAME}=1000) on {UNSAFE_NAME}†" in query_elements(browser, "summary span")
    assert query_elements(browser, ".map .error") == ["<", "<"]
    assert "<" in query_elements(browser, "mark")


def test_every_figure_and_table_is_exported(edge_case_page):
    figure_ids = re.findall(r'<figure id="(\w+)"', edge_case_page.read_text())
    expected_ids = {"far_gap", "far_length", "far_padding", "size_by_length", "first_error", "baselines"}
    assert expected_ids <= set(figure_ids)
    for name in figure_ids:
        content_by_suffix = {
            path.suffix: path.read_bytes() for path in edge_case_page.parent.glob(f"{name}.*")
        }
        assert set(content_by_suffix) in ({".pdf", ".png"}, {".csv", ".tex"})
        assert b"/Type3" not in content_by_suffix.get(".pdf", b"")
        assert b"<img" not in content_by_suffix.get(".tex", b"")
        assert b",=llm" not in content_by_suffix.get(".csv", b"")


def test_diverged_run_is_marked_in_every_table(edge_case_page):
    table_paths = [path for path in edge_case_page.parent.glob("*.tex") if path.stem != "baselines"]
    assert len(table_paths) > 5
    assert [path.name for path in table_paths if r"\dag" not in path.read_text()] == []


def test_report_neither_reads_nor_modifies_matplotlib_rc_params(tmp_path):
    trials = [make_run(kind="trial", variant=f"trial={count}", param_count=count) for count in (1000, 2000)]
    default_page = Path(write_report(trials, tmp_path / "plain"))
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "savefig.bbox": "tight"}):
        original_params = dict.copy(matplotlib.rcParams)
        styled_page = Path(write_report(trials[::-1], tmp_path / "styled"))
        assert dict.copy(matplotlib.rcParams) == original_params
    assert (default_page.parent / "search_size_by_length.pdf").exists()
    for path in default_page.parent.iterdir():
        assert path.read_bytes() == (styled_page.parent / path.name).read_bytes()


def test_report_replaces_previous_report_and_separates_data_settings(single_run_page, tmp_path):
    shutil.copytree(single_run_page.parent, tmp_path, dirs_exist_ok=True)
    other_data = dataclasses.replace(SMALL_DATA, min_length=3)
    trials = [make_run(kind="trial"), make_run(kind="trial", data=other_data)]
    html = write_report(trials, tmp_path).read_text()
    assert "data.min_length=3" in html and "nine claims" not in html
    assert {path.stem for path in tmp_path.glob("[!.]*")} == {"index"} | {
        f"data{number}_{table}" for number in (1, 2) for table in ("best_hyperparameters", "trials")
    }


def test_report_without_out_of_distribution_examples(tmp_path):
    record = make_run(probability=make_cutoff())
    in_distribution_run = dataclasses.replace(record, outcomes=record.outcomes.query("region == 'in'"))
    html = Path(write_report([in_distribution_run], tmp_path)).read_text()
    assert "<span>in 100.0</span>" in html


def test_report_without_runs(tmp_path):
    assert "No run has finished" in write_report([], tmp_path).read_text()
