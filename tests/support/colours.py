"""HDR signals and ICC profiles, made from the standards' own definitions."""

import struct
from itertools import product

import av
import numpy as np

PQ, HLG = 16, 18
D65, D50 = (0.3127, 0.3290), (0.3457, 0.3585)
# The chromaticities of red, green, blue and white.
SRGB = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06), D65)
ADOBE_RGB = ((0.64, 0.33), (0.21, 0.71), (0.15, 0.06), D65)
DISPLAY_P3 = ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06), D65)
PROPHOTO = ((0.7347, 0.2653), (0.1596, 0.8404), (0.0366, 0.0001), D50)
BT2020 = ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046), D65)
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


def _xyz(x, y):
    return np.array([x / y, 1, (1 - x - y) / y])


def _to_xyz(space):
    """The matrix from linear RGB to XYZ under D50."""
    primaries, white = np.stack([_xyz(*each) for each in space[:3]], axis=1), _xyz(*space[3])
    adaptation = np.linalg.inv(_BRADFORD) @ np.diag(_BRADFORD @ _xyz(*D50) / (_BRADFORD @ white)) @ _BRADFORD
    return adaptation @ (primaries * np.linalg.solve(primaries, white))


def in_space(light, space):
    """Linear light in sRGB's primaries, in those of `space`."""
    return (light @ (np.linalg.inv(_to_xyz(space)) @ _to_xyz(SRGB)).T).clip(0)


def srgb_light(pixels):
    signal = np.asarray(pixels) / 255
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def hdr_signal(light, transfer):
    """BT.2100's signal, from 0 to 1, for light in sRGB's primaries whose white is 1, and is shown at 203 nits."""
    nits = 203 * in_space(light, BT2020)
    if transfer == PQ:
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    luminance = np.maximum(nits @ [0.2627, 0.6780, 0.0593], 1e-9)[..., None] / 1000
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic).clip(0, 1)


def write_hdr(path, light, transfer, *, frames=4, codec="libx265", format=None):
    deep = av.VideoFrame.from_ndarray(np.rint(hdr_signal(light, transfer) * 65535).astype(np.uint16), "rgb48le")
    frame = deep.reformat(format="yuv420p10le", dst_colorspace=9, dst_color_range=1)
    options = {"crf": "4"} | ({"x265-params": "log-level=0", "preset": "ultrafast"} if codec == "libx265" else {})
    with av.open(str(path), "w", format=format) as container:
        stream = container.add_stream(codec, 2, options, width=frame.width, height=frame.height, pix_fmt="yuv420p10le")
        for tagged in (stream.codec_context, frame):
            tagged.colorspace, tagged.color_primaries, tagged.color_trc, tagged.color_range = 9, 9, transfer, 1
        for frame.pts in range(frames):
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def _fixed(values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def _profile(kind, space, connection, tags):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _fixed(_xyz(*D50)), **tags}
    table, data, start = b"", b"", 132 + 12 * len(tags)
    for name, body in tags.items():
        table += name + struct.pack(">II", start + len(data), len(body))
        data += body + bytes(-len(body) % 4)
    header = struct.pack(">I4xI4s4s4s12x4s28x", start + len(data), 0x02100000, kind, space, connection, b"acsp")
    return (header + _fixed(_xyz(*D50))).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + data


def _curve(gamma):
    return b"curv\0\0\0\0" + struct.pack(">IH", 1, round(gamma * 256))


def rgb_profile(space, gamma):
    tags = {}
    for channel, column in zip((b"r", b"g", b"b"), _to_xyz(space).T, strict=True):
        tags |= {channel + b"XYZ": b"XYZ \0\0\0\0" + _fixed(column), channel + b"TRC": _curve(gamma)}
    return _profile(b"mntr", b"RGB ", b"XYZ ", tags)


def grey_profile(gamma):
    return _profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": _curve(gamma)})


def cmyk_profile():
    """A press with dull inks."""
    inks = np.array([[-35, -30, -40], [-40, 60, -5], [-8, -5, 70], [-80, 0, 0]])  # what each adds to L, a and b
    lab = np.array([100, 0, 0]) + np.array(list(product((0, 1), repeat=4))) @ inks
    grid = (lab * [2.55, 1, 1] + [0, 128, 128]).clip(0, 255).astype(np.uint8).tobytes()
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + _fixed(np.eye(3).flat) + ramp * 4 + grid + ramp * 3
    return _profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table})
