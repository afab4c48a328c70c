"""The read stage takes manifests, and makes `Rows`: each row parsed, or rejected."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import xxhash

from mmprep.codes import LeftOut, Reason
from mmprep.common import json_values
from mmprep.common.arrays import KEY_DTYPE, is_among, table_of
from mmprep.common.hashing import key_of
from mmprep.common.reporter import Advance
from mmprep.common.units import size_text
from mmprep.dataset.erased import name_hash
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import write_table
from mmprep.errors import BuildError, RowError
from mmprep.executors.base import Executor, Job, Lost, usable_memory
from mmprep.executors.supervision import run_bisecting, run_or_stop
from mmprep.io.content import content_of
from mmprep.io.locations import parent_of, path_bytes, path_text, storable
from mmprep.io.secrets import redacted, sealed, without_secrets
from mmprep.io.types import ArchiveMember, Cell, MediaSource, SourceKind, TableValue
from mmprep.pipeline.stages.read_slices import Slicer
from mmprep.pipeline.stages.split_points import text_split_point, video_behind_frames
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import ALGORITHMS, Context
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.rows import KEPT_COLUMNS, ROWS, Rows, inline_files, with_file_refs
from mmprep.rows.dialects.registry import DIALECT_NAMES
from mmprep.rows.parsed import ParsedRow
from mmprep.rows.records import ArchiveRecord, Record, ValueRecord, row_hash
from mmprep.sources.discovery.media_beside import path_beside
from mmprep.sources.formats.base import SLICE_BYTES
from mmprep.sources.formats.table import close_table
from mmprep.sources.reading import SLICE_ROWS, ManifestSlice, SliceLost
from mmprep.sources.readings import TextUse, readings_of
from mmprep.sources.sources import Source, SourceFiles
from mmprep.tasks.parsing import account_for

_KEPT_ROW_BYTES = 1 << 20
_ESCAPE = re.compile(r"\\(?:(/)|.)")  # pandas and PHP escape every slash, which would hide a URL


class _Privacy(msgspec.Struct, frozen=True):
    """This keeps erased rows, and the secrets in URLs, out of the work files."""

    url_key: bytes | None
    erased_rows: bytes  # sorted hashes, end to end, which a job takes along for less than a set
    erased_ids: bytes

    @classmethod
    def of(cls, context: Context) -> "_Privacy":
        rows, ids = np.array(sorted(context.erased.rows), np.uint64), "".join(sorted(context.erased.ids))
        return cls(context.url_key, rows.tobytes(), bytes.fromhex(ids))

    def has_row(self, hash_of_row: int) -> bool:
        return bool(self.erased_rows) and _has(np.frombuffer(self.erased_rows, np.uint64), hash_of_row)

    def has_id(self, name: str) -> bool:
        return bool(self.erased_ids) and _has(np.frombuffer(self.erased_ids, KEY_DTYPE), bytes.fromhex(name_hash(name)))


def _has(sorted_values: np.ndarray, value: int | bytes) -> bool:
    return bool(is_among(np.array([value], sorted_values.dtype), sorted_values)[0])


class _Origin(msgspec.Struct, frozen=True):
    """This is where some rows are from, and all that their reading depends on beside their bytes."""

    manifest: str  # as the index names it
    folder: bytes  # of the manifest, which a worker on another machine could not work out
    is_validation: bool
    source: Source
    media_folder: bytes | None  # See `FoundManifest`.
    text_use: TextUse
    privacy: _Privacy


_Slices = list[tuple[ManifestSlice, _Origin]]  # those of one fragment


def read(context: Context, sources: list[SourceFiles], *, limit: int | None) -> Rows:
    """Read the first `limit` rows, or all. Slices that an earlier build has read are not parsed again."""
    manifests = [manifest.location for files in sources for manifest in files.manifests]
    text_use = TextUse.of(context.task.content_type, context.family.audio_window(), context.recipe.audio.sample_rate)
    with context.reporter.progress("Reading", None, "rows") as advance:
        slicer = Slicer(context, manifests, SLICE_ROWS, is_whole=limit is None)
        slicer.cut()
        while True:
            found = _read_all(
                context, slicer, _grouped(_slices(slicer, sources, text_use, _Privacy.of(context), limit)), advance
            )
            if not found.lost:
                break
            slicer.stream_instead(found.lost)
            advance(-found.rows)
        slicer.finish()
    if context.done.rows_read:
        context.executor.on_every_worker(close_table)  # Its pages would stay in memory beside those of the next stages.
    if not found.names:
        raise BuildError(f"{', '.join(manifests)}: there are no rows. Nothing was published.")
    for name in found.names.values():
        context.cache.keep([name, *inline_files(context.folder, name)])
    table = FragmentedTable(context.folder, [name for _, name in sorted(found.names.items())], ROWS, kept=KEPT_COLUMNS)
    return Rows(table, list(found.read_from), found.content.hexdigest())


@dataclass
class _Found:
    """This is the outcome of one pass over the manifests. It counts only if no manifest is `lost`."""

    names: dict[int, str] = field(default_factory=dict)  # of the fragments, by their number
    rows: int = 0
    read_from: dict[str, None] = field(default_factory=dict)
    content: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)
    lost: set[str] = field(default_factory=set)  # the manifests in which a slice was not found again


def _read_all(context: Context, slicer: Slicer, groups: Iterator[_Slices], advance: Advance) -> _Found:
    folder, cached, found = context.folder, context.cache.files_by_key(Namespace.ROWS), _Found()
    intact_inline = set(context.cache.files(Namespace.INLINE))

    def add(number: int, name: str, count: int) -> None:
        found.names[number] = name
        found.rows += count
        advance(count)

    def jobs() -> Iterator[Job]:
        for number, slices in enumerate(groups):
            manifests = dict.fromkeys(piece.manifest for piece, _ in slices)
            found.read_from |= manifests
            for piece, _ in slices:
                _make_room(context.executor, piece)
            digests = [(piece.input_name, piece.slice.digest, piece.slice.rows) for piece, _ in slices]
            origins = [origin for _, origin in slices]
            found.content.update(key_of(digests))
            key = key_of(ALGORITHMS["read"], DIALECT_NAMES, origins, digests, [piece.container for piece, _ in slices])
            name, count = cached.get(key), sum(piece.slice.rows for piece, _ in slices)
            # A transform may import or read anything, so it always runs. The same rows then get the same file.
            is_transformed = any(origin.source.transform for origin in origins)
            if name and not is_transformed and intact_inline.issuperset(inline_files(folder, name)):
                add(number, name, count)
            elif not found.lost & manifests.keys():
                try:
                    readable = [(slicer.readable(piece), origin) for piece, origin in slices]
                except SliceLost:
                    found.lost.update(manifests)
                else:
                    yield Job(_read_fragment, (folder, Namespace.ROWS.prefix(key), readable), label=(number, count))

    for job, name in _fragments(context.executor, jobs()):
        number, count = job.label
        if name is None:
            found.lost.update(piece.manifest for piece, _ in job.arguments[2])
        else:
            add(number, name, count)
            context.done.rows_read += count
    return found


def _make_room(executor: Executor, piece: ManifestSlice) -> None:
    """Use no more workers than can read this manifest side by side. The later stages read its media too."""
    needed = piece.slice.reader_bytes
    if needed and not executor.is_distributed:
        if needed > (memory := usable_memory()):
            raise BuildError(
                f"{piece.manifest}: its rows are stored in groups that take {size_text(needed)} to read, and this "
                f"machine has {size_text(memory)}. Write it again with a smaller row_group_size or writer_batch_size."
            )
        executor.workers = max(1, min(executor.workers, memory // 2 // needed))


def _fragments(executor: Executor, jobs: Iterable[Job]) -> Iterator[tuple[Job, str | None]]:
    """Yield each job with its fragment's name. Rows that kill their worker are found, and rejected unread."""
    lost = []
    for job, result in run_bisecting(executor, jobs, lambda _: []):
        if isinstance(result, Lost):
            lost.append(job)
        else:
            yield job, result
    for job in lost:
        folder, prefix, slices = job.arguments
        trial = Job(_try_rows, (slices, range(job.label[1])))
        outcomes = run_bisecting(executor, [trial], _halves)
        poison_rows = {done.arguments[1][0]: result.detail for done, result in outcomes if isinstance(result, Lost)}
        yield from run_or_stop(executor, [replace(job, arguments=(folder, prefix, slices, poison_rows))])


