"""This mixin gives a trainer loss weights, and a log of each source's loss. Both need the loss of each token."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object

from mmprep.errors import UsageError
from mmprep.integrations._loading import SOURCE_NAMES
from mmprep.integrations._training import PackTraining
from mmprep.loader.log_probs import sequence_numbers
from mmprep.loader.losses import Targets
from mmprep.models.batch_formats import LOSS_WEIGHTS


class SourceLosses:
    """These are one rank's sums of weighted losses and of weights, by source."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def add(self, names: list[str], sequences: torch.Tensor, losses: torch.Tensor, weights: torch.Tensor) -> None:
        """`names` has each sequence's source, and the tensors a value for each trained token."""
        sequences, losses, weights = (each.detach().cpu() for each in (sequences, losses, weights))
        sums = (np.bincount(sequences, values, len(names)) for values in (losses * weights, weights))
        for name, *own in zip(names, *sums, strict=True):
            self._sums[name] += own

    def take_means(self, prefix: str) -> dict[str, float]:
        """Return the means over all ranks, which must call this together, and begin anew."""
        sums: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for name, own in gather_object(list(self._sums.items())):
            sums[name] += own
        self._sums.clear()
        return {f"{prefix}/{name}": float(loss / weight) for name, (loss, weight) in sorted(sums.items()) if weight}


class WeightedTraining(PackTraining):
    _takes_weights = True

    def __init__(self, *args: Any, log_source_losses: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._names_sources = log_source_losses
        self._source_losses = {mode: SourceLosses() for mode in ("train", "eval")}

    def _pack_loss(self, model: Any, inputs: Any, return_outputs: bool) -> Any:
        names = inputs.pop(SOURCE_NAMES, None)
        if names is None and LOSS_WEIGHTS not in inputs:
            return super()._pack_loss(model, inputs, return_outputs)
        if self.compute_loss_func is not None:
            raise UsageError("compute_loss_func is told neither of loss weights nor of sources. Remove it.")
        targets = Targets.of(inputs)
        inputs.pop(LOSS_WEIGHTS, None)
        sequences = sequence_numbers(inputs)[targets.is_trained]
        loss, token_losses, outputs = self._losses(model, inputs, targets, return_outputs)
        if names is not None and self._is_counted:
            sums = self._source_losses["train" if self.model.training else "eval"]
            sums.add(names, sequences, token_losses, targets.weights[targets.is_trained])
        return (loss, outputs) if return_outputs else loss

    def _losses(
        self, model: Any, inputs: Any, targets: Targets, return_outputs: bool
    ) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """Return a pack's weighted loss, the loss of each trained token, and the model's output."""
        outputs = model(**self._without_labels(inputs))
        token_losses = targets.token_losses(outputs.logits, smoothing=self.args.label_smoothing_factor)
        loss = targets.mean(token_losses)
        if torch.is_tensor(balance := outputs.get("aux_loss")):  # A mixture of experts adds this to its own loss.
            loss = loss + self.model.config.get_text_config().router_aux_loss_coef * balance
        return loss, token_losses, outputs

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._names_sources:
            output.metrics.update(self._source_losses["eval"].take_means(f"{metric_key_prefix}_loss"))
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._names_sources and "loss" in logs:
            logs |= self._source_losses["train"].take_means("loss")
        super().log(logs, *args, **kwargs)
