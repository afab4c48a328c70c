import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmprep.packing.bins import next_fit, subset_sum
from mmprep.packing.buckets import fill_batches
from mmprep.packing.order import permutation


@st.composite
def problems(draw):
    capacity = draw(st.sampled_from([1, 7, 100, 8192, 131_072]))
    return np.array(draw(st.lists(st.integers(1, capacity), min_size=1, max_size=60))), capacity


@given(problems(), st.integers(0, 5))
def test_no_pack_is_empty_or_overfull_and_no_two_would_fit_in_one(problem, seed):
    lengths, capacity = problem
    loads = np.sort(np.bincount(subset_sum(lengths, capacity, seed=seed), lengths))
    assert loads[0] > 0 and loads[-1] <= capacity
    assert len(loads) == 1 or loads[0] + loads[1] > capacity


@given(problems())
def test_next_fit_keeps_order_and_opens_a_pack_only_when_it_must(problem):
    lengths, capacity = problem
    packs = next_fit(lengths, capacity)
    loads = np.bincount(packs, lengths)
    assert set(np.diff(packs)) <= {0, 1} and loads.max() <= capacity
    assert (loads[:-1] + lengths[np.flatnonzero(np.diff(packs)) + 1] > capacity).all()


@given(problems(), st.none() | st.integers(1, 5))
def test_batches_stay_within_their_budget(problem, most):
    sizes, budget = problem
    batches = fill_batches(sizes, budget=budget, max_samples=most)
    for number in range(batches.max() + 1):
        members = sizes[batches == number]
        assert 0 < members.max() * len(members) <= budget and len(members) <= (most or len(sizes))


@pytest.mark.parametrize(("shape", "target"), [(("lognormal", 6.8, 0.8), 0.999), (("normal", 2600, 500), 0.991)])
def test_fill(shape, target):
    lengths = getattr(np.random.default_rng(1), shape[0])(*shape[1:], 20_000).clip(16, 8192).astype(int)
    assert lengths.sum() / (subset_sum(lengths, 8192, seed=0).max() + 1) / 8192 >= target


def test_order_depends_on_the_seed_alone():
    assert sorted(permutation(1000, 1)) == list(range(1000))
    assert (permutation(1000, 1) == permutation(1000, 1)).all()
    assert (permutation(1000, 1) == permutation(1000, 2)).sum() < 10
    assert abs(np.corrcoef(permutation(1000, 1), np.arange(1000))[0, 1]) < 0.1
