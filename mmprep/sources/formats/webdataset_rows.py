"""The members of one WebDataset row become its fields. Each member gives a field, so none is dropped in silence.

What follows the row's name in a member's is its ending: that of cats/7.mask.png is "mask.png".
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.io.locations import path_text
from mmprep.io.types import ArchiveMember, Kind, kind_by_suffix
from mmprep.rows.media_entries import KINDS
from mmprep.rows.values import MAX_NESTING, is_too_deep

_TEXT_SUFFIXES = (b"json", b"txt", b"text", b"caption", b"transcript", b"cls")
_MEDIA_KEYS = frozenset(key for kind in KINDS for key in (kind, f"{kind}s", f"{kind}_url"))


def ending_of(member: bytes, row_name: bytes) -> bytes:
    return member[len(row_name) + 1 :].lower()


def is_text(name: bytes) -> bool:
    """Say whether the member is read with its row. Any other is only named, so a pickle is never loaded."""
    _, dot, suffix = name.rpartition(b".")
    return bool(dot) and suffix.lower() in _TEXT_SUFFIXES


def row_of(
    row_name: bytes, members: list[ArchiveMember], texts: dict[bytes, str]
) -> tuple[dict[str, Any], dict[str, ArchiveMember]]:
    """Return the row's fields, and its other members by each name that the fields may call them."""
    fields: dict[str, Any] = {}  # by ending, and then by the field that the member turns out to be
    by_name: dict[str, ArchiveMember] = {}
    media: dict[Kind, list[str]] = {}  # the endings
    for member in members:
        name, ending = path_text(member.name), path_text(ending_of(member.name, row_name)) or "member"
        if member.name in texts:
            text = texts[member.name]
            fields[ending] = _parsed(name, text) if ending.rpartition(".")[2] == "json" else text.strip()
            continue
        fields[ending] = name
        by_name |= dict.fromkeys((name, name.rpartition("/")[2], ending), member)
        if kind := kind_by_suffix(f"member.{ending}"):
            media.setdefault(kind, []).append(ending)

    row = fields.pop("json") if isinstance(fields.get("json"), dict) else {}
    placed = {path_text(by_name[name].name) for name in _media_names(row) if name in by_name}
    for kind, endings in media.items():
        if own := [ending for ending in endings if fields[ending] in placed]:
            fields = {ending: value for ending, value in fields.items() if ending not in own}
        elif chosen := _the_rows_media(endings):
            # The JSON may still give the paths that the files had before they were packed.
            for key in (key for key in (kind, f"{kind}s") if row.get(key)):
                _check_order(key, row[key], chosen)
                row[f"original_{key}"] = row.pop(key)
            names = [fields.pop(ending) for ending in chosen]
            row |= {kind: names[0]} if len(names) == 1 else {f"{kind}s": names}
    if "txt" in fields and "text" not in fields:
        fields["text"] = fields.pop("txt")
    for key, value in fields.items():
        if row.get(key) not in (None, value):
            row[f"original_{key}"] = row[key]
        row[key] = value
    if row.get("id") is None:
        row["id"] = path_text(row_name)
    return row, by_name


def _the_rows_media(endings: list[str]) -> list[str]:
    """Of the members of one kind, choose the only one, a numbered series, or the only one without a label.

    The others, such as "mask.png", stay fields of their own, which the recipe must map or declare plain.
    """
    labels = [ending.rpartition(".")[0] for ending in endings]
    if len(endings) == 1 or (all(map(str.isdigit, labels)) and len(set(labels)) == len(labels)):
        if len(endings) < 2:
            return endings
        from natsort import natsorted  # It is slow to import, and every build imports this module.

        return natsorted(endings)
    return [endings[labels.index("")]] if labels.count("") == 1 else []


def _check_order(key: str, paths: Any, endings: list[str]) -> None:
    """For ["old/2.jpg", "old/1.jpg"], the member 7.1.jpg may be the first in the list or the one that was 1.jpg."""
    names = [str(path).rpartition("/")[2].lower() for path in paths] if isinstance(paths, list) else []
    if names != endings and sorted(names) == sorted(endings):
        raise RowError(
            Reason.MEDIA_AMBIGUOUS,
            f'"{key}" lists its files in another order than their members are numbered in, so either may be meant. '
            f'List the members themselves, as in ["{names[0]}", "{names[1]}"].',
        )


