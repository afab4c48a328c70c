"""Media made for tests, and the plain decode that is their oracle."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from mmprep.media.pyav_version import ANY_TAGS

BITS = 12


def scene(width, height, seed=0):
    """A picture with soft colours, edges and grain, somewhat like a photograph."""
    random = np.random.default_rng(seed)
    picture = Image.fromarray(random.integers(40, 216, (4, 5, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    draw = ImageDraw.Draw(picture)
    for _ in range(6):
        x, y, side = random.integers(width), random.integers(height), 2 + random.integers(max(width, height) // 4 + 1)
        draw.rectangle((x, y, x + side, y + side // 2), tuple(random.integers(30, 226, 3).tolist()))
    pixels = np.asarray(picture.filter(ImageFilter.GaussianBlur(0.8))) + random.normal(0, 3, (height, width, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def page_of_text(width, height, seed=0):
    """Small print in several colours, on white."""
    random, picture = np.random.default_rng(seed), Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(picture)
    for top in range(0, height, 13):
        letters = random.choice(list("etaoin shrdlu ETAOIN 0123"), width // 4)
        draw.text((0, top), "".join(letters), str(random.choice(["black", "black", "red", "blue"])))
    return picture


def line_art(width, height, seed=0):
    """Lines of one pixel in strong colours, on white."""
    random, picture = np.random.default_rng(seed), Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(picture)
    for _ in range(width // 3):
        draw.line(random.integers(0, [width, height] * 2).tolist(), str(random.choice(["black", "red", "blue"])))
    return picture


def numbered(number, background):
    """Draw `number` as black and white bars over the top quarter of a moving background."""
    frame = np.roll(background, 2 * number, axis=1)
    height, width, _ = frame.shape
    frame[: height // 4] = 255 * (number >> (np.arange(width) * BITS // width) & 1)[:, None]
    return frame


def number_in(frame):
    height, width, _ = frame.shape
    return sum(int(frame[height // 8, (2 * bit + 1) * width // (2 * BITS), 1] > 127) << bit for bit in range(BITS))


def write_video(
    path,
    frames=30,
    size=(96, 64),
    *,
    fps=10,
    codec="libx264",
    options=None,
    pix_fmt="yuv420p",
    milliseconds=None,
    seed=0,
    format=None,
    container_options=None,
    prepare=None,
):
    """Encode numbered frames, at the times in `milliseconds` if given. `prepare` may change the stream."""
    background = np.asarray(scene(*size, seed))
    with av.open(f"file:{path}", "w", format=format, container_options=container_options or {}) as container:
        defaults = {"libx264": {"preset": "veryfast"}, "libx265": {"preset": "ultrafast", "x265-params": "log-level=0"}}
        stream = container.add_stream(codec, rate=Fraction(fps), options=defaults.get(codec, {}) | (options or {}))
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt, encoder.thread_count = *size, pix_fmt, 1
        if codec not in ("libx264", "libx265", "libsvtav1"):
            encoder.bit_rate = 2_000_000
        if milliseconds is not None:
            encoder.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for number in range(frames if milliseconds is None else len(milliseconds)):
            frame = av.VideoFrame.from_ndarray(numbered(number, background), "rgb24")
            frame.pts = number if milliseconds is None else milliseconds[number]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def plain_decode(path, wanted=None):
    """Return the frames of a start-to-end decode, in RGB; None in place of those not `wanted`."""
    with av.open(f"file:{path}", **ANY_TAGS) as container:
        frames = container.decode(container.streams.best("video"))
        return [
            np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90) if wanted is None or n in wanted else None
            for n, frame in enumerate(frames)
        ]


def resized(pixels, like):
    return np.asarray(Image.fromarray(np.ascontiguousarray(pixels)).resize(like.shape[-2:-4:-1], Image.BICUBIC))


def psnr(ours, theirs, peak=255.0):
    ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
    assert ours.shape == theirs.shape
    return 10 * np.log10(peak**2 / max(np.mean((ours - theirs) ** 2, dtype=np.float64), 1e-12))


def chirp(seconds, rate, *, start_hertz=200):
    """A rising tone, so that no two stretches are alike."""
    times = np.arange(round(seconds * rate)) / rate
    return 0.4 * np.sin(2 * np.pi * (start_hertz + 20 * times) * times)


def write_sound(path, channels, rate=16_000, *, codec="pcm_s16le", with_video=False, delay=0):
    """`channels` is [samples] or [channels, samples], from -1 to 1."""
    channels = np.atleast_2d(channels)
    layout = ("mono", "stereo")[len(channels) - 1]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        if with_video:
            video = container.add_stream("libx264", rate=10, width=96, height=64)
            for number in range(channels.shape[1] * 10 // rate + 10 * delay):
                container.mux(video.encode(av.VideoFrame.from_ndarray(numbered(number, np.asarray(scene(96, 64))))))
            container.mux(video.encode())
        frame = av.AudioFrame.from_ndarray(np.rint(channels * 32768).astype(np.int16), "s16p", layout)
        frame.rate, frame.pts = rate, delay * rate
        packets = stream.encode(frame) + stream.encode()
        if container.format.name == "mp3":
            _state_whole_delay(packets[0])
        container.mux(packets)
    return path


def _state_whole_delay(first_packet):
    """FFmpeg 9 spreads the encoder's delay over two packets at low rates, and writes only the first part into an MP3's
    header. Every player then plays 529 samples of silence before the sound."""
    skip = first_packet.get_sidedata("skip_samples")
    skip.update((-first_packet.pts).to_bytes(4, "little") + bytes(skip)[4:])
    first_packet.set_sidedata(skip)


def plain_sound(path):
    """Return float [channels, samples] and the rate, from a start-to-end decode."""
    with av.open(str(path), **ANY_TAGS) as container:
        converter = av.AudioResampler("fltp")
        frames = [each for frame in container.decode(audio=0) for each in converter.resample(frame)]
    return np.concatenate([frame.to_ndarray() for frame in frames], axis=1), frames[0].rate


def write_floats(path, channels, rate=16_000, *, codec="pcm_f32le"):
    """As `write_sound`, for samples that may pass full scale."""
    channels = np.atleast_2d(channels).astype(np.float32)
    layout = ("mono", "stereo")[len(channels) - 1]
    with av.open(str(path), "w") as container:
        options = {"format": "fltp"} if codec == "libmp3lame" else {}  # Its default, of integers, would clip them.
        stream = container.add_stream(codec, rate=rate, layout=layout, **options)
        frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
        frame.rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode())
    return path


def write_packets(path, packets, rate=16_000):
    """Write mono PCM. `packets` has each one's time in seconds, and its samples."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("pcm_s16le", rate=rate, layout="mono")
        for seconds, samples in packets:
            packet = av.Packet(np.rint(samples * 32768).astype(np.int16).tobytes())
            packet.stream, packet.time_base = stream, Fraction(1, rate)
            packet.pts = packet.dts = round(seconds * rate)
            container.mux(packet)
    return path


def write_interlaced(path, frames=8):
    """A white bar moves 4 pixels to the right in each field. Return the whole pictures at the frames' times."""
    moments = np.zeros((2 * frames, 64, 96, 3), np.uint8)
    for number, picture in enumerate(moments):
        picture[:, 4 * number : 4 * number + 24] = 255
    woven = moments[::2].copy()
    woven[:, ::2] = moments[1::2, ::2]  # The bottom field is the earlier one.
    with av.open(str(path), "w") as container:
        options = {"x264-params": "bff=1", "crf": "4"}
        stream = container.add_stream("libx264", 25, options, width=96, height=64)
        for picture in woven:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())
    return moments[::2]
