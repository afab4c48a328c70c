"""A training sample is left out where its picture or its video is a near copy of a validation sample's."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmprep.codes import LeftOut
from mmprep.common.arrays import KEY_DTYPE, distinct, offsets_of, one_array, ranges, side_by_side, to_numpy, windows
from mmprep.common.hamming import nearest
from mmprep.dataset.codecs.base import StoredItem
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import TENSOR, Tensor
from mmprep.dataset.shard_reader import stored_type
from mmprep.dataset.shards import DTYPES
from mmprep.errors import BuildError, RowError
from mmprep.io.types import MediaFile
from mmprep.media.frames import Item
from mmprep.media.near_copies import HASH_BYTES, MOST_DIFFERENT_BITS, are_copies, perceptual_hash
from mmprep.media.types import decode_plan, decode_probe
from mmprep.pipeline.work.cache import CachedResults
from mmprep.pipeline.work.context import Context, run_on_files
from mmprep.pipeline.work.items import Items
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.likeness import hash_key, open_hashes, open_verdicts
from mmprep.pipeline.work.plans import Files
from mmprep.pipeline.work.tokens import Tokens

_CANDIDATES = 3  # A training item is compared with so many validation items at most.
_WINDOW = 20_000
_VISUAL = pa.array(["image", "video"])

_Stored = dict[str, Any]  # an item's plan, its path, and where it is stored


def leave_out_near_copies(
    context: Context,
    files: Files,
    ledger: Ledger,
    items: Items,
    tokens: Tokens,
    candidates: np.ndarray,
    is_held_out: np.ndarray,
) -> str | None:
    """Return a sentence about one of the candidates that were left out, if any was."""
    plans = ledger.plans
    requests = tokens.kept_requests(plans, candidates)
    if not len(requests):
        return None
    is_visual = np.concatenate([to_numpy(pc.is_in(table["kind"], _VISUAL)) for table in plans.requests])
    requests = requests[is_visual[requests]]
    is_validations = is_held_out[np.searchsorted(candidates, plans.candidates_of(requests))]
    if is_validations.all() or not is_validations.any():
        return None

    # From here on, an item is known by its first request.
    search = _Search(context, files, ledger, items)
    trained, held_out = (
        own[distinct(items.item_of_request[own])[0]] for own in (requests[~is_validations], requests[is_validations])
    )
    copies, originals = search.copies(trained, held_out)
    if not len(copies):
        return None
    leaks = requests[~is_validations & np.isin(items.item_of_request[requests], items.item_of_request[copies])]
    ledger.leave_out(np.unique(plans.candidates_of(leaks)), LeftOut.NEAR_COPY)

    first = np.array([copies.min(), originals[copies.argmin()]])
    places, paths = map(ledger.place, plans.candidates_of(first)), plans.requests.take(first, ["path"])["path"]
    return "{} uses {}, a near copy of {}, which {} uses in the validation split".format(next(places), *paths, *places)


class _Search:
    """Hashes and verdicts are cached. The decode stage has made the hashes of the items that it stored."""

    def __init__(self, context: Context, files: Files, ledger: Ledger, items: Items) -> None:
        self._files, self._plans = files, ledger.plans
        self._context, self._requests, self._items = context, ledger.plans.requests, items
        self._keys = self._requests.column("key")

    def copies(self, trained: np.ndarray, held_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the training items that are near copies, and the validation item that each is a copy of."""
        hashes = self._hashes(np.concatenate([trained, held_out]))
        asked, known = hashes[: len(trained)], hashes[len(trained) :]
        has_hash = asked.any(axis=1), known.any(axis=1)
        found = nearest(asked[has_hash[0]], known[has_hash[1]], most_bits=MOST_DIFFERENT_BITS, count=_CANDIDATES)
        pairs = np.stack([trained[has_hash[0]][found.asked], held_out[has_hash[1]][found.known]], axis=1)
        keys = b"".join(hash_key(pair.tobytes()) for pair in self._keys[pairs])
        verdicts = self._cached(open_verdicts, np.frombuffer(keys, KEY_DTYPE), pairs, _compare, "Comparing media")
        copies = pairs[to_numpy(verdicts)]
        return copies[:, 0], copies[:, 1]

    def _hashes(self, requests: np.ndarray) -> np.ndarray:
        keys = np.frombuffer(b"".join(map(hash_key, self._keys[requests].view("V16").tolist())), KEY_DTYPE)
        hashes = self._cached(open_hashes, keys, requests[:, None], _hash, "Hashing media")
        data = np.frombuffer(hashes.buffers()[1], np.uint8, len(hashes) * HASH_BYTES, hashes.offset * HASH_BYTES)
        return data.reshape(-1, HASH_BYTES)

    def _cached(
        self,
        open_cache: Callable[[Context], CachedResults],
        keys: np.ndarray,
        requests: np.ndarray,
        function: Callable[..., list[Any]],
        title: str,
    ) -> pa.Array:
        """Return `function` of the items of each row of `requests`. Workers make the results that are missing."""
        context = self._context
        rows = (cache := open_cache(context)).find(keys)
        if len(missing := np.flatnonzero(rows < 0)):
            jobs = zip(keys[missing].view("V16").tolist(), self._stored(requests[missing]), strict=True)
            with context.reporter.progress(title, len(missing), "media") as advance:
                for (key, stored), result in run_on_files(context, function, context.folder, jobs, _cost_seconds):
                    if isinstance(result, RowError):
                        raise BuildError(
                            f"{stored[0]['path']} could not be compared with other media: {result.message}"
                        )
                    cache.add({"key": key, "result": result})
                    advance(1)
            cache.flush()
            rows = (cache := open_cache(context)).find(keys)
        return one_array(cache.table.take(rows, ["result"])["result"])

    def _stored(self, requests: np.ndarray) -> Iterator[tuple[_Stored, ...]]:
        for window in windows(len(requests), _WINDOW):
            columns = [
                side_by_side(
                    self._items.results_of(own).select(TENSOR.names), self._requests.take(own, ["plan", "path"])
                )
                for own in requests[window].T
            ]
            rows = [table.to_pylist() for table in columns]
            if "video" in self._context.encoders:
                for own, listed in zip(requests[window].T, rows, strict=True):
                    self._add_sources(own, listed)
            yield from zip(*rows, strict=True)

    def _add_sources(self, requests: np.ndarray, rows: list[_Stored]) -> None:
        """Latents show nothing to compare, so their pixels are decoded again."""
        counts = self._requests.column("ref_count")[requests]
        named = self._files.file_of_ref[ranges(self._plans.first_refs_of(requests), counts)]
        found = self._files.table.take(named, ["file", "probe"]).to_pydict()
        for row, (start, stop) in zip(rows, pairwise(offsets_of(counts).tolist()), strict=True):
            row |= {"files": found["file"][start:stop], "probe": found["probe"][start]}


