"""The model's arguments for one sample are held to those that the reference makes."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mmprep.models.base import Family
from mmprep.models.batch_formats import IGNORE
from mmprep.oracles.answers import TRAINED, UNTRAINED
from mmprep.oracles.base import Expected
from mmprep.verify.findings import Evidence, MismatchError
from mmprep.verify.plain_decode import psnr

_FEATURE_TOLERANCE = 0.01
_KEYS_BY_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")


class PixelMismatchError(MismatchError):
    """The pixels differ, and the tokens and grids do not."""


def unshifted(sample: dict[str, Any], last_token: int) -> dict[str, Any]:
    """Return a sample of Megatron's format with the ids and the labels of transformers'."""
    if not torch.equal(sample["loss_mask"] > 0, sample["labels"] != IGNORE):
        raise MismatchError("its loss_mask does not match its labels")
    ids = torch.cat([sample["tokens"], torch.tensor([[last_token]])], 1)
    return sample | {"input_ids": ids, "labels": torch.cat([torch.tensor([[IGNORE]]), sample["labels"]], 1)}


def cut_like(ours: torch.Tensor, whole: Expected, kept: Expected, *, side: str, is_prompt: bool) -> Expected:
    """Return what is left of `whole` when it is cut on that side to our length. `kept` lacks the media that is lost."""
    theirs, length = whole.inputs["input_ids"][0], ours.shape[1]
    if len(theirs) <= length:
        raise MismatchError(f"it is said to be cut, and has {length:,} of the reference's {len(theirs):,} tokens")
    head = 0 if side == "left" else length
    if side != "left" and is_prompt:  # A prompt keeps its end, so it is cut where it first departs from the whole.
        departures = torch.nonzero(ours[0] != theirs[:length])
        head = int(departures[0]) if len(departures) else length - 1
    places = np.r_[:head, len(theirs) - (length - head) : len(theirs)]
    tokens = {key: whole.inputs[key][:, places] for key in _KEYS_BY_TOKEN if key in whole.inputs}
    return replace(whole, inputs=kept.inputs | tokens, trained=None if whole.trained is None else whole.trained[places])


def check_inputs(ours: dict[str, Any], expected: Expected, family: Family, *, min_psnr: float | None) -> Evidence:
    """Raise `MismatchError` at the first difference. Pixels are left out if `min_psnr` is None."""
    evidence = Evidence([], list(expected.unchecked), list(expected.purposes))
    for key in sorted(expected.inputs, key=lambda key: (key != "input_ids", key in family.pixel_keys)):
        theirs = expected.inputs[key]
        if key not in ours or ours[key].shape != theirs.shape:
            shape = list(ours[key].shape) if key in ours else None
            raise MismatchError(f"{key} has the shape {shape}, and theirs {list(theirs.shape)}")
        if key not in family.pixel_keys:
            _check_equal(key, ours[key], theirs)
        elif min_psnr is not None:
            score = psnr(ours[key], theirs, 255 * max(family.normalization_of(key).scale))
            if score < min_psnr:
                raise PixelMismatchError(f"{key} are {score:.0f} dB from theirs")
    evidence.checked.append("ids")
    if "labels" in expected.inputs:
        evidence.checked.append("labels")
    elif expected.trained is not None:
        _check_labels(ours["labels"][0].numpy(), expected.inputs["input_ids"][0].numpy(), expected.trained)
        evidence.checked.append("labels")
    elif "labels" in ours:
        evidence.unchecked.append("labels, since the answers cannot be told apart in this template's text")
    return evidence


def _check_equal(key: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    is_right = (ours - theirs).abs() <= _FEATURE_TOLERANCE if ours.is_floating_point() else ours == theirs
    if not is_right.all():
        place = tuple(torch.nonzero(~is_right)[0].tolist())
        raise MismatchError(f"{key} differ: {ours[place].item()} at {list(place)}, and theirs {theirs[place].item()}")


def _check_labels(labels: np.ndarray, ids: np.ndarray, asked: np.ndarray) -> None:
    asked = np.r_[UNTRAINED, asked[1:]]  # Nothing predicts a sample's first token.
    is_trained = labels != IGNORE
    faults = {
        "is trained on, and is no part of an answer to train on": is_trained & (asked == UNTRAINED),
        "is part of an answer, and is not trained on": ~is_trained & (asked == TRAINED),
        "has another token for its label": is_trained & (labels != ids),
    }
    for fault, where in faults.items():
        if where.any():
            raise MismatchError(f"labels differ: token {where.argmax()} {fault}")
