"""A recording with subtitles is one record. For speech, it becomes a row for each window of its cues."""

import html
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.io import listing, locations
from mmprep.io.types import kind_by_suffix
from mmprep.rows import records
from mmprep.rows.languages import are_alike, codes_of
from mmprep.rows.records import Record, TextRecord
from mmprep.rows.settings import ParseSettings
from mmprep.sources.formats.base import OpenManifest
from mmprep.sources.formats.sidecar_pairs import SUBTITLE_SUFFIXES, stems_of
from mmprep.sources.formats.text import TextRows, decoded, row_record
from mmprep.sources.readings import TextUse, UndecidedRecord, readings_of

_TOUCHING_MS = 100  # Cues that are this close, or overlap by so little, follow each other at once.
_MOST_TOKENS = 430  # Whisper's decoder takes 448, of which five are control tokens.
_TIMING = re.compile(r"\s*(-?\d+:\d.*-->|\d+:\d+:\d+[,.]\d+\s+\W*\d+:\d)")
_VTT_BLOCK = re.compile(r"(NOTE|STYLE|REGION|WEBVTT)(\s|$)")
_NOT_SAID = re.compile(r"<[\d:.]+>|<rt>.*?(</rt>|(?=</ruby>))")  # a word's own time, and how a kanji is read
_MARKS_OF_DIRECTION = dict.fromkeys(map(ord, "\u200e\u200f\u202a\u202b\u202c\ufeff"))


@dataclass(frozen=True)
class Cue:
    start_ms: int
    end_ms: int
    lines: tuple[str, ...]
    markup: str = ""  # its text as it is written

    @property
    def text(self) -> str:
        return " ".join(self.lines)


def cues_of(subtitles: str) -> list[Cue]:
    """Return what is said in an SRT or WebVTT file, once, and in order. Raise `RowError` for a broken file."""
    cues = sorted((cue for cue in _written_cues(subtitles) if cue.lines), key=lambda cue: cue.start_ms)
    cues = _without_repeats(cues)
    overlaps = sum(one.end_ms > following.start_ms + _TOUCHING_MS for one, following in pairwise(cues))
    if overlaps > max(len(cues) / 2, 2):  # Automatic captions stay on the screen while the next are said.
        cues[:-1] = [replace(one, end_ms=min(one.end_ms, following.start_ms)) for one, following in pairwise(cues)]
    return cues


def _written_cues(subtitles: str) -> Iterator[Cue]:
    """pysubs2 would take WebVTT's comments and the names of its cues for text, so it is given one cue at a time."""
    lines = re.split(r"\r\n?|\n", subtitles)
    starts = [at for at, line in enumerate(lines) if _TIMING.match(line)]
    is_vtt = subtitles.lstrip().startswith("WEBVTT")
    for start, end in pairwise([*starts, len(lines)]):
        body = lines[start + 1 : end]
        names_next_cue = body and (body[-1].strip().isdigit() or (is_vtt and len(body) > 1 and not body[-2].strip()))
        if end < len(lines) and names_next_cue:
            body.pop()
        first, *later = "\n".join(body).split("\n\n")
        blocks = [first, *(block for block in later if not (is_vtt and _VTT_BLOCK.match(block.lstrip())))]
        yield _cue(lines[start], "\n".join(blocks), start + 1)


def _cue(timing: str, markup: str, line: int) -> Cue:
    from pysubs2 import SSAFile  # Only subtitles need it.

    # In SRT, the number of the next cue follows. Without one, a last line such as "1984" would be taken for it.
    written = f"{timing}\n{_NOT_SAID.sub('', markup).strip()}\n\n0\n"
    events = SSAFile.from_string(written, format_="srt").events or SSAFile.from_string(written, format_="vtt").events
    if len(events) != 1 or events[0].end < events[0].start:
        raise RowError(
            Reason.BAD_FIELD,
            f"the cue on line {line} has no start and later end. Write them as in 00:00:01,000 --> 00:00:02,500.",
        )
    plain = html.unescape(events[0].plaintext).translate(_MARKS_OF_DIRECTION)
    lines = (" ".join(each.split()) for each in plain.split("\n"))
    return Cue(events[0].start, events[0].end, tuple(filter(None, lines)), markup.strip())


def _carried_lines(before: Cue, cue: Cue) -> int:
    """Return how many of a cue's first lines are the last of the cue that it follows at once."""
    if cue.start_ms > before.end_ms + _TOUCHING_MS:
        return 0
    return next((count for count in range(len(cue.lines), 0, -1) if before.lines[-count:] == cue.lines[:count]), 0)


