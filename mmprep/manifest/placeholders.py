"""The `<image>`, `<video>` and `<audio>` tags of a row are paired with its media."""

import re
from typing import cast

from mmprep import jsonvalues
from mmprep.codes import Reason, SampleWarning, WarningCode
from mmprep.errors import RowError
from mmprep.manifest.media_entries import KINDS
from mmprep.manifest.parsed import MediaRef, Turn
from mmprep.manifest.turns import DraftTurn, Slot
from mmprep.media.types import Kind

_TAG = re.compile(r"<(image|video|audio)>")
_PLACED = r"\A<%s>[\w\n]|\n<%s>\s*\Z"  # where a placeholder stands, and a word about HTML does not


def pair_media(
    drafts: list[DraftTurn],
    listed: dict[Kind, list[MediaRef]],
    *,
    strict: bool,
    custom_tags: dict[Kind, str],
    is_untagged: bool = False,
) -> tuple[list[Turn], list[MediaRef], list[SampleWarning]]:
    """Return the turns, the media in prompt order, and warnings."""
    warnings: list[SampleWarning] = []
    if not any(listed.values()) and all(
        isinstance(part, str) and "<" not in part for draft in drafts for part in draft.parts
    ):
        return (*_fill_slots(drafts, listed), warnings)  # It is plain text, with nothing to pair.

    def mismatch(code: WarningCode | None, cause: str, fix: str, done: str | None) -> None:
        if strict or done is None:
            raise RowError(Reason.PLACEHOLDER_MISMATCH, f"{cause}. {fix}.")
        if code:
            warnings.append(SampleWarning(code, f"{cause}; {done}"))

    inline_kinds = [part.kind for draft in drafts for part in draft.parts if isinstance(part, MediaRef)]
    inline = {kind: inline_kinds.count(kind) for kind in KINDS}
    if any(isinstance(part, Slot | MediaRef) for draft in drafts if draft.role == "assistant" for part in draft.parts):
        raise RowError(Reason.PLACEHOLDER_MISMATCH, "an assistant turn holds media. Move it to a user turn.")
    for kind, tag in custom_tags.items():
        for draft in drafts if listed[kind] else ():
            if draft.role != "assistant":
                draft.parts = [p.replace(tag, f"<{kind}>") if isinstance(p, str) else p for p in draft.parts]
    written_tags = [tag for draft in drafts for text in _texts(draft) for tag in _TAG.findall(text)]
    tags = {kind: written_tags.count(kind) for kind in KINDS}
    meaning = {kind: kind for kind in KINDS if listed[kind] or inline[kind]}
    if len(listed["video"]) == 1 and "image" not in meaning and tags["image"] == 1 and not tags["video"]:
        mismatch(None, "1 video but an <image> tag", "Write <video>", "")
        meaning["image"] = "video"
    for kind in KINDS:
        if tags[kind] and kind not in meaning:
            fix = f'List it under "{kind}s"'
            is_meant = any(re.search(_PLACED % (kind, kind), t) for draft in drafts for t in _texts(draft))
            cause = f"{'a' if kind == 'video' else 'an'} <{kind}> tag but no {kind}"
            mismatch(WarningCode.TAG_WITHOUT_MEDIA if is_meant else None, cause, fix, f"it stays as text. {fix}")
    if written_tags and meaning:
        for draft in drafts:
            _split_tags(draft, meaning)

    slot_kinds = [part.kind for draft in drafts for part in draft.parts if isinstance(part, Slot)]
    leading: list[str | Slot | MediaRef] = []
    for kind in KINDS:
        have, places = len(listed[kind]), slot_kinds.count(kind)
        if have == places:
            continue
        cause = f"{_counted(have + inline[kind], kind)} but {_counted(places + inline[kind], f'<{kind}> tag')}"
        if places > have:
            done = "the last tags were removed" if have or inline[kind] else None
            mismatch(WarningCode.TAGS_REMOVED, cause, f"Remove a tag, or list another {kind}", done)
        elif places:
            mismatch(None, cause, f"Add a tag where each {kind} belongs", None)
        else:
            if not is_untagged:
                fix = f"Add a tag where each {kind} belongs"
                mismatch(WarningCode.TAGS_ADDED, cause, fix, "put before the first question")
            leading += [Slot(kind)] * have
    if leading:
        first = next((draft for draft in drafts if draft.role == "user"), None)
        if first is None:
            raise RowError(Reason.PLACEHOLDER_MISMATCH, "the row has media but no user turn. Add one.")
        first.parts[:0] = leading
    return (*_fill_slots(drafts, listed), warnings)


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' if count > 1 else ''}"


def _texts(draft: DraftTurn) -> list[str]:
    return [] if draft.role == "assistant" else [part for part in draft.parts if isinstance(part, str)]


def _split_tags(draft: DraftTurn, meaning: dict[Kind, Kind]) -> None:
    parts: list[str | Slot | MediaRef] = []
    for part in draft.parts:
        if not isinstance(part, str) or draft.role == "assistant":
            parts.append(part)
            continue
        for place, piece in enumerate(_TAG.split(part)):
            if place % 2 == 0:
                parts.append(piece)
            else:
                parts.append(Slot(meaning[cast(Kind, piece)]) if piece in meaning else f"<{piece}>")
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
        calls = jsonvalues.dumps(draft.tool_calls) if draft.tool_calls else ""
        turn = Turn(draft.role, parts, draft.reasoning, calls, draft.details)
        if draft.role == "assistant" and not draft.is_trained:
            turn.trained = False
        elif draft.role == "assistant":
            turn.untrained_text, turn.untrained_calls = draft.untrained_text, draft.untrained_calls
            turn.untrained_reasoning = draft.untrained_reasoning
        turns.append(turn)
    return turns, media
