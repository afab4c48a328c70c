"""The report looks for near copies among all of a dataset's pictures and videos."""

from dataclasses import dataclass

import numpy as np

from mmprep.common.hamming import nearest
from mmprep.dataset.reader import Reader
from mmprep.media.frames import Item
from mmprep.media.near_copies import HASH_BYTES, MOST_DIFFERENT_BITS, NO_HASH, are_copies, perceptual_hash

_CANDIDATES = 3  # for each item
_MOST_COMPARISONS = 20_000


@dataclass(frozen=True)
class NearCopies:
    pairs: list[tuple[int, int]]  # rows of the media table: an item, and an earlier one that it is a copy of
    is_whole: bool  # If not, only the pairs with the nearest hashes were compared.


class NearCopyFinder:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._hashes = reader, dict[int, bytes]()

    def add(self, number: int, item: Item) -> None:
        if (own := perceptual_hash(item)) != NO_HASH:
            self._hashes[number] = own

    def found(self) -> NearCopies:
        """Return the near copies among the items that were added. One file at two sizes is no such pair."""
        numbers = np.array(list(self._hashes), np.int64)
        hashes = np.frombuffer(b"".join(self._hashes.values()), np.uint8).reshape(-1, HASH_BYTES)
        near = nearest(hashes, None, most_bits=MOST_DIFFERENT_BITS, count=_CANDIDATES)
        ends = np.sort(numbers[np.stack([near.asked, near.known], axis=1)], axis=1)
        candidates = list(dict.fromkeys(map(tuple, ends[np.argsort(near.distances, kind="stable")].tolist())))
        original_of: dict[int, int] = {}
        for earlier, later in candidates[:_MOST_COMPARISONS]:
            if later not in original_of and self._are_copies(earlier, later):
                original_of[later] = earlier
        return NearCopies(sorted(original_of.items()), len(candidates) <= _MOST_COMPARISONS)

    def _are_copies(self, *numbers: int) -> bool:
        one, other = (self._reader.items.row(number, ["contents", "path"]) for number in numbers)
        return (one[0] or one[1]) != (other[0] or other[1]) and are_copies(*map(self._reader.media, numbers))