def _without_repeats(cues: list[Cue]) -> list[Cue]:
    """Rolling captions show a line again above the next, and karaoke shows it again for each word that it marks.

    In any other file, a speaker has repeated those words.
    """
    of_several_lines = [(before, cue) for before, cue in pairwise(cues) if len(cue.lines) > 1]
    rolled = sum(0 < _carried_lines(before, cue) < len(cue.lines) for before, cue in of_several_lines)
    is_rolling = 2 * rolled > len(of_several_lines)
    kept = cues[:1]
    for before, cue in pairwise(cues):
        carried = _carried_lines(before, cue)
        is_marked_anew = cue.markup != before.markup and "<" in cue.markup + before.markup
        is_shown_again = cue.lines == before.lines and carried and (is_marked_anew or cue.start_ms == before.start_ms)
        new_lines = cue.lines[carried:] if is_rolling or is_shown_again else cue.lines
        if new_lines:
            kept.append(replace(cue, lines=new_lines))
        else:
            kept[-1] = replace(kept[-1], end_ms=max(kept[-1].end_ms, cue.end_ms))
    return kept


def windows_of(cues: list[Cue], longest_ms: int) -> list[Cue]:
    """Join cues into windows that are as long as may be. A cue that is too long alone stays so, to be rejected."""
    windows: list[Cue] = []
    for run in _overlapping_runs(cues):
        joined = _joined([windows[-1], run]) if windows else None
        if joined and joined.end_ms - joined.start_ms <= longest_ms and _estimated_tokens(joined.text) <= _MOST_TOKENS:
            windows[-1] = joined
        else:
            windows.append(run)
    return windows


def _overlapping_runs(cues: list[Cue]) -> Iterator[Cue]:
    """Cues that overlap are never parted: either window would have words of the other in its audio."""
    run: list[Cue] = []
    end_ms = 0
    for cue in cues:
        if run and cue.start_ms >= end_ms - _TOUCHING_MS:
            yield _joined(run)
            run = []
        run.append(cue)
        end_ms = max(end_ms, cue.end_ms)
    if run:
        yield _joined(run)


def _joined(cues: list[Cue]) -> Cue:
    return Cue(cues[0].start_ms, max(cue.end_ms for cue in cues), tuple(line for cue in cues for line in cue.lines))


def _estimated_tokens(text: str) -> float:
    """Err on the high side. Half a minute of Hindi takes more tokens than the decoder has, and of English far fewer."""
    ascii_characters = len(text.encode("ascii", "ignore"))
    other_bytes = len(text.encode(errors="replace")) - ascii_characters
    return ascii_characters / 2 + other_bytes * 2 / 3


_RECORDING_SUFFIXES = ("wav", "flac", "mp3", "m4a", "opus", "ogg", "aac", "mp4", "mkv", "webm", "mov", "avi", "m4v")
# These fields of a sidecar are about the whole recording, as Whisper's own output is, and are not true of a window.
_OF_THE_WHOLE = frozenset(("text", "caption", "segments", "words", "duration", "audio", "video"))


