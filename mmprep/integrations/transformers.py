"""transformers' Trainer, for packs."""

from transformers import Trainer

from mmprep.integrations._training import PackTraining as _PackTraining

__all__ = ["PackTrainer"]


class PackTrainer(_PackTraining, Trainer):
    """It takes Trainer's arguments, with a `PackedDataset` or a `MixedDataset` as each dataset, and no collator."""
