"""Bucket: samples → groups that may share a pack, and for the padded layout → batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mmprep.codes import Reason
from mmprep.errors import MmprepError
from mmprep.hashing import checksum, key_of
from mmprep.packing import buckets as length_buckets
from mmprep.packing.batches import fill_batches, round_up
from mmprep.packing.order import by_length, members, permutation
from mmprep.recipe.schema import Recipe
from mmprep.stages.context import ALGORITHMS, Build
from mmprep.stages.ledger import Ledger
from mmprep.stages.tokenize import Tokenized
from mmprep.store.cache import Memo
from mmprep.store.tables import one_array, read_table, to_numpy, write_table

_HISTOGRAM_BINS = 10


@dataclass(frozen=True)
class Buckets:
    """The arrays have a value for each sample, in manifest order."""

    entries: np.ndarray
    lengths: np.ndarray
    visual_tokens: np.ndarray
    splits: np.ndarray  # 0 for train, 1 for validation
    groups: np.ndarray  # a place in `group_names`
    group_names: list[str]
    buckets: np.ndarray  # Samples of different buckets never share a pack.
    batches: np.ndarray | None  # for the padded layout
    histogram: list[dict[str, Any]]
    padding: float | None  # its share of the batches, in the unit of `bucket.by`


def bucket(build: Build, ledger: Ledger, tokenized: Tokenized) -> Buckets | None:
    """Return None if no sample is left."""
    recipe, settings, plans = build.recipe, build.recipe.bucket, ledger.plans.entries
    entries = np.flatnonzero(ledger.alive)
    lengths = tokenized.column("length", entries).astype(np.int64)
    visual = (tokenized.column("image_tokens", entries) + tokenized.column("video_tokens", entries)).astype(np.int64)
    sizes = plans.column("seconds")[entries] if settings.by == "duration" else lengths
    _reject_misfits(recipe, ledger, entries, lengths, sizes, visual)
    if not (kept := ledger.alive[entries]).any():
        return None
    entries, lengths, visual, sizes = entries[kept], lengths[kept], visual[kept], sizes[kept]

    splits = (plans.column("split_point")[entries] < recipe.split.validation).astype(np.int8)
    group_names, groups = _groups(ledger)
    groups = groups[ledger.row_numbers[entries]]
    spread = {"low": settings.min, "high": settings.max, "spacing": settings.spacing}
    edges = length_buckets.bucket_edges(sizes, count=settings.count, **spread)  # type: ignore[arg-type]
    shapes = np.unique(plans.column("shape")[entries], return_inverse=True)[1]
    labels = np.zeros(len(entries), np.int64)
    for values in (splits, groups, shapes, length_buckets.bucket_numbers(sizes, edges)):
        labels = np.unique(labels * (int(values.max()) + 1) + values, return_inverse=True)[1]
    slots = sizes if settings.by == "duration" else round_up(lengths, recipe.pack.multiple)
    batches = _stored_batches(build, slots, visual, labels)

    padded = None
    if batches is not None:
        dropped = batches < 0
        message = "its batch is incomplete, and bucket.drop_last is set. Unset it to keep every sample."
        ledger.reject(entries[dropped], [Reason.INCOMPLETE_BATCH] * dropped.sum(), [message] * dropped.sum())
        if dropped.all():
            return None
        entries, lengths, visual, sizes, slots, splits, groups, labels, batches = (
            values[~dropped] for values in (entries, lengths, visual, sizes, slots, splits, groups, labels, batches)
        )
        padded = length_buckets.padded_sizes(slots, batches)
    if settings.count == 1:
        edges = np.linspace(sizes.min(), sizes.max(), 1 + min(_HISTOGRAM_BINS, len(np.unique(sizes))))
    histogram = length_buckets.histogram(sizes, edges, padded)
    padding = None if padded is None else float(1 - sizes.sum() / padded.sum())
    return Buckets(entries, lengths, visual, splits, groups, group_names, labels, batches, histogram, padding)


def _reject_misfits(
    recipe: Recipe, ledger: Ledger, entries: np.ndarray, lengths: np.ndarray, sizes: np.ndarray, visual: np.ndarray
) -> None:
    def reject(reason: str, misfits: np.ndarray, values: np.ndarray, message: Callable[[Any], str]) -> None:
        chosen = misfits & ledger.alive[entries]
        messages = [message(value) for value in values[chosen].tolist()]
        if messages and reason == Reason.OVERLONG and pack.overlong == "error":
            place = ledger.place(entries[chosen][0])
            raise MmprepError(f'{place}: {messages[0]} (pack.overlong is "error"; {len(messages):,} in all.)')
        ledger.reject(entries[chosen], [reason] * len(messages), messages)

    pack, settings = recipe.pack, recipe.bucket
    unit = "s" if settings.by == "duration" else "tokens"
    mend = "Raise --seq-len, shrink its media with media.max_tokens_per_sample, or cut it with pack.overlong"
    mend = "Split it with offset and duration" if recipe.task == "asr" else mend
    limit, cap = pack.capacity, pack.max_visual_tokens or np.inf
    reject(
        Reason.OVERLONG,
        lengths > limit,
        lengths,
        lambda n: f"{n:,} tokens, and the limit is {limit:,}. {mend}.",
    )
    reject(
        Reason.TOO_MANY_VISUAL_TOKENS,
        visual > cap,
        visual,
        lambda n: f"{n:,} visual tokens, over pack.max_visual_tokens. Set media.max_tokens_per_sample to {cap:,}.",
    )
    reject(
        Reason.OUT_OF_RANGE,
        sizes == 0,
        sizes,
        lambda _: 'it has no sound or video, and bucket.by is "duration". Use "tokens".',
    )
    slots = sizes if settings.by == "duration" else round_up(lengths, pack.multiple)
    for key, misfits in (
        ("min", sizes < (settings.min or 0)),
        ("max", sizes > (settings.max or np.inf)),
        ("budget", slots > ((pack.layout == "padded" and settings.budget) or np.inf)),
    ):
        text = f"and bucket.{key} is {getattr(settings, key) or 0:g}. Change that to keep it."
        reject(Reason.OUT_OF_RANGE, misfits, sizes, lambda size, text=text: f"{size:,g} {unit}, {text}")  # type: ignore[misc]


def _groups(ledger: Ledger) -> tuple[list[str], np.ndarray]:
    """Return the groups' names, sorted, and each row's place among them."""
    seen: dict[str, int] = {}
    pieces = []
    for table in ledger.rows.parts:
        coded = one_array(table["group"]).dictionary_encode()
        numbers = [seen.setdefault(name, len(seen)) for name in coded.dictionary.to_pylist()]
        pieces.append(np.array(numbers, np.int32)[coded.indices.to_numpy()])
    names = sorted(seen)
    return names, np.argsort([seen[name] for name in names]).astype(np.int32)[np.concatenate(pieces)]


def _stored_batches(build: Build, sizes: np.ndarray, visual: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    recipe, memo = build.recipe, Memo(build.folder, "buckets")
    inputs = [checksum(np.ascontiguousarray(values).data) for values in (sizes, visual, labels)]
    key = key_of(ALGORITHMS["bucket"], recipe.bucket, recipe.pack, recipe.seed, inputs)
    if (name := memo.get(key)) is None:
        batches = {"batch": make_batches(recipe, sizes, visual, labels)} if recipe.pack.layout == "padded" else {}
        name = write_table(build.folder, memo.prefix(key), pa.table({"bucket": labels} | batches))
    build.used.add(name)
    table = read_table(build.folder, name)
    return to_numpy(table["batch"]) if "batch" in table.column_names else None


def make_batches(recipe: Recipe, sizes: np.ndarray, visual: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each sample's batch, or -1 where it is dropped."""
    settings, pack = recipe.bucket, recipe.pack
    most, budget = recipe.max_samples, settings.budget or pack.seq_len
    batches, count = np.empty(len(sizes), np.int64), 0
    for chosen in members(labels):
        if pack.order != "manifest":
            seed = recipe.seed, "batches"
            chosen = chosen[
                by_length(sizes[chosen], *seed) if settings.order == "sorted" else permutation(len(chosen), *seed)
            ]
        own = fill_batches(
            sizes[chosen], budget=budget, max_samples=most, visual=visual[chosen], max_visual=pack.max_visual_tokens
        )
        batches[chosen] = count + own
        count += int(own[-1]) + 1
        if settings.drop_last:
            dropped = length_buckets.in_incomplete_batch(sizes[chosen], own, budget=budget, max_samples=most)
            batches[chosen[dropped]] = -1
    return batches
