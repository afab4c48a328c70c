"""transformers' own Trainer takes packs only where it gets them right. `PackTrainer` takes them everywhere."""

import sys
import traceback
from collections.abc import Sequence
from typing import Any

from torch.utils.data import get_worker_info

from mmprep.errors import UsageError
from mmprep.loader.batch import Batch, ready_for_model
from mmprep.loader.dataset import PackedDataset
from mmprep.loader.mixing import MixedDataset, splits_of
from mmprep.models.batch_formats import LOSS_WEIGHTS

_FIX = "Use mmprep.integrations.transformers.PackTrainer, with the same arguments and no data_collator."


def single_pack(packs: Sequence[Batch]) -> Batch:
    """The `data_collator` for `transformers.Trainer`: a pack is a whole micro-batch already.

    Trainer never calls `to_device`, so pixels that were left as uint8 are normalised here.
    """
    if (trainer := _calling_trainer()) is not None:
        _check(trainer)
    elif get_worker_info() is not None:
        raise UsageError(f"single_pack cannot see its Trainer's settings from this worker. {_FIX}")
    if len(packs) != 1:
        raise ValueError(f"a batch of {len(packs)} packs was asked for; set per_device_train_batch_size=1")
    if not isinstance(packs[0], Batch):
        raise ValueError("Trainer has removed columns that keep packed samples apart; set remove_unused_columns=False")
    if LOSS_WEIGHTS in packs[0].with_labels():
        raise UsageError(f"transformers' own Trainer would ignore the loss weights of these packs. {_FIX}")
    return ready_for_model(packs[0])


def _calling_trainer() -> Any:
    """A collator is told nothing of its Trainer, so that is found on the stack. A forked worker has that too."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((caller for caller in callers if isinstance(caller, trainer_class)), None)


def _check(trainer: Any) -> None:
    arguments, packs = trainer.args, trainer.train_dataset
    faults = {
        "weighs packs wrongly under gradient accumulation": arguments.gradient_accumulation_steps > 1,
        "gives several devices packs that need other encoders": arguments.world_size > 1,
        "may not shift the labels for label smoothing": arguments.label_smoothing_factor > 0,
        "scales NEFTune's noise by the length of a pack": bool(arguments.neftune_noise_alpha),
    }
    if isinstance(packs, PackedDataset | MixedDataset):
        faults["ignores the weights of a mix"] = isinstance(packs, MixedDataset) and packs._is_weighted
        faults['shuffles the packs of pack.order = "manifest"'] = any(each.is_ordered for each in splits_of(packs))
        faults["augments each epoch alike"] = any(each.options.augment_pixels for each in splits_of(packs))
    for fault in filter(faults.get, faults):
        raise UsageError(f"transformers' own Trainer {fault}. {_FIX}")
