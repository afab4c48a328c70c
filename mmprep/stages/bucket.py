"""Bucket: samples → groups that may share a pack, and for the padded layout → batches."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mmprep.errors import MmprepError
from mmprep.hashing import checksum, key_of
from mmprep.packing.batches import fill_batches, round_up
from mmprep.packing.order import by_length, members
from mmprep.recipe import Recipe
from mmprep.stages.context import ALGORITHMS, Build
from mmprep.stages.ledger import Ledger
from mmprep.stages.tokenize import Tokenized
from mmprep.store.cache import Memo
from mmprep.store.tables import one_array, read_table, to_numpy, write_table


@dataclass(frozen=True)
class Buckets:
    """Arrays with a value for each sample, in manifest order."""

    entries: np.ndarray
    lengths: np.ndarray
    splits: np.ndarray  # 0 for train, 1 for validation
    groups: np.ndarray  # a place in `group_names`
    group_names: list[str]
    buckets: np.ndarray  # Samples of different buckets never share a pack.
    batches: np.ndarray | None  # within its bucket, for the padded layout


def bucket(build: Build, ledger: Ledger, tokenized: Tokenized) -> Buckets:
    recipe = build.recipe
    _reject_overlong(recipe, ledger, tokenized)
    entries = np.flatnonzero(ledger.alive)
    lengths = tokenized.column("length", entries).astype(np.int64)
    splits = (ledger.plans.entries.column("split_point")[entries] < recipe.split.validation).astype(np.int8)
    group_names, groups = _groups(ledger)
    groups = groups[ledger.row_numbers[entries]]
    buckets = splits.astype(np.int64) * len(group_names) + groups

    memo = Memo(build.folder, "buckets")
    settings = ALGORITHMS["bucket"], recipe.bucket, recipe.pack, recipe.seed
    key = key_of(settings, checksum(lengths.data), checksum(buckets.data))
    if (name := memo.get(key)) is None:
        columns = {"bucket": buckets}
        if recipe.pack.layout == "padded":
            columns["batch"] = _batches(recipe, round_up(lengths, recipe.pack.align), buckets)
        name = write_table(build.folder, memo.prefix(key), pa.table(columns))
        build.done["samples_bucketed"] += len(entries)
    build.used.add(name)
    table = read_table(build.folder, name)
    batches = to_numpy(table["batch"]) if "batch" in table.column_names else None
    return Buckets(entries, lengths, splits, groups, group_names, to_numpy(table["bucket"]), batches)


def _reject_overlong(recipe: Recipe, ledger: Ledger, tokenized: Tokenized) -> None:
    limit, setting = recipe.pack.capacity, "--seq-len"
    if recipe.pack.layout == "padded" and (budget := recipe.bucket.budget) is not None and budget < limit:
        limit, setting = int(budget) // recipe.pack.align * recipe.pack.align, "bucket.budget"
    alive = np.flatnonzero(ledger.alive)
    lengths = tokenized.column("length", alive)
    entries = alive[lengths > limit]
    messages = [
        f"{length:,} tokens, and the limit is {limit:,}. Raise {setting}, shrink its media with "
        "media.max_tokens_per_sample, or cut it with pack.overlong."
        for length in lengths[lengths > limit].tolist()
    ]
    if messages and recipe.pack.overlong == "error":
        raise MmprepError(
            f'{ledger.place(entries[0])}: {messages[0]} (pack.overlong is "error"; {len(messages):,} in all.)'
        )
    ledger.reject(entries, ["overlong"] * len(entries), messages)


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


def _batches(recipe: Recipe, sizes: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    batches = np.empty(len(sizes), np.int64)
    budget = recipe.bucket.budget or recipe.pack.seq_len
    for chosen in members(buckets):
        if recipe.pack.order != "manifest":
            chosen = chosen[by_length(sizes[chosen], recipe.seed, "batches")]
        batches[chosen] = fill_batches(sizes[chosen], budget=budget, max_samples=recipe.bucket.max_samples)
    return batches
