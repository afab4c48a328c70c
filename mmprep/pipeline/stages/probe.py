"""The probe stage takes `Rows`, and makes `Files`: each distinct media file, found, identified and measured.

A file goes through three steps. Locating gives its place and its signature. Identifying gives a hash of all its bytes,
and is cached by the signature. Probing gives its size and its frames, and is cached by the content. Neither is cached
unless the file still has its signature afterwards.

In object storage, listings locate what they can, and local copies spare the later steps their requests.
"""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
import pyarrow as pa

from mmprep.codes import LeftOut, Reason
from mmprep.common.arrays import KEY, KEY_DTYPE, distinct, table_of, windows
from mmprep.common.hashing import key_of
from mmprep.common.reporter import Advance
from mmprep.config.recipe import DecodeSettings
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import write_table
from mmprep.errors import RowError
from mmprep.io import locations, objects
from mmprep.io.containers.archive_index import index_table
from mmprep.io.containers.archives import archive_at, archive_holding
from mmprep.io.content import Watch, content_id, fetching_together
from mmprep.io.locations import path_bytes
from mmprep.io.media_files import changed, described_again
from mmprep.io.retry import PERMANENT_REASONS, result_or_error
from mmprep.io.search import Search, ambiguous, files_of_same_name, first_object, locate, named_twice
from mmprep.io.secrets import redacted
from mmprep.io.signatures import wait_out
from mmprep.io.types import Archive, Download, MediaFile, MediaSource
from mmprep.pipeline.work.cache import CachedResults, Namespace
from mmprep.pipeline.work.context import ALGORITHMS, CachedJob, Context, run_cached, run_on_files
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.plans import FILES, Files
from mmprep.pipeline.work.rows import Rows
from mmprep.sources.discovery import hub

_REQUEST_SECONDS = 0.01
_WINDOW = 50_000
_LISTED_TOGETHER = 4000
_LOOKUPS = pa.schema({"key": KEY, "value": pa.large_binary(), "reason": pa.string(), "message": pa.string()})

_Outcomes = dict[MediaFile, bytes | RowError]


class _Roots(msgspec.Struct):
    """The driver decodes only this much of a `MediaSource`."""

    roots: tuple[bytes, ...] = ()


_decode_roots = msgspec.msgpack.Decoder(_Roots).decode


class _Lookup(NamedTuple):
    source: bytes  # an encoded `MediaSource`
    listed: tuple[str, objects.Description] | None  # the place where it is looked for first, if a listing has shown it


class _Probed(NamedTuple):
    """An image is probed as it is hashed. That spares a second visit, for which an object's copy may be gone."""

    content: bytes
    probe: bytes


class _UncachedHash(NamedTuple):
    """The node that hashed this file and the node that found it disagree on its signature. It is not cached."""

    content: bytes


@dataclass(frozen=True)
class _Shared:
    """Every job of this stage is given this."""

    folder: Folder
    settings: DecodeSettings
    search: Search
    is_distributed: bool
    scans_videos: bool


@contextmanager
def probe(context: Context, rows: Rows, search: Search) -> Iterator[Files]:
    """Yield the files. Their table is made anew by every build, and lies in scratch files until the block ends."""
    first_refs, file_of_ref = distinct(rows.file_refs.column("key"))
    with tempfile.TemporaryDirectory(dir=context.folder.scratch, prefix="facts-") as path:
        scratch, names = Folder(path), []
        with context.reporter.progress("Probing", len(first_refs), "files") as advance:
            prober = _Prober(context, search, advance)
            for window in windows(len(first_refs), _WINDOW):
                sources = rows.file_refs.take(first_refs[window], ["source"])["source"].to_pylist()
                names.append(write_table(scratch, "", prober.table(sources)))
        yield Files(FragmentedTable(scratch, names, FILES), file_of_ref)


def media_search(context: Context, media_roots: tuple[str, ...], other_locations: list[str]) -> Search:
    """Say where media is looked for. Rows may use the object stores, and any scheme that the user has named."""
    roots = tuple(hub.at_commit(locations.absolute(locations.checked_argument(root))) for root in media_roots)
    named_schemes = {scheme for name in (*other_locations, *roots) if (scheme := locations.scheme_of(name))}
    settings = context.recipe.decode
    download = Download(settings.http_max_bytes, settings.http_timeout_seconds) if context.allow_http else None
    return Search(
        roots, os.getcwd(), locations.OBJECT_STORES | named_schemes, download, copies=context.folder.build_copies
    )