def _halves(trial: Job) -> list[Job]:
    slices, rows = trial.arguments
    middle = len(rows) // 2
    return [Job(_try_rows, (slices, half)) for half in (rows[:middle], rows[middle:])] if middle else []


def _slices(
    slicer: Slicer, sources: list[SourceFiles], text_use: TextUse, privacy: _Privacy, limit: int | None
) -> Iterator[tuple[ManifestSlice, _Origin]]:
    rows_left = limit
    for source, manifest in ((files.source, manifest) for files in sources for manifest in files.manifests):
        location, most_rows = manifest.location, min(SLICE_ROWS, rows_left or SLICE_ROWS)
        media_folder = path_bytes(manifest.media_folder) if manifest.media_folder and not source.media_roots else None
        is_validation = manifest.split == "validation"
        folder = path_bytes(parent_of(location))
        origin = _Origin(storable(location), folder, is_validation, source, media_folder, text_use, privacy)
        for piece in slicer.slices(location, most_rows):
            if rows_left is not None:
                if piece.slice.rows >= rows_left:
                    yield replace(piece, slice=replace(piece.slice, rows=rows_left)), origin
                    return
                rows_left -= piece.slice.rows
            yield piece, origin


def _grouped(slices: Iterator[tuple[ManifestSlice, _Origin]]) -> Iterator[_Slices]:
    """Join small slices, so that many small manifests do not make as many jobs and work files."""
    group: _Slices = []
    rows = size = 0
    for piece, origin in slices:
        if group and (rows + piece.slice.rows > SLICE_ROWS or size + piece.slice.nbytes > SLICE_BYTES):
            yield group
            group, rows, size = [], 0, 0
        group.append((piece, origin))
        rows += piece.slice.rows
        size += piece.slice.nbytes
    if group:
        yield group


