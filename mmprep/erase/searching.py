"""Before rows are erased, some of their bytes are noted as marks. Afterwards every file is searched for those."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from mmprep.common import json_values
from mmprep.dataset.catalog import Catalog
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import Tensor
from mmprep.dataset.shard_reader import PackTokens, ShardReader
from mmprep.errors import DatasetError

MOST_MARKS = 32  # of each kind. Each costs a pass over every file.
_LONGEST_MARK, _SHORTEST_TEXT = 256, 6
_MARK_BYTES, _FEWEST_VALUES = 64, 16  # of pixels. A stretch with fewer values could stand in any picture.
_READ_BYTES = 1 << 24


@dataclass
class Marks:
    """Each kind has the bytes to look for."""

    kinds: dict[str, set[bytes]] = field(default_factory=lambda: {"media": set(), "tokens": set(), "text": set()})

    def __len__(self) -> int:
        return sum(map(len, self.kinds.values()))

    def _add(self, kind: str, mark: bytes) -> None:
        if len(self.kinds[kind]) < MOST_MARKS:
            self.kinds[kind].add(mark[-_LONGEST_MARK:])

    def add_text(self, text: str | None) -> None:
        if text and len(text) >= _SHORTEST_TEXT:
            self._add("text", text.encode(errors="replace"))

    def add_tensor(self, shards: ShardReader, tensor: Tensor, path: str) -> None:
        if "/" in path:
            self.add_text(os.path.basename(path))
        if len(self.kinds["media"]) < MOST_MARKS:
            with suppress(DatasetError):
                data = shards.stored(tensor).tensor.tobytes()
                stretches = (data[len(data) * step // 16 :][:_MARK_BYTES] for step in range(8, 16))
                if len(set(mark := max(stretches, key=lambda each: len(set(each))))) >= _FEWEST_VALUES:
                    self._add("media", mark)

    def add_sample(self, catalog: Catalog, shards: ShardReader, sample: dict, shard: str) -> None:
        self.add_text(sample["id"])
        for value in json_values.loads(sample["extras"]).values():
            self.add_text(value if isinstance(value, str) and len(value) > 4 * _SHORTEST_TEXT else None)
        if catalog.version.model.tokenizer and len(self.kinds["tokens"]) < MOST_MARKS:
            with suppress(DatasetError):
                span = PackTokens(shard, sample["token_start"], sample["token_start"] + sample["length"], None)
                self._add("tokens", shards.tokens(span)["input_ids"].tobytes())


def search(folder: Folder, marks: Marks, advance: Callable[[int], None]) -> tuple[int, dict[str, list[str]]]:
    """Return how many bytes the folder has, and the kinds of marks that each file holds, if it holds any."""
    total, found = 0, {}
    for name in folder.all_files():
        kinds: set[str] = set()
        with suppress(FileNotFoundError):
            for block, size in _blocks(folder, name):
                kinds.update(kind for kind, own in marks.kinds.items() if any(mark in block for mark in own))
                total += size
        if kinds:
            found[name] = sorted(kinds)
        advance(1)
    return total, found


def _blocks(folder: Folder, name: str) -> Iterator[tuple[bytes, int]]:
    """Yield a file in blocks that overlap by the longest mark, each with the number of its new bytes."""
    with folder.open(name, cached=False) as file:
        tail = b""
        while block := file.read(_READ_BYTES):
            yield tail + block, len(block)
            tail = block[-_LONGEST_MARK:]
