"""A prompt, for reinforcement learning or evaluation, ends where the model is to go on, and has a ground truth."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmprep.codes import Reason, SampleWarning, WarningCode
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.media.types import Plan
from mmprep.models.base import Arrays, Family
from mmprep.models.batch_formats import Arrangement, TransformersFormat
from mmprep.models.pixels import PixelOutput
from mmprep.models.transformers_versions import generate_takes_positions
from mmprep.rows.conversation import place_media, read_caption_draft, read_draft, stated_answer
from mmprep.rows.objects import pair_objects
from mmprep.rows.parsed import Conversation, ParsedRow
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.tasks.base import StoredSamples
from mmprep.tasks.chat import ChatTask
from mmprep.tasks.text_boxes import with_boxes_noted
from mmprep.text.encoded import Details, Encoded
from mmprep.text.encoder import TextEncoder


class PromptDetails(Details):
    ground_truth: Any
    raw_prompt_ids: list[int]  # with one placeholder for each media item


class Prompts(ChatTask):
    details_type = PromptDetails
    own_keys = ("prompt.response_prefix",)
    batch_formats = (TransformersFormat,)
    ends_with_generation_prompt = True
    takes_loss_weights = False

    def parse(self, row: Row, settings: ParseSettings) -> ParsedRow[Conversation]:
        """The ground truth is the one that the row states, or else its closing answer, which is removed either way."""
        draft = read_caption_draft(row, settings, is_prompt=True) or read_draft(row)
        ground_truth, removed_text = stated_answer(row, draft), ""
        while draft.turns and draft.turns[-1].role == "assistant":
            answer = draft.turns.pop().text
            removed_text = answer + removed_text
            ground_truth = answer if ground_truth is None else ground_truth
        ground_truth = row.read("solution", "answers") if ground_truth is None else ground_truth
        if not any(turn.role == "user" and any(turn.parts) for turn in draft.turns):
            raise RowError(Reason.EMPTY_PROMPT, "the row has no question. Add a user turn.")
        tagged = replace(place_media(draft, row, settings), removed_text=removed_text)
        parsed = tagged.parsed
        parsed.content.ground_truth = json_values.dumps(ground_truth)
        pair_objects(row, settings, [tagged])
        if ground_truth is None or ground_truth == "":
            message = 'the row has no "answer"; map the field that holds it with fields.answer, if a reward needs one'
            parsed.warnings.append(SampleWarning(WarningCode.NO_GROUND_TRUTH, message))
        return parsed

    def encode(self, content: Conversation, plans: Sequence[Plan], text: TextEncoder) -> Encoded:
        encoded, raw_ids = text.chat.for_generation(content, plans)
        encoded.details = PromptDetails(json_values.loads(content.ground_truth), raw_ids, chunks=encoded.details.chunks)
        return with_boxes_noted(encoded, content, text)

    def collate(self, samples: StoredSamples, family: Family, arrangement: Arrangement, output: PixelOutput) -> Arrays:
        inputs = super().collate(samples, family, replace(arrangement, for_generation=True), output)
        del inputs["labels"]
        is_for_rl_trainer = arrangement.for_generation  # `SampleDataset` asks so, and its trainers read the positions.
        if not is_for_rl_trainer and not generate_takes_positions():
            inputs.pop("position_ids", None)
        return inputs

    def notes(self, details: PromptDetails, plans: Sequence[Plan]) -> dict[str, Any]:
        return {"ground truth": details.ground_truth}


PROMPT = Prompts()
