"""The package runs as it is installed from a wheel and from a git URL, away from this folder."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.media import scene
from tests.support.rows import image_row, write_rows

ROOT = Path(__file__).parent.parent


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_package_builds_and_reports(origin, checkpoint, tmp_path):
    if origin == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
        (requirement,) = tmp_path.glob("mmprep-*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is no git checkout")
    pip("install", requirement, "--target", site := tmp_path / "site")

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert python("-c", "import mmprep; print(mmprep.__file__)").startswith(str(site))
    scene(64, 64).save(tmp_path / "a.png")
    write_rows(tmp_path / "rows.jsonl", [image_row("a.png")])
    model = checkpoint("qwen3_vl")
    python(site / "bin/mmprep", "pack", "rows.jsonl", "--out=shards", "--recipe=qwen3-vl", f"--model={model}")
    python(site / "bin/mmprep", "report", "shards")
    assert "A picture." in (tmp_path / "shards/report.html").read_text()
