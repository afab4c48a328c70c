"""The first row of a CSV file names its columns, and shows how the others are written."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from mmprep.errors import UsageError
from mmprep.manifest import conversation
from mmprep.manifest.cells import folded
from mmprep.manifest.dialects import clips, speech
from mmprep.manifest.media_fields import OTHER_TOOLS_KEYS
from mmprep.manifest.media_values import kind_by_suffix

Line = tuple[int, str]  # its number, from 1, and its text with its line break

_DELIMITERS = ",\t;|"
_LINES_TO_LOOK_AT = 20
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_NUMBERED_IMAGE = re.compile(r"image\d{1,3}")
_READ_NAMES = (
    *sorted(OTHER_TOOLS_KEYS),
    *conversation.FIELD_NAMES,
    *speech.FIELD_NAMES,
    *speech.OTHER_KEYS,
    *clips.SHAPES[0],
    *clips.WINDOW_FIELDS,
    *("id", "txt", "system_prompt", "solution", "answers", "functions", "reward_model", "data_type"),
    *("fps", "num_frames", "filename", "file_name", "file_path"),
)
_OUR_SPELLING = {folded(name): name for name in _READ_NAMES}


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]  # as we spell them, if we read them; empty for a last column that has no name
    delimiter: str
    is_padded: bool  # whether spaces stand around the delimiters, and so are no part of a cell
    is_quoted: bool

    @property
    def is_common_voice(self) -> bool:
        return {"path", "sentence"} <= set(self.names)


def cells_of(line: str, delimiter: str) -> list[str]:
    """Return the cells of one line, however its quotes are placed."""
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return [line]


def is_a_header(line: str) -> bool:
    """Say whether a line names two or more fields that we read."""
    return any(sum(map(_is_read, cells_of(line, delimiter))) > 1 for delimiter in _DELIMITERS)


def read_header(lines: Iterator[Line], location: str) -> tuple[Header | None, Iterator[Line]]:
    """Return the header, or None for an empty file, and the lines after it. Raise `UsageError` if it is no header."""
    filled = (line for line in lines if line[1].strip(f'{_DELIMITERS}" \r\n\x1a'))
    number, text = next(filled, (0, ""))
    if hint := _EXCELS_HINT.fullmatch(text):
        number, text = next(filled, (0, ""))
    if not text:
        return None, lines
    ahead = list(islice(lines, _LINES_TO_LOOK_AT))
    delimiter = hint[1] if hint and hint[1] in _DELIMITERS else _delimiter_of(text)
    written, place = cells_of(text, delimiter), f"{location}:{number}"
    _refuse_what_is_no_header(text, written, ahead, place)
    is_padded = len(written) > 1 and text.count(f"{delimiter} ") >= len(written) - 1
    return Header(_names(written, place), delimiter, is_padded, '"' in text), chain(ahead, lines)


def _is_read(name: str) -> bool:
    return folded(name) in _OUR_SPELLING


def _delimiter_of(line: str) -> str:
    """Return the delimiter that gives the most names that we read, and of those the most cells."""

    def merit(delimiter: str) -> tuple[int, int]:
        cells = cells_of(line, delimiter)
        return sum(map(_is_read, cells)), len(cells)

    return max(_DELIMITERS, key=merit)


def _refuse_what_is_no_header(text: str, written: list[str], ahead: list[Line], place: str) -> None:
    shown, filled = repr(text.strip()[:60]), [cell.strip() for cell in written if cell.strip()]
    if any(map(kind_by_suffix, filled)) and not any(is_a_header(line) for _, line in ahead):
        raise UsageError(
            f"{place}: the file has no header: its first row is {shown}. "
            "Put a row above it that names the columns, such as path and text."
        )
    if not is_a_header(text):
        is_alone = len(filled) == 1 and not _is_read(filled[0])
        below = next((number for number, line in ahead if is_a_header(line)), None)
        if below is None and is_alone:
            below = next((number for number, line in ahead if _is_list_of_names(line)), None)
        if below is not None:
            raise UsageError(
                f"{place}: {shown} is a title or a comment above the header, which is on line {below}. "
                "Remove the lines above the header."
            )
    if text.count('"') % 2:
        raise UsageError(f"{place}: the header has a stray quote, or a line break within a name. Remove that.")


def _is_list_of_names(line: str) -> bool:
    cells = cells_of(line, _delimiter_of(line))
    return len(cells) > 1 and all(cell.strip().isidentifier() for cell in cells)


def _names(written: list[str], place: str) -> tuple[str, ...]:
    """A column with no name, such as the index that pandas writes, is called by its place, unless it is at the end."""
    names = [_our_spelling(name.strip()) for name in written]
    last_named = max((number for number, name in enumerate(names) if name), default=-1)
    names[:last_named] = [name or f"column_{number}" for number, name in enumerate(names[:last_named], 1)]
    columns: dict[str, int] = {}
    for number, name in enumerate(names, 1):
        if name and columns.setdefault(name, number) != number:
            raise UsageError(
                f'{place}: the header has "{name[:50]}" twice, in columns {columns[name]} and {number}. '
                "Rename or remove one."
            )
    return tuple(names)


def _our_spelling(name: str) -> str:
    plain = re.sub(r"[\s-]+", "_", name.lower())
    if plain in _READ_NAMES or _NUMBERED_IMAGE.fullmatch(folded(name)):
        return plain
    return _OUR_SPELLING.get(folded(name), name)