class ArchiveRoots:
    """Each media root that is a zip or a tar is listed once, and its index is kept for later builds."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._roots: set[str] = set()
        self.by_location: dict[str, Archive] = {}

    def add(self, roots: Iterable[str]) -> None:
        new_roots = set(roots) - self._roots
        self._roots |= new_roots
        new_archives = {found for root in new_roots if (found := archive_holding(root))} - self.by_location.keys()
        if not new_archives:
            return
        archives = [archive_at(location) for location in sorted(new_archives)]
        names = run_cached(self._context, Namespace.ARCHIVES, map(_listing_job, archives))
        for archive, name in zip(archives, names, strict=True):
            self.by_location[archive.location] = msgspec.structs.replace(
                archive, index=path_bytes(self._context.folder.path(name))
            )


def _listing_job(archive: Archive) -> CachedJob:
    return CachedJob(key_of(ALGORITHMS["probe"], archive.signature), _write_index, lambda: (archive,))


class _Prober:
    def __init__(self, context: Context, search: Search, advance: Advance) -> None:
        self._context, self._advance = context, advance
        recipe, is_distributed = context.recipe, context.executor.is_distributed
        self._shared = _Shared(context.folder, recipe.decode, search, is_distributed, recipe.clips.screens_clips)
        self._archives = ArchiveRoots(context)
        self._content_cache = CachedResults(context.cache, Namespace.FILES, _LOOKUPS)
        self._probe_cache = CachedResults(context.cache, Namespace.PROBES, _LOOKUPS)
        self._early_probes: dict[bytes, bytes] = {}  # of this window, by the file's signature

    def table(self, sources: list[bytes]) -> pa.Table:
        """Return a row of `FILES` for each encoded `MediaSource`."""
        self._early_probes.clear()
        located = self._locate(sources)
        found = [files for source in sources if not isinstance(files := located[source], RowError)]
        signatures = {file: file.signature for files in found for file in files}
        contents, _ = self._look_up(self._content_cache, signatures, _identify_files, _identify_seconds, None)
        identified = {
            file: msgspec.structs.replace(file, content=content)
            for file, *_ in found
            if not isinstance(content := contents[file], RowError)
        }

        scans = self._shared.scans_videos
        of_videos = self._context.recipe.decode.backend, ALGORITHMS["scan"] if scans else None
        probe_keys = {
            file: key_of(ALGORITHMS["probe"], file.content, of_videos if file.kind == "video" else None)
            for file in identified.values()
        }
        seconds = partial(_probe_seconds, scans=scans)
        probes, count = self._look_up(self._probe_cache, probe_keys, _probe_files, seconds, self._advance)
        self._context.done.files_probed += count
        self._advance(len(sources) - count)

        rows = []
        for source in sources:
            if isinstance(result := located[source], RowError):
                path = msgspec.msgpack.decode(source, type=MediaSource).path
                rows.append(_file_row(redacted(path)[:500], result, None))
            else:
                file = identified.get(result[0], result[0])
                about = {"file": file.encoded()}
                about |= {"container": file.table_value.container} if file.table_value else {}
                content = _agreed_content(result, contents)
                if isinstance(content, bytes) and content.hex() in self._context.erased.contents:
                    content = RowError(cast(Reason, LeftOut.ERASED), "it was erased.")  # The ledger goes by the code.
                rows.append(_file_row(file.name, content, probes.get(file)) | about)
        return table_of(rows, FILES)

    def _locate(self, sources: list[bytes]) -> dict[bytes, list[MediaFile] | RowError]:
        own_roots = {root for source in sources for root in _decode_roots(source).roots}
        self._archives.add([*self._shared.search.roots, *map(locations.path_text, own_roots)])
        shared = replace(self._shared, search=replace(self._shared.search, archives=self._archives.by_location))
        may_be_objects = not all(map(locations.is_local, shared.search.roots))
        places = {
            source: _first_object(source, shared.search) for source in sources if may_be_objects or b"://" in source
        }
        listed = self._list({place for place in places.values() if place is not None})
        lookups = []
        for source in sources:
            place = places.get(source)
            lookups.append(_Lookup(source, (place, listed[place]) if place in listed else None))
        located = run_on_files(self._context, _locate_files, shared, lookups, partial(_locate_seconds, shared.search))
        return {each.source: result for each, result in located}

    def _list(self, places: set[str]) -> dict[str, objects.Description]:
        listed: dict[str, objects.Description] = {}
        if groups := list(objects.listable_groups(places, _LISTED_TOGETHER)):
            for _, found in run_on_files(self._context, _list_objects, None, groups, _list_seconds):
                listed |= {} if isinstance(found, RowError) else found
        return listed

    def _look_up(
        self,
        cache: CachedResults,
        keys: dict[MediaFile, bytes],
        function: Callable[[_Shared, list[MediaFile]], list[Any]],
        cost_seconds: Callable[[MediaFile], float],
        advance: Advance | None,
    ) -> tuple[_Outcomes, int]:
        """Return each file's outcome, from the cache or else from `function`, and for how many keys that ran."""
        file_of_key = _first_of_each_key(keys)
        outcomes = _cached_outcomes(cache, list(file_of_key))
        missing = [file for key, file in file_of_key.items() if key not in outcomes]
        count = len(missing)
        replaced: _Outcomes = {}
        if missing:
            wait_out(file.tick_seconds for file in missing if not file.content)
            self._context.executor.require(["mmprep.media.probe"])
        while missing:
            for file, outcome in self._run(function, missing, cost_seconds):
                if isinstance(outcome, RowError) and outcome.reason == Reason.MEDIA_CHANGED:
                    replaced[file] = outcome
                    continue
                is_reusable = bool(file.content) or math.isfinite(file.tick_seconds)
                if isinstance(outcome, _UncachedHash):
                    outcome, is_reusable = outcome.content, False
                outcomes[keys[file]] = outcome
                if is_reusable and not isinstance(outcome, RowError):
                    cache.add({"key": keys[file], "value": outcome})
                elif is_reusable and isinstance(outcome, RowError) and outcome.reason in PERMANENT_REASONS:
                    cache.add({"key": keys[file], "reason": outcome.reason, "message": outcome.message})
                if advance is not None:
                    advance(1)
            # Where a file has changed, a copy of its old content is read in its place.
            copies = {file: key for file, key in keys.items() if key not in outcomes and file not in replaced}
            missing = list(_first_of_each_key(copies).values())
        cache.flush()
        return {file: replaced.get(file) or outcomes[key] for file, key in keys.items()}, count

    def _run(
        self,
        function: Callable[[_Shared, list[MediaFile]], list[Any]],
        files: list[MediaFile],
        cost_seconds: Callable[[MediaFile], float],
    ) -> Iterator[tuple[MediaFile, bytes | _UncachedHash | RowError]]:
        """Yield each file's outcome. A probe that came with a hash is kept until the next step asks for it."""
        left = []
        for file in files:
            if file.content and file.signature in self._early_probes:
                yield file, self._early_probes[file.signature]
            else:
                left.append(file)
        for file, outcome in run_on_files(self._context, function, self._shared, left, cost_seconds):
            if isinstance(outcome, _Probed):
                outcome, self._early_probes[file.signature] = outcome
            yield file, outcome


