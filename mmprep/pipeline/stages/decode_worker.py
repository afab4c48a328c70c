"""A worker of the decode stage stores what is wanted from one file."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mmprep.config.recipe import DecodeSettings
from mmprep.dataset.codecs.registry import CODECS, encoding_for
from mmprep.dataset.folder import Folder
from mmprep.dataset.shards import type_of_item
from mmprep.errors import RowError
from mmprep.io.containers.archive_members import forget_inflated
from mmprep.io.containers.table_values import close_container
from mmprep.io.content import Watch, open_media
from mmprep.io.retry import is_out_of_memory, out_of_memory, result_or_error
from mmprep.io.types import MediaFile
from mmprep.media.near_copies import perceptual_hash
from mmprep.media.passes import PASS_BYTES
from mmprep.media.types import ImageProbe, Plan, decode_plan, decode_probe
from mmprep.models.base import Family
from mmprep.pipeline.stages.decode_reuse import RawItem
from mmprep.pipeline.work.media_writer import MediaWriter

Failures = dict[bytes, RowError]  # the transient failures of this run, by the request's key


@dataclass(frozen=True)
class Shared:
    """Every job of this stage is given this."""

    folder: Folder
    settings: DecodeSettings
    family: Family
    tensors_per_shard: int
    threads: int
    wants_hashes: bool  # for the search for near copies, while the pixels are at hand


@dataclass(frozen=True)
class Pass:
    """All that is wanted from one file, or from one list of frame files, is decoded in one pass."""

    files: list[MediaFile]
    probe: bytes
    keys: list[bytes]
    plans: list[str]
    cost_seconds: float
    raw_items: list[RawItem | None]  # for each key: where the item lies raw already, if it does


@dataclass
class Outcome:
    """This is what came of a pass."""

    failures: Failures = field(default_factory=dict)
    converted: int = 0  # how many items were made of raw ones, with no decoding
    hashes: dict[bytes, bytes] = field(default_factory=dict)  # by key


@dataclass(frozen=True)
class _Item:
    key: bytes
    data: np.ndarray
    backend: str
    method: str
    file: bytes | None = None  # the content of an image's file, if the codec wants it


_writer: MediaWriter | None = None  # A worker's open shard outlives its jobs.


def open_writer(shared: Shared) -> MediaWriter:
    global _writer
    _writer = _writer or MediaWriter(shared.folder, tensors=shared.tensors_per_shard)
    return _writer


def run_passes(shared: Shared, passes: list[Pass]) -> list[Outcome]:
    return [_run_pass(shared, each, open_writer(shared)) for each in passes]


def finish() -> None:
    global _writer
    close_container()
    forget_inflated()
    writer, _writer = _writer, None
    if writer is not None:
        writer.seal()


def _run_pass(shared: Shared, wanted: Pass, writer: MediaWriter) -> Outcome:
    """Store the items of a pass: first those that can be made of raw ones, and then the others, from their file."""
    decoder, outcome = PassDecoder(shared, wanted), Outcome()
    for key, raw in zip(wanted.keys, wanted.raw_items, strict=True):
        if raw is None or (data := raw.read(decoder.left[key].shape)) is None:
            continue
        plan = decoder.left.pop(key)
        file = result_or_error(partial(decoder.file_for, plan), shared.settings)
        if isinstance(file, RowError):
            outcome.failures[key] = file
        elif error := _store(shared, _Item(key, data, raw.backend, raw.method, file), plan, writer, outcome):
            outcome.failures[key] = error
        else:
            outcome.converted += 1
    while decoder.left:
        # Only reading is retried and blamed on the file. A failure to store, such as a full disk, is the build's.
        item = result_or_error(decoder.next_item, shared.settings)
        if isinstance(item, RowError):
            outcome.failures |= dict.fromkeys(decoder.left, item)
            break
        if error := _store(shared, item, decoder.left.pop(item.key), writer, outcome):
            outcome.failures[item.key] = error
    decoder.stop()  # It would hold its file and its frames until the garbage collector came by.
    return outcome


def _store(shared: Shared, item: _Item, plan: Plan, writer: MediaWriter, outcome: Outcome) -> RowError | None:
    """Encode an item and write it. Return the error, if it cannot be encoded."""
    encoding = encoding_for(shared.settings.store, plan)
    try:
        stored = CODECS[encoding].encode_item(shared.family.to_store(plan, item.data), plan, item.file)
    except (MemoryError, RowError) as error:
        return error if isinstance(error, RowError) else out_of_memory()
    name, dtype, shape = type_of_item(plan, stored.tensor.nbytes)
    writer.add(
        item.key,
        stored.tensor,
        name=name,
        dtype=dtype,
        shape=shape,
        encoding=stored.encoding or encoding,
        frame_ends=stored.frame_ends,
        backend=item.backend,
        method=item.method,
    )
    if shared.wants_hashes and plan.kind != "audio":
        outcome.hashes[item.key] = perceptual_hash((plan, item.data))
    return None


class PassDecoder:
    """This decodes a pass item by item. After an exception it starts again, with the plans that are still `left`."""

    def __init__(self, shared: Shared, wanted: Pass) -> None:
        self._shared, self._files, self._probe = shared, wanted.files, decode_probe(wanted.probe)
        self.left = dict(zip(wanted.keys, map(decode_plan, wanted.plans), strict=True))
        self._watch, self._pass_bytes = Watch(wanted.files), PASS_BYTES
        self._running: Iterator[_Item] | None = None

    def next_item(self) -> _Item:
        """Return an item that was decoded from the content which its key stands for."""
        while True:
            try:
                return self._watch.read(self._advance, restart=self.stop)
            except Exception as error:
                self.stop()
                if isinstance(error, RowError) or not is_out_of_memory(error) or not self._can_hold_less():
                    raise
            self._pass_bytes //= 2
            gc.collect()  # The failed pass's arrays may be caught in a cycle with its traceback.

    def file_for(self, plan: Plan) -> bytes | None:
        """Return the content of the file, if the codec wants that for this plan."""
        return self._watch.read(self._read_file) if self._wants_file(plan) else None

    def _wants_file(self, plan: Plan) -> bool:
        is_image_file = (
            isinstance(self._probe, ImageProbe) and not plan.frame_indices and not self._files[0].frame_count
        )
        codec = CODECS[encoding_for(self._shared.settings.store, plan)]
        return is_image_file and codec.wants_file(plan, self._files[0].size)

    def _read_file(self) -> bytes:
        with open_media(self._files[0]) as stream:
            return stream.read()

    def _can_hold_less(self) -> bool:
        return len(self.left) > 1 and self._pass_bytes > min(plan.nbytes for plan in self.left.values())

    def stop(self) -> None:
        self._running = None

    def _advance(self) -> _Item:
        self._running = self._running or self._start()
        return next(self._running)

    def _start(self) -> Iterator[_Item]:
        # The driver imports this module too, and starts without the decoders.
        from mmprep.media.decode import decode as decode_plans
        from mmprep.media.image import decode_image

        others = {}
        for key, plan in list(self.left.items()):
            if self._wants_file(plan):  # The pixels are made of the very bytes that are stored.
                file = self._read_file()
                yield _Item(key, decode_image(file, plan), "pillow", "image", file)
            else:
                others[key] = plan
        keys, plans = list(others), list(others.values())
        backend, threads = self._shared.settings.backend, self._shared.threads
        items = decode_plans(
            self._files, self._probe, plans, backend=backend, threads=threads, pass_bytes=self._pass_bytes
        )
        for item in items:
            yield _Item(keys[item.number], item.data, item.backend, item.method)
