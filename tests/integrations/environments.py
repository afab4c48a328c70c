"""Each trainer gets a virtual environment at its own pins, which borrows only torch from the one that runs the tests.

They are kept under .venv/trainers, and made again when a pin or pyproject.toml changes.
Make some ahead with: python -m tests.integrations.environments NAME...
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[2]
HOME = Path(sys.prefix) / "trainers"
TRAINERS = {
    "trl": ["trl==1.20.*", "peft"],
    "swift": ["ms-swift==4.6.*", "qwen-vl-utils", "decord"],
    "llamafactory": ["llamafactory==0.9.5"],
    "verl": ["verl==0.9.1", "cachetools", "fastapi", "uvicorn"],  # Its agent loop imports these extras.
}
VLLM = "vllm==0.36.*"
_FOR_VLLM = [
    *("anthropic", "blake3", "cachetools", "cbor2", "cloudpickle", "compressed-tensors", "einops", "fastapi"),
    *("llguidance", "meteorjson", "mistral-common", "openai", "opencv-python-headless", "oss-harmony", "py-cpuinfo"),
    *("partial-json-parser", "prometheus-client", "pybase64", "pyzmq", "uvloop", "xgrammar"),
    *("ijson", "setproctitle", "lark", "outlines-core", "python-json-logger", "watchfiles", "mcp"),
]
# Downloading these again for each environment would take gigabytes.
_BORROWED = ("torch", "torch-*", "torchgen", "functorch", "torchvision*", "triton*", "nvidia*", "cuda*")


def _pip(python, *arguments):
    command = [sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=variables(with_checkout=False))
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def _packages(python):
    return {each["name"].lower(): each["version"] for each in json.loads(_pip(python, "list", "--format", "json"))}


def _borrow_torch(folder):
    borrowed, ours = folder / "borrowed/site-packages", Path(sysconfig.get_path("purelib"))
    borrowed.mkdir(parents=True)  # Under another name, hypothesis would take torch for our code, and parse it all.
    for path in {path for pattern in _BORROWED for path in ours.glob(pattern)}:
        (borrowed / path.name).symlink_to(path)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(f"{borrowed}\n")


def _is_stamped(stamp, value):
    return stamp.exists() and json.loads(stamp.read_text()) == value


def environment(name, requirements=None):
    """Return the environment's folder. Its before.json and after.json list its packages around `pip install .`."""
    folder, python = HOME / name, str(HOME / name / "bin/python")
    requirements = requirements or TRAINERS[name]
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    HOME.mkdir(exist_ok=True)
    with FileLock(HOME / f"{name}.lock"):
        if not _is_stamped(folder / "requirements.json", requirements):
            shutil.rmtree(folder, ignore_errors=True)
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
            _borrow_torch(folder)
            _pip(python, "install", "--no-compile", *requirements)
            (folder / "before.json").write_text(json.dumps(_packages(python)))
            (folder / "requirements.json").write_text(json.dumps(requirements))
        if not (script := folder / "bin/torchrun").exists():  # It comes with torch, which is only borrowed.
            script.write_text(f'#!/bin/sh\nexec "{python}" -m torch.distributed.run "$@"\n')
            script.chmod(0o755)
        if not _is_stamped(folder / "dependencies.json", dependencies):
            _pip(python, "install", "--no-compile", ROOT)
            (folder / "after.json").write_text(json.dumps(_packages(python)))
            (folder / "dependencies.json").write_text(json.dumps(dependencies))
    return folder


def _beside_ours(name, package, requirements):
    """Return an environment with the tests' own packages, and one more that is installed with `requirements` alone."""
    folder, python = HOME / name, str(HOME / name / "bin/python")
    HOME.mkdir(exist_ok=True)
    with FileLock(HOME / f"{name}.lock"):
        if not _is_stamped(folder / "requirements.json", [package, *requirements]):
            shutil.rmtree(folder, ignore_errors=True)
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
            (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
            _pip(python, "install", "--no-compile", *requirements)
            _pip(python, "install", "--no-compile", "--no-deps", package)
            (folder / "requirements.json").write_text(json.dumps([package, *requirements]))
    return folder


def vllm_environment():
    """Return an environment in which vLLM's own code prepares prompts. It has no kernels, so it runs no model."""
    return _beside_ours("vllm", VLLM, _FOR_VLLM)


def deepspeed_environment():
    """In the tests' own environment, every Trainer would import it."""
    return _beside_ours("deepspeed", "deepspeed==0.20.*", ["einops", "hjson", "msgpack", "ninja", "py-cpuinfo"])


def run_in(folder, *arguments, more=(), code=0, **options):
    """Run an environment's Python on this checkout's code, and return what it printed."""
    command = [folder / "bin/python", *map(str, arguments)]
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 900}
    path = {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, env=variables() | path | dict(more), **settings | options)
    assert done.returncode == code, done.stdout[-6000:]
    return done.stdout


def variables(*, with_checkout=True):
    """Return the environment variables for a trainer: no telemetry, no trackers, and this checkout's code."""
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled", "GRADIO_ANALYTICS_ENABLED": "False"}
    inherited = {
        key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    }
    return inherited | quiet | ({"PYTHONPATH": str(ROOT)} if with_checkout else {})


if __name__ == "__main__":
    for each in sys.argv[1:]:
        print(environment(each))
