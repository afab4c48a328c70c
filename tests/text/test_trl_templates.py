"""Labels against the `{% generation %}` blocks of trl's training templates, as transformers reads them."""

import datetime
import json
import re
from types import SimpleNamespace

import pytest

from mmprep.errors import RowError
from tests.support.encoding import SPECIAL, Encoder, assistant, reply, system, trl_templates, user

FOLDER = trl_templates()
NAMES = sorted(path.name.removesuffix("_training.jinja") for path in FOLDER.glob("*_training.jinja")) if FOLDER else []
QUICK = ("cohere2", "gemma4", "gptoss", "llava_next", "olmo3_think", "phi3", "qwen3_vl", "smolvlm")
DATE = datetime.date(2024, 2, 29)
CONVERSATIONS = {
    "one answer": [user("Say yes."), assistant("yes")],
    "three answers": [
        *(system("Be brief."), user("Sum? 4"), assistant("4"), user("Assistant: no"), assistant("Two\n\nlines ")),
        *(user("And 猫?"), assistant("A cat.")),
    ],
    "two questions": [user("First."), user("Second."), assistant("Both.")],
    "reasoning": [
        user("Why?"),
        assistant("So.", reasoning="Early."),
        user("Sure?"),
        assistant("Yes.", reasoning="Hm."),
    ],
    "a call": [user("Weather?"), assistant("", "weather"), reply("minus 3"), assistant("Cold.")],
    "two calls": [user("Go."), assistant("Wait.", "rain", "wind"), reply("wet"), reply("calm", 1), assistant("Mild.")],
    "a closing call": [user("Weather?"), assistant("", "weather", reasoning="Look it up.")],
}
THOUGHT_OPENING = re.compile(r"\A\s*(?:(?:<think>)?\s*</think>|<think>)\s*")


def without_tags(source):
    """Turn the tags into a block that does nothing, which treats the white space around it as they do."""
    source = re.sub(r"({%-?\s*)generation(\s*-?%})", r"\1if true\2", source)
    return re.sub(r"({%-?\s*)endgeneration(\s*-?%})", r"\1endif\2", source)


def message_of(turn, as_parts):
    message = {"role": turn.role, "content": [{"type": "text", "text": turn.parts[0]}] if as_parts else turn.parts[0]}
    if turn.reasoning:
        message |= {"reasoning_content": turn.reasoning, "thinking": turn.reasoning}
    return message | turn.details | ({"tool_calls": json.loads(turn.tool_calls)} if turn.tool_calls else {})


def oracle(source, turns):
    """Return transformers' render and the text of each run of its mask, or None if the template refuses the turns."""
    from transformers.utils.chat_template_utils import render_jinja_template

    def render(turns, as_parts):
        messages = [message_of(turn, as_parts) for turn in turns]
        options = {"return_assistant_tokens_mask": True, **SPECIAL}
        try:
            (text,), (spans,) = render_jinja_template([messages], chat_template=source, **options)
        except Exception:
            return None
        mask = "".join("x" if any(start <= at < end for start, end in spans) else " " for at in range(len(text)))
        return text, [text[slice(*run.span())] for run in re.finditer("x+", mask)]

    as_strings = render(CONVERSATIONS["one answer"], False)
    return render(turns, as_parts=not as_strings or "Say yes." not in as_strings[0])


def comparable(runs):
    """Two exceptions hold for every template.

    White space around an answer is left open: trl trains on the line end after an end token, which no model writes.
    And so is the tag that opens a thought, since trl leaves it out where the generation prompt has it, and trains on
    an empty thought that the template adds. We train on the first and not on the second.
    """
    return [THOUGHT_OPENING.sub("", run).strip() for run in runs]


def loses_text(turns, text):
    names = [call["function"]["name"] for turn in turns for call in json.loads(turn.tool_calls or "[]")]
    pieces = [*names, *(turn.parts[0] for turn in turns), *(turn.reasoning for turn in turns)]
    return any(piece.strip() not in text for piece in pieces)


def with_thoughts(runs, turns, text):
    """Return trl's runs, with the row's own thoughts before them.

    Where thinking is off by default, trl takes a thought for part of the prompt. We train on the row's own.
    """
    if any(turn.reasoning in run for turn in turns if turn.reasoning for run in runs):
        return runs
    thoughts = [re.escape(turn.reasoning) + r"\s*</think>\s*" for turn in turns if turn.reasoning]
    found = [re.search(f"(?:{'|'.join(thoughts)}){re.escape(run)}", text) if thoughts else None for run in runs]
    return [whole[0] if whole else run for whole, run in zip(found, runs, strict=True)]


def joined(runs, text):
    """Join the runs that have only a line end between them, which trl trains on and we do not."""
    result = runs[:1]
    for run in runs[1:]:
        if f"{result[-1]}\n{run}" in text:
            result[-1] += f"\n{run}"
        else:
            result.append(run)
    return result


@pytest.mark.skipif(not NAMES, reason="trl is not installed")
@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in NAMES])
def test_labels_agree_with_the_generation_blocks(name, monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: DATE))
    source = (FOLDER / f"{name}_training.jinja").read_text(encoding="utf-8")
    untagged, tagged = Encoder(without_tags(source), date=DATE), Encoder(source, date=DATE)
    assert oracle(source, CONVERSATIONS["three answers"]) or oracle(source, CONVERSATIONS["three answers"][1:])
    for case, turns in CONVERSATIONS.items():
        theirs = oracle(source, turns)
        if theirs is None or loses_text(turns, theirs[0]):
            with pytest.raises(RowError):
                untagged.train(*turns)
            continue
        assert tagged.train(*turns)[:2] == theirs, case
        text, trained, _ = untagged.train(*turns)
        assert text == theirs[0], case
        assert comparable(joined(trained, text)) == comparable(with_thoughts(theirs[1], turns, text)), case
