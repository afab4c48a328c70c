import json

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy

import mmprep
from mmprep.errors import MmprepError
from tests.support.building import samples_by_id
from tests.support.media import scene
from tests.support.rows import chat, image_row, reasons, video_row


def texts(count, **fields):
    lengths = np.random.default_rng(0).integers(1, 90, count)
    return [chat(f"Question {n}", "word " * length, id=n, **fields) for n, length in enumerate(lengths)]


def members(dataset):
    return [dataset.pack_samples(pack) for pack in range(len(dataset))]


def test_every_sample_is_in_one_pack_and_packs_are_not_sorted_by_length(build):
    dataset = build(texts(400), seq_len=256)
    assert sorted(sample for pack in members(dataset) for sample in pack) == list(range(400))
    assert max(dataset[pack]["input_ids"].shape[1] for pack in range(len(dataset))) <= 256
    lengths = dataset.samples["length"].to_numpy()
    assert build.last.fill == lengths.sum() / 256 / len(dataset) > 0.98
    assert abs(np.corrcoef([lengths[pack].max() for pack in members(dataset)], range(len(dataset)))[0, 1]) < 0.3
    assert members(build(None, seq_len=256, seed=1)) != members(dataset)


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_manifest_order_keeps_the_rows_in_order(layout, build):
    dataset = build(texts(60), seq_len=256, pack__order="manifest", pack__layout=layout)
    assert [sample for pack in members(dataset) for sample in pack] == list(range(60))


def test_padded_batches_stay_within_the_budget_and_waste_little(build):
    dataset = build(texts(400), pack__layout="padded", bucket__budget=600, bucket__max_samples=12)
    masks = [dataset[pack]["attention_mask"] for pack in range(len(dataset))]
    assert all(mask.numel() <= 600 and len(mask) <= 12 and mask[:, 0].all() for mask in masks)
    assert build.last.fill == pytest.approx(sum(m.sum().item() for m in masks) / sum(m.numel() for m in masks))
    assert build.last.fill > 0.97


def test_an_overlong_sample_is_rejected_with_its_length_or_stops_the_build(build):
    rows = [chat("a", "b"), chat("a", "word " * 300)]
    length = build(rows).samples["length"][1]
    dataset = build(None, seq_len=64)
    assert reasons(dataset) == {2: "overlong"} and f"{length} tokens" in dataset.rejects["message"][0].as_py()
    with pytest.raises(MmprepError, match=rf"train.jsonl:2: {length} tokens"):
        build(None, seq_len=64, pack__overlong="error")


def test_a_file_stays_on_one_side_of_the_split_as_the_manifest_grows(build, tmp_path):
    for number in range(60):
        scene(32, 32, number).save(tmp_path / f"{number}.png")
    rows = [image_row(f"{'./' * (n % 2)}{n // 2}.png", id=f"file {n // 2}") for n in range(120)] + texts(200)

    def sides(rows):
        build(rows, split__validation=0.3, image__max_pixels=4096, seq_len=512)
        splits = [mmprep.PackedDataset(build.out, split=name) for name in ("train", "validation")]
        for split in splits:
            assert sorted(sample for pack in members(split) for sample in pack) == list(range(split.samples.num_rows))
        assert sum(split.samples.num_rows for split in splits) == len(rows)
        return [set(split.samples["id"].to_pylist()) for split in splits]

    (train, held_out), (fewer_train, fewer_held_out) = sides(rows), sides(rows[::-3])
    assert not train & held_out and 0.2 < len(held_out) / 260 < 0.4
    assert fewer_train <= train and fewer_held_out <= held_out


def test_a_pack_never_mixes_groups_and_a_bad_value_says_what_it_is(build):
    rows = [row | {"kind": "abc"[n % 3]} for n, row in enumerate(texts(60))]
    rows += [chat("a", "b"), *(chat("a", "b", kind=value) for value in (None, "", 3))]
    dataset = build(rows, bucket__group_by="kind", seq_len=512)
    assert all(len({dataset.extras(sample)["kind"] for sample in pack}) == 1 for pack in members(dataset))
    assert dataset.samples["group"].to_pylist() == list("abc" * 20)
    for message, word in zip(
        dataset.rejects["message"].to_pylist(), ("missing", "null", "empty", "a number"), strict=True
    ):
        assert f"which is {word}" in message


