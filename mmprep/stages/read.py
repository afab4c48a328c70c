"""Read: manifests → work/rows, one file for each chunk of rows."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import msgspec
import pyarrow as pa
import xxhash
from msgspec.structs import replace

from mmprep import jsonvalues
from mmprep.errors import MmprepError, RowError
from mmprep.executors.base import Job
from mmprep.executors.supervision import run_or_stop
from mmprep.hashing import checksum, key_of
from mmprep.locations import absolute, parent_of, redacted, storable
from mmprep.manifest.files import read_rows, row_hash
from mmprep.manifest.parse import parse_row, row_group, row_id, settings_read
from mmprep.manifest.row import Row, parse_json
from mmprep.manifest.sample import Sample
from mmprep.media.types import MediaSource
from mmprep.recipe.schema import Recipe
from mmprep.stages.context import ALGORITHMS, Build
from mmprep.store.cache import Memo
from mmprep.store.folder import Folder
from mmprep.store.schemas import TEXT
from mmprep.store.tables import KEY, FragmentedTable, is_intact, table_of, write_bytes, write_table

CHUNK_ROWS = 4096
_CHUNK_CHARACTERS = 16 << 20
_KEPT_ROW_CHARACTERS = 1 << 20
_ESCAPE = re.compile(r"\\(?:(/)|.)")  # pandas and PHP escape every slash, which would hide a URL

ROWS = pa.schema(
    {
        "id": TEXT,
        "line": pa.int64(),
        "row_hash": pa.uint64(),
        "row": TEXT,  # kept for the rejects table
        "group": TEXT,
        "extras": TEXT,
        "sample": pa.large_binary(),
        "sources": pa.list_(pa.struct({"key": KEY, "source": pa.binary()})),
        "reason": pa.string(),
        "message": TEXT,
    }
)


@dataclass
class _Chunk:
    manifest: str
    lines: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    characters: int = 0


@dataclass(frozen=True)
class Rows:
    parts: FragmentedTable
    manifests: list[str]  # for each part
    content: str  # a hash of the manifests' rows


def read(build: Build, manifests: list[str]) -> Rows:
    memo, settings = Memo(build.folder, "rows"), (ALGORITHMS["read"], settings_read(build.recipe))
    names: dict[int, str] = {}
    origins, content = [], xxhash.xxh3_128()

    def tasks() -> Iterator[Job]:
        for number, chunk in enumerate(_chunks(manifests, build.options.limit)):
            digest = checksum("\n".join(chunk.texts).encode(errors="surrogatepass"))
            content.update(digest.encode())
            origins.append(chunk.manifest)
            key = key_of(settings, storable(absolute(chunk.manifest)), chunk.lines, digest)
            if (name := memo.get(key)) and all(
                is_intact(build.folder, each) for each in _inline_files(build.folder, name)
            ):
                names[number] = name
                advance(len(chunk.lines))
            else:
                arguments = (build.folder, memo.prefix(key), build.recipe, chunk, parent_of(chunk.manifest))
                yield Job(_read_chunk, arguments, label=(number, len(chunk.lines)))

    with build.reporter.progress("Reading", None, "rows") as advance:
        for task, name in run_or_stop(build.executor, tasks()):
            number, count = task.label
            names[number] = name
            build.done["rows_read"] += count
            advance(count)
    if not names:
        raise MmprepError(f"{', '.join(manifests)}: there are no rows. Nothing was published.")
    build.used.update(file for name in names.values() for file in (name, *_inline_files(build.folder, name)))
    return Rows(
        FragmentedTable(build.folder, [names[number] for number in sorted(names)], ROWS), origins, content.hexdigest()
    )


def _inline_files(folder: Folder, rows_name: str) -> list[str]:
    return [name.decode() for name in (pa.ipc.open_file(folder.map(rows_name)).schema.metadata or {}).values()]


def _chunks(manifests: list[str], limit: int | None) -> Iterator[_Chunk]:
    chunk = _Chunk(manifests[0])
    for manifest, line, text in islice(((path, *row) for path in manifests for row in read_rows(path)), limit):
        if manifest != chunk.manifest or len(chunk.lines) == CHUNK_ROWS or chunk.characters > _CHUNK_CHARACTERS:
            if chunk.lines:
                yield chunk
            chunk = _Chunk(manifest)
        chunk.lines.append(line)
        chunk.texts.append(text)
        chunk.characters += len(text)
    if chunk.lines:
        yield chunk


def _read_chunk(folder: Folder, prefix: str, recipe: Recipe, chunk: _Chunk, manifest_folder: str) -> str:
    file_name, inline = storable(os.path.basename(chunk.manifest)), bytearray()
    records = []
    for line, text in zip(chunk.lines, chunk.texts, strict=True):
        raw = text.encode(errors="backslashreplace")
        record: dict[str, Any] = {"id": f"{file_name}:{line}", "line": line, "sources": [], "group": ""}
        record["row_hash"] = row_hash(text)
        record["row"] = raw if len(raw) <= _KEPT_ROW_CHARACTERS else None
        try:
            row = Row(parse_json(text), recipe.fields)
            record["id"] = row_id(row) or record["id"]
            sample = parse_row(row, recipe)
            record |= {"group": row_group(row, recipe.bucket.group_by), "extras": jsonvalues.dumps(row.extras())}
            record |= {
                "sources": _take_sources(sample, manifest_folder, inline),
                "sample": msgspec.msgpack.encode(sample),
            }
        except RowError as error:
            record |= {"reason": error.reason, "message": error.message}
        if record["row"] and (b"://" in raw or rb":\/\/" in raw):
            record["row"] = redacted(_ESCAPE.sub(lambda found: found[1] or found[0], raw.decode()))
        records.append(record)
    metadata = {"inline": write_bytes(folder, "work/inline/", inline, ".bin")} if inline else {}
    for record in records:
        named = (
            replace(source, path=metadata.get("inline", "")) if source.span else source for source in record["sources"]
        )
        record["sources"] = [
            {"key": xxhash.xxh3_128_digest(each), "source": each} for each in map(msgspec.msgpack.encode, named)
        ]
    return write_table(folder, prefix, table_of(records, ROWS).replace_schema_metadata(metadata))


def _take_sources(sample: Sample, manifest_folder: str, inline: bytearray) -> list[MediaSource]:
    """Move the sources out of `sample`. Inline media goes to the end of `inline`, and a path gets its folder."""
    sources = []
    for source in (source for ref in sample.media for source in ref.sources):
        if source.data is None:
            sources.append(replace(source, manifest_folder=storable(manifest_folder)))
        else:
            sources.append(MediaSource(source.kind, span=(len(inline), len(source.data))))
            inline += source.data
    sample.media = [replace(ref, sources=tuple(MediaSource(each.kind) for each in ref.sources)) for ref in sample.media]
    return sources
