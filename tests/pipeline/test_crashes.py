import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import namedtuple

import pytest

import mmprep
from mmprep.dataset.reader import open_folder
from mmprep.errors import MmprepError
from mmprep.verify.files import verify
from tests.release.stored import STORED
from tests.support.building import erase, run, run_json, samples_by_id
from tests.support.marks import holders, marked_picture
from tests.support.media import scene, write_video
from tests.support.processes import never_answering, started, wait_for
from tests.support.rows import chat, image_row, video_row, write_rows


@pytest.fixture
def grown(build, tmp_path):
    """A published dataset, and a manifest that has grown since. Return the old and the new fingerprint."""
    for number in range(4):
        scene(320, 256, number).save(tmp_path / f"{number}.png")
    rows = [chat("a", "b"), *(image_row(f"{number}.png") for number in range(4)), image_row("gone.png")]
    rows += [video_row(write_video(tmp_path / f"{n}.mp4", 60, (320, 192), seed=n)) for n in range(3)]
    old = build(rows[:3]).fingerprint
    return old, build(rows, out=tmp_path / "unbroken").fingerprint


def assert_whole_then_fixed(build, out, fingerprints):
    dataset = mmprep.PackedDataset(out)
    assert dataset.fingerprint in fingerprints and all("pixel_values" in batch for batch in dataset)
    fixed = build(out=out)
    assert fixed.fingerprint == fingerprints[1] and "pixel_values_videos" in fixed[0]
    assert not list((out / "work/tmp").iterdir())


def killed_at_every_step(build, *arguments):
    """Yield a copy of the dataset for each step at which a command was killed in it. In the last it was not."""
    (copies := build.folder / "copies").mkdir()
    command = [sys.executable, "-m", "tests.support.crashing", build.out, copies, *arguments]
    subprocess.run(command, check=True, capture_output=True)
    for step in range(len(list(copies.iterdir()))):
        yield copies / str(step)
        shutil.rmtree(copies / str(step))


@pytest.mark.slow
def test_a_kill_at_every_write_rename_and_commit(build, grown, tmp_path):
    decoded = []
    for copy in killed_at_every_step(build, "pack", build.manifest, "--out", "COPY", "--quiet"):
        assert_whole_then_fixed(build, copy, grown)
        decoded.append(build.last.media_decoded)
    # Each item that was written before the kill is kept, though its shard was still open.
    assert len(decoded) > 30 and decoded == sorted(decoded, reverse=True) and set(decoded) == set(range(6))


@pytest.mark.slow
def test_a_kill_at_every_step_of_an_erasure(build, tmp_path):
    marks = [marked_picture(tmp_path / f"{number}.png", number) for number in range(3)]
    rows = [*(image_row(f"{number}.png", id=f"photo-{number}") for number in range(3)), chat("a", "b")]
    build(rows[:3])
    build(rows)
    before, names = samples_by_id(build.out), ("photo-1", "train.jsonl:4")
    after = {name: sample for name, sample in before.items() if name not in names}
    outcomes = []
    for copy in killed_at_every_step(build, "erase", "COPY", *names, "--yes"):
        outcomes.append([before, after].index(samples_by_id(copy)))
        assert not verify(open_folder(copy), lambda _: None).damaged
        erase(copy, *names)
        assert samples_by_id(copy) == after and not holders(copy, marks[1]) and not holders(copy, b"photo-1")
        assert len(list(copy.glob("versions/*"))) == 1  # Without those rows, the two versions are the same.
    assert len(outcomes) > 30 and outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


@pytest.mark.slow
def test_a_kill_at_every_step_of_an_upgrade_harms_no_job_that_is_reading(build):
    shutil.copytree(STORED / "datasets/qwen3_vl-chunks", build.out)
    released, expected = mmprep.PackedDataset(build.out), samples_by_id(build.out)
    stored = {path.relative_to(build.out): path.read_bytes() for path in build.out.glob("*/*")}
    write_rows(build.manifest, [chat("a", "b")])
    new = build(out=build.folder / "unbroken").fingerprint
    shutil.copytree(build.folder / "unbroken", build.out, dirs_exist_ok=True, ignore=only_the_tokenizer)
    flags = ("--model", build.checkpoint("qwen3_vl"), "--force", "--gc", "--quiet")
    for copy in killed_at_every_step(build, "pack", build.manifest, "--out", "COPY", *flags):
        assert mmprep.PackedDataset(copy).fingerprint in (released.fingerprint, new)
        assert build(out=copy, gc_keep_days=14).fingerprint == new
        assert all((copy / name).read_bytes() == data for name, data in stored.items())
    assert samples_by_id(build.out, version=released.fingerprint) == expected


def only_the_tokenizer(folder, names):
    """Exporting it anew would take seconds at each step."""
    return () if folder.endswith("tokenizer") else set(names) - {"work", "tokenizer", "layout"}


@pytest.mark.slow
def test_kills_at_seeded_moments_and_any_number_of_workers(build, grown, tmp_path):
    draw = random.Random(0)
    for workers in (1, 2, 3):
        out, began = shutil.copytree(build.out, tmp_path / f"workers-{workers}"), time.monotonic()
        assert run_json(*build.command("--workers", workers, out=out))["fingerprint"] == grown[1]
        seconds = time.monotonic() - began
    for number in range(8):
        out = shutil.copytree(build.out, tmp_path / f"killed-{number}")
        with started(build.command(out=out), start_new_session=True) as process:
            time.sleep(draw.uniform(0.35, 0.9) * seconds)
            os.killpg(process.pid, signal.SIGKILL)
        assert_whole_then_fixed(build, out, grown)


@pytest.mark.parametrize("limit", [1500, 6000, 400_000])
def test_a_full_disk(limit, build, grown):
    done = run(*build.command(), code=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert "File too large. Free some space" in done.stderr
    assert mmprep.PackedDataset(build.out).fingerprint == grown[0]
    assert_whole_then_fixed(build, build.out, grown)


def test_too_little_free_space_is_found_before_decoding(build, grown, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(100_000))
    with pytest.raises(MmprepError, match=r"needs \d\.\d MiB, and .* has 97\.7 KiB free"):
        build()


def test_sigterm_closes_the_open_shards(build, grown, tmp_path):
    before = set(build.out.glob("media/*"))
    with started(build.command("--workers", 1)) as process:
        wait_for(lambda: any(path.stat().st_size for path in build.out.glob("work/tmp/*.journal")))
        for worker in process.children():
            worker.suspend()
        process.terminate()
        assert process.wait(10) == 143
    assert set(build.out.glob("media/*")) > before and not list(build.out.glob("work/tmp/*.open"))
    assert build().fingerprint == grown[1] and build.last.media_decoded < 5


def test_the_lock_holds_off_a_second_build_and_dies_with_the_first(build, tmp_path):
    scene(64, 64).save(tmp_path / "a.png")
    write_rows(build.manifest, [image_row("a.png")])
    with never_answering(tmp_path / "a.png") as is_waited_for, started(build.command()) as process:
        wait_for(is_waited_for)
        assert "Another build holds" in run(*build.command(), code=4).stderr
        process.kill()
    assert run(*build.command("--quiet")).stderr == ""
