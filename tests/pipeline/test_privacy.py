"""Marks are planted in pixels, text, metadata, URLs and paths, and every byte of the folder is searched for them."""

import base64
import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import mmprep
from mmprep.dataset.reader import open_folder
from mmprep.pipeline.gc import collect
from tests.support.building import run
from tests.support.marks import GPS_MARK, holders, marked_picture, phone_photo, token_mark
from tests.support.rows import chat, image_row, write_rows

PASSWORD, SIGNATURE, PRIVATE_FOLDER = "hunter2pass", "s1gn3d0ff1c1al", "home-of-alice"
WORDS = "Zebra quartz 90417 violins"


class SignedOnly(SimpleHTTPRequestHandler):
    def do_GET(self):
        return super().do_GET() if self.path.endswith(f"?X-Amz-Signature={SIGNATURE}") else self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def project(make_builder, processor, tmp_path, monkeypatch):
    """A project whose folder has a private name, with rows that hold every kind of mark."""
    monkeypatch.setattr("mmprep.io.secrets.user_cache", lambda: tmp_path / "cache")
    (folder := tmp_path / PRIVATE_FOLDER).mkdir()
    build = make_builder(folder)
    pixels = [marked_picture(folder / f"{number}.png", number) for number in range(10)]
    (folder / "phone.jpg").write_bytes(phone_photo())
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SignedOnly, directory=folder))
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    host = f"127.0.0.1:{server.server_port}"
    signed, with_password = f"http://{host}/9.png?X-Amz-Signature={SIGNATURE}", f"https://bob:{PASSWORD}@{host}/a.png"
    rows = [
        chat("<image>Who is this?", WORDS, images=[str(folder / "0.png")], id="row-of-a-stranger"),
        *(image_row(folder / f"{number}.png") for number in range(1, 9)),
        image_row("phone.jpg"),
        image_row(signed, id=signed, origin={"mirror": with_password, "page": "https://video.example/watch?v=abc"}),
        image_row(with_password),
        image_row(signed.replace("9.png", "gone.png")),
        image_row(folder / "missing.png", note="words of a rejected row"),
        *[chat("Twice?", "Twice.")] * 2,
    ]
    marks = [pixels[0], b"row-of-a-stranger", WORDS.encode(), *token_mark(processor(), WORDS)]
    yield SimpleNamespace(build=build, rows=rows, pixels=pixels, first_rows_marks=marks, folder=folder)
    server.shutdown()


def built(project, rows=None, **settings):
    dataset = project.build(project.rows if rows is None else rows, allow_http=True, **settings)
    run("report", project.build.out)
    return dataset


def test_the_search_finds_each_mark_that_is_there(project):
    built(project)
    for mark in project.first_rows_marks:
        assert holders(project.build.out, mark), mark
    for mark in (GPS_MARK, PASSWORD.encode(), SIGNATURE.encode(), PRIVATE_FOLDER.encode()):
        assert holders(project.folder, mark), mark


def test_a_build_holds_no_secret_no_metadata_and_no_local_path(project):
    shutil.copytree(project.build.checkpoint("qwen3_vl"), model := project.folder / "model")
    (project.folder / "bad.txt").write_text("nobody")
    exclude = str(project.folder / "bad.txt")
    dataset = built(
        project, model=model, decode__store="compact", rows__exclude=exclude, bucket__group_by="source_name"
    )
    out, summary = project.build.out, project.build.last
    for mark in (GPS_MARK, PASSWORD.encode(), SIGNATURE.encode()):
        assert holders(out, mark) == [] and mark.decode() not in repr(summary)
    assert [name for name in holders(out, PRIVATE_FOLDER.encode()) if not name.startswith("work/")] == []

    assert summary.rejected == 3 and "source" in project.build.table("media")["encoding"].to_pylist()
    assert np.array_equal(dataset.media(10)[0].data[0], Image.open(project.folder / "9.png"))
    assert dataset.extras(10)["origin"]["page"] == "https://video.example/watch?v=abc"
    assert "held a secret" in " ".join(summary.assumed)
    assert set(dataset.samples["source"].to_pylist()) == set(dataset.samples["group"].to_pylist()) == {"train.jsonl"}
    assert dataset.rejects["message"][2].as_py().startswith("../missing.png: no such file")
    assert json.loads((out / "dataset.json").read_text())["manifests"] == {"train.jsonl": "../train.jsonl"}


