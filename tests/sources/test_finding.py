"""What is given as a manifest may be another kind of file, hold a test split, or be thousands of files."""

import bz2
import gzip
import json
import lzma
import random
import sqlite3
import tarfile
import zipfile
from contextlib import closing

import pyarrow as pa
import pytest

from mmprep.errors import UsageError
from mmprep.sources.discovery.finding import find
from mmprep.sources.reading import read_records
from tests.support.media import chirp, scene, write_sound, write_video
from tests.support.rows import chat, write_rows


def test_a_binary_file_is_refused_as_what_it_is(tmp_path):
    text = write_rows(tmp_path / "rows", [chat("a", "b")]).read_bytes()
    with tarfile.open(tmp_path / "tar", "w:gz") as archive:
        archive.add(tmp_path / "rows", "rows.jsonl")
    for name, member in (("zip", "rows.jsonl"), ("spreadsheet", "[Content_Types].xml")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, text)
    with closing(sqlite3.connect(tmp_path / "SQLite")) as database:
        database.execute("create table t (a)")
    made = {"xz": lzma.compress(text), "bzip2": bz2.compress(text), "zstd": pa.compress(text, "zstd", asbytes=True)}
    made |= {"twice": gzip.compress(gzip.compress(text)), "binary": random.Random(0).randbytes(9000)}
    for name, data in made.items():
        (tmp_path / name).write_bytes(data)
    scene(64, 64).save(tmp_path / "image.jpg")
    write_video(tmp_path / "video.mp4", 2)
    write_sound(tmp_path / "audio.wav", chirp(0.1, 16_000))
    (tmp_path / "rows").unlink()
    for path in tmp_path.iterdir():
        with pytest.raises(UsageError, match=f": it is [^.]*{path.stem}"):
            next(read_records(str(path)))


def test_a_broken_first_line_costs_only_itself(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b'\x01\x02\x00\n{"a": 1}\n')
    assert len(list(read_records(str(path)))) == 2


@pytest.mark.parametrize("words", [1, 9000])
@pytest.mark.parametrize("count", [1, 2])
def test_a_bare_list_of_turns_is_one_row_in_any_file(tmp_path, words, count):
    rows = [chat("Why? " * words, str(number))["messages"] for number in range(count)]
    lines = [json.dumps(row, sort_keys=True) for row in rows]
    files = {"a.jsonl": "\n".join(lines), "lines.json": "\n".join(lines), "array.json": json.dumps(rows)}
    files |= {"array.jsonl": "[" + ",\n".join(lines) + "]", "each.json": "".join(json.dumps(r, indent=1) for r in rows)}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        assert [json.loads(record.text) for record in read_records(str(tmp_path / name))] == rows, name


def find_manifests(names):
    return [manifest.location for name in names for manifest in find(name).manifests]


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return [str(folder / name) for name in names]


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("", ["train-00000-of-00001.parquet", "test-00000-of-00001.parquet"]),
        ("*.parquet", ["train-0.parquet", "validation-0.parquet"]),
        ("", ["coco_train2017_qa.jsonl", "coco_val2017_qa.jsonl.gz"]),
        ("", ["data.json", "Dev.json"]),
        ("**/*.jsonl", ["train/0.jsonl", "test/0.jsonl"]),
    ],
)
def test_held_out_files_are_read_only_if_they_are_named(given, names, tmp_path):
    paths = touch(tmp_path, names)
    with pytest.raises(UsageError, match=f"held-out data \\({names[1]}\\).*such as {paths[0]}"):
        find_manifests([str(tmp_path / given)])
    assert find_manifests(paths) == paths


@pytest.mark.parametrize(
    "names",
    [
        ["train-0.jsonl", "values.jsonl", "devices.jsonl", "latest.jsonl"],
        ["test-0.jsonl", "test-1.jsonl"],
        ["chat.jsonl", "unit_test_writing.jsonl"],
    ],
)
def test_other_names_stay_quiet(names, tmp_path):
    assert sorted(touch(tmp_path, names)) == find_manifests([str(tmp_path)])


def test_many_small_manifests_share_their_work_files(build, tmp_path):
    (folder := tmp_path / "many").mkdir()
    for number in range(500):
        write_rows(folder / f"{number}.jsonl", [chat(f"a{number}", "b"), chat("c", f"d{number}")])
    assert build.summary(manifests=[folder]).samples == 1000
    assert all(len(list((build.out / "work" / stage).iterdir())) <= 2 for stage in ("rows", "plans", "tokens"))
    assert build.summary(manifests=[folder]).rows_read == 0
