"""What a process leaves unimported, so that a short build starts quickly."""

import subprocess
import sys
from contextlib import closing

import pytest

from mmprep.executors.base import Job
from mmprep.executors.local import LocalExecutor
from tests.support.media import scene
from tests.support.rows import image_row

_RERUN = """
import sys
from mmprep.cli import main

try:
    main()
finally:
    print(*sorted({"PIL", "av", "jinja2", "natsort"} & sys.modules.keys()))
"""


@pytest.mark.slow
def test_the_driver_of_an_unchanged_rerun_imports_no_library_that_it_does_not_use(build, tmp_path):
    scene(64, 64).save(tmp_path / "a.png")
    build([image_row("a.png")])
    done = subprocess.run([sys.executable, "-c", _RERUN, *build.command()], capture_output=True, text=True, check=True)
    assert "Up to date" in done.stderr and done.stdout.split() == []


@pytest.mark.slow
def test_required_modules_are_imported_before_a_jobs_clock_starts(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(1)\n")
    monkeypatch.syspath_prepend(tmp_path)
    check = Job(eval, ("'slow_to_import' in __import__('sys').modules",), timeout_seconds=0.9)
    with closing(LocalExecutor(1)) as executor:
        assert [result for _, result in executor.run([check])] == [False]
        executor.require(["slow_to_import"])
        assert [result for _, result in executor.run([check, check])] == [True, True]
