"""Read: manifests → work/rows, one file for each chunk of rows."""

import os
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
from mmprep.executors import Task
from mmprep.executors.supervision import run_surely
from mmprep.hashing import checksum, key_of
from mmprep.manifest.files import read_rows
from mmprep.manifest.parse import parse_row, row_group, row_id, settings_read
from mmprep.manifest.row import Row, parse_json
from mmprep.manifest.sample import Sample
from mmprep.media.types import Source
from mmprep.recipe import Recipe
from mmprep.stages.context import ALGORITHMS, Build
from mmprep.store.cache import Memo
from mmprep.store.folder import Folder
from mmprep.store.schemas import TEXT
from mmprep.store.tables import KEY, Parts, table_of, write_table

CHUNK_ROWS = 4096
_CHUNK_CHARACTERS = 16 << 20
_KEPT_ROW_CHARACTERS = 1 << 20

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
    parts: Parts
    manifests: list[str]  # for each part
    content: str  # a hash of the manifests' rows


def read(build: Build, manifests: list[str]) -> Rows:
    memo, settings = Memo(build.folder, "rows"), (ALGORITHMS["read"], settings_read(build.recipe))
    names: dict[int, str] = {}
    origins, content = [], xxhash.xxh3_128()
    inline = {name.rpartition("/")[2][:32]: name for name in build.folder.entries("work/inline")}

    def tasks() -> Iterator[Task]:
        for number, chunk in enumerate(_chunks(manifests, build.options.limit)):
            digest = checksum("\n".join(chunk.texts).encode(errors="surrogatepass"))
            content.update(digest.encode())
            origins.append(chunk.manifest)
            key = key_of(settings, os.path.abspath(chunk.manifest), chunk.lines, digest)
            build.used.add(f"work/inline/{key.hex()}.blob")
            if (name := memo.get(key)) and (key.hex() in inline or not _has_inline(build.folder, name)):
                names[number] = name
                advance(len(chunk.lines))
            else:
                arguments = (build.folder, memo.prefix(key), key.hex(), build.recipe, chunk)
                yield Task(_read_chunk, arguments, label=(number, len(chunk.lines)))

    with build.reporter.progress("Reading", None, "rows") as advance:
        for task, name in run_surely(build.executor, tasks()):
            number, count = task.label
            names[number] = name
            build.done["rows_read"] += count
            advance(count)
    if not names:
        raise MmprepError(f"{', '.join(manifests)}: there are no rows. Nothing was published.")
    build.used.update(names.values())
    return Rows(Parts(build.folder, [names[number] for number in sorted(names)], ROWS), origins, content.hexdigest())


def _has_inline(folder: Folder, name: str) -> bool:
    return b"inline" in (pa.ipc.open_file(folder.map(name)).schema.metadata or {})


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


class _Sources:
    """Gives a chunk's sources their place: inline media goes into one file, and a path gets its manifest's folder."""

    def __init__(self, manifest: str, inline_name: str) -> None:
        self._folder, self._inline_name = os.path.dirname(os.path.abspath(manifest)), inline_name
        self.inline = bytearray()

    def take(self, sample: Sample) -> list[dict[str, bytes]]:
        placed = [msgspec.msgpack.encode(self._place(source)) for ref in sample.media for source in ref.sources]
        sample.media = [replace(ref, sources=tuple(Source(each.kind) for each in ref.sources)) for ref in sample.media]
        return [{"key": xxhash.xxh3_128_digest(source), "source": source} for source in placed]

    def _place(self, source: Source) -> Source:
        if source.data is None:
            return replace(source, manifest_folder=self._folder)
        self.inline += source.data
        return Source(source.kind, self._inline_name, span=(len(self.inline) - len(source.data), len(source.data)))


def _read_chunk(folder: Folder, prefix: str, key: str, recipe: Recipe, chunk: _Chunk) -> str:
    sources = _Sources(chunk.manifest, inline_name := f"work/inline/{key}.blob")
    file_name = os.path.basename(chunk.manifest).encode(errors="replace").decode()
    records = []
    for line, text in zip(chunk.lines, chunk.texts, strict=True):
        raw = text.encode(errors="backslashreplace")
        record: dict[str, Any] = {"id": f"{file_name}:{line}", "line": line, "sources": [], "group": ""}
        record["row_hash"] = xxhash.xxh3_64_intdigest(raw)
        record["row"] = raw if len(raw) <= _KEPT_ROW_CHARACTERS else None
        try:
            row = Row(parse_json(text), recipe.fields)
            record["id"] = row_id(row) or record["id"]
            sample = parse_row(row, recipe)
            record |= {"group": row_group(row, recipe.bucket.group_by), "extras": jsonvalues.dumps(row.extras())}
            record |= {"sources": sources.take(sample), "sample": msgspec.msgpack.encode(sample)}
        except RowError as error:
            record |= {"reason": error.reason, "message": error.message}
        records.append(record)
    table = table_of(records, ROWS)
    if sources.inline:
        folder.write(inline_name, sources.inline)
        table = table.replace_schema_metadata({"inline": inline_name})
    return write_table(folder, prefix, table)
