"""Media with a caption becomes a conversation, in which the recipe asks the question and the caption answers it."""

from dataclasses import dataclass

from mmprep.codes import Reason
from mmprep.common.hashing import unit_interval
from mmprep.errors import RowError
from mmprep.io.types import Kind
from mmprep.rows import captions
from mmprep.rows.dialects import clips, speech
from mmprep.rows.dialects.registry import DIALECTS
from mmprep.rows.media_fields import Listed, listed_media
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.rows.turns import DraftTurn, turn_of

_KEYS = (*captions.CAPTION_KEYS, "sentence", "transcription", "transcript")
_ANY_KEY = frozenset((*_KEYS, captions.PROMPT_KEY))
# The text of audio may be its transcript or its description, and the question suits both.
DEFAULT_QUESTIONS: dict[tuple[Kind, ...], str] = {
    ("image",): "Describe this image.",
    ("video",): "Describe this video.",
    ("audio",): "Write down what you hear.",
    (): "Describe these.",  # for several items
}


@dataclass(frozen=True)
class Captioned:
    turns: list[DraftTurn]
    listed: Listed
    assumed: list[str]  # See `ParsedRow`.


def read(row: Row, settings: ParseSettings, *, is_prompt: bool) -> Captioned | None:
    """Return the row as a question and its answer, or None if it is not media with a caption."""
    if (key := _caption_key(row)) is None or (is_prompt and key == captions.PROMPT_KEY):
        return None
    listed = _media(row)
    kinds = tuple(kind for kind, refs in listed.items() for _ in refs)
    if not kinds:
        return None
    caption, assumed = captions.caption_text(row.take(key), row.own_key(key)), []
    if key == captions.PROMPT_KEY:
        captions.refuse_prompt_as_caption(caption, is_of_video=kinds == ("video",))
        assumed.append('"prompt" has no answer, and is trained on as the caption of the video')
    _refuse_question(row, key, caption, kinds, is_prompt=is_prompt)
    caption = captions.without_media_tags(caption)
    if questions := settings.caption_questions:
        # The draw leaves the media out, since each container names it in another way.
        question = questions[int(unit_interval(settings.caption_seed, caption) * len(questions))]
    elif "audio" in kinds and speech.says_it_translates(row):
        cause = "its text is a translation, and the default question asks for what is heard"
        raise RowError(Reason.BAD_LANGUAGE, f"{cause}. Ask for the translation with prompt.caption_question.")
    else:
        question = DEFAULT_QUESTIONS.get(kinds, DEFAULT_QUESTIONS[()])
        assumed.append(f'the caption answers "{question}", the default of prompt.caption_question')
    turns = [DraftTurn("user", [question], "prompt.caption_question"), turn_of("assistant", caption, row, key)]
    return Captioned(turns, listed, assumed)


def _caption_key(row: Row) -> str | None:
    if not row.has_any(_ANY_KEY) or row.peek(*clips.WINDOW_FIELDS) is not None:
        return None
    if any(dialect.recognises(row) for dialect in DIALECTS):
        return captions.PROMPT_KEY if captions.has_bare_prompt(row) else None
    key = captions.first_key(row, _KEYS)
    return key if key in row.renames or not captions.is_exchange(row) else None


def _media(row: Row) -> Listed:
    """Audio alone is read as a speech row's is, with the segment and the channel that stand beside it."""
    listed = listed_media(row, [])
    if not listed["image"] and not listed["video"] and len(listed["audio"]) == 1:
        listed["audio"] = [speech.audio_of(row)] if speech.has_segment(row) else listed["audio"]
    return listed


def _refuse_question(row: Row, key: str, caption: str, kinds: tuple[Kind, ...], *, is_prompt: bool) -> None:
    """Evaluation sets call their question "text", and pre-training sets their document. Speech may well ask."""
    if key == "caption" or key in row.renames:
        return
    as_question = {"fields.question": key} if is_prompt else None
    if captions.has_media_tag(caption):
        cause = f'"{key}" has a media tag, so it is a question or a document and no caption'
        fix = 'Remove the tag, map it with fields.question and add an answer, or use task = "pretrain"'
        raise RowError(Reason.NOTHING_TO_TRAIN, f"{cause}. {fix}.", as_question)
    asks = captions.is_request(caption) if is_prompt else caption.rstrip().endswith(("?", "？", "؟"))
    if asks and "audio" not in kinds:
        cause = f'"{key}" reads like a question, and stands where a caption does'
        fix = "Say which it is, with fields.caption or fields.question"
        raise RowError(Reason.AMBIGUOUS_CAPTION, f"{cause}. {fix}.", as_question or {"fields.caption": key})
