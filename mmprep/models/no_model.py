"""A task that needs no model is given this in place of a family."""

from typing import TYPE_CHECKING

from mmprep.config.recipe import Recipe
from mmprep.models.base import Family
from mmprep.models.batch_formats import BatchFormat

if TYPE_CHECKING:
    from mmprep.oracles.base import Reference


class NoModel(Family, frozen=True, kw_only=True, tag="clips"):  # Format 1 stores it under this name.
    """It takes any media, and decides nothing about it: the task plans the media and lays out the batch itself."""

    title = "a task with no model"
    model_types = ()
    kinds = ("image", "video", "audio")
    batch_format = BatchFormat()
    pixel_keys = ()

    def reference(self, recipe: Recipe, model: str | None) -> "Reference":
        from mmprep.oracles.base import Reference

        return Reference(self, recipe, None)
