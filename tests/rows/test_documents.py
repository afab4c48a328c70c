"""Every shape of a document is read, and a row that is none says what it needs."""

import json

import pytest

from mmprep.config.recipe import Recipe
from mmprep.rows.records import ValueRecord
from mmprep.rows.settings import ParseSettings
from mmprep.tasks.parsing import account_for
from tests.support.rows import chat

TAGGED = "One<image>two<image>"
FILES = ["a.jpg", "b.jpg"]
METADATA = json.dumps([None, {"src": "https://example.com/a.jpg"}])


def read(row, task="pretrain", **fields):
    return account_for(ValueRecord(1, row), ParseSettings.of(Recipe(task=task, fields=fields)))


@pytest.mark.parametrize(
    "row",
    [
        {"text": TAGGED, "images": FILES},
        {"messages": [{"role": "assistant", "content": TAGGED}], "images": FILES},
        {"texts": ["One", None, "two", None], "images": [None, "a.jpg", None, "b.jpg"], "metadata": METADATA},
    ],
)
def test_shapes(row):
    parsed = read(row).parsed
    assert parsed.content.parts == ["One", 0, "two", 1] and not parsed.warnings
    assert [ref.sources[0].path for ref in parsed.media] == FILES


def test_text_about_media_stays_text():
    text = "Use <video> or <image> tags, or ![](a.png), or <image>logo.png</image>."
    assert read({"text": text}).parsed.content.parts == [text]
    assert read({"texts": [text, "More.", None], "images": [None, None, "a.jpg"]}).parsed.content.parts == [
        f"{text}\n\nMore.",
        0,
    ]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (chat("Q", "A"), '"sft"'),
        ({"instruction": "Q", "output": "A"}, '"sft"'),
        ({"texts": [{"user": "Q", "assistant": "A"}], "images": ["a.jpg"]}, '"sft"'),
        ({"messages": [{"role": "assistant", "content": "A", "loss": False}]}, "not trained on"),
        ({"content": "A"}, "fields.text"),
        ({"text": " "}, "no text"),
        ({"text": "A<image>", "images": FILES}, "2 images but 1"),
        ({"texts": ["A", None], "images": ["a.jpg"]}, "as long as"),
        ({"texts": ["A"], "images": ["a.jpg"]}, "both a text and an image"),
    ],
)
def test_rejects(row, words):
    assert words in read(row).error.message


def test_a_mapped_prompt_with_an_answer_is_no_document():
    assert read({"q": "Q", "a": "A"}, instruction="q", output="a").error


@pytest.mark.parametrize("row", [{"text": "A"}, {"text": "A", "url": "x", "score": 1}])
def test_sft_names_the_task(row):
    assert "task=pretrain" in read(row, "sft").error.message