def test_each_stage_leaves_what_the_next_one_uses_and_only_pack_publishes(build, mixed_rows):
    assert build.summary(mixed_rows, until="decode").media_decoded == 4
    tokenized = build.summary(until="tokenize")
    assert (tokenized.media_decoded, tokenized.media_reused, tokenized.samples_tokenized) == (0, 4, 5)
    assert build.summary(until="bucket").samples_tokenized == 0
    assert not (build.out / "dataset.json").exists()
    packed = build.summary()
    assert (packed.rows_read, packed.media_decoded, packed.samples_tokenized, packed.published) == (0, 0, 0, True)


def test_many_questions_about_one_video_cost_one_decode(build, mixed_rows):
    dataset = build([video_row(mixed_rows[3]["videos"][0], id=n) for n in range(10)])
    assert build.last.media_decoded == 1
    assert sum(path.stat().st_size for path in build.out.glob("media/*")) < dataset.media(9)[0].data.nbytes + 1000


def test_the_stock_libraries_open_every_file(build, mixed_rows):
    dataset = build(mixed_rows)
    about = json.loads((build.out / "dataset.json").read_text())

    def rows(name):
        return pa.ipc.open_file(build.out / name).read_all().to_pylist()

    tensors, tables = {}, {}
    for file in rows(about["tables"]["files"]):
        path = build.out / file["name"]
        assert path.stat().st_size == file["bytes"]
        if path.suffix == ".safetensors":
            tensors |= safetensors.numpy.load_file(path)
        elif path.suffix == ".arrow":
            tables[file["name"]] = rows(file["name"])
    (part,) = tables[about["tables"]["parts"]]
    row = tables[part["samples"]][3]
    (pixels,) = tables[part["media"]][row["media"][0]]["tensors"]
    assert np.array_equal(tensors[pixels["tensor"]], dataset.media(3)[0].data)
    stored = tensors["input_ids"][row["token_start"] :][: row["length"]]
    assert stored.tolist() == dataset.sample(3)["input_ids"][0].tolist()


def test_many_chunks_and_token_shards_give_the_same_dataset_as_one(build, mixed_rows, monkeypatch, tmp_path):
    rows = [*texts(30), "{", *mixed_rows, image_row("missing.png"), chat("a", "word " * 600), *mixed_rows]
    whole = build(rows, seq_len=512, split__validation=0.2)
    for setting, value in {
        "pipeline.stages.read.SLICE_ROWS": 4,
        "pipeline.stages.publish_index._FRAGMENTS_OF_REJECTS": 2,
        "pipeline.work.repeats._HELD_KEYS": 5,
        "pipeline.work.samples._PACKS_AT_ONCE": 2,
        "common.arrays._WINDOW": 3,
        "pipeline.stages.probe._WINDOW": 2,
        "pipeline.stages.decode._WINDOW": 1,
    }.items():
        monkeypatch.setattr(f"mmprep.{setting}", value)
    pieces = build(None, seq_len=512, split__validation=0.2, out=tmp_path / "pieces")
    assert pieces.fingerprint == whole.fingerprint and pieces.rejects == whole.rejects
    monkeypatch.setattr("mmprep.pipeline.stages.publish_index.SHARD_TOKENS", 900)
    pieces = build(None, seq_len=512, split__validation=0.2, out=tmp_path / "shards-of-900")
    assert len(list(tmp_path.glob("shards-of-900/packs/*"))) > 2
    assert samples_by_id(tmp_path / "shards-of-900") == samples_by_id(build.out)
    for pack in range(len(whole)):
        assert all(np.array_equal(value, pieces[pack][key]) for key, value in whole[pack].items())
