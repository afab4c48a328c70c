import shutil

import pytest

import mmprep
from tests.support.building import run
from tests.support.media import scene, write_video
from tests.support.rows import chat, image_row, video_row, write_rows


def ids(dataset):
    return dataset.samples["id"].to_pylist()


def test_samples_are_the_same_by_their_text_and_their_medias_content(build, tmp_path):
    scene(64, 64, 1).save(tmp_path / "a.png")
    scene(64, 64, 2).save(tmp_path / "b.png")
    shutil.copy(tmp_path / "a.png", tmp_path / "copy.png")
    first = [image_row("a.png", id="a"), image_row("b.png", id="b"), chat("Who?", "A fox.", id="fox")]
    second = [
        image_row("copy.png", id="copy", score=3),
        {"query": "Who?", "response": "A fox.", "id": "other shape"},
        chat("Who?", "A dog.", id="dog"),
        chat("Who?", "A fox.", id="third fox"),
    ]
    manifests = [write_rows(tmp_path / "first.jsonl", first), write_rows(tmp_path / "second.jsonl", second)]
    assert len(ids(build(None, manifests=manifests))) == 7
    assert (build.last.duplicates, build.last.left_out) == (3, {})
    assert build.last.most_repeated[0] == {"copies": 3, "first": f"{manifests[0]}:3", "second": f"{manifests[1]}:2"}

    # Three of seven go, and neither guard objects.
    summary = build.summary(None, manifests=manifests, rows__duplicates="drop", max_rejects=0.0)
    assert ids(mmprep.PackedDataset(build.out)) == ["a", "b", "fox", "dog"]
    assert (summary.duplicates, summary.left_out, summary.rejected) == (3, {"duplicate": 3}, 0)
    assert "3 duplicate samples" in run("info", build.out).stdout


def test_a_large_video_is_found_under_another_name_and_another_part_of_it_is_no_duplicate(build, tmp_path):
    with open(write_video(tmp_path / "a.mp4", 60), "ab") as file:
        file.write((9 << 20).to_bytes(4) + b"free" + bytes((9 << 20) - 8))
    shutil.copy(tmp_path / "a.mp4", tmp_path / "b.mp4")
    parts = [video_row({"video": "a.mp4", "video_start": at, "video_end": at + 2}, id=f"at {at}") for at in (0, 3)]
    rows = [video_row("a.mp4", id="a"), video_row("b.mp4", id="b"), *parts]
    assert ids(build(rows, "qwen2_5_vl", rows__duplicates="drop")) == ["a", "at 0", "at 3"]


def test_prompts_with_other_ground_truths_are_no_duplicates(build):
    build([{"problem": "Find x.", "answer": answer} for answer in "121"], task="prompt")
    assert build.last.duplicates == 1


@pytest.mark.parametrize(("setting", "held_out"), [("keep", ["v1", "v2", "v3"]), ("drop", ["v1", "v3"])])
def test_a_sample_of_a_validation_source_is_never_trained_on(setting, held_out, build, tmp_path):
    train = [chat("q", "own", id="t1"), chat("q", "shared", id="t2"), chat("q", "shared", id="t3")]
    write_rows(tmp_path / "v.jsonl", [chat("q", text, id=f"v{n}") for n, text in enumerate(["shared"] * 2 + ["x"], 1)])
    (recipe := tmp_path / "recipe.toml").write_text('[[sources]]\npath = "v.jsonl"\nsplit = "validation"')
    assert ids(build(train, recipe=str(recipe), rows__duplicates=setting)) == ["t1"]
    assert ids(mmprep.PackedDataset(build.out, split="validation")) == held_out
    assert build.last.left_out["in_validation"] == 2
    assert "../train.jsonl:2 is also ../v.jsonl:1" in run("info", build.out).stdout


def test_samples_that_differ_only_in_what_the_model_never_sees_are_duplicates(build, tmp_path):
    start = "word " * 300
    build([chat("q", start + ending) for ending in ("end", "another end")], seq_len=128, pack__overlong="right")
    assert build.last.duplicates == 1
    text = " ".join(map(str, range(100)))
    parts = build([{"text": text}, {"text": f"{text} and more"}], task="pretrain", seq_len=64, out=tmp_path / "parts")
    spelled = [tuple(parts.sample(n)["input_ids"][0].tolist()) for n in range(parts.samples.num_rows)]
    assert build.last.duplicates == len(spelled) - len(set(spelled)) > 2
