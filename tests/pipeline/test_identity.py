"""A file is known by all its bytes, and whatever takes its place is seen."""

import os
import random
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import fsspec
import numpy as np
import pytest

from mmprep.io import locations
from mmprep.io.content import content_id, content_of
from mmprep.io.media_files import file_at
from mmprep.pipeline.stages.split_points import split_point_of
from tests.io.test_archives import WRITERS
from tests.support.media import scene
from tests.support.rows import image_row, video_row, write_rows

LARGE = random.Random(0).randbytes(9 << 20)
EDITED = LARGE[:100_000] + b"edited" + LARGE[100_006:]
POINT = 0.354766807064248  # the split point that the last release gave LARGE as a video


def write_camera(path, shade):
    """Write 9 MiB of raw frames, of which only a few lines of the first depend on `shade`."""
    frames = np.zeros((12, 512, 512, 3), np.uint8)
    frames[0, 200:300] = shade
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("rawvideo", rate=2, width=512, height=512)
        stream.pix_fmt = "bgr24"
        for frame in (*map(av.VideoFrame.from_ndarray, frames), None):
            container.mux(stream.encode(frame))
    return path


def shades(dataset):
    return [int(dataset.media(number)[0].data[0].max()) // 50 for number in range(dataset.samples.num_rows)]


def test_large_videos_that_are_nearly_alike_keep_their_own_frames(build, tmp_path):
    first, second = write_camera(tmp_path / "a/cam.avi", 60), write_camera(tmp_path / "b/cam.avi", 160)
    assert shades(build([video_row(first), video_row(second)])) == [1, 3] and not build.last.duplicates
    write_camera(first, 210)
    assert shades(build()) == [4, 3]

    write_rows(tmp_path / "v.jsonl", [video_row(second)])
    (recipe := tmp_path / "mix.toml").write_text('[[sources]]\npath = "v.jsonl"\nsplit = "validation"')
    assert shades(build(recipe=str(recipe))) == [4]


@pytest.mark.parametrize("archive", ["stored.zip", "plain.tar"])
def test_large_members_that_are_nearly_alike_keep_their_own_frames(archive, build, tmp_path):
    members = [(f"{shade}/cam.avi", write_camera(tmp_path / "made/cam.avi", shade).read_bytes()) for shade in (60, 160)]
    root = WRITERS[archive](tmp_path / archive, members)
    assert shades(build([video_row(name) for name, _ in members], media_roots=(str(root),))) == [1, 3]


def test_a_large_video_has_its_released_side_wherever_it_lies(tmp_path, monkeypatch):
    (path := tmp_path / "a.mp4").write_bytes(LARGE)
    local = content_id(file_at("video", str(path)))
    assert split_point_of(local) == POINT
    assert content_of("video", LARGE) == local != content_of("video", EDITED)

    storage, fetched, read_range = fsspec.filesystem("memory"), [], locations.read_range
    monkeypatch.setattr(locations, "read_range", lambda *given: fetched.append(given[2]) or read_range(*given))

    def as_object(name, data, etag):
        storage.pipe(name, data)
        monkeypatch.setattr(locations, "describe_object", lambda _: (len(data), etag))
        fetched.clear()
        content = content_id(file_at("video", f"memory://{name}"))
        storage.rm(name)
        assert split_point_of(content) == POINT
        return content

    assert as_object("a", LARGE, "a" * 32) == as_object("copy", LARGE, "a" * 32) != as_object("a", EDITED, "b" * 32)
    assert as_object("a", LARGE, "0x8DB3F") != as_object("b", EDITED, "0x8DB3F") and sum(fetched) < 2 << 20
    assert as_object("a", LARGE, "") == local  # With no ETag, it is read whole.


@pytest.mark.parametrize("how", ["symlink", "rename"])
def test_a_folder_that_is_swapped_for_one_with_the_same_names_sizes_and_times_is_seen(how, build, tmp_path):
    pictures = {name: [scene(256, 256, 2 * n + shift) for n in range(12)] for shift, name in enumerate(("old", "new"))}
    for name, own in pictures.items():
        (tmp_path / name).mkdir()
        for number, picture in enumerate(own):
            picture.save(tmp_path / name / f"{number}.bmp")
    for path in sorted(tmp_path.glob("*/*.bmp"), key=lambda path: path.name):  # Namesakes get their ctime in one tick.
        os.utime(path, (5, 5))
    current = tmp_path / "current"
    for name, own in pictures.items():
        if how == "symlink":
            current.unlink(missing_ok=True)
            current.symlink_to(tmp_path / name)
        else:
            if current.exists():
                current.rename(tmp_path / "retired")
            (tmp_path / name).rename(current)
        dataset = build([image_row(f"current/{number}.bmp") for number in range(12)])
        assert all(np.array_equal(dataset.media(number)[0].data[0], picture) for number, picture in enumerate(own))

    hashes = set(build.out.glob("work/files/*"))
    assert build.summary().packs_written == 0 and set(build.out.glob("work/files/*")) == hashes


@pytest.mark.parametrize("states_time", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_download_that_changes_at_once_is_seen(states_time, build, tmp_path):
    class Site(SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            if states_time or name != "Last-Modified":
                super().send_header(name, value)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Site, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            for seed in range(3):
                scene(256, 256, seed).save(tmp_path / "a.bmp")
                dataset = build([image_row(f"http://127.0.0.1:{server.server_port}/a.bmp")], allow_http=True)
                assert np.array_equal(dataset.media(0)[0].data[0], scene(256, 256, seed))
        finally:
            server.shutdown()
