"""The answers that stand most often in a dataset are found here. Boilerplate and refusals show up among them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mmprep.common.arrays import one_array, to_numpy
from mmprep.dataset.reader import Reader
from mmprep.dataset.shard_reader import PackTokens
from mmprep.inspect.sample_view import SampleViewer
from mmprep.models.batch_formats import TRAINED
from mmprep.packing.order import members, permutation


class ShardTokens(NamedTuple):
    """Some samples of one shard lie at these places of its tokens."""

    samples: np.ndarray  # in the order that they lie in
    starts: np.ndarray
    stops: np.ndarray
    ids: np.ndarray
    flags: np.ndarray
    loss_weights: np.ndarray | None


class SampleTokens:
    """This knows where the tokens of one split's samples lie."""

    def __init__(self, reader: Reader, split: str) -> None:
        self._reader, samples = reader, reader.samples(split).select(["pack", "token_start", "length"])
        coded = one_array(reader.packs(split).column("shard")).dictionary_encode()
        self.shards: list[str] = coded.dictionary.to_pylist()
        self.shard_of_sample = to_numpy(coded.indices)[to_numpy(samples["pack"])]
        self.starts, self.lengths = to_numpy(samples["token_start"]), to_numpy(samples["length"])

    def by_shard(self, samples: np.ndarray) -> Iterator[ShardTokens]:
        for places in members(self.shard_of_sample[samples]):
            own = samples[places][np.argsort(self.starts[samples[places]])]
            first = int(self.starts[own[0]])
            starts = self.starts[own] - first
            stops = starts + self.lengths[own]
            shard = self.shards[self.shard_of_sample[own[0]]]
            tokens = self._reader.pack_tokens(PackTokens(shard, first, first + int(stops[-1]), checksum=None))
            ids = tokens["input_ids"].astype(np.int32)
            yield ShardTokens(own, starts, stops, ids, tokens["token_flags"], tokens.get("loss_weights"))

    def hashes(self, samples: np.ndarray) -> np.ndarray:
        """Return a hash of each of these samples' ids, of which are trained on, and of their loss weights."""
        hashes = np.zeros(len(self.starts), np.uint64)
        for shard in self.by_shard(samples):
            words = shard.ids.view(np.uint32) | shard.flags.astype(np.uint32) << 28
            if shard.loss_weights is not None:  # A weight of 1 changes nothing.
                words ^= shard.loss_weights.view(np.uint32) ^ np.float32(1).view(np.uint32)
            hashes[shard.samples] = span_hashes(words, shard.starts, shard.stops)
        return hashes[samples]


def span_hashes(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the hash of each `values[start:stop]`."""
    spans = map(values.data.__getitem__, starmap(slice, zip(starts.tolist(), stops.tolist(), strict=True)))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, spans), np.uint64, len(starts))


_MOST_TOKENS = 1 << 29
_MOST_DETAILS = 1_000_000
_BY_COUNT, _BY_LENGTH = 6, 4
_ANSWER = np.dtype([("hash", np.uint64), ("sample", np.int64), ("start", np.int32), ("length", np.int32)])


@dataclass(frozen=True)
class RepeatedAnswer:
    text: str
    copies: int
    sample: int  # the first that has it


@dataclass(frozen=True)
class RepeatedAnswers:
    answers: list[RepeatedAnswer]
    checked: int  # samples


def find_repeated_answers(viewer: SampleViewer) -> RepeatedAnswers:
    """An answer is a run of trained tokens. Where none is trained on, it is a ground truth or a caption."""
    has_labels = viewer.task.needs_model and not (
        viewer.task.ends_with_generation_prompt or viewer.reader.family.encoders
    )
    answers, checked = _trained_runs(viewer) if has_labels else _stated_answers(viewer)
    answers = answers[np.argsort(answers["sample"], kind="stable")]
    _, firsts, copies = np.unique(answers["hash"], return_index=True, return_counts=True)
    answers, copies = answers[firsts[copies > 1]], copies[copies > 1]

    # "Yes" and "No" would hide a long answer that is repeated less often, so those that take the most room count too.
    most_often = np.lexsort((answers["sample"], -copies))[:_BY_COUNT].tolist()
    most_room = np.lexsort((answers["sample"], -(copies - 1) * answers["length"]))[: _BY_COUNT + _BY_LENGTH].tolist()
    found = []
    for number in list(dict.fromkeys(most_often + most_room))[: _BY_COUNT + _BY_LENGTH]:
        _, sample, start, length = answers[number].item()
        text = viewer.decode(sample, start, start + length) if has_labels else _stated_answer(viewer, sample)
        found.append(RepeatedAnswer(text, int(copies[number]), sample))
    return RepeatedAnswers(sorted(found, key=lambda answer: -answer.copies), checked)


def _trained_runs(viewer: SampleViewer) -> tuple[np.ndarray, int]:
    """Read every shard, or in a very large dataset a seeded choice of them."""
    tokens = SampleTokens(viewer.reader, viewer.split)
    shards = permutation(len(tokens.shards), "answers")
    sizes = np.bincount(tokens.shard_of_sample, tokens.lengths)[shards]
    samples = np.flatnonzero(np.isin(tokens.shard_of_sample, shards[np.cumsum(sizes) - sizes < _MOST_TOKENS]))
    runs = [_runs_in(shard, viewer.shifts_labels) for shard in tokens.by_shard(samples)]
    return np.concatenate(runs), len(samples)


def _runs_in(shard: ShardTokens, shifts_labels: bool) -> np.ndarray:
    is_trained = (shard.flags & TRAINED).astype(bool)
    if shifts_labels:  # Each flag speaks of the next token.
        is_trained = np.roll(is_trained, 1)
        is_trained[shard.starts] = False
    is_first, is_last = is_trained & ~np.roll(is_trained, 1), is_trained & ~np.roll(is_trained, -1)
    for edges in (shard.starts, shard.stops % len(is_trained)):  # No run goes on into another sample.
        is_first[edges], is_last[edges - 1] = is_trained[edges], is_trained[edges - 1]
    starts, stops = np.flatnonzero(is_first), np.flatnonzero(is_last) + 1
    owners = np.searchsorted(shard.starts, starts, "right") - 1
    is_own = starts < shard.stops[owners]  # The other split's samples may lie in between.
    starts, stops, owners = starts[is_own], stops[is_own], owners[is_own]
    columns = (
        span_hashes(shard.ids, starts, stops),
        shard.samples[owners],
        starts - shard.starts[owners],
        stops - starts,
    )
    return np.rec.fromarrays(columns, dtype=_ANSWER)


def _stated_answers(viewer: SampleViewer) -> tuple[np.ndarray, int]:
    samples = np.sort(permutation(viewer.samples.rows, "answers")[:_MOST_DETAILS]).tolist()
    texts = ((sample, _stated_answer(viewer, sample).encode(errors="replace")) for sample in samples)
    rows = [(xxhash.xxh3_64_intdigest(text), sample, 0, len(text)) for sample, text in texts if text]
    return np.array(rows, _ANSWER), len(samples)


def _stated_answer(viewer: SampleViewer, sample: int) -> str:
    details: Any = viewer.task.details_type.from_json(viewer.samples.row(sample, ["details"])[0])
    truth = getattr(details, "ground_truth", None)
    return viewer.task.caption(details) if truth is None else str(truth)
