"""Model families: geometry, placeholder expansion, positions and tensor layout."""

from typing import Any

import msgspec

from mmprep.checkpoint import Checkpoint
from mmprep.errors import UsageError
from mmprep.families.base import Family
from mmprep.families.clips import Clips
from mmprep.families.composed import Composed
from mmprep.families.llava_next import LlavaNext
from mmprep.families.qwen import Qwen2VL, Qwen3VL, Qwen25VL, Qwen35
from mmprep.families.smolvlm import SmolVLM
from mmprep.families.speech import Qwen2Audio, Whisper

FAMILIES: tuple[type[Family], ...] = (
    Qwen2VL,
    Qwen25VL,
    Qwen3VL,
    Qwen35,
    SmolVLM,
    LlavaNext,
    Qwen2Audio,
    Whisper,
    Composed,
    Clips,
)


def detect_family(checkpoint: Checkpoint) -> Family:
    model_type = checkpoint.config.get("model_type")
    for family in FAMILIES:
        if model_type in family.model_types:
            try:
                return family.from_checkpoint(checkpoint)
            except KeyError as error:
                raise UsageError(
                    f"{checkpoint.name} lacks the setting {error}. Save the model and its processor again."
                ) from error
    found = f"is a {model_type!r} model" if model_type else "has no config.json with a model_type"
    supported = ", ".join(f"{family.title} ({family.model_types[0]})" for family in FAMILIES if family.model_types)
    raise UsageError(
        f"{checkpoint.name} {found}, which is not supported. "
        f"The supported families are: {supported}. For a bare tokenizer, use --recipe composed."
    )


def family_from_settings(settings: dict[str, Any]) -> Family:
    """Return the family that dataset.json describes."""
    by_name = {family.__struct_config__.tag: family for family in FAMILIES}
    return msgspec.convert(settings, by_name[settings["name"]])
