"""The commands work, or say why not, in odd surroundings."""

import base64
import errno
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import mmprep
from mmprep.errors import UsageError
from mmprep.executors import cluster
from tests.support.building import COMMAND, run, run_json
from tests.support.media import scene
from tests.support.rows import chat, image_row, reasons, write_rows

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
CLOSED = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]


@pytest.fixture
def rows(build, tmp_path):
    scene(64, 64).save(tmp_path / "a.png")
    build.summary(written := [image_row("a.png"), chat("a", "b")], out=tmp_path / "first")  # exports the tokenizer
    return written


def lower_bound(requirements, name):
    return next(found[1] for each in requirements if (found := re.fullmatch(f"{name}>=(.*)", each)))


def test_the_command_with_its_streams_closed(build, rows):
    assert subprocess.call([*CLOSED, *COMMAND, *build.command("--json")]) == 0
    assert mmprep.PackedDataset(build.out).samples.num_rows == 2


@pytest.mark.slow
@pytest.mark.parametrize("own_files", [0, 3])
def test_a_program_with_its_streams_closed(own_files, build, rows, tmp_path):
    """The program's own files may have taken the descriptors 0 to 2."""
    script = (
        f"import sys, mmprep; files = [open(sys.argv[4], 'w') for _ in range({own_files})];"
        "mmprep.pack(sys.argv[1], sys.argv[2], model=sys.argv[3], quiet=False)"
    )
    (log := tmp_path / "log").touch()
    arguments = [build.manifest, build.out, build.checkpoint("qwen3_vl"), log]
    assert subprocess.call([*CLOSED, sys.executable, "-c", script, *arguments]) == 0
    assert mmprep.PackedDataset(build.out).samples.num_rows == 2 and not log.read_text()


def test_a_terminal_that_lacks_a_character_gets_its_escape(build):
    build([chat("Was?", "Füchse 狐")])
    shown = run("show", build.out, 0, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    assert r"F\xfcchse \u72d0" in shown


def test_a_folder_whose_name_is_not_utf8(build, rows, tmp_path):
    dataset = build(out=tmp_path / os.fsdecode(b"caf\xe9"))
    assert "pixel_values" in dataset[0]


@pytest.mark.slow
def test_every_command_on_a_folder_whose_name_is_not_utf8(build, rows, tmp_path):
    out = tmp_path / os.fsdecode(b"caf\xe9")
    run("pack", build.manifest, "--out", out, "--model", build.checkpoint("qwen3_vl"), "--gc")
    assert run_json("info", out)["path"] == str(out)
    for command in (["info"], ["report"], ["verify"], ["gc"]):
        run(*command, out)
    run("show", out, 0, "--frames", out / "frames.png")
    assert build.summary(reuse=str(out)).media_decoded == 0


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_is_named_at_the_start(number, build, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(UsageError, match=r"without file locks.*-o flock"):
        build([chat("a", "b")])
    assert not (build.out / "work/rows").exists()


def test_a_local_cluster_needs_a_ray_with_tokens(monkeypatch):
    least = lower_bound(PROJECT["optional-dependencies"]["ray"], "ray")
    assert least == ".".join(map(str, cluster._FIRST_WITH_TOKENS))
    monkeypatch.setattr(cluster, "find_spec", lambda name: True)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__="2.51.2", is_initialized=lambda: False))
    with pytest.raises(UsageError, match=f"ray>={least}"), cluster.ray_session("local", 1):
        pass


@pytest.mark.slow
def test_the_lowest_typer_runs_the_commands(build, rows, tmp_path):
    least = lower_bound(PROJECT["dependencies"], "typer")
    target = tmp_path / "packages"
    install = ["install", "--quiet", "--no-compile", "--no-deps", "--target", target, f"typer=={least}"]
    subprocess.run([sys.executable, "-m", "pip", *install, "click", "shellingham"], check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(target), os.getenv("PYTHONPATH")]))}
    script = "import typer; print(typer.__version__)"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).startswith(least)

    write_rows(build.manifest, rows)
    for arguments in (
        *(["--version"], ["--help"], ["pack", "--help"], ["recipes"], build.command("--set", "seed=1")),
        *([name, build.out] for name in ("info", "report", "verify", "gc")),
        ["show", build.out, 0, "--split", "train"],
    ):
        run(*arguments, env=environment)
    run("show", build.out, 0, "--split", "test", code=2, env=environment)
    assert "--out" in run("pack", build.manifest, code=2, env=environment).stderr


def test_a_manifest_and_inline_media_in_folders_whose_names_are_not_utf8(build, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    scene(64, 64).save(folder / "a.png")
    inline = "data:image/png;base64," + base64.b64encode((folder / "a.png").read_bytes()).decode()
    manifest = write_rows(folder / "m.jsonl", [image_row("a.png"), image_row(inline), image_row("gone.png")])
    dataset = build(manifests=[manifest], out=folder / "out")
    assert (len(dataset.samples), reasons(dataset)) == (2, {3: "media_missing"})
