"""Fine-tune with FSDP2 in a plain loop, and go on after a stop with the same number of processes.

torchrun --nproc-per-node 2 examples/train_sharded.py SHARDS --model MODEL --checkpoint run/
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForImageTextToText

import mmprep

parser = argparse.ArgumentParser()
parser.add_argument("shards")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
parser.add_argument("--checkpoint", type=Path, required=True, help="a folder to resume from, and to save to")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--steps", type=int, help="stop after this many")
parser.add_argument("--learning-rate", type=float, default=1e-4)
arguments = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()
mesh = init_device_mesh(device.type, (ranks,))
own_file = arguments.checkpoint / f"rank-{rank}-of-{ranks}.pt"
saved = torch.load(own_file, weights_only=True) if arguments.checkpoint.exists() else None

dataset = mmprep.PackedDataset(arguments.shards, version=saved and saved["version"], pixels="uint8")
# The packs of a step use the same encoders, so every rank gathers the same layers, and none waits for ever.
sampler = mmprep.PackSampler(dataset)
loader = DataLoader(dataset, batch_size=None, sampler=sampler, num_workers=1)

model = AutoModelForImageTextToText.from_pretrained(arguments.model).train()
for module in reversed(list(model.modules())):  # A layer is sharded before the module that holds it.
    if type(module).__name__ in model._no_split_modules or module is model:
        fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate)
if saved:
    for name, part in (("model", model), ("optimizer", optimizer), ("sampler", sampler)):
        part.load_state_dict(saved[name])


def train_on(batch):
    """Take one step, and return the mean loss over the trained tokens of all ranks."""
    own_tokens = (batch["labels"] >= 0).sum()
    all_tokens = own_tokens.clone()
    distributed.all_reduce(all_tokens)
    loss = model(**batch).loss * own_tokens / all_tokens
    (loss * ranks).backward()  # FSDP takes the mean of the ranks' gradients.
    optimizer.step()
    optimizer.zero_grad()
    distributed.all_reduce(loss := loss.detach())
    return loss.item()


def train():
    """Return the steps consumed in the last pass over the loader, whose worker has drawn ahead."""
    steps = 0
    for epoch in range(sampler.state_dict()["epoch"], arguments.epochs):
        sampler.set_epoch(epoch)
        for consumed, batch in enumerate(loader, 1):
            loss = train_on(dataset.to_device(batch, device, model.dtype))
            if rank == 0:
                print(f"epoch {epoch} loss {loss:.6f}", flush=True)
            if (steps := steps + 1) == arguments.steps:
                return consumed
    return None


state = sampler.state_dict(consumed=train())
arguments.checkpoint.mkdir(exist_ok=True)
parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "sampler": state}
torch.save(parts | {"version": dataset.fingerprint}, own_file)
distributed.destroy_process_group()
