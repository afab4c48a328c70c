"""A Lhotse cut becomes one speech row for each of its supervisions, as `trim_to_supervisions` would cut it."""

from collections import defaultdict
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.rows.records import BrokenRecord, Record, TextRecord
from mmprep.rows.values import without_nulls

_MARKS = ('"supervisions"', '"MixedCut"', '"PaddingCut"')  # A row whose text has none of these is not parsed here.
_KEYS_OF_OTHER_ROWS = ("audio", "audio_filepath", "messages", "conversations")
_ROUNDING_SECONDS = 0.01  # how far a supervision may reach out of its cut
_TOUCHING_SECONDS = 0.1  # Supervisions that overlap by less than this share no word.
_SPEECH_RATE = 16_000
_SAVE_AUDIO = "Write its audio to a file with CutSet.save_audios, and pack the cuts that this returns"
_Seconds = Annotated[float, Meta(ge=-1e9, le=1e9)]


class _Source(Struct):
    type: str
    channels: list[int]
    source: Any


class _Transform(Struct):
    name: str
    kwargs: dict[str, Any] = {}

    @property
    def changes_speech(self) -> bool:
        """Resampling does so only if it narrows the band, since a build resamples to the model's rate anyway."""
        rate = self.kwargs.get("target_sampling_rate")
        keeps_the_band = isinstance(rate, int) and rate >= _SPEECH_RATE
        return self.name != "Resample" or not keeps_the_band


class _Recording(Struct):
    sources: list[_Source]
    transforms: list[_Transform] = []


class _Supervision(Struct):
    start: _Seconds  # from the cut's start
    duration: _Seconds
    channel: int | list[int] = 0
    speaker: Any = None


class _Cut(Struct):
    start: _Seconds
    duration: _Seconds
    channel: int | list[int]
    supervisions: list[_Supervision]
    recording: _Recording


def supervised_rows(record: Record) -> list[Record]:
    """Return a row for each supervision of a cut, and any other row as it is. Raise `RowError` for a bad cut."""
    if not any(mark in record.text for mark in _MARKS):
        return [record]
    try:
        values = record.fields()
    except RowError:
        return [record]
    if not _is_cut(values):
        return [record]
    values = without_nulls(values)
    cut = _checked_cut(values)
    overlapped = _overlapped(cut.supervisions)
    rows: list[Record] = []
    for number, (supervision, written) in enumerate(zip(cut.supervisions, values["supervisions"], strict=True)):
        try:
            if written.get("text") is None:
                raise RowError(Reason.NOTHING_TO_TRAIN, 'has no "text". Add its transcript, or remove it.')
            audio = _audio_entry(cut, supervision, is_overlapped=number in overlapped)
            rows.append(TextRecord(record.line, json_values.dumps(_speech_row(values, written, audio))))
        except RowError as error:
            message = f"the supervision {str(written.get('id', number + 1))[:80]!r} {error.message}"
            rows.append(BrokenRecord(record.line, json_values.dumps(written), RowError(error.reason, message)))
    return rows


def _is_cut(values: dict[str, Any]) -> bool:
    if any(values.get(key) is not None for key in _KEYS_OF_OTHER_ROWS):
        return False
    has_recording = isinstance(values.get("recording"), dict) and "sources" in values["recording"]
    return has_recording or values.get("type") in ("Cut", "MonoCut", "MultiCut", "MixedCut", "PaddingCut")


def _checked_cut(values: dict[str, Any]) -> _Cut:
    if values.get("type") == "PaddingCut":
        raise RowError(Reason.BAD_CUT, "it is a PaddingCut, which has no audio and no text. Leave it out.")
    if values.get("type") == "MixedCut":
        raise RowError(Reason.BAD_CUT, f"it is a MixedCut, and tracks are not mixed or padded. {_SAVE_AUDIO}.")
    if "recording" not in values:
        raise RowError(Reason.BAD_CUT, 'the cut has no "recording", and features are not read. Attach its recording.')
    try:
        cut = msgspec.convert(values, _Cut)
    except msgspec.ValidationError as error:
        raise RowError(Reason.BAD_CUT, f"it is not a cut as Lhotse writes one: {error}. Save it again.") from None
    if changing := [each.name[:40] for each in cut.recording.transforms if each.changes_speech]:
        raise RowError(
            Reason.BAD_CUT, f"its recording has the transform {changing[0]}, which is not applied. {_SAVE_AUDIO}."
        )
    if not cut.supervisions:
        raise RowError(Reason.NOTHING_TO_TRAIN, "the cut has no supervision. Add one with its text, or leave it out.")
    return cut