# What follows runs in a worker.


@dataclass
class _Inline:
    """This says where a fragment's inline media is found again: at its address, or else in a copy."""

    addresses: dict[int, tuple[bytes, Cell]] = field(default_factory=dict)  # of the row that is being read
    members: dict[str, ArchiveMember] = field(default_factory=dict)  # likewise, if that row is in a tar
    copies: bytearray = field(default_factory=bytearray)

    def source(self, kind: SourceKind, data: bytes) -> MediaSource:
        if id(data) in self.addresses:
            return MediaSource(
                kind, table_value=TableValue(*self.addresses[id(data)], len(data), content_of(kind, data))
            )
        self.copies += data
        return MediaSource(kind, span=(len(self.copies) - len(data), len(data)))


def _records(slices: _Slices) -> Iterator[tuple[Record, _Origin]]:
    for piece, origin in slices:
        yield from ((record, origin) for record in piece.records())


def _try_rows(slices: _Slices, rows: range) -> None:
    with suppress(SliceLost):  # `_read_fragment` runs next, and reports it.
        for record, origin in islice(_records(slices), rows.start, rows.stop):
            _read_record(record, origin, _Inline())


def _read_fragment(
    folder: Folder, prefix: str, slices: _Slices, poison_rows: dict[int, str] | None = None
) -> str | None:
    """Write the rows and return their file's name, or None if a slice is lost.

    `poison_rows` says how some rows, by number, have ended a worker.
    """
    rows, inline = [], _Inline()
    try:
        for number, (record, origin) in enumerate(_records(slices)):
            if poison_rows and number in poison_rows:
                rows.append(_unread_row(record, origin, poison_rows[number]))
            else:
                rows += _read_record(record, origin, inline)
    except SliceLost:
        return None
    if poison_rows:
        prefix = (
            Namespace.ROWS.prefix()
        )  # With no key, the file is not reused, so the next build tries those rows again.
    sources = [row.pop("file_refs") for row in rows]
    return write_table(folder, prefix, with_file_refs(folder, table_of(rows, ROWS), sources, inline.copies))


def _identity(record: Record, origin: _Origin) -> dict[str, Any]:
    return {
        "id": f"{os.path.basename(origin.manifest)}:{record.line}",
        "source": origin.manifest,
        "source_name": origin.source.name,
        "line": record.line,
        "output": 0,
        "is_validation": int(origin.is_validation),
        "group": "",
        "unused_fields": [],
        "file_refs": [],
    }


def _unread_row(record: Record, origin: _Origin, ending: str) -> dict[str, Any]:
    message = (
        f"the worker died each time it read this row ({ending}). "
        "The next build tries again; shorten the row, or lower --workers if memory is short."
    )
    return _identity(record, origin) | {"row_hash": 0, "reason": Reason.WORKER_CRASH, "message": message}


