"""Damage that FFmpeg passes over, and then decodes to wrong pictures with no error."""

import re
from collections.abc import Generator
from itertools import pairwise

import av
import av.logging
from av.container import InputContainer

from mmprep.codes import SampleWarning, WarningCode
from mmprep.media.container import damaged

CUT_OFF = SampleWarning(WarningCode.CUT_OFF, "the file ends early; only its whole part is used")

_ZEROS = bytes(64)
_ZEROS_THEN_DATA = re.compile(rb"\0{64}[^\0\x01]")
_RESYNC = re.compile("EBML|exceeds containing")


def check_payload(decoder: av.VideoCodecContext, packet: av.Packet) -> None:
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
    level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    torn: list[av.Packet] = []  # from a packet that is flagged as corrupt on
    try:
        with av.logging.Capture() as log:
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
    finally:
        av.logging.set_level(level)


def _check_joint(packets: list[av.Packet], stream: av.VideoStream) -> None:
    """Where two transport streams were joined a packet is flagged too, but a keyframe follows and nothing is lost."""
    step = 1 / float((stream.average_rate or stream.guessed_rate or 25) * (stream.time_base or 1))
    times = [packet.dts for packet in packets if packet.dts is not None]
    gap = max((later - earlier for earlier, later in pairwise(times)), default=0)
    if gap > 1.5 * step or not any(packet.is_keyframe for packet in packets[1:]):
        raise damaged("packets are missing")
