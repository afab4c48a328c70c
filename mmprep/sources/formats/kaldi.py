"""In a Kaldi data folder, each line of `text` is an utterance. The other files give its audio, speaker and language."""

import math
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from mmprep.codes import Reason
from mmprep.errors import RowError, UsageError
from mmprep.io import listing, locations
from mmprep.rows.records import Record
from mmprep.sources.formats.base import OpenManifest
from mmprep.sources.formats.text import TextRows, broken_record, filled_lines, filled_lines_at, row_record

_RECORDINGS, _SEGMENTS, _TRANSCRIPTS = "wav.scp", "segments", "text"
_FIELD_OF_FILE = {"utt2spk": "speaker", "utt2lang": "language"}
_IN_AN_ARK = re.compile(r":\d+(\[.*\])?$")


class Kaldi(TextRows):
    def recognises(self, manifest: OpenManifest) -> bool:
        return posixpath.basename(manifest.location) == _TRANSCRIPTS and _has_recordings(manifest.location)

    def records(self, manifest: OpenManifest) -> Iterator[Record]:
        folder = _Folder(locations.parent_of(manifest.location))
        texts = _Table(_TRANSCRIPTS, filled_lines(manifest))
        for utterance, line in texts.lines.items():
            try:
                yield row_record(line, folder.row(utterance, texts.value_of(utterance)))
            except RowError as error:
                yield broken_record(line, f"{utterance} {texts.values[utterance]}", error)
        # These have no line in `text`, and so are numbered on from its last.
        untold = (utterance for utterance in folder.utterances.values if utterance not in texts.values)
        for line, utterance in enumerate(untold, max(texts.lines.values(), default=0) + 1):
            cause = f"{utterance[:80]} is in {folder.utterances.name}, and not in {_TRANSCRIPTS}. Add its transcript."
            yield broken_record(line, utterance, RowError(Reason.NOTHING_TO_TRAIN, cause))


KALDI = Kaldi()


def transcripts_among(paths: list[str]) -> list[str]:
    """Return the `text` of each data folder, but not of those within one, as Kaldi's split4/1 is."""
    folders = {posixpath.dirname(path) for path in paths if posixpath.basename(path) == _RECORDINGS}
    outermost = [
        own for own in folders if not any(own.startswith(f"{other}/".lstrip("/")) for other in folders - {own})
    ]
    return sorted({posixpath.join(folder, _TRANSCRIPTS) for folder in outermost}.intersection(paths))


def manifest_for(location: str) -> str:
    """Return the `text` of the data folder whose wav.scp or segments was named, or any other file as it is."""
    name = posixpath.basename(location)
    if name not in (_RECORDINGS, _SEGMENTS) or not _has_recordings(location):
        return location
    transcripts = location.removesuffix(name) + _TRANSCRIPTS
    if listing.kind_at(transcripts) != "file":
        raise UsageError(f"{location} has no transcripts beside it. Write {transcripts}, as Kaldi does.")
    return transcripts


def _has_recordings(location: str) -> bool:
    return listing.kind_at(listing.joined(locations.parent_of(location), _RECORDINGS)) == "file"


class _Table:
    """Each line of a Kaldi file has a key, white space, and a value."""

    def __init__(self, name: str, lines: Iterator[tuple[int, str]]) -> None:
        self.name = name
        self.values: dict[str, str] = {}
        self.lines: dict[str, int] = {}
        self._conflicts: set[str] = set()
        for number, text in lines:
            if not text.isspace():
                key, value, *_ = (*text.strip().split(maxsplit=1), "")
                self.lines.setdefault(key, number)
                if self.values.setdefault(key, value) != value:
                    self._conflicts.add(key)

    def value_of(self, key: str) -> str:
        if key in self._conflicts:
            raise RowError(Reason.BAD_FIELD, f"{self.name} has different lines for {key[:80]}. Keep one.")
        if key not in self.values:
            raise RowError(Reason.MEDIA_MISSING, f"{self.name} has no line for {key[:80]}. Add one.")
        return self.values[key]

    def fault(self, key: str, cause: str) -> RowError:
        return RowError(Reason.BAD_MEDIA_ENTRY, f"{self.name}:{self.lines[key]}: {cause}")


class _Folder:
    def __init__(self, location: str) -> None:
        paths = {name: listing.joined(location, name) for name in (_RECORDINGS, _SEGMENTS, *_FIELD_OF_FILE)}
        self._tables = {
            name: _Table(name, filled_lines_at(path)) for name, path in paths.items() if listing.kind_at(path) == "file"
        }
        self.utterances = self._tables.get(_SEGMENTS, self._tables[_RECORDINGS])

    def row(self, utterance: str, text: str) -> dict[str, Any]:
        audio = self._segment(utterance) if _SEGMENTS in self._tables else self._path(utterance)
        row = {"id": utterance, "audio": audio, "text": text}
        for name, field in _FIELD_OF_FILE.items():
            if name in self._tables and utterance in self._tables[name].values:
                row[field] = self._tables[name].value_of(utterance)
        return row

    def _segment(self, utterance: str) -> dict[str, Any]:
        """A line gives a recording, a start, an end, and perhaps a channel. An end of -1 is that of the recording."""
        segments = self._tables[_SEGMENTS]
        try:
            recording, first, last, *more = segments.value_of(utterance).split()
            start, end, channels = float(first), float(last), list(map(int, more))
            if not (0 <= start < math.inf and (start < end < math.inf or end == -1)) or len(channels) > 1:
                raise ValueError
        except ValueError:
            fix = "Write the utterance, its recording, and its start and its later end in seconds."
            raise segments.fault(utterance, f"this is no segment. {fix}") from None
        entry = {"path": self._path(recording), "offset": start}
        entry |= {} if end == -1 else {"duration": round(end - start, 8)}
        return entry | ({"channel": channels[0]} if channels else {})

    def _path(self, recording: str) -> str:
        recordings = self._tables[_RECORDINGS]
        path = recordings.value_of(recording)
        if path.endswith("|") or path.startswith("|") or path == "-":
            raise recordings.fault(recording, "this is a command, which is never run. Give the path of an audio file.")
        if _IN_AN_ARK.search(path):
            raise recordings.fault(recording, "a place within an ark file is not read. Give the path of an audio file.")
        return path
