"""Two steps of DPO on each rank, and then the second again from the first's checkpoint."""

import json
import sys
from pathlib import Path

from transformers import AutoModelForImageTextToText
from trl import DPOConfig

import mmprep
from mmprep.integrations.trl import PackDPOTrainer
from tests.integrations.expected import moved

checkpoint, shards, held_out, out = sys.argv[1:]
logs = []
for resumed in (None, f"{out}/run/checkpoint-1"):
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "ddp_backend": "gloo", "logging_steps": 1}
    options |= {"num_train_epochs": 2, "save_steps": 1, "learning_rate": 1e-3}
    trainer = PackDPOTrainer(
        AutoModelForImageTextToText.from_pretrained(checkpoint),
        moved(AutoModelForImageTextToText.from_pretrained(checkpoint)),
        DPOConfig(f"{out}/run", eval_on_start=not resumed, **options),
        train_dataset=mmprep.PackedDataset(shards),
        eval_dataset=mmprep.PackedDataset(held_out),
    )
    trainer.train(resumed)
    logs.append(trainer.state.log_history)
if trainer.is_world_process_zero():
    Path(out, "logs.json").write_text(json.dumps(logs))
