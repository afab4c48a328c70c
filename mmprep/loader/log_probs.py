"""A batch's logits give the log-probability of each of its sequences, in either layout."""

from collections.abc import Mapping
from typing import Any

import torch

from mmprep.loader.losses import Targets


def sequence_log_probs(logits: torch.Tensor, batch: Mapping[str, Any], *, average: bool = False) -> torch.Tensor:
    """Return the log-probability of each sequence's trained tokens, in float32 and in the batch's order.

    In a batch of preference pairs, all chosen sequences come first: `chosen, rejected = result.chunk(2)`. Padding and
    dummy media give no value.

    Args:
        logits: the model's output for `batch`, [rows, tokens, vocabulary].
        batch: a pack or a sample, with its `labels`.
        average: True gives the mean over a sequence's trained tokens, as ORPO and SimPO take it, and not the sum.
    """
    targets = Targets.of(batch)
    by_token = -targets.token_losses(logits)
    counts = sequence_numbers(batch)[targets.is_trained].unique_consecutive(return_counts=True)[1].to(logits.device)
    sums = torch.stack([piece.sum() for piece in by_token.split(counts.tolist())])
    return sums / counts if average else sums


def sequence_numbers(batch: Mapping[str, Any]) -> torch.Tensor:
    """Return the number of each token's sequence. A padded batch has one in each row; in a pack, positions restart."""
    labels = Targets.of(batch).labels
    if "attention_mask" in batch:
        return torch.arange(len(labels), device=labels.device)[:, None].expand_as(labels)
    text_positions = batch["position_ids"].reshape(-1, labels.shape[1])[:1]
    return (text_positions == 0).cumsum(1) - 1
