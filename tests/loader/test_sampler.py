import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import mmprep
from tests.support.rows import chat


@pytest.fixture(scope="module")
def datasets(make_builder, mixed_rows):
    """Two datasets with a sample in each pack: text, images and videos, in three groups."""

    def make(count):
        rows = [mixed_rows[n % 7 % 5] | {"kind": "aabc"[n % 4], "number": n} for n in range(count)]
        return make_builder()(rows, bucket__group_by="kind", pack__max_samples=1)

    return make(61), make(17)


def about(dataset, pack):
    """Return a pack's group, and whether it has images and videos."""
    row = dataset.samples.slice(dataset.pack_samples(pack)[0], 1).to_pylist()[0]
    return row["group"], row["image_tokens"] > 0, row["video_tokens"] > 0


def run_ranks(dataset, world_size, state=None, steps=None, epoch=0, **options):
    """Return each step's packs, the state after them, and one rank's sampler."""
    samplers = [mmprep.PackSampler(dataset, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for sampler in samplers:
        if state is not None:
            sampler.load_state_dict(json.loads(json.dumps(state)))
        sampler.set_epoch(epoch)
    assert len({len(sampler) for sampler in samplers}) == 1
    drawn = list(zip(*(islice(sampler, steps) for sampler in samplers), strict=True))
    assert steps is not None or len(drawn) == len(samplers[0])
    assert all(sampler.state_dict() == samplers[0].state_dict() for sampler in samplers)
    return drawn, samplers[0].state_dict(), samplers[0]


options = st.fixed_dictionaries(
    {"seed": st.integers(0, 99), "drop_last": st.booleans(), "groups": st.sampled_from(["shuffled", "round_robin"])}
)


@given(st.integers(1, 9), options, st.integers(0, 3), st.integers(0, 70))
@settings(max_examples=60)
def test_steps_are_whole_and_resumed_equals_unbroken(datasets, world_size, options, epoch, stop):
    dataset = datasets[0]
    steps, _, sampler = run_ranks(dataset, world_size, epoch=epoch, **options)
    seen = Counter(pack for step in steps for pack in step)
    assert (len(seen), seen.total() - len(seen)) == (61 - sampler.dropped, sampler.repeated)
    assert not (sampler.repeated if options["drop_last"] else sampler.dropped)
    assert all(len({about(dataset, pack) for pack in step}) == 1 for step in steps)
    before, state, _ = run_ranks(dataset, world_size, steps=stop, epoch=epoch, **options)
    assert before + run_ranks(dataset, world_size, state, epoch=epoch)[0] == steps


@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(0, 9)), max_size=4),
    options,
    st.none() | st.tuples(st.floats(0, 3), st.floats(0.5, 3)),
)
@settings(max_examples=60)
def test_any_world_size_goes_on_with_nothing_skipped_or_seen_twice(datasets, stretches, options, weights):
    dataset = datasets[0] if weights is None else mmprep.MixedDataset(datasets, weights)
    epoch, seen, state, fill = Counter(mmprep.PackSampler(dataset, seed=options["seed"])), Counter(), None, 0
    for world_size, count in [*stretches, (1, None)]:
        steps, state, sampler = run_ranks(dataset, world_size, state, count, **options)
        seen.update(pack for step in steps for pack in step)
        fill += sampler.repeated
    assert not epoch - seen and (seen - epoch).total() <= fill


def test_epochs_and_seeds_differ_and_a_second_pass_starts_again(datasets):
    sampler = mmprep.PackSampler(datasets[0], seed=1)
    first = list(sampler)
    assert list(sampler) == first != list(mmprep.PackSampler(datasets[0], seed=2))
    sampler.set_epoch(1)
    assert sorted(first) == sorted(second := list(sampler)) and second != first


def test_groups_take_turns_until_each_runs_out(datasets):
    before, state, _ = run_ranks(datasets[0], 1, steps=4, groups="round_robin")
    assert (
        "".join(about(datasets[0], pack)[0] for (pack,) in before + run_ranks(datasets[0], 1, state)[0])
        == "abc" * 15 + "a" * 16
    )
    assert about(datasets[0], run_ranks(datasets[0], 2, state)[0][0][0])[0] == "b"


def test_a_mix_follows_its_weights_and_goes_through_each_dataset_evenly(datasets, build, mixed_rows):
    mixed = mmprep.MixedDataset(datasets, [1, 3], packs_per_epoch=40)
    epochs = [[pack for (pack,) in run_ranks(mixed, 1, epoch=epoch)[0]] for epoch in range(6)]
    assert all(sum(pack < 61 for pack in packs) == 10 and len(packs) == 40 for packs in epochs)
    counts = np.bincount(np.concatenate(epochs))
    assert counts[:61].max() == 1 and np.ptp(counts[61:]) <= 1
    assert torch.equal(mixed[61]["input_ids"], datasets[1][0]["input_ids"])
    other = build(mixed_rows, build.checkpoint("qwen3_vl"), prompt__train_on="last")
    mmprep.MixedDataset([datasets[0], other])
    with pytest.raises(mmprep.DatasetError, match="tokenizers"):
        mmprep.MixedDataset([datasets[0], build([chat("a", "b")], "smolvlm")])


