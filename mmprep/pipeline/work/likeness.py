"""The search for near copies caches each item's perceptual hash, and its verdict on each pair that it has compared."""

import pyarrow as pa

from mmprep.common.arrays import KEY
from mmprep.common.hashing import key_of
from mmprep.media.near_copies import HASH_BYTES
from mmprep.pipeline.work.cache import CachedResults, Namespace
from mmprep.pipeline.work.context import ALGORITHMS, Context
from mmprep.pipeline.work.rows import Rows


def drops_near_copies(context: Context, rows: Rows) -> bool:
    split = context.recipe.split
    return split.near_copies == "drop" and bool(split.validation or rows.is_validation.any())


def hash_key(item_key: bytes) -> bytes:
    return key_of(ALGORITHMS["near copies"], item_key)


def open_hashes(context: Context) -> CachedResults:
    return CachedResults(context.cache, Namespace.HASHES, pa.schema({"key": KEY, "result": pa.binary(HASH_BYTES)}))


def open_verdicts(context: Context) -> CachedResults:
    return CachedResults(context.cache, Namespace.VERDICTS, pa.schema({"key": KEY, "result": pa.bool_()}))
