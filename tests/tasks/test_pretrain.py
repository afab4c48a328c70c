"""A document's parts, joined, are what the model's own tokenizer or processor makes of the whole."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tokenizers.processors import TemplateProcessing

import mmprep
from mmprep.errors import UsageError
from tests.support import processor_checkpoints, reference
from tests.support.building import run
from tests.support.checkpoints import VOCABULARY
from tests.support.media import scene
from tests.support.rows import reasons, write_rows
from tests.support.strict_text import StrictComparison
from tests.support.text_models import tiny_config

pytestmark = pytest.mark.slow

END = "<|endoftext|>"
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
WORDS = "It was a bright cold day in April, and 13 clocks were striking.\n"


def documents(dataset):
    """Return the samples of each line of the manifest, in the order of their parts."""
    found = {}
    for number, row in sorted(enumerate(dataset.samples.to_pylist()), key=lambda each: each[1]["part"]):
        found.setdefault(row["line"], []).append(dataset.sample(number))
    return found


def joined(parts, key="input_ids"):
    return torch.cat([part[key][0] for part in parts]).tolist()


def assert_verified(build):
    findings = list(StrictComparison(str(build.out), model=None, recipe_template=False).check(12))
    assert all(each.verdict in ("same", "on purpose") and "labels" in each.checked for each in findings), findings


def save_base_model(folder, model_type):
    """Its tokenizer has no chat template, and puts a BOS token first."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(VOCABULARY, eos_token=END)
    tokenizer.chat_template = None
    bos = tokenizer.bos_token, tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    tokenizer.save_pretrained(folder)
    tiny_config(model_type, len(tokenizer)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    return save_base_model(tmp_path_factory.mktemp("base"), "llama")


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    paths = [str(tmp_path_factory.mktemp("pictures") / "a.png") for _ in range(2)]
    for path, size in zip(paths, [(256, 256), (256, 320)], strict=True):
        scene(*size).save(path)
    return paths


PIECE = st.one_of(st.text(max_size=30), st.sampled_from([WORDS, WORDS * 9, " ", "\n\n"]), st.integers(0, 1))


@settings(max_examples=6)
@given(st.lists(st.lists(PIECE, max_size=9), min_size=12, max_size=12), st.integers(82, 200))
def test_parts_joined_are_the_whole(make_builder, processor, pictures, drawn, seq_len):
    drawn = [[*pieces[:3], "Text.", *pieces[3:]] for pieces in drawn]
    texts = ["".join(piece if isinstance(piece, str) else "<image>" for piece in pieces) for pieces in drawn]
    files = [[pictures[piece] for piece in pieces if isinstance(piece, int)] for pieces in drawn]
    rows = [{"text": text, "images": own} for text, own in zip(texts, files, strict=True)]
    dataset = make_builder()(rows, task="pretrain", seq_len=seq_len)
    assert all(reason == "nothing_to_train" and files[line - 1] for line, reason in reasons(dataset).items())
    opening, pad, closing = processor().tokenizer(IMAGE).input_ids
    for line, parts in documents(dataset).items():
        images = list(map(Image.open, files[line - 1])) or None
        whole = processor()(text=texts[line - 1].replace("<image>", IMAGE) + END, images=images)
        assert joined(parts) == whole["input_ids"][0] or line in reasons(dataset)
        for part in parts:
            ids = part["input_ids"][0].tolist()
            assert len(ids) <= seq_len
            assert ids.count(opening) == ids.count(closing) == len(part.get("image_grid_thw", ()))
            labels = [-100 if token in (opening, pad, closing) else token for token in ids]
            assert part["labels"][0].tolist() == [-100, *labels[1:]] and max(labels[1:]) >= 0


def test_every_pack_has_a_trained_token(build, pictures, processor, model):
    """A picture takes 66 tokens, so no two share a part. Only the middle one of three can have no text beside it."""
    rows = [{"text": f"{WORDS}{'<image>' * count}{WORDS}", "images": pictures[:1] * count} for count in (2, 3)]
    dataset = build(rows, task="pretrain", seq_len=72)
    assert dataset.rejects.select(["line", "reason"]).to_pylist() == [{"line": 2, "reason": "nothing_to_train"}]
    whole = processor()(text=WORDS + IMAGE * 2 + WORDS + END, images=[Image.open(pictures[0])] * 2)
    assert joined(documents(dataset)[1]) == whole["input_ids"][0]
    tiny = model()
    assert all(tiny(**dataset[pack]).loss.isfinite() for pack in range(len(dataset)))


def test_interleaved_documents(build, mixed_rows, pictures, model, checkpoint, monkeypatch):
    shutil.copytree(checkpoint("qwen3_vl"), base := build.folder / "base")
    (base / "chat_template.jinja").unlink()
    rows = [
        {"texts": [WORDS * 6, None, WORDS * 6, None], "images": [None, pictures[0], None, pictures[1]]},
        {"messages": [{"role": "assistant", "content": f"{WORDS * 9}<video>Bars."}], "videos": mixed_rows[3]["videos"]},
        {"text": f"It ends with {END} or <|im_end|>, and shows {IMAGE}."},
        {"text": "Short."},
    ]
    dataset = build(rows, base, task="pretrain", seq_len=160, prompt__plain_tags=[IMAGE])
    assert not reasons(dataset) and len(dataset) < dataset.samples.num_rows
    reference.assert_packs_equal_samples_alone(model(), dataset)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    as_text = tokenizer(rows[2]["text"], split_special_tokens=True).input_ids
    assert joined(documents(dataset)[3]) == [*as_text, tokenizer.convert_tokens_to_ids(END)]
    assert_verified(build)
    assert "starts at token" in run("show", build.out, 1).stdout
    monkeypatch.setattr("mmprep.verify.documents.end_of_document", lambda *_: "<|im_end|>")
    findings = StrictComparison(str(build.out), model=None, recipe_template=False).check(2)
    assert {each.verdict for each in findings} == {"differs"}

    dry = build.summary(rows, base, task="pretrain", seq_len=160, prompt__plain_tags=[IMAGE], dry_run=True)
    assert (dry.rows, dry.samples, dry.packs) == (len(rows), dataset.samples.num_rows, len(dataset))

    small = build(rows, base, task="pretrain", seq_len=70)  # The larger picture fits no pack.
    assert {"line": 1, "reason": "overlong"} in small.rejects.select(["line", "reason"]).to_pylist()
    assert build.last.media_decoded == 0


def test_packs_are_full_and_a_document_stays_in_one_split(build, base_model):
    lengths = np.random.default_rng(0).lognormal(7.5, 1.2, 2000).astype(int)
    rows = [{"text": f"{number} {(WORDS * (length // 60 + 1))[:length]}"} for number, length in enumerate(lengths)]
    train = build(rows, base_model, task="pretrain", seq_len=2048, split__validation=0.05)
    assert build.last.fill >= 0.995 and build.last.samples > len(rows) == build.last.rows
    held_out = mmprep.PackedDataset(build.out, split="validation")
    assert set(train.samples["line"].to_pylist()).isdisjoint(held_out.samples["line"].to_pylist())


def test_a_long_document_of_a_base_model(build, base_model):
    text = "".join(f"{number**3} {WORDS}" for number in range(5000))
    write_rows(build.folder / "corpus.jsonl", [{"text": text}, {"text": "Short."}])
    entry = {"corpus": {"file_name": "corpus.jsonl", "columns": {"prompt": "text"}}}
    (info := build.folder / "dataset_info.json").write_text(json.dumps(entry))
    (recipe := build.folder / "recipe.toml").write_text(
        f'task = "pretrain"\n[[sources]]\nname = "corpus"\npath = "{info}"\n'
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_model)
    for seq_len in (4096, 1000):
        run("pack", "--recipe", recipe, "--model", base_model, "--out", build.out, "--seq-len", seq_len, "--force")
        parts = documents(mmprep.PackedDataset(build.out))[1]
        assert joined(parts) == tokenizer(text + END).input_ids and joined(parts)[0] == tokenizer.bos_token_id
        assert {part["input_ids"].shape[1] for part in parts[:-1]} == {seq_len}
    with pytest.raises(UsageError, match="task=pretrain"):
        build([{"text": "A"}], base_model)


def test_a_text_model_with_no_family_and_no_template(build):
    folder = save_base_model(build.folder / "gpt2", "gpt2")
    dataset = build([{"text": WORDS * 9}], folder, task="pretrain", seq_len=64)
    assert (
        joined(documents(dataset)[1]) == transformers.AutoTokenizer.from_pretrained(folder)(WORDS * 9 + END).input_ids
    )


@pytest.mark.parametrize("name", ["smolvlm", "gemma3"])
def test_other_families(name, build, pictures):
    if name != "smolvlm":
        processor_checkpoints.make(name, name := build.folder / name)
    rows = [{"text": f"{WORDS * 70}<image>\nOne.<image>{WORDS * 9}", "images": pictures}]
    dataset = build(rows, name, task="pretrain", seq_len=1200)
    assert not reasons(dataset) and dataset.samples.num_rows > 1
    assert_verified(build)
