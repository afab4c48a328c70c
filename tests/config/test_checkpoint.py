"""A hub model is pinned to a commit, and an adapter is followed to its base model."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from transformers import AutoProcessor, AutoTokenizer

import mmprep
from mmprep.cli import inspecting
from mmprep.config.checkpoint import find_checkpoint
from mmprep.dataset.reader import Reader, open_folder
from mmprep.errors import UsageError
from mmprep.serving.processor import save_processor
from tests.support.building import run, run_json
from tests.support.checkpoints import SMOLVLM, TEMPLATES
from tests.support.rows import chat, write_rows
from tests.support.strict_text import StrictComparison

FIRST, SECOND, THIRD = "a" * 40, "b" * 40, "c" * 40
ROWS = [chat("What is 2 + 2?", "4")]
OTHER_TEMPLATE = "Be brief." + TEMPLATES["qwen3_vl"]


class Hub:
    """The hub's real client reads a cache that the test fills, and is kept off the network."""

    def __init__(self, folder):
        self.folder, self.calls, self._download = folder, 0, huggingface_hub.snapshot_download

    def push(self, name, commit, source, *, branch="main", template=None):
        repository = self.folder / f"models--{name.replace('/', '--')}"
        snapshot = shutil.copytree(source, repository / "snapshots" / commit)
        if template:
            (snapshot / "chat_template.jinja").write_text(template)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit)

    def download(self, name, **options):
        self.calls += 1
        return self._download(name, **options | {"cache_dir": self.folder, "local_files_only": True})


@pytest.fixture
def hub(tmp_path, monkeypatch, checkpoint):
    hub = Hub(tmp_path / "hub")
    hub.push("org/model", FIRST, checkpoint("qwen3_vl"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    return hub


def adapter(folder, base, **more):
    folder.mkdir(exist_ok=True)
    settings = {"peft_type": "LORA", "base_model_name_or_path": base and str(base), "revision": None}
    (folder / "adapter_config.json").write_text(json.dumps(settings | more))
    return str(folder)


def recorded(build):
    return json.loads((build.out / "dataset.json").read_text())["model"]


def test_a_dataset_keeps_to_its_commit_until_another_is_asked_for(build, hub, checkpoint, capsys):
    local = build(ROWS).fingerprint
    assert "revision" not in recorded(build)
    assert build(ROWS, "org/model").fingerprint == local and recorded(build)["revision"] == FIRST
    inspecting.info(str(build.out), version=None, as_json=False, rejects=False, out=None)
    assert f"Revision  {FIRST}" in capsys.readouterr().out

    hub.push("org/model", SECOND, checkpoint("qwen3_vl"), template=OTHER_TEMPLATE)
    calls = hub.calls
    assert build(ROWS, "org/model").fingerprint == build(ROWS, None).fingerprint == local and hub.calls == calls
    shutil.rmtree(build.out / "work/last")
    assert build(ROWS, "org/model").fingerprint == local

    moved = build(ROWS, "org/model", revision="main").fingerprint
    assert moved != local and recorded(build)["revision"] == SECOND
    hub.push("org/model", THIRD, checkpoint("qwen3_vl"), branch="v2", template=OTHER_TEMPLATE)
    assert build(ROWS, "org/model", revision="v2").fingerprint == moved and recorded(build)["revision"] == THIRD
    assert build.last.packs_written == 0


def test_an_earlier_stage_pins_the_later_ones(build, hub, checkpoint):
    hub.push("org/model", SECOND, checkpoint("qwen3_vl"))
    build.summary(ROWS, "org/model", revision=FIRST, until="decode")
    build(ROWS, "org/model")
    assert recorded(build)["revision"] == FIRST


@pytest.mark.slow
def test_verify_and_processor_use_the_pinned_commit(build, hub, checkpoint, tmp_path):
    build(ROWS, "org/model")
    hub.push("org/model", SECOND, checkpoint("qwen3_vl"), template=OTHER_TEMPLATE)
    hub.push("org/copy", SECOND, checkpoint("qwen3_vl"), template=OTHER_TEMPLATE)
    for model, verdict in ((None, "same"), ("org/copy", "differs")):
        (finding,) = StrictComparison(str(build.out), model=model, recipe_template=False).check(1)
        assert finding.verdict == verdict
    assert save_processor(Reader(open_folder(str(build.out))), str(tmp_path / "saved"), model=None).revision == FIRST


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("qwen3_vl", {"revision": "main"}, "is a folder. Remove it"),
        ("org/model", {"revision": "v9"}, "Revision 'v9' of 'org/model' could not be fetched"),
        ("org/model", {"revision": ""}, "Give a branch"),
        (None, {"revision": "main", "task": "clips"}, "needs none"),
    ],
)
def test_a_revision_that_cannot_be_used(build, hub, model, options, words):
    with pytest.raises(UsageError, match=words):
        build(ROWS, model, **options)


