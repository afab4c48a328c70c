import json
import os
import signal
import time

import pytest

import mmprep
from mmprep.executors.base import Job, Lost
from mmprep.executors.local import LocalExecutor
from mmprep.executors.supervision import run_items
from tests.support.evaluate import evaluate
from tests.support.media import scene, write_video
from tests.support.processes import is_gone, never_answering, reader_of, started, wait_for
from tests.support.rows import image_row, reasons, video_row, write_rows


def test_a_worker_that_hangs_holding_the_lock_or_crashes_costs_only_its_item():
    hang, crash = "__import__('ctypes').PyDLL(None).sleep(600)", "__import__('ctypes').string_at(0)"
    executor = LocalExecutor(2)
    try:
        batches = [["1", hang, "2"], ["3", crash], ["4"]]
        results = dict(run_items(executor, evaluate, None, batches, timeout_seconds=lambda _: 4, retries=1))
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):  # A bug stops the run.
            list(executor.run([Job(eval, ("1 / 0",))]))
    finally:
        executor.close()
    assert results == {"1": 1, "2": 2, "3": 3, "4": 4, hang: Lost("timeout", "4 s"), crash: Lost("crash", "SIGSEGV")}


@pytest.mark.slow
def test_a_hang_a_killed_worker_and_a_truncated_file_cost_exactly_their_rows(build, tmp_path):
    for number in range(6):
        scene(64, 64, number).save(tmp_path / f"{number}.png")
    deadly, unlucky, cut = (write_video(tmp_path / f"{n}.mp4", 150, (640, 360), seed=n) for n in range(3))
    cut.write_bytes(cut.read_bytes()[:9000])
    write_rows(build.manifest, [*(image_row(f"{n}.png") for n in range(6)), *map(video_row, (deadly, unlucky, cut))])
    command, spared = build.command("--json", "--workers", 1, "--set", "decode.timeout_seconds=3"), False
    with never_answering(tmp_path / "2.png"), started(command) as process:
        while process.poll() is None:
            decoding = (build.out / "work/plans").exists()
            if decoding and (worker := reader_of(process, deadly) or (not spared and reader_of(process, unlucky))):
                spared = spared or bool(reader_of(process, unlucky))
                worker.kill()
                wait_for(lambda worker=worker: is_gone(worker))
        summary = json.loads(process.stdout.read())
    assert spared and process.returncode == 0 and summary["media_decoded"] == 6
    assert reasons(mmprep.PackedDataset(build.out)) == {3: "decode_timeout", 7: "decode_crash", 9: "media_unreadable"}
    assert reasons(build()) == {9: "media_unreadable"} and build.last.media_decoded == 2


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_stopping_a_build_stops_its_workers(stop, code, build, tmp_path):
    scene(64, 64).save(tmp_path / "a.png")
    write_rows(build.manifest, [image_row("a.png")])
    listen = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with never_answering(tmp_path / "a.png") as is_waited_for, started(build.command(), preexec_fn=listen) as process:
        wait_for(is_waited_for)
        children, sent = process.children(), time.monotonic()
        os.kill(process.pid, stop)
        assert process.wait(10) == code and "Traceback" not in process.stderr.read()
        wait_for(lambda: all(map(is_gone, children)), 10)
        assert children and time.monotonic() - sent < 2
