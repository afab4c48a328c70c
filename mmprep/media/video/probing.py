"""A video's frames and their times, learnt from its packets where they can be trusted, else by decoding it."""

from array import array
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import av
import numpy as np
from av.container import InputContainer

from mmprep.codes import SampleWarning, WarningCode
from mmprep.errors import RowError
from mmprep.io.content import open_media
from mmprep.io.limits import check_source_frames
from mmprep.io.types import MediaFile
from mmprep.media.colours import UNSPECIFIED, Colours
from mmprep.media.container import damaged, open_container, video_stream
from mmprep.media.pyav_version import require_pyav_for_video
from mmprep.media.types import FrameTable, VideoProbe, pack_integers
from mmprep.media.video.damage import whole_packets
from mmprep.media.video.frame_renderer import is_transposed
from mmprep.media.video.pyav_backend import frames_in_order

_VARIABLE_RATE_SECONDS = 0.25
_HD_WIDTH, _SD_HEIGHT = 1280, 576  # Players take a picture for HD if it is this wide, or higher than this.
_INTERLACED_FIELD_ORDERS = (2, 3, 4, 5)  # as FFmpeg numbers them
_INDEX_ABOVE_FRAMES = 2000  # Below this, reading every packet costs next to nothing.
# Containers that give each packet a presentation time, and codecs where `_shows_a_frame` knows the exceptions.
_TIMED_CONTAINERS = ("mov", "matroska", "mpegts", "flv", "ivf", "nut")
_PLAIN_CODECS = {"h264", "hevc", "av1", "vp8", "vp9", "mpeg4", "mpeg2video", "mpeg1video", "mjpeg", "prores", "ffv1"}


def rate_and_times(
    times: np.ndarray | None, stated_fps: float | None
) -> tuple[float, bytes | None, tuple[SampleWarning, ...]]:
    """Return the average rate, each frame's time if index / rate will not do for it, and warnings."""
    if times is None or len(times) < 2 or times[-1] <= times[0]:
        return stated_fps or 25.0, None, ()
    times = times - times[0]
    measured_fps = (len(times) - 1) / float(times[-1])
    for fps in (stated_fps, measured_fps):
        if fps and np.abs(times - np.arange(len(times)) / fps).max() <= _VARIABLE_RATE_SECONDS:
            # In a very short clip any rate stays within the margin, even a time base of 1,000 mistaken for one.
            return (fps if 0.75 < fps / measured_fps < 1.5 else measured_fps), None, ()
    warning = SampleWarning(WarningCode.VARIABLE_FRAME_RATE, "frames are sampled by their real times")
    return measured_fps, pack_integers(np.rint(times * 1e6)), (warning,)


def probe_video(file: MediaFile, *, use_index: bool = True) -> VideoProbe:
    require_pyav_for_video()
    with _open_for_probe(file) as container:
        stream = video_stream(container)
        _check_index_within(file, container, stream)
        with closing(whole_packets(container, stream)) as packets:
            scan = _scan(container, stream, packets, use_index=use_index)
        stated_fps = float(stream.average_rate or stream.guessed_rate or 0) or None
        aspect = float(stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1)
        time_base = float(stream.time_base or 0)
        states_fields = stream.codec_context.field_order in _INTERLACED_FIELD_ORDERS
    if scan.table is not None and scan.first_frame is not None:
        count = _Count(scan.first_frame, len(scan.pts), scan.pts * time_base)
    else:
        count = _count_by_decoding(file, scan.packets)
    first = count.first_frame
    fps, microseconds, warnings = rate_and_times(count.times, stated_fps)
    is_hd = first.width >= _HD_WIDTH or first.height > _SD_HEIGHT
    turned = is_transposed(first)
    return VideoProbe(
        size=(first.width, first.height) if turned else (first.height, first.width),
        frames=count.frames,
        fps=fps,
        pixel_aspect=1 / aspect if turned else aspect,
        table=scan.table,
        microseconds=microseconds,
        warnings=warnings,
        is_cut_off=scan.cut_off or count.is_torn,
        to_srgb=Colours(first.color_primaries, first.color_trc).need_conversion,
        is_interlaced=states_fields or count.is_interlaced,
        is_untagged_hd=is_hd and first.colorspace == UNSPECIFIED and not first.format.is_rgb,
    )