@pytest.mark.slow
def test_the_flag_and_the_keyword_with_the_real_hub(build, checkpoint):
    commit = Path(huggingface_hub.hf_hub_download(SMOLVLM, "config.json")).parent.name
    write_rows(build.manifest, ROWS)
    run(*build.command("--revision", commit, model="smolvlm"))
    assert run_json("info", build.out)["revision"] == commit
    assert "is a folder" in run(*build.command("--revision", commit, "--force"), code=2).stderr
    with pytest.raises(UsageError, match="is a folder"):
        mmprep.pack(build.manifest, build.out, model=checkpoint("qwen3_vl"), revision=commit, force=True)


def test_an_adapter_builds_what_its_base_builds(build, hub, checkpoint, tmp_path):
    expected = build(ROWS).fingerprint
    hub.push("org/model", SECOND, checkpoint("qwen3_vl"), branch="v2", template=OTHER_TEMPLATE)
    hub.push("org/lora", THIRD, adapter(tmp_path / "uploaded", "org/model"))
    assert build(ROWS, "org/lora").fingerprint == expected
    about = recorded(build)
    assert (about["revision"], about["base"], about["other_revisions"]) == (THIRD, "org/model", {"org/model": FIRST})

    assert build(ROWS, adapter(tmp_path / "lora", "org/model")).fingerprint == expected
    assert build(ROWS, adapter(tmp_path / "lora", "org/model", revision="v2")).fingerprint != expected
    assert recorded(build)["other_revisions"] == {"org/model@v2": SECOND}
    adapter(tmp_path / "inner", checkpoint("qwen3_vl"))
    assert build(ROWS, adapter(tmp_path / "outer", "../inner")).fingerprint == expected


@pytest.mark.slow
def test_what_was_saved_with_an_adapter_is_used(build, checkpoint, tmp_path, mixed_rows):
    folder, theirs = (
        adapter(tmp_path / "lora", checkpoint("qwen3_vl")),
        AutoProcessor.from_pretrained(checkpoint("qwen3_vl")),
    )
    plain = build(mixed_rows[1:2], folder).samples["image_tokens"][0].as_py()

    theirs.tokenizer.add_tokens(["<|mine|>"])
    theirs.tokenizer.chat_template = OTHER_TEMPLATE
    theirs.tokenizer.save_pretrained(folder)
    theirs.image_processor.size = {"shortest_edge": 1024, "longest_edge": 8192}
    theirs.image_processor.save_pretrained(folder)
    dataset = build([chat("Say <|mine|>", "<|mine|>"), mixed_rows[1]], folder)
    messages = chat("Say <|mine|>", "<|mine|>")["messages"]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    assert text.startswith("Be brief.") and dataset.sample(0)["input_ids"][0].tolist() == tokenizer(text).input_ids
    assert dataset.samples["image_tokens"][1].as_py() <= 8 < plain
    findings = StrictComparison(str(build.out), model=None, recipe_template=False).check(2)
    assert [finding.verdict for finding in findings] == ["same", "same"]


def test_an_adapter_without_a_base(hub, tmp_path, checkpoint):
    for base in (tmp_path / "gone", "org/gone"):
        with pytest.raises(UsageError, match=r"is an adapter of .*gone, which cannot be found"):
            find_checkpoint(adapter(tmp_path / "lora", base))
    with pytest.raises(UsageError, match="names no base model"):
        find_checkpoint(adapter(tmp_path / "lora", None))
    adapter(tmp_path / "other", tmp_path / "lora")
    with pytest.raises(UsageError, match="name each other"):
        find_checkpoint(adapter(tmp_path / "lora", tmp_path / "other"))
    whole = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "whole")
    assert find_checkpoint(adapter(whole, tmp_path / "gone")).folder == whole
