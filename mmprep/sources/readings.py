"""Some records can be read in more than one way. The recipe and the task decide, before a transform sees the row."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from msgspec import Struct

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.rows import captions
from mmprep.rows.parsed import Document, Transcript
from mmprep.rows.records import Record, TextRecord
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings

_LINE_BREAK = re.compile(r"\r\n?|\n")
_SENTENCE_END = tuple(".!?。！？\"'”)")


class TextUse(Struct, frozen=True):
    """This says what a build makes of the text that stands beside media."""

    is_caption: bool = True
    speech_window_ms: int | None = None  # how much audio the encoder takes, if the text is its transcript

    @classmethod
    def of(cls, content_type: type, audio_window: int | None, sample_rate: int | None) -> Self:
        """`audio_window` counts samples."""
        if content_type is Transcript and audio_window and sample_rate:
            return cls(is_caption=False, speech_window_ms=audio_window * 1000 // sample_rate)
        return cls(is_caption=content_type not in (Transcript, Document))


@dataclass(frozen=True)
class UndecidedRecord(TextRecord):
    def readings(self, settings: ParseSettings, use: TextUse) -> list[Record]:
        """Return the rows that the record stands for in this build, or raise `RowError`."""
        raise NotImplementedError


def readings_of(record: Record, settings: ParseSettings, use: TextUse) -> list[Record]:
    return record.readings(settings, use) if isinstance(record, UndecidedRecord) else [record]


@dataclass(frozen=True)
class TextFileRecord(UndecidedRecord):
    """Some of its fields are whole text files of several lines. Trainers differ on what such a caption file means."""

    keys: tuple[str, ...] = ()  # of those fields

    def readings(self, settings: ParseSettings, use: TextUse) -> list[Record]:
        if not use.is_caption or settings.caption_lines == "one_text":
            return [self]
        fields = self.fields()
        key = _caption_key(fields, settings)
        if key is None or key not in self.keys:
            return [self]
        lines = [line.strip() for line in _LINE_BREAK.split(fields[key])]
        if settings.caption_lines is None:
            raise _ambiguous(lines)
        return [TextRecord(self.line, json_values.dumps(fields | {key: line})) for line in dict.fromkeys(lines) if line]


def keys_with_lines(fields: dict[str, Any], texts_of_files: Collection[str]) -> tuple[str, ...]:
    """Return the keys of the fields that hold one of these texts, if it has several lines."""
    several = [text for text in texts_of_files if _LINE_BREAK.search(text)]
    return tuple(key for key, value in fields.items() if value in several) if several else ()


def _caption_key(fields: dict[str, Any], settings: ParseSettings) -> str | None:
    row = Row(fields, settings.fields, settings.plain_fields)
    name = captions.first_key(row, (settings.caption_key, *captions.CAPTION_KEYS))
    is_conversation = row.peek("messages", "conversations") is not None or captions.is_exchange(row)
    is_chosen = name in row.renames or name == settings.caption_key
    return None if name is None or (is_conversation and not is_chosen) else row.own_key(name)


def _ambiguous(lines: list[str]) -> RowError:
    """Paragraphs, lists and wrapped lines are likelier one text. But alternatives are written so too."""
    is_wrapped = lines[-1].endswith(_SENTENCE_END) and not lines[0].endswith(_SENTENCE_END)
    is_prose = is_wrapped or "" in lines or any(line.startswith(("-", "*", "#")) for line in lines)
    cause = (
        f"its caption file has {sum(map(bool, lines))} lines. With rows.caption_lines, say whether they are "
        '"alternatives", of which each makes a sample, or "one_text".'
    )
    return RowError(Reason.AMBIGUOUS_CAPTION, cause, {"rows.caption_lines": "one_text" if is_prose else "alternatives"})
