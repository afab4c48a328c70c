"""Sound, through PyAV. Every segment of a file is cut from one pass over it, resampled as a whole."""

from collections.abc import Iterator

import av
import numpy as np
from av.container import InputContainer

from mmprep.errors import RowError
from mmprep.media.container import damaged, open_container
from mmprep.media.types import AudioProbe, MediaFile, Plan

_BLOCK_SAMPLES = 1 << 16
# swresample's default filter of 32 taps lets tones just above the new Nyquist rate through.
_RESAMPLER = {"filter_size": "128", "cutoff": "0.95", "kaiser_beta": "12"}
_MAX_RATE = 768_000


def _stream(container: InputContainer) -> av.AudioStream:
    stream = container.streams.best("audio")
    if not isinstance(stream, av.AudioStream):
        raise RowError("no_audio", "it has no sound track. Name a file with sound.")
    if stream.codec_context is None or not 0 < stream.rate <= _MAX_RATE:
        raise RowError("media_unreadable", "its sound cannot be decoded. Encode it again, as FLAC.")
    return stream


def _frames(container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    """A torn last packet is let pass, as are the tags that some tools leave after the sound."""
    failure = None
    for packet in container.demux(stream):
        if failure is not None and packet.size:
            raise failure
        try:
            yield from packet.decode()
        except av.InvalidDataError as error:
            failure = error


def probe_audio(file: MediaFile) -> AudioProbe:
    with open_container(file) as container:
        stream = _stream(container)
        rate, channels = stream.rate, stream.layout.nb_channels
        lossless = container.format.name in ("wav", "flac") and stream.codec_context.name.startswith(("pcm", "flac"))
        if lossless and stream.duration and stream.time_base:
            return AudioProbe(rate, round(stream.duration * stream.time_base * rate), channels)
        # Other headers leave out the encoder's delay and padding, or guess from the bit rate.
        samples = 0
        for frame in _frames(container, stream):
            if not samples:
                rate, channels = frame.rate, frame.layout.nb_channels
            samples += frame.samples
    if not samples:
        raise damaged("it holds no sound")
    return AudioProbe(rate, samples, channels)


def _mono(frame: av.AudioFrame, channel: int | None) -> np.ndarray:
    values = frame.to_ndarray()
    values = values if frame.format.is_planar else values.reshape(frame.samples, -1).T
    mono = values.mean(axis=0, dtype=np.float32) if channel is None else values[min(channel, len(values) - 1)]
    if values.dtype == np.uint8:
        return (mono.astype(np.float32) - 128) / 128
    return mono.astype(np.float32) / np.float32(1 if values.dtype.kind == "f" else 2 ** (8 * values.itemsize - 1))


def _blocks(file: MediaFile, probe: AudioProbe, channel: int | None) -> Iterator[np.ndarray]:
    with open_container(file) as container:
        waiting, count, total = [], 0, 0
        for frame in _frames(container, _stream(container)):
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
            raise damaged("its sound ends early")
