"""The loader gives a model nothing that only looks right."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import mmprep
from tests.support.media import scene
from tests.support.rows import chat, image_row

STORED = Path(__file__).parents[1] / "release/0.1.0/datasets"


@pytest.mark.parametrize("case", ["qwen3_vl-chunks", "smolvlm-parquet", "llava_next", "composed", "clips"])
def test_moving_and_collating_normalise_uint8_pixels(case):
    floats, raw = (mmprep.PackedDataset(STORED / case, pixels=pixels) for pixels in ("float32", "uint8"))

    def collated(dataset, pack):
        samples = mmprep.SampleDataset(dataset)
        return samples.collate([samples[sample] for sample in dataset.pack_samples(pack)])

    for pack, loaded in enumerate(DataLoader(raw, batch_size=None)):
        pairs = [(mmprep.single_pack([pickle.loads(pickle.dumps(loaded))]), floats[pack])]
        pairs.append((loaded.to("cpu"), floats[pack]))
        for ours, theirs in (*pairs, (collated(raw, pack), collated(floats, pack))):
            for key in (key for key, value in theirs.items() if isinstance(value, torch.Tensor)):
                torch.testing.assert_close(ours[key], theirs[key], atol=1e-5, rtol=0)


@pytest.mark.parametrize("subfolder", ["media", "packs"])
def test_a_truncated_or_missing_shard_is_found_on_opening(subfolder, tmp_path):
    folder = shutil.copytree(STORED / "llava_next", tmp_path / "copy")
    shard = next((folder / subfolder).iterdir())
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(mmprep.DatasetError, match=f"{shard.name} .* truncated"):
        mmprep.PackedDataset(folder)
    shard.unlink()
    shutil.rmtree(folder / "versions")
    with pytest.raises(mmprep.DatasetError, match=f"{shard.name} is missing"):
        mmprep.PackedDataset(folder)


@pytest.mark.parametrize("name", ["llava_next", pytest.param("smolvlm", marks=pytest.mark.slow)])
def test_tiles_are_never_given_to_an_engine(name, build, tmp_path):
    scene(300, 200).save(tmp_path / "a.png")
    dataset = build([image_row("a.png"), chat("a", "b")], name, task="prompt")
    assert dataset.prompt(0).ground_truth == "A picture." and dataset.prompt(1).multi_modal_data == {}
    with pytest.raises(mmprep.DatasetError, match="original files"):
        _ = dataset.prompt(0).multi_modal_data
    samples = mmprep.SampleDataset(dataset)
    batch = pickle.loads(pickle.dumps(samples.collate([samples[0], samples[1]])))
    assert len(batch["input_ids"]) == 2 and "pixel_values" in batch.to("cpu")
    for read in (dict, bool, lambda data: data["image"], lambda data: data.get("image")):
        with pytest.raises(mmprep.DatasetError, match="original files"):
            read(batch["multi_modal_data"][0])


def test_augmenting_a_dataset_with_no_audio_is_refused():
    with pytest.raises(mmprep.DatasetError, match="no audio"):
        mmprep.PackedDataset(STORED / "llava_next", augment=abs)
