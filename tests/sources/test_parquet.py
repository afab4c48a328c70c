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
from mmprep.io.containers.parquet import huge_pages, values
from mmprep.io.types import Cell, PageSpan
from mmprep.sources.reading import read_records, slices_of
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


@pytest.mark.parametrize("compression", ["snappy", "zstd", "gzip", "brotli", "none", "lz4"])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_dictionary": False, "row_group_size": 4}, {"use_dictionary": False, "data_page_version": "2.0"}],
    ids=["dictionary", "plain", "version 2"],
)
def test_huge_pages_give_the_rows_that_pyarrow_does(compression, options, tmp_path, monkeypatch):
    monkeypatch.setattr(huge_pages, "HUGE_PAGE_BYTES", 10_000)
    level = {"compression_level": 1} if compression in ("brotli", "gzip") else {}
    path = write(tmp_path / "a.parquet", blobs(), compression=compression, **level, **options)
    records = list(read_records(str(path)))
    assert [record.text for record in records] == list(map(json_values.dumps, pq.read_table(path).to_pylist()))
    with open(path, "rb") as stream:
        reader = values.ParquetValues(stream)
        for record in records:
            for data in filter(None, (image["bytes"] for image in record.values["images"])):
                _, address = record.addresses[id(data)]
                assert type(address) is (Cell if compression == "lz4" or len(data) < 10 else PageSpan)
                assert reader.read(address) == data


def test_cells_in_order_cost_one_pass(tmp_path, monkeypatch):
    path, starts, real = write(tmp_path / "a.parquet", rows := blobs(), row_group_size=6), [], values.batches_of
    monkeypatch.setattr(values, "batches_of", lambda *arguments: starts.append(1) or real(*arguments))
    with open(path, "rb") as stream:
        reader = values.ParquetValues(stream)
        for row in (0, 1, 3, 3, 4, 7, 10):
            assert reader.read(Cell(row, ("images", 0, "bytes"))) == rows[row]["images"][0]["bytes"]
        assert len(starts) == 2
        assert reader.read(Cell(0, ("images", 1, "bytes"))) == rows[0]["images"][1]["bytes"]
        assert reader.read(Cell(11, ("images", 0, "bytes"))) is None


def test_a_repeated_large_value_makes_small_slices(tmp_path):
    path = write(tmp_path / "a.parquet", [{"data": bytes(3_000_000)}] * 30)
    assert max(piece.slice.nbytes for piece in slices_of(str(path))) < 30_000_000


@pytest.mark.parametrize(
    ("large", "page_bytes"), [("x" * 900_000, 1 << 30), (random.randbytes(900_000), 10_000)], ids=["text", "bytes"]
)
def test_a_row_over_the_limit_costs_only_itself(large, page_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr("mmprep.rows.records.MAX_ROW_CHARACTERS", 500_000)
    monkeypatch.setattr(huge_pages, "HUGE_PAGE_BYTES", page_bytes)
    rows = [{"value": large if number == 4 else large[:number]} for number in range(8)]
    records = list(read_records(str(write(tmp_path / "a.parquet", rows))))
    assert [record.line for record in records] == list(range(1, 9))
    with pytest.raises(RowError) as raised:
        records.pop(4).fields()
    assert raised.value.reason == "row_too_large"
    assert [record.fields() for record in records] == rows[:4] + rows[5:]
