"""The read stage makes the table of rows."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from mmprep.common.arrays import KEY, by_windows, constant, one_array
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import TEXT, with_column, write_bytes
from mmprep.io.types import MediaSource
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.fragments import FragmentedTable

_FILE_REF = pa.struct({"key": KEY, "source": pa.binary()})  # a `MediaSource`, and the hash of it
ROWS = pa.schema(
    {
        "id": TEXT,
        "source": TEXT,  # its manifest, as the user named it
        "source_name": TEXT,
        "line": pa.int64(),
        "output": pa.int32(),  # which of the rows that a transform made of that line it is
        "is_validation": pa.int8(),  # 1 if its source holds it out
        "is_outside_share": pa.int8(),  # 1 if its source's `fraction` leaves it out, unless it is held out
        "split_point": pa.float64(),  # of a row without media, if `split.validation` is set; see sides.py
        "split_ref": pa.int32(),  # of a row with media: which of its file references decides its side
        "row_hash": pa.uint64(),
        "row": TEXT,  # kept for the rejects table
        "group": TEXT,
        "extras": TEXT,
        "unused_fields": pa.list_(pa.string()),
        "assumed": pa.list_(pa.string()),
        "parsed": pa.large_binary(),
        "file_refs": pa.list_(_FILE_REF),
        "reason": pa.string(),  # set if the row is rejected, or left out
        "message": TEXT,
    }
)

KEPT_COLUMNS = ("output", "is_validation", "is_outside_share", "file_refs")


def with_file_refs(folder: Folder, rows: pa.Table, sources: list[list[MediaSource]], inline: bytearray) -> pa.Table:
    """Return a fragment with each row's sources. Its inline media goes to a file, which is named by its content."""
    name = write_bytes(folder, Namespace.INLINE.prefix(), inline, ".bin") if inline else ""

    def file_ref(source: MediaSource) -> dict[str, bytes]:
        encoded = msgspec.msgpack.encode(msgspec.structs.replace(source, path=name) if source.span else source)
        return {"key": xxhash.xxh3_128_digest(encoded), "source": encoded}

    rows = with_column(rows, "file_refs", [list(map(file_ref, own)) for own in sources])
    return rows.replace_schema_metadata({"inline": name} if name else {})


def inline_files(folder: Folder, fragment: str) -> list[str]:
    """Return the file with a fragment's inline media, which its schema's metadata names, if it has any."""
    metadata = pa.ipc.open_file(folder.map(fragment)).schema.metadata or {}
    return [name.decode() for name in metadata.values()]


class Coded(NamedTuple):
    """A column of text with few distinct values."""

    values: list[str]  # in order of appearance
    number_of_row: np.ndarray


@dataclass(frozen=True)
class _Survey:
    coded: dict[str, Coded]
    tallies: dict[str, Counter[str]]


@dataclass(frozen=True)
class Rows:
    """Every row of every manifest stands here, in order. A worker wrote each fragment."""

    table: FragmentedTable
    manifests: list[str]  # those that rows were read from
    content_hash: str

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def file_refs(self) -> FragmentedTable:
        """These are the media files that the rows name, one row after another, with repeats."""
        return self.table.elements("file_refs")

    @cached_property
    def manifest_rows(self) -> int:
        """This is the number of rows in the manifests. A transform may have made several of one."""
        return int((self.table.column("output") == 0).sum())

    @cached_property
    def is_validation(self) -> np.ndarray:
        """This says of each row whether its source holds it out."""
        return by_windows(np.copy, self.table.column("is_validation"), dtype=bool)

    def coded(self, column: str) -> Coded:
        """Return the column `group` or `source_name`."""
        return self._survey.coded[column]

    def tally(self, column: str) -> Counter[str]:
        """Return how often each value stands in the lists of the column `unused_fields` or `assumed`."""
        return self._survey.tallies[column]

    @cached_property
    def _survey(self) -> _Survey:
        """All the text that the driver needs of the rows is read in one pass."""
        number_of_value: dict[str, dict[str, int]] = {"group": {}, "source_name": {}}
        numbers = {column: np.zeros(len(self), np.uint8) for column in number_of_value}
        tallies: dict[str, Counter[str]] = {"unused_fields": Counter(), "assumed": Counter()}
        for number, fragment in enumerate(self.table):
            for column, known in number_of_value.items():
                coded = one_array(fragment[column]).dictionary_encode()
                own = [known.setdefault(value, len(known)) for value in coded.dictionary.to_pylist()]
                if len(known) > np.iinfo(numbers[column].dtype).max:
                    numbers[column] = numbers[column].astype(np.int32)
                if any(own):
                    numbers[column][self.table.span(number)] = np.array(own)[coded.indices.to_numpy()]
            for column, counts in tallies.items():
                if len(listed := one_array(fragment[column]).flatten()):
                    counts.update({each["values"]: each["counts"] for each in listed.value_counts().to_pylist()})
        numbers |= {name: constant(0, len(self), np.uint8) for name, known in number_of_value.items() if len(known) < 2}
        return _Survey({name: Coded(list(known), numbers[name]) for name, known in number_of_value.items()}, tallies)

    def place(self, row: int) -> str:
        """Return a row's file and line, as messages give them."""
        (found,) = self.table.take(np.array([row]), ["source", "line"]).to_pylist()
        return f"{found['source']}:{found['line']}"


_MOST_KEYS = 200  # Rows may have keys of their own, such as ids, and dataset.json must stay small.


def unused_fields(rows: Rows) -> dict[str, int]:
    """Return the most common unused keys, dotted, each with its number of rows. A row lists each key once."""
    return _tally(rows, "unused_fields")


def assumptions(rows: Rows) -> dict[str, int]:
    """Return what was supplied or taken for granted as rows were parsed, each with its number of rows."""
    return _tally(rows, "assumed")


def _tally(rows: Rows, column: str) -> dict[str, int]:
    by_count_then_name = sorted(rows.tally(column).items(), key=lambda item: (-item[1], item[0]))
    return dict(by_count_then_name[:_MOST_KEYS])
