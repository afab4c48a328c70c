"""Samples with the same tokens and the same media are counted here, and left out where they must be.

Files with the same bytes are the same media, whatever their names. A file's content hash covers its kind, so a video
has one hash for its frames and another for its audio track. An audio or image file that may also be one of the
videos is therefore given the hash that it would have as a video.
"""

import os
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from mmprep.codes import LeftOut
from mmprep.common.arrays import KEY, KEY_DTYPE, first_of_each, mixed_keys, places_of, to_numpy, windows
from mmprep.common.hashing import key_of
from mmprep.config.recipe import DecodeSettings
from mmprep.errors import BuildError, RowError
from mmprep.io.content import SPLIT_BYTES, checksum_in_storage, content_id
from mmprep.io.retry import result_or_error
from mmprep.io.types import MediaFile
from mmprep.media.types import AudioProbe, decode_probe
from mmprep.pipeline.work.cache import CachedResults, Namespace
from mmprep.pipeline.work.context import Context, run_on_files
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.plans import Files
from mmprep.pipeline.work.repeats import first_places, is_own_place
from mmprep.pipeline.work.samples import Duplicates, Repeated
from mmprep.pipeline.work.tokens import Tokens

_WINDOW = 50_000
_HASHES = pa.schema({"key": KEY, "as_video": KEY})  # by the file's own content hash
_TRAITS = np.dtype([("is_video", bool), ("is_hashed_whole", bool), ("size", np.int64), ("place", KEY_DTYPE)])


def file_identities(context: Context, files: Files) -> np.ndarray:
    """Return a number for each file. Those of files that could not be read mean nothing."""
    contents = files.table.column("content")
    readable = np.flatnonzero(~files.table.is_set("reason"))
    traits = np.concatenate([_traits(files, readable[window]) for window in windows(len(readable), _WINDOW)])
    is_video = traits["is_video"]
    may_be_video = ~is_video & np.isin(traits["size"], traits["size"][is_video])

    # One that lies where a video lies is that video, and need not be read.
    order = np.argsort(traits["place"][is_video])
    videos, video_places = readable[is_video][order], traits["place"][is_video][order]
    is_at_video = may_be_video & np.isin(traits["place"], video_places) if may_be_video.any() else may_be_video
    contents[readable[is_at_video]] = contents[videos[np.searchsorted(video_places, traits["place"][is_at_video])]]
    if len(others := readable[may_be_video & ~is_at_video]):
        contents[others] = _hashes_as_videos(context, files, others)

    # Only the start of its hash ties an object to a copy of it, and a folder of frames to a list of them.
    starts = contents.astype(f"S{SPLIT_BYTES}")
    is_told_by_start = np.isin(starts, starts[readable[~traits["is_hashed_whole"]]])
    return np.unique(np.where(is_told_by_start, starts, contents), return_inverse=True)[1]


def _is_hashed_whole(file: MediaFile) -> bool:
    return not file.frame_count and checksum_in_storage(file) is None


def contents_as_videos(context: Context, files: Files, numbers: np.ndarray) -> list[bytes]:
    """Return the hashes of these readable files. A video whose sound a row takes has the hash of that video."""
    contents, probes = files.table.take(numbers, ["content", "probe"]).to_pydict().values()
    tracks = [
        place
        for place, probe in enumerate(map(decode_probe, probes))
        if isinstance(probe, AudioProbe) and probe.has_video
    ]
    if tracks:
        for place, content in zip(tracks, _hashes_as_videos(context, files, numbers[tracks]).view("V16"), strict=True):
            contents[place] = content.tobytes()
    return contents


def _media_files(files: Files, numbers: np.ndarray) -> list[MediaFile]:
    return [MediaFile.decoded(encoded) for encoded in files.table.take(numbers, ["file"])["file"].to_pylist()]


def _traits(files: Files, numbers: np.ndarray) -> np.ndarray:
    traits = [
        (file.kind == "video", _is_hashed_whole(file), file.size, key_of(os.fsencode(file.location), file.span))
        for file in _media_files(files, numbers)
    ]
    return np.array(traits, _TRAITS)


