"""What a process leaves unimported, so that a short build starts quickly."""

import gc
import subprocess
import sys
from contextlib import closing

import pytest

from mmprep.executors.base import Job
from mmprep.executors.local import LocalExecutor
from mmprep.executors.startup import importing
from tests.support.media import scene
from tests.support.rows import image_row

_PANDAS = """
import sys
import pyarrow as pa
from mmprep.arrow_pandas import put_off_pandas
from mmprep.io.containers.parquet.batches import python_rows

if sys.argv[1] == "put off":
    put_off_pandas()
batch = pa.record_batch({"at": pa.array([1], pa.timestamp("ns"))})
print("pandas" in sys.modules, repr(python_rows(batch)))
"""


@pytest.mark.slow
def test_pandas_is_put_off_and_values_convert_as_they_would_with_it():
    pytest.importorskip("pandas")
    ours, plain = (
        subprocess.check_output([sys.executable, "-c", _PANDAS, mode], text=True).split(" ", 1)
        for mode in ("put off", "plain")
    )
    assert ours == ["False", plain[1]] and "Timestamp" in plain[1]


@pytest.mark.parametrize("is_enabled", [True, False])
def test_importing_leaves_a_programs_collector_as_it_was(is_enabled):
    was_enabled = gc.isenabled()
    (gc.enable if is_enabled else gc.disable)()
    gc.freeze()
    try:
        with importing():
            assert not gc.isenabled()
        assert gc.isenabled() == is_enabled and gc.get_freeze_count()
    finally:
        gc.unfreeze()
        (gc.enable if was_enabled else gc.disable)()


_RERUN = """
import sys
from mmprep.cli import main

try:
    main()
finally:
    print(*sorted({"PIL", "av", "jinja2", "natsort", "pandas"} & sys.modules.keys()))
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
