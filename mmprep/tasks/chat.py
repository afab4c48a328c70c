"""The tasks whose content is a conversation share this."""

from msgspec.structs import replace

from mmprep.errors import RowError
from mmprep.models.base import Family
from mmprep.models.planning import PlanSettings, Probed, plan_media, source_warnings
from mmprep.rows import conversation
from mmprep.rows.parsed import Conversation
from mmprep.tasks.base import Planned, Task
from mmprep.tasks.grounding import fill_objects, has_objects
from mmprep.tasks.text_boxes import with_text_boxes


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
    content = with_text_boxes(_with_only(media, content), plans, family, settings.prompt.text_boxes)
    if has_objects(content):
        content = fill_objects(content, plans, family)
    return Planned(content, media, plans, warnings + source_warnings(media), family.shape_key(plans))


def media_count(content: Conversation) -> int:
    return sum(isinstance(part, int) for turn in content.turns for part in turn.parts)


def _with_only(media: list[Probed], content: Conversation) -> Conversation:
    """Return the conversation without the media that was left out, such as the audio track of a silent video."""
    if media_count(content) == len(media):
        return content
    new_numbers = {item.number: number for number, item in enumerate(media)}
    turns = []
    for turn in content.turns:
        kept = [part for part in turn.parts if isinstance(part, str) or part in new_numbers]
        turns.append(replace(turn, parts=[part if isinstance(part, str) else new_numbers[part] for part in kept]))
    return replace(content, turns=turns)
