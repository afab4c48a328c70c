"""A version's catalog is its lists: of its files, its parts, its rejects, and each split's packs and samples.

They are all that a new version writes beside the parts that changed, and all that opening a version reads.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import msgspec
import pyarrow as pa

from mmprep.common.arrays import table_of
from mmprep.common.hashing import checksum, key_of
from mmprep.dataset.fingerprint import summed, table_digest
from mmprep.dataset.folder import Folder, stated_checksum
from mmprep.dataset.index import (
    FILE_LIST,
    MEDIA,
    PACK_LIST,
    PACKS,
    PART_LIST,
    REJECT_LIST,
    REJECTS,
    SAMPLE_ORDER,
    SAMPLES,
    SPLITS,
    FileInfo,
    IndexTable,
    write_index,
)
from mmprep.dataset.parts import Part, PartEntry, RejectsEntry
from mmprep.dataset.shards import size_fault
from mmprep.dataset.version import FILE_NAME, Layout, Version
from mmprep.errors import DatasetError

_MAPPED_TABLES, _READ_TABLES = 4096, 64  # how many stay open, as files that are mapped or as copies in memory
_LARGEST_COPY_BYTES = 256 << 20


class Catalog:
    """The tables of one version are opened when they are first asked for."""

    is_as_written = True  # If not, the version is of an earlier format, and is upgraded as it is read.

    def __init__(self, folder: Folder, version: Version) -> None:
        self.folder, self.version = folder, version
        self._checked: set[str] = set()
        self.table = lru_cache(_MAPPED_TABLES if folder.may_map else _READ_TABLES)(self._open_table)
        self.pack_list = lru_cache(self._pack_list)
        self.sample_order = lru_cache(self._sample_order)

    @cached_property
    def file_list(self) -> pa.Table:
        """The rows of `FILE_LIST`, sorted by name."""
        return self._list("files", FILE_LIST)

    @cached_property
    def files(self) -> dict[str, FileInfo]:
        """All the files of this version, but for its own in versions/."""
        names, sizes, checksums = self.file_list.to_pydict().values()
        files = dict(zip(names, map(FileInfo, sizes, checksums), strict=True))
        if not all(map(FILE_NAME.fullmatch, files)):
            raise DatasetError(f"{self.folder.path(self.version.name)} names files outside the dataset.")
        if own := self.version.tables.get("files"):  # The list cannot hold its own checksum.
            files[own] = FileInfo(self.version.size - sum(sizes), str(stated_checksum(own)))
        return files

    def info(self, name: str) -> FileInfo:
        names = self.file_list["name"]
        at = bisect_left(names, name, key=pa.StringScalar.as_py)
        if at == len(names) or names[at].as_py() != name or not FILE_NAME.fullmatch(name):
            raise self.damaged(name, "is named in the index, and not in the list of files")
        return FileInfo(self.file_list["bytes"][at].as_py(), self.file_list["checksum"][at].as_py())

    @cached_property
    def part_list(self) -> pa.Table:
        return self._list("parts", PART_LIST)

    @cached_property
    def parts(self) -> list[PartEntry]:
        return msgspec.convert(self.part_list.to_pylist(), list[PartEntry])

    @cached_property
    def rejects(self) -> list[RejectsEntry]:
        return msgspec.convert(self._list("rejects", REJECT_LIST).to_pylist(), list[RejectsEntry])

    def _pack_list(self, split: str) -> pa.Table:
        return self._list(f"packs/{split}", PACK_LIST)

    def _sample_order(self, split: str) -> pa.Table:
        return self._list(f"order/{split}", SAMPLE_ORDER)

    def table_of_part(self, part: int, title: str) -> IndexTable:
        """Return the "samples", the "packs" or the "media" of a part."""
        return self.table(self.part_list[title][part].as_py())

    def part(self, entry: PartEntry) -> Part:
        tables = ((entry.samples, SAMPLES), (entry.packs, PACKS), (entry.media, MEDIA))
        return Part(entry.split, *(self.whole(name, schema.names) for name, schema in tables))

    def whole(self, name: str, columns: Sequence[str]) -> pa.Table:
        """Return some columns of a file that matches its checksum. It is mapped only as long as they are held."""
        return self._open_table(name, is_checked=True).select(columns)

    def each_samples(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield some columns of the samples of both splits, part by part."""
        return (self.whole(entry.samples, columns) for entry in self.parts)

    def each_media(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield some columns of each table of media. An item stands in that of every part which uses it."""
        return (self.whole(name, columns) for name in dict.fromkeys(entry.media for entry in self.parts))

    def each_rejects(self, columns: Sequence[str] = REJECTS.names) -> Iterator[pa.Table]:
        return (self.whole(entry.rejects, columns) for entry in self.rejects)

    def damaged(self, name: str, fault: str) -> DatasetError:
        return DatasetError(f"{self.folder.path(name)} {fault}. Run `mmprep pack` again to make it anew.")

    def _list(self, title: str, schema: pa.Schema) -> pa.Table:
        return self.whole(self.version.tables[title], schema.names)

    def _open_table(self, name: str, *, is_checked: bool = False) -> IndexTable:
        info = None if name == self.version.tables.get("files") else self.info(name)
        try:
            is_mapped = self.folder.may_map or (info is not None and info.bytes > _LARGEST_COPY_BYTES)
            data = self.folder.map(name) if is_mapped else pa.py_buffer(self.folder.read(name))
            if fault := info and size_fault(len(data), info):
                raise self.damaged(name, fault)
            if is_checked and name not in self._checked:
                if checksum(data) != stated_checksum(name):
                    raise self.damaged(name, "is damaged: its checksum is wrong")
                self._checked.add(name)
            return self._as_table(name, data)
        except FileNotFoundError:
            raise self.damaged(name, "is missing") from None
        except pa.ArrowException as error:
            raise self.damaged(name, f"is damaged ({error})") from error

    def _as_table(self, name: str, data: pa.Buffer) -> IndexTable:
        return IndexTable(data)


@dataclass
class Lists:
    """These make the catalog of a new version."""

    parts: list[PartEntry]
    rejects: list[RejectsEntry]
    pack_lists: dict[str, pa.Table]  # by split
    sample_orders: dict[str, pa.Table]
    files: dict[str, FileInfo]  # the shards, the parts' tables and the tokenizer

    def fingerprint(self, layout: Layout) -> str:
        digests = [part.digest for part in self.parts], summed(each.digest for each in self.rejects)
        numbering = [self.pack_lists[split].select(["part", "row"]) for split in SPLITS]
        numbering += [self.sample_orders[split] for split in SPLITS]
        return key_of(digests, list(map(table_digest, numbering)), layout).hex()

    def write(self, folder: Folder) -> tuple[dict[str, str], int]:
        """Return what the version's file says of them: its `tables`, and its `bytes`."""
        lists = {
            "parts": table_of(msgspec.to_builtins(self.parts), PART_LIST),
            "rejects": table_of(msgspec.to_builtins(self.rejects), REJECT_LIST),
            **{f"packs/{split}": self.pack_lists[split].cast(PACK_LIST) for split in SPLITS},
            **{f"order/{split}": self.sample_orders[split].cast(SAMPLE_ORDER) for split in SPLITS},
        }
        files = dict(self.files)
        tables = {title: write_index(folder, "list", table, files) for title, table in lists.items()}
        tables["files"] = write_index(folder, "list", file_list_of(files), files)
        return tables, sum(info.bytes for info in files.values())


def file_list_of(files: dict[str, FileInfo]) -> pa.Table:
    """Return the rows of `FILE_LIST`, sorted by name."""
    return table_of([{"name": name, **msgspec.structs.asdict(files[name])} for name in sorted(files)], FILE_LIST)
