"""The media that a row lists beside its text is found under our keys, other tools' keys, or a table's media columns."""

import posixpath
import re
from collections.abc import Collection
from typing import Any

from mmprep.io.types import Kind
from mmprep.rows.key_words import key_words, words
from mmprep.rows.media_entries import KINDS, media_ref, media_refs, row_level_options
from mmprep.rows.media_values import media_in
from mmprep.rows.parsed import MediaRef
from mmprep.rows.row import Renames, Row
from mmprep.rows.turns import DraftTurn

Listed = dict[Kind, list[MediaRef]]


def _spellings(*nouns: str) -> tuple[str, ...]:
    endings = ("path", "paths", "file", "files", "filename", "file_name", "file_names", "filepath", "url", "urls")
    return tuple(f"{noun}_{ending}" for noun in nouns for ending in endings)


_OTHER_KEYS: dict[Kind, tuple[str, ...]] = {
    "image": _spellings("image", "img"),
    "video": _spellings("video"),
    "audio": _spellings("audio", "wav"),
}
_KEYS_OF_ANY_KIND = ("file_name", "file_names", "filename", "file", "file_path", "filepath", "path", "media_path")
# These are media only where their value is a file's name.
_KEYS_OF_A_NAME = (
    "img",
    "wav",
    *(f"{noun}{ending}" for noun in ("image", "img", "video", "audio") for ending in ("_id", "_name", "name")),
)
_NUMBERED_KEY = re.compile(r"image_?(\d{1,3})")  # as in MMMU
OTHER_TOOLS_KEYS = frozenset(
    (
        *(key for keys in _OTHER_KEYS.values() for key in keys),
        *_KEYS_OF_ANY_KIND,
        *_KEYS_OF_A_NAME,
        "image1",
        "image_1",
        "image_0",
    )
)
_OUR_KEYS = frozenset(key for kind in KINDS for key in (kind, f"{kind}s"))


def listed_media(row: Row, turns: list[DraftTurn]) -> Listed:
    """Return the row's lists of media, by kind.

    Another tool's key counts only in a row that has no media otherwise. Beside some, it may say where that came from,
    or name more, and the accounting of unused fields tells which.
    """
    listed: Listed = {kind: [] for kind in KINDS}
    if row.renames or row.has_any(_OUR_KEYS):
        listed = {kind: _under_our_keys(row, kind) for kind in KINDS}
    if row.has_any(OTHER_TOOLS_KEYS) and not any(listed.values()) and not _has_media(turns):
        for kind in KINDS:
            if kind != "video" or not listed["image"]:  # Beside pictures, it may be the video that they came from.
                listed[kind] = _under_other_keys(row, kind)
    return listed


def _has_media(turns: list[DraftTurn]) -> bool:
    return any(turn.own_media or any(isinstance(part, MediaRef) for part in turn.parts) for turn in turns)


def _under_our_keys(row: Row, kind: Kind) -> list[MediaRef]:
    if several := row.take_several(f"{kind}s"):
        return [ref for value in several for ref in media_refs(kind, value, row, f"{kind}s", is_plural=False)]
    if plural := row.take(f"{kind}s"):
        return media_refs(kind, plural, row, row.own_key(f"{kind}s"), is_plural=True)
    singular = row.take(kind)
    return media_refs(kind, singular, row, row.own_key(kind), is_plural=False) if singular else []


def other_key_for(row: Row, kind: Kind) -> str | None:
    """Return the key, of those that other tools use, under which the row has this kind of media."""
    if not row.has_any(OTHER_TOOLS_KEYS):
        return None
    for key in (*_OTHER_KEYS[kind], *_KEYS_OF_ANY_KIND, *_KEYS_OF_A_NAME):
        value = row.peek(key)
        if value and not row.is_plain(key) and (key in _OTHER_KEYS[kind] or _kinds_named(row, key, value) == {kind}):
            return key
    return None


