"""Supervised fine-tuning trains on the assistant's turns of a conversation."""

from collections.abc import Sequence

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.families.batch_formats import MegatronFormat, TransformersFormat
from mmprep.manifest.conversation import Draft, finish_draft, read_caption_draft, read_draft, stated_answer
from mmprep.manifest.parsed import Conversation, ParsedRow
from mmprep.manifest.row import Row
from mmprep.manifest.settings import ParseSettings
from mmprep.manifest.turns import DraftTurn, turn_of
from mmprep.manifest.values import bad_field
from mmprep.media.types import Plan
from mmprep.tasks.chat import ChatTask
from mmprep.tasks.grounding import with_outlines
from mmprep.text.encoded import Encoded
from mmprep.text.encoder import TextEncoder


class Sft(ChatTask):
    batch_formats = (TransformersFormat, MegatronFormat)
    can_pack = True

    def parse(self, row: Row, settings: ParseSettings) -> ParsedRow[Conversation]:
        draft = read_caption_draft(row, settings) or read_draft(row)
        if draft.turns[-1].role == "user":
            _add_stated_answer(row, draft)
        _choose_trained([turn for turn in draft.turns if turn.role == "assistant"], settings.train_on)
        return finish_draft(draft, row, settings)

    def encode(self, content: Conversation, plans: Sequence[Plan], text: TextEncoder) -> Encoded:
        return with_outlines(text.chat.for_training(content, plans), content, text)


SFT = Sft()


def _add_stated_answer(row: Row, draft: Draft) -> None:
    answer = stated_answer(row, draft)
    answer = row.read("solution") if answer is None else answer
    if isinstance(answer, list) and sum(not isinstance(part, dict) for part in answer) > 1:
        raise bad_field("answer", answer, "one text to train on, or keep the list with --set task=prompt")
    if answer is not None:
        draft.turns.append(turn_of("assistant", answer, row, "answer"))


def _choose_trained(answers: list[DraftTurn], train_on: str) -> None:
    if train_on == "last":
        for turn in answers[:-1]:
            turn.leave_untrained()
    if not any(turn.is_trained and _says_something(turn) for turn in answers):
        cause = "every assistant turn is empty or marked as not trained on" if answers else "it has no assistant turn"
        raise RowError(
            Reason.NOTHING_TO_TRAIN, f"{cause}. Add an answer, or prepare prompts alone with --set task=prompt."
        )


def _says_something(turn: DraftTurn) -> bool:
    has_content = any(not isinstance(part, str) or part.strip() for part in turn.parts)
    return has_content or bool(turn.reasoning or turn.tool_calls)
