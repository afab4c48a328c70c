"""The index lies in parts, and an item is a set of named, typed tensors."""

import fcntl
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import msgspec
import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch

import mmprep
from mmprep.dataset.compaction import TensorCopier
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import MEDIA
from mmprep.dataset.paths import PublishedPaths, short_names
from mmprep.dataset.reader import Reader, open_folder
from mmprep.dataset.rewrite import Changes, rewritten
from mmprep.dataset.shard_reader import PackTokens
from mmprep.dataset.shards import write_pack_shard
from mmprep.dataset.version import publish
from mmprep.export.as_dataset import export_dataset
from mmprep.io import mounts
from mmprep.packing import blocks
from mmprep.pipeline.gc import collect
from mmprep.pipeline.work.media_writer import MediaWriter
from mmprep.verify.files import verify
from tests.support.building import files_of
from tests.support.media import scene
from tests.support.rows import chat, image_row


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "LEAST_SAMPLES", 40)
    monkeypatch.setattr(blocks, "LEAST_PACKS_WITH_POOL", 2)
    monkeypatch.setattr("mmprep.pipeline.stages.pack._MOST_LOSS", 0.15)


def texts(count):
    return [chat(f"Question {n}", "word " * (1 + n * 7 % 30), id=str(n)) for n in range(count)]


def test_an_append_writes_only_the_last_parts(build, small_blocks):
    build(texts(1200), seq_len=256)
    before = files_of(build.out)
    dataset = build(texts(1203), seq_len=256)
    new = [name for name in files_of(build.out).keys() - before.keys() if name.startswith("index/samples-")]
    assert sum(name.startswith("index/samples-") for name in before) > 15 and 1 <= len(new) <= 3
    assert dataset.samples["id"].to_pylist() == list(map(str, range(1203)))
    for pack in range(len(dataset)):
        assert set(dataset.samples["pack"].take(dataset.pack_samples(pack)).to_pylist()) == {pack}
    about = json.loads((build.out / "dataset.json").read_text())
    assert "files" not in about and about["builder"] == metadata.version("mmprep")


def test_small_blocks_fill_their_packs_as_one_block_does(build, request, tmp_path):
    whole = build(texts(1200), seq_len=256)
    request.getfixturevalue("small_blocks")
    assert len(build(seq_len=256, out=tmp_path / "blocks")) <= len(whole) + 2


def test_the_first_pack_of_an_epoch_opens_one_part(build, small_blocks, monkeypatch):
    build(texts(600), seq_len=256)
    opened, real = [], Folder.map
    monkeypatch.setattr(Folder, "map", lambda self, name: opened.append(name) or real(self, name))
    dataset = mmprep.PackedDataset(build.out)
    order = list(mmprep.PackSampler(dataset))
    dataset[order[0]]
    assert sum(name.startswith("index/samples-") for name in opened) == 1
    first_samples = [dataset.pack_samples(pack)[0] for pack in order]
    assert abs(np.corrcoef(first_samples, range(len(order)))[0, 1]) < 0.3


def test_an_item_holds_tensors_of_any_name_and_type(build, tmp_path):
    scene(64, 64).save(tmp_path / "a.png")
    pixels = build([image_row("a.png")]).media(0)[0].data
    more = {
        "audio_codes": ("I16", torch.arange(-6, 6, dtype=torch.int16).reshape(3, 4)),
        "latent_mean": ("BF16", torch.randn(4, 1, 2, 2).bfloat16()),
        "text_embeddings": ("F16", torch.randn(5, 8).half()),
    }
    reader = Reader(folder := open_folder(build.out))
    copier = TensorCopier(folder)
    for name, (dtype, values) in more.items():
        copier.add(("new", name), dtype, tuple(values.shape), values.view(torch.uint8).numpy().tobytes())
    copier.finish()

    def with_more(media):
        (row,) = media.to_pylist()
        for name, (dtype, values) in more.items():
            described = {"name": name, "dtype": dtype, "shape": list(values.shape), "encoding": "raw", "frame_ends": []}
            row["tensors"].append(described | {"shard": "new", "tensor": name})
        return copier.relocated(pa.Table.from_pylist([row], MEDIA))

    publish(folder, rewritten(reader.catalog, folder, Changes(with_more, copier.files))[0])
    export_dataset(Reader(folder), str(tmp_path / "copy"))
    copy = Reader(open_folder(tmp_path / "copy"))
    tensors, stock = copy.tensors(0)[1], safetensors.torch.load_file(tmp_path / "copy" / next(iter(copier.files)))
    assert np.array_equal(tensors.pop("pixels"), pixels) and not verify(copy.folder, lambda _: None).damaged
    assert tensors["audio_codes"].dtype == np.int16 and tensors["text_embeddings"].dtype == np.float16
    for tensor in copy.stored_tensors([0])[1:]:
        expected = more[tensor.name][1]
        assert torch.equal(stock[tensor.tensor], expected) and np.array_equal(tensors[tensor.name], expected.float())


