"""The text that a reference is given is first held to the source row, so a parser's fault cannot hide on both sides."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import msgspec

from mmprep.codes import WarningCode
from mmprep.config.recipe import Recipe
from mmprep.rows.parsed import Conversation, ParsedRow, Transcript, Turn
from mmprep.verify import source_pairs
from mmprep.verify import source_turns as source
from mmprep.verify.findings import Evidence, MismatchError
from mmprep.verify.source_turns import MEDIA, SourceTurn, UnknownShapeError

_PATH_TAG = "|".join(rf"<{name}>\s*[^<>\n]+?\s*</{name}>" for name in ("img", "image", "video", "audio"))
_TAG = rf"{_PATH_TAG}|<\|?(?:image|video|audio)[ _-]?\d*\|?>"
_ANY_TAG = r"(?:<[^<>\s]{1,40}>|\[/?[A-Za-z_]{3,20}\])"
_OTHER_MEDIA_TAG = r"(?i)[<\[][^<>\s]{0,40}(im(a?g)|pic|photo|vi[ds]|audio|speech|sound|media)|\|>[^<>]+\.\w{3,4}<\|"
_ADDED_FIELDS = {"loss_mask", "reasoning", "context", "options", "better"}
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
    has_inferences: bool = False  # whether keys of no standard shape were found to have a meaning

    def turns(self) -> list[SourceTurn]:
        if self.side:
            return source_pairs.side_turns(self.fields, self.recipe.fields, self.side)
        return source.source_turns(self.fields, self.recipe.fields, is_prompt=self.is_prompt)

    @property
    def tag(self) -> str:
        """This pattern matches whatever may stand for media in the row's text."""
        composed = self.recipe.composed
        custom = (composed.image_placeholder, composed.video_placeholder, composed.audio_placeholder)
        return "|".join([_TAG, *map(re.escape, custom), MEDIA])


def check_text(row: SourceRow, parsed: ParsedRow[Any]) -> Evidence:
    """Raise `MismatchError` unless the parsed text is the row's own."""
    with suppress(UnknownShapeError):
        if any(name.rpartition(".")[2] in source.OPTIONAL_KEYS for name in row.recipe.rows.plain_fields):
            raise UnknownShapeError  # The recipe takes a standard key's meaning away.
        if row.has_inferences or _ADDED_FIELDS & row.recipe.fields.keys():
            raise UnknownShapeError
        if isinstance(parsed.content, Conversation):
            return _check_conversation(row, parsed)
        if isinstance(parsed.content, Transcript):
            return _check_transcript(row, parsed.content)
    if isinstance(parsed.content, Conversation | Transcript):
        _check_found(row, parsed)
        return Evidence(["words"], ["the roles and the order of the text, since the row is in no standard shape"])
    return Evidence(unchecked=["the text, since it is no conversation or transcript"])


def check_caption(row: SourceRow, caption: str) -> Evidence:
    """Raise `MismatchError` unless a stored caption stands in the row."""
    if not any(caption in text for text in _strings(row.fields)):
        raise MismatchError("its caption is not in its row")
    return Evidence(["words"])


def _check_transcript(row: SourceRow, transcript: Transcript) -> Evidence:
    fields = source.renamed(row.fields, row.recipe.fields)
    text = source.first(fields, "text", "sentence", "transcription", "caption", "txt")
    if fields.get("task") == "translate" and not transcript.translates:
        raise MismatchError("its row is a translation, and it is not")
    if not isinstance(text, str) or (transcript.translates and fields.get("translation") is not None):
        raise UnknownShapeError
    if text != transcript.text:
        raise MismatchError("its transcript is not that of its row")
    languages = [fields[key] for key in ("language", "lang", "source_lang", "locale") if fields.get(key)]
    if languages and not transcript.language:
        raise MismatchError(f"its row names the language {languages[0]!r}, which was not used")
    return Evidence(["text"])


