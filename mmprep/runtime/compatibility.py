"""These functions say whether a dataset fits a processor, or another dataset."""

import json
from functools import reduce
from typing import Any

import numpy as np

from mmprep.families.base import Family
from mmprep.families.pixels import Normalization
from mmprep.store.reader import Reader


def _essentials(definition: str | bytes) -> list[Any]:
    """Return what decides a tokenizer's ids."""
    parsed = json.loads(definition)
    added = [(token["id"], token["content"]) for token in parsed["added_tokens"]]
    return [
        added,
        parsed["model"].get("vocab"),
        parsed["model"].get("merges"),
        parsed["normalizer"],
        parsed["pre_tokenizer"],
    ]


def same_tokenizer(one: Reader, other: Reader) -> bool:
    ours, theirs = one.version.model.tokenizer, other.version.model.tokenizer
    if ours == theirs or ours is None or theirs is None:
        return ours == theirs
    return _essentials(one.folder.read(ours)) == _essentials(other.folder.read(theirs))


def processor_differences(reader: Reader, family: Family, processor: Any) -> list[str]:
    model, differences = reader.version.model, []
    if model.tokenizer is None:
        return ["task"]
    definition = getattr(processor, "tokenizer", processor).backend_tokenizer.to_str()
    if _essentials(reader.folder.read(model.tokenizer)) != _essentials(definition):
        differences.append("tokenizer")
    # A template that the recipe supplied differs on purpose, and a family's stand-in for a missing one in spelling.
    is_checkpoints = not reader.version.recipe["prompt"]["chat_template"] and model.chat_template
    if (
        is_checkpoints
        and model.chat_template != family.fallback_template
        and model.chat_template != processor.chat_template
    ):
        differences.append("chat template")
    for name, ours in family.processor_settings().items():
        theirs = reduce(lambda holder, key: getattr(holder, key, None), name.split("."), processor)
        if theirs is not None and not np.array_equal(ours, theirs):
            differences.append(name.rpartition(".")[2])
    if (images := getattr(processor, "image_processor", None)) is not None and family.normalization is not None:
        terms = Normalization.from_settings(images.to_dict(), mean=images.image_mean, std=images.image_std)
        if not np.allclose([terms.scale, terms.shift], [family.normalization.scale, family.normalization.shift]):
            differences.append("image mean or deviation")
    return differences
