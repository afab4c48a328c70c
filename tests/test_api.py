"""`mmprep.pack` builds what the command builds, and leaves its caller's process alone."""

import inspect
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
import typer

import mmprep
from mmprep.cli.commands import app
from tests.support.building import run_json
from tests.support.checkpoints import SMOLVLM
from tests.support.cluster import ray_cluster
from tests.support.rows import chat, image_row, write_rows


@pytest.fixture
def pack(build, mixed_rows, checkpoint):
    write_rows(build.manifest, mixed_rows)
    return lambda **options: mmprep.pack(
        build.manifest, **{"out": build.out, "model": checkpoint("qwen3_vl")} | options
    )


@pytest.mark.slow
def test_in_a_thread_it_gives_the_commands_summary_and_prints_nothing(pack, build, tmp_path, capfd):
    theirs = run_json(*build.command("--set", "video.fps=1", "--seq-len", 300, out=tmp_path / "other"))
    capfd.readouterr()
    with ThreadPoolExecutor() as pool:
        summary = pool.submit(pack, settings={"video.fps": 1}, seq_len=300).result()
    assert capfd.readouterr() == ("", "")
    ours = json.loads(json.dumps(asdict(summary)))
    assert {key for key in theirs if ours[key] != theirs[key]} <= {"out", "seconds", "bytes"}
    assert mmprep.PackedDataset(build.out).fingerprint == summary.fingerprint == theirs["fingerprint"]
    assert pack(settings={"video": {"fps": 1}}, seq_len=300, quiet=False).media_decoded == 0
    assert "Up to date" in capfd.readouterr().err


def test_every_flag_is_a_keyword():
    flags = {parameter.opts[0] for parameter in typer.main.get_command(app).commands["pack"].params}
    names = {flag.removeprefix("--").replace("-", "_") for flag in flags} - {"json", "set"}
    assert names | {"settings"} == inspect.signature(mmprep.pack).parameters.keys()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"settings": {"video.fsp": 1}}, "Did you mean video.fps"),
        ({"settings": {"video.fps": "fast"}}, "video.fps: 'fast' will not do"),
        ({"settings": {"task": "chat"}}, "Choose one of: sft, prompt"),
        ({"settings": ["video.fps=1"]}, "Give a dict"),
        ({"workers": 0}, "workers is 0"),
        ({"max_rejects": 5}, "from 0 to 1"),
        ({"media_root": [5]}, "media_root must be given as text"),
        ({"out": "/dev/null/shards"}, "Not a directory"),
    ],
)
def test_a_mistake_raises_an_mmprep_error(options, words, pack):
    with pytest.raises(mmprep.MmprepError, match=words):
        pack(**options)


def test_too_many_rejects_raise_with_the_summary(pack, build):
    write_rows(build.manifest, [chat("a", "b"), image_row("gone.png")])
    with pytest.raises(mmprep.MmprepError, match=r"1 media_missing, such as .*train\.jsonl:2") as caught:
        pack(max_rejects=0)
    assert (caught.value.summary.rejected, caught.value.summary.published, caught.value.exit_code) == (1, False, 3)


_CALLER = """
import os, signal, sys
import huggingface_hub.utils as hub
from PIL import Image
import mmprep

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    quiet = hub.are_progress_bars_disabled(), hub.logging.get_verbosity()
    own = {key: value for key, value in os.environ.items() if key.startswith(("RAY_AUTH", "HOME", "OMP", "TOKEN"))}
    return handlers, quiet, own, sys.stdout, sys.stderr, sys.excepthook, Image.MAX_IMAGE_PIXELS

def build(**options):
    before = state()
    assert mmprep.pack(sys.argv[1], sys.argv[2], model=sys.argv[3], **options).published
    assert state() == before

signal.signal(signal.SIGTERM, lambda *_: None)
"""


def call(script, build, model, **options):
    write_rows(build.manifest, [chat("a", "b")])
    command = [sys.executable, "-c", _CALLER + script, build.manifest, build.out, model]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
def test_it_leaves_the_callers_state_alone_also_after_clusters_of_its_own(build):
    script = "build(); build(ray='local'); build(ray='local'); import ray; assert not ray.is_initialized()"
    assert call(script, build, SMOLVLM) == ""


@pytest.mark.slow
def test_it_builds_on_the_callers_ray_session_and_leaves_it_running(build, checkpoint):
    script = """
import ray
ray.init(os.environ["ADDRESS"])
kept = ray.put(7)
build(ray="auto")
assert ray.get(kept) == 7 and ray.get(ray.remote(lambda: 8).remote(), timeout=60) == 8
try:
    build(ray="127.0.0.1:9")
except mmprep.MmprepError as error:
    print(error)
"""
    with ray_cluster() as (address, environment, _):
        printed = call(script, build, checkpoint("qwen3_vl"), env=environment | {"ADDRESS": address})
    assert 'Give ray="auto"' in printed
