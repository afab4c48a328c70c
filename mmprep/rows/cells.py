"""Every cell of a CSV file is text. These functions read it as the list or the number that a field stands for."""

import re
from collections.abc import Mapping
from typing import Any

from mmprep.rows.values import as_json

_LIST_OR_OBJECT = re.compile(r"\s*(\[.*\]|\{.*\})\s*", re.DOTALL)
_TURNS = re.compile(r"\s*\[\s*\{\s*['\"](role|content|from|value|type)['\"].*\]\s*", re.DOTALL)
_TEXTS = re.compile(r"\s*\[\s*['\"].*['\"]\s*\]\s*", re.DOTALL)
_NUMBER = re.compile(r"\s*-?\d{1,15}(\.\d+)?\s*")
# Our name for a field → how a cell looks when it holds JSON, and not the field's own text.
_JSON_CELLS = {
    **dict.fromkeys(("image", "images", "video", "videos", "audio", "audios", "preprocessed_video"), _LIST_OR_OBJECT),
    **dict.fromkeys(("messages", "conversations", "texts", "reward_model"), _LIST_OR_OBJECT),
    **dict.fromkeys(("prompt", "completion"), _TURNS),
    "caption": _TEXTS,
}


class Cells(dict[str, Any]):
    """These are the fields of a row of a CSV file."""

    columns: tuple[str, ...] = ()  # also those whose cells are empty

    def key_for(self, name: str) -> str:
        """Return the key that a recipe means by a name, which may be the header in another spelling."""
        return name if name in self else next((key for key in self if folded(key) == folded(name)), name)


def folded(header: str) -> str:
    """Return what "File Name", "fileName" and "file_name" have in common."""
    return re.sub(r"[\s_-]", "", header.lower())


def with_json_read(cells: Cells, renames: Mapping[str, str | tuple[str, ...]]) -> dict[str, Any]:
    """Return the fields, with lists and objects in place of the cells that hold them. Raise `RowError` for bad JSON."""
    names = {key: key for key in cells}
    for ours, theirs in renames.items():
        names |= {key: ours for key in ((theirs,) if isinstance(theirs, str) else theirs) if key in cells}
    values = dict(cells)
    for key, name in names.items():
        if name in _JSON_CELLS and isinstance(cells[key], str) and _JSON_CELLS[name].fullmatch(cells[key]):
            values[key] = as_json(cells[key], key, "valid JSON, with double quotes, as json.dumps writes it")
    return values


def as_typed(cell: Any) -> Any:
    """Return the number that a cell spells, or else the cell."""
    if isinstance(cell, str) and _NUMBER.fullmatch(cell):
        return float(cell) if "." in cell else int(cell)
    return cell
