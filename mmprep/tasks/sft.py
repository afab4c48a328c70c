"""Supervised fine-tuning trains on the assistant's turns of a conversation."""

from collections.abc import Sequence

from mmprep.codes import Reason, WarningCode
from mmprep.errors import RowError
from mmprep.media.types import Plan
from mmprep.models.base import Family
from mmprep.models.batch_formats import MegatronFormat, TransformersFormat
from mmprep.models.planning import PlanSettings, Probed
from mmprep.rows.conversation import Draft, finish_draft, read_caption_draft, read_draft, stated_answer
from mmprep.rows.parsed import Conversation, ParsedRow
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.rows.turns import DraftTurn, turn_of
from mmprep.rows.values import bad_field
from mmprep.tasks.base import Planned
from mmprep.tasks.chat import ChatTask, media_count, plan_conversation
from mmprep.tasks.speech_invariants import check_speaking_time
from mmprep.tasks.text_boxes import with_boxes_noted
from mmprep.text.encoded import Encoded
from mmprep.text.encoder import TextEncoder
from mmprep.text.reasoning import divide_by_reasoning


class Sft(ChatTask):
    batch_formats = (TransformersFormat, MegatronFormat)
    can_pack = True

    def parse(self, row: Row, settings: ParseSettings) -> ParsedRow[Conversation]:
        captioned = read_caption_draft(row, settings)
        draft = captioned or read_draft(row)
        if draft.turns[-1].role == "user":
            _add_stated_answer(row, draft)
        _choose_trained([turn for turn in draft.turns if turn.role == "assistant"], settings.train_on)
        parsed = finish_draft(draft, row, settings)
        parsed.content.is_transcript = captioned is not None and _is_transcript(row, parsed, settings)
        return parsed

    def plan(
        self, content: Conversation, media: list[Probed], family: Family, settings: PlanSettings
    ) -> dict[int, Planned | RowError]:
        planned: dict[int, Planned | RowError] = {}
        for number, part in enumerate(divide_by_reasoning(content, settings.prompt)):
            own_media = media if part is content else [item for item in media if item.number < media_count(part)]
            try:
                planned[number] = _checked(plan_conversation(part, own_media, family, settings))
            except RowError as error:
                planned[number] = error
        return planned

    def encode(self, content: Conversation, plans: Sequence[Plan], text: TextEncoder) -> Encoded:
        return with_boxes_noted(text.chat.for_training(content, plans), content, text)


SFT = Sft()


def _is_transcript(row: Row, parsed: ParsedRow[Conversation], settings: ParseSettings) -> bool:
    """Say whether the caption of audio is what is said in it. It may instead describe a sound, at any length."""
    if [ref.kind for ref in parsed.media] != ["audio"]:
        return False
    if settings.caption_questions:
        return all("transcri" in question.lower() for question in settings.caption_questions)
    return row.peek("caption") is None


def _checked(planned: Planned) -> Planned:
    if planned.content.is_transcript:
        if any(warning.code == WarningCode.AUDIO_CUT for warning in planned.warnings):
            cause = "cut to the encoder's window, its audio would not match its transcript"
            raise RowError(Reason.AUDIO_TOO_LONG, f"{cause}. Split it with offset and duration.")
        transcript = planned.content.turns[-1].text
        try:
            check_speaking_time(transcript, planned.plans[0].duration_seconds)
        except RowError as error:
            fix = "If the text describes the sound, ask for that with prompt.caption_question."
            raise RowError(error.reason, f"{error.cause} {fix}") from error
    return planned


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
    for turn in answers:
        if len(weights := sorted(set(turn.weights) - {0})) > 1:
            cause = f"the parts of one answer have the loss weights {weights[0]:g} and {weights[-1]:g}"
            raise RowError(Reason.BAD_FIELD, f"{cause}, and a turn has only one. Give each the same, or 0.")
    if not any(turn.is_trained and _says_something(turn) for turn in answers):
        cause = "every assistant turn is empty or marked as not trained on" if answers else "it has no assistant turn"
        raise RowError(
            Reason.NOTHING_TO_TRAIN, f'{cause}. Add an answer, or prepare prompts alone with task = "prompt".'
        )


def _says_something(turn: DraftTurn) -> bool:
    has_content = any(not isinstance(part, str) or part.strip() for part in turn.parts)
    return has_content or bool(turn.reasoning or turn.tool_calls)