def _cost_seconds(job: tuple[bytes, tuple[_Stored, ...]]) -> float:
    return sum(1e-3 + 1e-8 * np.prod(stored["shape"]) + ("files" in stored) for stored in job[1])


# What follows runs in a worker.


def _hash(folder: Folder, jobs: list[tuple[bytes, tuple[_Stored]]]) -> list[bytes]:
    return [perceptual_hash(_read(folder, stored)) for _, (stored,) in jobs]


def _compare(folder: Folder, jobs: list[tuple[bytes, tuple[_Stored, _Stored]]]) -> list[bool]:
    return [are_copies(_read(folder, one), _read(folder, other)) for _, (one, other) in jobs]


def _read(folder: Folder, stored: _Stored) -> Item:
    if (plan := decode_plan(stored["plan"])).encoded is not None:
        from mmprep.media.decode import decode  # The driver starts without the decoders.

        files = list(map(MediaFile.decoded, stored["files"]))
        try:
            return plan, next(decode(files, decode_probe(stored["probe"]), [plan])).data
        except RowError as error:
            raise BuildError(f"{stored['path']} could not be compared with other media: {error.message}") from None
    tensor = Tensor(*(stored[name] for name in Tensor._fields))
    dtype, shape = stored_type(tensor)
    data: np.ndarray = np.frombuffer(
        folder.read_range(tensor.shard, tensor.offset, tensor.nbytes), DTYPES[dtype]
    ).reshape(shape)
    return plan, CODECS[tensor.encoding].decode(StoredItem(data, tensor.frame_ends), tuple(tensor.shape))
