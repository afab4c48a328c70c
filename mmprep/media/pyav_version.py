"""What differs between versions of PyAV.

An old PyAV scales pictures and resamples audio coarsely, and does not say whether a video's header calls it interlaced.
Trainers pin it, so it is admitted for all the rest.
"""

from typing import Any

import av
from av.video.reformatter import Interpolation

from mmprep.errors import UsageError

VIDEO_VERSION = "18.1"  # the first with all that decoding video needs
SCALES_EXACTLY = hasattr(Interpolation, "ACCURATE_RND")
DECODES_VIDEO = SCALES_EXACTLY and hasattr(av.VideoCodecContext, "field_order")
# Keywords for `av.open`, with which a file opens though its tags are not UTF-8. From PyAV 19 on, it always does.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
TRIMS_MP4_AUDIO = av.library_versions["libavformat"][0] >= 63  # FFmpeg 9, which PyAV 19 brings


def require_pyav_for_resampling() -> None:
    """Raise `UsageError` if the installed PyAV cannot be given our filter. That came with exact scaling."""
    if not SCALES_EXACTLY:
        raise UsageError(
            f"Resampling audio needs PyAV 18 or later, and {av.__version__} is installed. Run "
            f'`pip install "av>={VIDEO_VERSION}"`, or build the dataset in an environment of its own.'
        )


def require_pyav_for_video() -> None:
    """Raise `UsageError` if the installed PyAV would give a video wrong pixels."""
    if not DECODES_VIDEO:
        raise UsageError(
            f"Decoding video needs PyAV {VIDEO_VERSION} or later, and {av.__version__} is installed, which would give "
            f'wrong pixels. Run `pip install "av>={VIDEO_VERSION}"`. If a trainer pins PyAV, build the dataset in an '
            "environment of its own: it then loads here."
        )
