"""The `<image>`, `<video>` and `<audio>` tags of a row are paired with its media."""

from collections.abc import Iterable
from re import Match

from mmprep.codes import Reason, SampleWarning, WarningCode
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.io.types import Kind
from mmprep.rows.media_entries import KINDS
from mmprep.rows.parsed import MediaRef, Turn
from mmprep.rows.settings import ParseSettings
from mmprep.rows.tags import OUR_TAG, respell_tags, tags_in
from mmprep.rows.turns import DraftTurn, Slot

_Part = str | Slot | MediaRef


def pair_media(
    drafts: list[DraftTurn], listed: dict[Kind, list[MediaRef]], settings: ParseSettings, *, is_untagged: bool = False
) -> tuple[list[Turn], list[MediaRef], list[SampleWarning]]:
    """Return the turns, the media in prompt order, and warnings.

    A tag of a kind that the row has no media of stays in the text, where the sample's invariants judge it.
    """
    warnings: list[SampleWarning] = []
    if not any(listed.values()) and all(
        isinstance(part, str) and "<" not in part for draft in drafts for part in draft.parts
    ):
        return (*_fill_slots(drafts, listed), warnings)  # It is plain text, with nothing to pair.

    if any(not isinstance(part, str) for draft in drafts if draft.role == "assistant" for part in draft.parts):
        raise _mismatch("an assistant turn holds media", "Move it to a user turn")
    asking = [draft for draft in drafts if draft.role != "assistant"]
    inline = {kind: _count(asking, MediaRef, kind) for kind in KINDS}
    counts = {kind: len(listed[kind]) + inline[kind] for kind in KINDS}
    if any(counts.values()):
        for kind, tag in settings.custom_tags.items():
            _replace_text(asking if listed[kind] else [], tag, f"<{kind}>")
        respell_tags(asking, counts, media_tags=settings.media_tags, plain_tags=settings.plain_tags)
    tags = [tag for draft in asking for part in draft.parts if isinstance(part, str) for tag in OUR_TAG.findall(part)]
    is_strict = settings.placeholders == "strict"
    if counts["video"] == 1 and not counts["image"] and tags.count("image") == 1 and "video" not in tags:
        if is_strict:
            raise _mismatch("1 video but an <image> tag", "Write <video>")
        _replace_text(asking, "<image>", "<video>")
        tags[tags.index("image")] = "video"

    leading: list[_Part] = []
    for kind in KINDS:
        if kind in tags and (counts[kind] or settings.placeholders != "add"):
            is_tag_too_many = tags.count(kind) + _count(asking, Slot, kind) > len(listed[kind])
            for draft in asking:
                _place_at_tags(draft, kind, is_tag_too_many=is_tag_too_many, spares_markup=not is_strict)
        have, places = len(listed[kind]), _count(asking, Slot, kind)
        if have == places:
            continue
        cause = f"{_counted(counts[kind], kind)} but {_counted(places + inline[kind], f'<{kind}> tag')}"
        if places > have:
            if settings.placeholders != "lenient":
                removing = {"prompt.placeholders": "lenient"} if counts[kind] and not is_strict else None
                raise RowError(Reason.PLACEHOLDER_MISMATCH, f"{cause}. List each {kind}, or remove a tag.", removing)
            warnings.append(SampleWarning(WarningCode.TAGS_REMOVED, f"{cause}; the last tags were removed"))
        elif places or (is_strict and not is_untagged):
            raise _mismatch(cause, f"Add a tag where each {kind} belongs")
        else:
            if not is_untagged:
                warnings.append(SampleWarning(WarningCode.TAGS_ADDED, f"{cause}; put before the first question"))
            leading += [Slot(kind)] * have
    if leading:
        first = next((draft for draft in drafts if draft.role == "user"), None)
        if first is None:
            raise _mismatch("the row has media but no user turn", "Add one")
        first.parts[:0] = leading
    return (*_fill_slots(drafts, listed), warnings)


def _mismatch(cause: str, fix: str) -> RowError:
    return RowError(Reason.PLACEHOLDER_MISMATCH, f"{cause}. {fix}.")


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' if count > 1 else ''}"


def _count(drafts: list[DraftTurn], part_type: type[Slot | MediaRef], kind: Kind) -> int:
    return sum(isinstance(part, part_type) and part.kind == kind for draft in drafts for part in draft.parts)


def _replace_text(drafts: list[DraftTurn], old: str, new: str) -> None:
    for draft in drafts:
        draft.parts = [part.replace(old, new) if isinstance(part, str) else part for part in draft.parts]


def _place_at_tags(draft: DraftTurn, kind: Kind, *, is_tag_too_many: bool, spares_markup: bool) -> None:
    """Put a slot at each tag of one kind.

    Where the row has more tags than listed media, a tag that the text only talks about stays text, and a turn that
    has as many media parts as tags has each part at its tag.
    """

    def own_tags(part: _Part) -> list[Match[str]]:
        if not isinstance(part, str):
            return []
        found: Iterable[Match[str]] = OUR_TAG.finditer(part)
        if is_tag_too_many and spares_markup:
            found = tags_in(part, OUR_TAG)
        return [tag for tag in found if tag[1] == kind]

    tags = [own_tags(part) for part in draft.parts]
    media = [part for part in draft.parts if not isinstance(part, str) and part.kind == kind]
    moves_media = is_tag_too_many and len(media) == sum(map(len, tags))
    waiting = iter(media if moves_media else ())
    parts: list[_Part] = []
    for part, found in zip(draft.parts, tags, strict=True):
        if isinstance(part, str):
            done = 0
            for tag in found:
                parts += [part[done : tag.start()], next(waiting, Slot(kind))]
                done = tag.end()
            parts.append(part[done:])
        elif part.kind != kind or not moves_media:
            parts.append(part)
    draft.parts = parts


def _fill_slots(drafts: list[DraftTurn], listed: dict[Kind, list[MediaRef]]) -> tuple[list[Turn], list[MediaRef]]:
    waiting = {kind: iter(refs) for kind, refs in listed.items()}
    turns: list[Turn] = []
    media: list[MediaRef] = []
    for draft in drafts:
        parts: list[str | int] = []
        for written in draft.parts:
            part = next(waiting[written.kind], "") if isinstance(written, Slot) else written
            if isinstance(part, MediaRef):
                parts.append(len(media))
                media.append(part)
            elif parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part:
                parts.append(part)
        calls = json_values.dumps(draft.tool_calls) if draft.tool_calls else ""
        turn = Turn(draft.role, parts, draft.reasoning, calls, draft.details)
        if draft.role == "assistant" and not draft.is_trained:
            turn.trained = False
        elif draft.role == "assistant":
            turn.untrained_text, turn.untrained_calls = draft.untrained_text, draft.untrained_calls
            turn.untrained_reasoning = draft.untrained_reasoning
            turn.loss_weight = draft.loss_weight
        turns.append(turn)
    return turns, media