def test_a_rerun_with_signed_urls_reads_no_row_again(project):
    first = built(project)
    assert project.build(allow_http=True).fingerprint == first.fingerprint
    assert (project.build.last.rows_read, project.build.last.packs_written) == (0, 0)
    project.build(allow_http=False)
    assert holders(project.build.out, SIGNATURE.encode()) == []


@pytest.mark.parametrize("how", ["removed", "excluded", "excluded, with inline media"])
def test_gc_leaves_no_byte_of_a_row_that_is_gone(how, project):
    marks, rows, settings = project.first_rows_marks, project.rows, {}
    if "inline" in how:
        for number, row in enumerate(rows[:2]):
            row["images"] = [{"bytes": base64.b64encode((project.folder / f"{number}.png").read_bytes()).decode()}]
        marks = [*marks, (project.folder / "0.png").read_bytes()[-200:-100]]
    built(project)
    assert all(holders(project.build.out, mark) for mark in marks)
    if how == "removed":
        rows = rows[1:]
    else:
        (project.folder / "bad.txt").write_text("train.jsonl:1")
        settings["rows__exclude"] = str(project.folder / "bad.txt")
        marks = [mark for mark in marks if mark != b"row-of-a-stranger"]  # The cache tells the row by its id.
    for night in range(3):
        dataset = project.build([*rows, chat("Night?", str(night))], allow_http=True, **settings)
        collect(open_folder(project.build.out), keep_days=0, dry_run=False)
    assert [holders(project.build.out, mark) for mark in marks] == [[]] * len(marks)
    assert not (project.build.out / "report.html").exists()
    assert np.array_equal(dataset.media(0)[0].data[0], Image.open(project.folder / "1.png"))
    assert project.build(allow_http=True, **settings).fingerprint == dataset.fingerprint
    assert project.build.last.media_decoded == 0

    assert project.build(project.rows, allow_http=True).samples["id"][0].as_py() == "row-of-a-stranger"


def test_reuse_takes_only_the_media_that_it_needs(project, tmp_path):
    built(project)
    for name in ("with work", "without"):
        small = project.build([project.rows[3]], out=tmp_path / name, reuse=str(project.build.out))
        assert project.build.last.media_decoded == 0
        assert [number for number, mark in enumerate(project.pixels) if holders(tmp_path / name, mark)] == [3]
        assert np.array_equal(small.media(0)[0].data[0], Image.open(project.folder / "3.png"))
        shutil.rmtree(project.build.out / "work", ignore_errors=True)


@pytest.mark.parametrize("form", ["dataset", "files"])
def test_an_export_holds_only_its_samples(form, project, tmp_path):
    project.build.out = tmp_path / "elsewhere/shards"  # So even a relative path would name the private folder.
    built(project)
    built(project, project.rows[1:])
    marks = [*project.first_rows_marks, b"words of a rejected row", PRIVATE_FOLDER.encode()]
    assert all(holders(project.build.out, mark) for mark in marks if mark != WORDS.encode() and mark != marks[4])
    run("export", project.build.out, "--out", copy := tmp_path / "copy", "--as", form)
    for mark in (*marks, GPS_MARK, PASSWORD.encode(), SIGNATURE.encode()):
        assert holders(copy, mark) == [], mark


def test_erase_leaves_no_byte_in_any_version_and_no_build_brings_one_back(project):
    built(project)
    built(project, [*project.rows, chat("More?", "More.")])
    run("report", project.build.out, "--out", project.build.out / "january.html")
    run("erase", project.build.out, "row-of-a-stranger", project.folder / "5.png", "--yes")
    marks = [*project.first_rows_marks, project.pixels[5], b"5.png"]
    assert [holders(project.build.out, mark) for mark in marks] == [[]] * len(marks)
    assert holders(project.build.out, project.pixels[4]) and not list(project.build.out.glob("*.html"))

    shutil.copy(project.folder / "5.png", project.folder / "copy.png")
    edited = project.rows[0] | {"score": 1}
    write_rows(project.build.manifest, [*project.rows, edited, image_row("copy.png")])
    project.build(allow_http=True)
    assert project.build.last.left_out == {"erased": 4} and project.build.last.media_decoded == 0
    assert [holders(project.build.out, mark) for mark in marks] == [[]] * len(marks)
    assert mmprep.PackedDataset(project.build.out).samples.num_rows == 11
