"""Decode: each distinct media request that is not stored yet → media/*.safetensors."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from mmprep.errors import MmprepError, RowError
from mmprep.media.retry import PERMANENT_REASONS
from mmprep.media.types import MediaFile
from mmprep.stages import media_tasks
from mmprep.stages.context import Build
from mmprep.stages.ledger import Ledger
from mmprep.stages.media_tasks import FileRequests
from mmprep.stages.plan import Plans
from mmprep.stages.probe import Probes, failure_record, find_outcomes
from mmprep.stages.supervised import run_on_files
from mmprep.store.cache import Cache
from mmprep.store.folders import open_folder
from mmprep.store.media_writer import SHARD_BYTES, open_media_cache, recover_open_shards
from mmprep.store.reuse import adopt_from_versions, take_media
from mmprep.store.tables import KEY_DTYPE, FragmentedTable, distinct, offsets_of, ranges
from mmprep.units import size_text

_WINDOW = 20_000
_ROUNDS = 4
_SORTED_FROM_SECONDS = 0.1  # Cheaper files stay in manifest order, which is kinder to a disk.


@dataclass(frozen=True)
class Media:
    firsts: np.ndarray  # for each distinct item, the first request for it
    numbers: np.ndarray  # for each request, its distinct item
    records: FragmentedTable
    stored_at: np.ndarray  # for each distinct item, its row in `records`


def decode(build: Build, probes: Probes, plans: Plans, ledger: Ledger) -> Media:
    keys = plans.requests.column("key")
    firsts, numbers = distinct(keys)
    keys = keys[firsts]
    salts = probes.facts.column("salt")[probes.numbers[_first_sources(probes, plans, firsts)]]
    cache = _stored(build, keys)
    stored_at = find_outcomes(cache, keys, salts)
    missing = stored_at < 0
    reused = int((~cache.records.is_set("reason")[stored_at[~missing]]).sum())
    _check_space(build, plans, firsts, missing)

    failures: dict[bytes, RowError] = {}  # for passing reasons, so they are not stored
    for _ in range(_ROUNDS):  # A lost machine takes its open shards with it.
        if not missing.any():
            break
        _run(build, probes, plans, firsts[missing], cache, failures)
        cache = open_media_cache(build.folder)
        stored_at = find_outcomes(cache, keys, salts)
        missing = (stored_at < 0) & ~np.isin(keys, np.array(list(failures), KEY_DTYPE))
    if missing.any():
        raise MmprepError(
            f"Decoded media keeps vanishing from {build.folder.location}. Check the disk and the workers."
        )

    failed = np.append(cache.records.is_set("reason"), True)[stored_at]
    build.done["media_reused"] += reused
    build.done["media_decoded"] += int((~failed).sum()) - reused
    media = Media(firsts, numbers, cache.records, stored_at)
    _reject_failed(plans, ledger, media, failed, failures)
    return media


def _stored(build: Build, keys: np.ndarray) -> Cache:
    """Return what is stored, after taking what is missing from published versions and from `--reuse`."""
    cache = open_media_cache(build.folder)
    if (missing := cache.find(keys) < 0).any() and adopt_from_versions(build.folder, keys[missing]):
        cache = open_media_cache(build.folder)
    if build.options.reuse is not None and (missing := cache.find(keys) < 0).any():
        take_media(build.folder, open_folder(build.options.reuse), keys[missing])
        cache = open_media_cache(build.folder)
    return cache


def stored_size(build: Build, plans: Plans, requests: np.ndarray) -> int:
    return int(plans.requests.column("nbytes")[requests].sum())


def _check_space(build: Build, plans: Plans, requests: np.ndarray, missing: np.ndarray) -> None:
    if not missing.any():
        return
    needed, free = stored_size(build, plans, requests[missing]), build.folder.free_bytes()
    total = stored_size(build, plans, requests)
    room = "" if free is None else f"; {size_text(free)} is free"
    build.reporter.note(f"Expected size of the media: {size_text(total)}, {size_text(needed)} of it new{room}.")
    if free is not None and needed > free:
        raise MmprepError(
            f"The media needs {size_text(needed)}, and {build.folder.location} has {size_text(free)} free. "
            "Free some space (`mmprep gc`), ask for fewer pixels or frames, or --set decode.store=jpeg."
        )


def _run(
    build: Build, probes: Probes, plans: Plans, requests: np.ndarray, cache: Cache, failures: dict[bytes, RowError]
) -> None:
    count, jobs = _jobs(probes, plans, requests)
    mean_bytes = stored_size(build, plans, requests) / len(requests)
    shared = media_tasks.Shared(
        build.folder,
        build.recipe.decode,
        tensors_per_shard=min(len(requests), 16 + int(4 * SHARD_BYTES / max(mean_bytes, 1))),
        threads=min(max(1, build.executor.workers // count), 16),
    )
    with build.reporter.progress("Decoding", len(requests), "media") as advance:
        for job, errors in run_on_files(build, media_tasks.decode_files, shared, jobs, lambda job: job.cost_seconds):
            for number, error in (
                dict.fromkeys(range(len(job.keys)), errors) if isinstance(errors, RowError) else errors
            ).items():
                if error.reason in PERMANENT_REASONS:
                    cache.add(failure_record(job.keys[number], job.salt, error))
                else:
                    failures[job.keys[number]] = error
            advance(len(job.keys))
        build.executor.on_every_worker(media_tasks.seal_shard)
        recover_open_shards(build.folder)
        cache.flush()


def _first_sources(probes: Probes, plans: Plans, requests: np.ndarray) -> np.ndarray:
    chunks = np.searchsorted(plans.requests.offsets, requests, "right") - 1
    return plans.requests.column("first_source")[requests] + probes.sources.offsets[chunks]


def _jobs(probes: Probes, plans: Plans, requests: np.ndarray) -> tuple[int, Iterator[FileRequests]]:
    """Group the requests by file. Return the number of jobs, and the jobs, costliest first."""
    sources = _first_sources(probes, plans, requests)
    source_counts = plans.requests.column("source_count")[requests]
    # A list of frame files is a job of its own, even if its first frame is also an image.
    _, job_numbers = distinct(np.where(source_counts > 1, -1 - np.arange(len(requests)), probes.numbers[sources]))
    costs = np.bincount(job_numbers, plans.requests.column("cost_seconds")[requests])
    job_order = np.argsort(np.where(costs < _SORTED_FROM_SECONDS, 0, -costs), kind="stable")
    order = np.argsort(np.argsort(job_order)[job_numbers], kind="stable")
    bounds = offsets_of(np.bincount(job_numbers)[job_order])

    def jobs() -> Iterator[FileRequests]:
        for first in range(0, len(job_order), _WINDOW):
            starts = bounds[first : first + _WINDOW + 1]
            wanted = plans.requests.take(requests[order[starts[0] : starts[-1]]], ["key", "plan"]).to_pydict()
            leaders = order[starts[:-1]]
            fact_rows = probes.numbers[ranges(sources[leaders], source_counts[leaders])]
            facts = probes.facts.take(fact_rows, ["file", "probe", "salt"]).to_pydict()
            files_from, plans_from = offsets_of(source_counts[leaders]).tolist(), (starts - starts[0]).tolist()
            for at in range(len(leaders)):
                own = slice(plans_from[at], plans_from[at + 1])
                yield FileRequests(
                    [
                        msgspec.msgpack.decode(f, type=MediaFile)
                        for f in facts["file"][files_from[at] : files_from[at + 1]]
                    ],
                    facts["probe"][files_from[at]],
                    facts["salt"][files_from[at]],
                    wanted["key"][own],
                    wanted["plan"][own],
                    float(costs[job_order[first + at]]),
                )

    return len(job_order), jobs()


def _reject_failed(
    plans: Plans, ledger: Ledger, media: Media, failed: np.ndarray, failures: dict[bytes, RowError]
) -> None:
    requests = np.flatnonzero(failed[media.numbers])
    entries, firsts = np.unique(np.searchsorted(plans.request_offsets, requests, "right") - 1, return_index=True)
    for start in range(0, len(entries), _WINDOW):
        chosen = requests[firsts[start : start + _WINDOW]]
        stored_at = media.stored_at[media.numbers[chosen]]
        lasting = iter(media.records.take(stored_at[stored_at >= 0], ["reason", "message"]).to_pylist())
        reasons, messages = [], []
        for request, at in zip(plans.requests.take(chosen, ["key", "path"]).to_pylist(), stored_at, strict=True):
            error = RowError(**next(lasting)) if at >= 0 else failures[request["key"]]
            reasons.append(error.reason)
            messages.append(f"{request['path']}: {error.message}")
        ledger.reject(entries[start : start + _WINDOW], reasons, messages)
