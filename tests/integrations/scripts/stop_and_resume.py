"""Train unbroken, and then from two of its checkpoints. Arguments: the model, the shards, and the folder to write."""

import json
import os
import sys
from pathlib import Path

from transformers import AutoModelForImageTextToText, TrainingArguments

import mmprep
from mmprep.integrations.transformers import PackTrainer

checkpoint, shards, out = sys.argv[1:]


def train(name, resume=None):
    options = {"gradient_accumulation_steps": 2, "num_train_epochs": 3, "save_steps": 1, "logging_steps": 1}
    options |= {"dataloader_num_workers": 1, "use_cpu": True, "report_to": "none", "learning_rate": 1e-3}
    model, dataset, lengths = AutoModelForImageTextToText.from_pretrained(checkpoint), mmprep.PackedDataset(shards), []
    model.register_forward_pre_hook(lambda _, __, given: lengths.append(given["input_ids"].shape[1]), with_kwargs=True)
    trainer = PackTrainer(model, TrainingArguments(f"{out}/{name}", **options), train_dataset=dataset)
    trainer.train(resume)
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {"lengths": list(lengths), "steps": steps, "evaluation": trainer.evaluate(dataset)}


runs = {0: train("unbroken")}
runs |= {step: train(f"from-{step}", f"{out}/unbroken/checkpoint-{step}") for step in (3, 4)}
Path(out, f"{os.environ['RANK']}.json").write_text(json.dumps(runs))
