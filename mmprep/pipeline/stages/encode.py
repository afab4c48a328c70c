"""The encode stage takes `Plans`, and adds to `Items` each request for codes, latents or embeddings that is missing."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from mmprep.common.arrays import windows
from mmprep.dataset.folder import Folder
from mmprep.encoders.registry import release_encoder
from mmprep.errors import RowError
from mmprep.pipeline.stages.decode import collect_outcomes, passes_of, store_missing
from mmprep.pipeline.stages.decode_reuse import RawItems
from mmprep.pipeline.stages.decode_worker import Outcome, Pass, Shared
from mmprep.pipeline.stages.encode_worker import Encoding, encode_passes
from mmprep.pipeline.work.cache import CachedResults
from mmprep.pipeline.work.context import Context, run_on_files
from mmprep.pipeline.work.items import Items
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.media_writer import tensors_per_shard
from mmprep.pipeline.work.plans import Files, Plans

_WINDOW = 20_000
_JOB_SECONDS = 2  # of decoding. Only a job's first item is not decoded while another is encoded.
_TEXT_SECONDS = 0.01


def encode(context: Context, files: Files, ledger: Ledger, *, reuse: Folder | None) -> Items:
    """Run one encoder after another, and reject the candidates whose media fails. Return all the items."""
    plans = ledger.plans
    for role in context.encoders:
        is_accepted = np.repeat(ledger.is_accepted, plans.candidates.column("requests"))
        storing = partial(_encode_requests, context, files, plans, role)
        stored = store_missing(context, files, ledger, plans.is_for_encoder(role) & is_accepted, storing, reuse=reuse)
        context.done.encoded[role] = stored.made
        context.done.media_reused += stored.reused
    context.executor.for_encoders(context.recipe.encode.device).on_every_worker(release_encoder)
    return stored.items


def _encode_requests(
    context: Context, files: Files, plans: Plans, role: str, requests: np.ndarray, cache: CachedResults
) -> Outcome:
    source = context.encoders[role]
    workers = context.executor.for_encoders(source.settings.device)
    context = replace(context, executor=workers)
    decoding = Shared(
        context.folder,
        context.recipe.decode,
        context.family,
        tensors_per_shard=tensors_per_shard(plans.requests.column("nbytes")[requests]),
        threads=min(workers.threads, 8),
        wants_hashes=False,
    )
    shared = Encoding(decoding, source, context.family.encoders[role].key, workers.threads)
    passes = _texts(plans, requests) if role == "text" else passes_of(files, plans, requests, RawItems.none())[1]
    workers.require([encode_passes.__module__, "mmprep.media.decode"])
    results: Iterator[tuple[Pass, Outcome | RowError]] = run_on_files(
        context, encode_passes, shared, passes, lambda each: each.cost_seconds, batch_seconds=_JOB_SECONDS
    )
    return collect_outcomes(context, results, cache, f"Encoding {role}", len(requests))


def _texts(plans: Plans, requests: np.ndarray) -> Iterator[Pass]:
    """A text has no file, so each is a pass with nothing to decode."""
    for window in windows(len(requests), _WINDOW):
        for key, plan in zip(*plans.requests.take(requests[window], ["key", "plan"]).to_pydict().values(), strict=True):
            yield Pass([], b"", [key], [plan], _TEXT_SECONDS, [None])
