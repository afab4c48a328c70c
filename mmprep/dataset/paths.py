"""A published file holds no absolute path. A manifest is named by its path's end, all else from the dataset."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mmprep.common.arrays import one_array
from mmprep.io.secrets import without_secrets

_WAY_FROM_DATASET = re.compile(r"(?<![\w./])(?:\.\./)++(?:[^\s/]++/)*+")


def relative_path(path: str, base: str) -> str:
    """Return an absolute path as one that begins with ./ or ../. A URL, or a model's name on the hub, stays."""
    if not os.path.isabs(path):
        return path
    relative = os.path.relpath(path, base)
    return relative if relative.startswith("../") else f"./{relative}"


def resolved_path(path: str, base: str) -> str:
    """Undo `relative_path`."""
    return os.path.normpath(os.path.join(base, path)) if path.startswith(("./", "../")) else path


def short_names(names: Collection[str]) -> dict[str, str]:
    """Return for each absolute path its shortest end that tells it from the other names.

    Of /a/train.jsonl, /b/train.jsonl and /b/val.jsonl, that is a/train.jsonl, b/train.jsonl and val.jsonl.
    """
    short: dict[str, str] = {}
    names, length = set(names), 0
    while left := [name for name in names if os.path.isabs(name) and name not in short]:
        length += 1
        ends = {name: "/".join(name.strip("/").split("/")[-length:]) for name in names}
        uses = Counter(ends.values())
        for name in left:
            if uses[ends[name]] == 1:
                short[name] = ends[name]
            elif length >= name.count("/"):  # Another name is all of this one, but for a slash at either end.
                short[name] = f".{name}"
    return short


@dataclass(frozen=True)
class PublishedPaths:
    """This turns the paths of a build into those that its dataset holds."""

    base: str  # the folder that relative paths start from
    names: dict[str, str] = field(default_factory=dict)  # each source's short name, and those of like-named manifests

    @classmethod
    def of(cls, base: str, *, manifests: Collection[str], sources: Collection[str]) -> "PublishedPaths":
        names = short_names({*manifests, *sources})
        return cls(base, {name: own for name, own in sorted(names.items()) if name in sources or "/" in own})

    def manifest(self, name: str) -> str:
        return self.names.get(name) or (os.path.basename(name) if os.path.isabs(name) else name)

    def place(self, place: str) -> str:
        """Return a FILE:LINE with the manifest's published name."""
        manifest, _, line = place.rpartition(":")
        return f"{self.manifest(manifest)}:{line}"

    def source(self, name: str) -> str:
        return self.names.get(name, name)

    def group(self, name: str) -> str:
        """A group may be a source, or the value of a row's field."""
        return without_secrets(self.source(name))

    def path(self, path: str) -> str:
        return relative_path(path, self.base)

    def in_message(self, text: str) -> str:
        """Return a message with relative paths in the place of those that lead into this machine's folders."""
        return self._folders.sub(self._relative_folder, text)

    def in_row(self, text: str) -> str:
        """Likewise for the text of a row, in which only a value that begins with such a path is taken for one."""
        return self._folders.sub(
            lambda found: self._relative_folder(found) if text[found.start() - 1] == '"' else found[0], text
        )

    def without_folders(self, text: str) -> str:
        """Return a message for a page that is sent around. Of a local path, it has only the end."""
        return _WAY_FROM_DATASET.sub("…/", self.in_message(text))

    def _relative_folder(self, found: re.Match[str]) -> str:
        return os.path.relpath(found[1], self.base)

    @cached_property
    def _folders(self) -> re.Pattern[str]:
        around = [self.base, *map(str, PurePath(self.base).parents)]  # the nearest first
        folders = [folder for folder in (*around, *(f"/{name}" for name in os.listdir("/"))) if folder != "/"]
        return re.compile(rf"(?<![\w./<…-])(?:file://)?({'|'.join(map(re.escape, folders))})(?![\w.-]*[\w-])")


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Return a JSON value in which `change` has been applied to each text, and to each key."""
    if isinstance(value, dict):
        return {with_texts(key, change): with_texts(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [with_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def changed_texts(column: pa.Array | pa.ChunkedArray, change: Callable[[str], str], *, holding: str) -> pa.Array:
    """Return a column in which `change` has been applied to each distinct text that has `holding` in it."""
    array = one_array(column)
    if pa.types.is_list(array.type):
        changed = changed_texts(array.values, change, holding=holding)
        return pa.ListArray.from_arrays(array.offsets, changed)
    if not pc.any(pc.match_substring(array, holding)).as_py():
        return array
    coded = array.dictionary_encode()
    texts = [change(text) if holding in text else text for text in coded.dictionary.to_pylist()]
    return pa.array(texts, array.type).take(coded.indices)
