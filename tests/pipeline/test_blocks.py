"""Large datasets are packed in blocks. The tests make blocks small, so that a few hundred rows have many."""

import numpy as np
import pytest

from mmprep.common.arrays import KEY_DTYPE, first_of_each, key_order
from mmprep.packing import blocks
from mmprep.packing.bins import subset_sum
from mmprep.pipeline.work import repeats
from tests.support.building import files_of
from tests.support.rows import chat

LAYOUTS = [{"seq_len": 256}, {"seq_len": 256, "pack__layout": "padded"}, {"seq_len": 256, "pack__order": "manifest"}]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "LEAST_SAMPLES", 40)
    monkeypatch.setattr(blocks, "LEAST_PACKS", 2)
    monkeypatch.setattr(blocks, "LEAST_PACKS_WITH_POOL", 2)
    monkeypatch.setattr("mmprep.pipeline.stages.pack._MOST_LOSS", 0.15)
    monkeypatch.setattr("mmprep.pipeline.stages.read.SLICE_ROWS", 100)


def texts(numbers, low=1, high=60):
    return [chat(f"Question {n}", "word " * np.random.default_rng(n).integers(low, high), id=n) for n in numbers]


def shards(out):
    names = files_of(out)
    return {name: (out / name).stat().st_ino for name in names if name.startswith("packs/")}


def ids_by_row(dataset):
    return {name: dataset.sample(n)["input_ids"].tolist() for n, name in enumerate(dataset.samples["id"].to_pylist())}


@pytest.mark.slow
@pytest.mark.parametrize("settings", LAYOUTS)
def test_a_change_rewrites_the_blocks_near_it_and_gives_what_a_fresh_build_gives(
    settings, build, small_blocks, tmp_path
):
    build(texts(range(900)), **settings)
    before = shards(build.out)
    build(None, **settings)  # A night without changes forgets nothing.
    rows = texts([*range(400), *range(401, 905)])
    changed = build(rows, **settings)
    after = shards(build.out)
    assert len(after) >= 10 and 2 <= len(after.items() - before.items()) <= 5
    assert 0.6 * len(changed) < build.last.packs_reused < len(changed)

    fresh = build(None, out=tmp_path / "fresh", **settings)
    assert (fresh.fingerprint, shards(tmp_path / "fresh").keys()) == (changed.fingerprint, after.keys())
    packs = [changed.pack_samples(pack) for pack in range(len(changed))]
    assert sorted(sample for pack in packs for sample in pack) == list(range(len(rows)))
    follows_manifest = np.corrcoef([pack[0] for pack in packs], range(len(packs)))[0, 1]
    assert follows_manifest > 0.99 if "pack__order" in settings else abs(follows_manifest) < 0.25


def test_blocks_hold_the_tokens_that_one_block_holds(build, request, tmp_path):
    rows = [row | {"kind": "ab"[n % 2]} for n, row in enumerate(texts(range(400)))]
    settings = {"seq_len": 256, "bucket__group_by": "kind", "split__validation": 0.2}
    whole = build(rows, **settings)
    request.getfixturevalue("small_blocks")
    in_blocks = build(None, out=tmp_path / "blocks", **settings)
    assert len(shards(tmp_path / "blocks")) > 3 and ids_by_row(in_blocks) == ids_by_row(whole)
    for pack in range(len(in_blocks)):
        members = in_blocks.pack_samples(pack)
        assert len({in_blocks.extras(sample)["kind"] for sample in members}) == 1
        joined = [token for sample in members for token in in_blocks.sample(sample)["input_ids"][0].tolist()]
        assert in_blocks[pack]["input_ids"][0].tolist() == joined


def test_a_shard_that_is_gone_is_written_again(build, small_blocks):
    build(texts(range(300)), seq_len=256)
    for name in shards(build.out):
        (build.out / name).unlink()
    assert len(ids_by_row(build(texts(range(301)), seq_len=256))) == 301
    assert build.last.packs_reused == 0


def test_long_rows_that_stand_apart_from_short_ones_still_fill_their_packs(build, small_blocks):
    dataset = build(texts(range(300), 125, 130) + texts(range(300, 600), 30, 90), seq_len=256)
    lengths = dataset.samples["length"].to_numpy()
    assert lengths[:300].min() > 128, "no two long rows may share a pack"
    assert len(dataset) <= 1.15 * (subset_sum(lengths, 256, seed=0).max() + 1)


def test_cuts_keep_their_limits_and_agree_again_after_an_insertion():
    random = np.random.default_rng(0)
    sizes, hashes = random.integers(1, 300, 400_000), random.integers(0, 2**63, 400_000)

    def cuts_from(first):
        own = {"sizes": sizes[first:].__getitem__, "hashes": hashes[first:].__getitem__}
        return first + np.array(blocks.cut_points(len(sizes) - first, **own, least_size=blocks.LEAST_PACKS * 8192))

    cuts = cuts_from(0)
    assert (np.add.reduceat(sizes, cuts[:-1])[:-1] >= blocks.LEAST_PACKS * 8192).all()
    assert np.diff(cuts).max() < 2.1 * blocks.LEAST_PACKS * 8192 / 150
    shifted = cuts_from(300)
    assert len(np.setdiff1d(cuts, shifted)) <= 3


def test_keys_that_begin_alike_are_told_apart():
    keys = np.random.default_rng(0).integers(0, 2, (5000, 16), dtype=np.uint8).view(KEY_DTYPE).ravel()
    assert np.array_equal(key_order(keys), np.argsort(keys, kind="stable"))
    listed = keys.tolist()
    assert first_of_each(keys).tolist() == list(map(listed.index, listed))


def test_keys_are_joined_through_a_file_as_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(repeats, "_HELD_KEYS", 100)
    draw = np.random.default_rng(0)
    keys = draw.integers(0, 256, (900, 16), dtype=np.uint8).view(KEY_DTYPE).ravel()[draw.integers(0, 900, 3000)]
    listed = keys.tolist()
    assert repeats.first_places(np.array_split(keys, 77), 3000, tmp_path).tolist() == list(map(listed.index, listed))
