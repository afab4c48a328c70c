"""The bucket stage takes `Tokens`, and makes `Samples`: it says which may share a pack, and cuts padded batches."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from mmprep.codes import Reason
from mmprep.common.arrays import windows
from mmprep.config.recipe import Recipe
from mmprep.errors import BuildError
from mmprep.packing import buckets as length_buckets
from mmprep.packing.buckets import fill_batches, round_up
from mmprep.packing.order import by_length, inverse, members, permutation
from mmprep.pipeline.stages.bucket_duplicates import find_duplicates
from mmprep.pipeline.stages.bucket_splits import keep_files_apart
from mmprep.pipeline.stages.pack import Loads, assign_blocks, cut_blocks
from mmprep.pipeline.stages.split_points import Sides, sides_of
from mmprep.pipeline.work.context import Context
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.plans import Files
from mmprep.pipeline.work.rows import Rows
from mmprep.pipeline.work.samples import Assignment, Samples
from mmprep.pipeline.work.tokens import Tokens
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

    def where(self, is_kept: np.ndarray) -> Self:
        if is_kept.all():
            return self
        return type(self)(*(getattr(self, field.name)[is_kept] for field in fields(self)))


def bucket(context: Context, files: Files, ledger: Ledger, tokens: Tokens) -> Samples | None:
    """Reject the candidates that fit no pack or no split, and put the others in buckets.

    Return None if none is left.
    """
    settings = context.recipe.bucket
    group_names, group_of_row = _groups(ledger.rows)
    sides = sides_of(context, ledger.rows, files)
    kept = _sizes_of(context, ledger, tokens, group_of_row, sides)
    _reject_misfits(context, ledger, kept)
    shared_file = keep_files_apart(context, files, ledger, sides)
    kept = kept.where(ledger.is_accepted[kept.candidates])
    if not len(kept.candidates):
        return None
    drop = context.recipe.rows.duplicates == "drop"
    duplicates = find_duplicates(ledger, tokens, kept.candidates, kept.splits == 1, drop=drop)
    duplicates = replace(duplicates, validation_example=shared_file or duplicates.validation_example)
    kept = kept.where(ledger.is_accepted[kept.candidates])

    edges = length_buckets.bucket_edges(
        kept.sizes, count=settings.count, low=settings.min, high=settings.max, spacing=settings.spacing
    )
    shapes = ledger.plans.candidates.column("shape")[kept.candidates]
    buckets = _combinations(kept.splits, kept.groups, shapes, length_buckets.bucket_numbers(kept.sizes, edges))
    del shapes

    batches = padded_sizes = padding = room = None
    if context.recipe.pack.layout == "padded":
        batches = _batches(context, ledger, kept, buckets)
        is_batched = batches.pack_of_sample >= 0
        dropped = kept.candidates[~is_batched]
        message = "its batch is incomplete, and bucket.drop_last is set. Unset it to keep every sample."
        ledger.reject(dropped, [Reason.INCOMPLETE_BATCH] * len(dropped), [message] * len(dropped))
        if not is_batched.any():
            return None
        kept, buckets = kept.where(is_batched), buckets[is_batched]
        batches = replace(batches, pack_of_sample=batches.pack_of_sample[is_batched])
        padded_sizes = length_buckets.padded_sizes(kept.aligned_sizes, batches.pack_of_sample)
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
    return [names[number] for number in order], inverse(np.array(order, np.int32))[number_of_row]


def _sizes_of(context: Context, ledger: Ledger, tokens: Tokens, group_of_row: np.ndarray, sides: Sides) -> _Sizes:
    recipe, candidates, planned = context.recipe, ledger.accepted(), ledger.plans.candidates
    lengths = tokens.column("length", candidates)
    if recipe.bucket.by == "duration":
        sizes = aligned_sizes = planned.column("seconds")[candidates]
    else:
        sizes, aligned_sizes = lengths, round_up(lengths, recipe.pack.multiple)
        if recipe.pack.layout == "padded" and len(context.task.sequence_names) > 1:
            aligned_sizes = _padded_rows(context.task, tokens, candidates)
    rows = ledger.plans.row_of_candidate[candidates]
    return _Sizes(
        candidates=candidates,
        lengths=lengths,
        visual_tokens=tokens.column("image_tokens", candidates) + tokens.column("video_tokens", candidates),
        sizes=sizes,
        aligned_sizes=aligned_sizes,
        splits=sides.is_held_out[rows].astype(np.int8),
        groups=group_of_row[rows],
    )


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
        chosen = is_misfit & ledger.is_accepted[found.candidates]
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
    numbers = np.zeros(len(columns[0]), np.int32)
    for values in columns:
        if values.min() < values.max():
            ranks = _ranks(values)
            numbers = _ranks(numbers * (np.int64(ranks.max()) + 1) + ranks)
    return numbers


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's place among the distinct ones. For few of those, this takes less than `return_inverse`."""
    return np.searchsorted(np.unique(values), values).astype(np.int32)


def _batches(context: Context, ledger: Ledger, kept: _Sizes, buckets: np.ndarray) -> Assignment:
    settings, loads = context.recipe.bucket, Loads(kept.aligned_sizes, kept.visual_tokens, buckets)
    if settings.drop_last or settings.order == "random":  # Each block would drop a batch, or mix only neighbours.
        blocks = [np.arange(len(buckets))]
    else:
        blocks = cut_blocks(ledger.plans, kept.candidates, loads, settings.budget or context.recipe.pack.seq_len)
    return assign_blocks(context, make_batches, blocks, loads)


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