def _check_conversation(row: SourceRow, parsed: ParsedRow[Conversation]) -> Evidence:
    evidence, ours, theirs = Evidence(["text"]), parsed.content.turns, row.turns()
    if any(turn.is_supplied for turn in theirs) and set(source.CAPTION_KEYS) & set(row.recipe.rows.plain_fields):
        raise UnknownShapeError
    if _may_be_rearranged(row, theirs, has_media=bool(parsed.media)):
        raise UnknownShapeError
    if row.is_prompt:
        while theirs and theirs[-1].role == "assistant":
            theirs.pop()
    elif theirs[-1].role == "user" and (len(ours) > len(theirs) or {"answer", "ground_truth"} & row.fields.keys()):
        if (answer := source.stated_answer(row.fields, row.recipe.fields)) is None:
            raise UnknownShapeError
        theirs.append(answer)
    our_roles, their_roles = ([turn.role for turn in turns] for turns in (ours, theirs))
    if our_roles != their_roles:
        raise MismatchError(f"its turns are {', '.join(our_roles)}, and its row's are {', '.join(their_roles)}")
    last = {role: number for number, role in enumerate(their_roles)}
    tracks = {number for number, ref in enumerate(parsed.media) if ref.is_audio_track}
    for number, (turn, written) in enumerate(zip(ours, theirs, strict=True)):
        text = "".join(part if isinstance(part, str) else MEDIA for part in turn.parts if part not in tracks)
        if row.recipe.prompt.template is not None and number == last.get("user"):
            evidence.unchecked.append("the text of the question that prompt.template writes")
        elif written.is_supplied:
            _check_supplied_question(row, written, text)
        elif not _is_same_text(row, written, text):
            raise MismatchError(f"the text of turn {number + 1} is not that of its row")
        calls = source.calls_of(turn.tool_calls or [])
        if turn.reasoning != written.reasoning or _without_nulls(calls) != _without_nulls(written.calls):
            raise MismatchError(f"the reasoning or the tool calls of turn {number + 1} are not those of its row")
        if turn.role == "assistant" and not row.is_prompt:
            is_context = row.recipe.prompt.train_on == "last" and number != last["assistant"]
            asked = [False] * len(text) if is_context else written.trained
            if asked is None or not text:
                evidence.unchecked.append("whether the row asks to train on a turn that has no text, or unusual keys")
            elif asked != _trained_characters(turn, len(text)):
                raise MismatchError(f"turn {number + 1} is not trained on as its row asks")
    _check_tools(row, parsed.content)
    _check_media_order(row, parsed, theirs)
    return evidence


def _may_be_rearranged(row: SourceRow, turns: list[SourceTurn], *, has_media: bool) -> bool:
    """A build joins an answer with its calls, sorts replies, and moves media to tags that this reader does not know."""
    roles = [turn.role for turn in turns]
    asked = [turn.text for turn in turns if turn.role != "assistant"] if has_media else []
    has_other_tags = any(re.search(_OTHER_MEDIA_TAG, re.sub(row.tag, "", text)) for text in asked)
    has_parts_and_tags = any(MEDIA in text and re.search(_TAG, text) for text in asked)
    has_two_in_a_row = any(first == second != "user" for first, second in pairwise(roles))
    return has_other_tags or has_parts_and_tags or has_two_in_a_row or bool(row.recipe.prompt.media_tags)


def _check_supplied_question(row: SourceRow, written: SourceTurn, text: str) -> None:
    """A caption's question is one of the recipe's. The default is a sentence that follows all the media."""
    asked = row.recipe.prompt.caption_question
    if asked is None:
        is_right = re.fullmatch(f"{MEDIA}+[^{MEDIA}]+", text) is not None
    else:
        questions = [asked] if isinstance(asked, str) else asked
        is_right = any(_is_same_text(row, replace(written, text=question), text) for question in questions)
    if not is_right:
        raise MismatchError("the question before its caption is not that of prompt.caption_question")


def _is_same_text(row: SourceRow, written: SourceTurn, text: str) -> bool:
    """Each tag may have become media or stayed text. Media that has no tag may stand before a turn."""
    if written.role == "assistant":
        return text == written.text
    pieces = re.split(f"({row.tag})", written.text)
    optional = "?" if WarningCode.TAGS_REMOVED in row.warnings else ""
    pattern = ""
    for place, piece in enumerate(pieces):
        # In <video>words</video>, the first tag alone may stand for media.
        after_tag = re.escape(piece.partition(">")[2])
        pattern += f"(?:{MEDIA}(?:{after_tag})?|{re.escape(piece)}){optional}" if place % 2 else re.escape(piece)
    may_lead = (
        len(pieces) == 1 or written.is_untagged or written.has_other_keys or WarningCode.TAGS_ADDED in row.warnings
    )
    return re.fullmatch(f"{MEDIA}*" * may_lead + pattern, text) is not None


