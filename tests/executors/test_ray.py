import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

import mmprep
from tests.support.building import run, run_json
from tests.support.cluster import kill_tree, ray_cluster
from tests.support.media import scene, write_video
from tests.support.processes import never_answering, started, wait_for
from tests.support.rows import chat, image_row, reasons, video_row, write_rows


@pytest.mark.slow
def test_two_nodes_build_what_one_machine_does_also_when_one_is_lost(build, tmp_path):
    videos = [
        write_video(tmp_path / f"{n}.mp4", 120, (480, 272), seed=n, options={"preset": "ultrafast"}) for n in range(10)
    ]
    scene(64, 64).save(tmp_path / "a.png")
    rows = [*map(video_row, videos), image_row("a.png"), image_row("gone.png"), chat("a", "b")]
    fingerprint = build(rows, out=tmp_path / "local").fingerprint
    with ray_cluster() as (address, environment, nodes):
        # Each process has its own current folder, so this is a path that the nodes do not share.
        unshared = build.command("--ray", address, out=tmp_path / "own") + ["--out", "/proc/self/cwd/own"]  # noqa: RUF005
        assert "does not see" in run(*unshared, code=2, env=environment, cwd=tmp_path).stderr

        with never_answering(tmp_path / "a.png"):
            run(*build.command("--ray", address, "--set", "decode.timeout_seconds=3"), env=environment)
        assert reasons(mmprep.PackedDataset(build.out)) == {11: "decode_timeout", 12: "media_missing"}
        again = run_json(*build.command("--ray", address), env=environment)
        assert (again["fingerprint"], again["media_decoded"]) == (fingerprint, 1)

        # Once the plans are made, only decoding opens a video. Each node's worker is held at one, with a shard open.
        command = build.command("--ray", address, "--json", out=(out := tmp_path / "disturbed"))
        with ExitStack() as held, started(command, env=environment) as process:
            wait_for(lambda: any(out.glob("work/plans/*")))
            waiting = [held.enter_context(never_answering(videos[number])) for number in (5, 7)]
            wait_for(lambda: all(is_waiting() for is_waiting in waiting))
            assert len(list(out.glob("work/tmp/*.open"))) == 2
            kill_tree(nodes[1])
            held.close()
            printed, logged = process.communicate(timeout=120)
        assert process.returncode == 0, logged
        summary = json.loads(printed)
        assert (summary["fingerprint"], summary["rejected"]) == (fingerprint, 1)


@pytest.mark.slow
def test_a_local_cluster(build, mixed_rows, tmp_path):
    fingerprint = build(mixed_rows, out=tmp_path / "local").fingerprint
    assert run_json(*build.command("--ray", "local"))["fingerprint"] == fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "extra"), [(["--ray", "local"], "[ray]"), (["--out", "s3://bucket/a"], "[s3]"), ([], None)]
)
def test_without_the_extras_the_rest_works_and_their_options_name_them(flags, extra, build):
    write_rows(build.manifest, [chat("a", "b")])
    script = "import sys; sys.modules.update(ray=None, s3fs=None); from mmprep.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, *build.command(*flags)], capture_output=True, text=True)
    assert done.returncode == (2 if extra else 0) and (extra or "Published") in done.stderr
