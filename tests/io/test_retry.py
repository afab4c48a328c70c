import errno
import os
import resource
import threading

import av
import numpy as np
import pytest

from mmprep.config.recipe import DecodeSettings
from mmprep.errors import RowError
from mmprep.io import retry
from mmprep.io.types import MediaFile
from mmprep.media import container
from mmprep.media.decode import decode
from mmprep.media.probe import probe
from mmprep.media.types import Plan, View
from mmprep.media.video import decord_backend
from tests.support.media import write_video
from tests.support.rows import chat, image_row


@pytest.fixture
def clip(tmp_path):
    path = write_video(tmp_path / "a.mp4", 40, (320, 192))
    return MediaFile("video", str(path), path.stat().st_size)


@pytest.mark.parametrize(
    ("error", "transient"),
    [
        *((OSError(code, os.strerror(code)), True) for code in (errno.EAGAIN, errno.EMFILE, errno.EIO, errno.ESTALE)),
        (av.error.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable"), True),
        (RuntimeError("Failed initializing scaling graph"), True),
        (RuntimeError("Check failed: Cannot create buffer source"), True),
        (FileNotFoundError(errno.ENOENT, "No such file", "too many open files.mp4"), False),
        (av.InvalidDataError(1094995529, "Invalid data found"), False),
    ],
)
def test_which_errors_pass(error, transient):
    assert retry.is_transient(error) == transient


def test_running_out_of_descriptors_is_waited_out(clip):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    expected, relief = probe(clip, "auto"), threading.Timer(0.2, resource.setrlimit, (resource.RLIMIT_NOFILE, limits))
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    relief.start()
    try:
        with pytest.raises(RowError, match="Too many open files, after 1 attempt"):
            retry.with_retries(lambda: probe(clip, "auto"), DecodeSettings(retries=0))
        assert retry.with_retries(lambda: probe(clip, "auto"), DecodeSettings(retry_delay_seconds=0.3)) == expected
    finally:
        relief.join()


def test_a_read_that_fails_midway_is_retried_and_never_handed_to_decord(clip, monkeypatch):
    found = probe(clip, "auto")
    plans = [Plan("video", found.size, (View((found.size,)),), frame_indices=(0, 20, 39))]
    expected = next(decode([clip], found, plans)).data
    faults, delays = [2], []

    class FlakyMount:
        def __init__(self, file):
            self.file = open(file.location, "rb")  # noqa: SIM115
            self.seek, self.tell, self.reads = self.file.seek, self.file.tell, 0

        def read(self, size):
            self.reads += 1
            if faults[0] and self.reads > 3:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return self.file.read(min(size, 4096))

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()
            faults[0] -= bool(faults[0])

    monkeypatch.setattr(container, "open_media", FlakyMount)
    monkeypatch.setattr(decord_backend, "frames", None)
    monkeypatch.setattr(retry.time, "sleep", delays.append)
    item = retry.with_retries(lambda: next(decode([clip], found, plans)), DecodeSettings())
    assert delays == [1, 2] and item.backend == "pyav" and np.array_equal(item.data, expected)


@pytest.mark.skipif(not os.path.exists("/proc/self/mem"), reason="needs a file whose reads fail with EIO")
def test_the_last_error_names_the_path_and_the_attempts(build):
    reject = build([chat("a", "b"), image_row("/proc/self/mem")], decode__retry_delay_seconds=0.01).rejects.to_pylist()[
        0
    ]
    assert reject["reason"] == "media_io_error"
    path = os.path.relpath("/proc/self/mem", build.out)
    assert reject["message"].startswith(f"{path}: Input/output error, after 3 attempts")