def test_a_token_shard_holds_any_value_for_each_token(build):
    build([chat("a", "b")])
    reader, weights = Reader(folder := open_folder(build.out)), np.linspace(0, 1, 6, dtype=np.float32)
    tensors = {"input_ids": np.arange(6, dtype=np.uint16), "loss_weights": weights, "sample_offsets": np.array([0, 6])}
    name, info, _ = write_pack_shard(folder, tensors)
    version, lists = rewritten(reader.catalog, folder, Changes())
    lists.files[name] = info
    publish(folder, msgspec.structs.replace(version, tables=lists.write(folder)[0]))
    assert np.array_equal(Reader(folder).pack_tokens(PackTokens(name, 2, 5, None))["loss_weights"], weights[2:5])


@pytest.fixture
def partly_dead(build, tmp_path):
    """Return a dataset whose shard also holds an image that only a version which `gc` removes has used."""
    for number in range(21):
        scene(256, 256, number).save(tmp_path / f"{number}.png")
    rows = [image_row(f"{number}.png") for number in range(21)]
    build(rows)
    return [build([*rows[:20], chat("a", str(night))], seq_len=100) for night in range(3)][-1]


def test_threads_that_share_a_dataset_follow_a_compaction(partly_dead, build):
    assert collect(open_folder(build.out), keep_days=0, dry_run=False).shards_compacted
    with ThreadPoolExecutor(20) as threads:
        for number, (item,) in enumerate(threads.map(partly_dead.media, range(20))):
            assert np.array_equal(item.data[0], scene(256, 256, number))


def test_gc_prunes_a_plain_copy_of_the_folder(partly_dead, build, tmp_path):
    copy = shutil.copytree(build.out, tmp_path / "copy", copy_function=shutil.copyfile)  # as `cp -r`, with new times
    assert collect(open_folder(copy), keep_days=0, dry_run=False).shards_compacted
    assert sum(path.stat().st_size for path in copy.glob("media/*")) < 20.1 * 256 * 256 * 3


def test_gc_deletes_nothing_by_a_list_that_is_damaged(partly_dead, build):
    listed = build.out / partly_dead.stored.reader.version.tables["files"]
    shards = sorted(build.out.glob("packs/*"))
    listed.write_bytes(listed.read_bytes().replace(b"packs/", b"media/"))
    with pytest.raises(mmprep.DatasetError, match="checksum"):
        collect(open_folder(build.out), keep_days=0, dry_run=False)
    assert sorted(build.out.glob("packs/*")) == shards


def test_on_nfs_no_file_is_mapped_and_a_compaction_is_followed(partly_dead, build, tmp_path, monkeypatch):
    (table := tmp_path / "mounts").write_text(f"/dev/a / ext4 rw 0 0\nserver:/a {build.out} nfs4 rw 0 0\n")
    monkeypatch.setattr(mounts, "_MOUNTS", table)
    assert not mounts.is_on_network(str(tmp_path))
    dataset = mmprep.PackedDataset(build.out)
    with monkeypatch.context() as patch:
        patch.setattr(pa, "memory_map", lambda _: pytest.fail("A file is mapped."))
        before = [batch.get("pixel_values") for batch in dataset]
    assert collect(open_folder(build.out), keep_days=0, dry_run=False).shards_compacted
    assert all(old is None or torch.equal(old, new["pixel_values"]) for old, new in zip(before, dataset, strict=True))


def test_a_locked_shard_is_written_through_its_own_descriptor_alone(tmp_path, monkeypatch):
    """SMB's locks are mandatory, so it refuses any other."""
    real_open, opened_while_locked = open, []

    def watched(path, *arguments, **options):
        if str(path).endswith(".open") and os.path.exists(path):
            with real_open(path, "rb") as other:
                try:
                    fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    opened_while_locked.append(path)
        return real_open(path, *arguments, **options)

    monkeypatch.setattr("builtins.open", watched)
    writer = MediaWriter(Folder(str(tmp_path)), tensors=2)
    writer.add(bytes(16), np.arange(8, dtype=np.uint8), name="pixels")
    writer.seal()
    (shard,) = tmp_path.glob("media/*")
    assert not opened_while_locked and next(iter(safetensors.torch.load_file(shard).values())).tolist() == [*range(8)]


def test_manifests_are_named_by_the_shortest_end_that_tells_them_apart():
    names = ["/a/x/train.jsonl", "/b/x/train.jsonl", "/b/val.jsonl", "/c/test.jsonl", "test.jsonl", "/d/e/", "/d/e"]
    short = short_names(names)
    assert [short.get(name, name) for name in names[:5]] == [
        *("a/x/train.jsonl", "b/x/train.jsonl", "val.jsonl", "c/test.jsonl", "test.jsonl"),
    ]
    assert len(set(short.values())) == 6 and not any(map(os.path.isabs, short.values()))


def test_only_paths_of_this_machine_change_in_a_message():
    text = "/tmp/a/b.png: not in /tmp/a, /usr/c or /tmpx/d. See </tmp> and https://x.org/tmp/a, or 1/tmp."
    expected = "../b.png: not in .., ../../../usr/c or /tmpx/d. See </tmp> and https://x.org/tmp/a, or 1/tmp."
    assert PublishedPaths("/tmp/a/out").in_message(text) == expected
