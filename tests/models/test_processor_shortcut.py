"""Pixels are taken from a processor before it makes floats of them, where that gives what the floats give."""

import json

import pytest
import torch
from PIL import Image

from mmprep.executors.local import LocalExecutor
from tests.support import processor_checkpoints
from tests.support.media import scene
from tests.support.rows import image_row

pytestmark = pytest.mark.slow


def takes_the_shortcut(build):
    return "channels" in json.loads((build.out / "dataset.json").read_text())["layout"]["family"]["media"]["image"]


def test_a_processor_that_differs_only_on_the_builds_items_gets_its_floats_back(build, processor, tmp_path):
    model = processor_checkpoints.make("mistral3", tmp_path / "model", None)
    paths = [tmp_path / f"{number}.png" for number in range(160)]
    for number, path in enumerate(paths):
        scene(84 if number else 112, 56, number).save(path)

    def assert_has_the_processors_pixels(dataset):
        for number in range(len(dataset.samples)):
            expected = processor(model).image_processor(Image.open(paths[number]), return_tensors="pt")["pixel_values"]
            if number:
                expected[..., -1, :] = 0
            torch.testing.assert_close(dataset.sample(number)["pixel_values"], expected)

    build.executor = LocalExecutor(1, preload=["tests.support.odd_processor"])
    assert_has_the_processors_pixels(build([image_row(paths[0])], model))
    assert takes_the_shortcut(build)
    assert_has_the_processors_pixels(build(list(map(image_row, paths)), model))
    assert not takes_the_shortcut(build) and build.last.media_decoded == len(paths)
    build(None, model)
    assert not takes_the_shortcut(build) and build.last.media_decoded == 0
