"""The name of a tar's row ends at the first dot of its members' names, unless that dot is a part of a file's own name.

In 7.left.jpg and 7.txt, "left" labels a field of the row 7. In 22.05.jpg and 22.05.txt, somebody has packed a folder.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from mmprep.io.locations import path_text
from mmprep.io.suffixes import kind_by_suffix

_CAPTION_SUFFIXES = (b"txt", b"text", b"caption", b"transcript")
_DOTTED_SIDECAR = re.compile(rb"\.[^/]*\.(txt|text|caption|transcript|json)$", re.IGNORECASE)
_DIGIT = re.compile(rb"\d")


class RowNames:
    """`members` gives all the names in the tar, anew on each call."""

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
