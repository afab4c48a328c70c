"""A plain start-to-end decode is the oracle of `verify --reference`.

It shares no code with our decoders, but for two choices that no library makes as we do: the tone curve for HDR, and
which differences between timestamps are holes in the audio.
"""

import io
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain
from typing import IO, Any

import av
import av.filter
import numpy as np
from av.stream import Disposition
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence

from mmprep.io import locations
from mmprep.io.containers.archive_index import Index, index_table
from mmprep.io.containers.archive_members import open_member
from mmprep.io.containers.archives import archive_at, archive_holding
from mmprep.io.locations import is_local
from mmprep.io.types import FRAME_SUFFIXES, Archive, MediaSource
from mmprep.media.audio_playback import find_shifts, shifted_blocks
from mmprep.media.colours import BT709, BT2020, UNSPECIFIED, Colours
from mmprep.media.picture_colours import stated_colours
from mmprep.media.pyav_version import ANY_TAGS
from mmprep.media.types import Plan

TO_SRGB = "colours are converted to sRGB"


def psnr(ours: Any, theirs: Any, peak: float = 255.0) -> float:
    error = np.mean((np.asarray(ours, np.float32) - np.asarray(theirs, np.float32)) ** 2, dtype=np.float64)
    return float(10 * np.log10(peak**2 / max(error, 1e-12)))


@contextmanager
def as_file(source: MediaSource, location: str) -> Iterator[str]:
    """Yield a local path to a source's bytes."""
    if source.data is None and is_local(location) and os.path.isfile(location):
        yield location
        return
    with (
        tempfile.NamedTemporaryFile() as copy,
        io.BytesIO(source.data) if source.data else _open_source(location) as original,
    ):
        shutil.copyfileobj(original, copy)
        copy.flush()
        yield copy.name


