"""Folders of media, with a metadata file or with sidecars; brace ranges; and what a plain folder leaves alone."""

import json
import os

import pytest

import mmprep
from mmprep.errors import RowError, UsageError
from mmprep.io import locations
from mmprep.sources.discovery.finding import find
from mmprep.sources.reading import read_records, slices_of
from tests.support.building import run_json
from tests.support.media import scene
from tests.support.rows import write_rows


@pytest.fixture(params=["disk", "object storage"])
def folder(request, tmp_path):
    if request.param == "disk":
        yield str(tmp_path)
    else:
        yield (location := f"memory://{tmp_path.name}/data")
        locations.filesystem(location).rm(f"memory://{tmp_path.name}", recursive=True)


def put(folder, files):
    for path, content in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        location, data = f"{folder}/{path}", content if isinstance(content, bytes) else content.encode()
        if locations.is_local(location):
            os.makedirs(os.path.dirname(location), exist_ok=True)
            with open(location, "wb") as file:
                file.write(data)
        else:
            locations.filesystem(location).pipe_file(location, data)


def names(folder, name=""):
    return [each.location.rpartition("/")[2] for each in find(f"{folder}/{name}".rstrip("/")).manifests]


def outcomes(folder):
    (manifest,) = find(str(folder)).manifests
    found = []
    for record in read_records(manifest.location):
        try:
            found.append(record.fields())
        except RowError as error:
            found.append(f"{error.reason}: {error}")
    return found


def test_sidecars(folder):
    put(
        folder,
        {"a.MP4": "", "a.txt": "\ufeff007\r\nsecond line\n", "deep/er/b.v2.jpg": "", "deep/er/b.v2.caption": "B"},
    )
    put(folder, {"c.wav": "", "c.json": '{\n "caption": "C", "audio": "c.wav"\n}', "d.png": "", "d.png.txt": "D"})
    put(folder, {"e.png": "", "e.txt": "E", "e.json": '{"id": 5, "score": 1}', "settings.toml": "", "README.txt": ""})
    put(folder, {"._a.MP4": "", ".cache/x.png": "", "config.json": '{"rank": 4}'})
    assert outcomes(folder) == [
        {"id": "a", "video": "a.MP4", "text": "007\nsecond line"},
        {"id": "c", "audio": "c.wav", "caption": "C"},
        {"id": "d.png", "image": "d.png", "text": "D"},
        {"id": "deep/er/b.v2", "image": "deep/er/b.v2.jpg", "text": "B"},
        {"id": 5, "image": "e.png", "text": "E", "score": 1},
    ]
    assert "left out: README.txt, config.json, settings.toml" in find(folder).notes[0]


@pytest.mark.parametrize(
    ("files", "outcome"),
    [
        ({"b.png": ""}, "no_caption: b.png has no sidecar"),
        ({"b.txt": "B"}, "media_missing: b.txt has no image"),
        ({"b.png": "", "b.mp4": "", "b.txt": "B"}, "bad_media_entry: b.txt may be about b.mp4 or b.png"),
        ({"b.png": "", "b.txt": "B", "b.caption": "C"}, "bad_field: b.caption and b.txt give different texts"),
        ({"b.png": "", "b.txt": b"caf\xe9"}, "bad_encoding: b.txt is not UTF-8"),
        ({"b.png": "", "b.json": '{"a": '}, "bad_json: b.json: not valid JSON"),
        ({"b.png": "", "b.json": '{"image": "c.png"}'}, 'bad_media_entry: "image" in b.json is not just b.png'),
    ],
)
def test_a_faulty_pair_costs_its_row(tmp_path, files, outcome):
    put(tmp_path, {"a.png": "", "a.txt": "A"} | files)
    sound, faulty = outcomes(tmp_path)
    assert sound["text"] == "A" and faulty.startswith(outcome)


def test_a_changed_sidecar_changes_its_slice_alone(tmp_path):
    put(tmp_path, {"a.png": "", "a.txt": "A", "b.png": "", "b.txt": "B"})
    (tmp_path / "loop").symlink_to(tmp_path)
    os.utime(tmp_path / "b.txt", (0, 0))
    before = [piece.slice.digest for piece in slices_of(str(tmp_path), 1)]
    put(tmp_path, {"b.txt": "C"})
    after = [piece.slice.digest for piece in slices_of(str(tmp_path), 1)]
    assert [one == other for one, other in zip(before, after, strict=True)] == [True, False]


@pytest.mark.parametrize("listed_by", ["a.txt", "metadata.jsonl"])
def test_folders_of_splits(folder, listed_by):
    for split in ("train", "val", "test"):
        put(folder, {f"{split}/a.png": "", f"{split}/{listed_by}": '{"file_name": "a.png", "text": "A"}'})
    found = find(folder)
    expected = [("train", f"{folder}/train"), ("validation", f"{folder}/val")]
    assert [(each.split, each.media_folder) for each in found.manifests] == expected
    assert "'test' is left out" in found.notes[0]


def test_one_metadata_file_for_several_splits_is_read_only_if_it_is_named(folder):
    put(folder, {"train/a.png": "", "test/b.png": "", "metadata.csv": "file_name,text\ntrain/a.png,A\ntest/b.png,B"})
    with pytest.raises(UsageError, match="the rows for test/ would be trained on"):
        find(folder)
    assert names(folder, "metadata.csv") == ["metadata.csv"]


