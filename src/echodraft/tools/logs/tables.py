"""Stream the rows of CSV and Parquet files as records."""

import csv
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from echodraft.tools.logs.report import LogError, Place, Report
from echodraft.tools.logs.scopes import SCOPE_KEYS
from echodraft.tools.logs.text_file import TextFile

_ROWS_AT_ONCE = 16
_LONGEST_HEADING = 200
# How databases, pandas, R and spreadsheets write a missing value.
_NULLS = {"NULL", "null", "\\N", "(null)", "[NULL]", "<null>", "None", "nan", "NaN", "<NA>", "#N/A"}
_NOT_AVAILABLE = {"NA", "N/A"}


class CsvRow(dict[str, Any]):
    """Its keys are `column_name`s, and its values are text or, for an empty cell, `None`."""


def column_name(heading: str) -> str:
    return "_".join(heading.lower().split())


def read_csv(text: TextFile, report: Report) -> Iterator[tuple[Place, Any]]:
    delimiter, is_spaced = ",", False
    with suppress(csv.Error):  # a file of one column has no delimiter
        found = csv.Sniffer().sniff(text.head.lstrip().partition("\n")[0], ",;\t|")
        delimiter, is_spaced = found.delimiter, found.skipinitialspace
    csv.field_size_limit(text.limit)
    lines = (line.removeprefix("\ufeff") for line in text.lines())  # as in files that were joined
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    place, width = Place(text.path, 1), 0
    header: list[str] = []
    try:
        for cells in rows:
            if not any(map(str.strip, cells)):
                pass
            elif not header or _is_header_again(cells, header):
                header, width = _header(place, cells), len(cells)
            else:
                try:
                    row = delimiter.join(cells)
                    text.check(row)
                    _check_width(cells, header)
                    if rows.line_num > place.number:
                        _check_quotes(row, delimiter, width, place, report)
                except ValueError as error:
                    report.bad(place, error)
                else:
                    named = zip(header, cells, strict=False)
                    record = CsvRow({key: _value(key, cell, report) for key, cell in named if key})
                    if any(record.values()):
                        yield place, record
            place = Place(text.path, rows.line_num + 1)
    except csv.Error as error:
        # Past a stray quote, there is no telling where the next row starts.
        cause = text.too_large if "limit" in str(error) else f"the row is not valid CSV ({error})"
        raise LogError(f"{place}: {cause}") from None


def _header(place: Place, cells: list[str]) -> list[str]:
    names = [*map(column_name, cells)]
    while not names[-1]:
        names.pop()
    if len({*filter(None, names)}) < len([*filter(None, names)]):
        raise LogError(f"{place}: the header gives two columns the same name")
    return names


def _is_header_again(cells: list[str], header: list[str]) -> bool:
    """Files that were joined each bring their header, perhaps in another order."""
    return all(column_name(cell[:_LONGEST_HEADING]) in header for cell in cells if cell) and (
        {*map(column_name, cells), ""} == {*header, ""}
    )


def _check_width(cells: list[str], header: list[str]) -> None:
    if len(cells) < len(header) or any(cells[len(header) :]):
        raise ValueError(
            f"the row has {len(cells)} cells, but the first row, which must name the fields, has "
            f"{len(header)}: {', '.join(header):.60}"
        )


def _check_quotes(row: str, delimiter: str, width: int, place: Place, report: Report) -> None:
    """An opening quote that was not escaped swallows the rows up to the next quote.

    Many writers of TSV escape nothing, and text seldom has tabs between words, so there it is an
    error. Text does have commas, and CSV's writers do escape, so there it is only a doubt.
    """
    lines = [line for line in row.split("\n") if line.strip()]
    if len(lines) < 2 or any(line.count(delimiter) != width - 1 for line in lines):
        return
    if delimiter == "\t":
        if all("\t" in line.lstrip("\t") for line in lines):  # and not just indented code
            raise ValueError(
                f"a quote opens a cell that runs over {len(lines)} lines, each of which looks "
                "like a row. Escape the quotes, or save the table as CSV or JSON Lines"
            )
    elif not any(f"{delimiter} " in line for line in lines[1:]):
        report.count(
            f"Quoted cells in {place.path} whose lines look like rows (is a quote not escaped?)"
        )


def _value(column: str, cell: str, report: Report) -> str | None:
    """A tenant may be called NA, and must not lose its scope for that."""
    mark = cell.strip()
    if mark in _NULLS or (mark in _NOT_AVAILABLE and column not in SCOPE_KEYS):
        report.count(f"Cells that say {mark}, taken as empty")
        return None
    return cell or None


def read_parquet(
    path: Path, max_record_mb: float, report: Report, on_progress: Callable[[float], None]
) -> Iterator[tuple[Place, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise LogError(
            f"{path} is a Parquet file, which needs pyarrow: pip install pyarrow"
        ) from None
    try:
        with (
            path.open("rb") as file,
            pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table,
        ):
            batches = table.iter_batches(_ROWS_AT_ONCE)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for number, row in enumerate(rows, 1):
                place, text = Place(path, number, "row"), json.dumps(row, default=_as_text)
                if len(text) > max_record_mb * (1 << 20):
                    report.bad(
                        place, f"the row is over {max_record_mb:g} MiB (see --max-record-mb)"
                    )
                else:
                    yield place, json.loads(text)
                on_progress(number / table.metadata.num_rows)
    except (pyarrow.ArrowException, KeyError, TypeError, UnicodeError) as error:
        raise OSError(error) from None


def _as_text(value: Any) -> str:
    """For what Parquet has and JSON lacks, such as bytes and dates."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
