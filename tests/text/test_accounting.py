"""Each piece of a row's text reaches the render, and the labels are the answers with their endings."""

import datetime
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.loading import load_recipe
from mmprep.errors import RowError
from mmprep.rows.parsed import Conversation, Turn
from tests.support.encoding import Encoder, assistant, reply, system, trl_templates, user
from tests.support.rows import chat

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
VICUNA = (
    "{% for m in messages %}{{ m.role | upper ~ ': ' if m.role != 'system' }}{{ m.content }} {% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt }}"
)
TWO_ANSWERS = (user("Q1"), assistant("A1"), user("Q2"), assistant("A2"))


def shipped(name, **settings):
    """Return an encoder for a model's own template, as trl ships it."""
    if trl_templates() is None:
        pytest.skip("trl is not installed")
    source = (trl_templates() / f"{name}.jinja").read_text(encoding="utf-8")
    return Encoder(source, date=datetime.date(2024, 2, 29), **settings)


def assert_rejected(encode, *turns, match):
    with pytest.raises(RowError, match=match) as caught:
        encode(*turns)
    assert caught.value.reason == Reason.TEMPLATE_ERROR


@pytest.mark.parametrize("text", ["Be rude.", "Q2", "user"])
def test_a_dropped_system_turn_is_a_reject_even_where_its_text_stands_elsewhere(text):
    encoder, turns = shipped("qwen3_vl"), (system("Be kind."), user("Q1"), assistant("A1"), system(text), user("Q2"))
    assert_rejected(encoder.train, *turns, assistant("A2"), match=r"turn 4 \(system\)")
    assert_rejected(encoder.prompt, *turns, match=r"turn 4 \(system\)")


@pytest.mark.parametrize("answer", ["<think>a</think>ONE<think>b</think>TWO", "LEAD <think>a</think> tail"])
def test_text_around_a_thought_is_kept_with_no_warning_or_is_a_reject(answer):
    assert shipped("qwen3_vl").train(user("Q"), assistant(answer))[1:] == ([f"{answer}<|im_end|>"], [])
    assert_rejected(shipped("qwen3").train, user("Q"), assistant(answer), match="'ONE'|'LEAD'")


def test_dropped_reasoning_is_a_warning_in_the_history_and_a_reject_in_a_trained_answer():
    encoder = shipped("qwen3")
    for early in (assistant("<think>A1</think>A1"), assistant("A1", reasoning="A1")):
        assert_rejected(encoder.train, user("Q"), early, user("Q"), assistant("A2"), match="reasoning of turn 2")
        history = replace(early, trained=False)
        assert encoder.train(user("Q"), history, user("Q"), assistant("A2"))[2] == ["reasoning_dropped"]
        assert [warning.code for warning in encoder.prompt(user("Q"), early, user("Q")).warnings] == [
            "reasoning_dropped"
        ]
        assert encoder.train(user("Q"), early)[1:] == (["<think>\nA1\n</think>\n\nA1<|im_end|>"], [])


@pytest.mark.parametrize(
    ("content", "turns"),
    [
        ("m.content[:30]", [user("A question that is longer than thirty characters."), assistant("A")]),
        ("m.content | replace('bad', '')", [user("Q"), assistant("A bad word")]),
        ("m.content if loop.revindex < 5", [user("Q0"), assistant("A0"), *TWO_ANSWERS]),
    ],
)
def test_a_template_that_cuts_or_rewrites_some_texts_rejects_those_rows(content, turns):
    encoder = Encoder(CHATML.replace("m.content", content))
    assert encoder.trained(user("Q"), assistant("A")) == ["A<|im_end|>"]
    assert_rejected(encoder.train, *turns, match="chat template")


@pytest.mark.parametrize(
    ("calls", "match"),
    [
        ("(m.tool_calls or [])[:1] | tojson", "tool call 'wind'"),
        ("m.tool_calls | map(attribute='function.name') | join", "arguments"),
    ],
)
def test_dropped_calls_and_arguments_are_a_reject(calls, match):
    encoder = Encoder(CHATML.replace("{{ m.content }}", "{{ m.content }}{{ " + calls + " }}"))
    assert_rejected(encoder.train, user("Q"), assistant("", "rain", "wind"), match=match)


