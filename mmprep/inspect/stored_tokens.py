"""The tokens of many samples are read shard by shard, for the commands that look at all of them."""

from collections.abc import Iterator
from itertools import starmap
from typing import NamedTuple

import numpy as np
import xxhash

from mmprep.common.arrays import one_array, to_numpy
from mmprep.dataset.reader import Reader
from mmprep.packing.order import members


class ShardTokens(NamedTuple):
    """Some samples of one shard lie at these places of its tokens."""

    samples: np.ndarray  # in the order that they lie in
    starts: np.ndarray
    stops: np.ndarray
    ids: np.ndarray
    flags: np.ndarray


class SampleTokens:
    """This knows where the tokens of one split's samples lie."""

    def __init__(self, reader: Reader, split: str) -> None:
        self._reader, samples = reader, reader.samples(split).table
        coded = one_array(reader.packs(split).table["shard"]).dictionary_encode()
        self.shards: list[str] = coded.dictionary.to_pylist()
        self.shard_of_sample = to_numpy(coded.indices)[to_numpy(samples["pack"])]
        self.starts, self.lengths = to_numpy(samples["token_start"]), to_numpy(samples["length"])

    def by_shard(self, samples: np.ndarray) -> Iterator[ShardTokens]:
        for places in members(self.shard_of_sample[samples]):
            own = samples[places][np.argsort(self.starts[samples[places]])]
            first = int(self.starts[own[0]])
            starts = self.starts[own] - first
            stops = starts + self.lengths[own]
            tokens = self._reader.tokens(self.shards[self.shard_of_sample[own[0]]], first, first + int(stops[-1]))
            yield ShardTokens(own, starts, stops, tokens["input_ids"].astype(np.int32), tokens["token_flags"])

    def hashes(self, samples: np.ndarray) -> np.ndarray:
        """Return a hash of each of these samples' ids, and of which are trained on."""
        hashes = np.zeros(len(self.starts), np.uint64)
        for shard in self.by_shard(samples):
            words = shard.ids.view(np.uint32) | shard.flags.astype(np.uint32) << 28
            hashes[shard.samples] = span_hashes(words, shard.starts, shard.stops)
        return hashes[samples]


def span_hashes(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the hash of each `values[start:stop]`."""
    spans = map(values.data.__getitem__, starmap(slice, zip(starts.tolist(), stops.tolist(), strict=True)))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, spans), np.uint64, len(starts))
