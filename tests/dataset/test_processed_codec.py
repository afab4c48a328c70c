"""A processor's tensors come back as they were, and take a byte a value wherever they hold whole pixels."""

import numpy as np
import pytest
import torch
from torchvision.transforms.v2.functional import normalize

from mmprep.media.processed import ProcessedItem, Quantisation, Tensor
from mmprep.models.pixels import CLIP_MEAN, CLIP_STD, Normalization
from mmprep.models.processor.joining import Join, Rule, joined

TERMS = Normalization.from_settings({}, mean=CLIP_MEAN, std=CLIP_STD)
WAYS = [Quantisation(TERMS.scale, TERMS.shift, run) for run in (1, 250 * 300)]


def normalised(seed=0):
    pixels = torch.randint(256, (2, 3, 250, 300), generator=torch.Generator().manual_seed(seed))
    return normalize(pixels / 255, list(CLIP_MEAN), list(CLIP_STD))


@pytest.mark.parametrize(
    ("change", "bytes_a_value"),
    [
        (lambda values: values, 1),
        (lambda values: values.permute(0, 2, 3, 1), 1),
        (lambda values: torch.cat([values, torch.zeros_like(values)]), 1.125),  # padded after normalising
        (lambda values: values.bfloat16().float(), 4),
        (lambda values: values.index_fill(3, torch.tensor([299]), float("nan")), 4),
        (lambda values: values.long(), 8),
    ],
)
def test_a_tensor_comes_back(change, bytes_a_value):
    array = change(normalised()).numpy()
    stored = ProcessedItem({"x": Tensor.of(array, WAYS)}, Tensor.of(np.zeros(1, np.int16))).to_array()
    back = ProcessedItem.from_array(stored).tensors["x"].array()
    assert back.dtype == array.dtype and stored.size / array.size == pytest.approx(bytes_a_value, abs=0.001)
    np.testing.assert_allclose(back, array, rtol=0, atol=1e-6)


def test_items_are_joined_within_samples_and_across_them():
    one, other = normalised(1)[None], normalised(2)[None]
    item, second = ({"x": Tensor.of(each.numpy(), WAYS), "n": Tensor.of(np.array([1]))} for each in (one, other))
    batch = joined([[item, second], [], [second]], {"x": Rule(Join(1), Join(0, fill=-1)), "n": Rule(Join(None))})
    expected = torch.cat([torch.cat([one, other], 1), torch.cat([other, -torch.ones_like(one)], 1)])
    np.testing.assert_allclose(batch["x"].array(), expected, rtol=0, atol=1e-6)
    assert batch["n"].array().tolist() == [2, 1]
