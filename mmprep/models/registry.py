"""These are the families, by the name that dataset.json gives them."""

from typing import TYPE_CHECKING, Any

import msgspec

from mmprep.common.registry import Registry
from mmprep.errors import UnknownName

if TYPE_CHECKING:
    from mmprep.models.base import Family

FAMILIES: Registry[type["Family"]] = Registry(
    "family",
    {
        "qwen2_vl": "mmprep.models.qwen.vl:Qwen2VL",
        "qwen2_5_vl": "mmprep.models.qwen.vl:Qwen25VL",
        "qwen3_vl": "mmprep.models.qwen.vl:Qwen3VL",
        "qwen3_5": "mmprep.models.qwen.vl:Qwen35",
        "qwen4": "mmprep.models.qwen.vl:Qwen4",
        "smolvlm": "mmprep.models.smolvlm:SmolVLM",
        "idefics3": "mmprep.models.smolvlm:Idefics3",
        "text_llm": "mmprep.models.text_llm:TextLLM",
        "llava_next": "mmprep.models.llava_next:LlavaNext",
        "qwen2_audio": "mmprep.models.qwen.audio:Qwen2Audio",
        "qwen2_5_omni": "mmprep.models.qwen.omni:Qwen25Omni",
        "qwen3_omni": "mmprep.models.qwen.omni:Qwen3Omni",
        "whisper": "mmprep.models.whisper:Whisper",
        "processor": "mmprep.models.processor.family:ProcessorFamily",
        "composed": "mmprep.models.composed:Composed",
        "clips": "mmprep.models.no_model:NoModel",
        "diffusion": "mmprep.models.latents:Latents",
        "speech_codebooks": "mmprep.models.speech_generators:Codebooks",
        "speech_ids": "mmprep.models.speech_generators:CodesAsIds",
        "csm": "mmprep.models.speech_generators:Csm",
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
