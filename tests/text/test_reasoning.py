"""Each answer is trained on once, with its reasoning. The model's processor says what each sample's text is."""

import pytest

from tests.support.encoding import trl_templates
from tests.support.media import scene
from tests.support.rows import chat, reasons
from tests.support.strict_text import StrictComparison

MODEL = "qwen3_5"  # Its template keeps only the reasoning after the last question.


def thinking(*texts, **fields):
    """Each answer but "plain" has reasoning."""
    row = chat(*texts, **fields)
    for turn in row["messages"][1::2]:
        turn |= {} if turn["content"] == "plain" else {"reasoning_content": f"why {turn['content']}"}
    return row


def written(answer):
    return f"<think>\nwhy {answer}\n</think>\n\n{answer}<|im_end|>"


def samples_of(dataset, tokenizer):
    """Return the text and the trained text of each sample, by its line and its part."""
    found = {}
    for number, row in enumerate(dataset.samples.to_pylist()):
        ids, labels = (dataset.sample(number)[key][0] for key in ("input_ids", "labels"))
        found[row["line"], row["part"]] = tokenizer.decode(ids), tokenizer.decode(labels[labels >= 0])
    return dict(sorted(found.items()))


def test_an_answer_whose_reasoning_is_dropped_gets_its_own_sample(build, processor):
    scene(64, 64).save(build.folder / "a.png")
    three = thinking("a", "one", "b", "plain", "c", "two", "d", "three")
    last_untrained = thinking("a", "one", "b", "two")
    last_untrained["messages"][3]["train"] = False
    pictured = thinking("<image>a", "one", "<image>b", "two", images=["a.png"] * 2)
    dataset, tokenizer = build([three, last_untrained, pictured], MODEL), processor(MODEL).tokenizer
    samples = samples_of(dataset, tokenizer)
    assert not reasons(dataset)
    assert {key: trained for key, (_, trained) in samples.items()} == {
        **{(1, 0): written("one"), (1, 1): written("two"), (1, 2): f"plain<|im_end|>{written('three')}"},
        **{(2, 0): written("one"), (3, 0): written("one"), (3, 1): written("two")},
    }
    for part, turns in enumerate((2, 6, 8)):
        assert samples[1, part][0] == processor(MODEL).apply_chat_template(three["messages"][:turns], tokenize=False)
    assert [samples[3, part][0].count("<|vision_start|>") for part in range(2)] == [1, 2]
    findings = list(StrictComparison(str(build.out), model=None, recipe_template=False).check(99))
    assert [(each.verdict, "labels" in each.checked) for each in findings] == [("same", True)] * len(samples), findings
    assert len(build([three], MODEL, prompt__train_on="last").samples) == 1


@pytest.mark.parametrize(("name", "samples"), [("qwen3_training", 1), ("gptoss", 2), ("qwen2_5", 0)])
def test_the_template_decides_how_many_samples_a_row_has(name, samples, build, processor):
    rows = [thinking("a", "one", "b", "two"), thinking("a", "one"), chat("a", "plain")]
    dataset = build(rows, MODEL, prompt__chat_template=str(trl_templates() / f"{name}.jinja"))
    trained = [text for (line, _), (_, text) in samples_of(dataset, processor(MODEL).tokenizer).items() if line == 1]
    assert len(trained) == samples and reasons(dataset) == ({} if samples else dict.fromkeys((1, 2), "template_error"))
    assert ["".join(trained).count(text) for text in ("why one", "why two")] == [bool(samples)] * 2


def test_reasoning_between_think_tags_is_kept_too(build, processor):
    row = chat("a", "<think>why one</think>one", "b", "<think>why two</think>two")
    dataset = build([row], MODEL, prompt__chat_template=str(trl_templates() / "qwen3.jinja"))
    samples = samples_of(dataset, processor(MODEL).tokenizer)
    assert [trained for _, trained in samples.values()] == [written("one"), written("two")]


def test_history_may_lose_its_reasoning_and_the_answers_of_a_pair_may_not(build):
    def pair(*rejected):
        return {"chosen": thinking("a", "one", "b", "two")["messages"], "rejected": thinking(*rejected)["messages"]}

    rows = [pair("a", "one", "b", "other"), pair("a", "other", "b", "two")]
    assert reasons(build(rows, MODEL, task="preference")) == {2: "template_error"}
    assert len(build([thinking("a", "one", "b", "two")], MODEL, task="prompt").samples) == 1
