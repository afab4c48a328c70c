"""A version of a dataset is opened here, and its tables, tokens and media are read."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as compute

from mmprep.config.recipe import Recipe
from mmprep.dataset.codecs.base import StoredItem
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import BATCH_ROWS, index_batches
from mmprep.dataset.remote import Download, RemoteFolder
from mmprep.dataset.shards import HEAD_BYTES, TensorInfo, parse_header, shard_fault, size_fault
from mmprep.dataset.version import SPLITS, Version, load_version
from mmprep.errors import DatasetError, UsageError
from mmprep.io.copies import LocalCopies, loader_copies
from mmprep.io.locations import HTTP, checked_argument, is_local, redacted, scheme_of
from mmprep.io.objects import ShardRange
from mmprep.media.types import Plan, decode_plan
from mmprep.models.base import Family
from mmprep.models.registry import family_from_settings
from mmprep.tasks.base import Task
from mmprep.tasks.registry import TASKS

MAPPED_SHARDS = 256
_REMOTE_SHARDS = 32_768  # Each takes a kilobyte to remember, and a request to check again.
_MEDIA_COLUMNS = ("plan", "shard", "offset", "nbytes", "encoding", "frame_ends")

Fetched = Mapping[ShardRange, bytes | memoryview]
NOTHING_FETCHED: Fetched = MappingProxyType({})


class TokenRange(NamedTuple):
    shard: str
    start: int
    stop: int


class IndexTable:
    """One memory-mapped index file. Opening it reads only its footer."""

    def __init__(self, data: pa.Buffer) -> None:
        self._file = pa.ipc.open_file(data)
        self._batch = lru_cache(4096)(self._file.get_batch)
        self.columns: list[str] = self._file.schema.names  # An earlier release wrote fewer.
        count = self._file.num_record_batches
        self.rows = count and (count - 1) * BATCH_ROWS + len(self._batch(count - 1))

    @cached_property
    def table(self) -> pa.Table:
        return self._file.read_all()

    def row(self, number: int, columns: Sequence[str]) -> list[Any]:
        batch = self._batch(number // BATCH_ROWS)
        return [batch.column(name)[number % BATCH_ROWS].as_py() for name in columns]


class Reader:
    """An opened version of a dataset. It stays on that version, whatever is published later."""

    def __init__(self, folder: Folder, fingerprint: str | None = None) -> None:
        self.folder, self.is_remote = folder, isinstance(folder, RemoteFolder)
        self.location = folder.location
        self._open(load_version(folder, fingerprint))

    @cached_property
    def recipe(self) -> Recipe:
        """Earlier releases stored defaults for the composed family in every recipe, which only it may have now."""
        stored = self.version.recipe
        return msgspec.convert(stored if stored["composed"]["tokenizer"] else stored | {"composed": {}}, Recipe)

    @cached_property
    def family(self) -> Family:
        return family_from_settings(self.version.layout.family)

    @property
    def task(self) -> Task:
        return TASKS[self.version.layout.task]

    @property
    def items(self) -> IndexTable:
        """The table of stored media."""
        return self._tables["media"]

    @property
    def rejects(self) -> IndexTable:
        return self._tables["rejects"]

    def samples(self, split: str) -> IndexTable:
        return self._tables[f"samples/{split}"]

    def packs(self, split: str) -> IndexTable:
        return self._tables[f"packs/{split}"]

    def tokenizer_json(self) -> bytes:
        """Return the tokenizer that made the ids. The task must be one that has tokens."""
        assert self.version.model.tokenizer is not None
        return self.folder.read(self.version.model.tokenizer)

    def _open(self, version: Version) -> None:
        self.version = version
        self._tables = {title: self._table(name) for title, name in version.tables.items()}
        self._shard = lru_cache(_REMOTE_SHARDS if self.is_remote else MAPPED_SHARDS)(self._checked)
        self._tensors = lru_cache(MAPPED_SHARDS)(self._pack_header)

    def check_shard_sizes(self) -> None:
        """Raise `DatasetError` if a shard is missing or has the wrong size. This opens none of them."""
        for name, info in self.version.files.items():
            if name.endswith(".safetensors") and (fault := size_fault(self.folder.size(name), info)):
                if not (self.folder.exists(self.version.name) and self._follow_compaction()):
                    raise self._damaged(name, fault)
                return self.check_shard_sizes()

    def _follow_compaction(self) -> bool:
        """Open this version again if its files have changed, and return whether they have.

        Compaction moves items to new shards, and rewrites the version to say where. Rows keep their numbers.
        """
        moved = load_version(self.folder, self.version.fingerprint)
        if moved.files == self.version.files:
            return False
        self._open(moved)
        return True

    def _damaged(self, name: str, fault: str) -> DatasetError:
        return DatasetError(f"{self.folder.path(name)} {fault}. Run `mmprep pack` again to make it anew.")

    def _checked(self, name: str) -> Any:
        if name not in self.version.files:
            raise self._damaged(name, "is named in the index, and not in dataset.json")
        try:
            data = self.folder.map(name)
        except FileNotFoundError:
            raise self._damaged(name, "is missing") from None
        head = bytes(data[:HEAD_BYTES])
        if fault := shard_fault(name, size=len(data), head=head, expected=self.version.files[name]):
            raise self._damaged(name, fault)
        return data

    def _table(self, name: str) -> IndexTable:
        try:
            return IndexTable(self._checked(name))
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(name, f"is damaged ({error})") from error

    def _bytes(self, name: str, offset: int, size: int, fetched: Fetched = NOTHING_FETCHED) -> np.ndarray:
        if fetched and (data := fetched.get(ShardRange(name, offset, size))) is not None:
            return np.frombuffer(data, np.uint8)
        return np.frombuffer(self._shard(name)[offset : offset + size], np.uint8)

    def _pack_header(self, name: str) -> dict[str, TensorInfo]:
        try:
            return parse_header(partial(self._bytes, name))
        except ValueError as error:
            raise self._damaged(name, "has a damaged header") from error

    def _token_ranges(self, shard: str, start: int, stop: int) -> dict[str, ShardRange]:
        ranges = {}
        for name, tensor in self._tensors(shard).items():
            if name != "sample_offsets":
                token_bytes = tensor.numpy_dtype.itemsize * math.prod(tensor.shape[1:])
                ranges[name] = ShardRange(shard, tensor.offset + start * token_bytes, (stop - start) * token_bytes)
        return ranges

    def item_ranges(self, items: Sequence[int]) -> list[ShardRange]:
        """Return where these rows of the media table lie."""
        return [ShardRange(*self.items.row(number, ("shard", "offset", "nbytes"))) for number in items]

    def fetch(self, tokens: Sequence[TokenRange], items: Sequence[int]) -> Fetched:
        """Fetch together what `tokens` and `media` would fetch one by one. A local dataset needs nothing."""
        if not isinstance(self.folder, RemoteFolder):
            return NOTHING_FETCHED
        download, item_ranges = Download(self.folder), self.item_ranges(items)
        shards = dict.fromkeys(shard for shard, *_ in (*tokens, *item_ranges))
        checks = {name: download.pool.submit(self._shard, name) for name in shards}
        try:
            download.start(item_ranges)
            for each in tokens:
                checks[each.shard].result()  # It brings the header, which says where the tokens lie.
            download.start(wanted for each in tokens for wanted in self._token_ranges(*each).values())
            for check in checks.values():
                check.result()
            return download.finish()
        except (DatasetError, FileNotFoundError):
            return NOTHING_FETCHED  # Reading one by one then follows a compaction, or names the damage.
        finally:
            download.cancel()

    def tokens(self, shard: str, start: int, stop: int, fetched: Fetched = NOTHING_FETCHED) -> dict[str, np.ndarray]:
        """Return `input_ids`, `token_flags` and, where the model has them, `positions` [tokens, rows]."""
        tensors, found = self._tensors(shard), {}
        for name, wanted in self._token_ranges(shard, start, stop).items():
            data = self._bytes(shard, wanted.offset, wanted.size, fetched).view(tensors[name].numpy_dtype)
            found[name] = data.reshape(-1, *tensors[name].shape[1:])
        return found

    def media(
        self, number: int, *, for_model: bool = False, fetched: Fetched = NOTHING_FETCHED
    ) -> tuple[Plan, np.ndarray]:
        """Return a row of the media table. Raw pixels are a read-only view of their shard; audio is float32.

        Of an item that a processor has made, that is a preview, unless it is asked for `for_model`.
        """
        plan_json, shard, offset, nbytes, encoding, frame_ends = self.items.row(number, _MEDIA_COLUMNS)
        try:
            stored = self._bytes(shard, offset, nbytes, fetched)
        except (DatasetError, FileNotFoundError):
            if not self._follow_compaction():
                raise
            return self.media(number, for_model=for_model)
        plan = decode_plan(plan_json)
        decode = CODECS[encoding].decode_for_model if for_model else CODECS[encoding].decode
        data = decode(StoredItem(stored, frame_ends), plan.shape)
        return plan, data / np.float32(32768) if data.dtype == np.int16 else data


def open_folder(location: str | os.PathLike[str], cache: LocalCopies | None = None) -> Folder:
    location = checked_argument(os.fspath(location))
    if scheme_of(location) in HTTP:
        raise UsageError(f"{redacted(location)}: a dataset lies in a folder or in object storage, not behind http(s).")
    return Folder(location) if is_local(location) else RemoteFolder(location, cache or loader_copies())


def warning_examples(folder: Folder, version: Version) -> dict[str, str]:
    """Return, by code, the first sample's place and what happened to it."""
    left = list(version.counts["warnings"])
    examples: dict[str, str] = {}
    for split in SPLITS if left else ():
        for batch in index_batches(folder, version.samples_file(split)):
            if not left:
                return examples
            notes = batch["warnings"].flatten()
            for code in list(left):
                if (at := compute.index(compute.starts_with(notes, f"{code}:"), True).as_py()) >= 0:
                    row = compute.list_parent_indices(batch["warnings"])[at].as_py()
                    examples[code] = (
                        f"{batch['source'][row]}:{batch['line'][row]}{notes[at].as_py().removeprefix(code)}"
                    )
                    left.remove(code)
    return examples
