"""Damage that FFmpeg passes over, and then decodes to wrong pictures with no error."""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import pairwise

import av
import av.logging
from av.container import InputContainer

from mmprep.media.container import damaged

_ZEROS = bytes(64)
_ZEROS_THEN_DATA = re.compile(rb"\0{64}[^\0\x01]")
_PASSED_OVER = re.compile(r"CRC mismatch|decode_frame\(\) failed")
_RESYNC = re.compile("EBML|exceeds containing")


@contextmanager
def _logged_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Yield a list that gathers the level, the source and the text of each error that FFmpeg logs in this thread."""
    level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as log:
            yield log
    finally:
        av.logging.set_level(level)


@contextmanager
def refusing_logged_damage(source: str) -> Iterator[None]:
    """Raise after the block if this demuxer or decoder has met damage that it only logs, and passes over."""
    with _logged_errors() as log:
        yield
    if any(name == source and _PASSED_OVER.search(text) for _, name, text in log):
        raise damaged("a checksum is wrong")


def checked_frames(decoder: av.VideoCodecContext, packet: av.Packet) -> list[av.VideoFrame]:
    """Decode a packet, and raise for the damage that its decoder would conceal."""
    _check_payload(decoder, packet)
    if decoder.name != "ffv1":
        return decoder.decode(packet)
    with refusing_logged_damage("ffv1"):
        return decoder.decode(packet)


def _check_payload(decoder: av.VideoCodecContext, packet: av.Packet) -> None:
    """Refuse a hole of zeros, as an unfinished download leaves. H.264 and HEVC never hold three zeros in a row."""
    if decoder.name not in ("h264", "hevc") or _ZEROS not in (data := bytes(packet)):
        return
    units = [data]
    if (decoder.extradata or b"\0")[0] == 1:  # Units follow their lengths, not start codes, and may end in padding.
        units, at = [], 0
        while size := int.from_bytes(data[at : at + 4]):
            units.append(data[at + 4 : at + 4 + size])
            at += 4 + size
    if any(map(_ZEROS_THEN_DATA.search, units)):
        raise damaged("a frame has a hole of zeros")


def whole_packets(container: InputContainer, stream: av.VideoStream) -> Generator[av.Packet, None, None]:
    """Yield every stream's packets, and raise where the demuxer has skipped some of the video's."""
    torn: list[av.Packet] = []  # from a packet that is flagged as corrupt on
    with _logged_errors() as log:
        for packet in container.demux():
            if packet.stream_index == stream.index and packet.size:
                if any(name.startswith("matroska") and _RESYNC.search(text) for _, name, text in log):
                    raise damaged("the container is broken within")
                log.clear()
                if torn or packet.is_corrupt:
                    torn.append(packet)
                if len(torn) == 4:
                    _check_joint(torn, stream)
                    torn = []
            yield packet


def _check_joint(packets: list[av.Packet], stream: av.VideoStream) -> None:
    """Where two transport streams were joined a packet is flagged too, but a keyframe follows and nothing is lost."""
    step = 1 / float((stream.average_rate or stream.guessed_rate or 25) * (stream.time_base or 1))
    times = [packet.dts for packet in packets if packet.dts is not None]
    gap = max((later - earlier for earlier, later in pairwise(times)), default=0)
    if gap > 1.5 * step or not any(packet.is_keyframe for packet in packets[1:]):
        raise damaged("packets are missing")
