"""A new user's first steps on the newest Python at hand, with the newest dependencies that pip gives it."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mmprep
from tests.integrations.environments import ROOT, run_in, variables
from tests.support.omni_checkpoints import make_omni
from tests.support.rows import chat, write_rows

pytestmark = pytest.mark.slow
PRODUCT = ("Makefile", "README.md", "pyproject.toml", "examples", "mmprep", "recipes")
TEST_TOOLS = ("hypothesis", "psutil", "pytest", "qwen-vl-utils", "soundfile", "torchvision")


def version_of(python):
    """Return () for a name that does not run, such as the shim of a version that is not selected."""
    done = subprocess.run([python, "-c", "import sys, venv; print(*sys.version_info[:3])"], capture_output=True)
    return tuple(map(int, done.stdout.split()))


def newest_python():
    on_path = [shutil.which(f"python3.{minor}") for minor in range(sys.version_info.minor + 1, 30)]
    of_pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser().glob("versions/3.*/bin/python3")
    return max([sys.executable, *filter(None, on_path), *of_pyenv], key=version_of)


def assert_the_demo_runs(clone):
    for name in PRODUCT:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, clone / name)
    command = ["make", "demo", f"PYTHON={newest_python()}", "VENV=.venv"]
    done = subprocess.run(command, cwd=clone, env=variables(with_checkout=False), capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout[-3000:] + done.stderr[-3000:]
    assert (clone / "demo/shards/dataset.json").exists()


def assert_the_media_tests_pass(environment, scratch):
    run_in(environment, "-m", "pip", "install", "--quiet", "--no-compile", *TEST_TOOLS)
    options = ["-q", "-m", "not slow", "-p", "no:cacheprovider", "--basetemp", scratch]
    tests = [f"tests/media/test_{name}.py" for name in ("audio_cases", "colours", "image_cases", "video_cases")]
    run_in(environment, "-m", "pytest", *options, *tests, cwd=ROOT)


def assert_real_files_give_equal_content(environment, corpus, model, scratch):
    with open(corpus / "FILES.tsv") as file:
        files = [each for each in csv.DictReader(file, delimiter="\t") if each["kind"] in ("audio", "image", "video")]
    rows = [chat("What is this?", "A file.", **{each["kind"]: str(corpus / each["path"])}) for each in files]
    manifest = write_rows(scratch / "corpus.jsonl", rows)
    small = ["image.max_pixels=50176", "video.max_pixels=50176", "video.max_frames=8", "audio.overlong=cut"]

    def build(environment, name):
        arguments = ["pack", manifest, "--out", scratch / name, "--model", model, "--max-rejects", 1, "--quiet"]
        run_in(environment, "-m", "mmprep", *arguments, *(f"--set={each}" for each in small))
        return json.loads((scratch / name / "dataset.json").read_text())

    newest, ours = build(environment, "newest"), build(Path(sys.prefix), "ours")
    assert newest["fingerprint"] == ours["fingerprint"]
    assert len(mmprep.PackedDataset(scratch / "newest").samples) == len(rows)


def test_the_demo_and_media_on_the_newest_python(tmp_path):
    """One test takes all three steps, so that the gigabytes of the install are fetched once, and then removed."""
    (clone := tmp_path / "clone").mkdir()
    try:
        assert_the_demo_runs(clone)
        assert_the_media_tests_pass(clone / ".venv", tmp_path / "runs")
        if corpus := os.environ.get("MMPREP_CORPUS"):
            make_omni("qwen2_5_omni_thinker", model := tmp_path / "model")
            assert_real_files_give_equal_content(clone / ".venv", Path(corpus), model, tmp_path)
    finally:
        shutil.rmtree(clone)
