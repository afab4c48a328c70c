"""The tasks whose content is a conversation share this."""

import re

from msgspec.structs import replace

from mmprep.codes import SampleWarning, WarningCode
from mmprep.errors import RowError
from mmprep.families.base import Family
from mmprep.families.planning import PlanSettings, Probed, plan_media, source_warnings
from mmprep.manifest import conversation
from mmprep.manifest.parsed import Conversation
from mmprep.media.types import Plan
from mmprep.tasks.base import Planned, Task
from mmprep.tasks.grounding import fill_objects, has_objects

_NUMBERS = r"<\|box_start\|>|<points? |\[\s*\d+\s*(,\s*\d+\s*){3}\]"
_BOX = re.compile(f"bbox_2d|point_2d|{_NUMBERS}")
_BOX_BESIDE_TAGS = re.compile(rf'_2d"?\s*:\s*\[\s*\d|{_NUMBERS}')  # There, "bbox_2d" may well introduce a tag.


class ChatTask(Task[Conversation]):
    content_type = Conversation
    field_names = conversation.FIELD_NAMES
    default_model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    overlong_fix = "Raise --seq-len, shrink its media with media.max_tokens_per_sample, or cut it with pack.overlong"

    def plan(
        self, content: Conversation, media: list[Probed], family: Family, settings: PlanSettings
    ) -> dict[int, Planned | RowError]:
        return {0: plan_conversation(content, media, family, settings)}


def plan_conversation(content: Conversation, media: list[Probed], family: Family, settings: PlanSettings) -> Planned:
    plans, warnings = plan_media(family, settings, media)
    if family.boxes_in_pixels and _has_resized_image(plans) and _has_boxes(content):
        message = "the text holds boxes in pixels, and the image was resized"
        warnings.append(SampleWarning(WarningCode.BOXES_NOT_RESCALED, message))
    content = _with_only(media, content)
    if has_objects(content):
        content = fill_objects(content, plans, family)
    return Planned(content, media, plans, warnings + source_warnings(media), family.shape_key(plans))


def _has_resized_image(plans: list[Plan]) -> bool:
    return any(plan.kind == "image" and plan.shape[1:3] != plan.source_size for plan in plans)


def _has_boxes(content: Conversation) -> bool:
    """Say whether the row has written boxes into its text itself, where nothing scales them."""
    pattern = _BOX_BESIDE_TAGS if has_objects(content) else _BOX
    return any(isinstance(part, str) and pattern.search(part) for turn in content.turns for part in turn.parts)


def _with_only(media: list[Probed], content: Conversation) -> Conversation:
    """Return the conversation without the media that was left out, such as the audio track of a silent video."""
    if sum(isinstance(part, int) for turn in content.turns for part in turn.parts) == len(media):
        return content
    new_numbers = {item.number: number for number, item in enumerate(media)}
    turns = []
    for turn in content.turns:
        kept = [part for part in turn.parts if isinstance(part, str) or part in new_numbers]
        turns.append(replace(turn, parts=[part if isinstance(part, str) else new_numbers[part] for part in kept]))
    return replace(content, turns=turns)
