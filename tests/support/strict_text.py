"""The tests read each row of a standard shape a second time, with none of the code that a build uses.

`verify --reference` only finds a sample's words in its row. `StrictComparison` also checks roles, order and boxes.
"""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from mmprep.codes import WarningCode
from mmprep.rows.parsed import Conversation, ParsedRow, Transcript, Turn
from mmprep.rows.values import without_nulls
from mmprep.tasks.parsing import account_for, parse_record
from mmprep.verify.findings import Evidence, MismatchError
from mmprep.verify.reference import Comparison
from mmprep.verify.text_checks import MEDIA_TAG, SourceRow, check_words
from tests.support import source_pairs
from tests.support import source_turns as source
from tests.support.source_boxes import with_boxes_written
from tests.support.source_cuts import check_supervision
from tests.support.source_turns import MEDIA, SourceTurn, UnknownShapeError

_OTHER_MEDIA_TAG = r"(?i)[<\[][^<>\s]{0,40}(im(a?g)|pic|photo|vi[ds]|audio|speech|sound|media)|\|>[^<>]+\.\w{3,4}<\|"
_ADDED_FIELDS = {"loss_mask", "reasoning", "context", "options", "better"}


class StrictComparison(Comparison):
    def _compare(self, sample, record, evidence, files):
        row, settings = self._as_parsed(sample, record)
        if row is not record and self._transform is None and not settings.fields:
            check_supervision(record.fields(), sample.row.get("output", 0), parse_record(row, settings))
        self._has_inferences = bool(account_for(row, settings).inferences)
        super()._compare(sample, record, evidence, files)

    def _check_text(self, source, parsed):
        return check_text(source, parsed, has_inferences=self._has_inferences)

    def _with_objects(self, content, source, plans, evidence):
        return with_boxes_written(content, source, plans, self._family)


def check_text(row: SourceRow, parsed: ParsedRow[Any], *, has_inferences: bool = False) -> Evidence:
    """Raise `MismatchError` unless the parsed text is the row's own."""
    words = check_words(row, parsed)
    is_remapped = any(name.rpartition(".")[2] in source.OPTIONAL_KEYS for name in row.recipe.rows.plain_fields)
    if is_remapped or has_inferences or _ADDED_FIELDS & row.recipe.fields.keys():
        return words
    with suppress(UnknownShapeError):
        if isinstance(parsed.content, Conversation):
            return _check_conversation(row, parsed)
        if isinstance(parsed.content, Transcript):
            return _check_transcript(row, parsed.content)
    return words


def _turns_of(row: SourceRow) -> list[SourceTurn]:
    if row.side:
        return source_pairs.side_turns(row.fields, row.recipe.fields, row.side)
    return source.source_turns(row.fields, row.recipe.fields, is_prompt=row.is_prompt)


def _tag(row: SourceRow) -> str:
    return f"{row.tag}|{MEDIA}"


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
    evidence, ours, theirs = Evidence(["text"]), parsed.content.turns, _turns_of(row)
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
        if turn.reasoning != written.reasoning or without_nulls(calls) != without_nulls(written.calls):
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
    has_other_tags = any(re.search(_OTHER_MEDIA_TAG, re.sub(_tag(row), "", text)) for text in asked)
    has_parts_and_tags = any(MEDIA in text and re.search(MEDIA_TAG, text) for text in asked)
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
    pieces = re.split(f"({_tag(row)})", written.text)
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
        return without_nulls([tool.get("function") or tool for tool in tools])

    written = source.renamed(row.fields, row.recipe.fields).get("tools")
    if written and definitions(written) != definitions(conversation.tools):
        raise MismatchError("its tools are not those of its row")


def _check_media_order(row: SourceRow, parsed: ParsedRow[Conversation], turns: list[SourceTurn]) -> None:
    """Media that a row lists by its paths must all be there, and in that order unless its tags are numbered."""
    fields = source_pairs.with_media_of(source.renamed(row.fields, row.recipe.fields), row.side)
    is_numbered = any(turn.has_numbered_parts for turn in turns)
    is_numbered |= any(re.search(r"\d", tag) for turn in turns for tag in re.findall(_tag(row), turn.text))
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
