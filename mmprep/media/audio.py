"""Audio, through PyAV. Every segment of a file is cut from one pass over it, resampled as a whole."""

from array import array
from collections.abc import Iterator
from itertools import islice

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.content import open_media
from mmprep.io.types import MediaFile
from mmprep.media.audio_playback import LOSSY_PEAK, Levels, find_shifts, is_cancelled, is_quiet, shifted_blocks
from mmprep.media.container import damaged, open_container
from mmprep.media.pyav_version import TRIMS_MP4_AUDIO, require_pyav_for_resampling
from mmprep.media.types import AudioProbe, Plan
from mmprep.media.video.damage import refusing_logged_damage

_BLOCK_SAMPLES = 1 << 16
# swresample's default filter of 32 taps lets tones just above the new Nyquist rate through.
_RESAMPLER = {"filter_size": "128", "cutoff": "0.95", "kaiser_beta": "12"}
# These codecs have a checksum in each frame, which FFmpeg checks only on request. MP3's is optional, covers only a
# frame's header and side information, and was written wrongly by some encoders, so it is left out.
_CHECKSUMMED = ("flac", "wavpack", "ape", "tta", "ac3", "eac3")
_MAX_RATE = 768_000
_GAP_SECONDS = 0.1
_SHORTFALL_SECONDS = 0.5
_MEASURED_EVERY = 16  # So that ordinary audio costs no time, a probe at first measures only one in so many frames.
_SILENT_START_FRAMES = 64  # In a WAV or a FLAC it looks no further for a frame to measure.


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
        codec = stream.codec_context.name
        states_length = container.format.name in ("wav", "flac") and codec.startswith(("pcm", "flac"))
        if states_length and stream.duration and stream.time_base:
            probe, glimpse = _probe_by_header(file, container, stream)
        else:  # Other headers leave out the encoder's delay and padding, or guess from the bit rate.
            probe, glimpse = _probe_by_decoding(file, container, stream)
        holds_floats = codec.startswith(("pcm_f", "wavpack"))
    if not holds_floats and glimpse.peak <= LOSSY_PEAK and glimpse.audible_channel is None:
        return probe
    levels = Levels(probe.channels)
    with open_container(file) as container:
        for frame in _frames(container, _stream(container)):
            levels.add(_floats(_channels(frame)))
    return replace(probe, gain=levels.gain(1 if holds_floats else LOSSY_PEAK), audible_channel=levels.audible_channel)


def _probe_by_header(file: MediaFile, container: InputContainer, stream: av.AudioStream) -> tuple[AudioProbe, Levels]:
    """Return the probe of a WAV or a FLAC, and the levels of its first sound."""
    rate, channels = stream.codec_context.sample_rate, stream.codec_context.layout.nb_channels
    samples, glimpse = round((stream.duration or 0) * (stream.time_base or 0) * rate), Levels(channels)
    frames = _frames(container, stream)
    if container.format.name == "flac" and stream.start_time:
        # Damage near the start looks like a late start. Decoding the first packet tells them apart.
        with refusing_logged_damage("flac"):
            next(frames, None)
    for frame in islice(frames, _SILENT_START_FRAMES if channels > 1 else 0):
        glimpse.add(_floats(_channels(frame)))
        if glimpse.peak:
            break
    is_cut_off = container.format.name == "wav" and _is_cut_wav(file, samples / rate)
    return AudioProbe(rate, samples, channels, is_cut_off=is_cut_off), glimpse


def _probe_by_decoding(file: MediaFile, container: InputContainer, stream: av.AudioStream) -> tuple[AudioProbe, Levels]:
    """Return the probe, and the levels of some of the frames."""
    times, lengths, end = array("d"), array("q"), 0.0
    for frame in _frames(container, stream):
        time = end if frame.time is None else frame.time
        if not times:
            rate, channels = frame.rate, frame.layout.nb_channels
            glimpse = Levels(channels)
        elif time - end > _GAP_SECONDS and container.format.name == "ogg":
            # Its times count samples, so only a lost page leaves a gap.
            raise damaged(f"{time - end:.2f} s of sound are missing at {end - times[0]:.2f} s")
        if len(times) % _MEASURED_EVERY == 2:  # The first two may be the encoder's delay.
            glimpse.add(_floats(_channels(frame)))
        times.append(time)
        lengths.append(frame.samples)
        end = time + frame.samples / frame.rate
    if not sum(lengths):
        raise damaged("it holds no audio")
    shifts = find_shifts(np.array(times), np.array(lengths), rate)
    videos = [video for video in container.streams.video if not video.disposition & Disposition.attached_pic]
    starts = [float(video.start_time * (video.time_base or 0)) for video in videos if video.start_time is not None]
    probe = AudioProbe(
        rate,
        sum(lengths) + sum(shift.samples for shift in shifts),
        channels,
        has_video=bool(videos),
        delay_seconds=times[0] - min(starts, default=times[0]),
        is_cut_off=_ends_early(file, container, stream, end),
        shifts=shifts,
    )
    return probe, glimpse


