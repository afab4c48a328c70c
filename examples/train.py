"""Fine-tune with a plain loop, and go on after a stop at any number of processes.

torchrun --nproc-per-node 2 examples/train.py SHARDS --model MODEL --checkpoint run.pt
"""

import argparse
import os

import torch
import torch.distributed as distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import AutoModelForImageTextToText, AutoProcessor

import mmprep

parser = argparse.ArgumentParser()
parser.add_argument("shards")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
parser.add_argument("--checkpoint", help="a file to resume from, and to save to")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--steps", type=int, help="stop after this many")
parser.add_argument("--layers", type=int, help="train only the last so many layers of the language model")
parser.add_argument("--learning-rate", type=float, default=1e-4)
arguments = parser.parse_args()

device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
if "RANK" in os.environ:
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
saved = None
if arguments.checkpoint and os.path.exists(arguments.checkpoint):
    saved = torch.load(arguments.checkpoint, map_location="cpu", weights_only=True)

# A resumed run opens the version that it began on, whatever has been published since.
dataset = mmprep.PackedDataset(arguments.shards, version=saved and saved["version"], pixels="uint8")
dataset.check_processor(AutoProcessor.from_pretrained(arguments.model))
sampler = mmprep.PackSampler(dataset)
loader = DataLoader(dataset, batch_size=None, sampler=sampler, num_workers=1)

model = AutoModelForImageTextToText.from_pretrained(arguments.model).to(device).train()
if arguments.layers:
    model.requires_grad_(False).get_decoder().layers[-arguments.layers :].requires_grad_(True)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], arguments.learning_rate)
if saved:
    for name, part in (("model", model), ("optimizer", optimizer), ("sampler", sampler)):
        part.load_state_dict(saved[name])
# Some steps hold only text, and leave the vision encoder unused on every rank.
network = DistributedDataParallel(model, find_unused_parameters=True) if distributed.is_initialized() else model


def train():
    """Return the steps consumed in the last pass over the loader, whose worker has drawn ahead."""
    steps = 0
    for epoch in range(sampler.state_dict()["epoch"], arguments.epochs):
        sampler.set_epoch(epoch)
        for consumed, batch in enumerate(loader, 1):
            loss = network(**dataset.to_device(batch, device, model.dtype)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            tokens = batch["input_ids"].numel()
            print(f"rank {sampler.rank} epoch {epoch} tokens {tokens} loss {loss.item():.3f}\n", end="", flush=True)
            if (steps := steps + 1) == arguments.steps:
                return consumed
    return None


state = sampler.state_dict(consumed=train())
if arguments.checkpoint and sampler.rank == 0:
    parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "sampler": state}
    torch.save(parts | {"version": dataset.fingerprint}, arguments.checkpoint)
if distributed.is_initialized():
    distributed.destroy_process_group()
