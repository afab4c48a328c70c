"""Fine-tune with transformers' Trainer: python trainer.py SHARDS MODEL OUT, or the same under torchrun."""

import sys

import torch
from transformers import AutoModelForImageTextToText, Trainer, TrainingArguments

import mmprep


class PackTrainer(Trainer):
    """Keeps the ranks of a step on the same encoders. On one device the stock Trainer will do."""

    def _get_train_sampler(self, train_dataset=None):
        return mmprep.PackSampler(self.train_dataset, seed=self.args.seed, every_rank=True)


shards, checkpoint, out = sys.argv[1:]
arguments = TrainingArguments(
    out,
    per_device_train_batch_size=1,  # a pack is a micro-batch
    remove_unused_columns=False,  # keeps what holds packed samples apart
    ddp_find_unused_parameters=True,
    num_train_epochs=1,
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
model = AutoModelForImageTextToText.from_pretrained(checkpoint)
PackTrainer(model, arguments, train_dataset=mmprep.PackedDataset(shards), data_collator=mmprep.single_pack).train()
