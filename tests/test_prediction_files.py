"""Parsing of prediction files in each supported format, and rejection of malformed ones."""

import csv
import io
import json

import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

from ltd_jax.errors import UserError
from ltd_jax.evaluation import prediction_files

# The literals are those that spreadsheets and pandas convert to another type.
COMPLETIONS = st.sampled_from(["NA", "null", "", "None", "nan", "TRUE", "2"]) | st.text(
    'aB2,;"|\\', max_size=6
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return epath.Path(tmp_path_factory.mktemp("files") / "predictions")


def write_and_read_rows(path, content):
    path.write_bytes(content)
    return prediction_files.read_rows(path, ("id", "completion"), hint="")


@given(
    completions=st.lists(COMPLETIONS, min_size=1, max_size=5),
    file_format=st.sampled_from([*",;\t|", "json_lines", "json_array"]),  # A character is a CSV delimiter.
    fields=st.permutations(["ID", "Completion", "notes"]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    byte_order_mark=st.sampled_from(["", "\ufeff"]),
    title=st.sampled_from(["", "My run, May\n\n", "sep=;\n", "[draft] my run\n"]),
)
def test_all_formats_give_identical_rows(
    path, completions, file_format, fields, line_ending, byte_order_mark, title
):
    records = [
        {"ID": f"t-{index}", "Completion": text, "notes": "x"} for index, text in enumerate(completions)
    ]
    if file_format == "json_lines":
        content = line_ending.join(map(json.dumps, records))
    elif file_format == "json_array":
        content = json.dumps(records, indent=1)
    else:
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, fields, delimiter=file_format, lineterminator=line_ending)
        writer.writeheader()
        writer.writerows(records)
        content = title + buffer.getvalue()
    expected = [{"id": record["ID"], "completion": record["Completion"], "notes": "x"} for record in records]
    assert write_and_read_rows(path, (byte_order_mark + content).encode()) == expected


@given(st.sampled_from([b"", b"id,completion\n", b'{"id": "a", "completion": ']), st.binary(max_size=20))
def test_arbitrary_bytes_give_strings_or_user_error(path, prefix, suffix):
    try:
        rows = write_and_read_rows(path, prefix + suffix)
    except UserError as error:
        assert str(path) in str(error)
    else:
        assert all(isinstance(row["completion"], str) for row in rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"id": "a", "completion": null}', 'line 1: "completion" is null'),
        ('{"id": "a", "completion": "b", "completion": "c"}', "two fields"),
        ('{"id": "a", "completion": "b", "Completion": "c"}', "two fields"),
        ('{"id": "a", "completion": ["b"]}', "array or object"),
        ('{"id": "a", "completion": "b"}\n{"id"', "line 2: invalid JSON"),
        ('[\n{"id": "a", "completion": "b"},\n{"id"}\n]', "line 3: invalid JSON"),
        ("id,completion\na,b,c", "more cells"),
        ("id,answer\na,b", "no header"),
        ("id,completion,Completion\na,b,c", "two columns"),
        ('id,completion\na,"b\n', "unclosed quote"),
    ],
)
def test_malformed_or_ambiguous_file_is_rejected(path, content, message):
    with pytest.raises(UserError, match=message):
        write_and_read_rows(path, content.encode())