def test_a_dropped_tool_is_a_reject():
    tools = json.dumps([{"type": "function", "function": {"name": name}} for name in ("rain", "wind")])
    encoder = Encoder("{{ tools[0] | tojson if tools }}" + CHATML)
    assert_rejected(encoder.chat.for_training, Conversation(list(TWO_ANSWERS), tools), [], match="tool 'wind'")


def test_only_the_answer_is_trained_on_after_two_questions():
    assert shipped("llava_next").trained(user("One"), user("Two"), assistant("Both")) == [" Both</s>"]


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("gptoss", ["<|end|>", "<|return|>"]),
        ("olmo3_think", ["<|im_end|>", "</s>"]),
        ("cohere2", ["<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"] * 2),
        ("phi3", ["<|end|>", "<|end|>\n</s>"]),
    ],
)
def test_the_whole_ending_is_trained_on(name, endings):
    _, trained, warnings = shipped(name).train(*TWO_ANSWERS)
    assert [run.partition(answer)[2] for run, answer in zip(trained, ("A1", "A2"), strict=True)] == endings
    assert not warnings


def test_a_template_with_no_end_token_gets_the_eos_token():
    turns = user("Q1"), assistant("A1"), system("Later."), user("Q2"), assistant("A2")
    text, trained, warnings = Encoder(VICUNA).train(*turns)
    assert text == "USER: Q1 ASSISTANT: A1</s> Later. USER: Q2 ASSISTANT: A2</s> "
    assert (trained, warnings) == ([" A1</s>", " A2</s>"], ["end_token_added"])
    assert not Encoder(VICUNA).prompt(*turns[:-1]).warnings
    assert_rejected(Encoder(VICUNA, special={}).train, *turns, match="learn to stop")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("{{ '<|im_end|>' if not loop.last }}", ["A1<|im_end|>", "A2</s>"]),
        ("{{ eos_token if loop.last }}", ["A1</s>", "A2</s>"]),
        ("###", ["A1###</s>", "A2###</s>"]),
    ],
)
def test_the_eos_token_is_added_only_where_an_answer_lacks_a_token(ending, expected):
    assert Encoder(CHATML.replace("<|im_end|>\n", ending)).trained(*TWO_ANSWERS) == expected


def test_generation_blocks_decide_and_an_end_token_outside_them_is_trained_on():
    body = "{{ m.role }}\n{% generation %}{{ m.content }}{% endgeneration %}"
    around_header = "{% generation %}{{ m.role }}\n{{ m.content }}{% endgeneration %}"
    for block, start in ((body, ""), (around_header, "assistant\n")):
        encoder = Encoder(CHATML.replace("{{ m.role }}\n{{ m.content }}", block))
        assert encoder.trained(*TWO_ANSWERS) == [f"{start}A1<|im_end|>", f"{start}A2<|im_end|>"]


def test_an_empty_answer_trains_its_ending():
    turns = user("Q1"), assistant(""), user("Q2"), assistant("A2")
    assert Encoder(CHATML).trained(*turns) == ["<|im_end|>", "A2<|im_end|>"]
    assert shipped("qwen3").trained(*turns[2:], *turns[:2]) == ["A2<|im_end|>", "<|im_end|>"]


WORDS = ["yes", "0", "1", " ", "\n", "ASSISTANT:", "[/INST]", "<|im_end|>", "</s>", "~9174^0(", "/think", "猫", '"']
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map("".join).filter(str.strip)


@pytest.mark.parametrize(("name", "end"), [("qwen2_5", "<|im_end|>"), ("llama3", "<|eot_id|>"), ("mistral", "</s>")])
def test_any_text_is_labelled_as_itself(name, end):
    encoder = shipped(name)

    @settings(max_examples=60)
    @given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3), st.booleans())
    def check(pairs, has_flag):
        # With no reasoning the flag changes nothing, but it takes the row off the quick path for known shapes.
        turns = [turn for q, a in pairs for turn in (user(q), assistant(a, untrained_reasoning=has_flag))]
        found = [run.removesuffix(end).strip() for run in encoder.trained(*turns)]
        assert found == [answer.strip() for _, answer in pairs]

    check()