def _with_own_roots(search: Search, source: MediaSource) -> Search:
    return replace(search, roots=tuple(map(locations.path_text, source.roots))) if source.roots else search


def _first_object(encoded: bytes, search: Search) -> str | None:
    source = msgspec.msgpack.decode(encoded, type=MediaSource)
    return first_object(source, _with_own_roots(search, source))


def _first_of_each_key(keys: dict[MediaFile, bytes]) -> dict[bytes, MediaFile]:
    file_of_key: dict[bytes, MediaFile] = {}
    for file, key in keys.items():
        file_of_key.setdefault(key, file)
    return file_of_key


def _agreed_content(files: list[MediaFile], contents: _Outcomes) -> bytes | RowError:
    """Return the hash that all the files under one path share, or why they share none."""
    content = contents[files[0]]
    for other in () if isinstance(content, RowError) else files[1:]:
        if isinstance(theirs := contents[other], RowError):
            return RowError(theirs.reason, f"it cannot be compared with {other.name}: {theirs.message}")
        if theirs != content:
            return named_twice() if other.location == files[0].location else ambiguous(other)
    return content


def _cached_outcomes(cache: CachedResults, keys: list[bytes]) -> dict[bytes, bytes | RowError]:
    results = cache.find(np.array(keys, KEY_DTYPE))
    is_found = results >= 0
    columns = cache.table.take(results[is_found], ["value", "reason", "message"]).to_pydict().values()
    found = zip(compress(keys, is_found.tolist()), *columns, strict=True)
    return {key: RowError(reason, message) if reason else value for key, value, reason, message in found}


