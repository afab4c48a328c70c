"""A version's fingerprint is a hash of its content, whatever files that lies in."""

import numpy as np
import pyarrow as pa
import xxhash

from mmprep.common.arrays import list_offsets, one_array, to_numpy
from mmprep.common.hashing import key_of
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.index import TEXT


class Fingerprint:
    """This hashes columns' values, whatever pieces they come in."""

    def __init__(self) -> None:
        self._states: dict[str, xxhash.xxh3_128] = {}
        self._merged: dict[str, bytes] = {}

    def add(self, title: str, table: pa.Table, columns: list[str]) -> None:
        for name in columns:
            self._add(f"{title}/{name}", one_array(table[name]))

    def add_media(self, table: pa.Table, store: str) -> None:
        """Add rows of the media table, of a build whose `decode.store` is `store`.

        Where an encoder's bytes may differ between machines, so may the encoding that is chosen by their size. An
        item then counts by its key, which stands for its source's content, its plan and the store.
        """
        identity = ["tensor", "encoding"] if CODECS[store].has_stable_bytes else ["key"]
        self.add("media", table, ["plan", *identity])

    def _add(self, name: str, array: pa.Array) -> None:
        state = self._states.setdefault(name, xxhash.xxh3_128())
        if pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
            state.update(np.diff(list_offsets(array)).tobytes())
            self._add(f"{name}/items", array.flatten())
        elif pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
            wide = array.cast(TEXT)
            _, offsets, data = wide.buffers()
            ends = np.frombuffer(offsets or bytes(8), np.int64, len(wide) + 1, wide.offset * 8)
            state.update(np.diff(ends).tobytes())
            self._states.setdefault(f"{name}/text", xxhash.xxh3_128()).update((data or b"")[ends[0] : ends[-1]])
        else:
            state.update(to_numpy(array).tobytes())

    def digests(self) -> dict[str, bytes]:
        return self._merged | {name: state.digest() for name, state in self._states.items()}

    def merge(self, digests: dict[str, bytes]) -> None:
        """Take in the columns of other tables, which another process has hashed."""
        self._merged |= digests

    def finish(self, *more: object) -> str:
        return key_of(sorted(self.digests().items()), more).hex()
