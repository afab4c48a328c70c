"""Writing token shards."""

import numpy as np
from safetensors.numpy import save

from mmprep.common.hashing import checksum, key_of
from mmprep.dataset.folder import Folder
from mmprep.dataset.tables import FileInfo

SHARD_TOKENS = 1 << 24


def narrowed(values: np.ndarray) -> np.ndarray:
    return values.astype(np.uint16) if values.size and values.min() >= 0 and values.max() < 1 << 16 else values


def write_pack_shard(folder: Folder, tensors: dict[str, np.ndarray]) -> tuple[str, FileInfo]:
    shard = key_of([(name, str(data.dtype), data.shape, checksum(data.data)) for name, data in tensors.items()]).hex()
    data = save(tensors, metadata={"shard": shard})
    folder.write(name := f"packs/{shard}.safetensors", data)
    return name, FileInfo(len(data), checksum(data))
