"""The tensors that are in use are copied out of media shards into new ones, which hold nothing else."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmprep.common.arrays import list_offsets, one_array, to_numpy
from mmprep.common.hashing import checksum_of_pieces
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import TENSOR, FileInfo, tensors_in, with_column
from mmprep.dataset.shards import TensorInfo, header_room, media_header, read_header, tensor_name
from mmprep.errors import DatasetError
from mmprep.packing.order import members

_SHARD_BYTES, _SHARD_TENSORS = 256 << 20, 16_384  # A new shard is gathered in memory.


class ShardUse:
    """This says which tensors of each media shard some tables of `TENSOR` name."""

    def __init__(self, tables: Iterable[pa.Table]) -> None:
        self._spans: dict[str, np.ndarray] = defaultdict(lambda: np.empty((0, 2), np.int64))
        for tensors in tables:
            shards = one_array(tensors["shard"]).dictionary_encode()
            numbers = to_numpy(shards.indices)
            spans = np.stack([to_numpy(tensors["offset"]), to_numpy(tensors["nbytes"])], axis=1)
            for rows in members(numbers):
                shard = shards.dictionary[numbers[rows[0]]].as_py()
                self._spans[shard] = np.unique(np.concatenate([self._spans[shard], spans[rows]]), axis=0)

    @property
    def shards(self) -> list[str]:
        return sorted(self._spans)

    def offsets(self, shard: str) -> set[int]:
        return set(self._spans[shard][:, 0].tolist())

    def used_bytes(self, shard: str) -> int:
        return int(self._spans[shard][:, 1].sum())

    def is_whole(self, folder: Folder, shard: str, info: FileInfo) -> bool:
        """Say whether all of a shard is in use. Its tensors lie end to end after its header."""
        return 8 + int.from_bytes(folder.read(shard, 8), "little") + self.used_bytes(shard) >= info.bytes


class TensorCopier:
    """Once `finish` has run, `files` has the new shards, and `relocated` points rows at them."""

    def __init__(self, target: Folder) -> None:
        self._target = target
        self.files: dict[str, FileInfo] = {}
        self._moves: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)  # by the old shard and the old tensor
        self._waiting: dict[str, tuple[TensorInfo, bytes]] = {}
        self._waiting_moves: list[dict[str, Any]] = []
        self._waiting_bytes = 0

    def copy(self, source: Folder, shard: str, offsets: Collection[int]) -> None:
        """Copy those of a shard's tensors that begin at these offsets, and have not been added already."""
        damaged = DatasetError(f"{source.path(shard)} is damaged. Run `mmprep verify`, then build again.")
        try:
            header = read_header(source, shard)
        except ValueError:
            raise damaged from None
        with source.open(shard) as file:
            for name, about in sorted(header.items(), key=lambda item: item[1].offset):
                if about.offset in offsets and name not in self._moves[shard]:
                    file.seek(about.offset)
                    if tensor_name(about.dtype, about.shape, data := file.read(about.nbytes)) != name:
                        raise damaged
                    self.add((shard, name), about.dtype, about.shape, data)

    def add(self, old: tuple[str, str], dtype: str, shape: tuple[int, ...], data: bytes, **changes: Any) -> None:
        """Store a tensor in the place of an old one, which is given by its shard and its name."""
        name = tensor_name(dtype, shape, data)
        if name not in self._waiting:
            self._waiting[name] = TensorInfo(dtype, shape, self._waiting_bytes, len(data)), data
            self._waiting_bytes += len(data)
        self._waiting_moves.append(move := changes | {"tensor": name, "nbytes": len(data)})
        self._moves[old[0]][old[1]] = move
        if self._waiting_bytes >= _SHARD_BYTES or len(self._waiting) >= _SHARD_TENSORS:
            self.finish()

    def finish(self) -> None:
        """Write what is waiting."""
        if not self._waiting:
            return
        start = header_room(len(self._waiting))
        tensors = {name: about._replace(offset=start + about.offset) for name, (about, _) in self._waiting.items()}
        shard, header = media_header(tensors, start)
        pieces = [header, *(data for _, data in self._waiting.values())]
        with self._target.temporary() as path:
            with open(path, "wb") as file:
                file.writelines(pieces)
            self._target.adopt(path, shard)
        self.files[shard] = FileInfo(start + self._waiting_bytes, checksum_of_pieces(pieces))
        for move in self._waiting_moves:
            move |= {"shard": shard, "offset": tensors[move["tensor"]].offset}
        self._waiting, self._waiting_moves, self._waiting_bytes = {}, [], 0

    def relocated_tensors(self, tensors: pa.Table) -> pa.Table:
        """Return a table that has the columns of `TENSOR` with the new places, or itself if none has moved."""
        if not pc.any(pc.is_in(tensors["shard"], pa.array(list(self._moves), pa.string()))).as_py():
            return tensors
        rows = [row | self._moves.get(row["shard"], {}).get(row["tensor"], {}) for row in tensors.to_pylist()]
        return pa.Table.from_pylist(rows, tensors.schema)

    def relocated(self, media: pa.Table) -> pa.Table:
        """Likewise for a table of `MEDIA`."""
        if (moved := self.relocated_tensors(tensors := tensors_in(media))) is tensors:
            return media
        values = one_array(moved.cast(TENSOR).to_struct_array())
        return with_column(media, "tensors", pa.ListArray.from_arrays(list_offsets(media["tensors"]), values))
