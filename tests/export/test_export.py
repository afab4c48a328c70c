import json
import shutil

import datasets
import numpy as np
import pytest
from PIL import Image

import mmprep
from mmprep.dataset.reader import Reader, open_folder
from mmprep.errors import DatasetError
from mmprep.export import as_files
from mmprep.export.as_dataset import export_dataset
from mmprep.verify.files import verify
from tests.release import observing
from tests.release.stored import STORED, expected_of, stored_cases
from tests.support import processor_checkpoints
from tests.support.building import run, run_json, samples_by_id
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, psnr, scene, write_sound
from tests.support.rows import chat, image_row


def exported(build, form="files"):
    reader, out = Reader(open_folder(build.out)), build.folder / "copy"
    as_files.export_files(reader, str(out), lambda _: None) if form == "files" else export_dataset(reader, str(out))
    return out


def rows_in(manifest):
    return [json.loads(line) for line in manifest.read_text().splitlines()]


def test_a_copy_is_one_version_and_resumes_a_sampler(build, mixed_rows, tmp_path):
    first = build([*mixed_rows, "{"], seq_len=700, split__validation=0.3)
    before = samples_by_id(build.out)
    build(mixed_rows[:2])
    done = run_json("export", build.out, "--out", copy := tmp_path / "copy", "--version", first.fingerprint[:8])
    sampler = mmprep.PackSampler(first, seed=3)
    next(steps := iter(sampler))
    state, rest = sampler.state_dict(), list(steps)
    shutil.rmtree(build.out)

    assert {path.name for path in copy.iterdir()} == {
        "dataset.json",
        "index",
        "media",
        "packs",
        "tokenizer",
        "versions",
    }
    assert done["bytes"] == sum(path.stat().st_size for path in copy.glob("[imtp]*/*"))
    assert samples_by_id(copy) == before and len(list(copy.glob("versions/*"))) == 1
    resumed = mmprep.PackSampler(dataset := mmprep.PackedDataset(copy))
    resumed.load_state_dict(state)
    assert list(resumed) == rest and dataset.rejects.num_rows == 0
    run("verify", copy)
    assert "is not empty" in run("export", copy, "--out", tmp_path, code=2).stderr


