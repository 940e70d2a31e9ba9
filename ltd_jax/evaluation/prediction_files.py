"""Parses prediction files and exported test files: JSON Lines, a JSON array, or CSV in common dialects."""

import collections
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from ltd_jax import limits
from ltd_jax.errors import UserError

Row = dict[str, Any]  # Strings by field name. A field that is not required may be None.

_CSV_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE_NUMBER = 50
_NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_JSON_START_PATTERN = re.compile(r'\s*(\[\s*)?\{\s*"')  # Excludes a CSV title such as "[draft]".
# Decodes an object as a tuple of (key, value) pairs, because a dict would hide a duplicate key.
_JSON_DECODER = json.JSONDecoder(object_pairs_hook=tuple)


def read_rows(path: epath.Path, required_fields: Sequence[str], hint: str) -> list[Row]:
    """Read `required_fields` and every other text field of each record. The content determines the format.

    Args:
        path: A UTF-8 file.
        required_fields: Normalized names. A nested JSON field has a dotted name, such as `choices.0.text`.
        hint: Appended to the error for a missing field.

    Raises:
        UserError: the file is missing, too large or malformed, or a required field is missing or ambiguous.
    """
    if not path.exists() or path.is_dir():
        raise UserError(f"There is no file {path}. Check the path.")
    limits.check_limit(
        f"The size of {path} in bytes", path.stat().length, limits.MAX_FILE_BYTES, "Use a smaller file."
    )
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8 CSV or JSON Lines."
        ) from None
    if _JSON_START_PATTERN.match(text):
        return [
            _convert_json_record(record, f"{path}, {location}", required_fields, hint)
            for location, record in _parse_json_records(path, text)
        ]
    return _parse_csv_rows(path, text, required_fields, hint)


def normalize_field_name(name: str) -> str:
    """Field names are compared without case or surrounding whitespace."""
    return name.strip().lower()


def _parse_json_records(path: epath.Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yield the location, for error messages, and the value of each line or each array element."""
    is_array = text.lstrip().startswith("[")
    for line_number, line in enumerate([text] if is_array else io.StringIO(text, newline=None), 1):
        try:
            if is_array:
                for record_number, record in enumerate(_JSON_DECODER.decode(line), 1):
                    yield f"record {record_number}", record
            elif line.strip():
                yield f"line {line_number}", _JSON_DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise UserError(
                f"{path}, line {getattr(error, 'lineno', 1) if is_array else line_number}: "
                f"invalid JSON ({cause}). Write one object per line."
            ) from None


def _convert_json_record(record: Any, location: str, required_fields: Sequence[str], hint: str) -> Row:
    row: Row = {}
    for field, value in _flatten_json(record if isinstance(record, tuple) else ()):
        if field not in required_fields:
            # pandas writes the empty string as null, so a null field may be a text field.
            if value is None or isinstance(value, str):
                row[field] = value and value.strip()
        elif field in row:
            raise UserError(f'{location}: two fields are named "{field}". Remove one.')
        elif type(value) in (str, int):
            row[field] = str(value).strip()
        elif isinstance(value, list | tuple):
            raise UserError(f'{location}: "{field}" is a JSON array or object: expected a string. {hint}')
        else:
            # null is not the empty answer: pandas converts "", "NA" and "null" to it.
            raise UserError(f'{location}: "{field}" is {json.dumps(value):.60}: expected a JSON string.')
    if missing_fields := [field for field in required_fields if field not in row]:
        text_fields = ", ".join(field for field, value in row.items() if value is not None) or "none"
        raise UserError(
            f'{location}: "{missing_fields[0]}" is missing. Its text fields: {text_fields:.300}. {hint}'
        )
    return row


def _flatten_json(record: Any) -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of every node of `record`, breadth first."""
    queue = collections.deque([("", record)])
    while queue:
        prefix, container = queue.popleft()
        for key, value in enumerate(container) if isinstance(container, list) else container:
            field = prefix + normalize_field_name(str(key))
            yield field, value
            if isinstance(value, list | tuple):
                queue.append((f"{field}.", value))


def _parse_csv_rows(path: epath.Path, text: str, required_fields: Sequence[str], hint: str) -> list[Row]:
    lines, table = io.StringIO(text, newline=None).readlines(), []
    try:
        header_line_number, delimiter, header = _find_csv_header(path, lines, required_fields, hint)
        reader = csv.reader(
            lines[header_line_number:], delimiter=delimiter, skipinitialspace=True, strict=True
        )
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if not any(cells) or list(map(normalize_field_name, cells)) == header:
                continue
            if any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {header_line_number + reader.line_num}: more cells than the header has. "
                    f"Quote text that contains {delimiter!r}."
                )
            # Spreadsheets omit a row's trailing empty cells.
            table.append(cells + [""] * (len(header) - len(cells)))
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV ({error}). Check for an unclosed quote.") from None
    column_indices = {
        field: index
        for index, field in enumerate(header)
        if field in required_fields or (field and not _is_numeric_column({cells[index] for cells in table}))
    }
    return [{field: cells[index] for field, index in column_indices.items()} for cells in table]


def _is_numeric_column(values: set[str]) -> bool:
    """A column of only "" and "2" is text: those are the two forms of an empty completion."""
    return bool(values - {"", "2"}) and all(_NUMBER_PATTERN.fullmatch(value) for value in values - {""})


def _find_csv_header(
    path: epath.Path, lines: list[str], required_fields: Sequence[str], hint: str
) -> tuple[int, str, list[str]]:
    """Find the first line with all `required_fields`. Returns its 1-based number, delimiter and fields."""
    for line_number, line in enumerate(lines[:_MAX_HEADER_LINE_NUMBER], 1):
        for delimiter in _CSV_DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = list(map(normalize_field_name, cells))
            if set(required_fields) <= set(header):
                if duplicates := [field for field in required_fields if header.count(field) > 1]:
                    raise UserError(f"{path} has two columns named {duplicates[0]}. Remove one.")
                return line_number, delimiter, header
    raise UserError(
        f"{path} has no header with the columns {', '.join(required_fields)}. "
        f"Use UTF-8 CSV with these columns, or JSON Lines. {hint}"
    )
