"""A table may say which of its columns hold media. Those are read as if `fields` mapped them, unless it maps others."""

from collections.abc import Collection
from typing import Any

from mmprep.io.types import Kind
from mmprep.rows.key_words import key_words, words
from mmprep.rows.media_entries import KINDS
from mmprep.rows.row import Renames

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