def test_held_out_sidecars_among_others_are_refused(folder):
    put(folder, ["test_1.png", "test_1.txt", "cats/a.png", "cats/a.txt"])
    assert len(outcomes(folder)) == 2
    put(folder, ["cats/test/b.png", "cats/test/b.txt"])
    with pytest.raises(UsageError, match="held-out data"):
        find(folder)


def test_media_alone_is_refused_with_a_fix(folder):
    put(folder, ["cats/a.png"])
    with pytest.raises(UsageError, match=r"such as cats/a.png, but no text"):
        find(folder)


def test_a_folder_with_manifests_gives_those_alone(folder):
    put(folder, ["b.jsonl", "scores.csv", "images.tar", "x.arrow", "a.png", "a.txt", "data/train-0.parquet"])
    put(folder, {"a2.json": "[]", "train/metadata.jsonl": ""})
    assert names(folder) == ["a2.json", "b.jsonl"]
    assert "not from images.tar, scores.csv, x.arrow and 1 more" in find(folder).notes[0]


def test_a_folder_gives_files_of_one_kind(folder):
    put(folder, {"0.tar": "", "1.tar": "", "0_stats.json": '{"count": 1}'})
    assert names(folder) == ["0.tar", "1.tar"]
    put(folder, ["labels.csv"])
    with pytest.raises(UsageError, match="several kinds"):
        find(folder)
    put(folder, ["metadata.csv"])
    assert names(folder) == ["metadata.csv"]


def test_a_folder_that_is_named_like_a_manifest_is_not_passed_over(tmp_path):
    put(tmp_path, ["a.jsonl", "spark.parquet/part-0.parquet"])
    assert names(tmp_path, "*") == ["a.jsonl", "part-0.parquet"]
    with pytest.raises(UsageError, match="is a folder"):
        list(read_records(find(str(tmp_path)).manifests[1].location))


def test_json_files_that_name_their_media_stay_manifests(folder):
    put(folder, {"a.png": "", "a.json": json.dumps({"image": "a.png", "question": "Q", "answer": "A"}, indent=1)})
    assert names(folder) == ["a.json"]


def test_brace_ranges(folder):
    put(folder, ["part-08.jsonl", "part-09.jsonl", "part-10.jsonl", "test.jsonl", "{1..2}.jsonl"])
    assert names(folder, "part-{10..08}.jsonl") == ["part-10.jsonl", "part-09.jsonl", "part-08.jsonl"]
    assert names(folder, "{part-08,test}.jsonl") == ["part-08.jsonl", "test.jsonl"]
    assert names(folder, "{1..2}.jsonl") == ["{1..2}.jsonl"]
    with pytest.raises(UsageError, match=r"part-11.jsonl, which cannot be found"):
        names(folder, "part-{08..11}.jsonl")
    with pytest.raises(UsageError, match="over 1,000,000 files"):
        names(folder, "part-{0..99999999999}.jsonl")


@pytest.mark.slow
def test_a_file_name_is_never_taken_for_another_file(build, tmp_path, monkeypatch):
    for name in ("set", "elsewhere"):
        (tmp_path / name).mkdir()
    scene(64, 64, 1).save(tmp_path / "set/a.png")
    rows = [{"file_name": "a.png", "text": "A"}, {"file_name": "b.png", "text": "B"}]
    rows += [{"file_names": ["a.png"], "text": "C"}, {"image_file_name": "a.png", "text": "D"}]
    write_rows(tmp_path / "set/metadata.jsonl", rows)
    for name in ("a.png", "b.png"):
        scene(64, 64, 2).save(tmp_path / "elsewhere" / name)
    monkeypatch.chdir(tmp_path / "elsewhere")
    options = {"manifests": [tmp_path / "set"], "media_roots": (str(tmp_path / "elsewhere"),)}
    summary = build.summary(**options)
    assert (summary.samples, summary.rejects) == (3, {"media_missing": 1})
    assert build.table("media")["path"].to_pylist() == [str(tmp_path / "set/a.png")]

    (tmp_path / "set/a.png").unlink()  # Now it is a manifest like any other, and a note says so.
    assert "do not lie beside it" in find(str(tmp_path / "set")).notes[0]
    assert build.summary(**options).samples == 4


@pytest.mark.slow
def test_sidecars_are_built_verified_and_read_again_when_they_change(build, processor, tmp_path):
    put(folder := tmp_path / "lora", {"a.txt": "A fox.", "b.txt": "A hen.", "c.txt": "Lost."})
    for number, name in enumerate("ab"):
        scene(64, 64, number).save(folder / f"{name}.png")
    summary = build.summary(manifests=[folder])
    assert (summary.samples, summary.rejects) == (2, {"media_missing": 1})
    checked = run_json("verify", build.out, "--reference", 2)
    assert [finding["verdict"] for finding in checked["reference"]] == ["same", "same"]
    assert build.summary(manifests=[folder]).rows_read == 0
    put(folder, {"b.txt": "A cow."})
    build.summary(manifests=[folder])
    assert "A cow." in processor().tokenizer.decode(mmprep.PackedDataset(build.out)[0]["input_ids"][0])