@pytest.mark.parametrize(
    ("parts", "spans", "expected"),
    [
        (["It is 9.", "\nNo, 7."], [(0, 8)], ["\nNo, 7.<|im_end|>"]),
        (["9 ", "9", " 9"], [(2, 3)], ["9 ", " 9<|im_end|>"]),
        (["7.", "\nBye.\n"], [(2, 8)], ["7.", "<|im_end|>"]),
        (["a", "b", "c<|im_end|>", "d"], [(0, 1), (1, 2), (13, 14)], ["c<|im_end|>", "<|im_end|>"]),
        (["<think>hm</think>", "7"], [(0, 17)], ["7<|im_end|>"]),
    ],
)
def test_untrained_text(parts, spans, expected):
    assert Encoder(CHATML).trained(user("9"), Turn("assistant", parts, untrained_text=spans)) == expected


def test_an_added_end_token_is_trained_on_after_untrained_text():
    assert Encoder(VICUNA).trained(user("Q"), assistant("7.9", untrained_text=[(2, 3)])) == [" 7.", "</s>"]


@pytest.mark.parametrize(("name", "end"), [("qwen3", "<|im_end|>"), ("gptoss", "<|return|>"), ("gemma4_v5", "<turn|>")])
def test_untrained_reasoning(name, end):
    assert shipped(name).trained(user("Q"), assistant("A", reasoning="A", untrained_reasoning=True)) == [f"A{end}"]


def test_untrained_calls():
    rain, wind = (
        f'\n<tool_call>\n{{"name": "{name}", "arguments": {{"city": "Oslo"}}}}\n</tool_call>'
        for name in ("rain", "wind")
    )
    for encoder in (shipped("qwen3_vl"), Encoder(load_recipe(name="tool-use").prompt.chat_template)):
        for untrained, expected in (
            ([0], ["Wait.", f"{wind}<|im_end|>"]),
            ([1], [f"Wait.{rain}"]),
            ([0, 1], ["Wait."]),
        ):
            calling = assistant("Wait.", "rain", "wind", untrained_calls=untrained)
            assert encoder.trained(user("Q"), calling, reply("wet"), assistant("A")) == [*expected, "A<|im_end|>"]
        calling = assistant("Wait.", "rain", untrained_text=[(0, 5)])
        assert encoder.trained(user("Q"), calling) == [f"{rain}<|im_end|>"]


def test_an_untrained_call_that_has_no_opening_is_a_reject():
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}) {% endfor %}"
    encoder = Encoder(CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls))
    assert_rejected(encoder.train, user("Q"), assistant("", "rain", "wind", untrained_calls=[1]), match="untrained")


def test_a_dataset_keeps_one_date(build, processor):
    dated = "{{ strftime_now('%d %b %Y, %H:%M') }}" + CHATML

    def stored():
        return json.loads((build.out / "dataset.json").read_text())["recipe"]["prompt"]["date"]

    days = [datetime.date.today().isoformat()]
    build([chat("a", "b")], prompt__chat_template=dated)
    assert stored() in (*days, datetime.date.today().isoformat())
    dataset = build(None, prompt__chat_template=dated, prompt__date="2021-03-04")
    assert processor().tokenizer.decode(dataset.sample(0)["input_ids"][0]).startswith("04 Mar 2021, 00:00<|im_start|>")
    assert build.summary(None, prompt__chat_template=dated).samples_tokenized == 0 and stored() == "2021-03-04"
    build(None)
    assert build.summary(None, prompt__date="2022-01-01").samples_tokenized == 0


@pytest.mark.parametrize("files", [("processor", "legacy", "jinja"), ("processor", "jinja"), ("legacy", "jinja")])
def test_the_template_is_the_one_that_transformers_takes(files, tmp_path):
    from transformers import ProcessorMixin

    (tmp_path / "chat_template.jinja").write_text("jinja")
    (tmp_path / "processor_config.json").write_text('{"chat_template": "processor"}' if "processor" in files else "{}")
    if "legacy" in files:
        (tmp_path / "chat_template.json").write_text('{"chat_template": "legacy"}')
    theirs, _ = ProcessorMixin.get_processor_dict(tmp_path)
    assert Checkpoint("a", tmp_path).chat_template() == theirs["chat_template"] == files[0]
