"""Stored samples → a model's token arguments, packed into one row or padded into several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmprep.families.base import Family
from mmprep.packing.batches import round_up
from mmprep.store.schemas import TRAINED, TYPE_SHIFT
from mmprep.store.tables import offsets_of, ranges
from mmprep.store.version import Layout

IGNORE = -100


@dataclass(frozen=True)
class StoredTokens:
    """The tokens of some samples, one sample after another."""

    lengths: np.ndarray
    input_ids: np.ndarray
    token_flags: np.ndarray
    positions: np.ndarray | None = None
    last_tokens: np.ndarray | None = None  # each sample's last label, where labels are shifted

    @classmethod
    def joined(cls, pieces: Sequence["StoredTokens"]) -> "StoredTokens":
        names = [name for name, value in vars(pieces[0]).items() if value is not None]
        return cls(**{name: np.concatenate([getattr(piece, name) for piece in pieces]) for name in names})


def _placed(
    tokens: StoredTokens, family: Family, layout: Layout, starts: np.ndarray, shape: tuple[int, int]
) -> dict[str, Any]:
    """Put each sample at its start in an array of `shape`, counted row by row, and pad the rest."""
    places = ranges(starts, tokens.lengths)

    def spread(values: np.ndarray, fill: int) -> np.ndarray:
        result = np.full(shape[0] * shape[1], fill, np.int64)
        result[places] = values
        return result.reshape(shape)

    ids = tokens.input_ids.astype(np.int64)
    inputs = {"input_ids": spread(ids, layout.pad_token_id), "attention_mask": spread(np.ones(1), 0)}
    if tokens.last_tokens is not None:
        ids = np.roll(ids, -1)
        ids[np.cumsum(tokens.lengths) - 1] = tokens.last_tokens
    if layout.task != "prompt":
        inputs["labels"] = spread(np.where(tokens.token_flags & TRAINED, ids, IGNORE), IGNORE)
    inputs["position_ids"] = spread(places - np.repeat(starts, tokens.lengths), 0)
    if tokens.positions is not None:
        inputs["position_ids"] = np.stack([inputs["position_ids"], *(spread(row, 0) for row in tokens.positions.T)])
    if "mm_token_type_ids" in family.extra_token_inputs:
        inputs["mm_token_type_ids"] = spread(tokens.token_flags >> TYPE_SHIFT, 0)
    return inputs


def padded_length(pad_to: int | str | None, layout: Layout) -> int | None:
    if pad_to == "seq_len":
        return layout.seq_len
    if pad_to is not None and not (isinstance(pad_to, int) and pad_to > 0):
        raise ValueError(f'pad_to is {pad_to!r}; it must be a number of tokens, or "seq_len"')
    return pad_to


def _check_room(length: int, pad_to: int | None) -> None:
    if pad_to is not None and length > pad_to:
        raise ValueError(f"pad_to is {pad_to:,}, and a row has {length:,} tokens; raise it")


def packed(tokens: StoredTokens, family: Family, layout: Layout, *, pad_to: int | None = None) -> dict[str, Any]:
    """One row. A model tells its samples apart by their positions, but only with no mask and no cache."""
    sizes = round_up(tokens.lengths, layout.align)
    starts = offsets_of(sizes)
    _check_room(int(starts[-1]), pad_to)
    if pad_to is not None and pad_to > starts[-1]:
        sizes = np.append(sizes, pad_to - starts[-1])
    bounds = offsets_of(sizes)
    inputs = _placed(tokens, family, layout, starts[:-1], (1, int(bounds[-1])))
    # Positions run on through a sample's padding, so that they mark the same boundaries as `cu_seq_lens`.
    padding = inputs.pop("attention_mask") == 0
    inputs["position_ids"][..., padding] = ranges(np.zeros_like(sizes), sizes)[padding[0]]
    if family.shifts_labels:
        lengths = np.append(tokens.lengths, sizes[len(tokens.lengths) :])
        return _megatron(inputs) | {"packed_seq_params": _packed_seq_params(lengths, sizes)}
    if "seq_idx" in family.extra_token_inputs:
        inputs["seq_idx"] = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[None]
    for side in "qk":
        inputs[f"cu_seq_lens_{side}"], inputs[f"max_length_{side}"] = bounds.astype(np.int32), int(sizes.max())
    return inputs | {"use_cache": False}


def padded(
    tokens: StoredTokens, family: Family, layout: Layout, *, pad_to: int | None = None, left: bool = False
) -> dict[str, Any]:
    """A row for each sample, padded on the right for training and on the left for generation."""
    _check_room(int(tokens.lengths.max()), pad_to)
    width = pad_to or int(round_up(tokens.lengths, layout.align).max())
    starts = np.arange(len(tokens.lengths)) * width
    if layout.task == "prompt" or (left and not family.shifts_labels):
        return _placed(tokens, family, layout, starts + width - tokens.lengths, (len(starts), width))
    inputs = _placed(tokens, family, layout, starts, (len(starts), width))
    if layout.task == "asr":
        return {"labels": inputs["labels"]}  # The model makes its decoder's input from them.
    if family.shifts_labels:
        return _megatron(inputs | {"position_ids": np.tile(np.arange(width), (len(starts), 1))})
    return inputs | {"use_cache": False}


def _megatron(inputs: dict[str, Any]) -> dict[str, Any]:
    labels = inputs["labels"]
    mask = (labels >= 0).astype(np.float32)
    return {"tokens": inputs["input_ids"], "labels": labels, "loss_mask": mask, "position_ids": inputs["position_ids"]}


def _packed_seq_params(lengths: np.ndarray, sizes: np.ndarray) -> dict[str, Any]:
    """Return the arguments of Megatron's `PackedSeqParams`."""
    fields: dict[str, Any] = {"qkv_format": "thd"}
    for side in ("q", "kv"):
        fields[f"cu_seqlens_{side}"] = offsets_of(lengths).astype(np.int32)
        fields[f"cu_seqlens_{side}_padded"] = offsets_of(sizes).astype(np.int32)
        fields[f"max_seqlen_{side}"] = int(sizes.max())
    return fields


def alone(tokens: StoredTokens, family: Family, layout: Layout) -> dict[str, Any]:
    """One sample as the model's processor returns it, which leaves positions to the model."""
    if family.shifts_labels:
        return padded(tokens, family, layout, pad_to=int(tokens.lengths[0]))
    inputs = _placed(tokens, family, layout, np.zeros(1, np.int64), (1, int(tokens.lengths[0])))
    del inputs["position_ids"]
    return inputs


def clips(tokens: StoredTokens, details: list[dict[str, Any]]) -> dict[str, Any]:
    """What a batch says about its clips, whose stored "tokens" are their frame numbers."""
    indices = tokens.input_ids.astype(np.int64).reshape(len(details), -1)
    numbers = {name: np.array([each[name] for each in details]) for name in ("source_fps", "achieved_fps", "window")}
    ends = {"first_frame": indices[:, 0].copy(), "last_frame": indices[:, -1].copy()}
    return {"captions": [each["caption"] for each in details], **numbers, **ends, "frame_indices": indices}
