"""Audio, through PyAV. Every segment of a file is cut from one pass over it, resampled as a whole."""

from collections.abc import Iterator

import av
import numpy as np
from av.container import InputContainer

from mmprep.codes import Reason, SampleWarning, WarningCode
from mmprep.errors import RowError
from mmprep.media.container import damaged, open_container
from mmprep.media.damage import CUT_OFF, refusing_logged_damage
from mmprep.media.files import open_media
from mmprep.media.pyav_version import TRIMS_MP4_AUDIO, require_pyav_for_resampling
from mmprep.media.types import AudioProbe, MediaFile, Plan

_BLOCK_SAMPLES = 1 << 16
# swresample's default filter of 32 taps lets tones just above the new Nyquist rate through.
_RESAMPLER = {"filter_size": "128", "cutoff": "0.95", "kaiser_beta": "12"}
# These codecs have a checksum in each frame, which FFmpeg checks only on request. MP3's is optional, covers only a
# frame's header and side information, and was written wrongly by some encoders, so it is left out.
_CHECKSUMMED = ("flac", "wavpack", "ape", "tta", "ac3", "eac3")
_MAX_RATE = 768_000
_GAP_SECONDS = 0.1
_SHORTFALL_SECONDS = 0.5


def _stream(container: InputContainer) -> av.AudioStream:
    stream = container.streams.best("audio")
    if not isinstance(stream, av.AudioStream):
        raise RowError(Reason.NO_AUDIO, "it has no audio track. Name a file with audio.")
    if stream.codec_context is None or not 0 < stream.codec_context.sample_rate <= _MAX_RATE:
        raise RowError(Reason.MEDIA_UNREADABLE, "its audio cannot be decoded. Encode it again, as FLAC.")
    if stream.codec_context.name in _CHECKSUMMED:
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    return stream