@dataclass(frozen=True)
class SubtitledRecord(UndecidedRecord):
    name: str = ""  # which the recording and its subtitles share
    recordings: tuple[str, ...] = ()
    tracks: dict[str, bytes] = field(default_factory=dict)  # the content of each subtitle file, by its path
    with_sidecars: Record | None = None  # what it is for other tasks, if it has a caption or fields too

    def readings(self, settings: ParseSettings, use: TextUse) -> list[Record]:
        if use.speech_window_ms is None:
            if self.with_sidecars is not None:
                return readings_of(self.with_sidecars, settings, use)
            raise RowError(
                Reason.NO_CAPTION,
                f"{next(iter(self.tracks))} holds subtitles, which are read only to train on speech. Build with "
                f"--recipe whisper, or write a caption in {self.name}.txt.",
            )
        recording, (language, cues) = self._recording(), self._spoken_track(settings.language)
        shared = self._shared_fields() | ({"language": language} if language else {})
        rows = []
        for window in windows_of(cues, use.speech_window_ms):
            start, length = window.start_ms / 1000, (window.end_ms - window.start_ms) / 1000
            audio = {"path": recording, "offset": start, "duration": length}
            rows.append(row_record(self.line, shared | {"audio": audio, "text": window.text}))
        return rows

    def _shared_fields(self) -> dict[str, Any]:
        beside = self.with_sidecars.fields() if isinstance(self.with_sidecars, TextRecord) else {}
        return {"id": self.name} | {key: value for key, value in beside.items() if key not in _OF_THE_WHOLE}

    def _recording(self) -> str:
        """Audio that has a video's name was taken from it."""
        chosen = [path for path in self.recordings if kind_by_suffix(path) == "audio"] or self.recordings
        track = next(iter(self.tracks))
        if not chosen:
            raise RowError(
                Reason.MEDIA_MISSING, f"{track} has no audio or video file of its name. Add that, or remove it."
            )
        if len(chosen) > 1:
            own_track = chosen[0] + posixpath.splitext(track)[1]
            raise RowError(
                Reason.BAD_MEDIA_ENTRY, f"{track} may be of {' or '.join(chosen)}. Rename it, as in {own_track}."
            )
        return chosen[0]

    def _spoken_track(self, spoken: str | None) -> tuple[str, list[Cue]]:
        """Return the language and the cues of the subtitles that say what is heard. Any others are translations."""
        languages = {path: _language_in(path.removeprefix(self.name)) for path in self.tracks}
        paths = list(languages)
        if spoken and len(set(languages.values())) > 1:
            in_that_language = [path for path in paths if languages[path] and are_alike(languages[path], spoken)]
            paths = in_that_language or [path for path in paths if not languages[path]] or paths
        first, *others = (self._cues(path) for path in paths)
        if all(_words(other) == _words(first) for other in others):
            return next(filter(None, map(languages.get, paths)), ""), first
        stated = sorted({languages[path] for path in paths})
        if len(stated) > 1:
            cause = f"{' and '.join(paths)} differ, and only one is in the language that is spoken. Say which that is."
            raise RowError(Reason.BAD_LANGUAGE, cause, {"audio.language": next(filter(None, stated))})
        raise RowError(Reason.BAD_FIELD, f"{' and '.join(paths)} give different texts. Keep one, or name it.")

    def _cues(self, path: str) -> list[Cue]:
        try:
            cues = cues_of(decoded(self.tracks[path]))
        except UnicodeError:
            raise RowError(Reason.BAD_ENCODING, f"{path} is not UTF-8. Save it as UTF-8.") from None
        except RowError as error:
            raise error.within(path) from None
        if not cues:
            raise RowError(Reason.NOTHING_TO_TRAIN, f"{path} has no cue with text. Save it as SRT or WebVTT.")
        return cues


def subtitled_record(
    line: int, name: str, media: list[str], tracks: dict[str, bytes], with_sidecars: Record | None = None
) -> Record:
    """A picture of the recording's name is its thumbnail."""
    recordings = tuple(path for path in media if kind_by_suffix(path) != "image")
    files = json_values.dumps({"files": list(map(locations.storable, [*recordings, *tracks]))})
    return SubtitledRecord(
        line, with_sidecars.text if with_sidecars else files, name, recordings, tracks, with_sidecars
    )


def _words(cues: list[Cue]) -> list[str]:
    return [word for cue in cues for word in cue.text.split()]


def _language_in(ending: str) -> str:
    """Return the language that an ending such as ".de.vtt" or ".en-US.forced.srt" states, if it does."""
    labels = (label.removesuffix("-orig") for label in ending.split(".")[1:-1] if not kind_by_suffix(f"a.{label}"))
    # Nearly any three letters are the code of some language, so one counts only if it also has a code of two.
    return next((label for label in labels if any(len(code) == 2 for code in codes_of(label))), "")


class Subtitles(TextRows):
    """This reads a subtitle file that is named itself. The input for sidecars finds those of a folder."""

    def recognises(self, manifest: OpenManifest) -> bool:
        return manifest.location.lower().endswith(SUBTITLE_SUFFIXES)

    def records(self, manifest: OpenManifest) -> Iterator[Record]:
        folder, track = locations.parent_of(manifest.location), posixpath.basename(manifest.location)
        name, recordings = posixpath.splitext(track)[0], []
        for stem in stems_of(track):  # A glob may match thousands of files, so their folder is not listed for each.
            endings = (*_RECORDING_SUFFIXES, *map(str.upper, _RECORDING_SUFFIXES))
            candidates = [stem] if kind_by_suffix(stem) else [f"{stem}.{ending}" for ending in endings]
            present = [each for each in candidates if listing.kind_at(listing.joined(folder, each)) == "file"]
            if present:
                name, recordings = stem, list({each.lower(): each for each in reversed(present)}.values())
                break
        paths = [listing.joined(folder, each) for each in sorted(recordings)]
        yield subtitled_record(1, name, paths, {track: manifest.stream.read(records.MAX_ROW_CHARACTERS)})


SUBTITLES = Subtitles()
