"""The lower bounds in pyproject.toml are true: the loader and the parity tests pass on exactly those versions."""

import json
import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from mmprep.media.pyav_version import VIDEO_VERSION
from tests.integrations.environments import ROOT, environment, run_in
from tests.support.building import run
from tests.support.media import write_video
from tests.support.rows import video_row, write_rows

TOOLS = ["hypothesis", "psutil", "pytest", "pytest-xdist", "qwen-vl-utils", "torchdata"]
TESTS = [
    "tests/loader",
    "tests/models/test_parity.py",
    "tests/models/test_speech.py",
    "tests/text/test_prompts.py::test_a_left_padded_batch_generates_what_each_prompt_does_alone",
]


def lowest_pins():
    """Return each dependency at its lower bound, but for torch, which is borrowed."""
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    wanted = [each for each in declared if each.name != "torch" and (not each.marker or each.marker.evaluate())]
    return {each.name: bound.version for each in wanted for bound in each.specifier if bound.operator == ">="}


def lowest_environment():
    return environment("lowest", [f"{name}=={version}" for name, version in lowest_pins().items()] + TOOLS)


def pyav_for_video(folder, version=VIDEO_VERSION):
    """Return a folder with the oldest PyAV that decodes video. The one at the lower bound refuses to."""
    target = folder / f"av-{version}"
    if not (target / "av").is_dir():
        install = ["install", "--no-deps", "--no-compile", "--upgrade", "--target", target, f"av=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    return target


@pytest.mark.slow
def test_the_loader_and_the_parity_tests_pass_on_the_lowest_versions(tmp_path):
    folder = lowest_environment()
    installed = {canonicalize_name(name): v for name, v in json.loads((folder / "after.json").read_text()).items()}
    assert {name: Version(installed[name]) for name in lowest_pins()} == {
        name: Version(version) for name, version in lowest_pins().items()
    }
    paths = os.pathsep.join(map(str, (ROOT, pyav_for_video(folder))))
    options = ["-q", "-m", "not slow", "-k", "not processes", "-p", "no:cacheprovider", "--basetemp", tmp_path / "runs"]
    run_in(folder, "-m", "pytest", *options, *TESTS, more={"PYTHONPATH": paths}, cwd=ROOT)


@pytest.mark.slow
def test_the_pyav_before_the_oldest_for_video_is_refused(build, tmp_path):
    write_rows(build.manifest, [video_row(write_video(tmp_path / "a.mp4"))])
    older = os.environ | {"PYTHONPATH": str(pyav_for_video(tmp_path, "18.0"))}
    assert f'pip install "av>={VIDEO_VERSION}"' in run(*build.command(), env=older, code=2).stderr
