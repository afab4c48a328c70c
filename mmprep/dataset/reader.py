"""A version of a dataset is opened here, and its tables, tokens and media are read."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from threading import Lock
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as compute

from mmprep.common.arrays import to_numpy
from mmprep.config.recipe import Recipe
from mmprep.dataset.catalog import Catalog
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import REJECTS, SPLITS, FileInfo, Tensor
from mmprep.dataset.remote import RemoteFolder
from mmprep.dataset.shard_reader import NOTHING_FETCHED, Fetched, PackTokens, ShardReader
from mmprep.dataset.shards import size_fault, type_of_item
from mmprep.dataset.tables import ItemTable, JoinedTable, SplitTables
from mmprep.dataset.upgrade import open_catalog
from mmprep.dataset.version import Version, load_version
from mmprep.errors import DatasetError, UsageError
from mmprep.io.copies import LocalCopies, loader_copies
from mmprep.io.locations import HTTP, checked_argument, is_local, scheme_of
from mmprep.io.secrets import redacted
from mmprep.media.types import Plan, decode_plan
from mmprep.models.base import Family
from mmprep.models.registry import family_from_settings
from mmprep.tasks.base import Task
from mmprep.tasks.registry import TASKS

T = TypeVar("T")

_SIZES_CHECKED = 4096  # as a dataset is opened. Each other shard is checked when it is first read.


class Run(NamedTuple):
    """These samples follow one another in one pack."""

    pack: PackTokens
    first_token: int  # within the pack
    lengths: np.ndarray
    items: list[list[int]]  # of each sample, as rows of `Reader.items`
    details: pa.ChunkedArray

    @property
    def all_items(self) -> list[int]:
        return [item for own in self.items for item in own]


class _Opened:
    """This is a version in one set of files. Compaction gives it another."""

    def __init__(self, folder: Folder, version: Version) -> None:
        self.catalog = open_catalog(folder, version)
        self.items, self.shards = ItemTable(self.catalog), ShardReader(self.catalog)
        self.splits = {split: SplitTables(self.catalog, self.items, split) for split in SPLITS}

    def run(self, part: int, pack_row: int, sample_row: int | None = None) -> Run:
        """Return the samples of a part's pack, or one of them."""
        (pack,) = self.catalog.table_of_part(part, "packs").row(pack_row, _PACK_COLUMNS).to_pylist()
        samples = self.catalog.table_of_part(part, "samples")
        rows = samples.take(pack["samples"] if sample_row is None else [pack["samples"][0], sample_row], _RUN_COLUMNS)
        start, rows = rows["token_start"][0].as_py(), rows if sample_row is None else rows.slice(1)
        first_item = int(self.items.first_of_part[part])
        return Run(
            PackTokens(pack["shard"], start, start + pack["tokens"], pack["checksum"]),
            first_token=rows["token_start"][0].as_py() - start,
            lengths=to_numpy(rows["length"]).astype(np.int64),
            items=[[first_item + item for item in own] for own in rows["media"].to_pylist()],
            details=rows["details"],
        )

    def item(self, number: int) -> tuple[Plan, list[Tensor]]:
        plan, tensors = self.items.row(number, ["plan", "tensors"])
        return decode_plan(plan), [Tensor(**tensor) for tensor in tensors]


_PACK_COLUMNS = ("samples", "shard", "tokens", "checksum")
_RUN_COLUMNS = ("token_start", "length", "media", "details")


