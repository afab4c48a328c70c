"""The bucket stage takes `Tokens`, and makes `Samples`: it says which may share a pack, and cuts padded batches."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from mmprep.codes import Reason
from mmprep.common.arrays import by_windows, constant, index_type, taken, windows
from mmprep.config.recipe import Recipe, SourceSettings
from mmprep.errors import BuildError
from mmprep.packing import buckets as length_buckets
from mmprep.packing.buckets import fill_batches, round_up
from mmprep.packing.order import by_length, inverse, members, permutation
from mmprep.pipeline.stages.bucket_duplicates import find_duplicates
from mmprep.pipeline.stages.bucket_near_copies import leave_out_near_copies
from mmprep.pipeline.stages.bucket_splits import keep_files_apart
from mmprep.pipeline.stages.pack import BlockCutter, Loads, assign_blocks, joined
from mmprep.pipeline.stages.split_points import Sides, sides_of
from mmprep.pipeline.work.context import Context
from mmprep.pipeline.work.items import Items
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.likeness import drops_near_copies
from mmprep.pipeline.work.plans import Files
from mmprep.pipeline.work.rows import Rows
from mmprep.pipeline.work.samples import Assignment, Samples
from mmprep.pipeline.work.tokens import Tokens
from mmprep.sources.sources import SOURCE_NAME
from mmprep.tasks.base import Task

_HISTOGRAM_BINS = 10
_WINDOW = 50_000


@dataclass(frozen=True)
class _Sizes:
    """What bucketing needs of the candidates that are still accepted. Each array has a value for each of them."""

    candidates: np.ndarray
    lengths: np.ndarray
    visual_tokens: np.ndarray
    sizes: np.ndarray  # in the unit of `bucket.by`: tokens or seconds
    aligned_sizes: np.ndarray  # what each takes of a batch's budget
    splits: np.ndarray
    groups: np.ndarray
    sources: np.ndarray

    def where(self, is_kept: np.ndarray) -> Self:
        if is_kept.all():
            return self
        arrays = [getattr(self, field.name) for field in fields(self)]
        distinct = {id(values): values for values in arrays}
        kept = {identity: taken(values, is_kept) for identity, values in distinct.items()}
        return type(self)(*(kept[id(values)] for values in arrays))  # Fields that share an array still do.


def bucket(context: Context, files: Files, ledger: Ledger, items: Items | None, tokens: Tokens) -> Samples | None:
    """Reject the candidates that fit no pack or no split, and put the others in buckets.

    Return None if none is left. A dry run has no `items`, and so finds no near copies.
    """
    settings = context.recipe.bucket
    group_names, group_of_row = _groups(ledger.rows)
    sides = sides_of(context, ledger.rows, files)
    kept = _sizes_of(context, ledger, tokens, group_of_row, sides)
    _reject_misfits(context, ledger, kept)
    shared_file = keep_files_apart(context, files, ledger, sides)
    del sides
    kept = kept.where(taken(ledger.is_accepted, kept.candidates))
    if not len(kept.candidates):
        return None
    near_copy = None
    if items is not None and drops_near_copies(context, ledger.rows):
        near_copy = leave_out_near_copies(context, files, ledger, items, tokens, kept.candidates, kept.splits == 1)
        kept = kept.where(taken(ledger.is_accepted, kept.candidates))
    drop = context.recipe.rows.duplicates == "drop"
    duplicates = find_duplicates(context, ledger, tokens, kept.candidates, kept.splits == 1, drop=drop)
    duplicates = replace(duplicates, validation_example=near_copy or shared_file or duplicates.validation_example)
    kept = kept.where(taken(ledger.is_accepted, kept.candidates))

    edges = length_buckets.bucket_edges(
        kept.sizes, count=settings.count, low=settings.min, high=settings.max, spacing=settings.spacing
    )
    shapes = taken(ledger.plans.candidates.column("shape"), kept.candidates)
    ranges = length_buckets.bucket_numbers(kept.sizes, edges)
    buckets = _combinations(kept.splits, kept.groups, _repeated_together(context, ledger.rows, kept), shapes, ranges)
    del shapes, ranges

    batches = padded_sizes = padding = room = None
    if context.recipe.pack.layout == "padded":
        batches = _batches(context, ledger, kept, buckets)
        is_batched = np.zeros(len(buckets), bool)
        is_batched[batches.members] = True
        dropped = kept.candidates[~is_batched]
        message = "its batch is incomplete, and bucket.drop_last is set. Unset it to keep every sample."
        ledger.reject(dropped, [Reason.INCOMPLETE_BATCH] * len(dropped), [message] * len(dropped))
        if not is_batched.any():
            return None
        if len(dropped):
            kept, buckets = kept.where(is_batched), taken(buckets, is_batched)
            batches = replace(batches, members=(np.cumsum(is_batched) - 1)[batches.members])
        padded_sizes = np.empty_like(kept.aligned_sizes)
        largest = batches.reduced(np.maximum, kept.aligned_sizes).astype(padded_sizes.dtype)
        padded_sizes[batches.members] = np.repeat(largest, np.diff(batches.offsets))
        padding = float(1 - kept.sizes.sum() / padded_sizes.sum())
        if len(context.task.sequence_names) > 1:
            room = (
                kept.aligned_sizes if settings.by != "duration" else _padded_rows(context.task, tokens, kept.candidates)
            )

    if settings.count == 1:  # One bucket would make a histogram of one bar.
        edges = np.linspace(kept.sizes.min(), kept.sizes.max(), 1 + min(_HISTOGRAM_BINS, len(np.unique(kept.sizes))))
    return Samples(
        candidates=kept.candidates,
        lengths=kept.lengths,
        visual_tokens=kept.visual_tokens,
        splits=kept.splits,
        groups=kept.groups,
        group_names=group_names,
        sources=kept.sources,
        repeats=_repeats(context, ledger.rows, kept),
        source_weights=_source_weights(context, ledger.rows, tokens, kept),
        buckets=buckets,
        batches=batches,
        histogram=length_buckets.histogram(kept.sizes, edges, padded_sizes),
        padding=padding,
        duplicates=duplicates,
        room=room,
        is_split=bool(context.recipe.split.validation or ledger.rows.is_validation.any()),
    )


def _groups(rows: Rows) -> tuple[list[str], np.ndarray]:
    """Return the groups' names, sorted, and each row's place among them."""
    names, number_of_row = rows.coded("group")
    order = sorted(range(len(names)), key=names.__getitem__)
    places = inverse(np.array(order))
    return [names[number] for number in order], by_windows(places.__getitem__, number_of_row, dtype=number_of_row.dtype)


def _sizes_of(context: Context, ledger: Ledger, tokens: Tokens, group_of_row: np.ndarray, sides: Sides) -> _Sizes:
    recipe, candidates, planned = context.recipe, ledger.accepted(), ledger.plans.candidates
    lengths = tokens.column("length", candidates)
    if recipe.bucket.by == "duration":
        sizes = aligned_sizes = planned.column("seconds")[candidates]
    else:
        sizes, aligned_sizes = lengths, round_up(lengths, recipe.pack.multiple)
        if recipe.pack.layout == "padded" and len(context.task.sequence_names) > 1:
            aligned_sizes = _padded_rows(context.task, tokens, candidates)
    rows = taken(ledger.plans.row_of_candidate, candidates)
    image_tokens, video_tokens = (tokens.column(name, candidates) for name in ("image_tokens", "video_tokens"))
    return _Sizes(
        candidates=candidates,
        lengths=lengths,
        visual_tokens=by_windows(np.add, image_tokens, video_tokens, dtype=np.int32),
        sizes=sizes,
        aligned_sizes=aligned_sizes,
        splits=taken(sides.is_held_out, rows).view(np.int8),
        groups=taken(group_of_row, rows),
        sources=taken(ledger.rows.coded(SOURCE_NAME).number_of_row, rows),
    )


def _setting_of_sources(context: Context, rows: Rows, name: str) -> np.ndarray:
    """Return a setting of each source that has rows. A MANIFEST has the default."""
    stated = {source.name: source for source in context.recipe.sources}
    return np.array([getattr(stated.get(each, SourceSettings(path=each)), name) for each in rows.coded(SOURCE_NAME)[0]])


def _source_weights(context: Context, rows: Rows, tokens: Tokens, kept: _Sizes) -> np.ndarray | None:
    weights = _setting_of_sources(context, rows, "loss_weight").astype(np.float32)
    has_weights = (weights != 1).any() or tokens.column("loss_weights", kept.candidates).any()
    return weights if has_weights else None


def _repeats(context: Context, rows: Rows, kept: _Sizes) -> np.ndarray:
    """Return how often each sample comes in an epoch."""
    of_source = _setting_of_sources(context, rows, "repeat")
    if (of_source == 1).all():
        return constant(1, len(kept.sources), np.int16)
    return by_windows(lambda own, split: np.where(split, 1, of_source[own]), kept.sources, kept.splits, dtype=np.int16)


def _repeated_together(context: Context, rows: Rows, kept: _Sizes) -> np.ndarray:
    """A pack is repeated whole, so its samples must agree in this. A curriculum repeats one source after another."""
    repeats = _repeats(context, rows, kept)
    return kept.sources if context.recipe.pack.order == "manifest" and repeats.max() > 1 else repeats


def _padded_rows(task: Task[Any], tokens: Tokens, candidates: np.ndarray) -> np.ndarray:
    """Return the room that each sample takes when each of its sequences has a row as long as their longest."""
    sizes = []
    for window in windows(len(candidates), _WINDOW):
        for row in tokens.take(candidates[window], ["details", "length"]).to_pylist():
            spans = task.sequences(task.details_type.from_json(row["details"]), row["length"], 0)
            sizes.append(len(spans) * max(span.tokens.stop - span.tokens.start for span in spans))
    return np.array(sizes, np.int64)


def _reject_misfits(context: Context, ledger: Ledger, found: _Sizes) -> None:
    pack, settings = context.recipe.pack, context.recipe.bucket

    def reject(reason: Reason, is_misfit: np.ndarray, values: np.ndarray, message: Callable[[Any], str]) -> None:
        chosen = is_misfit & taken(ledger.is_accepted, found.candidates)
        messages = [message(value) for value in values[chosen].tolist()]
        ledger.reject(found.candidates[chosen], [reason] * len(messages), messages)

    def too_long(length: int) -> str:
        return f"{length:,} tokens, and the limit is {pack.capacity:,}. {context.task.overlong_fix}."

    is_overlong = found.lengths > pack.capacity
    if pack.overlong == "error" and is_overlong.any():
        first = is_overlong.argmax()
        raise BuildError(
            f"{ledger.place(found.candidates[first])}: {too_long(found.lengths[first])} "
            f'(pack.overlong is "error"; {is_overlong.sum():,} in all.)'
        )
    reject(Reason.OVERLONG, is_overlong, found.lengths, too_long)

    if (most := pack.max_visual_tokens) is not None:
        fix = f"over pack.max_visual_tokens. Set media.max_tokens_per_sample to {most:,}."
        visual = found.visual_tokens
        reject(Reason.TOO_MANY_VISUAL_TOKENS, visual > most, visual, lambda count: f"{count:,} visual tokens, {fix}")

    no_duration = 'it has no audio or video, and bucket.by is "duration". Use "tokens".'
    reject(Reason.OUT_OF_RANGE, found.sizes == 0, found.sizes, lambda _: no_duration)

    def reject_beyond(key: str, limit: float, is_beyond: np.ndarray) -> None:
        unit = "s" if settings.by == "duration" else "tokens"
        cause = f"{unit}, and bucket.{key} is {limit:g}. Change that to keep it."
        reject(Reason.OUT_OF_RANGE, is_beyond, found.sizes, lambda size: f"{size:,g} {cause}")

    if settings.min is not None:
        reject_beyond("min", settings.min, found.sizes < settings.min)
    if settings.max is not None:
        reject_beyond("max", settings.max, found.sizes > settings.max)
    if settings.budget is not None:
        reject_beyond("budget", settings.budget, found.aligned_sizes > settings.budget)


def _combinations(*columns: np.ndarray) -> np.ndarray:
    """Number the distinct rows of some columns, in sorted order.

    The columns 0 0 1 1 and 5 2 2 2 give 1 0 2 2. Numbering again after each column keeps the products small.
    """
    numbers = constant(0, len(columns[0]), np.uint8)
    for values in columns:
        if values.min() < values.max():
            numbers = _ranks(partial(_paired, distinct=_distinct(np.copy, values)), numbers, values)
    return numbers


def _paired(numbers: np.ndarray, values: np.ndarray, *, distinct: np.ndarray) -> np.ndarray:
    return numbers * np.int64(len(distinct)) + np.searchsorted(distinct, values)


def _distinct(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Return the distinct values of `function(*arrays)`, sorted."""
    found = (np.unique(function(*(each[window] for each in arrays))) for window in windows(len(arrays[0]), _WINDOW))
    return reduce(np.union1d, found)


