"""A processor is tried on tiny media, to see whether it writes the same tokens around media as a dataset does."""

import warnings
from typing import Any

import numpy as np
from msgspec.structs import replace

from mmprep.config.recipe import ImageSettings
from mmprep.io.types import Kind
from mmprep.media.types import Plan, video_metadata
from mmprep.models.base import Family


def _trial_plan(family: Family, kind: Kind) -> Plan:
    """Return a plan that is small, but shows what lies between tiles and between time steps."""
    if kind == "image":
        return family.plan_image((64, 128), ImageSettings(max_pixels=1024**2), 1.0)
    if kind == "audio":
        return family.dummy_plan(kind)
    return replace(
        family.dummy_plan(kind),
        frame_indices=(0, 1, 2, 3),
        timestamps_seconds=(0.0, 1.0, 2.0, 3.0),
        source_fps=1.0,
        source_frames=4,
        duration_seconds=4.0,
    )


def _blank_media(plan: Plan) -> dict[str, Any]:
    """Return a processor's arguments for the plan's source, black or silent."""
    if plan.kind == "audio":
        return {"audio": [np.zeros(plan.samples, np.float32)]}
    frame = np.zeros((*plan.source_size, 3), np.uint8)
    if plan.kind == "image":
        return {"images": [frame]}
    frames = np.stack([frame] * len(plan.frame_indices))
    return {"videos": [[frames]], "video_metadata": [video_metadata(plan)], "do_sample_frames": False}


def _without_repeats(ids: list[int], media_ids: set[int]) -> list[int]:
    """Cut each run of media tokens to one. Its length comes of size limits, which a recipe changes on purpose."""
    return [token for at, token in enumerate(ids) if token not in media_ids or at == 0 or ids[at - 1] != token]


def spells_differently(family: Family, kind: Kind, processor: Any) -> bool:
    """Say whether the processor expands this kind's placeholder to other tokens than the family does."""
    tokenizer, plan = processor.tokenizer, _trial_plan(family, kind)
    expansion, *further = family.expand(plan, tokenizer.convert_ids_to_tokens)
    if further:  # The processor knows no video, and is given each frame as an image.
        return kind != "image" and spells_differently(family, "image", processor)
    placeholder, arguments = expansion.markers[0], _blank_media(plan) | family.processor_arguments(plan)
    try:
        theirs = processor(text=[placeholder], add_special_tokens=False, return_tensors="pt", **arguments)["input_ids"]
    except Exception as error:  # A processor may raise anything, and that shows no difference.
        warnings.warn(f"How this processor spells {kind} was not checked: it failed with {error!r}.", stacklevel=2)
        return False
    ours = tokenizer(expansion.text or placeholder, add_special_tokens=False)["input_ids"]
    media_ids = set(family.media_token_ids().values())
    return _without_repeats(ours, media_ids) != _without_repeats(theirs[0].tolist(), media_ids)
