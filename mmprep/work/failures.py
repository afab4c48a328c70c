"""A cache also keeps a file's permanent failure, so that the next build does not try it again.

A large file is known by a hash of only some blocks, and so can be repaired without getting another key. Its failure is
therefore kept under its key mixed with a salt: the stamp of its size and times. Any other file's salt is zeros.
"""

from typing import Any

import numpy as np

from mmprep.errors import RowError
from mmprep.store.cache import Cache
from mmprep.store.tables import KEY_DTYPE, mixed_keys

NO_SALT = bytes(16)


def find_outcomes(cache: Cache, keys: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """Return the record of each key's result, else of its permanent failure, else -1."""
    records = cache.find(keys)
    is_missing = records < 0
    records[is_missing] = cache.find(mixed_keys(keys[is_missing], salts[is_missing]))
    return records


def failure_record(key: bytes, salt: bytes, error: RowError) -> dict[str, Any]:
    """Return what to add to a cache for a permanent failure."""
    salted = mixed_keys(np.frombuffer(key, KEY_DTYPE), np.frombuffer(salt, KEY_DTYPE))
    return {"key": salted.tobytes(), "reason": error.reason, "message": error.message}