def _media_names(value: Any, is_media: bool = False) -> Iterator[str]:
    """Yield the text that stands under a key for media, at any depth."""
    if isinstance(value, str) and is_media:
        yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _media_names(item, is_media or key in _MEDIA_KEYS)
    elif isinstance(value, list):
        for item in value:
            yield from _media_names(item, is_media)


def _parsed(name: str, text: str) -> Any:
    too_deep = RowError(Reason.ROW_TOO_LARGE, f"{name} is nested over {MAX_NESTING} levels deep. Flatten it.")
    try:
        value = json_values.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RowError(Reason.BAD_JSON, f"{name} is not valid JSON ({error}). Write it again.") from None
    if text.count("[") + text.count("{") > MAX_NESTING and is_too_deep(value):
        raise too_deep
    return value


_CAPTION_SUFFIXES = (b"txt", b"text", b"caption", b"transcript")
_DOTTED_SIDECAR = re.compile(rb"\.[^/]*\.(txt|text|caption|transcript|json)$", re.IGNORECASE)
_DIGIT = re.compile(rb"\d")


class RowNames:
    """A row's name ends at the first dot of its members' names, unless that dot is a part of a file's own name.

    In 7.left.jpg and 7.txt, "left" labels a field of the row 7. In 22.05.jpg and 22.05.txt, somebody has packed a
    folder. `members` gives all the names in the tar, anew on each call.
    """

    def __init__(self, members: Callable[[], Iterable[bytes]]) -> None:
        self._dotted: dict[bytes, bytes] = {}  # a member's name → its row's
        doubtful = {_up_to_first_dot(name) for name in members() if _DOTTED_SIDECAR.search(name)}
        groups = defaultdict(list)
        for name in members() if doubtful else ():
            if (start := _up_to_first_dot(name)) in doubtful:
                groups[start].append(name)
        pairs = {start: _paired_stems(names) for start, names in groups.items()}
        labels = Counter(stem[len(start) :] for start, stems in pairs.items() for stem in stems)
        field_labels = {label for label, rows in labels.items() if rows > 1 and label and not _DIGIT.search(label)}
        for start, names in groups.items():
            if field_labels.isdisjoint(stem[len(start) :] for stem in pairs[start]):
                self._dotted |= _rows_within(start, names, pairs[start])

    def of(self, member: bytes) -> bytes:
        return self._dotted.get(member) or _up_to_first_dot(member)


def _up_to_first_dot(name: bytes) -> bytes:
    folder, slash, base = name.rpartition(b"/")
    return folder + slash + base.partition(b".")[0]


def _stem(name: bytes) -> bytes:
    return name.rpartition(b".")[0] if b"." in name.rpartition(b"/")[2] else name


def _paired_stems(names: list[bytes]) -> set[bytes]:
    """Return the names, up to their last dot, that a media file shares with its text."""
    media = {_stem(name) for name in names if kind_by_suffix(path_text(name))}
    captions = {_stem(name) for name in names if name.rpartition(b".")[2].lower() in _CAPTION_SUFFIXES}
    # 7.mask.json describes a field if the row 7 has media of its own.
    objects = {_stem(name) for name in names if name.lower().endswith(b".json")}
    return media & (captions if _up_to_first_dot(names[0]) in media else captions | objects)


def _rows_within(start: bytes, names: list[bytes], pairs: set[bytes]) -> dict[bytes, bytes]:
    """Return each member's row, or nothing if some member shows that all are one row."""
    if not pairs - {start}:
        return {}
    rows = {}
    for name in names:
        row = _stem(name)
        while row not in pairs and row != start:
            row = _stem(row)
        is_numbered_alone = row == start and _DIGIT.search(_stem(name), len(start))  # It has lost its partner.
        if is_numbered_alone:
            row = _stem(name)
        elif row not in pairs:
            return {}
        rows[name] = row
    return rows
