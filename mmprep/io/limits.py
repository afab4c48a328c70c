"""Limits that keep one hostile or mistaken file from exhausting a machine. docs/guides/media.md states them."""

from mmprep.codes import Reason
from mmprep.errors import RowError

MAX_IMAGE_PIXELS = 2**28  # 16,384 × 16,384
MAX_VIDEO_PIXELS = 2**26  # twice 8K
MAX_SOURCE_FRAMES = 10_000_000  # 92 hours at 30 frames a second
MAX_SAMPLE_FRAMES = 16_384
MAX_SAMPLE_BYTES = 4 << 30
MAX_INFLATED_BYTES = 512 << 20  # of a compressed member of a zip, which is held in memory


def check_frame_size(size: tuple[int, int], limit: int) -> None:
    height, width = size
    if height * width > limit:
        raise RowError(
            Reason.MEDIA_TOO_LARGE, f"{width}×{height} is over the limit of {limit:,} pixels. Scale it down."
        )


def check_source_frames(count: int) -> None:
    if count > MAX_SOURCE_FRAMES:
        raise RowError(Reason.MEDIA_TOO_LARGE, f"it has over {MAX_SOURCE_FRAMES:,} frames. Split it.")


def check_sample_frames(count: int) -> None:
    if count > MAX_SAMPLE_FRAMES:
        raise RowError(
            Reason.MEDIA_TOO_LARGE,
            f"{count:,} frames are over the limit of {MAX_SAMPLE_FRAMES:,} a sample. Ask for fewer frames.",
        )


def check_sample_bytes(count: int) -> None:
    if count > MAX_SAMPLE_BYTES:
        raise RowError(
            Reason.MEDIA_TOO_LARGE,
            f"its decoded media would take {count / 2**30:,.1f} GiB, and the limit is {MAX_SAMPLE_BYTES >> 30} GiB "
            "a sample. Ask for fewer frames or pixels.",
        )
