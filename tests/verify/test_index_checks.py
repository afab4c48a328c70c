"""The index is checked against shards to which packs were dealt at random, over many record batches."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from mmprep.dataset.folder import Folder
from mmprep.dataset.index import MEDIA, PACKS, SAMPLES, write_index
from mmprep.dataset.shards import write_pack_shard
from mmprep.dataset.version import Version
from mmprep.verify.index_checks import index_faults


@pytest.fixture
def dealt(tmp_path, monkeypatch):
    """Return the rows of 60 packs of three samples in five shards, and a function that gives their faults."""
    monkeypatch.setattr("mmprep.dataset.index.BATCH_ROWS", 7)
    folder, draw, files = Folder(str(tmp_path)), np.random.default_rng(0), {}
    packs = [{"samples": own} for own in draw.permutation(180).reshape(60, 3).tolist()]
    samples = [{"length": length, "media": []} for length in draw.integers(1, 10_000, 180).tolist()]
    for numbers in draw.permutation(60).reshape(5, 12).tolist():
        offsets = [0]
        for pack in numbers:
            for sample in packs[pack]["samples"]:
                samples[sample] |= {"pack": pack, "token_start": offsets[-1]}
                offsets.append(offsets[-1] + samples[sample]["length"])
        shard, files[shard] = write_pack_shard(folder, {"sample_offsets": np.array(offsets)})
        for pack in numbers:
            packs[pack]["shard"] = shard

    def faults():
        contents = {"media": ([], MEDIA)}
        contents |= {"samples/train": (samples, SAMPLES), "packs/train": (packs, PACKS)}
        contents |= {"samples/validation": ([], SAMPLES), "packs/validation": ([], PACKS)}
        tables = {
            title: write_index(folder, "index/", schema, [pa.Table.from_pylist(rows, schema)])[0]
            for title, (rows, schema) in contents.items()
        }
        version = Version(**dict.fromkeys(Version.__struct_fields__) | {"tables": tables, "files": files})
        with ThreadPoolExecutor(2) as threads:
            return [what for _, what in index_faults(folder, version, threads)]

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
