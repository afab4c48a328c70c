"""Train with TRL and LoRA. Arguments: the model, the shards, the shards to evaluate on, and the folder to write."""

import sys

from peft import LoraConfig
from trl import SFTConfig

import mmprep
from mmprep.integrations.trl import PackSFTTrainer

model, shards, held_out, out = sys.argv[1:]
arguments = SFTConfig(
    out,
    max_length=77,
    packing=True,
    gradient_accumulation_steps=2,
    num_train_epochs=3,
    learning_rate=1e-2,
    logging_steps=1,
    eval_on_start=True,
    eval_strategy="epoch",
    use_cpu=True,
    bf16=False,
    report_to="none",
)
trainer = PackSFTTrainer(
    model,
    arguments,
    train_dataset=mmprep.PackedDataset(shards, pixels="uint8"),
    eval_dataset=mmprep.PackedDataset(held_out),
    peft_config=LoraConfig(target_modules=["q_proj", "v_proj"]),
)
trainer.train()
