import os
import pty
import subprocess
import sys

import pytest

import mmprep
from mmprep.config.loading import load_recipe, shipped_recipes
from tests.support.building import COMMAND, run, run_json
from tests.support.rows import chat, image_row, write_rows


def test_the_main_job_with_no_other_flag(tmp_path, mixed_rows):
    write_rows(tmp_path / "manifest.jsonl", [*mixed_rows[:2], image_row("gone.jpg")])
    done = run("pack", "manifest.jsonl", "--out", "shards/", cwd=tmp_path)
    assert done.stdout == ""
    assert "SmolVLM2-256M" in done.stderr.splitlines()[0] and "--model" in done.stderr.splitlines()[0]
    for words in ("2 from 3 rows", "1 media_missing", "manifest.jsonl:3: gone.jpg", "% full", "MiB", "PackedDataset"):
        assert words in done.stderr
    # The rerun cannot reach the hub: nothing listens on this port.
    offline = os.environ | {"HF_ENDPOINT": "http://127.0.0.1:9", "PYTHONPROFILEIMPORTTIME": "1"}
    again = run("pack", "manifest.jsonl", "--out", "shards/", "--json", cwd=tmp_path, env=offline)
    assert mmprep.PackedDataset(tmp_path / "shards").fingerprint in again.stdout
    assert not imported(again.stderr) & {"huggingface_hub", "transformers", "torch"}


def imported(log):
    return {
        line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines() if line.startswith("import time")
    }


def test_help_imports_nothing_heavy():
    done = run("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "pack" in done.stdout and "typer" in imported(done.stderr)
    assert not imported(done.stderr) & {"numpy", "pyarrow", "av", "torch", "transformers"}


def test_decode_and_its_workers_import_neither_torch_nor_transformers(build, mixed_rows):
    write_rows(build.manifest, mixed_rows)
    script = """
import sys
from mmprep.executors.base import Job
from mmprep.executors.local import LocalExecutor
from mmprep.cli import main
stop = LocalExecutor.close
def close(executor):
    for _, names in executor.run([Job(eval, ("list(__import__('sys').modules)",))] * 2) if executor._running else ():
        print(*names, *sys.modules, file=sys.__stdout__)
    stop(executor)
LocalExecutor.close = close
main()
"""
    names = set(
        subprocess.check_output([sys.executable, "-c", script, *build.command(stage="decode")], text=True).split()
    )
    assert "av" in names
    assert not names & {"torch", "transformers"}


def test_json_has_the_promised_keys_and_the_recipe_is_kept(build, mixed_rows):
    write_rows(build.manifest, mixed_rows)
    first = run_json(*build.command("--seq-len", 300, "--set", "video.fps=1"))
    assert {key: first[key] for key in ("rows", "samples", "rejected", "media_decoded", "media_reused")} == {
        "rows": 5, "samples": 5, "rejected": 0, "media_decoded": 4, "media_reused": 0,
    }  # fmt: skip
    assert first["packs"] > 1 and 0 < first["fill"] <= 1 and first["bytes"] > 0
    assert run_json("pack", build.manifest, "--out", build.out)["fingerprint"] == first["fingerprint"]


@pytest.mark.slow
def test_a_terminal_gets_bars_and_a_rows_text_cannot_steer_it(build):
    write_rows(build.manifest, [chat("a", "b"), image_row("\x1b]0;owned\x07[bold]x.png")])
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([*COMMAND, *build.command()], stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):
            while True:
                shown += os.read(ours, 65536)
    assert process.returncode == 0 and "━".encode() in shown and b"rows," in shown
    assert b"\x1b]0;owned" not in shown and rb"\x1b]0;owned\x07[bold]x.png" in shown


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--set", "video.fsp=2"], "Did you mean video.fps?"),
        (["--set", "pack.layout=ragged"], "Choose one of: packed, padded"),
        (["--set", "video.fps=2", "--set", "video.num_frames=8"], "keep one"),
        (["--recipe", "qwen9"], "qwen3-vl"),
        (["--media-root", "/no/such/folder"], "is not a folder"),
    ],
)
def test_wrong_usage_exits_with_2_and_the_fix(flags, words, build):
    write_rows(build.manifest, [chat("a", "b")])
    assert words in run(*build.command(*flags), code=2).stderr


def test_flags_beat_the_recipe(tmp_path):
    (tmp_path / "mine.toml").write_text('model = "a/b"\n[video]\nfps = 4\n[pack]\nseq_len = 100\nalign = 4\n')
    recipe = load_recipe(name=str(tmp_path / "mine.toml"), seq_len=200, assignments=["video.num_frames=6"])
    assert (recipe.model, recipe.pack.seq_len, recipe.pack.align) == ("a/b", 200, 4)
    assert (recipe.video.fps, recipe.video.num_frames) == (None, 6)


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_is_valid(name):
    recipe = load_recipe(name=name)
    assert recipe.model or recipe.composed.tokenizer or recipe.task == "clips"
