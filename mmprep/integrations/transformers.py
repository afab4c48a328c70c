"""transformers' Trainer, for packs."""

from transformers import Trainer

from mmprep.integrations._weighting import WeightedTraining as _WeightedTraining

__all__ = ["PackTrainer"]


class PackTrainer(_WeightedTraining, Trainer):
    """It takes Trainer's arguments, with a `PackedDataset` or a `MixedDataset` as each dataset, and no collator.

    `log_source_losses=True` logs each source's loss.
    """
