"""The manual's examples run. `make docs` checks its links, and generates its reference."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers

from mmprep.codes import LeftOut, Reason, WarningCode
from tests.support.checkpoints import SMOLVLM, tiny_smolvlm
from tests.support.encoders import wan_pipeline
from tests.support.media import chirp, scene, write_sound, write_video

ROOT = Path(__file__).parent.parent
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
NOT_RUN = ("processors.md", "verl.md")  # Their models are not fetched, and verl's command needs GPUs.


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def shell(commands, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(
        ["sh", "-ec", commands], cwd=folder, env=environment, text=True, stderr=subprocess.STDOUT
    )


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo folder, with recordings for the guides to speech, and a tiny Wan under the real one's name."""
    folder = tmp_path_factory.mktemp("demo")
    subprocess.run([sys.executable, ROOT / "examples/make_demo_data.py", folder], check=True)
    write_sound(folder / "a.wav", chirp(5, 16_000))
    (wavs := folder / "LJSpeech-1.1/wavs").mkdir(parents=True)
    texts = [
        "It was printed in 1470.|It was printed in fourteen seventy.",
        *["It was sold here.|It was sold here."] * 2,
    ]
    for number in range(len(texts)):
        write_sound(wavs / f"LJ001-000{number}.wav", chirp(1 + number / 9, 22_050), 22_050)
    (wavs.parent / "metadata.csv").write_text("".join(f"LJ001-000{n}|{text}\n" for n, text in enumerate(texts)))
    wan_pipeline().save_pretrained(folder / "Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [ROOT / "docs/index.md", *GUIDES], ids=lambda page: page.name)
def test_a_guide_opens_with_an_example_that_prints_what_it_says(page, demo, tmp_path):
    opening = text_of(page) if page.name == "index.md" else text_of(page).partition("\n## ")[0]
    steps = re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', opening, re.DOTALL | re.MULTILINE)
    assert "sh" in [language for language, _, _ in steps]
    folder, printed = shutil.copytree(demo, tmp_path / "demo"), ""
    for language, title, text in () if page.name in NOT_RUN else steps:
        if "." in title:  # It is a file's name.
            (folder / title).write_text(text)
        elif language == "sh":
            printed += shell(text, folder)
        elif language == "python":
            printed += python(text, folder)
        else:
            assert [line for line in text.splitlines() if line not in printed] == [], printed


def python(code, folder):
    if "from_pretrained" in code and not re.search(
        "SmolLM2|Wan-AI", code
    ):  # A folder of the model's name is found first, and trains quicker.
        tiny_smolvlm().save_pretrained(folder / SMOLVLM)
        transformers.AutoProcessor.from_pretrained(SMOLVLM).save_pretrained(folder / SMOLVLM)
    return subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True)


@pytest.mark.slow
def test_the_walkthrough_serves_the_model_what_it_was_trained_on(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/make_demo_data.py", tmp_path], check=True)
    pack, look, save_processor = blocks("docs/walkthrough.md", "sh")
    train, serve = blocks("docs/walkthrough.md", "python")
    assert "⟦ The red circle moves left.<end_of_utterance>⟧" in shell(pack + look, tmp_path)

    tiny_smolvlm().save_pretrained(tmp_path / SMOLVLM)  # A folder of that name is found first, and trains quicker.
    subprocess.run([sys.executable, "-c", train], cwd=tmp_path, check=True)
    (tmp_path / SMOLVLM).rename(tmp_path / "untrained")
    shell(save_processor, tmp_path)
    checks = """
import mmprep
dataset = mmprep.PackedDataset("shards/")
sample = dataset.sample(dataset.samples["id"].to_pylist().index("red-circle"))
assert sample["input_ids"][0, sample["labels"][0] < 0][:-1].tolist() == inputs["input_ids"][0].tolist()
assert (sample["pixel_values"] - inputs["pixel_values"]).abs().mean() < 0.01
assert not model.lm_head.weight.equal(type(model).from_pretrained("untrained").lm_head.weight)
"""
    subprocess.run([sys.executable, "-c", serve + checks], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_the_readmes_examples(tmp_path):
    (tmp_path / "manifest.jsonl").write_text(blocks("README.md", "json")[0])
    scene(400, 100).save(tmp_path / "cat.jpg")
    shell(blocks("README.md", "sh")[0], tmp_path)
    assert "<mark> A cat.&lt;end_of_utterance&gt;</mark>" in (tmp_path / "shards/report.html").read_text()

    tiny_smolvlm().save_pretrained(tmp_path / SMOLVLM)  # A folder of that name is found first, and trains quicker.
    check = f"assert not model.lm_head.weight.equal(type(model).from_pretrained({SMOLVLM!r}).lm_head.weight)"
    subprocess.run([sys.executable, "-c", blocks("README.md", "python")[0] + check], cwd=tmp_path, check=True)


def test_every_reason_and_warning_is_in_use():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("mmprep/**/*.py"))
    assert [
        code for code in (*Reason, *LeftOut, *WarningCode) if f"{type(code).__name__}.{code.name}" not in source
    ] == []


def test_the_row_shapes_are_read(build, tmp_path):
    rows = re.findall(r"\| `(\{.*\})` \|", text_of("docs/guides/manifests.md").partition("## Media entries")[0])
    scene(64, 64).save(tmp_path / "a.jpg")
    write_video(tmp_path / "a.mp4", 12)
    assert build(rows).samples.num_rows == len(rows) > 5


def test_the_formats_reader_agrees_with_the_loader(build, mixed_rows, monkeypatch):
    monkeypatch.setattr("mmprep.pipeline.stages.publish_index.SHARD_TOKENS", 300)
    dataset, names = build(mixed_rows * 3, seq_len=600, split__validation=0.1), {}
    assert len(dataset.stored.reader.catalog.parts) > 2
    exec(blocks("docs/reference/format.md", "python")[0], names)
    reader = names["Dataset"](build.out)
    for number in range(dataset.samples.num_rows):
        ids, labels, media = reader.sample(number)
        sample = dataset.sample(number)
        assert [ids.tolist(), labels.tolist()] == [sample[key][0].tolist() for key in ("input_ids", "labels")]
        for ours, item in zip(media, dataset.media(number), strict=True):
            assert np.array_equal(ours["pixels"], item.data)
    for number, batch in enumerate(dataset):
        assert np.concatenate([ids for ids, *_ in reader.pack(number)]).tolist() == batch["input_ids"][0].tolist()


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_from_outside_the_manual_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.is_file()
        headings = re.findall("^#+ (.*)", text_of(target), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
