"""Media and manifests that change during a build never poison a cache, and are never published mixed."""

import dataclasses
import json
import os
import shutil
import threading

import numpy as np
import pytest

from mmprep.errors import BuildError, RowError
from mmprep.io import locations
from mmprep.io.content import Watch
from mmprep.io.media_files import file_at
from mmprep.media.container import damaged
from mmprep.pipeline.stages import decode, probe
from mmprep.sources.reading import read_records, slices_of
from tests.support.media import scene
from tests.support.rows import chat, image_row, reasons, video_row, write_rows

STEPS = ["_identify_files", "_probe_files", "run_passes"]


def row_for(step, path):
    """An image is probed as it is hashed. As a video of one frame, the same file is probed in a step of its own."""
    return video_row(path) if step == "_probe_files" else image_row(path)


def around(monkeypatch, step, before, after=lambda: None):
    """Call `before` and `after` around the first time that the workers run this step."""
    stage, is_pending = decode if step == "run_passes" else probe, [True]
    real = stage.run_on_files

    def run_on_files(context, function, *arguments):
        if function.__name__ != step or not is_pending:
            return real(context, function, *arguments)
        is_pending.clear()
        before()
        results = list(real(context, function, *arguments))
        after()
        return results

    monkeypatch.setattr(stage, "run_on_files", run_on_files)


def pixels_by_line(dataset):
    return {line: dataset.media(number)[0].data[0] for number, line in enumerate(dataset.samples["line"].to_pylist())}


@pytest.mark.parametrize("step", STEPS)
def test_a_replaced_file_never_lends_its_pixels_to_a_copy_of_the_old_one(step, build, tmp_path, monkeypatch):
    old, new = scene(320, 256, 1), scene(320, 256, 2)
    old.save(tmp_path / "a.png")
    shutil.copy(tmp_path / "a.png", tmp_path / "copy.png")
    around(monkeypatch, step, lambda: new.save(tmp_path / "a.png"))
    dataset = build([row_for(step, "a.png"), row_for(step, "copy.png")])
    assert reasons(dataset) == ({} if step == "run_passes" else {1: "media_changed"})
    assert all(np.array_equal(pixels, old) for pixels in pixels_by_line(dataset).values())

    dataset = build()
    assert np.array_equal(pixels_by_line(dataset)[1], new) and np.array_equal(pixels_by_line(dataset)[2], old)
    assert dataset.fingerprint == build(out=tmp_path / "clean").fingerprint


@pytest.mark.parametrize("step", STEPS)
def test_a_half_written_file_is_used_by_the_next_build(step, build, tmp_path, monkeypatch):
    scene(320, 256).save(path := tmp_path / "a.png")
    whole = path.read_bytes()
    around(monkeypatch, step, lambda: path.write_bytes(whole[:20]), lambda: path.write_bytes(whole))
    assert reasons(build([chat("a", "b"), row_for(step, path)])) == {2: "media_changed"}
    assert reasons(build()) == {}


def test_on_a_cluster_a_file_with_another_inode_is_hashed_and_not_cached(build, tmp_path, monkeypatch):
    scene(320, 256).save(path := tmp_path / "a.png")
    real = probe.run_on_files

    def run_on_another_node(context, function, given, *arguments):
        if function.__name__ == "_identify_files":
            shutil.copy2(path, tmp_path / "copy").replace(path)
            given = dataclasses.replace(given, is_distributed=True)
        return real(context, function, given, *arguments)

    monkeypatch.setattr(probe, "run_on_files", run_on_another_node)
    assert np.array_equal(build([image_row(path)]).media(0)[0].data[0], scene(320, 256))
    assert not list(build.out.glob("work/files/*"))


def test_a_file_that_is_only_touched_is_kept(build, tmp_path, monkeypatch):
    scene(320, 256).save(path := tmp_path / "a.png")
    around(monkeypatch, "run_passes", lambda: os.utime(path, (5, 5)))
    assert reasons(build([image_row(path)])) == {}


@pytest.fixture
def store(monkeypatch):
    """An object store in memory, whose marks follow from the content alone, as ETags do."""
    storage = locations.filesystem("memory://")
    monkeypatch.setattr(locations, "describe_object", lambda name: (storage.size(name), storage.cat(name).hex()))
    yield storage
    storage.store.clear()


def test_a_replaced_object_is_noticed(store):
    store.pipe("memory://a", b"old")
    with pytest.raises(RowError, match="changed while"):
        Watch([file_at("image", "memory://a")]).read(lambda: store.pipe("memory://a", b"new"))


def test_an_object_that_is_put_back_keeps_no_failure(store):
    store.pipe("memory://a", b"old")
    faults = [damaged("it was half written")]

    def read():
        if faults:
            raise faults.pop()
        return "pixels"

    assert Watch([file_at("image", "memory://a")]).read(read) == "pixels"


@pytest.mark.parametrize("mode", ["r+", "w", "a"])
def test_a_manifest_that_is_written_to_while_it_is_read(mode, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [chat("a", "b")] * 900)
    os.utime(path, (5, 5))
    slices = slices_of(str(path), 100)
    next(slices)
    with open(path, mode) as file:
        file.write(json.dumps(chat("c", "d")) + "\n")
    with pytest.raises(BuildError, match="changed while it was read"):
        list(slices)


def test_a_manifest_object_that_is_replaced_while_it_is_read(store):
    store.pipe("memory://a.jsonl", b'{"a": 1}\n' * 900)
    slices = slices_of("memory://a.jsonl", 100)
    next(slices)
    store.pipe("memory://a.jsonl", b'{"b": 1}\n' * 900)
    with pytest.raises(BuildError, match="changed while it was read"):
        list(slices)


def test_a_manifest_that_is_replaced_by_a_rename_is_read_whole(tmp_path):
    slices = slices_of(str(write_rows(tmp_path / "a.jsonl", [chat("a", "b")] * 900)), 100)
    next(slices)
    write_rows(tmp_path / "new", [chat("c", "d")]).replace(tmp_path / "a.jsonl")
    assert sum(piece.slice.rows for piece in slices) == 800


def test_a_pipe_is_read_while_it_is_written(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=write_rows, args=(pipe, [chat("a", "b")] * 9000))
    writer.start()
    assert len(list(read_records(str(pipe)))) == 9000
    writer.join()
