"""The tasks whose content is a conversation share this."""

from mmprep.errors import RowError
from mmprep.models.base import Family
from mmprep.models.planning import PlanSettings, Probed, plan_media, source_warnings
from mmprep.rows import conversation
from mmprep.rows.parsed import Conversation, with_only_media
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
    if media_count(content) != len(media):  # The audio track of a silent video is left out.
        content = with_only_media(content, [item.number for item in media])
    content = with_text_boxes(content, plans, family, settings.prompt.text_boxes)
    if has_objects(content):
        content = fill_objects(content, plans, family)
    return Planned(content, media, plans, warnings + source_warnings(media), family.shape_key(plans))


def media_count(content: Conversation) -> int:
    return sum(isinstance(part, int) for turn in content.turns for part in turn.parts)
