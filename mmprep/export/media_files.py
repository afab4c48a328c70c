"""A stored item becomes a file that any tool opens, with the pixels or the sound that the model is given."""

import io
from fractions import Fraction

import av
import numpy as np
from msgspec.structs import replace
from PIL import Image

from mmprep.dataset.reader import Reader
from mmprep.errors import DatasetError, RowError
from mmprep.inspect.previews import wav_file
from mmprep.io.content import content_id
from mmprep.io.media_files import file_at
from mmprep.media.decode import decode
from mmprep.media.frames import Frames, full_frames
from mmprep.media.probe import probe
from mmprep.media.types import Plan
from mmprep.models.base import Item

SUFFIXES = {"image": ".png", "video": ".mp4", "audio": ".wav"}
_BT601 = 6  # as H.273 numbers the matrix


def media_file(reader: Reader, number: int) -> bytes:
    plan, data = item = reader.media(number)
    file = io.BytesIO()
    if plan.kind == "audio":
        return wav_file(data, plan.sample_rate)
    frames = full_frames(item if plan.processed is None else _from_source(reader, number, plan))
    if plan.kind == "image":
        Image.fromarray(frames.frame(0)).save(file, "PNG", compress_level=3)
    else:
        _write_mp4(file, frames, plan.achieved_fps if plan.source_frames else plan.source_fps)
    return file.getvalue()


def _from_source(reader: Reader, number: int, plan: Plan) -> Item:
    """Of what a processor has made, a dataset holds the tensors and only a small preview."""
    path, contents = reader.items.row(number, ["path", "contents"])
    plan = replace(plan, processed=None)
    try:
        file = file_at(plan.kind, path)
        if contents in ([], [content_id(file)]):
            return plan, next(decode([file], probe(file, "auto"), [plan], backend="auto")).data
        cause = "has changed"
    except (OSError, RowError):
        cause = "is no file that can be read from here"
    raise DatasetError(
        f"{path} {cause}. For this model the dataset holds its processor's tensors, and no pictures, so those are made "
        "of the source files. Put the file back, or leave out --as files."
    )


def _write_mp4(file: io.BytesIO, frames: Frames, fps: float) -> None:
    """The frames were sampled, so the video has few to a second, and lasts as long as its source."""
    with av.open(file, "w", format="mp4") as container:
        rate = Fraction(fps or 1).limit_denominator(1000) or Fraction(1, 1000)
        stream = container.add_stream("libx264", rate=rate, options={"crf": "8", "preset": "veryfast"})
        (stream.height, stream.width, _), stream.pix_fmt = frames.frame(0).shape, "yuv444p"
        stream.codec_context.colorspace = _BT601
        for number in range(frames.total):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frames.frame(number)))))
        container.mux(stream.encode())
