"""The read stage takes manifests, and makes `Rows`: each row parsed, or rejected."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import msgspec
import pyarrow as pa
import xxhash

from mmprep import jsonvalues
from mmprep.codes import Reason
from mmprep.errors import BuildError
from mmprep.executors.base import Executor, Job, Lost
from mmprep.executors.supervision import run_bisecting, run_or_stop
from mmprep.hashing import key_of
from mmprep.inputs.base import SLICE_BYTES
from mmprep.inputs.reading import SLICE_ROWS, ManifestSlice, slices_of
from mmprep.inputs.records import Record, ValueRecord, row_hash
from mmprep.locations import is_local, parent_of, path_bytes, redacted, storable
from mmprep.manifest.parsed import ParsedRow
from mmprep.manifest.settings import ParseSettings
from mmprep.media.members import content_of
from mmprep.media.types import Address, MediaSource, Member, SourceKind
from mmprep.store.cache import Memo
from mmprep.store.folder import Folder
from mmprep.store.tables import FragmentedTable, is_intact, table_of, write_bytes, write_table
from mmprep.tasks.parsing import account_for
from mmprep.work.context import ALGORITHMS, Context
from mmprep.work.rows import ROWS, Rows

_KEPT_ROW_BYTES = 1 << 20
_ESCAPE = re.compile(r"\\(?:(/)|.)")  # pandas and PHP escape every slash, which would hide a URL

# A fragment's slices, each with the folder of its manifest, which a worker on another machine could not work out.
_Slices = list[tuple[ManifestSlice, bytes]]


def read(context: Context, manifests: list[str], *, limit: int | None) -> Rows:
    """Read the first `limit` rows, or all. Slices that an earlier build has read are not parsed again."""
    folder, memo, settings = context.folder, Memo(context.folder, "rows"), ParseSettings.of(context.recipe)
    names: dict[int, str] = {}
    read_from: dict[str, None] = {}
    content = xxhash.xxh3_128()
    unseen = _unseen_by_workers(context, manifests)

    def jobs() -> Iterator[Job]:
        for number, slices in enumerate(_grouped(_slices(manifests, limit, unseen))):
            read_from.update((piece.manifest, None) for piece, _ in slices)
            stamps = [(piece.input_name, piece.slice.stamp, piece.slice.rows) for piece, _ in slices]
            places = [(storable(piece.manifest), manifest_folder) for piece, manifest_folder in slices]
            content.update(key_of(stamps))
            key = key_of(ALGORITHMS["read"], settings, places, stamps, [piece.container for piece, _ in slices])
            name, count = memo.get(key), sum(piece.slice.rows for piece, _ in slices)
            if name and all(is_intact(folder, inline) for inline in _inline_files(folder, name)):
                names[number] = name
                advance(count)
            else:
                yield Job(_read_fragment, (folder, memo.prefix(key), settings, slices), label=(number, count))

    with context.reporter.progress("Reading", None, "rows") as advance:
        for job, name in _fragments(context.executor, jobs()):
            number, count = job.label
            names[number] = name
            context.done.rows_read += count
            advance(count)
    if not names:
        raise BuildError(f"{', '.join(manifests)}: there are no rows. Nothing was published.")
    for name in names.values():
        context.used_files.update([name, *_inline_files(folder, name)])
    table = FragmentedTable(folder, [names[number] for number in sorted(names)], ROWS)
    return Rows(table, list(read_from), content.hexdigest())


def _fragments(executor: Executor, jobs: Iterable[Job]) -> Iterator[tuple[Job, str]]:
    """Yield each job with its fragment's name. Rows that kill their worker are found, and rejected unread."""
    lost = []
    for job, result in run_bisecting(executor, jobs, lambda _: []):
        if isinstance(result, Lost):
            lost.append(job)
        else:
            yield job, result
    for job in lost:
        folder, prefix, settings, slices = job.arguments
        trial = Job(_try_rows, (settings, slices, range(job.label[1])))
        outcomes = run_bisecting(executor, [trial], _halves)
        killers = {done.arguments[2][0]: result.detail for done, result in outcomes if isinstance(result, Lost)}
        # Under another key, so that the next build tries these rows again.
        prefix = Memo(folder, "rows").prefix(key_of(prefix, sorted(killers)))
        yield from run_or_stop(executor, [replace(job, arguments=(folder, prefix, settings, slices, killers))])


def _halves(trial: Job) -> list[Job]:
    settings, slices, rows = trial.arguments
    middle = len(rows) // 2
    return [Job(_try_rows, (settings, slices, half)) for half in (rows[:middle], rows[middle:])] if middle else []


def _unseen_by_workers(context: Context, manifests: list[str]) -> set[str]:
    """Return the manifests that some node of a cluster lacks. The media within them must be copied for it."""
    if not context.executor.is_distributed:
        return set()
    paths = {manifest: os.path.realpath(manifest) for manifest in manifests if is_local(manifest)}
    here, nodes = _sizes_and_times(paths), context.executor.on_every_node(_sizes_and_times, paths).values()
    return {manifest for manifest in paths if any(there.get(manifest) != here.get(manifest) for there in nodes)}


def _sizes_and_times(paths: dict[str, str]) -> dict[str, tuple[int, int]]:
    files = {manifest: path for manifest, path in paths.items() if os.path.isfile(path)}
    return {manifest: (os.path.getsize(path), int(os.path.getmtime(path))) for manifest, path in files.items()}


def _slices(manifests: list[str], limit: int | None, unseen: set[str]) -> Iterator[ManifestSlice]:
    rows_left = limit
    for manifest in manifests:
        for piece in slices_of(
            manifest, min(SLICE_ROWS, rows_left or SLICE_ROWS), workers_see_it=manifest not in unseen
        ):
            if rows_left is not None:
                if piece.slice.rows >= rows_left:
                    yield replace(piece, slice=replace(piece.slice, rows=rows_left))
                    return
                rows_left -= piece.slice.rows
            yield piece


