"""Fine-tune with transformers' Trainer: python trainer.py SHARDS MODEL OUT, or the same under torchrun."""

import sys

import torch
from transformers import AutoModelForImageTextToText, TrainingArguments

import mmprep
from mmprep.integrations.transformers import PackTrainer

shards, checkpoint, out = sys.argv[1:]
arguments = TrainingArguments(
    out, num_train_epochs=1, logging_steps=1, use_cpu=not torch.cuda.is_available(), report_to="none"
)
model = AutoModelForImageTextToText.from_pretrained(checkpoint)
PackTrainer(model, arguments, train_dataset=mmprep.PackedDataset(shards, pixels="uint8")).train()
