"""What workers do with media files. A file's fault comes back as a `RowError`; any other exception stops the build."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import msgspec

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.media import files
from mmprep.media.decode import Decoded, decode
from mmprep.media.probe import probe
from mmprep.media.retry import with_retries
from mmprep.media.types import MediaFile, MediaSource, decode_plan, decode_probe
from mmprep.recipe.schema import DecodeSettings
from mmprep.store.codecs.registry import CODECS, encoding_for
from mmprep.store.folder import Folder
from mmprep.store.media_writer import MediaWriter

T = TypeVar("T")


@dataclass(frozen=True)
class Shared:
    folder: Folder
    settings: DecodeSettings
    search: files.Search | None = None
    tensors_per_shard: int = 1
    threads: int = 1


@dataclass(frozen=True)
class FileRequests:
    """All that is wanted from one file, or from one list of frame files."""

    files: list[MediaFile]
    probe: bytes
    salt: bytes
    keys: list[bytes]
    plans: list[str]
    cost_seconds: float


def _guarded(action: Callable[[], T], settings: DecodeSettings) -> T | RowError:
    try:
        return with_retries(action, settings)
    except RowError as error:
        return error


def locate_files(shared: Shared, sources: list[bytes]) -> list[tuple[MediaFile, bytes] | RowError]:
    def locate(encoded: bytes) -> tuple[MediaFile, bytes]:
        source = msgspec.msgpack.decode(encoded, type=MediaSource)
        if source.span is not None:
            source = msgspec.structs.replace(source, path=shared.folder.path(source.path))
        return files.locate(source, shared.search or files.Search())

    return [_guarded(partial(locate, source), shared.settings) for source in sources]


def identify_files(shared: Shared, found: list[MediaFile]) -> list[bytes | RowError]:
    return [_guarded(partial(files.content_id, file), shared.settings) for file in found]


def probe_files(shared: Shared, found: list[MediaFile]) -> list[bytes | RowError]:
    def encoded_probe(file: MediaFile) -> bytes:
        return msgspec.msgpack.encode(probe(file, shared.settings.backend))

    return [_guarded(partial(encoded_probe, file), shared.settings) for file in found]


_writer: MediaWriter | None = None  # A worker's open shard outlives its tasks.


def decode_files(shared: Shared, jobs: list[FileRequests]) -> list[dict[int, RowError]]:
    """Store each job's items. Return, for each job, the errors of the plans that failed."""
    global _writer
    _writer = _writer or MediaWriter(shared.folder, tensors=shared.tensors_per_shard)
    return [_decode_job(shared, job, list(range(len(job.plans))), _writer) for job in jobs]


def seal_shard() -> None:
    global _writer
    writer, _writer = _writer, None
    if writer is not None:
        writer.seal()


def _decode_job(shared: Shared, job: FileRequests, left: list[int], writer: MediaWriter) -> dict[int, RowError]:
    settings, found = shared.settings, decode_probe(job.probe)
    running: list[Any] = []  # the plans of the pass under way, and the pass

    def next_item() -> tuple[int, Decoded]:
        """Only reading is retried and blamed on the file. A failure to store, such as a full disk, is the build's."""
        if not running:
            plans = [decode_plan(job.plans[number]) for number in left]
            running.extend(
                [list(left), decode(job.files, found, plans, backend=settings.backend, threads=shared.threads)]
            )
        numbers, items = running
        running.clear()  # After an exception the pass starts again.
        item: Decoded = next(items)
        running.extend([numbers, items])
        return numbers[item.number], item

    while left:
        result = _guarded(next_item, settings)
        if isinstance(result, RowError):
            if len(left) == 1 or result.reason != Reason.MEDIA_DAMAGED:
                return dict.fromkeys(left, result)
            # Damage in one clip of a file need not cost the others.
            return {number: error for one in left for number, error in _decode_job(shared, job, [one], writer).items()}
        number, item = result
        encoding = encoding_for(settings.store, decode_plan(job.plans[number]).kind)
        stored = CODECS[encoding].encode(item.data)
        writer.add(
            job.keys[number],
            stored.tensor,
            encoding=encoding,
            frame_ends=stored.frame_ends,
            backend=item.backend,
            method=item.method,
        )
        left.remove(number)
    return {}