def _file_row(name: str, content: bytes | RowError, probed: bytes | RowError | None) -> dict[str, Any]:
    """Return the columns of `FILES` that plans depend on, with their digest. The first step that failed counts."""
    error = content if isinstance(content, RowError) else probed
    if isinstance(error, RowError):
        row: dict[str, Any] = {"name": name, "content": bytes(16), "reason": error.reason, "message": error.message}
    else:
        row = {"name": name, "content": content, "probe": probed}
    row["digest"] = key_of(*row.values())
    return row


def _list_seconds(group: list[str]) -> float:
    """This and the next three estimate a step's time, for the size of batches and for their time limits."""
    return len(group) * _REQUEST_SECONDS


def _locate_seconds(search: Search, lookup: _Lookup) -> float:
    if lookup.listed is None:
        return _REQUEST_SECONDS if b"://" in lookup.source else 2e-4
    # Under several media roots, each of the others is still asked for a file of the same name.
    return _REQUEST_SECONDS if len(_decode_roots(lookup.source).roots or search.roots) > 1 else 2e-4


def _identify_seconds(file: MediaFile) -> float:
    count = file.frame_count or 1
    if not locations.is_local(file.location):
        return count * _REQUEST_SECONDS + file.size / 1e8
    return count * 3e-4 + file.size / 1e9


def _probe_seconds(file: MediaFile, *, scans: bool) -> float:
    """A video whose packets cannot be trusted is decoded whole, so its time limit must allow for that."""
    if file.frame_count:
        return _identify_seconds(file)
    if scans and file.kind == "video":
        return 0.05 + file.size / 1e6
    return 5e-4 if file.kind == "image" else (0.01 if file.kind != "audio" else 1e-3) + file.size / 1e7


# What follows runs in a worker.


def _list_objects(_: None, groups: list[list[str]]) -> list[dict[str, objects.Description]]:
    return list(map(objects.describe_by_listing, groups))


def _locate_files(shared: _Shared, lookups: list[_Lookup]) -> list[list[MediaFile] | RowError]:
    """Return each source's file, followed by those that the same path names under other media roots."""
    with_listed = replace(shared.search, listed=dict(each.listed for each in lookups if each.listed))

    def located(encoded: bytes) -> list[MediaFile]:
        source = msgspec.msgpack.decode(encoded, type=MediaSource)
        if source.span is not None:  # Inline media lies in one of the dataset's work files.
            source = msgspec.structs.replace(source, path=shared.folder.path(source.path))
        search = _with_own_roots(with_listed, source)
        files = locate(source, search)
        return files + files_of_same_name(source, search, files[0])

    return [result_or_error(partial(located, each.source), shared.settings) for each in lookups]


def _identify_files(shared: _Shared, files: list[MediaFile]) -> list[bytes | _Probed | _UncachedHash | RowError]:
    def identified(file: MediaFile) -> bytes | _Probed | _UncachedHash:
        # Some mounts give a file another inode on each machine.
        is_mounted = shared.is_distributed and not file.is_inline and locations.is_local(file.location)
        if is_mounted and (here := described_again(file)).signature != file.signature:
            if here.size != file.size:
                raise changed()
            return _UncachedHash(Watch([here]).read(partial(content_id, here)))
        return Watch([file]).read(partial(hashed_and_probed, file))

    def hashed_and_probed(file: MediaFile) -> bytes | _Probed:
        content = content_id(file)
        if file.kind == "image" and not file.is_inline:
            probed = result_or_error(partial(_encoded_probe, shared, file), shared.settings)
            if not isinstance(probed, RowError):  # A failure is left for the next step to cache.
                return _Probed(content, probed)
        return content

    with fetching_together(files):
        return [result_or_error(partial(identified, file), shared.settings) for file in files]


def _probe_files(shared: _Shared, files: list[MediaFile]) -> list[bytes | RowError]:
    def probed(file: MediaFile) -> bytes:
        return Watch([file]).read(partial(_encoded_probe, shared, file))

    return [result_or_error(partial(probed, file), shared.settings) for file in files]


def _encoded_probe(shared: _Shared, file: MediaFile) -> bytes:
    from mmprep.media.probe import probe as probe_file  # The driver starts without the decoders.

    return msgspec.msgpack.encode(probe_file(file, shared.settings.backend, scans=shared.scans_videos))


def _write_index(folder: Folder, prefix: str, archive: Archive) -> str:
    return write_table(folder, prefix, index_table(archive))
