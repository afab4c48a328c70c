"""Memory and work files for one large Parquet file of images. For another size: python -m benchmarks.big_parquet GB"""

import argparse
import io
import random
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import Bench, peak_bytes, show
from tests.support.building import COMMAND
from tests.support.media import scene

IMAGE_BYTES = 100_000
# The rows in a row group: as `datasets` writes images, and enough for several of pyarrow's largest pages.
GROUP_ROWS = (100, 5000)


def write_table(path, count, group_rows):
    """Write small JPEGs that random bytes after their end make distinct and large, so the shards stay small."""
    scene(64, 64).save(picture := io.BytesIO(), "JPEG")
    draw, kind = random.Random(0), pa.struct({"bytes": pa.binary(), "path": pa.string()})
    schema = pa.schema({"image": kind, "question": pa.string(), "answer": pa.string()})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, count, group_rows):
            rows = [
                {"image": {"bytes": picture.getvalue() + draw.randbytes(IMAGE_BYTES)}, "question": "?", "answer": "A"}
                for _ in range(min(group_rows, count - start))
            ]
            writer.write_table(pa.Table.from_pylist(rows, schema))


def measured(command):
    """Run a build as a user would. Return its seconds, and the peak of its largest process."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as build:
        while build.poll() is None:
            with suppress(psutil.NoSuchProcess, OSError):
                peak = max(peak, *(peak_bytes(each.pid) for each in (build, *build.children(recursive=True))))
            time.sleep(0.05)
    assert build.returncode == 0
    return time.perf_counter() - started, peak


def run(bench, gigabytes=5.0):
    path, count, rows = bench.scratch / "big.parquet", int(gigabytes * 1e9 / IMAGE_BYTES), []
    for group_rows in GROUP_ROWS:
        write_table(path, count, group_rows)
        out = bench.scratch / f"big-{group_rows}"
        command = [*COMMAND, "pack", path, "--out", out, "--model", bench.model, "--workers", "2"]
        command += ["--set", "image.min_pixels=4096"]
        (seconds, peak), (rerun_seconds, _) = measured(command), measured(command)
        work = sum(file.stat().st_size for file in out.glob("work/**/*") if file.is_file())
        rows.append((group_rows, seconds, rerun_seconds, peak / 2**20, work / 1e6, 100 * work / path.stat().st_size))
        path.unlink()
    show(
        f"{count:,} images in a Parquet file of {gigabytes:g} GB, with 2 workers",
        ("Rows in a group", "Build: s", "Rerun: s", "Largest process: MiB", "work/: MB", "work/: % of the file"),
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.big_parquet")
    parser.add_argument("gigabytes", type=float)
    size = parser.parse_args().gigabytes
    with tempfile.TemporaryDirectory(prefix="mmprep-bench-") as scratch:
        run(Bench(Path(scratch), None, 1), size)
