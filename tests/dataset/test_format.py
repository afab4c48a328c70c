import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import mmprep
from mmprep.dataset.index import IndexTable, write_table
from mmprep.dataset.reader import open_folder
from mmprep.pipeline.work.fragments import FragmentedTable
from tests.support.building import run
from tests.support.media import scene
from tests.support.rows import chat, image_row

STORED = Path(__file__).parent / "format-1"


def arrays(value, name=""):
    if not isinstance(value, dict):
        return {name: np.asarray(value)}
    return {path: array for key, part in value.items() for path, array in arrays(part, f"{name}/{key}").items()}


# These folders are never rebuilt: they stand for what users have on disk.
@pytest.mark.parametrize("name", ["sft", "prompt", "composed", "clips"])
def test_a_dataset_stored_in_format_1_opens_whole(name, tmp_path):
    dataset, expected = mmprep.PackedDataset(STORED / name), np.load(STORED / f"{name}.npz")
    found = arrays(dict(enumerate(dataset)))
    assert found.keys() == expected.keys()
    for key, array in found.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(array, expected[key], atol=1e-6)
        else:
            np.testing.assert_array_equal(array, expected[key])
    assert dataset.rejects["reason"].to_pylist() == ["bad_json"]
    copy = shutil.copytree(STORED / name, tmp_path / "copy")
    run("verify", copy)
    run("report", copy, "--out", tmp_path / "report.html")


def test_the_index_of_format_1_keeps_its_meaning():
    dataset = mmprep.PackedDataset(STORED / "sft")
    assert dataset.samples["id"].to_pylist() == ["text", "image", "video"] and dataset.extras(1) == {"score": 0.5}
    assert dataset.media(2)[0].frame_indices == [0, 9]
    assert mmprep.PackedDataset(STORED / "prompt").prompt(1).ground_truth == "A picture."


def test_a_newer_format_names_the_file(tmp_path):
    path = shutil.copytree(STORED / "sft", tmp_path / "copy") / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99, "tables": "changed"}))
    with pytest.raises(mmprep.DatasetError, match=r"copy/dataset\.json has format version 99.*Upgrade"):
        mmprep.PackedDataset(path.parent)


@pytest.mark.parametrize("subfolder", ["media", "packs"])
def test_a_truncated_swapped_or_missing_shard_is_named(subfolder, build, tmp_path):
    shards = []
    for number in range(2):
        scene(64, 64, number).save(tmp_path / "a.png")
        build([image_row("a.png"), chat("a", "bc"[number])], out=tmp_path / str(number))
        shards += (tmp_path / str(number) / subfolder).iterdir()
    ours, theirs = shards
    for data, fault in ((ours.read_bytes()[:-1], "truncated"), (theirs.read_bytes(), "another run"), (None, "missing")):
        ours.write_bytes(data) if data else ours.unlink()
        with pytest.raises(mmprep.DatasetError, match=f"{ours.name}.*{fault}"):
            mmprep.PackedDataset(tmp_path / "0")[0]


@pytest.mark.slow
def test_over_2_gib_in_one_column(tmp_path):
    folder, schema = open_folder(tmp_path), pa.schema({"extras": pa.large_string()})
    block = pa.table([pa.array(["x" * (1 << 20)] * 100)], names=["extras"]).cast(schema)
    name = write_table(folder, "index/big-", pa.concat_tables([*[block] * 21, pa.table({"extras": ["last"]}, schema)]))
    assert folder.size(name) > 2**31 and IndexTable(folder.map(name)).row(2100, ["extras"])[0].to_pylist() == ["last"]
    parts = FragmentedTable(
        folder, [name, write_table(folder, "work/", pa.table({"extras": ["next"]}, schema))], schema
    )
    assert parts.take(np.array([2101, 2100]))["extras"].to_pylist() == ["next", "last"]
    folder.delete(name)


def test_a_table_in_many_record_batches_gives_its_rows_in_any_order():
    """The earlier formats wrote theirs so."""
    table, sink = pa.table({"number": range(100)}), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    stored, rows = IndexTable(sink.getvalue()), [99, 3, 50, 4, 98, 3]
    assert stored.rows == 100 and stored.take(rows, ["number"])["number"].to_pylist() == rows
