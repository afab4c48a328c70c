"""Large inputs build with each process capped at 2 GiB of address space."""

import io
import random
import resource

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.building import run_json
from tests.support.media import scene, write_video
from tests.support.rows import video_row, write_rows

pytestmark = pytest.mark.slow


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))


def build_capped(build, *more):
    return run_json(*build.command("--workers", "2", "--max-rejects", "1", *more, stage="decode"), preexec_fn=cap)


def write_pictures(path, sizes, **options):
    """Write a small picture in each row, with random bytes after it up to the row's size."""
    scene(64, 64).save(picture := io.BytesIO(), "JPEG")
    images = [{"bytes": picture.getvalue() + random.Random(n).randbytes(size)} for n, size in enumerate(sizes)]
    pq.write_table(
        pa.table({"image": images, "question": ["What?"] * len(sizes), "answer": ["A"] * len(sizes)}), path, **options
    )
    return path


@pytest.mark.parametrize(
    "options", [{"row_group_size": 16}, {"write_batch_size": 1}], ids=["small groups", "small pages"]
)
def test_128_parquet_rows_of_6_megabytes(options, build, tmp_path):
    build.manifest = write_pictures(tmp_path / "a.parquet", [6_000_000] * 128, **options)
    summary = build_capped(build)
    assert (summary["rejected"], summary["media_decoded"]) == (0, 128)
    assert sum(file.stat().st_size for file in build.out.glob("work/*/*")) < 1 << 20
    build.manifest.unlink()


def test_a_parquet_row_over_the_limit(build, tmp_path):
    build.manifest = write_pictures(tmp_path / "a.parquet", [9000, 135_000_000, 9000])
    table = pq.read_table(build.manifest)
    pq.write_table(table.append_column("copy", table["image"]), build.manifest)
    assert run_json(*build.command("--max-rejects", "1", stage="decode"))["rejects"] == {"row_too_large": 1}
    build.manifest.unlink()


def test_200_overlapping_windows_of_one_video(build, tmp_path):
    video = write_video(tmp_path / "a.mp4", 240, (448, 256), fps=2)
    parts = [{"video": str(video), "video_start": n // 10 / 2, "video_end": 120 - n % 10 / 2} for n in range(200)]
    write_rows(build.manifest, list(map(video_row, parts)))
    summary = build_capped(build)
    assert summary["rejected"] == 0 and summary["bytes"] > 2 << 30
    for shard in build.out.glob("media/*"):
        shard.unlink()


def test_a_worker_holds_no_video_open_once_it_is_decoded(build, tmp_path):
    build([video_row(write_video(tmp_path / f"{n}.mp4", seed=n)) for n in range(3)])
    held = [file.path for worker in build.executor._running for file in psutil.Process(worker.process.pid).open_files()]
    assert build.last.media_decoded == 3 and not [path for path in held if path.startswith(str(tmp_path))]