def _grouped(slices: Iterator[ManifestSlice]) -> Iterator[_Slices]:
    """Join small slices, so that many small manifests do not make as many jobs and work files."""
    group: _Slices = []
    rows = size = 0
    for piece in slices:
        if group and (rows + piece.slice.rows > SLICE_ROWS or size + piece.slice.nbytes > SLICE_BYTES):
            yield group
            group, rows, size = [], 0, 0
        group.append((piece, path_bytes(parent_of(piece.manifest))))
        rows += piece.slice.rows
        size += piece.slice.nbytes
    if group:
        yield group


def _inline_files(folder: Folder, fragment: str) -> list[str]:
    """Return the file with a fragment's inline media, which its schema's metadata names, if it has any."""
    metadata = pa.ipc.open_file(folder.map(fragment)).schema.metadata or {}
    return [name.decode() for name in metadata.values()]


# What follows runs in a worker.


@dataclass
class _Inline:
    """This says where a fragment's inline media is found again: at its address, or else in a copy."""

    addresses: dict[int, tuple[bytes, Address]] = field(default_factory=dict)  # of the row that is being read
    copies: bytearray = field(default_factory=bytearray)

    def source(self, kind: SourceKind, data: bytes) -> MediaSource:
        if id(data) in self.addresses:
            return MediaSource(kind, member=Member(*self.addresses[id(data)], len(data), content_of(kind, data)))
        self.copies += data
        return MediaSource(kind, span=(len(self.copies) - len(data), len(data)))


def _records(slices: _Slices) -> Iterator[tuple[Record, str, bytes]]:
    """Yield each row with its manifest's name and folder."""
    for piece, manifest_folder in slices:
        manifest = storable(piece.manifest)
        yield from ((record, manifest, manifest_folder) for record in piece.records())


def _try_rows(settings: ParseSettings, slices: _Slices, rows: range) -> None:
    for record, manifest, manifest_folder in islice(_records(slices), rows.start, rows.stop):
        _read_row(record, manifest, manifest_folder, settings, _Inline())


def _read_fragment(
    folder: Folder, prefix: str, settings: ParseSettings, slices: _Slices, killers: dict[int, str] | None = None
) -> str:
    """Write the rows and return their file's name. `killers` says how some rows, by number, have ended a worker."""
    rows, inline = [], _Inline()
    for number, (record, manifest, manifest_folder) in enumerate(_records(slices)):
        if killers and number in killers:
            rows.append(_unread_row(record, manifest, killers[number]))
        else:
            rows.append(_read_row(record, manifest, manifest_folder, settings, inline))
    # The inline media's file is named by its content, so only now can the rows name it.
    metadata = {"inline": write_bytes(folder, "work/inline/", inline.copies, ".bin")} if inline.copies else {}
    for row in rows:
        row["mentions"] = [_mention(source, metadata.get("inline", "")) for source in row["mentions"]]
    return write_table(folder, prefix, table_of(rows, ROWS).replace_schema_metadata(metadata))


def _identity(record: Record, manifest: str) -> dict[str, Any]:
    name = f"{os.path.basename(manifest)}:{record.line}"
    return {"id": name, "source": manifest, "line": record.line, "group": "", "mentions": []}


def _unread_row(record: Record, manifest: str, ending: str) -> dict[str, Any]:
    message = (
        f"the worker died each time it read this row ({ending}). "
        "The next build tries again; shorten the row, or lower --workers if memory is short."
    )
    rejected = {"row_hash": 0, "unused_fields": [], "reason": Reason.WORKER_CRASH, "message": message}
    return _identity(record, manifest) | rejected


def _read_row(
    record: Record, manifest: str, manifest_folder: bytes, settings: ParseSettings, inline: _Inline
) -> dict[str, Any]:
    """Return a row of the table `ROWS`, whose mentions are still sources."""
    inline.addresses = record.addresses if isinstance(record, ValueRecord) else {}
    columns = _identity(record, manifest) | {
        "row_hash": row_hash(record.text),
        "row": None if inline.addresses else _text_to_keep(record.text),  # Its text would be a copy of its media.
    }
    account = account_for(record, settings)
    columns["id"] = account.id or columns["id"]
    columns["unused_fields"] = account.unused_fields
    if account.error is not None:
        columns["reason"], columns["message"] = account.error.reason, account.error.message
    elif account.parsed is not None:
        columns["group"], columns["extras"] = account.group, jsonvalues.dumps(account.extras)
        columns["mentions"] = _take_sources(account.parsed, manifest_folder, inline)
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


def _take_sources(parsed: ParsedRow[Any], manifest_folder: bytes, inline: _Inline) -> list[MediaSource]:
    """Move the sources out of `parsed`. Inline media gets its place from `inline`, and a path gets its folder."""
    sources = []
    for number, ref in enumerate(parsed.media):
        for source in ref.sources:
            if source.data is None:
                sources.append(msgspec.structs.replace(source, manifest_folder=manifest_folder))
            else:
                sources.append(inline.source(source.kind, source.data))
        kinds_alone = tuple(MediaSource(source.kind) for source in ref.sources)
        parsed.media[number] = msgspec.structs.replace(ref, sources=kinds_alone)
    return sources


def _mention(source: MediaSource, inline_file: str) -> dict[str, bytes]:
    encoded = msgspec.msgpack.encode(msgspec.structs.replace(source, path=inline_file) if source.span else source)
    return {"key": xxhash.xxh3_128_digest(encoded), "source": encoded}
