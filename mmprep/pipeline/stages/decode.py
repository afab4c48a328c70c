"""The decode stage takes `Plans`, and makes `Items`: it stores each distinct request that is not stored yet."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mmprep.codes import Reason
from mmprep.common.arrays import KEY_DTYPE, distinct, offsets_of, ranges, windows
from mmprep.common.units import size_text
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.folder import Folder
from mmprep.errors import BuildError, RowError
from mmprep.io.retry import PERMANENT_REASONS
from mmprep.io.types import MediaFile
from mmprep.media.types import VideoProbe, decode_probe
from mmprep.packing.order import inverse
from mmprep.pipeline.stages.decode_reuse import RawItems, media_cache_with
from mmprep.pipeline.stages.decode_worker import Failures, Outcome, Pass, Shared, finish, run_passes
from mmprep.pipeline.work.cache import CachedResults
from mmprep.pipeline.work.context import Context, run_on_files
from mmprep.pipeline.work.items import Items, expected_media_bytes, raw_keys
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.likeness import drops_near_copies, hash_key, open_hashes
from mmprep.pipeline.work.media_writer import open_media_cache, recover_open_shards, tensors_per_shard
from mmprep.pipeline.work.plans import Files, Plans

_WINDOW = 20_000
_ROUNDS = 4  # A lost machine takes its open shards with it, and their items are then decoded again.
_SORTED_FROM_SECONDS = 0.1  # Cheaper files stay in manifest order, which is kinder to a disk.


class Stored(NamedTuple):
    items: Items
    made: int  # the items that this run has stored
    reused: int


Store = Callable[[np.ndarray, CachedResults], Outcome]  # It stores some requests, and caches their lasting failures.


def decode(context: Context, files: Files, ledger: Ledger, *, reuse: Folder | None) -> Items:
    """Store the media, and reject the candidates whose media cannot be decoded. `reuse` is a dataset to take from.

    What passes through an encoder is left to the encode stage.
    """

    def store(requests: np.ndarray, cache: CachedResults) -> Outcome:
        raw_items = _raw_items(context, files, ledger.plans, requests, reuse)
        _check_pyav(files, files.file_of_ref[ledger.plans.first_refs_of(requests[~raw_items.has(requests)])])
        return _decode_requests(context, files, ledger.plans, requests, cache, raw_items)

    is_wanted = ~ledger.plans.requests.is_set("encoder") if context.encoders else None
    stored = store_missing(context, files, ledger, is_wanted, store, reuse=reuse)
    context.done.media_decoded += stored.made
    context.done.media_reused += stored.reused
    return stored.items


def store_missing(
    context: Context, files: Files, ledger: Ledger, is_wanted: np.ndarray | None, store: Store, *, reuse: Folder | None
) -> Stored:
    """Store each distinct request that `is_wanted` and that is not stored yet, and reject the candidates that fail."""
    plans = ledger.plans
    request_keys = plans.requests.column("key")
    request_of_item, item_of_request = distinct(request_keys)
    keys, is_own = request_keys[request_of_item], np.full(len(request_of_item), is_wanted is None)
    if is_wanted is not None:
        is_own[item_of_request[is_wanted]] = True

    cache = media_cache_with(context.cache, keys[is_own], reuse)
    result_of_item = cache.find(keys)
    reused = int((is_own & _is_stored(cache, result_of_item)).sum())
    is_missing = is_own & (result_of_item < 0)
    if is_missing.any():
        sizes = _expected_bytes(context, files, plans, request_of_item)
        _check_space(context, total=int(sizes[is_own].sum()), needed=int(sizes[is_missing].sum()))

    failures: Failures = {}
    converted = 0
    for _ in range(_ROUNDS):
        if not is_missing.any():
            break
        outcome = store(request_of_item[is_missing], cache)
        failures, converted = failures | outcome.failures, converted + outcome.converted
        if len(copies := _requests_for_copies(files, plans, failures)):
            store(copies, cache)
        cache = open_media_cache(context.cache)
        result_of_item = cache.find(keys)
        is_missing = is_own & (result_of_item < 0) & ~np.isin(keys, np.array(list(failures), KEY_DTYPE))
    if is_missing.any():
        location = context.folder.location
        raise BuildError(f"Decoded media keeps vanishing from {location}. Check the disk and the workers.")

    is_stored = _is_stored(cache, result_of_item)
    count = int((is_own & is_stored).sum())
    reused = min(reused + converted, count)  # An item that was lost may have been converted twice.
    items, has_failed = Items(item_of_request, result_of_item, cache.table), ~is_stored[item_of_request]
    _reject_candidates(
        ledger, items, np.flatnonzero(has_failed if is_wanted is None else has_failed & is_wanted), failures
    )
    return Stored(items, count - reused, reused)


def _raw_items(context: Context, files: Files, plans: Plans, requests: np.ndarray, reuse: Folder | None) -> RawItems:
    """Find those of the requests that this dataset or `reuse` holds raw, if another store is asked for."""
    folders = [context.folder] if reuse is None else [context.folder, reuse]
    if context.recipe.decode.store == "raw" or not len(requests) or not any(each.files_in("media") for each in folders):
        return RawItems.none()
    return RawItems(folders, requests, raw_keys(files, plans, requests))


def _requests_for_copies(files: Files, plans: Plans, failures: Failures) -> np.ndarray:
    """For each item whose file has changed, return a request that names another file with its content, if any does."""
    changed = [key for key, error in failures.items() if error.reason == Reason.MEDIA_CHANGED]
    if not changed:
        return np.empty(0, np.int64)
    keys = plans.requests.column("key")
    requests = np.flatnonzero(np.isin(keys, np.array(changed, KEY_DTYPE)))
    file_of_request = files.file_of_ref[plans.first_refs_of(requests)]
    first_requests, item_of_request = distinct(keys[requests])
    copies = requests[file_of_request != file_of_request[first_requests][item_of_request]]
    return copies[distinct(keys[copies])[0]]


def _is_stored(cache: CachedResults, results: np.ndarray) -> np.ndarray:
    """Say of each result, which may be -1 for none, whether it is that of a stored item and not of a failure."""
    is_stored = results >= 0
    is_stored[is_stored] = ~cache.table.is_set("reason")[results[is_stored]]
    return is_stored


def _check_pyav(files: Files, wanted_files: np.ndarray) -> None:
    """Refuse before anything is decoded, if one of these files is a video that the installed PyAV is too old for."""
    from mmprep.media.pyav_version import DECODES_VIDEO, require_pyav_for_video  # A rerun needs no PyAV.

    if DECODES_VIDEO:
        return
    numbers = np.unique(wanted_files)
    for window in windows(len(numbers), _WINDOW):
        probes = map(decode_probe, files.table.take(numbers[window], ["probe"])["probe"].to_pylist())
        if any(isinstance(probe, VideoProbe) and probe.backend == "pyav" for probe in probes):
            require_pyav_for_video()


def _expected_bytes(context: Context, files: Files, plans: Plans, requests: np.ndarray) -> np.ndarray:
    """Return each request's expected size. Its plan has stated that, unless it depends on the size of its file."""
    store = context.recipe.decode.store
    if CODECS[store].keeps_files:
        return expected_media_bytes(files, plans, requests, store)
    return plans.requests.column("nbytes")[requests]


