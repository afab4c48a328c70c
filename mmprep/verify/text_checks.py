"""The reference is given the parsed row, so that row's words are first looked for in the manifest's own."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from mmprep.config.recipe import Recipe
from mmprep.rows.dialects.captioned import DEFAULT_QUESTIONS
from mmprep.rows.parsed import Conversation, ParsedRow, Transcript
from mmprep.verify.findings import Evidence, MismatchError

_PATH_TAG = "|".join(rf"<{name}>\s*[^<>\n]+?\s*</{name}>" for name in ("img", "image", "video", "audio"))
MEDIA_TAG = rf"{_PATH_TAG}|<\|?(?:image|video|audio)[ _-]?\d*\|?>"
_ANY_TAG = r"(?:<[^<>\s]{1,40}>|\[/?[A-Za-z_]{3,20}\])"
_TEXT_KEYS = ("content", "value", "text")


@dataclass(frozen=True)
class SourceRow:
    """This is a row as its manifest has it, with what the dataset says about it."""

    fields: dict[str, Any]
    extras: Collection[str]  # the keys that the build did not use
    warnings: Collection[str]  # their codes
    recipe: Recipe
    is_prompt: bool
    side: str = ""  # of a preference pair

    @property
    def tag(self) -> str:
        """This pattern matches whatever may stand for media in the row's text."""
        composed = self.recipe.composed
        custom = (composed.image_placeholder, composed.video_placeholder, composed.audio_placeholder)
        return "|".join([MEDIA_TAG, *map(re.escape, custom)])


def check_words(row: SourceRow, parsed: ParsedRow[Any]) -> Evidence:
    """Raise `MismatchError` if the parser has invented text, lost some, or swapped the sides of a pair."""
    content = parsed.content
    if not isinstance(content, Conversation | Transcript):
        return Evidence(unchecked=["the text, since it is no conversation or transcript"])
    _check_nothing_invented(row, content)
    if row.side and isinstance(content, Conversation):
        _check_side(row, content)
    leaves_text_out = row.is_prompt or row.side or row.recipe.prompt.template or getattr(content, "translates", False)
    if not leaves_text_out:
        _check_nothing_lost(row, parsed)
    return Evidence(["words"], ["the roles and the order of the text, which are taken as the build parses them"])


def _check_nothing_invented(row: SourceRow, content: Conversation | Transcript) -> None:
    prompt = row.recipe.prompt
    if isinstance(content, Conversation):
        turns = [turn for turn in content.turns if turn.role != "user" or prompt.template is None]
        ours = [text for turn in turns for text in (*turn.parts, turn.reasoning) if isinstance(text, str)]
    else:
        ours = [content.text]
    whole_row = "\n".join(_strings([row.fields, prompt.caption_question or DEFAULT_QUESTIONS]))
    if invented := next((line for line in _lines(row, _strings(ours)) if line not in whole_row), None):
        raise MismatchError(f"its text {invented[:40]!r} is not in its row")


def _check_side(row: SourceRow, content: Conversation) -> None:
    names = (row.side, f"{row.side}_messages", f"{row.side}_response")
    keys = [row.recipe.fields.get(name, name) for name in names]
    own_text = "\n".join(_strings([value for key, value in row.fields.items() if key in keys]))
    answer = [part for part in content.turns[-1].parts if isinstance(part, str)]
    if own_text and any(line not in own_text for line in _lines(row, _strings(answer))):
        raise MismatchError(f"its answer is not its row's {row.side} one")


def _check_nothing_lost(row: SourceRow, parsed: ParsedRow[Any]) -> None:
    """Each sentence of the row must be in the sample, or among its extras."""
    paths = [each.path for ref in parsed.media for each in ref.sources]
    all_parsed = "\n".join([*_strings(msgspec.to_builtins(parsed.content)), *paths])
    used = _strings([_texts(value) for key, value in row.fields.items() if key not in (*row.extras, "id")])
    if lost := next((line for line in _lines(row, used) if " " in line and line not in all_parsed), None):
        raise MismatchError(f"it lacks its row's text {lost[:40]!r}")


def _lines(row: SourceRow, texts: Iterator[str]) -> list[str]:
    """Split texts at tags and line ends. Leave out what the build writes anew: an option's letter, and JSON."""
    pieces = (line.strip() for text in texts for line in re.split(f"{row.tag}|{_ANY_TAG}|\n", text))
    return [re.sub(r"^\w{1,2}\. ", "", piece) for piece in pieces if not piece.startswith(("{", "["))]


def check_caption(row: SourceRow, caption: str) -> Evidence:
    """Raise `MismatchError` unless a stored caption stands in the row."""
    if not any(caption in text for text in _strings(row.fields)):
        raise MismatchError("its caption is not in its row")
    return Evidence(["words"])


def _texts(value: Any) -> Any:
    """Return a value without those keys of its objects that are not known to hold text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        return [_texts(value[key]) for key in _TEXT_KEYS if key in value]
    return list(map(_texts, value)) if isinstance(value, list) else value


def _strings(value: Any) -> Iterator[str]:
    """Yield every text and number within a value. A text that is JSON gives those within it."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif isinstance(value, int | float):
        yield json.dumps(value)
    elif isinstance(value, str):
        try:
            yield from _strings(json.loads(value)) if value.startswith(("[", "{")) else [value]
        except ValueError:
            yield value
