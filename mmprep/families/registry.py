"""These are the families, by the name that dataset.json gives them."""

from typing import TYPE_CHECKING, Any

import msgspec

from mmprep.common.registry import Registry
from mmprep.errors import UnknownName

if TYPE_CHECKING:
    from mmprep.families.base import Family

FAMILIES: Registry[type["Family"]] = Registry(
    "family",
    {
        "qwen2_vl": "mmprep.families.qwen:Qwen2VL",
        "qwen2_5_vl": "mmprep.families.qwen:Qwen25VL",
        "qwen3_vl": "mmprep.families.qwen:Qwen3VL",
        "qwen3_5": "mmprep.families.qwen:Qwen35",
        "qwen4": "mmprep.families.qwen:Qwen4",
        "smolvlm": "mmprep.families.smolvlm:SmolVLM",
        "idefics3": "mmprep.families.idefics3:Idefics3",
        "text_llm": "mmprep.families.text_llm:TextLLM",
        "llava_next": "mmprep.families.llava_next:LlavaNext",
        "qwen2_audio": "mmprep.families.qwen2_audio:Qwen2Audio",
        "qwen2_5_omni": "mmprep.families.qwen_omni:Qwen25Omni",
        "qwen3_omni": "mmprep.families.qwen_omni:Qwen3Omni",
        "whisper": "mmprep.families.whisper:Whisper",
        "processor": "mmprep.families.processor.family:ProcessorFamily",
        "composed": "mmprep.families.composed:Composed",
        "clips": "mmprep.families.no_model:NoModel",
    },
    entry_point_group="mmprep.families",
)


def family_from_settings(settings: dict[str, Any]) -> "Family":
    """Return the family that dataset.json describes. A setting that it lacks would be ignored, so that is refused."""
    try:
        return msgspec.convert(settings, FAMILIES[settings["name"]])
    except msgspec.ValidationError as error:
        raise UnknownName(
            f"This mmprep does not understand the settings of the family {settings['name']!r} ({error}). {FAMILIES.fix}"
        ) from error
