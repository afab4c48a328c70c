"""One step of gradient descent in each trainer that takes loss weights, with two packs on each rank."""

import sys

from transformers import AutoModelForImageTextToText, TrainingArguments
from trl import SFTConfig

import mmprep
from mmprep.integrations.transformers import PackTrainer
from mmprep.integrations.trl import PackSFTTrainer

checkpoint, shards, out = sys.argv[1:]
options = {"use_cpu": True, "bf16": False, "report_to": "none", "ddp_backend": "gloo", "logging_steps": 1}
options |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "gradient_accumulation_steps": 2}
for trainer, config in ((PackTrainer, TrainingArguments), (PackSFTTrainer, SFTConfig)):
    trainer(
        AutoModelForImageTextToText.from_pretrained(checkpoint),
        config(f"{out}/{trainer.__name__}", eval_on_start=True, **options),
        train_dataset=mmprep.PackedDataset(shards, dummy_media=True),  # No pack is then repeated.
        eval_dataset=mmprep.PackedDataset(shards),
        log_source_losses=True,
    ).train()
