"""An old PyAV scales pictures and resamples audio coarsely. Trainers pin it, so it is admitted for all the rest."""

import av
from av.video.reformatter import Interpolation

from mmprep.errors import UsageError

VIDEO_VERSION = "18"  # the first with all that decoding video needs
SCALES_EXACTLY = hasattr(Interpolation, "ACCURATE_RND")


def require_pyav_for_resampling() -> None:
    """Raise `UsageError` if the installed PyAV cannot be given our filter. That came with exact scaling."""
    if not SCALES_EXACTLY:
        raise UsageError(
            f"Resampling audio needs PyAV {VIDEO_VERSION} or later, and {av.__version__} is installed. Run "
            f'`pip install "av>={VIDEO_VERSION}"`, or build the dataset in an environment of its own.'
        )


def require_pyav_for_video() -> None:
    """Raise `UsageError` if the installed PyAV would give a video wrong pixels."""
    if not SCALES_EXACTLY:
        raise UsageError(
            f"Decoding video needs PyAV {VIDEO_VERSION} or later, and {av.__version__} is installed, which would give "
            f'wrong pixels. Run `pip install "av>={VIDEO_VERSION}"`. If a trainer pins PyAV, build the dataset in an '
            "environment of its own: it then loads here."
        )