class Reader:
    """An opened version of a dataset. It stays on that version, whatever is published later. Threads may share it."""

    def __init__(self, folder: Folder, fingerprint: str | None = None) -> None:
        self.folder, self.is_remote = folder, isinstance(folder, RemoteFolder)
        self.location, self._reopening = folder.location, (os.getpid(), Lock())
        version = load_version(folder, fingerprint)
        try:
            self._opened = _Opened(folder, version)
        except DatasetError:  # A compaction may have come between the version's file and its lists.
            self._opened = _Opened(folder, load_version(folder, fingerprint))

    @property
    def catalog(self) -> Catalog:
        return self._opened.catalog

    @property
    def version(self) -> Version:
        return self.catalog.version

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
    def items(self) -> ItemTable:
        return self._opened.items

    def distinct_items(self, columns: Sequence[str]) -> pa.Table:
        """Return some columns of the stored media, with one row for each item."""
        return self.items.select(columns).take(self.items.distinct[0])

    def has_kind(self, kind: str) -> bool:
        """Say whether any item is of this kind. The search ends at the first part that has one."""
        return any(kind in table["kind"].unique().to_pylist() for table in self.catalog.each_media(["kind"]))

    @cached_property
    def rejects(self) -> pa.Table:
        return pa.concat_tables(list(self.catalog.each_rejects()) or [REJECTS.empty_table()])

    def samples(self, split: str) -> JoinedTable:
        return self._opened.splits[split].samples

    def packs(self, split: str) -> JoinedTable:
        return self._opened.splits[split].packs

    def tokenizer_json(self) -> bytes:
        """Return the tokenizer that made the ids. The task must be one that has tokens."""
        assert self.version.model.tokenizer is not None
        return self.folder.read(self.version.model.tokenizer)

    def following(self, read: Callable[[], T]) -> T:
        """Return what `read` does. If a file has gone meanwhile, open this version again, and read once more.

        Compaction moves items to new shards, and rewrites the version to say where. Rows keep their numbers.
        """
        while True:
            opened = self._opened
            try:
                return read()
            except DatasetError:
                if self._reopening[0] != os.getpid():  # A fork may have copied a lock that was held.
                    self._reopening = os.getpid(), Lock()
                with self._reopening[1]:
                    if self._opened is opened and not self._reopen():
                        raise

    def _reopen(self) -> bool:
        version = load_version(self.folder, self.version.fingerprint)
        if version.tables == self.version.tables:
            return False
        self._opened = _Opened(self.folder, version)
        return True

    def check_sizes(self) -> None:
        """Raise `DatasetError` if a shard is missing or has the wrong size. Of very many, some are looked at."""

        def check() -> None:
            files = self.catalog.file_list
            files = files.filter(compute.ends_with(files["name"], ".safetensors"))
            chosen = np.linspace(0, len(files) - 1, min(len(files), _SIZES_CHECKED), dtype=int)
            for name, size, checksum in zip(*files.take(chosen).to_pydict().values(), strict=True):
                if fault := size_fault(self.folder.size(name), FileInfo(size, checksum)):
                    raise self.catalog.damaged(name, fault)

        self.following(check) if self.folder.exists(self.version.name) else check()

    def pack_run(self, split: str, pack: int) -> Run:
        return self.following(lambda: self._opened.run(*self.packs(split).locate(pack)))

    def sample_run(self, split: str, sample: int) -> Run:
        def read() -> Run:
            part, row = self.samples(split).locate(sample)
            pack_row = self.catalog.table_of_part(part, "samples").row(row, ["pack"])["pack"][0].as_py()
            return self._opened.run(part, pack_row, row)

        return self.following(read)

    def stored_tensors(self, items: Sequence[int]) -> list[Tensor]:
        """Return where the tensors of some items lie."""
        return self.following(lambda: [tensor for number in items for tensor in self._opened.item(number)[1]])

    def fetch(self, packs: Sequence[PackTokens], items: Sequence[int]) -> Fetched:
        """Fetch together what `tokens` and `media` would fetch one by one. A local dataset needs nothing."""
        if not self.is_remote:
            return NOTHING_FETCHED
        return self.following(lambda: self._opened.shards.fetch(packs, self.stored_tensors(items)))

    def tokens(self, run: Run, fetched: Fetched = NOTHING_FETCHED) -> dict[str, np.ndarray]:
        """Return `input_ids`, `token_flags` and whatever else the samples have for each token."""
        span = slice(run.first_token, run.first_token + int(run.lengths.sum()))
        return {name: values[span] for name, values in self.pack_tokens(run.pack, fetched).items()}

    def pack_tokens(self, pack: PackTokens, fetched: Fetched = NOTHING_FETCHED) -> dict[str, np.ndarray]:
        return self.following(lambda: self._opened.shards.tokens(pack, fetched))

    def tensors(
        self, number: int, *, for_model: bool = False, fetched: Fetched = NOTHING_FETCHED
    ) -> tuple[Plan, dict[str, np.ndarray]]:
        """Return an item's plan, and its tensors by name, each in its own type. A raw one is a read-only view."""

        def read() -> tuple[Plan, dict[str, np.ndarray]]:
            plan, tensors = self._opened.item(number)
            found = {}
            for tensor in tensors:
                codec, stored = CODECS[tensor.encoding], self._opened.shards.stored(tensor, fetched)
                data = (codec.decode_for_model if for_model else codec.decode)(stored, tuple(tensor.shape))
                found[tensor.name] = _widened(data) if tensor.dtype == "BF16" else data
            return plan, found

        return self.following(read)

    def media(
        self, number: int, *, for_model: bool = False, fetched: Fetched = NOTHING_FETCHED
    ) -> tuple[Plan, np.ndarray]:
        """Return an item's pixels, or its waveform as float32.

        Of an item that a processor has made, that is a preview, unless it is asked for `for_model`. Of one that an
        encoder has made, it is the codes, the latents or the embeddings.
        """
        plan, tensors = self.tensors(number, for_model=for_model, fetched=fetched)
        data = tensors[plan.encoded.name if plan.encoded else type_of_item(plan, 0)[0]]
        return plan, data / np.float32(32768) if plan.kind == "audio" and data.dtype == np.int16 else data


def _widened(bits: np.ndarray) -> np.ndarray:
    """NumPy has no bfloat16, which is the upper half of a float32."""
    return (bits.astype(np.uint32) << 16).view(np.float32)


def open_folder(location: str | os.PathLike[str], cache: LocalCopies | None = None) -> Folder:
    location = checked_argument(os.fspath(location))
    if scheme_of(location) in HTTP:
        raise UsageError(f"{redacted(location)}: a dataset lies in a folder or in object storage, not behind http(s).")
    return Folder(location) if is_local(location) else RemoteFolder(location, cache or loader_copies())


def warning_examples(catalog: Catalog) -> dict[str, str]:
    """Return, by code, the place of an early sample that has it, and what happened to that."""
    left = list(catalog.version.counts["warnings"])
    examples: dict[str, str] = {}
    for table in catalog.each_samples(["warnings", "source", "line"]) if left else ():
        for batch in table.to_batches():
            notes = batch["warnings"].flatten()
            for code in list(left):
                if (at := compute.index(compute.starts_with(notes, f"{code}:"), True).as_py()) >= 0:
                    row = compute.list_parent_indices(batch["warnings"])[at].as_py()
                    place = f"{batch['source'][row]}:{batch['line'][row]}"
                    examples[code] = place + notes[at].as_py().removeprefix(code)
                    left.remove(code)
        if not left:
            break
    return examples
