"""A parser's result is held to its row."""

import pytest

from mmprep.config.recipe import Recipe
from mmprep.rows.records import ValueRecord
from mmprep.rows.settings import ParseSettings
from mmprep.tasks.parsing import parse_record
from mmprep.verify.findings import MismatchError
from mmprep.verify.text_checks import SourceRow
from tests.support.rows import chat
from tests.support.strict_text import check_text

CALL = {"type": "tool_call", "value": {"name": "add", "arguments": {"a": 1}}}
STANDARD = {"question": "Why not?", "answer": "It is so."}
UNUSUAL = chat("Why not?", [{"type": "text", "text": "It is so."}, CALL])


def checked(fields, *, parsed_as=None, **settings):
    recipe = Recipe(**settings)
    parsed = parse_record(ValueRecord(1, parsed_as or fields), ParseSettings.of(recipe))
    return check_text(SourceRow(fields, (), (), recipe, False), parsed)


def test_only_a_standard_shape_is_said_to_have_its_text_checked():
    assert checked(STANDARD).checked == ["text"]
    evidence = checked(UNUSUAL)
    assert evidence.checked == ["words"] and "roles" in evidence.unchecked[0]


@pytest.mark.parametrize(
    ("row", "misread"),
    [
        (STANDARD | {"system": "Be brief."}, STANDARD),
        (STANDARD, STANDARD | {"answer": "It is so"}),
        ({"instruction": "Add.", "input": "2 + 2", "output": "4"}, {"instruction": "Add.", "output": "4"}),
        (STANDARD | {"tools": [{"name": "add"}]}, STANDARD),
        (chat("<image><image>", "a", images=["a", "b"]), chat("<image><image>", "a", images=["b", "a"])),
        (UNUSUAL | {"system": "Be brief."}, UNUSUAL),
        (UNUSUAL, UNUSUAL | {"system": "Be brief."}),
    ],
)
def test_what_a_parser_drops_adds_or_swaps(row, misread):
    checked(row)
    with pytest.raises(MismatchError):
        checked(row, parsed_as=misread)


@pytest.mark.parametrize("change", [{"text": "Nein"}, {"language": None}])
def test_a_misread_transcript(change):
    row = {"audio_filepath": "a.wav", "text": "Ja", "language": "de"}
    assert checked(row, task="asr").checked == ["text"]
    with pytest.raises(MismatchError):
        checked(row, parsed_as=row | change, task="asr")
