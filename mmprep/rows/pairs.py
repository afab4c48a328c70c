"""A preference row becomes a `Pair`: two conversations, each with its own media, trained only where they differ."""

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.conversation import Draft, draft_of, place_media
from mmprep.rows.dialects import pairs
from mmprep.rows.media_entries import KINDS, media_refs
from mmprep.rows.objects import pair_objects
from mmprep.rows.parsed import Conversation, Pair, ParsedRow, Turn
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings


def read_pair(row: Row, settings: ParseSettings) -> ParsedRow[Pair]:
    drafts = [draft_of(row, turns) for turns in pairs.read(row)]
    for name, draft in zip(("chosen", "rejected"), drafts, strict=True):
        _check_side(name, draft)
    for kind in KINDS:
        name = f"rejected_{kind}s"
        if own := row.take(name):
            drafts[1].listed[kind] = media_refs(kind, own, row, row.own_key(name), is_plural=True)
    sides = [place_media(draft, row, settings) for draft in drafts]
    if row.peek("rejected_objects") is None:
        pair_objects(row, settings, sides)
    else:
        pair_objects(row, settings, sides[:1])
        pair_objects(row, settings, sides[1:], "rejected_objects")
    chosen, rejected = (side.parsed for side in sides)
    _leave_history_untrained(chosen.content, rejected.content, is_last_only=settings.train_on == "last")
    pair = Pair(chosen.content, rejected.content, len(chosen.media))
    warnings = list(dict.fromkeys(chosen.warnings + rejected.warnings))
    return ParsedRow(pair, chosen.media + rejected.media, warnings, chosen.assumed or rejected.assumed)


def answers_of(conversation: Conversation) -> list[tuple[str, str, str]]:
    """Return what each answer that is trained on says, without the white space around it."""
    return [_words(turn) for turn in conversation.turns if turn.role == "assistant" and turn.trained]


def _check_side(name: str, draft: Draft) -> None:
    if not any(turn.role == "user" for turn in draft.turns):
        cause = "the row has no question, and its sides are no whole conversations"
        raise RowError(Reason.BAD_PAIR, f'{cause}. Add a "prompt", or name its field with fields.prompt.')
    last = draft.turns[-1]
    if last.role != "assistant":
        raise RowError(Reason.BAD_PAIR, f"its {name} side ends in no answer. End it with an assistant turn.")
    if not last.is_trained:
        raise RowError(Reason.NOTHING_TO_TRAIN, f"its {name} answer is marked as not trained on. Remove that mark.")
    if name == "chosen" and not (last.text.strip() or last.tool_calls or last.reasoning):
        raise RowError(Reason.NOTHING_TO_TRAIN, "its chosen answer is empty. Add one, or leave the row out.")


def _words(turn: Turn) -> tuple[str, str, str]:
    return turn.text.strip(), turn.reasoning.strip(), turn.tool_calls


def _is_same(one: Turn, other: Turn) -> bool:
    return _words(one) == _words(other) and one.objects == other.objects


def _leave_history_untrained(chosen: Conversation, rejected: Conversation, *, is_last_only: bool) -> None:
    """The history ends at the first answer that the sides do not share. The last answer is never part of it."""
    sides = [[turn for turn in each.turns if turn.role == "assistant"] for each in (chosen, rejected)]
    shared = 0
    while shared < min(map(len, sides)) - 1 and _is_same(sides[0][shared], sides[1][shared]):
        shared += 1
    for answers in sides:
        for turn in answers[: len(answers) - 1 if is_last_only else shared]:
            turn.trained, turn.untrained_text, turn.untrained_calls, turn.untrained_reasoning = False, [], [], False
