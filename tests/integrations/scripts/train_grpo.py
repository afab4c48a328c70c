"""An epoch of GRPO on each rank, with augmented pixels. Each writes its prompts, and how far its weights moved."""

import json
import sys
from pathlib import Path

from transformers import AutoModelForImageTextToText
from trl import GRPOConfig

import mmprep
from mmprep.integrations.trl import PackGRPOTrainer

checkpoint, shards, out = sys.argv[1:]
seen = []


def reward(completion_ids, id, **_):
    seen.extend(id)
    return [float(sum(ids) % 7) for ids in completion_ids]


options = {"use_cpu": True, "bf16": False, "report_to": "none", "ddp_backend": "gloo", "save_strategy": "no"}
options |= {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4, "num_train_epochs": 1}
dataset = mmprep.PackedDataset(shards, augment_pixels=lambda frames, _: frames[:, :, ::-1])
trainer = PackGRPOTrainer(checkpoint, reward, GRPOConfig(f"{out}/run", learning_rate=1e-3, **options), dataset)
trainer.train()
pairs = zip(
    trainer.model.parameters(), AutoModelForImageTextToText.from_pretrained(checkpoint).parameters(), strict=True
)
moved = sum((after - before).abs().sum().item() for after, before in pairs)
Path(out, f"{trainer.args.process_index}.json").write_text(json.dumps({"ids": seen, "moved": moved}))
