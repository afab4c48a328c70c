"""A pair's sides equal the processor's conversations, and a batch gives each the log-probability that it has alone."""

import json

import pytest
import torch

import mmprep
from tests.support import reference
from tests.support.building import run
from tests.support.rows import chat, reasons

pytestmark = pytest.mark.slow


def as_pair(row):
    return row | {"rejected_response": "No, and here is a longer answer."}


def rejected_side(row):
    return row | {"messages": [*row["messages"][:-1], {"role": "assistant", "content": row["rejected_response"]}]}


def without_labels(batch):
    return {key: value for key, value in batch.items() if key != "labels"}


@pytest.mark.parametrize("layout", ["packed", "padded"])
@torch.no_grad()
def test_pairs_with_media(layout, build, mixed_rows, processor, model):
    rows = list(map(as_pair, mixed_rows))
    dataset = build([*rows, chat("Q", "Same.", rejected_response=" Same.")], task="preference", pack__layout=layout)
    assert reasons(dataset) == {6: "equal_answers"} and build.last.media_decoded == 4
    network, alone = model(), []
    for number, row in enumerate(rows):
        for side, source in zip(dataset.pair(number), (row, rejected_side(row)), strict=True):
            reference.assert_same_inputs(side, reference.qwen_inputs(processor(), source)[0], std=0.5)
            trained = reference.trained_texts(processor().tokenizer, side["labels"])
            assert trained == [source["messages"][-1]["content"] + "<|im_end|>\n"]
            alone.append(-network(**side).loss * (side["labels"] >= 0).sum())
    alone = torch.stack(alone).view(-1, 2)
    assert len(dataset) < len(rows)
    for pack in range(len(dataset)):
        batch = dataset[pack]
        together = mmprep.sequence_log_probs(network(**without_labels(batch)).logits, batch)
        assert torch.allclose(together, alone[dataset.pack_samples(pack)].T.flatten(), atol=1e-3)
        assert batch["input_ids"].numel() <= 8192
    assert "── rejected ──" in run("show", build.out, 3).stdout


@torch.no_grad()
def test_dummies_and_padding_give_no_log_probability(build, mixed_rows, model):
    plain = build(list(map(as_pair, mixed_rows[:2])), task="preference", pack__max_samples=1)
    filled, pack = mmprep.PackedDataset(build.out, dummy_media=True, pad_to=300), plain.samples["pack"][0].as_py()
    assert "pixel_values" in filled[pack] and "pixel_values" not in plain[pack]
    one, other = (
        mmprep.sequence_log_probs(model()(**without_labels(each[pack])).logits, each[pack]) for each in (plain, filled)
    )
    assert one.shape == (2,) and torch.allclose(one, other, atol=1e-3)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_pair_is_cut_as_a_whole(side, build):
    words = "one two three four five six seven eight nine ten "
    long = chat(words * 4, "Yes.", rejected_response="No, not at all.")
    late = chat("Q", words * 5 + "Yes.", rejected_response=words * 5 + "No.")
    rows = [long if side == "left" else chat("Q", "Yes.", rejected_response=words * 9), late]
    whole = build(rows, task="preference").pair(0)
    dataset = build(rows, task="preference", seq_len=70, pack__overlong=side)
    assert reasons(dataset) == {2: "overlong" if side == "left" else "equal_answers"}
    lengths = [each["input_ids"].shape[1] for each in dataset.pair(0)]
    assert 69 <= sum(lengths) <= 70
    for before, after, length in zip(whole, dataset.pair(0), lengths, strict=True):
        kept = slice(-length, None) if side == "left" else slice(length)
        assert torch.equal(after["input_ids"], before["input_ids"][:, kept])
    if side == "left":
        assert whole[0]["input_ids"].shape[1] - lengths[0] == whole[1]["input_ids"].shape[1] - lengths[1]


@pytest.mark.parametrize("name", ["dpo_en_demo.json", "v1_dpo_demo.jsonl"])
def test_published_files_pack_unedited(name, corpus, build):
    path = corpus.parent / "published" / name
    text = path.read_text(encoding="utf-8")
    count = len(json.loads(text) if name.endswith(".json") else text.splitlines())
    dataset = build(manifests=[path], recipe="preference", max_rejects=None)
    assert (dataset.samples.num_rows, reasons(dataset)) == (count, {})
