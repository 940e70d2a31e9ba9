"""CLI entry points, and the parsing of numbers and lists in flags."""

import importlib.metadata
import runpy
import signal
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ltd_jax.cli import commands, overrides
from ltd_jax.errors import UserError


def parse_value(key, text):
    return overrides.parse_overrides([f"--config.{key}={text}"])[key]


@pytest.mark.parametrize("arguments", [["report", "directory"], ["--config=quick"], ["--version"]])
def test_module_entry_point_passes_arguments_unchanged(monkeypatch, arguments):
    calls = []
    monkeypatch.setattr(sys, "argv", ["main.py", *arguments])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(commands, "run_command", lambda argv: calls.append(argv) or 0)
    with pytest.raises(SystemExit):
        runpy.run_module("ltd_jax.main", run_name="__main__")
    assert calls == [arguments]


def test_version_flag_prints_package_version(capsys):
    with pytest.raises(SystemExit) as exit_info:
        commands.run_command(["--version"])
    assert exit_info.value.code == 0
    assert capsys.readouterr().out == f"ltd-jax {importlib.metadata.version('ltd-jax')}\n"


@pytest.mark.parametrize(
    "assignment",
    [
        "model.width=1,536",
        "model.width=1,234",
        "model.width=512,1,536",
        "model.width=768, 1,234",
        "model.options.hidden=1,280",
        "train.batch_size=8,192",
        "train.batch_size=16,384",
        "train.batch_size=1,024",
        "train.steps=12,345",
        "train.steps=500,1,500",
        "train.learning_rate=0,01",
        "data.test_gap=10,500",
        "data.train_size=1,250,000",
        "search.widths=256,1,536",
        "seed=12,345",
    ],
)
def test_number_with_separator_is_rejected_as_ambiguous(assignment):
    with pytest.raises(UserError, match="one number.*brackets"):
        parse_value(*assignment.split("="))


@pytest.mark.parametrize(
    "assignment",
    [
        "model.width=64,128",
        "model.width=96,192,384",
        "model.layers=2,100",
        "model.options.hidden=128,256,512",
        "train.batch_size=64,128",
        "train.batch_size=16,256",
        "train.batch_size=50,100",
        "train.steps=500,1500",
        "data.max_gap=1,2,4,128",
    ],
)
def test_unambiguous_sweep_is_parsed_as_list(assignment):
    key, text = assignment.split("=")
    assert parse_value(key, text) == [int(item) for item in text.split(",")]


@given(st.integers(1000, 7999))
def test_width_with_thousands_separator_is_a_sweep_only_in_brackets(width):
    with pytest.raises(UserError, match="one number"):
        parse_value("model.width", f"{width:,}")
    assert parse_value("model.width", f"[{width // 1000},{width % 1000}]") == list(divmod(width, 1000))


def test_grid_axis_rejects_ambiguous_and_non_integer_values():
    assert overrides.parse_grid_axis("gaps", "0,16,256,4096") == [0, 16, 256, 4096]
    assert overrides.parse_grid_axis("gaps", "1e3") == [1000]
    assert overrides.parse_grid_axis("gaps", "[1,500]") == [1, 500]
    for text, message in [
        ("0,4,096", "one number"),
        ("0,1,500", "one number"),
        ("1.5", "integer"),
        ("", "integer"),
    ]:
        with pytest.raises(UserError, match=f"--gaps.*{message}"):
            overrides.parse_grid_axis("gaps", text)
