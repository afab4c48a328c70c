"""The lines of a CSV file become rows. The csv module reads the quotes, and a stray one never swallows other rows."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from mmprep.errors import BuildError
from mmprep.io.types import kind_by_suffix
from mmprep.rows import records
from mmprep.sources.formats.csv_header import Header, cells_of
from mmprep.sources.formats.text import Line

_QUOTED_BY_A_WRITER = re.compile(r'"[^"]*(""[^"]*)+"')
# Prose has a space after a comma, and a number has three digits after it.
_DELIMITER_IN_TEXT = re.compile(r"[,;|] |(?<=\d),(?=\d{3}(?!\d))")
_FIX = 'Put the whole cell in quotes, and write each quote within it twice: "a ""b"" c"'


class CsvRow(NamedTuple):
    line: int  # on which it starts
    cells: list[str]
    fault: str = ""  # why it is rejected; its one cell is then its text
    doubt: str = ""  # why it may be several rows
    offset: int = 0  # of its first line in the file


class CsvRows:
    """After a fault the reading goes on only if the next row can be told for sure: by a media file in its column."""

    def __init__(self, lines: Iterator[Line], header: Header, location: str) -> None:
        self._lines, self._header, self._location = lines, header, location
        self._put_back: Line | None = None
        self._has_quoting = header.is_quoted or header.delimiter != "\t" or not header.is_common_voice

    def __iter__(self) -> Iterator[CsvRow]:
        while line := self._next_line():
            number, text, offset = line
            if '"' not in text:
                yield CsvRow(number, self._split(text), offset=offset)
            elif self._has_quoting or self._goes_on(text):
                yield self._quoted_row(number, text)._replace(offset=offset)
            else:
                yield CsvRow(number, list(map(_as_common_voice_means_it, self._split(text))), offset=offset)

    def _next_line(self) -> Line | None:
        line, self._put_back = self._put_back or next(self._lines, None), None
        return line

    def _goes_on(self, text: str) -> bool:
        """Say whether a quote is open, and the next line is the rest of its cell: it has text, and names no media."""
        if text.count('"') % 2 == 0 or not self._media_columns(text):
            return False
        self._put_back = following = self._next_line()
        return following is not None and bool(following[1].strip()) and not self._media_columns(following[1])

    def _split(self, text: str) -> list[str]:
        return text.rstrip("\r\n").split(self._header.delimiter)

    def _quoted_row(self, number: int, first: str) -> CsvRow:
        taken, header = [first], self._header
        lines = self._lines_of_one_row(number, taken)
        try:
            cells = next(csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True))
        except csv.Error:
            return self._row_with_stray_quote(number, taken)
        if len(taken) > 1 and self._may_be_rows([text for text in taken if text.strip()]):
            doubt = (
                f"a quoted cell spans lines {number} to {number + len(taken) - 1}, each of which looks like a row. "
                "If they are rows of their own, remove the stray quotes."
            )
            return CsvRow(number, cells, doubt=doubt)
        return CsvRow(number, cells)

    def _may_be_rows(self, lines: list[str]) -> bool:
        """Say whether two stray quotes may have joined these lines: each has the header's cells, and not by chance."""
        if self._media_columns(lines[0]):
            return False  # A row of its own would name its media too, and would not have been joined.
        width = len(self._header.names)
        return (
            width > 1 and all(len(self._split(text)) == width for text in lines) and any(map(self._is_row, lines[1:]))
        )

    def _is_row(self, text: str) -> bool:
        cells = self._split(text.rstrip('"\r\n'))
        is_prose = not self._header.is_padded and self._header.delimiter not in _DELIMITER_IN_TEXT.sub("", text)
        is_indented = text[0].isspace()
        is_within_brackets = sum(map(cells[0].count, "([{")) > sum(map(cells[0].count, ")]}"))
        ends_in_delimiter = not any(cells[1:])  # as a line of a poem, a letter or a program does
        return not (is_prose or is_indented or is_within_brackets or ends_in_delimiter)

    def _lines_of_one_row(self, number: int, taken: list[str]) -> Iterator[str]:
        """Yield the first line, and more while the csv module asks for them, but none that is a row of its own."""
        yield taken[0]
        size, media_columns = len(taken[0]), self._media_columns(taken[0])
        while line := self._next_line():
            if self._starts_a_row(line[1], media_columns):
                self._put_back = line
                return
            taken.append(line[1])
            if (size := size + len(line[1])) > records.MAX_ROW_CHARACTERS:
                raise self._lost(number)
            yield line[1]

    def _media_columns(self, text: str) -> list[int]:
        """Return the columns in which a line names media. They count from either end, since a cell may be split."""
        cells, width = self._split(text), len(self._header.names)
        places = [place for place, cell in enumerate(cells) if kind_by_suffix(cell.strip('" '))]
        return [column for place in places for column in (place, place + width - len(cells)) if 0 <= column < width]

    def _starts_a_row(self, text: str, media_columns: list[int]) -> bool:
        cells = cells_of(text, self._header.delimiter) if media_columns else []
        return len(cells) == len(self._header.names) and any(kind_by_suffix(cells[at]) for at in media_columns)

    def _row_with_stray_quote(self, number: int, taken: list[str]) -> CsvRow:
        first = taken[0]
        if any(text.strip() for text in taken[1:]):
            raise self._lost(number)
        if first.count('"') % 2:  # A cell may go on in the next line, which must then not pass for a row.
            self._put_back = following = self._next_line()
            if following and not self._starts_a_row(following[1], self._media_columns(first)):
                raise self._lost(number)
        if self._header.delimiter in "\t|" and not self._header.is_quoted:
            return CsvRow(number, self._split(first))  # Many programs write these with no quoting.
        return CsvRow(number, [first], fault=f"a quote is not closed, or text follows it. {_FIX}.")

    def _lost(self, number: int) -> BuildError:
        return BuildError(
            f"{self._location}:{number}: a quote is not closed, or text follows it, so the rows after it cannot be "
            f"told apart. {_FIX}."
        )


def _as_common_voice_means_it(cell: str) -> str:
    """Its quotes are text. Only doubled quotes within quotes show that a program has saved the file again."""
    return next(csv.reader([cell]))[0] if _QUOTED_BY_A_WRITER.fullmatch(cell) else cell
