"""The JPEG codec stores each frame or tile as a JPEG file with full chroma, one after another."""

import io
from itertools import accumulate, pairwise

import numpy as np
from PIL import Image

from mmprep.dataset.codecs.base import Codec, StoredItem

_QUALITY = 97  # At 95 the most detailed footage falls under 40 dB.


class Jpeg(Codec):
    kinds = ("image", "video")
    lossy_kinds = kinds
    size_share = 0.2  # on photographs and video

    def encode(self, data: np.ndarray) -> StoredItem:
        files = []
        for frame in data:
            file = io.BytesIO()
            Image.fromarray(frame).save(file, "JPEG", quality=_QUALITY, subsampling=0)
            files.append(file.getvalue())
        return StoredItem(np.frombuffer(b"".join(files), np.uint8), list(accumulate(map(len, files))))

    def decode(self, stored: StoredItem, shape: tuple[int, ...]) -> np.ndarray:
        data = np.empty(shape, np.uint8)
        for number, (start, end) in enumerate(pairwise([0, *stored.frame_ends])):
            data[number] = np.asarray(Image.open(io.BytesIO(stored.tensor[start:end].data), formats=["JPEG"]))
        return data


JPEG = Jpeg()
