"""The manual's examples run, and its tables are whole."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mmprep.codes import LeftOut, Reason, WarningCode
from mmprep.config.loading import known_keys
from tests.support.checkpoints import SMOLVLM, tiny_smolvlm
from tests.support.media import scene, write_video

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def first_cells(page):
    """Return the names in the first column of a page's tables."""
    cells = re.findall(r"^\| (.*?) \|", text_of(page), re.MULTILINE)
    return {name for cell in cells for name in re.findall("`(.*?)`", cell)}


def shell(commands, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(["sh", "-ec", commands], cwd=folder, env=environment, text=True)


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


def test_every_recipe_key_is_documented():
    assert first_cells("docs/recipes.md") == {*known_keys(), "fields", "clips.table"}


def test_the_tables_of_reasons_and_warnings_are_the_registry():
    rows = re.findall(r"^\| `(\w+)` \| (.*) \|$", text_of("docs/rejects.md"), re.MULTILINE)
    assert rows == [(code, code.meaning) for code in (*Reason, *LeftOut, *WarningCode)]


def test_every_reason_and_warning_is_in_use():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("mmprep/**/*.py"))
    assert [
        code for code in (*Reason, *LeftOut, *WarningCode) if f"{type(code).__name__}.{code.name}" not in source
    ] == []


def test_the_row_shapes_are_read(build, tmp_path):
    rows = re.findall(r"\| `(\{.*\})` \|", text_of("docs/manifests.md").partition("## Media entries")[0])
    scene(64, 64).save(tmp_path / "a.jpg")
    write_video(tmp_path / "a.mp4", 12)
    assert build(rows).samples.num_rows == len(rows) > 5


def test_the_formats_reader_agrees_with_the_loader(build, mixed_rows):
    dataset, names = build(mixed_rows), {}
    exec(blocks("docs/format.md", "python")[0], names)
    for number in range(len(mixed_rows)):
        ids, labels, media = names["read_sample"](build.out, number)
        sample = dataset.sample(number)
        assert [ids.tolist(), labels.tolist()] == [sample[key][0].tolist() for key in ("input_ids", "labels")]
        assert all(np.array_equal(ours, item.data) for ours, item in zip(media, dataset.media(number), strict=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.is_file()
        headings = re.findall("^#+ (.*)", text_of(target), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