def _hashes_as_videos(context: Context, files: Files, numbers: np.ndarray) -> np.ndarray:
    """Return the content hash that each of these files would have as a video. Later builds find it in a cache."""
    cache = CachedResults(context.cache, Namespace.IDENTITIES, _HASHES)
    contents = files.table.take(numbers, ["content"])["content"]
    results = cache.find(to_numpy(contents))
    hashes = np.zeros(len(numbers), KEY_DTYPE)
    hashes[results >= 0] = to_numpy(cache.table.take(results[results >= 0], ["as_video"])["as_video"])

    missing = np.flatnonzero(results < 0)
    jobs = list(zip(missing.tolist(), _media_files(files, numbers[missing]), strict=True))
    for (place, file), result in run_on_files(context, _hash_as_videos, context.recipe.decode, jobs, _hash_seconds):
        if isinstance(result, RowError):
            raise BuildError(f"{file.name} could not be read again to keep the splits apart: {result.message}")
        hashes[place] = result
        cache.add({"key": contents[place].as_py(), "as_video": result})
    cache.flush()
    return hashes


def _hash_seconds(job: tuple[int, MediaFile]) -> float:
    return 0.01 + job[1].size / 1e8


# What follows runs in a worker.


def _hash_as_videos(settings: DecodeSettings, jobs: list[tuple[int, MediaFile]]) -> list[bytes | RowError]:
    videos = [replace(file, kind="video", content=b"") for _, file in jobs]
    return [result_or_error(partial(content_id, video), settings) for video in videos]


_EXAMPLES = 10
_KEYS_AT_ONCE = 1 << 18


def find_duplicates(
    context: Context, ledger: Ledger, tokens: Tokens, candidates: np.ndarray, is_held_out: np.ndarray, *, drop: bool
) -> Duplicates:
    """Count the repeats among `candidates`. Training never gets a sample that the validation split has too."""
    firsts = first_places(_sample_keys(ledger, tokens, candidates), len(candidates), context.folder.scratch)
    repeats = places_of(~is_own_place(firsts))
    if not len(repeats):
        return Duplicates()
    # From here on, only the samples that have a twin count. A group is named by its first sample.
    twins = np.union1d(firsts[repeats], repeats)
    candidates, groups, is_held_out = candidates[twins], firsts[twins], is_held_out[twins]

    is_leak = ~is_held_out & np.isin(groups, groups[is_held_out])
    ledger.leave_out(candidates[is_leak], LeftOut.IN_VALIDATION)
    if drop:
        is_repeat = first_of_each(groups[~is_leak]) != np.arange((~is_leak).sum())
        ledger.leave_out(candidates[~is_leak][is_repeat], LeftOut.DUPLICATE)

    _, group_starts, copies = np.unique(groups, return_index=True, return_counts=True)
    most_repeated = []
    for number in np.argsort(-copies, kind="stable")[:_EXAMPLES].tolist():
        first, second = candidates[groups == groups[group_starts[number]]][:2].tolist()
        most_repeated.append(Repeated(int(copies[number]), ledger.place(first), ledger.place(second)))
    leak = None
    if is_leak.any():
        held_out_twin = candidates[is_held_out & (groups == groups[is_leak][0])][0]
        leak = f"{ledger.place(candidates[is_leak][0])} is also {ledger.place(held_out_twin)}, in the validation split"
    return Duplicates(len(repeats), tuple(most_repeated), leak)


def _sample_keys(ledger: Ledger, tokens: Tokens, candidates: np.ndarray) -> Iterator[np.ndarray]:
    for window in windows(len(candidates), _KEYS_AT_ONCE):
        of_tokens = tokens.take(candidates[window], ["dedup_key"])["dedup_key"]
        of_media = ledger.plans.candidates.take(candidates[window], ["media_key"])["media_key"]
        yield mixed_keys(to_numpy(of_tokens), to_numpy(of_media))
