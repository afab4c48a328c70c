"""A batch's logits give its loss, whatever its layout and its loss weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy, pad

from mmprep.loader.batch import Batch
from mmprep.models.batch_formats import IGNORE, LOSS_WEIGHTS


class Targets(NamedTuple):
    """Both are [rows, tokens], in line with the logits: each place has the token that is predicted there."""

    labels: torch.Tensor
    weights: torch.Tensor  # float32; 0 where nothing is trained on

    @classmethod
    def of(cls, batch: Mapping[str, Any]) -> "Targets":
        batch = batch.with_labels() if isinstance(batch, Batch) else batch
        labels = batch.get("shift_labels", batch.get("labels"))
        if labels is None:
            raise ValueError(
                "this batch has no labels. A prompt has none; and one with loss weights loses them when it is copied "
                "into a dict, so move it with batch.to(device)"
            )
        weights = batch.get(LOSS_WEIGHTS, batch.get("loss_mask", labels != IGNORE)).float()
        if "shift_labels" in batch or "input_ids" not in batch:  # Those of Megatron and Whisper are shifted too.
            return cls(labels, weights)
        return cls(pad(labels[:, 1:], (0, 1), value=IGNORE), pad(weights[:, 1:], (0, 1)))

    @property
    def is_trained(self) -> torch.Tensor:
        return self.labels != IGNORE

    def token_losses(self, logits: torch.Tensor, *, smoothing: float = 0.0) -> torch.Tensor:
        """Return the cross-entropy of each trained token, in float32."""
        if logits.shape[:2] != self.labels.shape:
            shapes = f"the logits are {list(logits.shape)}, and the labels {list(self.labels.shape)}"
            raise ValueError(f"{shapes}; they must agree")
        predictions = logits[self.is_trained.to(logits.device)].float()
        labels = self.labels[self.is_trained].to(logits.device)
        return cross_entropy(predictions, labels, reduction="none", label_smoothing=smoothing)

    def mean(self, token_losses: torch.Tensor) -> torch.Tensor:
        """Return the weighted mean of a value for each trained token; 0 if there is none."""
        weights = self.weights[self.is_trained].to(token_losses.device)
        return (token_losses * (weights / weights.sum())).sum()


def loss(logits: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    """Return sum(weight × loss) / sum(weight) over a batch's trained tokens, in float32.

    Without loss weights, that is the model's own mean. A batch with no trained token gives 0.

    Args:
        logits: the model's output for `batch`, [rows, tokens, vocabulary].
        batch: a pack, a sample, or a share from `split_sequence`.
    """
    targets = Targets.of(batch)
    return targets.mean(targets.token_losses(logits))
