"""These are the tasks, by the name that a recipe and dataset.json give them."""

from typing import TYPE_CHECKING, Any

from mmprep.common.registry import Registry

if TYPE_CHECKING:
    from mmprep.tasks.base import Task

TASKS: Registry["Task[Any]"] = Registry(
    "task",
    {
        "sft": "mmprep.tasks.sft:SFT",
        "prompt": "mmprep.tasks.prompt:PROMPT",
        "preference": "mmprep.tasks.preference:PREFERENCE",
        "pretrain": "mmprep.tasks.pretrain:PRETRAIN",
        "asr": "mmprep.tasks.asr:ASR",
        "tts": "mmprep.tasks.tts:TTS",
        "clips": "mmprep.tasks.clips:CLIPS",
    },
)
