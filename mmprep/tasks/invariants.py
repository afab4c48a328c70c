"""Whatever dialect a row was in, its finished sample must pass these checks. They know no key of any dialect."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.io.secrets import redacted
from mmprep.io.types import kind_by_suffix
from mmprep.rows.media_values import kind_in_key
from mmprep.rows.parsed import Conversation, Document, Pair, ParsedRow, Turn
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.rows.tags import ANY_TAG, CODE, OUR_TAG, names_media, other_placeholders, tags_in
from mmprep.rows.tools import places_of_calls

# Markdown's and HTML's ways to show a picture, and a data URI.
_MARKDOWN = re.compile(r"!\[[^\]\n]{0,200}\]\(\s*([^)\s]+)")
_HTML = re.compile(r"\A\s*<(?:img|video|audio)\s[^<>]{0,200}?src=[\"']([^\"'<>]+)[^<>]*>(?!\s*<(?!/video|/audio))")
_DATA_URI = re.compile(r"data:(?:image|video|audio)/[\w.+-]+;base64,[\w+/]{64}")


def check_parsed(parsed: ParsedRow[Any], row: Row, settings: ParseSettings, *, is_trained: bool) -> None:
    """Raise `RowError` for what can be told without the media's files and without a tokenizer."""
    content, kinds = parsed.content, {ref.kind for ref in parsed.media}
    if isinstance(content, Document):
        _check_no_tag_lacks_media(_texts(content.parts), kinds, settings)
    for conversation in _conversations(content):
        turns = conversation.turns
        _check_turns_alternate(turns)
        if is_trained and not any(turn.role == "assistant" and turn.trained for turn in turns):
            raise RowError(Reason.NOTHING_TO_TRAIN, "every answer is marked as not trained on. Leave the row out.")
        if any(turn.role == "tool" for turn in turns):
            _check_replies_fit_calls(turns)
        asked = [text for turn in turns if turn.role != "assistant" for text in _texts(turn.parts)]
        _check_no_tag_lacks_media(asked, kinds, settings)
        if not kinds:
            _check_no_file_is_shown(turns, row)


def _conversations(content: Any) -> tuple[Conversation, ...]:
    if isinstance(content, Pair):
        return content.chosen, content.rejected
    return (content,) if isinstance(content, Conversation) else ()


def _texts(parts: list[str | int]) -> list[str]:
    return [part for part in parts if isinstance(part, str)]


def _check_turns_alternate(turns: list[Turn]) -> None:
    """A model that has ended its answer never goes on with another. Two questions in a row are left to the template."""
    for number, (before, turn) in enumerate(pairwise(turns), 2):
        if turn.role == before.role == "assistant":
            cause = f"turns {number - 1} and {number} are two answers in a row"
            raise RowError(Reason.BAD_TURNS, f"{cause}. Join them, or put the question between them.")
        if turn.role == "tool" and before.role not in ("assistant", "tool"):
            raise RowError(Reason.BAD_TURNS, f"turn {number} is a tool's reply, and no call comes before it. Add one.")


def _check_replies_fit_calls(turns: list[Turn]) -> None:
    for number, calls, replies in _calls_with_replies(turns):
        places = places_of_calls(calls, [reply.details for reply in replies])
        if places is not None and places != list(range(len(replies))):
            cause = f"the replies after turn {number} name other calls than it makes, or leave one out"
            raise RowError(Reason.BAD_TURNS, f"{cause}. Give each call one reply, with the call's id.")


def _calls_with_replies(turns: list[Turn]) -> Iterator[tuple[int, list[dict[str, Any]], list[Turn]]]:
    for number, turn in enumerate(turns, 1):
        if turn.tool_calls:
            stop = next((at for at in range(number, len(turns)) if turns[at].role != "tool"), len(turns))
            yield number, json_values.loads(turn.tool_calls), turns[number:stop]


def _check_no_tag_lacks_media(texts: list[str], kinds: set[Any], settings: ParseSettings) -> None:
    for text in texts:
        for tag in _placeholders_left(text, kinds) if "<" in text else ():
            if tag not in settings.plain_tags:
                kind = kind_in_key(tag) or "image"
                raise RowError(
                    Reason.PLACEHOLDER_MISMATCH,
                    f'the text has {tag[:60]}, and the row has no {kind} for it. List one under "{kind}s", or remove '
                    "the tag; or if it is only text, list it in prompt.plain_tags.",
                )


def _placeholders_left(text: str, kinds: set[Any]) -> Iterator[str]:
    """Yield what stands for a kind of media that the sample lacks.

    People do ask about other models' tokens. So one of those counts only with a number, as in <image 1>, within its
    opening and closing tokens, or at either end of the text.
    """
    if not any(tag[0] == "<" and names_media(tag) for tag in ANY_TAG.findall(text)):
        return  # This spares most texts the searches below.
    yield from (tag[0] for tag in tags_in(text, OUR_TAG) if tag[1] not in kinds)
    first, last = len(text) - len(text.lstrip()), len(text.rstrip())
    for start, end, tag in other_placeholders(text):
        is_lacking = kind_in_key(tag) not in kinds if kind_in_key(tag) else not kinds
        is_placed = start == first or end == last or tag.count("<") > 1 or any(map(str.isdigit, tag))
        if tag[0] == "<" and names_media(tag) and is_lacking and is_placed:
            yield tag


def _check_no_file_is_shown(turns: list[Turn], row: Row) -> None:
    """A question may show media in a way that we do not read. Code may quote anything."""
    is_first = True
    for turn in turns:
        if turn.role != "user":
            continue
        for text in _texts(turn.parts):
            name = _shown_file(text, is_first=is_first)
            if name and not row.is_plain(key := row.key_that_holds(name)):
                raise RowError(
                    Reason.UNUSED_MEDIA,
                    f"a question shows {redacted(name)[:60]!r} within its text, and the sample would have no media. "
                    f'Write it as <img>PATH</img>, or list it under "images", "videos" or "audios". '
                    f'If it is only text, add "{key}" to rows.plain_fields.',
                )
        is_first = False


def _shown_file(text: str, *, is_first: bool) -> str | None:
    if "](" in text or "src=" in text or ";base64," in text:
        prose = CODE.sub("", text)
        if found := _DATA_URI.search(prose):
            return found[0]
        names = [*_MARKDOWN.findall(prose), *_HTML.findall(prose)]
        if name := next(filter(kind_by_suffix, names), None):
            return name
    if is_first and "." in text:  # A path may stand alone on the first or the last line.
        stripped = text.strip()
        for line in (stripped.partition("\n")[0], stripped.rpartition("\n")[2]):
            if " " not in line.strip() and kind_by_suffix(line):
                return line
    return None
