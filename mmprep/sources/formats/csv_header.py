"""The header of a CSV file names its columns, and shows how its rows are written. A title may stand above it."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile, islice, takewhile

from mmprep.errors import UsageError
from mmprep.io.types import kind_by_suffix
from mmprep.rows import conversation
from mmprep.rows.dialects import clips, speech
from mmprep.rows.media_fields import OTHER_TOOLS_KEYS
from mmprep.rows.values import folded
from mmprep.sources.formats.text import Line

_DELIMITERS = ",\t;|"
_LINES_TO_LOOK_AT = 100
_COMMENT = re.compile(r"\s*\"?(#+|//|%)\s*(?![,\t;|\"])")  # A column may be called "#".
_NAME = re.compile(r"#|[^\W\d][\w.()/%-]*( [\w.()/%-]+){0,2}")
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


def starts_like_a_table(lines: list[str]) -> bool:
    """Say whether the first lines of a file that is not named like a table show that it is one, and no prose."""
    filled = [line for line in lines[:_LINES_TO_LOOK_AT] if line.strip()]
    if not filled:
        return False
    for cells in map(_cells, filled[: 2 if _is_list_of_names(filled[0]) and len(_cells(filled[0])) > 1 else 1]):
        if len(cells) > 1 and kind_by_suffix(cells[0]) and " " not in cells[0]:
            return True  # If it lacks a header, `read_header` will say so.
    at = _header_among(filled)
    is_plainly_so = at == 0 and ", " not in filled[0]
    return is_a_header(filled[at]) and (is_plainly_so or (_is_list_of_names(filled[at]) and _fits_the_next(filled, at)))


def read_header(lines: Iterator[Line], location: str) -> tuple[Header | None, Iterator[Line]]:
    """Return the header, or None for an empty file, and the lines after it. Raise `UsageError` if it is no header."""
    lines = dropwhile(lambda line: _is_empty(line[1]), lines)
    ahead = list(islice(lines, _LINES_TO_LOOK_AT))
    filled = [line for line in ahead if not _is_empty(line[1])]
    hint = _EXCELS_HINT.fullmatch(filled[0][1]) if filled else None
    filled = filled[1:] if hint else filled
    if not filled:
        return None, lines
    number, text, _ = filled[_header_among([text for _, text, _ in filled])]
    text = _uncommented(text)  # NumPy writes its header as a comment.
    delimiter = hint[1] if hint and hint[1] in _DELIMITERS else _delimiter_of(text)
    written, place = cells_of(text, delimiter), f"{location}:{number}"
    _refuse_what_is_no_header(text, written, [line for line in filled if line[0] > number], place)
    is_padded = len(written) > 1 and text.count(f"{delimiter} ") >= len(written) - 1
    rest = dropwhile(lambda line: line[0] <= number, chain(ahead, lines))
    return Header(_names(written, place), delimiter, is_padded, '"' in text), rest


def _is_empty(line: str) -> bool:
    return not line.strip(f'{_DELIMITERS}" \t\r\n\x1a')


def _cells(line: str) -> list[str]:
    """Return the cells that are not empty. A spreadsheet fills a title's line up with empty ones."""
    return [cell.strip() for cell in cells_of(line, _delimiter_of(line)) if cell.strip()]


def _header_among(lines: list[str]) -> int:
    """Return the header's place among a file's first lines. No line that may be a row is passed over."""
    before_media = list(takewhile(lambda line: _COMMENT.match(line) or not _names_media(line), lines))
    plain = [at for at, line in enumerate(before_media) if not _COMMENT.match(line)]
    for at in plain:
        if is_a_header(lines[at]) and not _is_title_of_next(lines, at):
            above = [lines[earlier] for earlier in plain if earlier < at]
            return at if not above or _is_preamble(above, lines[at]) else plain[0]
    comments = range(plain[0] if plain else len(before_media))
    first_is_names = bool(plain) and _is_list_of_names(lines[plain[0]])
    if comments and is_a_header(_uncommented(lines[comments[-1]])) and not first_is_names:
        return comments[-1]
    # No line names two fields that we read, so the header is the first with several cells, if those are names.
    wide = next((at for at in plain if len(_cells(lines[at])) > 1 or _is_read(lines[at].strip())), None)
    if wide is not None and _is_list_of_names(lines[wide]) and _fits_the_next(lines, wide):
        return wide
    return plain[0] if plain else 0


def _uncommented(line: str) -> str:
    comment = _COMMENT.match(line)
    return line[comment.end() :] if comment and '"' not in comment[0] else line


def _names_media(line: str) -> bool:
    return any(map(kind_by_suffix, _cells(line)))


def _is_title_of_next(lines: list[str], at: int) -> bool:
    """A title such as "Images, text, and their sources" names fields too."""
    is_sentence = ", " in lines[at] and not all(map(_is_read, _cells(lines[at])))
    return is_sentence and at + 1 < len(lines) and is_a_header(lines[at + 1]) and _is_list_of_names(lines[at + 1])


def _is_preamble(above: list[str], header: str) -> bool:
    """Say whether the lines above a header are no rows. The first is narrower than it, or is a lone sentence."""
    delimiter = _delimiter_of(header)
    filled_cells = sum(bool(cell.strip()) for cell in cells_of(above[0], delimiter))
    return filled_cells < len(_cells(header)) or (len(above) == 1 and ", " in above[0])


def _fits_the_next(lines: list[str], at: int) -> bool:
    delimiter = _delimiter_of(lines[at])
    width = len(cells_of(lines[at], delimiter))
    return any(len(cells_of(line, delimiter)) == width for line in lines[at + 1 : at + 3])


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
    if any(map(kind_by_suffix, filled)) and not any(is_a_header(line) for _, line, _ in ahead):
        raise UsageError(
            f"{place}: the file has no header: its first row is {shown}. "
            "Put a row above it that names the columns, such as path and text."
        )
    if not is_a_header(text) and (below := next((number for number, line, _ in ahead if is_a_header(line)), None)):
        raise UsageError(
            f"{place}: {shown} may be a part of the table, or a title above its header on line {below}. "
            "Remove the lines above the header, or start each with #."
        )
    if text.count('"') % 2:
        raise UsageError(f"{place}: the header has a stray quote, or a line break within a name. Remove that.")


def _is_list_of_names(line: str) -> bool:
    return all(_NAME.fullmatch(cell) and not kind_by_suffix(cell) for cell in _cells(line))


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
