import pytest

import mmprep
from mmprep.errors import UsageError
from tests.support.building import run
from tests.support.media import scene
from tests.support.rows import chat, image_row, write_rows


def ids(out):
    return mmprep.PackedDataset(out).samples["id"].to_pylist()


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", " \r\n")])
def test_listed_rows_are_left_out_before_their_media_is_read(encoding, ending, build, tmp_path):
    scene(64, 64).save(tmp_path / "a.png")
    rows = [chat("q", "0", id="keep"), image_row("a.png", id="né 1"), image_row("gone.png", id=7), "{", chat("q", "4")]
    rows += [chat("q", "5", id="twice"), chat("q", "6", id="twice"), chat("q", "7", id="#8"), chat("q", "8")]
    entries = [
        "# why",
        "né 1",
        "7",
        "",
        "train.jsonl:4",
        f"{build.manifest}:5",
        "twice",
        "#8",
        "typo",
        "train.jsonl:99",
    ]
    (listed := tmp_path / "bad.txt").write_bytes(ending.join(entries).encode(encoding))
    summary = build.summary(rows, rows__exclude=str(listed), max_rejects=0.0)
    assert ids(build.out) == ["keep", "train.jsonl:9"]
    assert (summary.left_out, summary.rejected, summary.files_probed) == ({"excluded": 7}, 0, 0)
    assert summary.exclude_unmatched == [f"{listed}:9: typo", f"{listed}:10: train.jsonl:99"]
    assert summary.exclude_several == [f"{listed}:7: twice is the id of 2 rows"]

    listed.write_text("")
    summary = build.summary(rows__exclude=str(listed))
    assert (summary.samples, summary.rejected, summary.rows_read, summary.left_out) == (7, 2, 9, {})  # None was kept.


def test_a_name_that_fits_two_manifests_is_refused(build, tmp_path):
    manifests = []
    for folder in "ab":
        (tmp_path / folder).mkdir()
        manifests.append(write_rows(tmp_path / folder / "train.jsonl", [chat("q", folder, id=folder)]))
    (listed := tmp_path / "bad.txt").write_text("train.jsonl:1")
    with pytest.raises(UsageError, match=r"bad.txt:1: train.jsonl:1 fits both .*a/train.jsonl and .*b/train.jsonl"):
        build(None, manifests=manifests, rows__exclude=str(listed))
    listed.write_text("a/train.jsonl:1")
    build(None, manifests=manifests, rows__exclude=str(listed))
    assert ids(build.out) == ["b"]


@pytest.mark.parametrize("content", [None, "a".encode("utf-16")])
def test_a_list_that_cannot_be_read_stops_the_build(content, build, tmp_path):
    if content:
        (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(UsageError, match=r"bad.txt, which cannot be read.*UTF-8"):
        build([chat("q", "a")], rows__exclude=str(tmp_path / "bad.txt"))


@pytest.mark.slow
def test_a_rerun_from_another_folder_reads_the_list_again(build, tmp_path):
    write_rows(build.manifest, [chat("q", name, id=name) for name in "abc"])
    (tmp_path / "bad.txt").write_text("a\nnone\n")
    assert "bad.txt:2: none matches no row" in run(*build.command("--set=rows.exclude=bad.txt"), cwd=tmp_path).stderr
    (tmp_path / "bad.txt").write_text("a\nb\n")
    assert "the list of rows.exclude changed" in run("pack", build.manifest, "--out", build.out).stderr
    assert ids(build.out) == ["c"]


def test_an_entry_that_is_one_rows_place_and_anothers_id_is_refused(build, tmp_path):
    rows = [chat("q", "a", id="train.jsonl:2"), chat("q", "b", id="b")]
    (listed := tmp_path / "bad.txt").write_text("train.jsonl:2")
    with pytest.raises(UsageError, match=f"Write {build.manifest}:2 for the first, or {build.manifest}:1 for"):
        build(rows, rows__exclude=str(listed))
    listed.write_text(f"{build.manifest}:1")
    build(rows, rows__exclude=str(listed))
    assert ids(build.out) == ["b"]


TYPED = """\
a1  # blurry
"a2"
a3,
'a4', a5;a6\t// two more
- a7
["a8", "a9"]
"train.jsonl:10",  # by its line
#a11
a12, really
"""


def test_a_list_is_read_as_people_type_it(build, tmp_path):
    names = [*(f"a{number}" for number in range(1, 13)), "a12, really", "really"]
    (listed := tmp_path / "bad.txt").write_text(TYPED)
    summary = build.summary([chat("q", name, id=name) for name in names], rows__exclude=str(listed))
    assert ids(build.out) == ["a11", "a12", "really"] and not summary.exclude_unmatched


NAMED = [chat("q", "a", id=name) for name in ("clip-0042", "clip-0043", 7, "né", "1-23", "a1", "videos/dog.mp4")]


@pytest.mark.parametrize(
    ("entry", "fix"),
    [
        *((entry, "clip-0042") for entry in ("Clip_0042", "clip-42", "clp-0042", "cilp-0042", "in/clip-0042.mp4")),
        *((entry, "a1") for entry in ("A1", "a1 blurry", "a1#blurry", "id: a1", "a1\u200b", '"a1', "a1.")),
        *((entry, "7") for entry in ("7.0", "007")),
        *((entry, ".*train.jsonl:LINE") for entry in ("train:2", "train.json:2", "train.jsonl: 2", "train.jsonl:2-4")),
        ("ne\u0301", "né"),
        ("dog", "videos/dog.mp4"),
        ("cat.png", "that row's id, pictured"),
    ],
)
def test_an_entry_that_nearly_matches_a_row_stops_the_build(entry, fix, build, tmp_path):
    (listed := tmp_path / "bad.txt").write_text(entry)
    with pytest.raises(UsageError, match=f"bad.txt:1: .* matches no row, but .* Write {fix},"):
        build([*NAMED, image_row("pictures/cat.png", id="pictured")], rows__exclude=str(listed))
    assert not (build.out / "dataset.json").exists()


def test_entries_whose_rows_are_gone_do_not_stop_the_build(build, tmp_path):
    gone = ["clip-0044", "clip-1042", "b1", "8", "12-3", "old.jsonl:7", "train.jsonl:70", "Clip_0043"]
    (listed := tmp_path / "bad.txt").write_text("\n".join([*gone, "clip-0043"]))
    summary = build.summary(NAMED, rows__exclude=str(listed))
    assert summary.published and len(summary.exclude_unmatched) == len(gone)


def test_a_row_that_moves_from_its_listed_line_is_not_trained_on_again(build, tmp_path):
    rows = [chat("q", name, id=name) for name in ("good", "bad")]
    (listed := tmp_path / "bad.txt").write_text("train.jsonl:2")
    build(rows, rows__exclude=str(listed))
    for _ in range(2):
        with pytest.raises(UsageError, match=f"moved to line 3. Write {build.manifest}:3"):
            build([chat("q", "new", id="new"), *rows], rows__exclude=str(listed))
    listed.write_text(f"{build.manifest}:3")
    build(rows__exclude=str(listed))
    assert ids(build.out) == ["new", "good"]