def _is_cut_wav(file: MediaFile, seconds: float) -> bool:
    """FFmpeg shortens a cut WAV's duration to fit the file. One written to a pipe states a size near a 32-bit limit."""
    with open_media(file) as stream:
        head = stream.read(8)
    stated_size = int.from_bytes(head[4:], "little")
    if not head.startswith(b"RIFF") or not file.size + 1024 < stated_size < 0x7F000000:
        return False
    return seconds * (stated_size / file.size - 1) > min(_SHORTFALL_SECONDS, seconds / 10)


def _ends_early(file: MediaFile, container: InputContainer, stream: av.AudioStream, end: float) -> bool:
    """Say whether the audio's `end` is well before the one that the header states, where that is no guess."""
    name = container.format.name
    if name.startswith("mov") or (name == "mp3" and stream.start_time):  # An MP3's delay comes from that same header.
        return float((stream.duration or 0) * (stream.time_base or 0)) - end > _SHORTFALL_SECONDS
    least_end = (container.duration or 0) / av.time_base - _SHORTFALL_SECONDS
    if not name.startswith(("matroska", "flv")) or end >= least_end:
        return False
    with open_container(file) as again:  # The length is that of the longest stream, which may be another.
        timed = (packet for packet in again.demux() if packet.pts is not None)
        return all(((each.pts or 0) + (each.duration or 0)) * float(each.time_base or 0) < least_end for each in timed)


def _channels(frame: av.AudioFrame) -> np.ndarray:
    """Return [channels, samples], in the frame's own type."""
    values = frame.to_ndarray()
    return values if frame.format.is_planar else values.reshape(frame.samples, -1).T


def _floats(values: np.ndarray, kind: np.dtype | None = None) -> np.ndarray:
    """Put full scale at 1. `kind` is the type that the values were decoded as, if they have another by now."""
    kind = values.dtype if kind is None else kind
    if kind == np.uint8:
        return (values.astype(np.float32) - 128) / 128
    floats = values.astype(np.float32, copy=False)
    return floats if kind.kind == "f" else floats / np.float32(2 ** (8 * kind.itemsize - 1))


def _mono(frame: av.AudioFrame, channel: int | None) -> np.ndarray:
    values = _channels(frame)
    mono = values.mean(axis=0, dtype=np.float32) if channel is None else values[min(channel, len(values) - 1)]
    return _floats(mono, values.dtype)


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
    if total < (expected := probe.samples - sum(shift.samples for shift in probe.shifts)):
        raise damaged(f"it has {total:,} of its {expected:,} samples")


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
    """Yield each plan's number with its int16 samples, as soon as they are whole.

    An encoder gets the decoder's float32, since rounding to 16 bits would change about one code in forty.
    """
    for number, samples in _audible_segments(file, probe, plans):
        yield number, samples if plans[number].encoded is None else samples / np.float32(32768)


def _audible_segments(file: MediaFile, probe: AudioProbe, plans: dict[int, Plan]) -> Iterator[tuple[int, np.ndarray]]:
    # The channels may cancel in only a part of the file, which its probe does not tell. A quiet mix gives that away.
    quiet_mixes = {}
    for number, samples in _segments(file, probe, plans):
        if probe.channels > 1 and plans[number].channel is None and is_quiet(samples):
            quiet_mixes[number] = samples
        else:
            yield number, samples
    for number, samples in _segments(
        file, probe, {number: replace(plans[number], channel=0) for number in quiet_mixes}
    ):
        mix = quiet_mixes.pop(number)
        yield number, samples if is_cancelled(mix, samples, probe.channels) else mix


def _segments(file: MediaFile, probe: AudioProbe, plans: dict[int, Plan]) -> Iterator[tuple[int, np.ndarray]]:
    for rate, channel in dict.fromkeys((plan.sample_rate, plan.channel) for plan in plans.values()):
        numbers = [number for number, plan in plans.items() if (plan.sample_rate, plan.channel) == (rate, channel)]
        numbers.sort(key=lambda number: -plans[number].first_sample)
        filling: dict[int, np.ndarray] = {}
        end = 0
        blocks = shifted_blocks(_blocks(file, probe, channel), probe.shifts)
        for block in _resampled(blocks, probe.sample_rate, rate):
            start, end = end, end + len(block)
            while numbers and plans[numbers[-1]].first_sample < end:
                number = numbers.pop()
                filling[number] = np.empty(plans[number].samples, np.float32 if plans[number].encoded else np.int16)
            for number, segment in list(filling.items()):
                first = plans[number].first_sample
                low, high = max(first, start), min(first + len(segment), end)
                scaled = np.nan_to_num(block[low - start : high - start]) * (32768 * (plans[number].gain or 1))
                segment[low - first : high - first] = (
                    scaled if plans[number].encoded else np.rint(scaled).clip(-32768, 32767)
                )
                if high == first + len(segment):
                    yield number, filling.pop(number)
            if not numbers and not filling:
                break
        else:
            raise damaged("its audio ends early")
