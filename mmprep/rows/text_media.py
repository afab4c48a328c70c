"""Media that a turn places by itself is put in its place, before the plain tags are paired with the row's lists."""

import re
from collections.abc import Callable
from functools import partial
from typing import cast

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.types import Kind
from mmprep.rows.media_entries import media_ref
from mmprep.rows.media_fields import Listed
from mmprep.rows.media_values import kind_in_key, media_in
from mmprep.rows.parsed import MediaRef
from mmprep.rows.row import Row
from mmprep.rows.tags import ANY_TAG, CLOSING_TAG, OUR_TAG, names_media
from mmprep.rows.turns import DraftTurn, Slot

# A path between two tags, as in <img>a.png</img> or <|audio_bos|>a.wav<|audio_eos|>. FunASR puts a "!" before it.
_PATH_BETWEEN_TAGS = re.compile(rf"({ANY_TAG.pattern})\s?!?([^<>\[\]\n]{{4,}})\s?({CLOSING_TAG})")
_NUMBERED_TAG = re.compile(r"<\|?(image|video|audio)[ _-]?(\d{1,3})\|?>")  # <image1>, <image 1>, <|image_1|>
_ADDRESS = re.compile(r"(\w+://|\.{0,2}/)\S{2,}")

_Part = str | Slot | MediaRef


def place_own_media(turns: list[DraftTurn], row: Row, listed: Listed) -> None:
    """Put in its place the media that a turn lists, and that its text names between two tags."""

    def named(found: re.Match[str]) -> _Part:
        path = found[2].strip()
        if (kind := _kind_between(found[1], path, found[3])) is None:
            return found[0]
        is_listed = any(ref.sources[0].path == path for ref in listed[kind])
        return Slot(kind) if is_listed else media_ref(kind, path, row, turn.path)

    for turn in turns:
        if turn.role != "assistant" and _may_have_two_tags(turn) and not row.is_plain(turn.path):
            _replace_matches(turn, _PATH_BETWEEN_TAGS, named)
        if turn.own_media:
            _place_listed(turn)


def _kind_between(opening: str, path: str, closing: str) -> Kind | None:
    """Return the kind of the file that two tags enclose. Between tags such as <td> and </td>, a path is only text."""
    are_special_tokens = all("|" in tag or "｜" in tag for tag in (opening, closing))
    if not (are_special_tokens or (names_media(opening) and names_media(closing))):
        return None
    by_look = next((kind for kind, _ in media_in("", path)), None)
    is_address = _ADDRESS.fullmatch(path) is not None
    return (kind_in_key(opening) or by_look) if by_look or is_address else None


def _place_listed(turn: DraftTurn) -> None:
    """A turn's own media takes its tags and its empty media parts in order. With none, it goes before the text."""
    kinds = {ref.kind for ref in turn.own_media}
    _replace_matches(turn, OUR_TAG, lambda found: Slot(cast(Kind, found[1])) if found[1] in kinds else found[0])
    leading = []
    for kind in sorted(kinds):
        refs = [ref for ref in turn.own_media if ref.kind == kind]
        places = [at for at, part in enumerate(turn.parts) if isinstance(part, Slot) and part.kind == kind]
        if places and len(places) != len(refs):
            cause = f"a turn lists {len(refs)} {kind}(s), and has {len(places)} <{kind}> tag(s)"
            raise RowError(Reason.PLACEHOLDER_MISMATCH, f"{cause}. Give it a tag for each, or none.")
        for place, ref in zip(places, refs, strict=False):
            turn.parts[place] = ref
        leading += [] if places else refs
    turn.parts[:0] = leading


def place_numbered_media(turns: list[DraftTurn], listed: Listed) -> None:
    """Put listed media at the tags and the parts that name it by number. It is then no longer in `listed`.

    Where the text also has plain tags of that kind, those place the media, and "<image1>" only refers to it.
    """
    asking = [turn for turn in turns if turn.role != "assistant"]
    texts = [part for turn in asking for part in turn.parts if isinstance(part, str)]
    for kind, refs in listed.items():
        if not refs or any(f"<{kind}>" in text for text in texts):
            continue
        slots = [part for turn in asking for part in turn.parts if isinstance(part, Slot) and part.kind == kind]
        if any(slot.index is None for slot in slots):
            continue
        if not slots:
            numbers = {int(number) for text in texts for word, number in _NUMBERED_TAG.findall(text) if word == kind}
            first = 0 if 0 in numbers else 1
            for turn in asking if numbers else ():
                _replace_matches(turn, _NUMBERED_TAG, partial(_numbered_slot, kind, first))
            slots = [Slot(kind, number - first) for number in numbers]
        if not slots:
            continue
        if {slot.index for slot in slots} != set(range(len(refs))):
            cause = (
                f"the row lists {len(refs)} {kind}(s), and its numbered tags do not name each of them, or name others"
            )
            raise RowError(Reason.PLACEHOLDER_MISMATCH, f"{cause}. Give each {kind} a tag with its number.")
        for turn in asking:
            turn.parts = [refs[p.index or 0] if isinstance(p, Slot) and p.kind == kind else p for p in turn.parts]
        listed[kind] = []


def _numbered_slot(kind: Kind, first: int, found: re.Match[str]) -> _Part:
    return Slot(kind, int(found[2]) - first) if found[1] == kind else found[0]


def _may_have_two_tags(turn: DraftTurn) -> bool:
    return any(isinstance(part, str) and (part.count("<") > 1 or "[/" in part) for part in turn.parts)


def _replace_matches(turn: DraftTurn, pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], _Part]) -> None:
    parts: list[_Part] = []
    for part in turn.parts:
        if not isinstance(part, str):
            parts.append(part)
            continue
        text, done = "", 0  # Text that stays is kept in one piece, since a later step may look for other tags in it.
        for found in pattern.finditer(part):
            new = replacement(found)
            text, done = text + part[done : found.start()], found.end()
            if isinstance(new, str):
                text += new
            else:
                parts += [text, new]
                text = ""
        parts.append(text + part[done:])
    turn.parts = parts
