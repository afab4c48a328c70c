"""A recording with subtitles is one record. For speech, it becomes a row for each window of its cues."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.io import listing, locations
from mmprep.io.suffixes import kind_by_suffix
from mmprep.rows import records
from mmprep.rows.languages import are_alike, codes_of
from mmprep.rows.records import Record, TextRecord
from mmprep.rows.settings import ParseSettings
from mmprep.sources.formats.base import OpenManifest
from mmprep.sources.formats.cues import Cue, cues_of, windows_of
from mmprep.sources.formats.sidecar_pairs import SUBTITLE_SUFFIXES, stems_of
from mmprep.sources.formats.text import TextRows, decoded, row_record
from mmprep.sources.readings import TextUse, UndecidedRecord, readings_of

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
