"""The reference's own way of finding the tokens to train on, with a token for each character."""

import json

import pytest

from mmprep.oracles import answers
from mmprep.rows.parsed import Turn

CALL = json.dumps([{"function": {"name": "add"}}])


def by_character(text, **_):
    return {"input_ids": list(map(ord, text)), "offset_mapping": [(at, at + 1) for at in range(len(text))]}


def template(ending):
    def render(turns, is_prompt):
        text = ""
        for turn in turns:
            thought = f"<think>{turn.reasoning}</think>" if turn is turns[-1] and turn.role == "assistant" else ""
            call = "(add)" if turn.tool_calls else ""
            text += f"{turn.role[0]}:{thought}{''.join(turn.parts)}{call}{ending}\n"
        return text + "a:" * is_prompt

    return render


def asked(turns, ending="$"):
    """Return the render with `_` for what must not be trained on, and `?` for what may be."""
    render = template(ending)
    text, found = render(turns, False), answers.find_answers(turns, render, r"\$", marks_generation=False)
    if not ending:
        text, found = answers.with_end_tokens(text, found, "$")
    states = answers.token_states(text, found, by_character, list(map(ord, text)))
    shown = {answers.UNTRAINED: "_", answers.EITHER: "?"}
    return "".join(shown.get(state, character) for character, state in zip(text, states, strict=True))


@pytest.mark.parametrize("ending", ["$", ""])
def test_answers_that_the_questions_also_hold(ending):
    turns = [Turn("user", ["no"]), Turn("assistant", ["no"]), Turn("user", ["no"]), Turn("assistant", ["no"])]
    question = "_" * len(f"u:no{ending}\na:")
    assert asked(turns, ending) == f"{question}no$_{question}{'_' * len('<think></think>')}no$_"
    turns[1].trained = False
    assert asked(turns, ending).strip("_") == "no$"


def test_the_pieces_of_a_partly_trained_answer():
    def pieces(**fields):
        turns = [Turn("user", ["q"]), Turn("assistant", ["9, or 7"], "Hm", CALL, **fields)]
        return asked(turns)[len("u:q$\na:<think>") : -1]

    assert pieces() == "Hm</think>9, or 7(add)$"
    assert pieces(untrained_text=[(0, 3)], untrained_reasoning=True) == "__????????___or 7?add?$"
    assert pieces(untrained_calls=[0]) == "Hm????????9, or 7?___?_"


def test_a_template_that_changes_later_turns_with_an_answer_gives_no_labels():
    def render(turns, _):
        return "".join(f"{turn.parts[0]}$" for turn in turns) + str(sum(len(turn.parts[0]) for turn in turns))

    turns = [Turn("user", ["q"]), Turn("assistant", ["a"])]
    assert answers.find_answers(turns, render, r"\$", marks_generation=False) is None