def test_an_export_that_was_cut_off_starts_again(build, mixed_rows, monkeypatch):
    build(mixed_rows)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(as_files.RowMaker, "row", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        exported(build)
    copy = exported(build, "dataset")
    assert samples_by_id(copy) == samples_by_id(build.out) and not list(copy.rglob("*.png"))


@pytest.mark.parametrize("case", stored_cases())
def test_what_the_first_release_stored_is_exported_whole_in_the_current_format(case, tmp_path):
    export_dataset(Reader(open_folder(STORED / "datasets" / case)), str(tmp_path))
    assert json.loads((tmp_path / "dataset.json").read_text())["format_version"] == 3
    assert samples_by_id(tmp_path) == samples_by_id(STORED / "datasets" / case)
    assert not verify(open_folder(tmp_path), lambda _: None).damaged
    orders = {name: order for name, order in expected_of(case)["orders"].items() if not name.startswith("every_rank")}
    assert not list(observing.differences(observing.order_notes(tmp_path), orders))


@pytest.mark.parametrize("case", stored_cases())
def test_each_task_and_family_of_the_first_release_gives_files(case, tmp_path):
    as_files.export_files(Reader(open_folder(STORED / "datasets" / case)), str(tmp_path), lambda _: None)
    dataset, rows = mmprep.PackedDataset(STORED / "datasets" / case), rows_in(tmp_path / "train.jsonl")
    assert [row["id"] for row in rows] == dataset.samples["id"].to_pylist()
    for row in rows:
        text = "".join(turn["content"] for turn in row.get("messages", ()))
        assert all(text.count(f"<{kind}>") == len(row.get(f"{kind}s", ())) for kind in ("image", "video", "audio"))
        assert "<|im_" not in text and "_pad|>" not in text and "<end_of_utterance>" not in text


@pytest.mark.parametrize("model", ["qwen3_vl", "qwen2_5_vl", "smolvlm", "llava_next"])
def test_the_files_hold_the_rows_as_they_were_written(model, build, mixed_rows):
    own = [{"messages": [{"role": "system", "content": "Be brief."}, *chat("Größe?", "日本語 😀")["messages"]]}]
    own.append(chat("First?", "Not this.", "Second?", "This."))
    own[-1]["messages"][1]["loss"] = False
    rows = [*own, *mixed_rows[: 3 if model == "llava_next" else 5]]
    dataset, copy = build(rows, model), exported(build)
    found = rows_in(copy / "train.jsonl")

    def turns(row):
        """Some templates put a line break after an image, or put the images first."""
        plain = ({**turn, "content": turn["content"].replace("<image>", "").split()} for turn in row["messages"])
        return list(plain) if model == "llava_next" else row["messages"]

    assert list(map(turns, found)) == list(map(turns, rows))
    assert json.loads(found[3]["extras"]) == {"score": 0.5}
    if model.startswith("qwen"):
        assert np.array_equal(Image.open(copy / found[3]["images"][0]), dataset.media(3)[0].data[0])
        again = build(None, model, manifests=[copy / "train.jsonl"], out=build.folder / "again")
        for number in range(5):
            assert all(
                np.array_equal(again.sample(number)[key], value) for key, value in dataset.sample(number).items()
            )
        assert psnr(again.media(5)[0].data, dataset.media(5)[0].data) > 40


def test_pairs_prompts_and_documents_build_again_to_the_same_tokens(make_builder, tmp_path):
    scene(256, 256).save(picture := tmp_path / "a.png")
    for task, rows in {
        "preference": [{"prompt": "<image>Is it?", "chosen": "Yes.", "rejected": "No.", "image": str(picture)}],
        "prompt": [chat("<image>How many?", "4", images=[str(picture)]), chat("One?", "1", "Two?", "2")],
        "pretrain": [{"text": "A document. "}, {"text": "See <image> here.", "images": [str(picture)]}],
    }.items():
        build = make_builder()
        build(rows, task=task)
        build(None, task=task, manifests=[exported(build) / "train.jsonl"], out=build.folder / "again")
        assert samples_by_id(build.folder / "again", extras=False) == samples_by_id(build.out, extras=False)


def test_speech_builds_again_to_the_same_tokens_and_sound(build, tmp_path):
    sound = str(write_sound(tmp_path / "a.wav", chirp(2, 16_000)))
    texts = ["Salut, ça va ?", "<|0.00|> Oui.<|1.20|>", "<|nospeech|>"]
    build([{"audio": sound, "text": text, "language": "fr"} for text in texts], WHISPER)
    copy = exported(build)
    assert [row["text"] for row in rows_in(copy / "train.jsonl")] == texts
    build(None, WHISPER, manifests=[copy / "train.jsonl"], out=tmp_path / "again", audio__language="en")
    assert samples_by_id(tmp_path / "again", extras=False) == samples_by_id(build.out, extras=False)


def test_datasets_reads_a_manifest_whose_first_image_comes_late(build, tmp_path, monkeypatch):
    scene(64, 64).save(tmp_path / "a.png")
    build([*(chat(f"Question {n}", "word " * 20) for n in range(40)), image_row("a.png", id="late", score=1)])
    monkeypatch.setattr(as_files, "_TYPED_BYTES", 2000)
    manifest = exported(build) / "train.jsonl"
    table = datasets.load_dataset("json", data_files=str(manifest), chunksize=3000, cache_dir=tmp_path)["train"]
    (late,) = [row for row in table if row["id"] == "late"]
    assert len(table) == 41 and Image.open(manifest.parent / late["images"][0]).size == (256, 256)


@pytest.mark.slow
def test_a_processors_pictures_come_from_their_sources(build, tmp_path):
    scene(640, 480).save(tmp_path / "a.png")
    build([image_row("a.png")], processor_checkpoints.make("gemma3", tmp_path / "model"))
    copy = exported(build)
    (row,) = rows_in(copy / "train.jsonl")
    assert "".join(row["messages"][0]["content"].split()) == "<image>Whatisthis?"
    assert np.array_equal(Image.open(copy / row["images"][0]), scene(640, 480))
    shutil.rmtree(copy)
    scene(640, 480, 1).save(tmp_path / "a.png")
    with pytest.raises(DatasetError, match=r"a\.png has changed"):
        exported(build)
