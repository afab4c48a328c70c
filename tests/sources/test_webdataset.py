"""Shards that `webdataset` and `tarfile` wrote give the rows, and the samples, of a JSONL file with loose media."""

import json
import pickle
import tarfile

import pytest
import webdataset

from mmprep.errors import BuildError, RowError, UsageError
from mmprep.sources.reading import read_records
from tests.support.archives import picture, samples_of, write_loose, write_tar
from tests.support.media import chirp, write_sound, write_video
from tests.support.rows import chat, reasons
from tests.support.strict_text import StrictComparison


def rows_of(path):
    """Return each row's fields, or the reason for which it is rejected."""
    rows = []
    for record in read_records(str(path)):
        try:
            rows.append(record.fields())
        except RowError as error:
            rows.append(error.reason)
    return rows


def write_shard(path, samples):
    with webdataset.TarWriter(str(path)) as writer:
        for sample in samples:
            writer.write(sample)
    return path


@pytest.mark.parametrize(
    ("members", "fields"),
    [
        ({"JPG": b"", "txt": "\ufeffA cat.\n"}, {"image": "v1.0/k.JPG", "text": "A cat."}),
        ({"flac": b"", "json": {"text": "Hi", "id": 7}}, {"audio": "v1.0/k.flac", "text": "Hi", "id": 7}),
        (
            {"mp4": b"", "pickle": b"no pickle", "cls": 3},
            {"video": "v1.0/k.mp4", "pickle": "v1.0/k.pickle", "cls": "3"},
        ),
        ({"10.png": b"", "2.png": b""}, {"images": ["v1.0/k.2.png", "v1.0/k.10.png"]}),
        ({"jpg": b"", "mask.png": b""}, {"image": "v1.0/k.jpg", "mask.png": "v1.0/k.mask.png"}),
        ({"a.jpg": b"", "b.jpg": b""}, {"a.jpg": "v1.0/k.a.jpg", "b.jpg": "v1.0/k.b.jpg"}),
        ({"a.jpg": b"", "b.jpg": b"", "json": {"images": ["b.jpg", "k.a.jpg"]}}, {"images": ["b.jpg", "k.a.jpg"]}),
        ({"jpg": b"", "json": {"image": "old/1.jpg"}}, {"image": "v1.0/k.jpg", "original_image": "old/1.jpg"}),
        ({"txt": "new", "json": {"text": "old"}}, {"text": "new", "original_text": "old"}),
        ({"json": [1], "meta.json": {"a": 1}}, {"json": [1], "meta.json": {"a": 1}}),
    ],
)
def test_every_member_gives_a_field(tmp_path, members, fields):
    path = write_shard(tmp_path / "a.tar", [{"__key__": "v1.0/k", **members}])
    assert rows_of(path) == [{"id": "v1.0/k"} | fields]


def test_the_members_of_a_row_need_not_be_neighbours(tmp_path):
    members = [("./b.txt", b"B"), ("./a.jpg", b""), ("./._a.jpg", b"macOS"), ("./b.jpg", b"")]
    members += [("README", b""), ("./a.txt", (tarfile.LNKTYPE, "./b.txt"))]
    assert rows_of(write_tar(tmp_path / "a.tar", members)) == [
        {"id": "b", "image": "b.jpg", "text": "B"},
        {"id": "a", "image": "a.jpg", "text": "B"},
        {"id": "README", "member": "README"},
    ]


@pytest.mark.parametrize(
    "names", [["22.05"], ["22.05", "22.06", "23.05"], ["22", "22.05"], ["Mr. Fox", "v1.2.final", "v1.2.first"]]
)
def test_pairs_whose_names_have_dots_are_rows(tmp_path, names):
    members = [(f"{name}.{ending}", name.encode()) for ending in ("jpg", "txt") for name in names]
    expected = [{"id": name, "image": f"{name}.jpg", "text": name} for name in names]
    assert rows_of(write_tar(tmp_path / "a.tar", members)) == expected


def test_other_members_go_with_the_dotted_name_that_they_start_with(tmp_path):
    members = [(name, b"1") for name in ("2.5.jpg", "2.5.txt", "2.5.cls", "2.6.jpg", "2.7.txt")]
    assert rows_of(write_tar(tmp_path / "a.tar", members)) == [
        {"id": "2.5", "image": "2.5.jpg", "text": "1", "cls": "1"},
        {"id": "2.6", "image": "2.6.jpg"},
        {"id": "2.7", "text": "1"},
    ]


@pytest.mark.parametrize(
    "endings", [["0.jpg", "0.txt", "1.jpg", "1.txt", "json"], ["source.wav", "source.txt", "target.wav", "target.txt"]]
)
def test_labelled_members_stay_fields_of_one_row(tmp_path, endings):
    samples = [{"__key__": key} | dict.fromkeys(endings, b"{}") for key in "ab"]
    assert [row["id"] for row in rows_of(write_shard(tmp_path / "a.tar", samples))] == ["a", "b"]


def test_old_paths_in_another_order_than_their_members_are_not_guessed_at(tmp_path):
    sample = {"__key__": "k", "1.jpg": b"", "2.jpg": b"", "json": {"images": ["old/2.jpg", "old/1.jpg"]}}
    assert rows_of(write_shard(tmp_path / "a.tar", [sample])) == ["media_ambiguous"]