def states_other_colours(file: MediaFile) -> bool:
    """Say whether a video's header, if PyAV can read it, states HDR or a wide gamut."""
    try:
        with open_container(file) as container:
            decoder = video_stream(container).codec_context
            return Colours(decoder.color_primaries, decoder.color_trc).need_conversion
    except RowError:
        return False


@contextmanager
def _open_for_probe(file: MediaFile) -> Iterator[InputContainer]:
    """An MP4 whose header says that its frames are reordered needs no trial decode to find that out."""
    with open_media(file) as stream:
        is_mp4 = stream.read(8)[4:] == b"ftyp"
    if is_mp4:
        with open_container(file, quick=True) as container:
            videos = container.streams.video
            decoder = videos[0].codec_context if len(videos) == 1 else None
            if decoder is not None and decoder.name == "h264" and decoder.has_b_frames and videos[0].average_rate:
                yield container
                return
    with open_container(file) as container:
        yield container


def _is_mp4(container: InputContainer) -> bool:
    return container.format.name.startswith("mov")


def _check_index_within(file: MediaFile, container: InputContainer, stream: av.VideoStream) -> None:
    if _is_mp4(container) and len(entries := stream.index_entries):
        check_source_frames(len(entries))
        last = entries[len(entries) - 1]
        if last.pos + last.size > file.size:
            raise damaged(f"its index needs {last.pos + last.size:,} bytes, and it has {file.size:,}")


@dataclass
class _Scan:
    """`table` is set only where each packet is known to be one frame, shown at its own time."""

    first_frame: av.VideoFrame | None = None
    table: FrameTable | None = None
    pts: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    packets: int = 0
    cut_off: bool = False


@dataclass
class _Count:
    first_frame: av.VideoFrame
    frames: int
    times: np.ndarray | None  # in seconds, if the frames have any
    is_torn: bool = False  # whether the file ends within a frame
    is_interlaced: bool = False  # whether any frame is


def _scan(container: InputContainer, stream: av.VideoStream, packets: Iterator[av.Packet], *, use_index: bool) -> _Scan:
    decoder = stream.codec_context
    codec = decoder.codec.canonical_name
    trusted = container.format.name.startswith(_TIMED_CONTAINERS) and codec in _PLAIN_CODECS
    scan = _Scan()
    every, shown, keyframes = array("q"), array("q"), array("q")
    ends: dict[int, int] = {}  # of each stream, in its own time base
    for packet in packets:
        if (start := packet.dts if packet.pts is None else packet.pts) is not None:
            ends[packet.stream_index] = max(ends.get(packet.stream_index, start), start + (packet.duration or 0))
        if packet.stream_index != stream.index or not packet.size:
            continue
        scan.packets += 1
        check_source_frames(scan.packets)
        if packet.pts is None or packet.is_corrupt or not _shows_a_frame(codec, packet):
            trusted = False
        if not trusted or packet.pts is None:
            continue
        every.append(packet.pts)
        if packet.is_keyframe:
            keyframes.append(packet.pts)
        if not packet.is_discard:
            shown.append(packet.pts)
        if scan.first_frame is None:
            try:
                scan.first_frame = next(iter(decoder.decode(packet)), None)
            except av.InvalidDataError:
                trusted = False
        if use_index and scan.packets == 64 and _is_mp4(container) and codec in ("h264", "hevc", "av1"):
            is_in_step = trusted and _in_step(scan.first_frame, every, shown, keyframes, reorders=decoder.has_b_frames)
            if is_in_step and (inferred := _from_index(stream, keyframes[0])):
                scan.pts, scan.table = inferred
                return scan
    if trusted and scan.first_frame is None:
        scan.first_frame = next(iter(decoder.decode(None)), None)
    scan.cut_off = _ends_early(container, stream, ends)
    reorders = decoder.has_b_frames and codec in ("h264", "hevc", "mpeg4")
    if trusted and not scan.cut_off and _in_step(scan.first_frame, every, shown, keyframes, reorders=reorders):
        scan.pts = np.sort(shown)
        scan.table = FrameTable(pack_integers(scan.pts), pack_integers(np.array(keyframes)))
    return scan


def _shows_a_frame(codec: str, packet: av.Packet) -> bool:
    data = memoryview(packet)
    if codec == "vp8":
        return bool(data[0] & 0x10)  # show_frame
    if codec == "vp9":
        superframe = data[-1] & 0xE0 == 0xC0
        header = data[0] << 1 if data[0] & 0x30 == 0x30 else data[0]  # Profile 3 has one more bit.
        return superframe or bool(header & 0x0A)  # show_existing_frame or show_frame
    if codec == "mpeg4":
        return packet.size > 10  # A shorter packet is a "not coded" frame, or stands in for a packed B-frame.
    return True


