"""Where the release's fixtures lie, and how they are built. Both the tests and `make_fixtures` use this."""

import gzip
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

RELEASE_COMMIT = "8570c33ed1685af5cb77bf3f5ca60e6a179399f4"
RELEASE_SOURCE_HASH = "633443777761976e9116b78f3d80af5da32d77321d52b62e6087f5cd3e85d646"

# A case has `manifests/CASE.*`, `recipes/CASE.toml`, `datasets/CASE/` and `expected/CASE.json.gz` in this folder.
STORED = Path(__file__).parent / "0.1.0"
INPUT_FOLDERS = ("checkpoints", "manifests", "media", "recipes")

# The stored datasets hold absolute paths. On Linux this one always means the current folder, so they lead into a copy
# of
# the fixtures, as they would for a rerun in the same place.
HERE = "/proc/self/cwd"


def stored_cases():
    """Return the names of the stored cases."""
    return sorted(path.stem for path in STORED.glob("recipes/*.toml"))


def expected_of(case):
    """Return what the release gave for a case."""
    return json.loads(gzip.decompress((STORED / "expected" / f"{case}.json.gz").read_bytes()))


def pack_arguments(folder, case, *, with_recipe=True):
    """Return the arguments that build a case, for a command that runs in `folder`."""
    (manifest,) = folder.glob(f"manifests/{case}.*")
    arguments = ["pack", f"{HERE}/manifests/{manifest.name}", "--out", f"datasets/{case}"]
    arguments += ["--media-root", f"{HERE}/media"]
    return arguments + (["--recipe", f"{HERE}/recipes/{case}.toml"] if with_recipe else [])


def is_release(package):
    """Return whether the Python files in the folder `package` are exactly the release's."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py")):
        digest.update(name.encode() + b"\0" + (package / name).read_bytes())
    return digest.hexdigest() == RELEASE_SOURCE_HASH


def build_with_release(package, folder, case):
    """Build a case in `folder` with the release's code, which lies in the folder `package`. Return the summary."""
    assert is_release(package), f"{package} is not the release's code"
    command = [sys.executable, "-P", "-m", "mmprep", *pack_arguments(folder, case), "--json"]
    environment = os.environ | {"PYTHONPATH": str(package.parent), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
