"""These keys give a part of the row's video or audio, or the rate of its frames."""

import math
import re
from itertools import pairwise

from mmprep.io.types import kind_by_suffix
from mmprep.rows.key_words import Words, key_words, words
from mmprep.rows.media_values import kind_in_key
from mmprep.rows.parsed import Conversation, MediaRef, Transcript
from mmprep.rows.row import Inference, UnusedField
from mmprep.rows.times import (
    TimeRange,
    as_pair_of_times,
    as_seconds,
    is_plain_time,
    is_unreadable_time,
    ranges_in,
    time_role,
)
from mmprep.rows.unused.base import Key, Reading, Rule, doubt, inferred

_OF_THE_SOURCE = words("source src orig original raw parent native youtube yt total full")
# With one of these in its path, a start or an end is not one within the file, or is what the model is asked for.
_NO_PART = _OF_THE_SOURCE | words(
    "date day year line page char chars token tokens word words idx index id byte pos x y age epoch utc created "
    "answer answers gt truth label target solution reward relevant evidence clue reference score text"
)
_COUNTED_OTHERWISE = words("frame frames sample samples")
_OF_ASKING = words("real question query ask current")
_SAMPLING = words("sample sampled sampling processed extract extracted extraction frames saved")
_NUMBER = re.compile(r"\d+(?::\d\d){0,2}(?:\.\d+)?")
_WRITTEN_RATE = re.compile(r"\s*(\d{1,6}(?:[.,]\d+)?)(?:/([1-9]\d{0,5}))?\s*(?:fps|hz)?\s*", re.I)  # as "30000/1001"
_ABOUT_TIME = re.compile(
    r"\b(when|times?|timestamps?|seconds?|start|moment|interval|segment)\b|\ds\b|\d:\d|秒|时间", re.I
)
_CLOSE_SECONDS = 0.51  # A text may round a time to whole seconds.
_FASTEST_SAMPLING = 10  # A higher rate beside a list of frames may well be that of the video that they came from.


def _names_a_time(key: Key) -> bool:
    """Two clock times are a range under any name, so every list and text is looked at."""
    return not key.in_list and (time_role(key.name) is not None or key.type in (list, str))


def _judge_range(keys: list[UnusedField], reading: Reading) -> Inference | None:
    """A range beside the row's one video or audio file is the part to use, unless the text speaks of those times."""
    if reading.kinds <= {"image"}:
        return None
    # Listed frames are what was taken from the range.
    if not (timed := [ref for ref in reading.media if ref.kind != "image" and not ref.is_frame_list]):
        return None
    keys = [key for key in keys if (time_role(key.key) or _has_clock_times(key)) and not key_words(key.path) & _NO_PART]
    if unreadable := [key for key in keys if is_unreadable_time(key.value, key.key)]:
        raise doubt(unreadable, "may give a part of the file, and all of it is used", "Write it as 90.5 or as 1:30.5")
    ranges = ranges_in({key.path: key.value for key in keys})
    open_ranges = [each for each in ranges if not _is_applied(each, timed) and not _is_in_text(each, reading)]
    if not open_ranges:
        _refuse_moment(keys, reading)
        return None
    used = [key for key in keys if any(key.path in each.keys for each in open_ranges)]
    if any(key_words(key.key) & _COUNTED_OTHERWISE for key in used):
        raise doubt(used, "may give a part of the file, and all of it is used", "Give that part in seconds")
    kind, (start, end, _) = timed[0].kind, open_ranges[0]
    names = ("start", "end") if reading.content_type is Transcript else (f"{kind}_start", f"{kind}_end")
    is_free = len(timed) == len(open_ranges) == 1 and not _has_range(timed[0]) and reading.row.peek(*names) is None
    is_plain = all(
        key.level in ("row", "object") and is_plain_time(key.key) and kind_in_key(key.key) in (None, kind, "video")
        for key in used
    )
    if is_free and is_plain and not _may_be_the_answer(reading):
        what = f"the part of the {kind} to use"
        return inferred(used, what, **dict(zip(names, (start, end), strict=True)))
    fix = f"Unless it is the answer, give it in seconds as {' and '.join(names)}, or map those with [fields]"
    raise doubt(used, f"may give a part of the {kind}, and that is not the part that is used", fix)


def _has_clock_times(key: UnusedField) -> bool:
    return as_pair_of_times(key.value, key.key) is not None and ":" in str(key.value)


def _has_range(ref: MediaRef) -> bool:
    return ref.options.start_seconds is not None or ref.options.end_seconds is not None


def _is_applied(found: TimeRange, refs: list[MediaRef]) -> bool:
    def is_that_of(ref: MediaRef) -> bool:
        start, end, length = ref.options.start_seconds or 0, ref.options.end_seconds, ref.options.duration_seconds
        end = start + length if end is None and length else end
        is_same_start = found.start is None or math.isclose(found.start, start, abs_tol=0.01)
        return is_same_start and (found.end is None or math.isclose(found.end, end or -1, abs_tol=0.01))

    return any(map(is_that_of, refs))


