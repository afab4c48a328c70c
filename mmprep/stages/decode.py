"""The decode stage takes `Plans`, and makes `Items`: it stores each distinct request that is not stored yet."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mmprep.codes import Reason
from mmprep.errors import BuildError, RowError
from mmprep.families.base import Family
from mmprep.media.archives.reading import forget_inflated
from mmprep.media.changes import Watch
from mmprep.media.decode import Decoded
from mmprep.media.decode import decode as decode_plans
from mmprep.media.members import close_container
from mmprep.media.passes import PASS_BYTES
from mmprep.media.pyav_version import SCALES_EXACTLY, require_pyav_for_video
from mmprep.media.retry import PERMANENT_REASONS, is_out_of_memory, out_of_memory, result_or_error
from mmprep.media.types import MediaFile, VideoProbe, decode_plan, decode_probe
from mmprep.packing.order import inverse
from mmprep.recipe.schema import DecodeSettings
from mmprep.store.cache import Cache
from mmprep.store.codecs.registry import CODECS, encoding_for
from mmprep.store.folder import Folder
from mmprep.store.media_writer import SHARD_BYTES, MediaWriter, open_media_cache, recover_open_shards
from mmprep.store.reuse import media_cache_with
from mmprep.store.tables import KEY_DTYPE, distinct, offsets_of, ranges, windows
from mmprep.units import size_text
from mmprep.work.context import Context
from mmprep.work.failures import failure_record, find_outcomes
from mmprep.work.files import Files
from mmprep.work.items import Items
from mmprep.work.ledger import Ledger
from mmprep.work.plans import Plans
from mmprep.work.supervised import run_on_files

_WINDOW = 20_000
_ROUNDS = 4  # A lost machine takes its open shards with it, and their items are then decoded again.
_SORTED_FROM_SECONDS = 0.1  # Cheaper files stay in manifest order, which is kinder to a disk.

_Failures = dict[bytes, RowError]  # the transient failures of this run, by the request's key


@dataclass(frozen=True)
class _Shared:
    """Every job of this stage is given this."""

    folder: Folder
    settings: DecodeSettings
    family: Family
    tensors_per_shard: int
    threads: int


@dataclass(frozen=True)
class _Pass:
    """All that is wanted from one file, or from one list of frame files, is decoded in one pass."""

    files: list[MediaFile]
    probe: bytes
    salt: bytes
    keys: list[bytes]
    plans: list[str]
    cost_seconds: float


def decode(context: Context, files: Files, ledger: Ledger, *, reuse: Folder | None) -> Items:
    """Store the media, and reject the entries whose media cannot be decoded. `reuse` is a dataset to take from."""
    plans = ledger.plans
    request_keys = plans.requests.column("key")
    request_of_item, item_of_request = distinct(request_keys)
    keys = request_keys[request_of_item]
    file_of_item = files.file_of_mention[plans.first_mentions_of(request_of_item)]
    salts = files.table.column("salt")[file_of_item]

    cache = media_cache_with(context.folder, keys, reuse)
    record_of_item = find_outcomes(cache, keys, salts)
    reused = int(_is_stored(cache, record_of_item).sum())
    is_missing = record_of_item < 0
    if is_missing.any():
        _check_pyav(files, file_of_item[is_missing])
        _check_space(
            context, total=plans.stored_bytes(request_of_item), needed=plans.stored_bytes(request_of_item[is_missing])
        )

    failures: _Failures = {}
    for _ in range(_ROUNDS):
        if not is_missing.any():
            break
        failures |= _decode_requests(context, files, plans, request_of_item[is_missing], cache)
        if len(copies := _requests_for_copies(files, plans, failures)):
            _decode_requests(context, files, plans, copies, cache)
        cache = open_media_cache(context.folder)
        record_of_item = find_outcomes(cache, keys, salts)
        is_missing = (record_of_item < 0) & ~np.isin(keys, np.array(list(failures), KEY_DTYPE))
    if is_missing.any():
        location = context.folder.location
        raise BuildError(f"Decoded media keeps vanishing from {location}. Check the disk and the workers.")

    is_stored = _is_stored(cache, record_of_item)
    context.done.media_reused += reused
    context.done.media_decoded += int(is_stored.sum()) - reused
    items = Items(item_of_request, record_of_item, cache.records)
    _reject_entries(ledger, items, np.flatnonzero(~is_stored[item_of_request]), failures)
    return items


def _requests_for_copies(files: Files, plans: Plans, failures: _Failures) -> np.ndarray:
    """For each item whose file has changed, return a request that names another file with its content, if any does."""
    changed = [key for key, error in failures.items() if error.reason == Reason.MEDIA_CHANGED]
    if not changed:
        return np.empty(0, np.int64)
    keys = plans.requests.column("key")
    requests = np.flatnonzero(np.isin(keys, np.array(changed, KEY_DTYPE)))
    file_of_request = files.file_of_mention[plans.first_mentions_of(requests)]
    first_requests, item_of_request = distinct(keys[requests])
    copies = requests[file_of_request != file_of_request[first_requests][item_of_request]]
    return copies[distinct(keys[copies])[0]]


def _is_stored(cache: Cache, records: np.ndarray) -> np.ndarray:
    """Say of each record, which may be -1 for none, whether it is that of a stored item and not of a failure."""
    is_stored = records >= 0
    is_stored[is_stored] = ~cache.records.is_set("reason")[records[is_stored]]
    return is_stored


def _check_pyav(files: Files, wanted_files: np.ndarray) -> None:
    """Refuse before anything is decoded, if one of these files is a video that the installed PyAV is too old for."""
    if SCALES_EXACTLY:
        return
    numbers = np.unique(wanted_files)
    for window in windows(len(numbers), _WINDOW):
        probes = map(decode_probe, files.table.take(numbers[window], ["probe"])["probe"].to_pylist())
        if any(isinstance(probe, VideoProbe) and probe.backend == "pyav" for probe in probes):
            require_pyav_for_video()


def _check_space(context: Context, *, total: int, needed: int) -> None:
    free = context.folder.free_bytes()
    room = "" if free is None else f"; {size_text(free)} is free"
    context.reporter.note(f"Expected size of the media: {size_text(total)}, {size_text(needed)} of it new{room}.")
    if free is not None and needed > free:
        raise BuildError(
            f"The media needs {size_text(needed)}, and {context.folder.location} has {size_text(free)} free. "
            "Free some space (`mmprep gc`), ask for fewer pixels or frames, or --set decode.store=jpeg."
        )


def _decode_requests(context: Context, files: Files, plans: Plans, requests: np.ndarray, cache: Cache) -> _Failures:
    """Have the workers store these requests. Permanent failures go into `cache`, and the others are returned."""
    pass_count, passes = _passes(files, plans, requests)
    mean_bytes = plans.stored_bytes(requests) / len(requests)
    shared = _Shared(
        context.folder,
        context.recipe.decode,
        context.family,
        tensors_per_shard=min(len(requests), 16 + int(4 * SHARD_BYTES / max(mean_bytes, 1))),
        threads=min(max(1, context.executor.workers // pass_count), 16),  # With few files, each gets several cores.
    )
    failures = {}
    with context.reporter.progress("Decoding", len(requests), "media") as advance:
        for done, result in run_on_files(context, _run_passes, shared, passes, lambda each: each.cost_seconds):
            errors = dict.fromkeys(done.keys, result) if isinstance(result, RowError) else result
            for key, error in errors.items():
                if error.reason in PERMANENT_REASONS:
                    cache.add(failure_record(key, done.salt, error))
                else:
                    failures[key] = error
            advance(len(done.keys))
        context.executor.on_every_worker(_finish)
        recover_open_shards(context.folder)
        cache.flush()
    return failures


def _passes(files: Files, plans: Plans, requests: np.ndarray) -> tuple[int, Iterator[_Pass]]:
    """Group the requests by file. Return the number of passes, and the passes, costliest first."""
    first_mentions = plans.first_mentions_of(requests)
    file_counts = plans.requests.column("mention_count")[requests]
    # A list of frame files is a pass of its own, even if its first frame is also an image. So it gets a negative label.
    labels = np.where(file_counts > 1, -1 - np.arange(len(requests)), files.file_of_mention[first_mentions])
    first_requests, pass_of_request = distinct(labels)

    # A pass's turn is its place in the running order. The requests are sorted by their pass's turn.
    costs = np.bincount(pass_of_request, plans.requests.column("cost_seconds")[requests])
    # A manifest's members keep their order too, since going back in it means reading a row group again.
    is_member = files.table.is_set("container")[files.file_of_mention[first_mentions[first_requests]]]
    running_order = np.argsort(np.where((costs < _SORTED_FROM_SECONDS) | is_member, 0, -costs), kind="stable")
    turn_of_request = inverse(running_order)[pass_of_request]
    costs = costs[running_order]
    by_pass = np.argsort(turn_of_request, kind="stable")
    offsets = offsets_of(np.bincount(turn_of_request))

    def passes() -> Iterator[_Pass]:
        for window in windows(len(costs), _WINDOW):
            bounds = offsets[window.start : window.stop + 1]
            wanted = plans.requests.take(requests[by_pass[bounds[0] : bounds[-1]]], ["key", "plan"]).to_pydict()
            leaders = by_pass[bounds[:-1]]  # A pass's first request names its files.
            mentions = ranges(first_mentions[leaders], file_counts[leaders])
            found = files.table.take(files.file_of_mention[mentions], ["file", "probe", "salt"]).to_pydict()
            file_bounds, request_bounds = offsets_of(file_counts[leaders]).tolist(), (bounds - bounds[0]).tolist()
            for number, cost in enumerate(costs[window].tolist()):
                first_file, own_requests = file_bounds[number], slice(*request_bounds[number : number + 2])
                yield _Pass(
                    files=list(map(MediaFile.decoded, found["file"][first_file : file_bounds[number + 1]])),
                    probe=found["probe"][first_file],
                    salt=found["salt"][first_file],
                    keys=wanted["key"][own_requests],
                    plans=wanted["plan"][own_requests],
                    cost_seconds=cost,
                )

    return len(costs), passes()


def _reject_entries(ledger: Ledger, items: Items, failed_requests: np.ndarray, failures: _Failures) -> None:
    """Reject each entry that made one of these requests, with the cause of its first."""
    entries, firsts = np.unique(ledger.plans.entries_of(failed_requests), return_index=True)
    for window in windows(len(entries), _WINDOW):
        requests = failed_requests[firsts[window]]
        records = items.record_of_item[items.item_of_request[requests]]
        recorded = iter(items.records.take(records[records >= 0], ["reason", "message"]).to_pylist())
        reasons, messages = [], []
        for request, record in zip(
            ledger.plans.requests.take(requests, ["key", "path"]).to_pylist(), records, strict=True
        ):
            error = RowError(**next(recorded)) if record >= 0 else failures[request["key"]]
            reasons.append(error.reason)
            messages.append(f"{request['path']}: {error.message}")
        ledger.reject(entries[window], reasons, messages)


# What follows runs in a worker.

_writer: MediaWriter | None = None  # A worker's open shard outlives its jobs.


def _run_passes(shared: _Shared, passes: list[_Pass]) -> list[_Failures]:
    global _writer
    _writer = _writer or MediaWriter(shared.folder, tensors=shared.tensors_per_shard)
    return [_run_pass(shared, each, _writer) for each in passes]


def _finish() -> None:
    global _writer
    close_container()
    forget_inflated()
    writer, _writer = _writer, None
    if writer is not None:
        writer.seal()


def _run_pass(shared: _Shared, wanted: _Pass, writer: MediaWriter) -> _Failures:
    """Store the items of a pass. Return the errors of those that failed."""
    decoder = _Decoder(shared, wanted)
    failures: _Failures = {}
    while decoder.left:
        # Only reading is retried and blamed on the file. A failure to store, such as a full disk, is the build's.
        result = result_or_error(decoder.next_item, shared.settings)
        if isinstance(result, RowError):
            return failures | dict.fromkeys(decoder.left, result)
        key, item = result
        plan = decoder.left.pop(key)
        encoding = encoding_for(shared.settings.store, plan)
        try:
            stored = CODECS[encoding].encode(shared.family.to_store(plan, item.data))
        except (MemoryError, RowError) as error:
            failures[key] = error if isinstance(error, RowError) else out_of_memory()
            continue
        writer.add(
            key,
            stored.tensor,
            encoding=encoding,
            frame_ends=stored.frame_ends,
            backend=item.backend,
            method=item.method,
        )
    return failures


class _Decoder:
    """This decodes a pass item by item. After an exception it starts again, with the plans that are still `left`."""

    def __init__(self, shared: _Shared, wanted: _Pass) -> None:
        self._shared, self._files, self._probe = shared, wanted.files, decode_probe(wanted.probe)
        self.left = dict(zip(wanted.keys, map(decode_plan, wanted.plans), strict=True))
        self._watch, self._pass_bytes = Watch(wanted.files), PASS_BYTES
        self._running: Iterator[tuple[bytes, Decoded]] | None = None

    def next_item(self) -> tuple[bytes, Decoded]:
        """Return an item that was decoded from the content which its key stands for."""
        while True:
            try:
                return self._watch.read(self._advance, restart=self._restart)
            except Exception as error:
                self._restart()
                if isinstance(error, RowError) or not is_out_of_memory(error) or not self._can_hold_less():
                    raise
            self._pass_bytes //= 2
            gc.collect()  # The failed pass's arrays may be caught in a cycle with its traceback.

    def _can_hold_less(self) -> bool:
        return len(self.left) > 1 and self._pass_bytes > min(plan.nbytes for plan in self.left.values())

    def _restart(self) -> None:
        self._running = None

    def _advance(self) -> tuple[bytes, Decoded]:
        self._running = self._running or self._start()
        return next(self._running)

    def _start(self) -> Iterator[tuple[bytes, Decoded]]:
        keys, plans = list(self.left), list(self.left.values())
        backend, threads = self._shared.settings.backend, self._shared.threads
        items = decode_plans(
            self._files, self._probe, plans, backend=backend, threads=threads, pass_bytes=self._pass_bytes
        )
        return ((keys[item.number], item) for item in items)
