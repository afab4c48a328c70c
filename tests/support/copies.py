"""Media that looks alike and is no copy, and the ways in which people make copies."""

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

_FONT = ImageFont.load_default(13)
_WORDS = ["total", "amount", "invoice", "customer", "delivered", "quantity", "balance", "payment", "of", "the", "to"]


def form(seed, *, lines=14):
    """A page of one layout. With no `lines`, two of them differ only in an invoice's number."""
    random, page = np.random.default_rng(seed), Image.new("RGB", (480, 640), "white")
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, 480, 70), "navy")
    draw.rectangle((24, 130, 456, 600), outline="gray")
    draw.text((30, 95), f"Invoice {random.integers(10**8):08d}", "black", _FONT)
    for line in range(lines):
        draw.text((34, 145 + 30 * line), " ".join(random.choice(_WORDS, random.integers(3, 8))), "black", _FONT)
    return page


def write_picture_copy(picture, stem, seed):
    """Save a picture at 40% to 130% of its size, or at its own, as JPEG or WebP of quality 50 to 90, or as PNG."""
    random = np.random.default_rng(seed)
    scale, suffix = random.choice([1, random.uniform(0.4, 1.3)]), random.choice([".jpg", ".jpg", ".webp", ".png"])
    size = [round(side * scale) for side in picture.size]
    resized = picture.resize(size, random.choice([Image.BILINEAR, Image.BICUBIC, Image.LANCZOS]))
    resized.save(path := f"{stem}{suffix}", quality=int(random.integers(50, 91)))
    return path


def write_clip(path, frames, *, scale=1.0, crf=20, fps=10):
    height, width = (2 * round(side * scale / 2) for side in frames[0].shape[:2])
    with av.open(str(path), "w") as container:
        options = {"crf": str(crf), "preset": "veryfast", "threads": "1"}
        stream = container.add_stream("libx264", rate=fps, options=options, width=width, height=height)
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            container.mux(stream.encode(frame.reformat(width, height, interpolation="BICUBIC")))
        container.mux(stream.encode())
    return str(path)


def write_clip_copy(path, stem, seed):
    """Encode a clip again, at half to all of its size and at a CRF of 20 to 28."""
    random = np.random.default_rng(seed)
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return write_clip(
        f"{stem}.mp4", frames, scale=random.choice([1, random.uniform(0.5, 1)]), crf=random.integers(20, 29)
    )