def test_tars_that_were_joined_are_read_to_the_end(tmp_path):
    parts = [write_tar(tmp_path / "part", [(f"{key}.txt", b"x")]).read_bytes() for key in "ab"]
    (tmp_path / "a.tar").write_bytes(b"".join(parts))
    assert [row["id"] for row in rows_of(tmp_path / "a.tar")] == ["a", "b"]


def test_a_bad_member_costs_its_row(tmp_path):
    members = [("a.json", b"{"), ("b.txt", b"\xff"), ("c.txt", b"1"), ("c.txt", b"2"), ("d.json", b"[" * 9000)]
    rows = rows_of(write_tar(tmp_path / "a.tar", [*members, ("e.txt", b"fine")]))
    assert rows == ["bad_json", "bad_encoding", "media_ambiguous", "row_too_large", {"id": "e", "text": "fine"}]


@pytest.mark.parametrize(("name", "lost"), [("b.jpg", "ab"), ("b.json", "b"), ("b.txt", "bc"), ("c.txt", "c")])
def test_a_damaged_header_costs_the_rows_that_may_lack_its_member(tmp_path, name, lost):
    members = [(f"{key}.{ending}", b"{}") for key in "abc" for ending in ("jpg", "json", "txt")]
    path = write_tar(tmp_path / "a.tar", members)
    path.write_bytes(path.read_bytes().replace(name.encode(), b"?" * len(name)))
    assert [row == "media_damaged" for row in rows_of(path)] == [key in lost for key in "abc"]


def test_a_shard_that_cannot_be_read_whole_is_refused(tmp_path):
    members = [(name, b"x") for name in ("a.jpg", "b.jpg", "c.jpg", "a.txt")]
    with pytest.raises(UsageError, match="gzip -d"):
        rows_of(write_tar(tmp_path / "a.tar.gz", members, "w:gz"))
    data = write_tar(path := tmp_path / "a.tar", members).read_bytes()
    for damaged, message in ((data[:2048], "cut off"), (data.replace(b"c.jpg", b"?????"), "any row may lack")):
        path.write_bytes(damaged)
        with pytest.raises(BuildError, match=message):
            rows_of(path)


@pytest.mark.slow
def test_speech_and_a_transform_read_the_members_in_place(build, tmp_path):
    audio = write_sound(tmp_path / "a.wav", chirp(0.5, 16_000)).read_bytes()
    rows = [{"audio": "a.wav", "text": "HELLO."}]
    expected = samples_of(build(rows, "qwen2_audio", out=tmp_path / "loose"))
    shard = write_shard(tmp_path / "a.tar", [{"__key__": "0", "wav": audio, "txt": "Hello."}])
    (tmp_path / "change.py").write_text("def shout(row):\n    return row | {'text': row['text'].upper()}\n")
    assert (
        samples_of(build(None, "qwen2_audio", manifests=[shard], transform=f"{tmp_path}/change.py:shout")) == expected
    )


@pytest.mark.slow
def test_a_shard_gives_the_samples_of_loose_files(build, tmp_path):
    video, talk = write_video(tmp_path / "a.mp4", 12).read_bytes(), chat("<image><image>Which?", "This.")
    samples = [
        {"__key__": "0", "jpg": picture(0, "JPEG"), "txt": "A cat.", "json": {"caption": "A cat.", "width": 64}},
        {"__key__": "1", "mp4": video, "json": chat("<video>What?", "Bars."), "pickle": pickle.dumps(1)},
        {"__key__": "2", "1.png": picture(1), "2.png": picture(2), "json": talk | {"images": ["x/1.png", "x/2.png"]}},
        {"__key__": "3", "png": b"no picture", "txt": "Broken."},
        {"__key__": "4", "png": picture(3), "mask.png": picture(4), "txt": "Masked."},
    ]
    write_loose(tmp_path, [("0.jpg", samples[0]["jpg"]), ("1.png", picture(1)), ("2.png", picture(2))])
    rows = [{"image": "0.jpg", "text": "A cat."}, samples[1]["json"] | {"video": "a.mp4"}]
    expected = samples_of(build([*rows, talk | {"images": ["1.png", "2.png"]}], out=tmp_path / "loose"))

    manifests = [write_shard(tmp_path / "a.tar", samples)]
    dataset = build(manifests=manifests)
    assert samples_of(dataset) == expected
    assert reasons(dataset) == {4: "media_unreadable", 5: "unused_media"}
    assert "pickle" in json.dumps(dataset.samples["extras"].to_pylist())
    assert not list(build.out.glob("work/inline/*"))
    findings = list(StrictComparison(str(build.out), model=None, recipe_template=False).check(3))
    assert all({"pixels", "frames"} & set(finding.checked) for finding in findings), findings

    done = build.summary(manifests=manifests)
    assert (done.rows_read, done.files_probed, done.media_decoded) == (0, 0, 0)
    samples[0]["jpg"] = picture(9, "JPEG")
    assert samples_of(build(manifests=[write_shard(tmp_path / "a.tar", samples)]))[1] != expected[1]
    assert build.last.media_decoded == 1
