"""The index is checked against shards to which packs were dealt at random, as in an earlier format."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from mmprep.dataset.catalog import Catalog, Lists
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import MEDIA, PACK_LIST, PACKS, SAMPLE_ORDER, SAMPLES, write_index
from mmprep.dataset.parts import PartEntry
from mmprep.dataset.shards import write_pack_shard
from mmprep.dataset.version import Version
from mmprep.verify.index_checks import index_faults


@pytest.fixture
def dealt(tmp_path):
    """Return the rows of 60 packs of three samples in five shards, and a function that gives their faults."""
    folder, draw, files = Folder(str(tmp_path)), np.random.default_rng(0), {}
    packs = [{"samples": own} for own in draw.permutation(180).reshape(60, 3).tolist()]
    samples = [{"length": length, "media": []} for length in draw.integers(1, 10_000, 180).tolist()]
    for numbers in draw.permutation(60).reshape(5, 12).tolist():
        offsets = [0]
        for pack in numbers:
            for sample in packs[pack]["samples"]:
                samples[sample] |= {"pack": pack, "token_start": offsets[-1]}
                offsets.append(offsets[-1] + samples[sample]["length"])
        shard, info, _ = write_pack_shard(folder, {"sample_offsets": np.array(offsets)})
        files[shard] = info
        for pack in numbers:
            packs[pack] |= {"shard": shard, "tokens": sum(samples[each]["length"] for each in packs[pack]["samples"])}

    def faults(listed_packs=range(60), listed_samples=180):
        contents = (samples, SAMPLES), (packs, PACKS), ([], MEDIA)
        names = [write_index(folder, "any", pa.Table.from_pylist(rows, schema), files) for rows, schema in contents]
        listed = pa.Table.from_pylist([{"part": 0, "row": row} for row in listed_packs], PACK_LIST)
        order = pa.Table.from_pylist([{"part": 0, "count": listed_samples}], SAMPLE_ORDER)
        pack_lists, orders = ({"train": table, "validation": table[:0]} for table in (listed, order))
        tables, size = Lists([PartEntry("train", *names, 180, 60, 0, "")], [], pack_lists, orders, files).write(folder)
        version = Version(
            **dict.fromkeys(Version.__struct_fields__) | {"recipe": {}, "tables": tables, "total_bytes": size}
        )
        with ThreadPoolExecutor(2) as threads:
            return [what for _, what in index_faults(Catalog(folder, version), threads)]

    return samples, packs, faults


def test_packs_may_lie_in_any_shard(dealt):
    assert dealt[2]() == []


@pytest.mark.parametrize(
    ("column", "value", "said"),
    [("length", 10_001, "where its"), ("token_start", 1, "where its"), ("pack", 60, "once"), ("media", [0], "lacks")],
)
def test_one_wrong_sample_is_found(column, value, said, dealt):
    samples, _, faults = dealt
    samples[-1][column] = value
    (fault,) = faults()
    assert said in fault


@pytest.mark.parametrize("change", ["repeated", "dropped", "unknown", "other shard", "no shard"])
def test_one_wrong_pack_is_found(change, dealt):
    _, packs, faults = dealt
    own, other = packs[-1]["samples"], next(pack["shard"] for pack in packs if pack["shard"] != packs[-1]["shard"])
    packs[-1] |= {
        "repeated": {"samples": [own[0], *own[:2]]},
        "dropped": {"samples": own[:2]},
        "unknown": {"samples": [*own[:2], 180]},
        "other shard": {"shard": other},
        "no shard": {"shard": "packs/gone.safetensors"},
    }[change]
    (fault,) = faults()
    assert ("where its" if "shard" in change else "once") in fault


@pytest.mark.parametrize(
    "lists", [{"listed_packs": range(59)}, {"listed_packs": [*range(59), 0]}, {"listed_samples": 179}]
)
def test_a_list_that_leaves_something_out_is_found(lists, dealt):
    (fault,) = dealt[2](**lists)
    assert "exactly once" in fault
