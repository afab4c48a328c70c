"""Probe: find each distinct media file, identify its content, and learn its size and frames."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from mmprep import locations
from mmprep.errors import RowError
from mmprep.hashing import checksum, key_of
from mmprep.media.files import Search, is_sampled
from mmprep.media.retry import PERMANENT_REASONS
from mmprep.media.types import Download, MediaFile, MediaSource
from mmprep.stages import media_tasks
from mmprep.stages.context import ALGORITHMS, Build
from mmprep.stages.read import ROWS, Rows
from mmprep.stages.supervised import run_on_files
from mmprep.store.cache import Cache
from mmprep.store.folder import Folder
from mmprep.store.tables import KEY, KEY_DTYPE, FragmentedTable, distinct, table_of, write_table

_REQUEST_SECONDS = 0.01
_WINDOW = 50_000
_NO_SALT = bytes(16)

# A file's stamp → its content id, and a content id → its probe.
LOOKUPS = pa.schema({"key": KEY, "value": pa.large_binary(), "reason": pa.string(), "message": pa.string()})
FACTS = pa.schema(
    {
        "digest": KEY,  # of all that plans depend on
        "name": pa.large_string(),
        "file": pa.large_binary(),
        "content": KEY,
        "salt": KEY,  # for `_failure_keys`
        "probe": pa.large_binary(),
        "reason": pa.string(),
        "message": pa.large_string(),
    }
)


@dataclass(frozen=True)
class Probes:
    facts: FragmentedTable  # a row for each distinct source
    sources: FragmentedTable  # every source of every row
    numbers: np.ndarray  # the row in `facts` for each of `sources`

    @property
    def content(self) -> str:
        """A hash of the set of files, wherever they lie."""
        return checksum(np.unique(self.facts.column("content")).tobytes())


def _failure_keys(keys: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """Return the keys that lasting failures are kept under.

    A large file can be mended without a change in its sampled hash, so its salt is its stamp. Any other's is zeros.
    """
    return (keys.view(np.uint8) ^ salts.view(np.uint8)).view(KEY_DTYPE)


def find_outcomes(cache: Cache, keys: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """Return the row of each key's result, else of its lasting failure, else -1."""
    at = cache.find(keys)
    missing = at < 0
    at[missing] = cache.find(_failure_keys(keys[missing], salts[missing]))
    return at


def failure_record(key: bytes, salt: bytes, error: RowError) -> dict[str, Any]:
    salted = _failure_keys(np.frombuffer(key, KEY_DTYPE), np.frombuffer(salt, KEY_DTYPE)).tobytes()
    return {"key": salted, "reason": error.reason, "message": error.message}


@contextmanager
def probe(build: Build, rows: Rows) -> Iterator[Probes]:
    sources = FragmentedTable(build.folder, rows.parts.names, ROWS, inner="sources")
    firsts, numbers = distinct(sources.column("key"))
    caches = {stage: Cache(build.folder, stage, LOOKUPS) for stage in ("files", "probes")}
    with tempfile.TemporaryDirectory(dir=build.folder.scratch, prefix="facts-") as path:
        scratch, names = Folder(path), []
        with build.reporter.progress("Probing", len(firsts), "files") as advance:
            for start in range(0, len(firsts), _WINDOW):
                window = sources.take(firsts[start : start + _WINDOW], ["source"])["source"].to_pylist()
                names.append(write_table(scratch, "", _facts(build, caches, window, advance)))
        yield Probes(FragmentedTable(scratch, names, FACTS), sources, numbers)


def _facts(build: Build, caches: dict[str, Cache], sources: list[bytes], advance: Callable[[int], None]) -> pa.Table:
    shared = media_tasks.Shared(build.folder, build.recipe.decode, _search(build))
    located = dict(run_on_files(build, media_tasks.locate_files, shared, sources, _locate_seconds))
    stamped = dict(result for result in located.values() if not isinstance(result, RowError))
    salts = {file: stamp for file, stamp in stamped.items() if is_sampled(file)}

    def look_up(stage: str, keys: dict[MediaFile, bytes], function: Any, cost: Any, tick: Any) -> dict[MediaFile, Any]:
        cache, wanted = caches[stage], {key: file for file, key in keys.items()}
        own_salts = np.array([salts.get(file, _NO_SALT) for file in wanted.values()], KEY_DTYPE)
        at = find_outcomes(cache, np.array(list(wanted), KEY_DTYPE), own_salts)
        columns = cache.records.take(at[at >= 0], ["value", "reason", "message"]).to_pydict().values()
        found = zip(compress(wanted, (at >= 0).tolist()), *columns, strict=True)
        results = {key: RowError(*error) if error[0] else value for key, value, *error in found}
        missing = [file for key, file in wanted.items() if key not in results]
        tick(len(keys) - len(missing))
        for file, result in run_on_files(build, function, shared, missing, cost):
            results[keys[file]] = result
            build.done["files_probed"] += stage == "probes"
            tick(1)
            if not isinstance(result, RowError):
                cache.add({"key": keys[file], "value": result})
            elif result.reason in PERMANENT_REASONS:
                cache.add(failure_record(keys[file], salts.get(file, _NO_SALT), result))
        cache.flush()
        return {file: results[key] for file, key in keys.items()}

    contents = look_up("files", stamped, media_tasks.identify_files, _identify_seconds, lambda _: None)
    backend = build.recipe.decode.backend
    probe_keys = {
        file: key_of(ALGORITHMS["probe"], content, backend if file.kind == "video" else None)
        for file, content in contents.items()
        if not isinstance(content, RowError)
    }
    probes = look_up("probes", probe_keys, media_tasks.probe_files, _probe_seconds, advance)
    advance(len(sources) - len(probe_keys))

    records = []
    for source in sources:
        result, salt = located[source], _NO_SALT
        if isinstance(result, RowError):
            record: dict[str, Any] = {
                "name": locations.redacted(msgspec.msgpack.decode(source, type=MediaSource).path)[:500]
            }
        else:
            file, result = result[0], probes.get(result[0], contents[result[0]])
            record, salt = {"name": file.name, "file": msgspec.msgpack.encode(file)}, salts.get(file, _NO_SALT)
        if isinstance(result, RowError):
            record |= {"content": bytes(16), "reason": result.reason, "message": result.message}
        else:
            record |= {"content": contents[file], "probe": result}
        digest = key_of(*(value for key, value in record.items() if key != "file"))
        records.append(record | {"digest": digest, "salt": salt})
    return table_of(records, FACTS)


def _search(build: Build) -> Search:
    options, settings = build.options, build.recipe.decode
    roots = tuple(locations.absolute(locations.checked_argument(root)) for root in options.media_roots)
    named = {scheme for name in (*options.manifests, options.out, *roots) if (scheme := locations.scheme_of(name))}
    download = Download(str(build.folder.scratch / "downloads"), settings.http_max_bytes, settings.http_timeout_seconds)
    return Search(roots, os.getcwd(), locations.OBJECT_STORES | named, download if options.allow_http else None)


def _locate_seconds(source: bytes) -> float:
    return _REQUEST_SECONDS if b"://" in source else 2e-4


def _identify_seconds(file: MediaFile) -> float:
    return (
        2e-4 + min(file.size, 256 << 20) / 2e9
        if locations.is_local(file.location)
        else _REQUEST_SECONDS + file.size / 1e8
    )


def _probe_seconds(file: MediaFile) -> float:
    """A video whose packets cannot be trusted is decoded whole, so its time limit must allow for that."""
    return 5e-4 if file.kind == "image" else (0.01 if file.kind != "audio" else 1e-3) + file.size / 1e7