def _trained_characters(turn: Turn, length: int) -> list[bool]:
    trained = [turn.trained] * length
    for first, stop in turn.untrained_text:
        trained[first:stop] = [False] * (stop - first)
    return trained


def _check_tools(row: SourceRow, conversation: Conversation) -> None:
    def definitions(value: Any) -> list[Any]:
        value = source.from_json(value or [])
        tools = map(source.from_json, value if isinstance(value, list) else [value])
        return _without_nulls([tool.get("function") or tool for tool in tools])

    written = source.renamed(row.fields, row.recipe.fields).get("tools")
    if written and definitions(written) != definitions(conversation.tools):
        raise MismatchError("its tools are not those of its row")


def _check_media_order(row: SourceRow, parsed: ParsedRow[Conversation], turns: list[SourceTurn]) -> None:
    """Media that a row lists by its paths must all be there, and in that order unless its tags are numbered."""
    fields = source_pairs.with_media_of(source.renamed(row.fields, row.recipe.fields), row.side)
    is_numbered = any(turn.has_numbered_parts for turn in turns)
    is_numbered |= any(re.search(r"\d", tag) for turn in turns for tag in re.findall(row.tag, turn.text))
    for kind in ("image", "video", "audio"):
        listed = fields.get(f"{kind}s") or fields.get(kind) or []
        listed = listed if isinstance(listed, list) else [listed]
        if is_numbered or not all(
            isinstance(path, str) and not path.startswith(("data:", "[", "{")) for path in listed
        ):
            continue
        paths = iter(each.path for ref in parsed.media if ref.kind == kind for each in ref.sources)
        if not all(path in paths for path in listed) and row.recipe.video.preprocessed != "only":
            raise MismatchError(f"its {kind} files are not those of its row, in their order")


def _check_found(row: SourceRow, parsed: ParsedRow[Any]) -> None:
    """Each parsed line must stand in the row; and each of the row's sentences must be parsed, or be an extra."""

    def lines(texts: Iterator[str]) -> list[str]:
        """An option's letter is the build's, and a call is written anew."""
        pieces = (line.strip() for text in texts for line in re.split(f"{row.tag}|{_ANY_TAG}|\n", text))
        return [re.sub(r"^\w{1,2}\. ", "", piece) for piece in pieces if not piece.startswith(("{", "["))]

    content = parsed.content
    if isinstance(content, Conversation):
        turns = [turn for turn in content.turns if turn.role != "user" or row.recipe.prompt.template is None]
        ours = _strings([[*(part for part in turn.parts if isinstance(part, str)), turn.reasoning] for turn in turns])
    else:
        ours = _strings(content.text)
    whole_row = "\n".join(_strings(row.fields))
    if invented := next((line for line in lines(ours) if line not in whole_row), None):
        raise MismatchError(f"its text {invented[:40]!r} is not in its row")
    if row.side:
        own = source_pairs.side_value(source.renamed(row.fields, _plain_renames(row)), row.side)
        own_text, answer = "\n".join(_strings(own)), [part for part in content.turns[-1].parts if isinstance(part, str)]
        if own is not None and any(line not in own_text for line in lines(iter(answer))):
            raise MismatchError(f"its answer is not its row's {row.side} one")
    if row.is_prompt or row.side or row.recipe.prompt.template is not None or getattr(content, "translates", False):
        return  # These leave out some of a row's text on purpose.
    paths = [each.path for ref in parsed.media for each in ref.sources]
    all_parsed = "\n".join([*_strings(msgspec.to_builtins(content)), *paths])
    used = _strings([_texts(value) for key, value in row.fields.items() if key not in (*row.extras, "id")])
    if lost := next((line for line in lines(used) if " " in line and line not in all_parsed), None):
        raise MismatchError(f"it lacks its row's text {lost[:40]!r}")


def _plain_renames(row: SourceRow) -> dict[str, Any]:
    return {ours: theirs for ours, theirs in row.recipe.fields.items() if isinstance(theirs, str)}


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


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
