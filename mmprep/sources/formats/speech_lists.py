"""A speech list has no header. Each line gives a recording and its text, as wavs/1.wav|It rained. does.

The recording may also be given by its id, as in LJSpeech's metadata.csv and LibriSpeech's *.trans.txt. Quotes are text.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.io import listing, locations
from mmprep.io.types import kind_by_suffix
from mmprep.rows.records import Record
from mmprep.rows.settings import ParseSettings
from mmprep.sources.formats import kaldi
from mmprep.sources.formats.base import OpenManifest
from mmprep.sources.formats.csv_header import is_a_header
from mmprep.sources.formats.speech_columns import Columns, columns_of
from mmprep.sources.formats.text import (
    TextRows,
    broken_record,
    filled_lines,
    opening_text,
    row_record,
    starts_like_json,
)
from mmprep.sources.readings import TextUse, UndecidedRecord

_AUDIO_FOLDERS = ("wavs", "wav", "audio", "audios", "clips", "flac", "mp3")
_LINES_TO_RECOGNISE, _LINES_TO_JUDGE_COLUMNS = 5, 1000
_NAME_OF_A_LIST = re.compile("trans|text|prompt|label|list|meta")
_ID = re.compile(r"[\w./@+-]*\d[\w./@+-]*")


class SpeechLists(TextRows):
    def recognises(self, manifest: OpenManifest) -> bool:
        start = opening_text(manifest)
        return not starts_like_json(start) and _delimiter_of(start.splitlines(), manifest.location) is not None

    def records(self, manifest: OpenManifest) -> Iterator[Record]:
        delimiter = _delimiter_of(opening_text(manifest).splitlines(), manifest.location)
        assert delimiter is not None
        lines = (line for line in filled_lines(manifest) if not _is_comment(line[1]) and line[1].strip(delimiter))
        ahead = list(islice(lines, _LINES_TO_JUDGE_COLUMNS))
        columns = columns_of([_cells(text, delimiter) for _, text in ahead], manifest.location)
        recordings = _Recordings(manifest.location)
        for number, text in chain(ahead, lines):
            try:
                yield _record(number, _cells(text, delimiter), columns, recordings)
            except RowError as error:
                yield broken_record(number, text, error)


SPEECH_LISTS = SpeechLists()


def _is_comment(line: str) -> bool:
    return line.startswith("#") and not ("|" in line and _is_audio(line.partition("|")[0]) and line[1] != " ")


def _is_audio(cell: str) -> bool:
    return kind_by_suffix(cell.strip('" ')) == "audio"


def _cells(line: str, delimiter: str) -> list[str]:
    cells = line.split(maxsplit=1) if delimiter == " " else line.split(delimiter)
    return [cell.strip() for cell in cells]


def _delimiter_of(lines: list[str], location: str) -> str | None:
    """Return what separates the cells, if these first lines are those of a speech list."""
    lines = list(islice((line for line in lines if line.strip() and not _is_comment(line)), _LINES_TO_RECOGNISE))
    name = posixpath.basename(location).lower().removesuffix(".gz")
    if name.endswith(".trans.txt"):
        return " "
    if not lines or name.endswith(".md") or is_a_header(lines[0]):
        return None
    delimiter = next((each for each in "|\t" if 2 * sum(each in line for line in lines) >= len(lines)), " ")
    rows = [cells for line in lines if len(cells := _cells(line, delimiter)) > 1]
    if not rows or (delimiter == " " and (name.endswith((".csv", ".tsv")) or re.search("[,;]", rows[0][0]))):
        return None
    if _is_audio(rows[0][0]) or (delimiter != " " and any(map(_is_audio, rows[0]))):
        return delimiter
    if delimiter == " " and not _NAME_OF_A_LIST.search(name):
        return None  # A document may start with a number too, and its folder is not listed for that.
    if not _ID.fullmatch(rows[0][0]) and (delimiter != "|" or any(any(map(kind_by_suffix, cells)) for cells in rows)):
        return None  # It is prose, or a header.
    recordings = _Recordings(location)
    is_ljspeech = name == "metadata.csv" and delimiter == "|" and not kind_by_suffix(rows[0][0])
    if _ID.fullmatch(rows[0][0]):
        return delimiter if is_ljspeech or any(recordings.named(cells[0]) for cells in rows) else None
    return delimiter if recordings.named(rows[0][0]) else None


class _Recordings:
    """These are the audio files beside a list, and in a folder such as wavs/ beside it."""

    def __init__(self, list_location: str) -> None:
        self._folder = locations.parent_of(list_location)

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        with suppress(OSError):  # A list whose paths are whole needs no right to list its folder.
            paths = listing.names_in(self._folder)
            for folder in (name for name in tuple(paths) if name.lower() in _AUDIO_FOLDERS):
                if listing.kind_at(location := listing.joined(self._folder, folder)) == "folder":
                    paths += [f"{folder}/{path}" for path in listing.Tree(location).paths]
            for path in (path for path in paths if _is_audio(path) and not listing.is_hidden(path)):
                spellings = {path, path.partition("/")[2] or path, posixpath.basename(path)}
                for name in spellings | {posixpath.splitext(spelling)[0] for spelling in spellings}:
                    by_name[name].append(path)
        return dict(by_name)

    @cached_property
    def _usual_form(self) -> str:
        """Return the path of a recording that is not found here, which may lie under a media root."""
        paths = {path for paths in self._by_name.values() for path in paths}
        forms = Counter((posixpath.dirname(path), posixpath.splitext(path)[1]) for path in sorted(paths))
        folder, suffix = forms.most_common(1)[0][0] if forms else ("wavs", ".wav")
        return posixpath.join(folder, f"\0{suffix}")

    def named(self, name: str) -> list[str]:
        return self._by_name.get(name, [])

    def path_of(self, cell: str) -> str:
        is_path = kind_by_suffix(cell) is not None
        if is_path and ("/" in cell or "\\" in cell):
            return cell
        found = self.named(cell)
        if cell in found or (is_path and not found):
            return cell
        if len(found) > 1:
            raise RowError(Reason.MEDIA_AMBIGUOUS, f"{cell} may be {' or '.join(found[:3])}. Write its whole path.")
        return found[0] if found else self._usual_form.replace("\0", cell)


@dataclass(frozen=True)
class _RowOfSeveralTexts(UndecidedRecord):
    likelier: str = ""

    def readings(self, settings: ParseSettings, use: TextUse) -> list[Record]:
        if "text" in settings.fields:
            return [self]
        cause = "the list has no header, and several of its columns may be the transcript. They are numbered from 1."
        raise RowError(Reason.BAD_FIELD, cause, {"fields.text": self.likelier})


def _record(line: int, cells: list[str], columns: Columns, recordings: _Recordings) -> Record:
    names = columns.names
    while len(cells) > len(names) and not cells[-1]:
        cells.pop()
    if len(cells) == len(names) - 1 and names[-1] == "normalized_text":
        cells.append("")
    if len(cells) != len(names):
        raise RowError(
            Reason.BAD_CSV,
            f"the line does not have the {len(names)} cells of the list's others ({', '.join(names)}), "
            f"but {len(cells)}. Write each recording on one line, with no separator within its text.",
        )
    fields = {name: cell for name, cell in zip(names, cells, strict=True) if cell}
    if "text" not in fields and "normalized_text" in fields:
        fields["text"] = fields.pop("normalized_text")
    if recording := fields.get("audio", "").strip('"'):
        own_id = {} if kind_by_suffix(recording) else {"id": recording}
        fields = own_id | fields | {"audio": recordings.path_of(recording)}
    if columns.likelier_text:
        return _RowOfSeveralTexts(line, json_values.dumps(fields), columns.likelier_text)
    return row_record(line, fields)


_OF_A_CHAPTER = (".trans.txt", ".trans.tsv")  # as LibriSpeech and LibriTTS have them
_LIST_SUFFIXES = (".txt", ".list", ".lst", ".csv", ".tsv")
_FILES_TRIED = 20  # A folder of documents may have a million text files.
_LIST_HEAD_BYTES = 4096


def speech_lists_among(folder: str, paths: list[str]) -> list[str]:
    """Return those of a folder's files that list recordings with their transcripts."""
    if by_name := kaldi.transcripts_among(paths) or [path for path in paths if path.endswith(_OF_A_CHAPTER)]:
        return by_name
    candidates = [path for path in paths if path.lower().endswith(_LIST_SUFFIXES)]
    outermost = sorted(candidates, key=lambda path: path.count("/"))[:_FILES_TRIED]
    if not any(_is_speech_list(listing.joined(folder, path)) for path in outermost):
        return []
    return [path for path in candidates if _is_speech_list(listing.joined(folder, path))]


def _is_speech_list(location: str) -> bool:
    with locations.open_location(location) as stream:
        return SPEECH_LISTS.recognises(OpenManifest(location, stream, stream.read(_LIST_HEAD_BYTES)))
