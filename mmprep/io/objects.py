"""Object storage charges for each request, in time and in money. These ways of asking need few, or overlap them.

fsspec has neither a read that also describes its object, nor a listing that can start and stop anywhere. S3 has
both, so they go to its client directly. Other stores are asked object by object.
"""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from mmprep.io import locations

REQUESTS_IN_A_PAGE = 12  # A page of a listing costs about as much as asking for this many objects.
_PAGE_KEYS = 1000  # the most that S3 gives
_KEYS_FOR_EACH_WANTED = 20

Description = tuple[int, str]  # as `locations.describe_object` gives it


class Fetched(NamedTuple):
    data: bytes
    size: int  # of the whole object
    version: str


def request_pool(location: str) -> ThreadPoolExecutor:
    """Return this process's threads for requests. What runs in them must not wait for another of their tasks."""
    if locations.is_s3(location):  # Otherwise each thread that starts at once would make a client of its own.
        with locations.storage_errors(location):
            locations.filesystem(location).connect()
    return _pool(os.getpid())


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Threads do not cross a fork."""
    return ThreadPoolExecutor(locations.CONCURRENT_REQUESTS, "mmprep-request")


def fetch(location: str, first_bytes: int) -> Fetched:
    """Return an object's first bytes, with the size and the version that it had when they were read, or later."""
    try:
        with locations.storage_errors(location):
            storage = locations.filesystem(location)
            if _is_plain_s3(location) and first_bytes:
                from fsspec.asyn import sync

                return sync(storage.loop, _get_from_s3, storage, location, first_bytes)
        return Fetched(locations.read_range(location, 0, first_bytes), *locations.describe_object(location))
    except OSError as error:
        if "HTTP 416" not in str(error.strerror):  # An empty object has no first byte.
            raise
    return Fetched(b"", *locations.describe_object(location))


async def _get_from_s3(storage: Any, location: str, first_bytes: int) -> Fetched:
    bucket, key = bucket_and_key(location)
    span = f"bytes=0-{first_bytes - 1}"
    answer = await storage._call_s3("get_object", Bucket=bucket, Key=key, Range=span, **storage.req_kw)
    try:
        data = await answer["Body"].read()
    finally:
        answer["Body"].close()
    size = int(answer["ContentRange"].rpartition("/")[2]) if answer.get("ContentRange") else len(data)
    return Fetched(data[:first_bytes], size, locations.object_version(answer))


def bucket_and_key(location: str) -> tuple[str, str]:
    bucket, _, key = location.partition("://")[2].partition("/")
    return bucket, key


def _is_plain_s3(location: str) -> bool:
    """s3fs reads more than a bucket and a key into a version, an access point, and slashes at either end."""
    bucket, key = bucket_and_key(location)
    is_plain = bool(bucket and key) and ":" not in bucket and "?" not in key and key == key.strip("/")
    return is_plain and locations.is_s3(location)


def listable_groups(wanted: set[str], most: int) -> Iterator[list[str]]:
    """Yield the locations that may be worth a listing, in sorted groups of one bucket and at most `most`."""
    by_bucket: dict[str, list[str]] = {}
    for location in sorted(filter(_is_plain_s3, wanted)):
        by_bucket.setdefault(location.removesuffix(bucket_and_key(location)[1]), []).append(location)
    for neighbours in by_bucket.values():
        for start in range(0, len(neighbours), most):
            if len(group := neighbours[start : start + most]) >= REQUESTS_IN_A_PAGE:
                yield group


def describe_by_listing(group: Sequence[str]) -> dict[str, Description]:
    """Describe those of a group that a listing finds cheaply. The caller must ask for each of the others."""
    found: dict[str, Description] = {}
    with suppress(OSError):  # Reading may be allowed where listing is not.
        for location, description in _listed(group):
            # A service that spells an ETag in two ways would make every object look changed.
            if not found and locations.describe_object(location) != description:
                break
            found[location] = description
    return found


def _listed(group: Sequence[str]) -> Iterator[tuple[str, Description]]:
    """Each page starts at the next key that is wanted. Listing ends once it costs more than asking for each object."""
    bucket = bucket_and_key(group[0])[0]
    location_of = {bucket_and_key(location)[1]: location for location in group}
    keys = list(location_of)
    prefix = os.path.commonprefix(keys)
    passed, last_key = 0, ""
    credit = 2 * REQUESTS_IN_A_PAGE  # in requests; the first page may fall on a stray key
    while min(credit, len(keys) - passed) >= REQUESTS_IN_A_PAGE:
        with locations.storage_errors(group[passed]):
            storage = locations.filesystem(group[passed])
            page = storage.call_s3(
                "list_objects_v2",
                Bucket=bucket,
                Prefix=prefix,
                StartAfter=max(last_key, keys[passed][:-1]),
                MaxKeys=min(_PAGE_KEYS, _KEYS_FOR_EACH_WANTED * (len(keys) - passed)),
                **storage.req_kw,
            )
        credit -= REQUESTS_IN_A_PAGE
        for about in page.get("Contents", ()):
            last_key = about["Key"]
            if (location := location_of.pop(last_key, None)) is not None:
                credit += 1
                yield location, (about["Size"], locations.object_version(about))
        if not page.get("IsTruncated"):
            return
        passed = bisect_right(keys, last_key)


_GAP_BYTES = 256 << 10  # Reading this much in vain costs about as much as one more request.
_REQUEST_BYTES = 4 << 20  # Beyond this, several connections are faster than one.


class ShardRange(NamedTuple):
    shard: str
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


def joined(spans: Iterable[ShardRange]) -> dict[ShardRange, list[ShardRange]]:
    """Return the ranges to ask for, each with the spans that it holds. The spans must not overlap."""
    from fsspec.utils import merge_offset_ranges

    spans = sorted(spans)
    shards, starts, ends = [span.shard for span in spans], [span.offset for span in spans], [span.end for span in spans]
    merged = merge_offset_ranges(shards, starts, ends, max_gap=_GAP_BYTES, max_block=_REQUEST_BYTES, sort=False)
    return {
        ShardRange(shard, start, end - start): spans[
            bisect_left(spans, (shard, start)) : bisect_left(spans, (shard, end))
        ]
        for shard, start, end in zip(*merged, strict=True)
    }
