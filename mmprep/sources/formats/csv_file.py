"""A CSV or TSV file has a header, and then one row of cells after another."""

import csv
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.common.hashing import checksum, key_of
from mmprep.common.units import counted
from mmprep.errors import BuildError, RowError
from mmprep.io import locations
from mmprep.rows import records
from mmprep.rows.records import Record
from mmprep.rows.settings import ParseSettings
from mmprep.rows.values import Cells, folded
from mmprep.sources.formats.base import Input, OpenManifest, Place, Slice
from mmprep.sources.formats.csv_header import Header, read_header, starts_like_a_table
from mmprep.sources.formats.csv_rows import CsvRow, CsvRows
from mmprep.sources.formats.text import Line, foreign_format, in_slices, lines_of, opening_text, starts_like_json
from mmprep.sources.readings import TextUse, UndecidedRecord

_CLIPS = "clips"  # Common Voice keeps its audio in this folder, and its rows give the bare names.
_BLANK = " \t\r\n\x1a"


@dataclass(frozen=True)
class CsvRecord(UndecidedRecord):
    """Its text is its cells as a JSON object, or for a row with a `fault` what was read of it."""

    fault: str = ""
    doubt: str = ""
    columns: tuple[str, ...] = ()

    def fields(self) -> dict[str, Any]:
        if self.fault:
            raise RowError(Reason.BAD_CSV, self.fault)
        cells = Cells(super().fields())
        cells.columns = self.columns
        return cells

    def readings(self, settings: ParseSettings, use: TextUse) -> list[Record]:
        if self.doubt and not settings.multiline_cells:
            raise RowError(Reason.BAD_CSV, self.doubt, {"rows.multiline_cells": True})
        return [self]


@dataclass(frozen=True)
class _Content:
    header: Header
    has_clips_folder: bool
    rows: list[CsvRow]


class Csv(Input):
    """A slice's content is its rows' cells. A cell may hold a line break, so cutting must split the rows too."""

    suffixes = (".csv", ".tsv")
    gives_places = True

    def recognises(self, manifest: OpenManifest) -> bool:
        start = opening_text(manifest)
        if starts_like_json(start) or foreign_format(manifest):
            return False
        is_named_so = manifest.location.lower().removesuffix(".gz").endswith(self.suffixes)
        return is_named_so or ("\n{" not in start and starts_like_a_table(start.splitlines()))

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        csv.field_size_limit(max(csv.field_size_limit(), records.MAX_ROW_CHARACTERS))
        header, lines = read_header(_lines(manifest, None), manifest.location)
        if header is None:
            return
        if manifest.start is not None:
            lines = _lines(manifest, manifest.start)
        has_clips_folder = header.is_common_voice and _has_clips_folder(manifest.location)
        filled = (
            row for row in CsvRows(lines, header, manifest.location) if any(cell.strip(_BLANK) for cell in row.cells)
        )
        all_rows = (row for row in filled if not _repeats(header, row.cells))
        for rows, size in in_slices(all_rows, max_rows, lambda row: sum(map(len, row.cells))):
            written = json_values.dumps([header.names, [row._replace(offset=0) for row in rows]]).encode(
                errors="surrogatepass"
            )
            digest = key_of(checksum(written), header.is_padded, has_clips_folder)
            place = Place(rows[0].offset, rows[0].line)
            yield Slice(len(rows), size, digest, _Content(header, has_clips_folder, rows), place)

    def surroundings(self, location: str) -> bytes:
        try:
            return key_of(_has_clips_folder(location))
        except OSError:  # Only Common Voice needs the right to list the storage, and then `slices` says so.
            return b""

    def read(self, content: _Content) -> Iterator[CsvRecord]:
        return (_record(row, content) for row in content.rows)


CSV = Csv()


def _lines(manifest: OpenManifest, start: Place | None) -> Iterator[Line]:
    for number, line, offset in lines_of(manifest, start):
        if line == records.TOO_LONG:
            limit = records.MAX_ROW_CHARACTERS >> 20
            raise BuildError(f"{manifest.location}:{number}: the line is over {limit} MiB. Put its media in files.")
        yield number, line.lstrip("\ufeff"), offset  # Files that were joined have a BOM in the middle.


def _repeats(header: Header, cells: list[str]) -> bool:
    """Files that were joined have their header again in the middle."""
    if len(cells) != len(header.names) or len(cells) == 1:
        return False
    named = ((name, cell) for name, cell in zip(header.names, cells, strict=True) if cell)
    return all(cell == name or (len(cell) < 2 * len(name) and folded(cell) == folded(name)) for name, cell in named)


def _has_clips_folder(location: str) -> bool:
    folder = f"{locations.parent_of(location)}/{_CLIPS}"
    if locations.is_local(folder):
        return os.path.isdir(folder)
    with locations.storage_errors(folder):
        return bool(locations.filesystem(folder).isdir(folder))


def _record(row: CsvRow, content: _Content) -> CsvRecord:
    header = content.header
    if fault := row.fault or _count_fault(row.cells, header):
        return CsvRecord(row.line, header.delimiter.join(row.cells).rstrip("\r\n"), fault)
    cells = (cell.strip(" ") for cell in row.cells) if header.is_padded else row.cells
    values = {name: cell for name, cell in zip(header.names, cells, strict=True) if cell.strip()}
    if content.has_clips_folder and "/" not in values.get("path", "/"):
        values["path"] = f"{_CLIPS}/{values['path']}"
    return CsvRecord(row.line, json_values.dumps(values), doubt=row.doubt, columns=header.names)


def _count_fault(cells: list[str], header: Header) -> str:
    has, wanted = f"the row has {counted(len(cells), 'cell')}", len(header.names)
    if len(cells) < wanted:
        return f"{has}, and the header {wanted}. Write empty cells too, and put a cell with a line break in quotes."
    fix = f"Put a cell that holds {header.delimiter!r} in quotes"
    if len(cells) > wanted:
        return f"{has}, and the header {wanted}. {fix}."
    if not header.names[-1] and any(cell.strip() for name, cell in zip(header.names, cells, strict=True) if not name):
        return f"the row has a cell in a column that the header does not name. {fix}, or name the column."
    return ""