def _ranks(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Return the place of each value of `function(*arrays)` among the distinct ones."""
    distinct = _distinct(function, *arrays)
    dtype = np.min_scalar_type(len(distinct))
    return by_windows(lambda *some: np.searchsorted(distinct, function(*some)), *arrays, dtype=dtype)


def _batches(context: Context, ledger: Ledger, kept: _Sizes, buckets: np.ndarray) -> Assignment:
    settings, loads = context.recipe.bucket, Loads(kept.aligned_sizes, kept.visual_tokens, buckets)
    if settings.drop_last or settings.order == "random":  # Each block would drop a batch, or mix only neighbours.
        blocks = [np.arange(len(buckets), dtype=index_type(len(buckets)))]
    else:
        blocks = BlockCutter(
            ledger.plans, kept.candidates, loads, settings.budget or context.recipe.pack.seq_len
        ).blocks()
    return joined(assign_blocks(context, make_batches, blocks, loads), len(buckets))


def make_batches(recipe: Recipe, sizes: np.ndarray, visual_tokens: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    """Return each sample's batch, or -1 where `bucket.drop_last` drops it."""
    settings, pack, seed = recipe.bucket, recipe.pack, (recipe.seed, "batches")
    most, budget = recipe.max_samples, settings.budget or pack.seq_len
    batches, count = np.empty(len(sizes), np.int64), 0
    for chosen in members(buckets):
        if pack.order != "manifest":
            order = by_length(sizes[chosen], *seed) if settings.order == "sorted" else permutation(len(chosen), *seed)
            chosen = chosen[order]
        own = fill_batches(
            sizes[chosen],
            budget=budget,
            max_samples=most,
            visual=visual_tokens[chosen],
            max_visual=pack.max_visual_tokens,
        )
        batches[chosen] = count + own
        count += int(own[-1]) + 1
        if settings.drop_last:
            is_dropped = length_buckets.in_incomplete_batch(sizes[chosen], own, budget=budget, max_samples=most)
            batches[chosen[is_dropped]] = -1
    return batches