def _channels(value: int | list[int]) -> set[int]:
    return {value} if isinstance(value, int) else set(value)


def _overlapped(supervisions: list[_Supervision]) -> set[int]:
    """Return the numbers of the supervisions during which another is heard on the same channel.

    Those with the same times and the same speaker count as one: they are several captions of one piece of audio.
    """
    spans: dict[int, dict[tuple[float, float, str], list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, each in enumerate(supervisions):
        for channel in _channels(each.channel):
            spans[channel][each.start, each.start + each.duration, str(each.speaker)].append(number)
    found: set[int] = set()
    for numbers_of in spans.values():
        first, *later = sorted(numbers_of)
        ends_last, overlapping = first, set()
        for span in later:
            if min(span[1], ends_last[1]) - span[0] > _TOUCHING_SECONDS:
                overlapping |= {span, ends_last}
            ends_last = max(ends_last, span, key=lambda each: each[1])
        found.update(number for span in overlapping for number in numbers_of[span])
    return found


def _audio_entry(cut: _Cut, supervision: _Supervision, *, is_overlapped: bool) -> dict[str, Any]:
    """Return a supervision's audio as a media entry. An error's message goes on from the supervision's name."""
    if (
        supervision.start < -_ROUNDING_SECONDS
        or supervision.start + supervision.duration > cut.duration + _ROUNDING_SECONDS
    ):
        raise RowError(
            Reason.BAD_CUT,
            "reaches out of its cut, which so lacks some of its words. Its times count from the cut's start. "
            "Pack the cuts as they were before they were truncated or cut into windows.",
        )
    if is_overlapped:
        raise RowError(
            Reason.BAD_CUT,
            "overlaps another on its channel, so its audio has words that its text lacks. To train on it all the "
            "same, pack CutSet.trim_to_supervisions(keep_overlapping=False).",
        )
    source, channel = _source_of(cut, supervision)
    offset = max(0.0, round(cut.start + supervision.start, 8))
    entry = {"path": source.source, "offset": offset, "duration": supervision.duration}
    return entry if channel is None else entry | {"channel": channel}


def _source_of(cut: _Cut, supervision: _Supervision) -> tuple[_Source, int | None]:
    """Return the source, and the place of the channel within its file; None if all of the file's are meant."""
    wanted = _channels(cut.channel) & _channels(supervision.channel)
    if not wanted:
        raise RowError(Reason.BAD_CUT, 'is on another channel than its cut. Fix its "channel", or remove it.')
    source = next((each for each in cut.recording.sources if wanted <= set(each.channels)), None)
    if source is None or 1 < len(wanted) < len(source.channels):
        raise RowError(
            Reason.BAD_CUT,
            f"needs the channels {sorted(wanted)[:16]}, which are neither one nor all of a file's. "
            "Choose one with with_channels, or mix them with to_mono(mono_downmix=True) and save_audios.",
        )
    if source.type not in ("file", "url"):
        what = "a command, which is never run" if source.type == "command" else f"of the type {source.type[:20]!r}"
        raise RowError(Reason.BAD_CUT, f"has a source that is {what}. {_SAVE_AUDIO}.")
    return source, None if len(wanted) == len(source.channels) else source.channels.index(min(wanted))


def _speech_row(cut: dict[str, Any], supervision: dict[str, Any], audio: dict[str, Any]) -> dict[str, Any]:
    """The other fields of both, such as "speaker" and "custom", become the sample's extras."""
    used = (*_Cut.__struct_fields__, "id", "type", "features", "recording_id")
    row = {key: value for holder in (cut, supervision) for key, value in holder.items() if key not in used}
    if isinstance(cut.get("custom"), dict) and isinstance(supervision.get("custom"), dict):
        row["custom"] = cut["custom"] | supervision["custom"]
    named = cut if len(cut["supervisions"]) == 1 else supervision
    return row | {"id": named.get("id"), "audio": audio}
