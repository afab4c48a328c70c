import random

import pytest
import torch
from torch.nn import functional

from mmprep.errors import UsageError
from mmprep.packing.chunks import blocks
from tests.support import reference
from tests.support.rows import chat, reasons


def test_the_fold_of_a_4_by_4_grid():
    assert blocks([(1, 4, 4)], size=2, steps=1).ravel().tolist() == [
        0,
        1,
        4,
        5,
        2,
        3,
        6,
        7,
        8,
        9,
        12,
        13,
        10,
        11,
        14,
        15,
    ]


def units_of(sample, steps_together):
    """Return the spans that must stay whole, from the model's own inputs."""
    units = []
    for number, kind in ((1, "image"), (2, "video")):
        places = (sample["mm_token_type_ids"][0] == number).nonzero()[:, 0].tolist()
        for steps, rows, columns in sample.get(f"{kind}_grid_thw", torch.empty(0)).tolist():
            together = steps_together if kind == "video" else 1
            for _ in range(steps // together):
                size = together * rows * columns // 4
                units.append((places[0], places[size - 1] + 1))
                del places[:size]
    return units


def assert_pools(grids, fold, focus, size, steps, pool):
    """Each token's value is its number, so a pooled value says which tokens went into it."""
    values = torch.arange(len(fold), dtype=torch.float64)
    assert sorted(fold.tolist()) == values.tolist()
    shapes = [(times, rows // 2, columns // 2) for times, rows, columns in grids.tolist()]
    pieces = [
        piece.view(shape) for piece, shape in zip(values.split([a * b * c for a, b, c in shapes]), shapes, strict=True)
    ]
    pooled = [
        functional.avg_pool3d(piece[None], size) if steps > 1 else functional.avg_pool2d(piece, size)
        for piece in pieces
    ]
    assert torch.allclose(
        values[fold].view(-1, steps * size**2).mean(1), torch.cat([each.flatten() for each in pooled])
    )
    if pool == "mean":
        assert focus is None
    else:
        at = {"start": 0, "center": size // 2, "end": size - 1}[pool]
        picked = [piece[at if steps > 1 else 0 :: steps, at::size, at::size].flatten() for piece in pieces]
        assert focus.tolist() == torch.cat(picked).tolist()


@pytest.mark.parametrize("seed", range(16))
def test_chunks_tile_the_sample_greedily_and_pool_as_torch_does(seed, build, mixed_rows, model):
    draw = random.Random(seed)
    name, size, in_time = draw.choice(["qwen2_5_vl", "qwen3_vl"]), draw.choice([1, 2, 3]), draw.random() < 0.5
    pool, most, steps = ("mean", "start", "center", "end")[seed % 4], draw.randint(110, 200), size if in_time else 1
    settings = {"max_tokens": most, "focus_size": size, "pool_time": in_time, "focus_pool": pool}
    dataset = build(
        [*mixed_rows, chat("word " * 300, "b")],
        name,
        video__fps=9,
        **{f"chunks__{key}": value for key, value in settings.items()},
    )
    assert not reasons(dataset)
    for number in range(6):
        sample, chunks = dataset.sample(number), dataset.chunks(number)
        units, types = dict(units_of(sample, steps)), sample["mm_token_type_ids"][0]
        assert [chunk.start for chunk in chunks] + [len(types)] == [0] + [chunk.end for chunk in chunks]
        for chunk in chunks:
            assert 0 < chunk.end - chunk.start <= most and not any(
                start < chunk.end < end for start, end in units.items()
            )
            assert chunk is chunks[-1] or units.get(chunk.end, chunk.end + 1) - chunk.start > most
            for code, kind in ((1, "image"), (2, "video")):
                grids, fold, focus = (
                    getattr(chunk, f"{kind}_{field}") for field in ("grid_thws", "fold_idx", "focus_idx")
                )
                if count := (types[chunk.start : chunk.end] == code).sum():
                    assert len(fold) == count
                    assert_pools(grids, fold, focus, size, steps if kind == "video" else 1, pool)
                else:
                    assert grids is fold is focus is None
    lists = dataset.pack_chunks(0)
    for sample, padded in zip(dataset.pack_samples(0), lists, strict=True):
        own = [(chunk.start, chunk.end) for chunk in dataset.chunks(sample)]
        assert [(chunk.start, chunk.end) for chunk in padded] == own + [(own[-1][1],) * 2] * (len(lists[0]) - len(own))
    if seed < 3:
        reference.assert_packs_equal_samples_alone(model(name), dataset)


@pytest.mark.slow
def test_the_steps_of_one_video_join_and_a_unit_too_large_is_a_reject(build, mixed_rows):
    dataset = build(mixed_rows, chunks__max_tokens=4000)
    assert torch.equal(dataset.chunks(4)[0].video_grid_thws, dataset.sample(4)["video_grid_thw"])
    assert reasons(build(None, chunks__max_tokens=30)) == dict.fromkeys((2, 3, 5), "chunk_too_small")
    with pytest.raises(UsageError, match="Qwen-VL"):
        build(None, "smolvlm", chunks__max_tokens=4000)
