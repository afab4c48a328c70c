"""A dry run gives these estimates in place of publishing."""

import time
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from mmprep.codes import code_of
from mmprep.common.arrays import distinct
from mmprep.dataset.codecs.registry import stores
from mmprep.dataset.paths import PublishedPaths
from mmprep.dataset.shards import header_room
from mmprep.encoders.registry import open_encoder
from mmprep.encoders.source import EncoderSource
from mmprep.media.types import Plan, decode_plan
from mmprep.pipeline.encoder_setup import ask_encoder
from mmprep.pipeline.work.context import Context
from mmprep.pipeline.work.items import expected_media_bytes
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.plans import Files, Plans
from mmprep.pipeline.work.samples import Samples
from mmprep.pipeline.work.tokens import Tokens

_OTHER_LENGTHS = tuple(1 << power for power in range(9, 18))
_TIMED_SIDE = 128
_INDEX_BYTES = {"files": 8000, "sample": 150, "media": 450}


def fit_shares(lengths: np.ndarray, seq_len: int) -> dict[int, float]:
    """Return the share of samples that would fit at other sequence lengths, up to the first that takes them all."""
    shares = {}
    for limit in sorted({*_OTHER_LENGTHS, seq_len}):
        shares[limit] = float((lengths <= limit).mean())
        if shares[limit] == 1 and limit >= seq_len:
            break
    return shares


def warnings(
    ledger: Ledger, tokens: Tokens, samples: Samples, paths: PublishedPaths
) -> tuple[dict[str, int], dict[str, str]]:
    """Return the number of samples with each warning, most common first, and the first of each."""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    candidates = np.sort(samples.candidates)
    for _, held in ledger.plans.candidates.by_fragment(candidates):
        own = candidates[held]
        stages = (table.take(own, ["warnings"])["warnings"].to_pylist() for table in (ledger.plans.candidates, tokens))
        for candidate, of_plan, of_tokens in zip(own.tolist(), *stages, strict=True):
            first_of_code = {code_of(warning): warning for warning in reversed(of_plan + of_tokens)}
            counts.update(first_of_code.keys())
            for code in first_of_code.keys() - examples.keys():
                examples[code] = paths.place(ledger.place(candidate)) + first_of_code[code].removeprefix(code)
    return dict(counts.most_common()), examples


class Sizes(NamedTuple):
    media_bytes: dict[str, int]  # under each `decode.store` that has a meaning for the build
    other_bytes: int


def sizes(context: Context, files: Files, plans: Plans, tokens: Tokens, samples: Samples) -> Sizes:
    """Return the size of the files that a version would list."""
    requests = tokens.kept_requests(plans, samples.candidates)
    requests = requests[np.unique(plans.requests.column("key")[requests], return_index=True)[1]]
    names = stores() if has_choice_of_store(plans) else [context.recipe.decode.store]
    media = {store: int(expected_media_bytes(files, plans, requests, store).sum()) for store in names}
    return Sizes(media, _bytes_beside_media(context, plans, samples, len(requests)))


def encoder_seconds(context: Context, ledger: Ledger) -> dict[str, float]:
    """Return about how long each encoder would take for all its items. It is timed on a stand-in for a middling one."""
    plans, seconds = ledger.plans, {}
    for role, source in context.encoders.items():
        requests = np.flatnonzero(plans.is_for_encoder(role))
        requests = requests[distinct(plans.requests.column("key")[requests])[0]]
        if len(requests):
            sizes = plans.requests.column("nbytes")[requests]
            middling = requests[np.argsort(sizes)[len(sizes) * 3 // 4 :][:1]]
            plan = decode_plan(plans.requests.take(middling, ["plan"])["plan"][0].as_py())
            with context.reporter.progress(f"Timing the {role} encoder", None, ""):
                per_byte = ask_encoder(context.executor, source, _seconds_per_stored_byte, plan)
            workers = context.executor.for_encoders(source.settings.device).workers
            seconds[role] = round(per_byte * int(sizes.sum()) / min(workers, len(requests)), 1)
    return seconds


def _seconds_per_stored_byte(source: EncoderSource, plan: Plan) -> float:
    """This runs in a worker. A large clip would take a CPU minutes, so there a corner of it is timed."""
    encoder, share = open_encoder(source), 1.0
    stand_in: Any = plan.text
    if plan.kind == "audio":
        stand_in = np.zeros(plan.shape, np.float32)
    elif plan.kind != "text":
        side = _TIMED_SIDE if encoder.device.type == "cpu" else None
        stand_in = np.zeros(plan.shape, np.uint8)[:, :side, :side]
        share = stand_in.size / plan.nbytes
    encoder.encode([encoder.example()])
    started = time.perf_counter()
    encoder.encode([stand_in])
    return (time.perf_counter() - started) / (share * plan.stored_nbytes)


def has_choice_of_store(plans: Plans) -> bool:
    """Say whether there is media, and it is not a model's tensors. The first request speaks for all."""
    first_plans = plans.requests.take(np.arange(min(len(plans.requests), 1)), ["plan"])["plan"].to_pylist()
    return any(plan.processed is None and plan.encoded is None for plan in map(decode_plan, first_plans))


def _bytes_beside_media(context: Context, plans: Plans, samples: Samples, item_count: int) -> int:
    tokenizer = sum(about.size for about in context.folder.files_in("tokenizer").values())
    id_bytes = 2 if tokenizer < 5 << 20 else 4  # A vocabulary of over 65,536 tokens takes a larger file.
    token_bytes = id_bytes + 1 + 2 * context.family.position_rows  # an id, its flags and its positions

    index = _INDEX_BYTES["files"] + _INDEX_BYTES["sample"] * len(samples) + _INDEX_BYTES["media"] * item_count
    extras = sum(fragment["extras"].nbytes for fragment in plans.rows.table)
    return header_room(1) * item_count + int(samples.lengths.sum()) * token_bytes + tokenizer + index + extras
