from hypothesis import given
from hypothesis import strategies as st

from mmprep.io.objects import ShardRange, joined

KIB = 1 << 10
gaps_and_sizes = st.tuples(st.sampled_from("ab"), st.integers(0, 600 * KIB), st.integers(1, 5000 * KIB))


@given(st.lists(gaps_and_sizes, max_size=20))
def test_each_span_lies_in_one_request_of_its_shard(drawn):
    wanted, ends = [], {"a": 0, "b": 0}
    for shard, gap, size in drawn:
        wanted.append(ShardRange(shard, ends[shard] + gap, size))
        ends[shard] = wanted[-1].end
    requests = joined(wanted)
    assert sorted(span for held in requests.values() for span in held) == sorted(set(wanted))
    for request, held in requests.items():
        assert {span.shard for span in held} == {request.shard}
        assert (request.offset, request.end) == (min(span.offset for span in held), max(span.end for span in held))
        assert request.size <= max(4096 * KIB, *(span.size for span in held))


def test_near_spans_are_joined_and_far_ones_are_not():
    wanted = [ShardRange("a", 900 * KIB, 5), ShardRange("a", 10, 10), ShardRange("b", 20, 1), ShardRange("a", 100, 20)]
    assert list(joined(wanted)) == [ShardRange("a", 10, 110), ShardRange("a", 900 * KIB, 5), ShardRange("b", 20, 1)]
