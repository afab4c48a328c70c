"""An archive's index is a table of its members, sorted by name, which takes about 40 bytes and the name for each."""

from bisect import bisect_left
from functools import lru_cache
from itertools import islice
from typing import Any

import pyarrow as pa

from mmprep.io import locations
from mmprep.io.containers.archives import list_archive
from mmprep.io.types import Archive, ArchiveMember, Storage

_SCHEMA = pa.schema(
    {
        "name": pa.large_binary(),
        "storage": pa.int8(),
        "offset": pa.int64(),
        "size": pa.int64(),
        "stored_size": pa.int64(),
        "crc": pa.uint32(),
        "target": pa.binary(),
    }
)
_BATCH_ROWS = 20_000
_MOST_LINKS = 8  # in a chain


def index_table(archive: Archive) -> pa.Table:
    """List the archive. Members of one name keep their order."""
    members, batches = list_archive(archive), []
    while batch := list(islice(members, _BATCH_ROWS)):
        batches.append(pa.record_batch(list(map(list, zip(*batch, strict=True))), schema=_SCHEMA))
    return pa.Table.from_batches(batches, _SCHEMA).sort_by("name").combine_chunks()


class Index:
    """This looks members up in a table that `index_table` made, without turning it into Python objects."""

    def __init__(self, table: pa.Table) -> None:
        self._count, self._top = len(table), b""
        if not self._count:
            return
        columns = table.to_batches()[0]
        _, name_bounds, names = columns["name"].buffers()
        self._name_bounds, self._names = memoryview(name_bounds).cast("q"), memoryview(names)
        self._numbers: list[Any] = [memoryview(columns[name].to_numpy()) for name in _SCHEMA.names[1:6]]
        self._targets = columns["target"]
        if (first_named := self.lost.stop) < self._count:
            top, slash, _ = self.name(first_named).partition(b"/")
            self._top = top + slash if slash and self.name(self._count - 1).startswith(top + slash) else b""

    @property
    def lost(self) -> range:
        """These are the stretches of a tar whose header is damaged. They have no name, and so come first."""
        return self.numbers_of(b"")

    def __len__(self) -> int:
        return self._count

    def name(self, number: int) -> bytes:
        return self._names[self._name_bounds[number] : self._name_bounds[number + 1]].tobytes()

    def offset(self, number: int) -> int:
        """Return where the member itself lies, also if it is a link."""
        return self._numbers[1][number]

    def member(self, archive: Archive, number: int) -> ArchiveMember:
        """Return a member. A link has its own name and its target's bytes, if exactly one member is its target."""
        name = self.name(number)
        for _ in range(_MOST_LINKS):
            if self._numbers[0][number] != Storage.LINK:
                break
            if len(targets := self.numbers_of(self._targets[number].as_py())) != 1:
                break
            number = targets[0]
        storage, *numbers = (column[number] for column in self._numbers)
        return ArchiveMember(archive, name, Storage(storage), *numbers)

    def numbers_of(self, name: bytes) -> range:
        """Return the members of this name. An archive may have it more than once."""
        first = end = self._first_from(name)
        while end < self._count and self.name(end) == name:
            end += 1
        return range(first, end)

    def numbers_under(self, folder: bytes) -> range:
        """Return the members within a folder, at any depth."""
        return range(self._first_from(folder + b"/"), self._first_from(folder + b"0"))  # "0" follows "/".

    def readings(self, name: bytes) -> list[bytes]:
        """Return what a row's path may mean: itself, and then itself within the one folder that holds everything."""
        return [name, self._top + name] if self._top else [name]

    def _first_from(self, name: bytes) -> int:
        return bisect_left(range(self._count), name, key=self.name)


@lru_cache(64)
def stored_index(location: bytes) -> Index:
    """Open an index once in each process. Its file is named by its content, so it never changes."""
    place = locations.path_text(location)
    if locations.is_local(place):
        with pa.memory_map(location) as file:
            return Index(pa.ipc.open_file(file.read_buffer()).read_all())
    with locations.open_location(place) as stream:
        return Index(pa.ipc.open_file(stream.read()).read_all())