def _check_space(context: Context, *, total: int, needed: int) -> None:
    free = context.folder.free_bytes()
    room = "" if free is None else f"; {size_text(free)} is free"
    context.reporter.note(f"Expected size of the media: {size_text(total)}, {size_text(needed)} of it new{room}.")
    if free is not None and needed > free:
        raise BuildError(
            f"The media needs {size_text(needed)}, and {context.folder.location} has {size_text(free)} free. "
            "Free some space (`mmprep gc`), ask for fewer pixels or frames, or --set decode.store=compact."
        )


def _decode_requests(
    context: Context, files: Files, plans: Plans, requests: np.ndarray, cache: CachedResults, raw_items: RawItems
) -> Outcome:
    """Have the workers store these requests. Permanent failures go into `cache`, and the others are returned."""
    pass_count, passes = passes_of(files, plans, requests, raw_items)
    shared = Shared(
        context.folder,
        context.recipe.decode,
        context.family,
        tensors_per_shard=tensors_per_shard(_expected_bytes(context, files, plans, requests)),
        threads=min(max(1, context.executor.workers // pass_count), 16),  # With few files, each gets several cores.
        wants_hashes=drops_near_copies(context, plans.rows),
    )
    context.executor.require([run_passes.__module__, "mmprep.media.decode"])
    results = run_on_files(context, run_passes, shared, passes, lambda each: each.cost_seconds)
    return collect_outcomes(context, results, cache, "Decoding", len(requests))


def collect_outcomes(
    context: Context, results: Iterable[tuple[Pass, Outcome | RowError]], cache: CachedResults, title: str, count: int
) -> Outcome:
    """Wait for the workers, and have them seal their shards. Return the failures that are not permanent."""
    total, hashes = Outcome(), open_hashes(context)
    with context.reporter.progress(title, count, "media") as advance:
        for done, result in results:
            outcome = Outcome(dict.fromkeys(done.keys, result)) if isinstance(result, RowError) else result
            total.converted += outcome.converted
            for key, perceptual_hash in outcome.hashes.items():
                hashes.add({"key": hash_key(key), "result": perceptual_hash})
            for key, error in outcome.failures.items():
                if error.reason in PERMANENT_REASONS:
                    cache.add({"key": key, "reason": error.reason, "message": error.message})
                else:
                    total.failures[key] = error
            advance(len(done.keys))
        context.executor.on_every_worker(finish)
        recover_open_shards(context.folder)
        cache.flush()
        hashes.flush()
    return total


def passes_of(files: Files, plans: Plans, requests: np.ndarray, raw_items: RawItems) -> tuple[int, Iterator[Pass]]:
    """Group the requests by file. Return the number of passes, and the passes, costliest first."""
    first_refs = plans.first_refs_of(requests)
    file_of_request = files.file_of_ref[first_refs]
    file_counts = plans.requests.column("ref_count")[requests]
    # A list of frame files is a pass of its own, even if its first frame is also an image. So it gets a negative label.
    labels = np.where(file_counts > 1, -1 - np.arange(len(requests)), file_of_request)
    first_requests, pass_of_request = distinct(labels)

    # A pass's turn is its place in the running order. The requests are sorted by their pass's turn.
    costs = np.bincount(pass_of_request, plans.requests.column("cost_seconds")[requests])
    # Media within a table keeps its order too, since going back means reading a row group again.
    is_in_table = files.table.is_set("container")[file_of_request[first_requests]]
    running_order = np.argsort(np.where((costs < _SORTED_FROM_SECONDS) | is_in_table, 0, -costs), kind="stable")
    turn_of_request = inverse(running_order)[pass_of_request]
    costs = costs[running_order]
    by_pass = np.argsort(turn_of_request, kind="stable")
    offsets = offsets_of(np.bincount(turn_of_request))

    def passes() -> Iterator[Pass]:
        for window in windows(len(costs), _WINDOW):
            bounds = offsets[window.start : window.stop + 1]
            in_window = requests[by_pass[bounds[0] : bounds[-1]]]
            wanted, raw = plans.requests.take(in_window, ["key", "plan"]).to_pydict(), raw_items.of(in_window)
            leaders = by_pass[bounds[:-1]]  # A pass's first request names its files.
            file_refs = ranges(first_refs[leaders], file_counts[leaders])
            found = files.table.take(files.file_of_ref[file_refs], ["file", "probe"]).to_pydict()
            file_bounds, request_bounds = offsets_of(file_counts[leaders]).tolist(), (bounds - bounds[0]).tolist()
            for number, cost in enumerate(costs[window].tolist()):
                first_file, own_requests = file_bounds[number], slice(*request_bounds[number : number + 2])
                yield Pass(
                    files=list(map(MediaFile.decoded, found["file"][first_file : file_bounds[number + 1]])),
                    probe=found["probe"][first_file],
                    keys=wanted["key"][own_requests],
                    plans=wanted["plan"][own_requests],
                    cost_seconds=cost,
                    raw_items=raw[own_requests],
                )

    return len(costs), passes()


def _reject_candidates(ledger: Ledger, items: Items, failed_requests: np.ndarray, failures: Failures) -> None:
    """Reject each candidate that made one of these requests, with the cause of its first."""
    candidates, firsts = np.unique(ledger.plans.candidates_of(failed_requests), return_index=True)
    for window in windows(len(candidates), _WINDOW):
        requests = failed_requests[firsts[window]]
        results = items.result_of_item[items.item_of_request[requests]]
        cached = iter(items.results.take(results[results >= 0], ["reason", "message"]).to_pylist())
        reasons, messages = [], []
        for request, result in zip(
            ledger.plans.requests.take(requests, ["key", "path"]).to_pylist(), results, strict=True
        ):
            if result >= 0:
                reason, message = next(cached).values()
            else:
                reason, message = failures[request["key"]].reason, failures[request["key"]].message
            reasons.append(reason)
            messages.append(f"{request['path']}: {message}")
        ledger.reject(candidates[window], reasons, messages)