def test_another_datasets_state_is_refused_with_the_version_to_open(datasets):
    state = mmprep.PackSampler(datasets[0]).state_dict()
    with pytest.raises(mmprep.DatasetError, match=f'version="{datasets[0].fingerprint}"'):
        mmprep.PackSampler(datasets[1]).load_state_dict(state)


class Numbers(torch.utils.data.Dataset):
    def __getitem__(self, pack):
        return pack


@pytest.mark.parametrize("workers", [0, 2])
def test_the_state_stays_exact_under_prefetching(workers, datasets):
    def loader(kind):
        return kind(Numbers(), batch_size=None, sampler=mmprep.PackSampler(datasets[0], seed=3), num_workers=workers)

    whole = list(mmprep.PackSampler(datasets[0], seed=3))
    first, second = loader(StatefulDataLoader), loader(StatefulDataLoader)
    seen = list(islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert seen + list(second) == whole
    first, second = loader(DataLoader), loader(DataLoader)
    seen = list(islice(first, 7))
    second.sampler.load_state_dict(first.sampler.state_dict(consumed=7))
    assert seen + list(second) == whole


def test_batches_of_single_samples_for_rl(build, mixed_rows, model):
    rows = [mixed_rows[n % 5] | {"kind": "ab"[n % 2], "index": -n} for n in range(23)]
    dataset = build(rows, task="prompt", bucket__group_by="kind", seq_len=512)
    sampler = mmprep.SampleSampler(dataset, 4, drop_last=True, groups="round_robin")
    samples = mmprep.SampleDataset(dataset, pad_to="seq_len")
    batches = list(DataLoader(samples, batch_sampler=sampler, collate_fn=samples.collate))
    assert [set(batch["kind"]) for batch in batches] == [{"a"}, {"b"}, {"a"}, {"b"}, {"a"}] and sampler.dropped == 3
    for batch in batches:
        assert batch["position_ids"].shape == (4, 4, 512) and batch["row_index"] == [-n for n in batch["index"]]
        for place, number in enumerate(batch["index"]):
            ids = dataset.sample(number)["input_ids"][0]
            assert torch.equal(batch["input_ids"][place, -len(ids) :], ids) and batch["attention_mask"][
                place
            ].sum() == len(ids)
            assert batch["ground_truth"][place] == dataset.prompt(number).ground_truth
    halves = [list(mmprep.SampleSampler(dataset, 3, rank=rank, world_size=2)) for rank in range(2)]
    assert {number for half in halves for batch in half for number in batch} == set(range(23))
    assert samples.collate([samples[0], samples[1]])["score"] == [None, 0.5]


@pytest.mark.parametrize("workers", [0, 1])
def test_resuming_at_the_end_of_an_epoch_goes_on_with_the_next(workers, datasets):
    first, second = (
        StatefulDataLoader(Numbers(), batch_size=None, sampler=mmprep.PackSampler(datasets[0]), num_workers=workers)
        for _ in range(2)
    )
    earlier = list(first)
    second.load_state_dict(first.state_dict())
    for loader in (first, second):
        loader.sampler.set_epoch(1)
    assert list(second) == list(first) != earlier


def test_a_mixture_normalises_on_the_device(datasets):
    paths = [dataset.stored.reader.location for dataset in datasets]
    mixed = mmprep.MixedDataset([mmprep.PackedDataset(path, pixels="uint8") for path in paths])
    pack = next(pack for pack in range(len(datasets[1])) if about(datasets[1], pack)[1])
    moved = mixed.to_device(mixed[len(datasets[0]) + pack], "cpu")
    torch.testing.assert_close(moved["pixel_values"], datasets[1][pack]["pixel_values"])
    with pytest.raises(TypeError, match="PackedDataset"):
        mmprep.MixedDataset(paths)


@pytest.fixture(scope="module")
def curriculum(make_builder, mixed_rows):
    rows = [mixed_rows[number // 7 % 2] for number in range(21)]
    return make_builder()(rows, pack__max_samples=1, pack__order="manifest")


def test_a_curriculum_keeps_its_order_on_any_number_of_ranks_and_in_a_mix(curriculum, datasets):
    assert [curriculum.pack_samples(pack) for pack in mmprep.PackSampler(curriculum)] == [[n] for n in range(21)]
    before, state, _ = run_ranks(curriculum, 2, steps=3)
    assert before == [(0, 1), (2, 3), (4, 5)]
    assert run_ranks(curriculum, 3, state)[0][:3] == [(6, 14, 15), (7, 8, 9), (10, 11, 12)]
    drawn = list(mmprep.PackSampler(mmprep.MixedDataset([curriculum, datasets[1]], [1, 1], packs_per_epoch=20)))
    assert drawn[::2] == list(range(10)) and drawn[1::2] != sorted(drawn[1::2])
    assert list(mmprep.SampleSampler(curriculum, 10))[:2] == [list(range(10)), list(range(10, 20))]


def test_an_epoch_that_a_release_began_shuffled_is_finished_so(curriculum):
    """The second release drew the packs 1, 13 first, and saved this state."""
    sampler = mmprep.PackSampler(curriculum)
    sampler.load_state_dict(sampler.state_dict() | {"format": 1, "stretches": [[1, 2]]})
    assert sorted([1, 13, *sampler]) == list(range(21)) and sampler.state_dict()["format"] == 1
    sampler.set_epoch(1)
    assert list(sampler) == list(range(21))