def _times_in(text: str) -> list[float]:
    return [seconds for number in _NUMBER.findall(text) if (seconds := as_seconds(number, "")) is not None]


def _is_in_text(found: TimeRange, reading: Reading) -> bool:
    """Say whether the question or the answer states both times, which then count from the start of the whole file."""
    if found.start is None or found.end is None:
        return False
    return any(
        abs(first - found.start) < _CLOSE_SECONDS and abs(second - found.end) < _CLOSE_SECONDS
        for text in (reading.question, reading.answer)
        for first, second in pairwise(_times_in(text))
    )


def _may_be_the_answer(reading: Reading) -> bool:
    if reading.content_type is Conversation and not reading.answer:
        return True
    has_times = bool(_times_in(reading.answer) or _times_in(reading.question))
    return has_times and _ABOUT_TIME.search(reading.question + "\n" + reading.answer) is not None


def _refuse_moment(keys: list[UnusedField], reading: Reading) -> None:
    """A single time within a video may be where its question is asked, so that what follows must not be seen."""
    moments = [key for key in keys if _names_a_moment(key_words(key.key)) and time_role(key.key) == "range"]
    stated = _times_in(reading.question + "\n" + reading.answer) if moments else []
    unstated = [key for key in moments if as_seconds(key.value, key.key) not in (None, 0, *stated)]
    if unstated and "video" in reading.kinds and reading.conversation:
        settings = {"fields.video_end": unstated[0].path} if key_words(unstated[0].key) & _OF_ASKING else None
        raise doubt(unstated, "may give a time up to which the video counts", "Map it with fields.video_end", settings)


def _names_a_moment(name: Words) -> bool:
    return "timestamp" in name or ("time" in name and not name.isdisjoint(_OF_ASKING))


def _names_a_rate(key: Key) -> bool:
    is_rate = "fps" in key.words or ("rate" in key.words and not key.words.isdisjoint(("frame", "frames")))
    are_times = key.type is list and not key.words.isdisjoint(("time", "times", "timestamps", "seconds"))
    return not key.in_list and (is_rate or are_times) and key.words.isdisjoint(_OF_THE_SOURCE)


def _judge_rate(keys: list[UnusedField], reading: Reading) -> Inference | None:
    """Frames have no rate of their own, so a rate beside them is theirs. Beside a video file it only describes that."""
    if "video" not in reading.kinds:
        return None
    frames = [ref for ref in reading.media if _may_be_frames(ref) and ref.options.sample_fps is None]
    if not frames or reading.row.is_named("sample_fps"):
        return None
    count = len(frames[0].sources) if frames[0].is_frame_list else None
    rates = [(key, rate) for key in keys if (rate := _rate_of(key, count))]
    of_sampling = [(key, rate) for key, rate in rates if key_words(key.key) & _SAMPLING or isinstance(key.value, list)]
    if not (rates := of_sampling or [each for each in rates if frames[0].options.fps is None]):
        return None
    used, rate = [key for key, _ in rates], rates[0][1]
    duration = as_seconds(reading.row.peek("duration"), "duration")
    fits = count is None or (
        abs(count / rate - duration) <= max(2 / rate, 1) if duration else rate <= _FASTEST_SAMPLING
    )
    if len({round(each, 2) for _, each in rates}) == 1 and (of_sampling or fits):
        return inferred(used, "the rate of the frames", sample_fps=rate)
    says = "may be the rate of these frames, or of the video that they came from"
    raise doubt(used, says, "Map the frames' own rate with fields.sample_fps")


def _may_be_frames(ref: MediaRef) -> bool:
    """A path with no suffix of a video may be a folder."""
    source = ref.sources[0]
    is_folder = source.kind == "video" and source.data is None and kind_by_suffix(source.path) != "video"
    return ref.is_frame_list or is_folder


def _rate_of(key: UnusedField, frame_count: int | None) -> float | None:
    if not isinstance(key.value, list):
        if written := _WRITTEN_RATE.fullmatch(str(key.value)):
            return float(written[1].replace(",", ".")) / int(written[2] or 1)
        return as_seconds(key.value, "")
    times = [as_seconds(value, key.key) for value in key.value]
    if len(times) != frame_count or len(times) < 3 or None in times:
        return None
    steps = [(later or 0) - (earlier or 0) for earlier, later in pairwise(times)]
    step = sum(steps) / len(steps)
    if step <= 0 or max(steps) - min(steps) > step / 4:
        raise doubt([key], "gives the frames uneven times, and they are timed by one rate", "List evenly spaced frames")
    return 1 / step


RULES = (Rule(_names_a_rate, _judge_rate), Rule(_names_a_time, _judge_range))
