"""A part of a video or of audio is given under many names, in seconds, in milliseconds or as a clock's time."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from mmprep.rows.key_words import key_words, words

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
# A name that has no other words than these and those of its role can only mean the part of the file to use.
_PLAIN = words("t ts s sec secs second seconds in at video audio seg cut") | _MILLISECONDS | _ROLES["range"]
_CLOCK = re.compile(r"(?:(\d{1,3}):)?(\d{1,3}):(\d\d(?:[.,]\d+)?)")
_NUMBER = re.compile(r"(\d{1,9}(?:\.\d+)?)\s?s?")
_LIKE_A_TIME = re.compile(r"\d+(?:\.\d+)?\s*(?:[,:;]\d|h|m|s)[\d\s.,:;a-z]{0,30}")
_OF_A_DAY = re.compile(r"[ap]\.?m\b")
_BETWEEN_TIMES = re.compile(r"\s*(?:-+>?|~|–|to|, )\s*")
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
    if type(value) not in (int, float) or not 0 <= value < 1000 * _LONGEST_SECONDS:
        return None
    seconds = value / 1000 if key_words(key) & _MILLISECONDS else value
    return seconds if seconds < _LONGEST_SECONDS else None


def is_unreadable_time(value: Any, key: str) -> bool:
    """Say whether a start or an end is written as a time in a form that is not read, such as "1m30s" or a timecode."""
    is_an_end = time_role(key) in ("start", "end") and is_plain_time(key)
    looks_like_one = isinstance(value, str) and _LIKE_A_TIME.fullmatch(value.strip()) is not None
    return is_an_end and looks_like_one and as_seconds(value, key) is None and not _OF_A_DAY.search(value)


def as_pair_of_times(value: Any, key: str) -> tuple[float, float] | None:
    """Return the two ends of a range that is written as [2, 4], as [[2, 4]] or as "0:02-0:04"."""
    if isinstance(value, str) and len(value) < 80:
        value = _BETWEEN_TIMES.split(re.sub(r"[\[\]()'\"]", "", value).strip())
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, list) or len(value) != 2:
        return None
    start, end = (as_seconds(each, key) for each in value)
    return (start, end) if start is not None and end is not None and start < end else None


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
