"""A part of a video or of audio is given under many names, in seconds, in smaller units or as a clock's time."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from mmprep.rows.key_words import key_words, words
from mmprep.rows.values import as_list

TimeRole = Literal["start", "end", "range", "length"]

_ROLES: dict[TimeRole, frozenset[str]] = {
    "start": words("start begin beginning onset offset from"),
    "end": words("end stop to until"),
    "length": words("duration dur length"),
    "range": words(
        "timestamp timestamps times time segment segments span range interval bound bounds window clip trim"
    ),
}
_MILLISECONDS = words("ms msec millis milliseconds")
_MICROSECONDS = words("us usec micros microseconds")
_UNITS = words("s sec secs second seconds") | _MILLISECONDS | _MICROSECONDS
# A name that has no other words than these and those of its role can only mean the part of the file to use.
_PLAIN = words("t ts in at video audio seg cut") | _UNITS | _ROLES["range"]
_CLOCK = re.compile(r"(?:(\d{1,3}):)?(\d{1,3}):(\d\d(?:[.,]\d+)?)")
_NUMBER = re.compile(r"(\d{1,12}(?:\.\d*)?|\.\d+)\s?s?")
_BETWEEN_TIMES = re.compile(r"\s*(?:-+>?|~|–|—|to|, )\s*")
_BEGINS_LIKE_A_TIME = re.compile(r"(?:PT|\+)?\d")  # "2 min", "PT2S"
_HAS_PARTS_OF_A_TIME = re.compile(r"\d+(?:\.\d+)?\s*(?:[,:]\d|[hms])")  # "1m2s", "0,5"
_TWO_NUMBERS = re.compile(r"(?:from )?\d+(?:\.\d+)?(?:[,:; ]| to )\d+(?:\.\d+)?$")  # "2,4", "from 2 to 4"
# A year at either end of a date, a date with slashes, a count from 1970, or a time of day.
_IN_THE_CALENDAR = re.compile(r"^\d{4}[-/.年]\d|[-/. ]\d{4}\b|/\d+/|^\d{7}|[ap]\.?m\b", re.I)
_LONGEST_SECONDS = 1e6  # A larger number counts from 1970.


class TimeRange(NamedTuple):
    start: float | None
    end: float | None
    keys: tuple[str, ...]  # that give it


@lru_cache(4096)
def time_role(key: str) -> TimeRole | None:
    """Return what a key's name says that its value is. "start_end" is a range."""
    roles = [role for role, own in _ROLES.items() if not key_words(key).isdisjoint(own)]
    return "range" if roles[:2] == ["start", "end"] else roles[0] if roles else None


@lru_cache(4096)
def is_plain_time(key: str) -> bool:
    """Say whether a name speaks of a time and of nothing else, as "clip_start_sec" does and "event_start" does not."""
    return time_role(key) is not None and key_words(key) <= _PLAIN.union(*_ROLES.values())


def as_seconds(value: Any, key: str) -> float | None:
    """Return a time within a file, or None if the value is not one."""
    if isinstance(value, str):
        if clock := _CLOCK.fullmatch(value.strip()):
            return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
        number = _NUMBER.fullmatch(value.strip())
        value = float(number[1]) if number else None
    per_second = _units_per_second(key)
    if type(value) not in (int, float) or not 0 <= value < per_second * _LONGEST_SECONDS:
        return None
    return value if per_second == 1 else value / per_second


def _units_per_second(key: str) -> int:
    if key_words(key) & _MICROSECONDS:
        return 1_000_000
    return 1000 if key_words(key) & _MILLISECONDS else 1


def as_pair_of_times(value: Any, key: str) -> tuple[float, float] | None:
    """Return the two ends of a range that is written as [2, 4], as [[2, 4]] or as "0:02-0:04"."""
    if not (ends := _two_ends(value)):
        return None
    start, end = (as_seconds(each, key) for each in ends)
    return (start, end) if start is not None and end is not None and start < end else None


def _two_ends(value: Any) -> list[Any]:
    if isinstance(value, str) and len(value) < 80:
        value = as_list(value) or _BETWEEN_TIMES.split(re.sub(r"[\[\]()'\"]", "", value).strip())
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if isinstance(value, list) and len(value) == 2 else []


def is_unreadable_time(value: Any, key: str) -> bool:
    """Say whether a part of a file seems to be given in a form that is not read, such as "1m30s" or a timecode."""
    if not is_plain_time(key):
        return False
    if time_role(key) in ("start", "end"):
        return _is_unread(value, _BEGINS_LIKE_A_TIME)
    if time_role(key) == "range":  # A name such as "clip" as often holds an id, so more is asked of its value.
        return _is_unread(value, _TWO_NUMBERS) or any(_is_unread(end, _HAS_PARTS_OF_A_TIME) for end in _two_ends(value))
    return False


def _is_unread(value: Any, form: re.Pattern[str]) -> bool:
    if not isinstance(value, str) or not form.match(text := value.strip()):
        return False
    is_read = as_seconds(text, "") is not None or as_pair_of_times(text, "") is not None
    return not is_read and not _IN_THE_CALENDAR.search(text)


def ranges_in(values: Mapping[str, Any]) -> list[TimeRange]:
    """Return the distinct ranges that these keys give, without one that only starts at 0. The keys may be dotted."""
    times: dict[TimeRole | None, list[tuple[str, float]]] = {"start": [], "end": [], "length": []}
    found = []
    for path, value in values.items():
        key = path.rpartition(".")[2]
        if pair := as_pair_of_times(value, key):
            found.append(TimeRange(*pair, (path,)))
        elif (seconds := as_seconds(value, key)) is not None and time_role(key) in times:
            times[time_role(key)].append((path, seconds))
    starts, ends = times["start"], [(path, end) for path, end in times["end"] if end]
    if starts and not ends and len(times["length"]) == 1:
        ends = [(path, starts[0][1] + length) for path, length in times["length"]]
    for number in range(max(len(starts), len(ends))):
        start_path, start = starts[number] if number < len(starts) else ("", None)
        end_path, end = ends[number] if number < len(ends) else ("", None)
        if start or end:
            found.append(TimeRange(start, end, tuple(filter(None, (start_path, end_path)))))
    distinct: dict[tuple[float | None, float | None], tuple[str, ...]] = {}
    for start, end, keys in found:
        distinct[start, end] = distinct.get((start, end), ()) + keys
    return [TimeRange(start, end, keys) for (start, end), keys in distinct.items()]
