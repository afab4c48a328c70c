"""Media that a turn places by itself is put in its place, before the plain tags are paired with the row's lists."""

import re
from collections.abc import Callable
from functools import partial
from typing import cast

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.locations import redacted
from mmprep.manifest.media_entries import media_ref
from mmprep.manifest.media_fields import Listed
from mmprep.manifest.media_values import kind_by_suffix, kind_of_inline
from mmprep.manifest.parsed import MediaRef
from mmprep.manifest.row import Row
from mmprep.manifest.turns import DraftTurn, Slot
from mmprep.media.types import Kind

_PLAIN_TAG = re.compile(r"<(image|video|audio)>")
_PATH_TAG = re.compile(r"<(img|image|video|audio)>\s*([^<>\n]+?)\s*</\1>")  # as Qwen-VL and Qwen-Audio write it
_NUMBERED_TAG = re.compile(r"<\|?(image|video|audio)[ _-]?(\d{1,3})\|?>")  # <image1>, <image 1>, <|image_1|>
# Markdown's and HTML's ways to show a picture, a data URI, and a path that stands alone on the first or the last line.
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*`", re.DOTALL)
_MARKDOWN = re.compile(r"!\[[^\]\n]{0,200}\]\(\s*([^)\s]+)")
_HTML = re.compile(r"\A\s*<(?:img|video|audio)\s[^<>]{0,200}?src=[\"']([^\"'<>]+)[^<>]*>(?!\s*<(?!/video|/audio))")
_DATA_URI = re.compile(r"data:(?:image|video|audio)/[\w.+-]+;base64,[\w+/]{64}")

_Part = str | Slot | MediaRef


def place_own_media(turns: list[DraftTurn], row: Row, listed: Listed) -> None:
    """Put in its place the media that a turn lists, and that its text names in a tag such as <img>a.png</img>."""

    def named(found: re.Match[str]) -> _Part:
        if not kind_by_suffix(found[2]) and not kind_of_inline(found[2]):
            return found[0]
        kind = cast(Kind, "image" if found[1] == "img" else found[1])
        is_listed = any(ref.sources[0].path == found[2] for ref in listed[kind])
        return Slot(kind) if is_listed else media_ref(kind, found[2], row, turn.path)

    for turn in turns:
        if turn.role != "assistant" and _has_text(turn, "</") and not row.is_plain(turn.path):
            _replace_matches(turn, _PATH_TAG, named)
        if turn.own_media:
            _place_listed(turn)


def _place_listed(turn: DraftTurn) -> None:
    """A turn's own media takes its tags and its empty media parts in order. With none, it goes before the text."""
    kinds = {ref.kind for ref in turn.own_media}
    _replace_matches(turn, _PLAIN_TAG, lambda found: Slot(cast(Kind, found[1])) if found[1] in kinds else found[0])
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


def refuse_media_in_text(turns: list[DraftTurn], row: Row) -> None:
    """Reject a row without media whose question shows some in a way that we do not read. Code may quote anything."""
    questions = [turn for turn in turns if turn.role == "user"]
    for turn in questions:
        for text in turn.parts:
            name = _shown_media(text, is_first=turn is questions[0]) if isinstance(text, str) else None
            if name and not row.is_plain(turn.path):
                raise RowError(
                    Reason.UNUSED_MEDIA,
                    f"a question shows {redacted(name)[:60]!r} within its text, and the sample would have no media. "
                    f'Write it as <img>PATH</img>, or list it under "images", "videos" or "audios". '
                    f'If it is only text, add "{turn.path}" to rows.plain_fields.',
                )


def _shown_media(text: str, *, is_first: bool) -> str | None:
    if "](" in text or "src=" in text or ";base64," in text:
        prose = _CODE.sub("", text)
        if found := _DATA_URI.search(prose):
            return found[0]
        names = [*_MARKDOWN.findall(prose), *_HTML.findall(prose)]
        if name := next(filter(kind_by_suffix, names), None):
            return name
    if is_first and "." in text:
        stripped = text.strip()
        for line in (stripped.partition("\n")[0], stripped.rpartition("\n")[2]):
            if " " not in line.strip() and kind_by_suffix(line):
                return line
    return None


def _has_text(turn: DraftTurn, piece: str) -> bool:
    return any(isinstance(part, str) and piece in part for part in turn.parts)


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
