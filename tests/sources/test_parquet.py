"""The media in a Parquet file is read where it lies, in memory that is bounded by bytes."""

import base64
import io
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmprep.common import json_values
from mmprep.errors import BuildError, RowError
from mmprep.io.containers.table_values import read_cell
from mmprep.io.types import Cell
from mmprep.sources.reading import read_records
from tests.pipeline.test_changing_files import around
from tests.support.media import scene
from tests.support.rows import chat


def picture_rows(seeds, **fields):
    rows = []
    for seed in seeds:
        scene(320, 256, seed).save(data := io.BytesIO(), "BMP")
        rows.append(chat("<image>What?", "This.", images=[{"bytes": data.getvalue(), "path": "a.bmp"}], **fields))
    return rows


def write(path, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


def test_media_is_read_in_place(build, tmp_path):
    path = write(tmp_path / "a.parquet", picture_rows(range(7)), row_group_size=3)
    dataset = build(manifests=[path])
    for number, line in enumerate(dataset.samples["line"].to_pylist()):
        assert np.array_equal(dataset.media(number)[0].data[0], scene(320, 256, line - 1))
    assert sum(file.stat().st_size for file in build.out.glob("work/*/*")) < 200_000
    assert build.summary(manifests=[path]).rows_read == 0

    moved = build.summary(manifests=[path.rename(tmp_path / "b.parquet")], image__max_pixels=20_000)
    assert (moved.rejected, moved.media_decoded) == (0, 7)


def test_extras_that_hold_bytes_come_back(build, tmp_path):
    mask = random.Random(0).randbytes(9000)
    dataset = build(manifests=[write(tmp_path / "a.parquet", picture_rows([0], mask=mask))])
    extras = json.loads(dataset.samples["extras"][0].as_py())
    assert base64.b64decode(extras["mask"]["value"]) == mask


def test_a_file_that_is_rewritten_before_its_media_is_decoded_stops_the_build(build, tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", picture_rows(range(3)), row_group_size=1)
    around(monkeypatch, "run_passes", lambda: write(path, picture_rows(range(3, 6)), row_group_size=1))
    with pytest.raises(BuildError, match="changed or was removed"):
        build(manifests=[path])
    assert not (build.out / "dataset.json").exists()
    assert np.array_equal(build(manifests=[path]).media(0)[0].data[0], scene(320, 256, 3))


def blobs():
    """Return rows with nulls, lists, a repeat, small values, and bytes that do and do not compress."""
    draw = random.Random(0)
    kinds = [draw.randbytes(150_000), b"abc" * 30_000, b"\x89PNG", None, bytes(draw.choices(b"ab", k=70_000))]
    rows = [{"n": n, "images": [{"bytes": kind and kind + bytes([n])} for kind in kinds[n % 3 :]]} for n in range(9)]
    return [*rows, {"n": 9, "images": []}, rows[0]]


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "row_group_size": 4, "compression": "zstd"}])
def test_rows_and_cells_are_those_that_pyarrow_gives(options, tmp_path):
    path = write(tmp_path / "a.parquet", blobs(), **options)
    records = list(read_records(str(path)))
    assert [record.text for record in records] == list(map(json_values.dumps, pq.read_table(path).to_pylist()))
    for record in records:
        for data in filter(None, (image["bytes"] for image in record.values["images"])):
            assert read_cell(*record.addresses[id(data)], lambda _: True) == data


def test_cells_in_order_cost_one_pass(tmp_path, monkeypatch):
    path, starts, real = (
        write(tmp_path / "a.parquet", rows := blobs(), row_group_size=6),
        [],
        pq.ParquetFile.iter_batches,
    )
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda *given, **more: starts.append(1) or real(*given, **more))

    def first_image(row, image=0):
        return read_cell(bytes(path), Cell(*divmod(row, 6), ("images", image, "bytes")), lambda _: True)

    for row in (0, 1, 3, 3, 4, 7, 10):
        assert first_image(row) == rows[row]["images"][0]["bytes"]
    assert len(starts) == 2
    assert first_image(0, 1) == rows[0]["images"][1]["bytes"]
    with pytest.raises(BuildError, match="changed or was removed"):
        first_image(11)


@pytest.mark.parametrize(("memory", "workers"), [(1 << 30, 2), (12 << 20, 1), (2 << 20, None)])
def test_no_more_workers_read_large_pages_than_the_memory_holds(memory, workers, build, tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", picture_rows(range(4)))  # one page of 1 MB
    monkeypatch.setattr("mmprep.pipeline.stages.read.usable_memory", lambda: memory)
    monkeypatch.setattr(build.executor, "workers", 2)
    if workers is None:
        with pytest.raises(BuildError, match=r"a\.parquet: its rows are stored in groups .* smaller row_group_size"):
            build(manifests=[path])
    else:
        assert (build.summary(manifests=[path]).samples, build.executor.workers) == (4, workers)


@pytest.mark.parametrize("large", ["x" * 900_000, random.randbytes(900_000)], ids=["text", "bytes"])
def test_a_row_over_the_limit_costs_only_itself(large, tmp_path, monkeypatch):
    monkeypatch.setattr("mmprep.rows.records.MAX_ROW_CHARACTERS", 500_000)
    rows = [{"value": large if number == 4 else large[:number]} for number in range(8)]
    records = list(read_records(str(write(tmp_path / "a.parquet", rows))))
    assert [record.line for record in records] == list(range(1, 9))
    with pytest.raises(RowError) as raised:
        records.pop(4).fields()
    assert raised.value.reason == "row_too_large"
    assert [record.fields() for record in records] == rows[:4] + rows[5:]
