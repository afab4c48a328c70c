"""A batch's memory is used again, and never while any part of the batch is held."""

import numpy as np
import pytest
import torch

from mmprep.loader import arrays
from mmprep.loader.arrays import Buffers, TensorAllocator

SHAPE = (16, 1024)


@pytest.fixture
def filled(monkeypatch):
    monkeypatch.setattr(arrays, "LEAST_BYTES", 1)
    pool = Buffers()

    def filled(value, shape=SHAPE):
        allocator = TensorAllocator(pool)
        array = allocator.allocate(shape, np.float32)
        was = float(array[0, 0])
        array[...] = value
        return allocator.as_tensors(array), was

    return filled


@pytest.mark.parametrize(
    "part", [lambda pixels: pixels[3:5], lambda pixels: pixels.detach().numpy()[3], lambda pixels: pixels.T.data]
)
def test_memory_is_used_again_only_when_no_view_is_left(filled, part):
    held = part(filled(1)[0])
    other, was = filled(2)
    assert was == 0 and (torch.as_tensor(held) == 1).all()
    del held
    assert filled(3)[1] == 1 and (other == 2).all()


@pytest.mark.parametrize(("rows", "is_reused"), [(17, False), (16, True), (7, True)])
def test_a_spare_must_be_large_enough(filled, rows, is_reused):
    filled(1)
    pixels, was = filled(2, (rows, SHAPE[1]))
    assert pixels.shape == (rows, SHAPE[1]) and (was == 1) == is_reused