def _in_step(first: av.VideoFrame | None, every: array, shown: array, keyframes: array, *, reorders: bool) -> bool:
    """Say whether sorting the packets by time gives the frames in the order that a decoder gives them."""
    if first is None or first.interlaced_frame or first.is_corrupt or not shown or not keyframes:
        return False
    pts, keyframe_pts = np.array(every), np.array(keyframes)
    gop = np.cumsum(np.isin(pts, keyframe_pts)) - 1
    return bool(
        len(np.unique(pts)) == len(pts)
        and keyframes[0] == pts[0] == pts.min()
        and first.pts == min(shown)
        and (np.diff(keyframe_pts) > 0).all()
        # Each frame lies between the keyframes around its GOP. Timestamps that jump back, in joined files, do not.
        and (pts < np.append(keyframe_pts[1:], np.iinfo(np.int64).max)[gop]).all()
        and (pts >= keyframe_pts[np.maximum(gop - 1, 0)]).all()
        # B-frames whose timestamps never go back were stamped in decoding order, as in a file copied from AVI.
        and not (reorders and len(pts) > 2 and (np.diff(pts) > 0).all())
    )


def _from_index(stream: av.VideoStream, first_pts: int) -> tuple[np.ndarray, FrameTable] | None:
    """Infer a long MP4's table from its index. That holds decoding times, which tell enough if they are steady."""
    entries = stream.index_entries
    count = len(entries)
    if count < _INDEX_ABOVE_FRAMES or count != stream.frames:
        return None
    times, flags = np.empty(count, np.int64), np.empty(count, np.int64)
    for number, entry in enumerate(entries):
        times[number], flags[number] = entry.timestamp, entry.flags
    steps = np.diff(times)
    if (flags & 2).any() or steps.min() <= 0 or steps.min() != steps.max():  # 2: hidden by an edit list
        return None
    pts = times - times[0] + first_pts
    return pts, FrameTable(pack_integers(pts), pack_integers(pts[flags & 1 == 1]), from_index=True)


def _ends_early(container: InputContainer, stream: av.VideoStream, ends: dict[int, int]) -> bool:
    """Say whether the packets stop well before the end that the header promises."""
    seconds = [end * float(container.streams[index].time_base or 0) for index, end in ends.items()]
    if container.format.name == "avi" and stream.time_base:
        promised = float(stream.frames * stream.time_base)  # FFmpeg shortens a cut AVI's duration to fit the file.
    elif container.format.name.startswith(("matroska", "flv", "asf", "mov")):
        promised = (container.duration or 0) / av.time_base
    else:
        return False
    return bool(seconds) and promised - max(seconds) > max(0.5, 4 / float(stream.average_rate or 25))


def _count_by_decoding(file: MediaFile, packets: int) -> _Count:
    first, count, torn, is_interlaced = None, 0, False, False
    stamps = array("q")
    with open_container(file) as container:
        stream = video_stream(container)
        try:
            for frame in frames_in_order(container, stream):
                first = first or frame
                count += 1
                is_interlaced = is_interlaced or frame.interlaced_frame
                if frame.pts is not None:
                    stamps.append(frame.pts)
        except (av.InvalidDataError, RowError):
            if first is None or sum(1 for packet in container.demux(stream) if packet.size) > 1:
                raise
            torn = True
        if first is None:
            raise damaged(f"its {packets:,} packets hold no frame")
        times = np.array(stamps) * float(stream.time_base or 0)
        usual_step = 1 / float(stream.average_rate or stream.guessed_rate or 25)
    return _Count(first, count, _steadied(times, usual_step) if len(times) == count else None, torn, is_interlaced)


def _steadied(times: np.ndarray, usual_step: float) -> np.ndarray:
    """Sort timestamps that were given in decoding order, and carry on where they start again."""
    pieces = np.split(times, np.flatnonzero(np.diff(times) < -17 * usual_step) + 1)  # At most 16 frames are reordered.
    steadied = [np.sort(pieces[0])]
    for piece in pieces[1:]:
        steadied.append(np.sort(piece) - piece.min() + steadied[-1][-1] + usual_step)
    return np.concatenate(steadied)