def sole_entry(row: Row, kind: Kind) -> tuple[str, Any] | None:
    """Return the key and the entry of a row's one file: under another tool's key, or alone in our list.

    The task needs that file, so a "path" with no suffix can only be its name.
    """
    if (key := other_key_for(row, kind)) is not None:
        return key, row.read(key)
    listed = row.peek(f"{kind}s")
    if listed is None and (key := next((key for key in _KEYS_OF_ANY_KIND if _has_no_suffix(row.peek(key))), None)):
        return key, row.read(key)
    entries = listed if isinstance(listed, list) else [listed]
    if listed is None or len(entries) != 1:
        return None
    row.take(f"{kind}s")
    return f"{kind}s", entries[0]


def _has_no_suffix(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and not posixpath.splitext(value)[1]


def _kinds_named(row: Row, key: str, value: Any) -> set[str]:
    """Video-R1's `data_type` says what its `path` is. Otherwise the value must show it."""
    if (stated := row.peek("data_type")) in KINDS:
        row.read("data_type")
        return {stated}
    return {kind for kind, _ in media_in(key, value)}


def _under_other_keys(row: Row, kind: Kind) -> list[MediaRef]:
    key = other_key_for(row, kind)
    if key is None:
        return _under_numbered_keys(row) if kind == "image" else []
    value = row.read(key)
    if kind == "audio" and not isinstance(value, list):  # NeMo's rows give their segment beside the file.
        segment = {name: row.read(name) for name in ("offset", "duration")} if row.peek("offset") is not None else {}
        return [media_ref(kind, value, row, key, row_level_options(row, kind) | segment)]
    return media_refs(kind, value, row, key, is_plural=key.endswith("s"))


def _under_numbered_keys(row: Row) -> list[MediaRef]:
    numbered = sorted((int(found[1]), key) for key in row.values if (found := _NUMBERED_KEY.fullmatch(key)))
    return [media_ref("image", value, row, key) for _, key in numbered if (value := row.read(key))]


MediaColumns = tuple[tuple[str, Kind], ...]  # in the table's order

# A column with one of these words in its name may give the answer away, or be a small copy. It is left to the user.
_NOT_INPUTS = words(
    "answer solution output target edited label annotation mask masks chosen rejected thumbnail preview"
)


def renames_for(
    columns: MediaColumns, values: dict[str, Any], given: Renames, *, plain: Collection[str], known: Collection[str]
) -> dict[str, str | tuple[str, ...]]:
    """Return the mapping that makes a row's media of these columns. `known` names the fields that the task reads."""
    mapped = {key for theirs in given.values() for key in ((theirs,) if isinstance(theirs, str) else theirs)}
    free = [
        (name, kind)
        for name, kind in columns
        if values.get(name) and name not in mapped and name not in plain and _is_input(name, kind, values[name])
    ]
    renames: dict[str, str | tuple[str, ...]] = {}
    for kind in KINDS:
        ours = (kind, f"{kind}s")
        names = [name for name, own in free if own == kind]
        is_mapped = any(name in given for name in (*ours, f"{kind}_path", f"{kind}_filepath"))
        if is_mapped or all(name in ours for name in names):
            continue
        under_our_keys = [_bytes_of(values[name]) for name in names if name in ours]
        names = [name for name in names if name in ours or _bytes_of(values[name]) not in under_our_keys]
        if len(names) == 1 and names[0] not in ours:
            renames[kind] = names[0]
        elif len(names) > 1 and f"{kind}s" in known:
            renames[f"{kind}s"] = tuple(names)
    return renames


def _is_input(name: str, kind: Kind, value: Any) -> bool:
    is_frames = kind == "image" and name in ("video", "videos") and isinstance(value, list)
    return not is_frames and key_words(name).isdisjoint(_NOT_INPUTS)


def _bytes_of(value: Any) -> list[Any]:
    """Return what tells that one column repeats another, whatever their files were called."""
    entries = value if isinstance(value, list) else [value]
    return [entry.get("bytes") or entry if isinstance(entry, dict) else entry for entry in entries]