def _read_record(record: Record, origin: _Origin, inline: _Inline) -> list[dict[str, Any]]:
    """Return a record's rows of the table `ROWS`, whose file references are still sources.

    A transform may make several.
    """
    inline.addresses = record.addresses if isinstance(record, ValueRecord) else {}
    inline.members = record.members if isinstance(record, ArchiveRecord) else {}
    columns: dict[str, Any] = _identity(record, origin) | {"row_hash": row_hash(record.text)}
    if origin.privacy.has_row(columns["row_hash"]):
        return [columns | {"reason": LeftOut.ERASED}]
    if not origin.source.is_in_share(record):
        if not origin.source.may_hold_out(record, is_in_validation_file=origin.is_validation):
            return [columns | {"reason": LeftOut.NOT_IN_SHARE}]
        columns["is_outside_share"] = 1
    columns["row"] = None if inline.addresses else _text_to_keep(record.text)  # Its text would be a copy of its media.
    try:
        readings = readings_of(record, origin.source.parse, origin.text_use)
        outputs = [row for reading in readings for row in origin.source.rows_of(reading)]
    except RowError as error:
        return [columns | {"reason": error.reason, "message": redacted(error.message)}]
    if len(outputs) > 1 and len(outputs) * len(record.text) > _KEPT_ROW_BYTES:  # Each of them would keep a copy of it.
        columns["row"] = None
    inline_bytes = len(inline.copies)
    rows = [columns | _parsed_columns(record, each, origin, inline) | {"output": n} for n, each in enumerate(outputs)]
    if any(origin.privacy.has_id(str(row["id"])) for row in rows):
        del inline.copies[inline_bytes:]
        return [columns | {"reason": LeftOut.ERASED, "row": None}]
    return rows or [columns | {"reason": LeftOut.FILTERED, "row": None}]


def _parsed_columns(written: Record, record: Record, origin: _Origin, inline: _Inline) -> dict[str, Any]:
    settings, group = origin.source.parse, None
    if origin.source.is_group_of(record):
        settings, group = msgspec.structs.replace(settings, group_by=None), origin.source.name
    account = account_for(record, settings)
    columns: dict[str, Any] = {"unused_fields": list(map(without_secrets, account.unused_fields))}
    if account.id:
        columns["id"] = without_secrets(account.id)
    if account.is_held_out:
        columns["is_validation"] = 1
    if account.error is not None:
        columns["reason"], columns["message"] = account.error.reason, redacted(account.error.message)
    elif account.parsed is not None:
        extras = json_values.dumps(account.extras)
        columns["group"], columns["extras"] = without_secrets(group or account.group), without_secrets(extras)
        if columns["extras"] != extras or (account.id and columns["id"] != account.id):
            account.parsed.assumed.append("a URL in the id or in an unused field held a secret, which was left out")
        columns["file_refs"] = _take_sources(account.parsed, origin, inline)
        if origin.source.is_split and not account.parsed.media:
            columns["split_point"] = text_split_point(written, record, settings.fields, account.parsed)
        elif origin.source.is_split and (with_video := video_behind_frames(record, settings, account.parsed)):
            columns["split_ref"] = len(columns["file_refs"])
            columns["file_refs"] += _take_sources(with_video, origin, inline)
        columns["assumed"], account.parsed.assumed = account.parsed.assumed, []
        columns["parsed"] = msgspec.msgpack.encode(account.parsed)
    return columns


def _text_to_keep(text: str) -> bytes | str | None:
    """Return a row's text for the rejects table, without credentials; None if it is large."""
    encoded = text.encode(errors="backslashreplace")
    if len(encoded) > _KEPT_ROW_BYTES:
        return None
    if b"://" in encoded or rb":\/\/" in encoded:
        return redacted(_ESCAPE.sub(lambda found: found[1] or found[0], encoded.decode()))
    return encoded


def _take_sources(parsed: ParsedRow[Any], origin: _Origin, inline: _Inline) -> list[MediaSource]:
    """Move the sources out of `parsed`. Inline media gets its place from `inline`, and a path gets its folder."""
    sources = []
    for number, ref in enumerate(parsed.media):
        for source in ref.sources:
            if source.path in inline.members:
                sources.append(MediaSource(source.kind, source.path, member=inline.members[source.path]))
            elif source.data is None:
                path = path_beside(path_text(origin.media_folder), source.path) if origin.media_folder else source.path
                path, roots = sealed(path, origin.privacy.url_key), origin.source.media_roots
                sources.append(msgspec.structs.replace(source, path=path, manifest_folder=origin.folder, roots=roots))
            else:
                sources.append(inline.source(source.kind, source.data))
        kinds_alone = tuple(MediaSource(source.kind) for source in ref.sources)
        parsed.media[number] = msgspec.structs.replace(ref, sources=kinds_alone)
    return sources
