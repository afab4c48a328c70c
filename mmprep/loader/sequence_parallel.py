"""A batch is split along its tokens, for the ranks that run one sequence together."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal

import torch

from mmprep.loader.batch import Batch, withhold_weights
from mmprep.loader.losses import Targets
from mmprep.models.batch_formats import IGNORE, LOSS_WEIGHTS

_PADDING = -1  # as a place among the batch's tokens
_TOKEN_KEYS = ("input_ids", "tokens", "attention_mask", "position_ids", "mm_token_type_ids", "seq_idx")


class Share(Batch):
    """One rank's tokens of a batch. Its media and its boundaries are those of the whole, padded batch."""

    places: torch.Tensor  # where each of its tokens lies in the batch; -1 for padding
    loss_scale: float  # The mean over the ranks of `loss_scale` × a share's loss is the batch's loss.


def split_sequence(
    batch: Mapping[str, Any], rank: int, size: int, layout: Literal["contiguous", "zigzag"] = "contiguous"
) -> Share:
    """Return one rank's share of a batch. Its `shift_labels` are in line with its logits, and it has no `labels`.

    Args:
        rank, size: this rank's place in its group, and the number of ranks in that.
        layout: "contiguous" pads the batch, and cuts it into `size` runs, as Ulysses takes it. "zigzag" pads each
            sample, cuts it into 2 × `size` runs, and gives a rank one from each end, as ring attention and Megatron do.
    """
    if not 0 <= rank < size:
        raise ValueError(f"rank is {rank} and size {size}; rank must be from 0 to size - 1")
    if layout not in ("contiguous", "zigzag"):
        raise ValueError(f'layout is {layout!r}; it must be "contiguous" or "zigzag"')
    if "position_ids" not in batch or isinstance(batch, Share):
        raise ValueError("only a whole batch with position_ids can be split; give a pack, as dataset[i] returns it")
    whole = batch.with_labels() if isinstance(batch, Batch) else Batch(batch)
    lengths = _sample_lengths(whole)
    sizes, own = (_contiguous if layout == "contiguous" else _zigzag)(lengths, rank, size)
    places = _places(lengths, sizes)

    share = Share(whole | _boundaries(whole, sizes))
    vars(share).update(vars(whole), places=places[own])
    is_padding, nearest_token = share.places == _PADDING, places.cummax(0).values[own]

    def taken(values: torch.Tensor, fill: int | None) -> torch.Tensor:
        chosen = values[..., nearest_token.to(values.device)]
        return chosen if fill is None else chosen.masked_fill(is_padding.to(values.device), fill)

    is_megatrons = "loss_mask" in whole
    fills = dict.fromkeys(("input_ids", "tokens"), whole._pad_token_id)
    # ms-swift knows padding by its position. Megatron may look positions up in a table.
    others = {"position_ids": 0 if is_megatrons else -1, "seq_idx": None}
    for key in whole.keys() & {*_TOKEN_KEYS, *whole._token_keys}:
        share[key] = taken(whole[key], (fills | others).get(key, 0))

    targets = Targets.of(whole)
    share["shift_labels"], weights = taken(targets.labels, IGNORE), taken(targets.weights, 0)
    share.loss_scale = size * float(weights.sum()) / (float(targets.weights.sum()) or 1)
    del share["labels"]
    if is_megatrons:
        share.update(labels=share["shift_labels"], loss_mask=weights)
    elif LOSS_WEIGHTS in whole:
        share[LOSS_WEIGHTS] = weights
        withhold_weights(share)
    return share


def _sample_lengths(batch: Batch) -> list[int]:
    """Return the lengths of a pack's samples, or of a padded batch's rows."""
    positions = batch["position_ids"]
    width = positions.shape[-1]
    if "attention_mask" in batch:
        return [width]
    starts = (positions.reshape(-1, width)[0] == 0).nonzero()[:, 0].tolist()
    return [stop - start for start, stop in pairwise([*starts, width])]


def _contiguous(lengths: list[int], rank: int, size: int) -> tuple[list[int], torch.Tensor]:
    """Return each sample's size with its padding, and which tokens of the padded batch are the rank's."""
    sizes = [*lengths[:-1], lengths[-1] + -sum(lengths) % size]
    return sizes, torch.arange(sum(sizes)).view(size, -1)[rank]


def _zigzag(lengths: list[int], rank: int, size: int) -> tuple[list[int], torch.Tensor]:
    sizes = [length + -length % (2 * size) for length in lengths]
    samples = torch.arange(sum(sizes)).split(sizes)
    return sizes, torch.cat([sample.view(2 * size, -1)[[rank, -1 - rank]].flatten() for sample in samples])


def _places(lengths: list[int], sizes: list[int]) -> torch.Tensor:
    """Return where each token of the padded batch comes from: lengths 1, 2 and sizes 2, 2 give 0 -1 1 2."""
    samples = torch.arange(sum(lengths)).split(lengths)
    padded = (
        torch.nn.functional.pad(sample, (0, size - len(sample)), value=_PADDING)
        for sample, size in zip(samples, sizes, strict=True)
    )
    return torch.cat(list(padded))


def _boundaries(batch: Mapping[str, Any], sizes: list[int]) -> dict[str, Any]:
    """Return the arguments that say where samples end, now that they have these sizes."""
    found: dict[str, Any] = {}
    for key, value in batch.items():
        if key in ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens_q_padded", "cu_seqlens_kv_padded"):
            found[key] = torch.tensor([0, *sizes]).cumsum(0).to(value)
        elif key in ("max_length_q", "max_length_k", "max_seqlen_q", "max_seqlen_kv"):
            found[key] = max(sizes)
        elif key == "packed_seq_params":
            found[key] = value | _boundaries(value, sizes)
    return found
