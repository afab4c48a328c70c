"""A worker of the encode stage holds one encoder. A thread of its own decodes the next inputs meanwhile.

So pixels never pass through the driver, and a long video is decoded once, however many clips it gives.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmprep.codes import Reason
from mmprep.dataset.codecs.registry import encoding_for
from mmprep.dataset.shards import DTYPE_NAMES
from mmprep.encoders.registry import open_encoder
from mmprep.encoders.source import EncoderSource
from mmprep.errors import RowError
from mmprep.executors.waiting import off_the_clock
from mmprep.executors.worker import keep_freed_memory
from mmprep.io.retry import result_or_error
from mmprep.media.types import Plan, decode_plan
from mmprep.pipeline.encoder_setup import use_threads
from mmprep.pipeline.stages.decode_worker import Outcome, Pass, PassDecoder, Shared, open_writer
from mmprep.pipeline.work.media_writer import MediaWriter

# Inputs are gathered up to this size, and then encoded and stored. A kill loses no more.
_GROUP_BYTES = {"cpu": 1 << 20, "other": 256 << 20}


@dataclass(frozen=True)
class Encoding:
    """Every job of this stage is given this."""

    decoding: Shared
    source: EncoderSource
    key: str  # of the encoder that the plans were made for
    threads: int


class _Input(NamedTuple):
    data: Any  # a waveform, frames or a text
    key: bytes
    plan: Plan
    backend: str
    method: str
    outcome: Outcome  # of its pass


def encode_passes(shared: Encoding, passes: list[Pass]) -> list[Outcome]:
    with off_the_clock():
        use_threads(shared.threads)
        encoder = open_encoder(shared.source, shared.key)
    if encoder.device.type == "cpu":
        keep_freed_memory()
    outcomes, writer = [Outcome() for _ in passes], open_writer(shared.decoding)
    inputs = (each for both in zip(passes, outcomes, strict=True) for each in _inputs(shared.decoding, *both))
    groups = _groups(inputs, _GROUP_BYTES.get(encoder.device.type, _GROUP_BYTES["other"]))
    with ThreadPoolExecutor(1) as thread:
        following: Future[list[_Input]] = thread.submit(next, groups, [])
        while group := following.result():
            following = thread.submit(next, groups, [])
            # A text may be wanted for several of the encoder's outputs, and is encoded once for them all.
            distinct = {each.plan.text or each.key: each.data for each in group}
            with off_the_clock():
                results = dict(zip(distinct, encoder.encode(list(distinct.values())), strict=True))
            for each in group:
                if error := _store(each, results[each.plan.text or each.key], writer):
                    each.outcome.failures[each.key] = error
    return outcomes


def _inputs(shared: Shared, wanted: Pass, outcome: Outcome) -> Iterator[_Input]:
    if not wanted.files:
        for key, plan in zip(wanted.keys, map(decode_plan, wanted.plans), strict=True):
            yield _Input(plan.text, key, plan, "", "text", outcome)
        return
    decoder = PassDecoder(shared, wanted)
    while decoder.left:
        if isinstance(item := result_or_error(decoder.next_item, shared.settings), RowError):
            outcome.failures.update(dict.fromkeys(decoder.left, item))
            break
        yield _Input(item.data, item.key, decoder.left.pop(item.key), item.backend, item.method, outcome)
    decoder.stop()


def _groups(inputs: Iterator[_Input], most_bytes: int) -> Iterator[list[_Input]]:
    group, held = [], 0
    for each in inputs:
        group.append(each)
        if (held := held + each.plan.nbytes) >= most_bytes:
            yield group
            group, held = [], 0
    if group:
        yield group


def _store(wanted: _Input, outputs: dict[str, np.ndarray] | RowError, writer: MediaWriter) -> RowError | None:
    plan = wanted.plan
    assert plan.encoded is not None
    if isinstance(outputs, RowError):
        return RowError(*outputs.args)
    tensor = outputs[plan.encoded.name]
    if plan.kind != "text" and tensor.shape != plan.encoded.shape:  # Tokens and buckets rest on the planned one.
        cause = f"the encoder makes {list(tensor.shape)} of it, where its trial gives {list(plan.encoded.shape)}"
        return RowError(Reason.ENCODE_FAILED, f"{cause}. Give it another length.")
    about = {"name": plan.encoded.name, "dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "frame_ends": []}
    writer.add(
        wanted.key, tensor, **about, encoding=encoding_for("raw", plan), backend=wanted.backend, method=wanted.method
    )
    return None
