"""A task that needs no model is given this in place of a family."""

from mmprep.models.base import Family
from mmprep.models.batch_formats import BatchFormat


class NoModel(Family, frozen=True, kw_only=True, tag="clips"):  # Format 1 stores it under this name.
    """It takes any media, and decides nothing about it: the task plans the media and lays out the batch itself."""

    title = "a task with no model"
    model_types = ()
    kinds = ("image", "video", "audio")
    batch_format = BatchFormat()
    pixel_keys = ()
