"""The driver opens no plain text manifest to read it, nobody opens an unchanged one, and no change is missed."""

import gzip
import json
import os
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmprep.errors import BuildError
from mmprep.io.signatures import Signature, wait_for_next_tick
from mmprep.pipeline.stages import read_slices
from mmprep.pipeline.stages.read_slices import Slicer
from mmprep.sources import reading


def rows(count, letter="a"):
    return [{"id": f"{letter}{number}", "question": "Why?", "answer": f"So {number}."} for number in range(count)]


def write(path, rows):
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(lines.encode()))
    elif path.suffix == ".csv":
        path.write_text("".join(",".join(cells) + "\n" for cells in [rows[0], *(row.values() for row in rows)]))
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else lines)
    return path


def ids(dataset):
    return dataset.samples["id"].to_pylist()


@pytest.fixture
def readers(build, monkeypatch):
    """Make slices of four rows, and list who cuts a manifest: "driver" or "worker"."""
    found, stream, run = [], reading.slices_of, build.executor.run

    def streaming(*arguments, **options):
        found.append("driver")
        return stream(*arguments, **options)

    def running(jobs):
        for job, result in run(jobs):
            found.extend(["worker"] * (job.function is read_slices._cut and result is not None))
            yield job, result

    monkeypatch.setattr("mmprep.pipeline.stages.read.SLICE_ROWS", 4)
    monkeypatch.setattr(read_slices, "slices_of", streaming)
    monkeypatch.setattr(build.executor, "run", running)
    return found


SLOW_SUFFIXES = [pytest.param(suffix, marks=pytest.mark.slow) for suffix in ("json", "csv", "parquet")]


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", *SLOW_SUFFIXES])
def test_a_manifest_is_cut_once_for_each_change(suffix, build, readers, tmp_path):
    path, cutter = tmp_path / f"a.{suffix}", "driver" if suffix in ("jsonl.gz", "parquet") else "worker"
    first = build(manifests=[write(path, rows(10))]).fingerprint
    assert (readers, build.last.rows_read) == ([cutter], 10)
    assert build(manifests=[path]).fingerprint == first
    assert (readers, build.last.rows_read) == ([cutter], 0)

    assert ids(build(manifests=[write(path, rows(13))])) == [row["id"] for row in rows(13)]
    assert readers == [cutter] * 2 and (build.last.rows_read == 5 or suffix == "parquet")
    assert len(list(build.out.glob("work/slices/*"))) == 1

    readers.clear()
    sorted(build.out.glob("work/rows/*"))[1].unlink()
    assert ids(build(manifests=[path])) == [row["id"] for row in rows(13)]
    assert readers == ["driver"] * (cutter == "driver") and 0 < build.last.rows_read < 8


@pytest.mark.parametrize("how", ["in place", "by a rename"])
def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(how, build, tmp_path):
    build(manifests=[path := write(tmp_path / "a.jsonl", rows(3))])
    before = path.stat()
    edited = write(path if how == "in place" else tmp_path / "new.jsonl", rows(3, "b"))
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    edited.replace(path)
    assert path.stat().st_size == before.st_size and ids(build(manifests=[path])) == ["b0", "b1", "b2"]


@pytest.mark.parametrize(("nanoseconds", "tick"), [(123, 0.016), (0, 2)])
def test_reading_waits_until_a_write_would_show(nanoseconds, tick, monkeypatch):
    slept, now = [], int(time.time()) * 10**9 + nanoseconds
    monkeypatch.setattr(time, "sleep", slept.append)
    wait_for_next_tick([Signature(b"old", 1, 5, 5), Signature(b"s3://object", 1, "etag")])
    assert not slept
    wait_for_next_tick([Signature(b"new", 1, now, now)])
    assert tick <= sum(slept) < 2 * tick


def after_cutting(monkeypatch, change):
    cut = Slicer._cut_in_workers
    changes = [change]

    def cut_and_change(self, manifests):
        cut(self, manifests)
        while changes:
            changes.pop()()

    monkeypatch.setattr(Slicer, "_cut_in_workers", cut_and_change)


@pytest.mark.parametrize(("count", "letter"), [(3, "a"), (20, "a"), (10, "b")])
def test_a_write_after_the_cutting_stops_the_build(count, letter, build, readers, tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", rows(10))
    after_cutting(monkeypatch, lambda: write(path, rows(count, letter)))
    with pytest.raises(BuildError, match="changed while it was read"):
        build(manifests=[path])
    assert ids(build(manifests=[path])) == [row["id"] for row in rows(count, letter)]


@pytest.mark.parametrize("how", ["by a rename", "with its time put back"])
def test_a_manifest_that_is_replaced_after_the_cutting_is_read_whole(how, build, readers, tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", rows(10))
    new, before = [*rows(8), *rows(2, "b")], path.stat()
    new[0]["id"] = "c0"
    new[8]["answer"], new[9]["answer"] = "So 8.", "So 9."

    def change():
        written = write(tmp_path / "new.jsonl" if how == "by a rename" else path, new)
        os.utime(written, ns=(before.st_atime_ns, before.st_mtime_ns))
        written.replace(path)

    after_cutting(monkeypatch, change)
    assert ids(build(manifests=[path])) == [row["id"] for row in new] and readers == ["worker", "driver"]
    assert ids(build(manifests=[path])) == [row["id"] for row in new] and build.last.rows_read == 0


@pytest.mark.slow
def test_a_new_clips_folder_is_noticed_beside_an_unchanged_manifest(build, readers, tmp_path):
    (path := tmp_path / "a.tsv").write_text("path\tsentence\na.mp3\tHello\n")
    manifests = [path, write(tmp_path / "b.jsonl", rows(5))]
    build(manifests=manifests)
    (tmp_path / "clips").mkdir()
    build(manifests=manifests)
    assert (readers, build.last.rows_read) == (["worker"] * 3, 1)
