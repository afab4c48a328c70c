import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import mmprep
from tests.support.media import scene
from tests.support.rows import chat, image_row


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(*map(torch.as_tensor, (one[k], other[k]))) for k in one)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_data_loader_gives_the_same_batches(start, build, mixed_rows):
    dataset = build(mixed_rows, seq_len=300)
    expected = list(dataset)
    loaded = list(DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context=start))
    assert len(loaded) == len(expected) > 1
    assert all(same(ours.to("cpu"), theirs) for ours, theirs in zip(loaded, expected, strict=True))
    assert loaded[0].to("meta")["input_ids"].is_meta and loaded[0].to("meta")["use_cache"] is False


def test_a_moved_folder_loads_with_no_decoder_or_tokenizer(build, mixed_rows, tmp_path):
    build(mixed_rows)
    shutil.rmtree(shutil.move(build.out, tmp_path / "moved") / "work")
    script = (
        "import sys, mmprep; d = mmprep.PackedDataset(sys.argv[1]); assert 'pixel_values_videos' in d[0]; d.media(4);"
        "print(*{'av', 'decord', 'transformers', 'tokenizers', 'typer'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "moved"]).strip() == b""


def test_a_reader_and_its_pickle_stay_on_their_version(build, mixed_rows):
    old = build(mixed_rows)
    saved, first = pickle.dumps(old), old[0]
    new = build([chat("a", "b")])
    assert len(saved) < 3000 and new.fingerprint != old.fingerprint
    for reader in (old, pickle.loads(saved), mmprep.PackedDataset(build.out, version=old.fingerprint[:12])):
        assert same(reader[0], first)
    with pytest.raises(mmprep.DatasetError, match="no single version 'ffff0000'"):
        mmprep.PackedDataset(build.out, version="ffff0000")


def test_reading_many_shards_keeps_no_file_open(build, tmp_path, monkeypatch):
    monkeypatch.setattr("mmprep.dataset.shard_reader.MAPPED_SHARDS", 2)
    for count in range(1, 7):
        scene(64, 64, count).save(tmp_path / f"{count}.png")
        dataset = build([image_row(f"{n + 1}.png") for n in range(count)])
    before = len(os.listdir("/proc/self/fd"))
    assert len(dataset[0]["image_grid_thw"]) == 6 == len(list(build.out.glob("media/*")))
    assert len(os.listdir("/proc/self/fd")) <= before
    with open("/proc/self/maps") as maps:
        assert maps.read().count(f"{build.out}/media/") <= 2


def test_ids_extras_and_bad_indices(build, mixed_rows, tmp_path):
    dataset = build(mixed_rows)
    assert dataset.samples["id"].to_pylist()[:2] == ["sums", "train.jsonl:2"]
    assert (dataset.extras(0), dataset.extras(1)) == ({}, {"score": 0.5})
    assert [item.kind for item in dataset.media(4)] == ["video", "image", "video"]
    assert same(dataset[-1], dataset[len(dataset) - 1])
    with pytest.raises(IndexError, match="no sample 5"):
        dataset.sample(5)
    with pytest.raises(mmprep.DatasetError, match=r"dataset\.json does not exist"):
        mmprep.PackedDataset(tmp_path / "nowhere")