def _frames(container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    """A torn last packet is let pass, as are the tags that some tools leave after the audio."""
    failure = None
    is_trimmed = TRIMS_MP4_AUDIO and container.format.name.startswith("mov")
    for packet in container.demux(stream):
        if failure is not None and packet.size:
            raise failure
        if is_trimmed and packet.has_sidedata("skip_samples"):
            _keep_end(packet)
        try:
            yield from packet.decode()
        except av.InvalidDataError as error:
            if stream.codec_context.name in ("wavpack", "ape", "tta") and not packet.is_corrupt:
                raise  # These packets state their size, so this one is whole, and wrong.
            failure = error


def _keep_end(packet: av.Packet) -> None:
    """Have an MP4's last packet decoded whole, so that its audio has one length under every FFmpeg.

    FFmpeg 9 drops the encoder's padding from that packet, some milliseconds of silence, and earlier versions keep it.
    """
    skip = packet.get_sidedata(
        "skip_samples"
    )  # 4 bytes count the samples to drop at the start, and 4 those at the end.
    skip.update(bytes(skip)[:4].ljust(skip.data_size, b"\0"))
    packet.set_sidedata(skip)


def probe_audio(file: MediaFile) -> AudioProbe:
    with refusing_logged_damage("ogg"), open_container(file) as container:
        stream = _stream(container)
        rate, channels = stream.codec_context.sample_rate, stream.codec_context.layout.nb_channels
        lossless = container.format.name in ("wav", "flac") and stream.codec_context.name.startswith(("pcm", "flac"))
        if lossless and stream.duration and stream.time_base:
            samples = round(stream.duration * stream.time_base * rate)
            if container.format.name == "flac" and stream.start_time:
                # Damage near the start looks like a late start. Decoding the first packet tells them apart.
                with refusing_logged_damage("flac"):
                    next(_frames(container, stream), None)
            is_cut = container.format.name == "wav" and _is_cut_wav(file)
            return AudioProbe(rate, samples, channels, warnings=(CUT_OFF,) if is_cut else ())
        # Other headers leave out the encoder's delay and padding, or guess from the bit rate.
        samples, start, end = 0, 0.0, 0.0
        warnings: list[SampleWarning] = []
        for frame in _frames(container, stream):
            time = end if frame.time is None else frame.time
            if not samples:
                rate, channels, start = frame.rate, frame.layout.nb_channels, time
            elif time - end > _GAP_SECONDS and not warnings:
                # Released fingerprints hold this warning, so its words stay.
                cause = f"{time - end:.2f} s of sound are missing at {end - start:.2f} s"
                if container.format.name == "ogg":  # Its times count samples, so only a lost page leaves a gap.
                    raise damaged(cause)
                warnings.append(SampleWarning(WarningCode.SOUND_GAP, f"{cause}; what follows comes that much earlier"))
            samples, end = samples + frame.samples, time + frame.samples / frame.rate
        if not samples:
            raise damaged("it holds no audio")
        if _promised_seconds(container, stream) - end > _SHORTFALL_SECONDS:
            warnings.append(CUT_OFF)
        video = container.streams.best("video")
        origin = start if video is None or video.start_time is None else video.start_time * (video.time_base or 0)
        has_video = any(not each.disposition & av.stream.Disposition.attached_pic for each in container.streams.video)
        return AudioProbe(rate, samples, channels, has_video, start - float(origin), tuple(warnings))


def _is_cut_wav(file: MediaFile) -> bool:
    """FFmpeg shortens a cut WAV's duration to fit the file. One written to a pipe states a size near a 32-bit limit."""
    with open_media(file) as stream:
        head = stream.read(8)
    return head.startswith(b"RIFF") and file.size + 1024 < int.from_bytes(head[4:], "little") < 0x7F000000


def _promised_seconds(container: InputContainer, stream: av.AudioStream) -> float:
    """Return the length that the header states, or 0 where that is a guess."""
    name = container.format.name
    if name.startswith("mov") or (name == "mp3" and stream.start_time):  # An MP3's delay comes from that same header.
        return float((stream.duration or 0) * (stream.time_base or 0))
    return (
        (container.duration or 0) / av.time_base if name.startswith("matroska") and len(container.streams) == 1 else 0
    )


def _mono(frame: av.AudioFrame, channel: int | None) -> np.ndarray:
    values = frame.to_ndarray()
    values = values if frame.format.is_planar else values.reshape(frame.samples, -1).T
    mono = values.mean(axis=0, dtype=np.float32) if channel is None else values[min(channel, len(values) - 1)]
    if values.dtype == np.uint8:
        return (mono.astype(np.float32) - 128) / 128
    return mono.astype(np.float32) / np.float32(1 if values.dtype.kind == "f" else 2 ** (8 * values.itemsize - 1))


def _without_gaps(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """A FLAC frame states its place. FFmpeg skips one whose header is damaged, which would shift all that follows."""
    expected = None
    for frame in frames:
        if expected is not None and frame.pts is not None and frame.pts > expected:
            raise damaged(f"audio is missing at {expected / frame.rate:.2f} s")
        start = expected if frame.pts is None else frame.pts
        expected = None if start is None else start + frame.samples
        yield frame


def _blocks(file: MediaFile, probe: AudioProbe, channel: int | None) -> Iterator[np.ndarray]:
    with open_container(file) as container:
        waiting, count, total = [], 0, 0
        frames = _frames(container, _stream(container))
        for frame in _without_gaps(frames) if container.format.name == "flac" else frames:
            if frame.rate != probe.sample_rate:
                raise damaged("its sample rate changes")
            waiting.append(_mono(frame, channel))
            total += frame.samples
            if (count := count + frame.samples) >= _BLOCK_SAMPLES:
                yield np.concatenate(waiting)
                waiting, count = [], 0
        if waiting:
            yield np.concatenate(waiting)
    if total < probe.samples:
        raise damaged(f"it has {total:,} of its {probe.samples:,} samples")


def _resampled(blocks: Iterator[np.ndarray], source_rate: int, rate: int) -> Iterator[np.ndarray]:
    if source_rate == rate:
        yield from blocks
        return
    require_pyav_for_resampling()
    resampler = av.AudioResampler("flt", "mono", rate, options=_RESAMPLER)

    def through(block: np.ndarray) -> Iterator[np.ndarray]:
        frame = av.AudioFrame.from_ndarray(block[None], "flt", "mono")
        frame.rate = source_rate
        return (result.to_ndarray()[0] for result in resampler.resample(frame))

    for block in blocks:
        yield from through(block)
    yield from through(np.zeros(_BLOCK_SAMPLES // 4, np.float32))  # Silence pushes the filter's last samples out.


def decode_audio(file: MediaFile, probe: AudioProbe, plans: dict[int, Plan]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each plan's number with its int16 samples, as soon as they are whole."""
    for rate, channel in dict.fromkeys((plan.sample_rate, plan.channel) for plan in plans.values()):
        numbers = [number for number, plan in plans.items() if (plan.sample_rate, plan.channel) == (rate, channel)]
        numbers.sort(key=lambda number: -plans[number].first_sample)
        filling: dict[int, np.ndarray] = {}
        end = 0
        for block in _resampled(_blocks(file, probe, channel), probe.sample_rate, rate):
            start, end = end, end + len(block)
            while numbers and plans[numbers[-1]].first_sample < end:
                number = numbers.pop()
                filling[number] = np.empty(plans[number].samples, np.int16)
            for number, segment in list(filling.items()):
                first = plans[number].first_sample
                low, high = max(first, start), min(first + len(segment), end)
                scaled = np.nan_to_num(block[low - start : high - start]) * 32768
                segment[low - first : high - first] = np.rint(scaled).clip(-32768, 32767)
                if high == first + len(segment):
                    yield number, filling.pop(number)
            if not numbers and not filling:
                break
        else:
            raise damaged("its audio ends early")