def plain_video(path: str, plan: Plan) -> tuple[dict[int, Image.Image], list[float | None]]:
    """Return those of the plan's frames that the video has before any damage, and the time of every frame."""
    kept, wanted = {}, set(plan.frame_indices)
    times: list[float | None] = []
    with av.open(f"file:{path}", **ANY_TAGS) as container, suppress(av.FFmpegError):
        frames: Iterator[Any] = container.decode(container.streams.best("video"))
        for index, frame in enumerate(_through_bwdif(frames) if plan.deinterlace else frames):
            times.append(frame.time)
            if index in wanted:
                kept[index] = Image.fromarray(np.rot90(_rgb(frame, plan), frame.rotation // 90))
    return kept, times


def _through_bwdif(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    first, graph = next(frames), av.filter.Graph()
    layout = f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:time_base={first.time_base}"
    source = graph.add("buffer", f"{layout}:colorspace={first.colorspace}:range={first.color_range}")
    graph.link_nodes(
        source, graph.add("bwdif", "mode=send_frame:deint=interlaced"), graph.add("buffersink")
    ).configure()
    for frame in chain([first], frames, [None]):
        graph.vpush(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield graph.vpull()


def _rgb(frame: av.VideoFrame, plan: Plan) -> np.ndarray:
    colours = Colours(frame.color_primaries, frame.color_trc)
    if frame.colorspace == UNSPECIFIED and (plan.to_srgb or plan.assume_bt709):
        frame.colorspace = BT2020 if colours.is_hdr or colours.primaries == BT2020 else BT709
    if plan.to_srgb and colours.need_conversion:
        return colours.to_srgb(frame.to_ndarray(format="rgb48le"))
    return frame.to_ndarray(format="rgb24")


def plain_animation(path: str, plan: Plan) -> dict[int, Image.Image]:
    """Return the plan's frames of an animated image, on white."""
    with Image.open(path) as animation:
        profile, colours = animation.info.get("icc_profile"), stated_colours(animation)
        return {
            index: _on_white(_in_srgb(frame, profile, colours) if plan.to_srgb else frame)
            for index, frame in enumerate(ImageSequence.Iterator(animation))
            if index in plan.frame_indices
        }


def plain_audio(path: str, plan: Plan) -> tuple[np.ndarray, float]:
    """Return all the audio before any damage as [channels, samples], at the plan's rate and gain; and the seconds by
    which it starts after the file's first picture."""
    frames: list[Any] = []
    with av.open(f"file:{path}", **ANY_TAGS) as container:
        with suppress(av.FFmpegError):
            frames.extend(container.decode(container.streams.best("audio")))
        videos = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
        starts = [float((video.start_time or 0) * (video.time_base or 0)) for video in videos]
        delay = (frames[0].time or 0) - min(starts) if starts else 0.0
        if plan.by_timestamps:
            frames = [_placed(frames)]
        resampler = av.AudioResampler("fltp", rate=plan.sample_rate)
        pieces = [out.to_ndarray() for frame in [*frames, None] for out in resampler.resample(frame)]
    return np.concatenate(pieces, axis=1, dtype=np.float32) * (plan.gain or 1), delay


def _placed(frames: list[av.AudioFrame]) -> av.AudioFrame:
    """Join the frames, with the silence and the cuts that their timestamps call for."""
    rate, layout, to_floats = frames[0].rate, frames[0].layout.name, av.AudioResampler("fltp")
    decoded = np.concatenate([out.to_ndarray() for frame in frames for out in to_floats.resample(frame)], axis=1)
    times, end = [], 0.0
    for frame in frames:
        times.append(end if frame.time is None else frame.time)
        end = times[-1] + frame.samples / rate
    shifts = find_shifts(np.array(times), np.array([frame.samples for frame in frames]), rate)
    channels = np.stack([np.concatenate(list(shifted_blocks(iter([each]), shifts))) for each in decoded])
    joined = av.AudioFrame.from_ndarray(channels, "fltp", layout)
    joined.rate = rate
    return joined


def plain_image(path: str, *, to_srgb: bool) -> tuple[Image.Image, list[str]]:
    """Return an image upright, at 8 bits and on white; and the steps that it took and that pipelines leave out."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    steps = []
    with Image.open(path) as opened:
        profile, colours = opened.info.get("icc_profile"), stated_colours(opened)
        is_turned = opened.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9)
        picture = ImageOps.exif_transpose(opened)
    if is_turned:
        steps.append("EXIF orientation is applied")
    if picture.mode.startswith("I") or picture.mode == "F":
        steps.append("deep grey is scaled to 8 bits")
        values = np.nan_to_num(np.asarray(picture, np.float32))
        ranges = {"F": (1, 255), "I": (255, 65535) if opened.format == "TIFF" else (65535,)}.get(picture.mode, (65535,))
        white = next((top for top in ranges if values.max() <= top), values.max())
        picture = Image.fromarray(np.rint(values.clip(0) / white * 255).astype(np.uint8))
    if to_srgb:
        steps.append(TO_SRGB)
        picture = _in_srgb(picture, profile, colours)
    if picture.has_transparency_data and np.asarray(picture.convert("RGBA"))[..., 3].min() < 255:
        steps.append("transparency is put on white")
    return _on_white(picture), steps


def _in_srgb(picture: Image.Image, profile: bytes | None, colours: Colours | None) -> Image.Image:
    opaque = picture if picture.mode == "CMYK" else picture.convert("L" if picture.mode in ("1", "L", "LA") else "RGB")
    if colours is not None and colours.need_conversion and (colours.is_hdr or not profile):
        opaque = Image.fromarray(colours.to_srgb(np.asarray(opaque.convert("RGB"))))
    elif profile:
        with suppress(ImageCms.PyCMSError):
            opaque = ImageCms.buildTransform(
                io.BytesIO(profile), ImageCms.createProfile("sRGB"), opaque.mode, "RGB"
            ).apply(opaque)
    return Image.merge("RGBA", (*opaque.convert("RGB").split(), picture.convert("RGBA").getchannel("A")))


def _on_white(picture: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")


def _open_source(location: str) -> IO[bytes]:
    """Open a file, an object, or a member by a path that leads through its archive."""
    if (archive := _archive_around(location)) is None:
        return locations.open_location(location)
    index = _index_of(archive)
    if not (numbers := index.numbers_of(_name_within(archive, location))):
        raise FileNotFoundError(location)
    return open_member(index.member(archive, numbers[0]))


def plain_frame_paths(location: str) -> list[str]:
    """Return the pictures in a folder, ordered by the numbers in their names. A file has none."""
    if (archive := _archive_around(location)) is not None:
        index, folder = _index_of(archive), _name_within(archive, location)
        names = [locations.path_text(index.name(each)[len(folder) + 1 :]) for each in index.numbers_under(folder)]
    elif locations.is_local(location):
        names = os.listdir(location) if os.path.isdir(location) else []
    elif locations.scheme_of(location) in locations.HTTP:
        names = []
    else:
        names = [posixpath.basename(found) for found, _, _ in locations.describe_objects_in(location)]
    pictures = [name for name in names if name.lower().endswith(FRAME_SUFFIXES) and name[0] != "." and "/" not in name]
    pictures.sort(key=lambda name: (list(map(int, re.findall(r"\d+", name))), name))
    return [f"{location.rstrip('/')}/{name}" for name in pictures]


def _archive_around(location: str) -> Archive | None:
    holder = archive_holding(posixpath.dirname(location))
    return None if holder is None else archive_at(holder)


def _name_within(archive: Archive, location: str) -> bytes:
    return locations.path_bytes(location[len(archive.location) + 1 :])


@lru_cache(4)
def _index_of(archive: Archive) -> Index:
    return Index(index_table(archive))
