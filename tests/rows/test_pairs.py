"""Every shape of a preference row gives the same pair."""

import pytest

from mmprep.config.recipe import Recipe
from mmprep.rows.records import ValueRecord
from mmprep.rows.settings import ParseSettings
from mmprep.tasks.parsing import account_for
from tests.support.rows import chat

GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))
ASKED = chat("Hi", "Hello", "Q")["messages"]
SHARED = [{"from": "human" if turn["role"] == "user" else "gpt", "value": turn["content"]} for turn in ASKED]
TYPED = [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in (*ASKED, GOOD, BAD)]
SPOKEN = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Q\n\nAssistant: "


def read(row):
    return account_for(ValueRecord(1, row), ParseSettings.of(Recipe(task="preference")))


def outline(conversation):
    return [(turn.role, *turn.parts, turn.role == "assistant" and turn.trained) for turn in conversation.turns]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": ASKED, "chosen": "good", "rejected": "bad"},
        {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
        {"chosen": f"{SPOKEN}good", "rejected": f"{SPOKEN}bad"},
        {"prompt": "Q", "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
        {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD], "messages": [*ASKED, GOOD]},
        {
            "conversations": SHARED,
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        {"instruction": "Q", "input": "", "history": [["Hi", "Hello"]], "chosen": "good", "rejected": "bad"},
        {"instruction": "Q", "history": [["Hi", "Hello"]], "output": ["good", "bad"]},
        {"chosen_messages": TYPED[:4], "rejected_messages": [*TYPED[:3], TYPED[4]]},
        {"messages": [*ASKED, GOOD], "rejected_response": "bad"},
        {"messages": [*ASKED, GOOD], "rejected_messages": [*ASKED, BAD]},
        {"query": "Q", "response": "good", "history": [["Hi", "Hello"]], "rejected_response": "bad"},
    ],
)
def test_a_shape_gives_the_pair_with_its_history_untrained(row):
    account = read(row)
    history = [("user", "Hi", False), ("assistant", "Hello", False), ("user", "Q", False)]
    assert account.error is None and not account.unused_fields
    assert outline(account.parsed.content.chosen) == [*history, ("assistant", "good", True)]
    assert outline(account.parsed.content.rejected) == [*history, ("assistant", "bad", True)]


def test_every_answer_from_the_first_that_differs_is_trained_on():
    sides = {name: chat("a", "b", "c", name, "e", "f")["messages"] for name in ("chosen", "rejected")}
    assert [turn[-1] for turn in outline(read(sides).parsed.content.rejected)[1::2]] == [False, True, True]


def test_the_rejected_side_may_have_other_media():
    parsed = read(chat("<image>Q", "good", images=["a.png"], rejected_images=["b.png"], rejected_response="bad")).parsed
    assert [ref.sources[0].path for ref in parsed.media] == ["a.png", "b.png"] and parsed.content.chosen_media == 1


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (chat("Q", "good"), 'no "rejected" answer'),
        ({"prompt": "Q", "rejected": "bad"}, 'no "chosen" answer'),
        ({"chosen": "The sky is blue.", "rejected": "The sky is green."}, "has no question"),
        ({"prompt": "Q", "chosen": "good", "rejected": ["bad", "worse"]}, "lists several answers"),
        ({"prompt": "Other", "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}, "prompt is not within it"),
        (chat("Q", "a third", chosen="good", rejected="bad"), "has a chosen one too"),
        ({"chosen": [*ASKED, GOOD], "rejected": ASKED}, "rejected side ends in no answer"),
        ({"prompt": "Q", "chosen": " ", "rejected": "bad"}, "chosen answer is empty"),
    ],
)
def test_a_row_that_makes_no_pair_is_rejected(row, words):
    assert words in read(row).error.message
