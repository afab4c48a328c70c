"""Each WHAT is looked for in every version, as a row's id and as a media file. What is found is a set of rows."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmprep.common.arrays import KEY, one_array, to_numpy
from mmprep.dataset.catalog import Catalog
from mmprep.dataset.erased import Erased, name_hash
from mmprep.dataset.index import TEXT
from mmprep.dataset.paths import resolved_path
from mmprep.errors import RowError, UsageError
from mmprep.inspect.sample_changes import has_own_id
from mmprep.io.content import content_id
from mmprep.io.locations import absolute, is_local, storable
from mmprep.io.media_files import file_at
from mmprep.io.secrets import redacted, without_secrets

_ROW_COLUMNS = ["id", "source", "line", "row_hash"]


@dataclass
class Found:
    rows: set[int] = field(default_factory=set)
    ids: set[str] = field(default_factory=set)
    contents: set[bytes] = field(default_factory=set)
    paths: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Item:
    key: bytes
    kind: str
    path: str  # absolute, or a URL
    contents: frozenset[bytes]
    tensors: frozenset[str]


def find(catalogs: list[Catalog], names: list[str], before: Erased) -> Erased:
    """Return `before` with what `names` stand for. The current version's catalog comes first."""
    found, items = Found(), _items(catalogs)
    for name in names:
        is_row, paths = _find_id(catalogs, name, found), _paths_named(name, items)
        contents = _contents_of(name)
        if not (is_row or paths or contents or name_hash(name) in before.names):
            if not _rejects_naming(catalogs, {_location(name)}):
                raise UsageError(
                    f"{redacted(name)} is no row's id in {catalogs[0].folder.location}, and no media file. Nothing was "
                    "erased. `mmprep show` gives a sample's id."
                )
            paths = {_location(name)}
        found.paths |= paths | ({_location(name)} if contents else set())
        found.contents |= contents

    # A copy of a file under another name is the same file, and so is a picture with the very same pixels. Not so a
    # video or a recording: two of those may have a black or a silent stretch in common.
    erased = {item for item in items if item.path in found.paths or item.contents & found.contents}
    pictures = {item.tensors for item in erased if item.kind == "image"}
    erased |= {item for item in items if item.tensors in pictures}
    found.contents.update(content for item in erased if len(item.contents) == 1 for content in item.contents)
    erased |= {item for item in items if item.contents & found.contents}
    found.rows |= _rows_using(catalogs, {item.key for item in erased})
    found.rows |= _rejects_naming(catalogs, found.paths | {item.path for item in erased if "/" in item.path})
    return Erased(
        rows=before.rows | found.rows - {0},  # A row that could not be read has no hash.
        ids=before.ids | set(map(name_hash, found.ids)),
        contents=before.contents | {content.hex() for content in found.contents},
        names=before.names | set(map(name_hash, names)),
        is_finished=False,
    )


def _find_id(catalogs: list[Catalog], name: str, found: Found) -> bool:
    """An id that is only a file and a line may have meant another row before, so it counts in the current version."""
    ids, is_found = pa.array([storable(name), without_secrets(storable(name))], TEXT), False
    for catalog in catalogs:
        for table in (*catalog.each_samples(_ROW_COLUMNS), *catalog.each_rejects(_ROW_COLUMNS)):
            if len(rows := table.filter(pc.is_in(table["id"], ids))):
                is_own = has_own_id(rows)
                found.ids.update([ids[1].as_py()] if is_own.any() else ())
                hashes = to_numpy(rows["row_hash"])[is_own | (catalog is catalogs[0])]
                found.rows.update(hashes.tolist())
                is_found |= len(hashes) > 0
    return is_found


def _items(catalogs: list[Catalog]) -> set[_Item]:
    items, holders = set(), {entry.media: catalog for catalog in catalogs for entry in catalog.parts}
    for name, catalog in holders.items():
        base = catalog.version.base(catalog.folder)
        for row in catalog.whole(name, ["key", "kind", "path", "contents", "tensors"]).to_pylist():
            tensors = frozenset(tensor["tensor"] for tensor in row["tensors"])
            items.add(
                _Item(row["key"], row["kind"], resolved_path(row["path"], base), frozenset(row["contents"]), tensors)
            )
    return items


def _location(name: str) -> str:
    return storable(redacted(absolute(name)))


def _paths_named(name: str, items: set[_Item]) -> set[str]:
    """A file is named by its path, by that of its folder of frames, or as a manifest names it: by its path's end."""
    location, end = _location(name), "/" + storable(os.path.normpath(name))
    exact = [item for item in items if item.path in (location, os.path.dirname(location))]
    if location.endswith("?…") and len({item.contents for item in exact}) > 1:
        raise UsageError(f"{location} fits several files, since no query is kept. Name the row, or a copy of the file.")
    if exact or not is_local(name) or os.path.exists(name):
        return {item.path for item in exact}
    paths = {item.path for item in items if f"/{item.path}".endswith(end)}
    if len(paths) > 1:
        raise UsageError(f"{name} fits both {' and '.join(sorted(paths)[:2])}. Give its whole path.")
    return paths


def _contents_of(name: str) -> set[bytes]:
    """Return the hashes that a file of this machine has as each kind of media."""
    with suppress(OSError, RowError):
        if is_local(name) and os.path.isfile(name):
            return {content_id(file_at(kind, absolute(name))) for kind in ("image", "video", "audio", "tensor")}
    return set()


def _rows_using(catalogs: list[Catalog], keys: set[bytes]) -> set[int]:
    rows: set[int] = set()
    holders = {(entry.samples, entry.media): catalog for catalog in catalogs for entry in catalog.parts}
    for (samples_name, media_name), catalog in holders.items() if keys else ():
        is_named = pc.is_in(catalog.whole(media_name, ["key"])["key"], pa.array(list(keys), KEY))
        if len(items := np.flatnonzero(to_numpy(is_named))):
            samples = catalog.whole(samples_name, ["media", "row_hash"])
            uses = one_array(samples["media"])
            users = pc.list_parent_indices(uses).filter(pc.is_in(uses.flatten(), pa.array(items)))
            rows.update(samples["row_hash"].take(users).to_pylist())
    return rows


def _rejects_naming(catalogs: list[Catalog], paths: set[str]) -> set[int]:
    """A rejected row has no stored media, so its text tells: one of its values is the end of such a path."""
    rows: set[int] = set()
    for catalog in catalogs:
        for table in catalog.each_rejects(["row", "row_hash"]):
            for path in paths:
                is_near = pc.match_substring(table["row"], os.path.basename(path))
                for text, row_hash in zip(*table.filter(is_near).to_pydict().values(), strict=True):
                    if any(f"/{path}".endswith(f"/{value}") for value in _paths_in(text)):
                        rows.add(row_hash)
    return rows


def _paths_in(text: str) -> Iterator[str]:
    for value in re.findall(r'"([^"]+)"', text):
        yield re.sub(r"^(\.{0,2}/)+", "", redacted(value))


def is_erased(table: pa.Table, erased: Erased) -> np.ndarray:
    """Return whether each sample or reject is of an erased row."""
    return np.isin(to_numpy(table["row_hash"]), np.array(list(erased.rows), np.uint64))
