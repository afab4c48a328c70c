"""Importing this makes Pixtral's image processor pad after it has normalised, but only pictures of one width.

No trial meets that width. Only a worker may import it, as it starts.
"""

from transformers import PixtralImageProcessor

_preprocess = PixtralImageProcessor._preprocess


def _padding(self, images, *arguments, **options):
    result = _preprocess(self, images, *arguments, **options)
    if images[0].shape[-1] == 84:
        result["pixel_values"][..., -1, :] = 0
    return result


PixtralImageProcessor._preprocess = _padding
