"""Train for an epoch under ZeRO-3 in a plain loop. Print each step's loss, and save the gathered weights."""

import sys

import deepspeed
import torch
import torch.distributed as distributed
from transformers import AutoModelForImageTextToText

import mmprep

shards, checkpoint, rate, out = sys.argv[1:]
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first. gloo does the same work.
deepspeed.init_distributed("gloo")
model = AutoModelForImageTextToText.from_pretrained(checkpoint).train()
# By default, weights as small as these would stay whole on every rank.
zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**6}
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "gradient_clipping": 0}
# DeepSpeed gives an unused encoder a gradient of zero, where torch gives it none. Adam would count that as a step.
optimizer = torch.optim.SGD(model.parameters(), float(rate))
engine, *_ = deepspeed.initialize(
    model=model, optimizer=optimizer, config=config | {"zero_allow_untested_optimizer": True}
)
dataset = mmprep.PackedDataset(shards)
for pack in mmprep.PackSampler(dataset):
    batch = dataset[pack]
    own_tokens = (batch["labels"] >= 0).sum()
    distributed.all_reduce(all_tokens := own_tokens.clone())
    loss = engine(**batch).loss * own_tokens / all_tokens
    engine.backward(loss * distributed.get_world_size())
    engine.step()
    distributed.all_reduce(loss := loss.detach())
    if distributed.get_rank() == 0:
        print(f"step loss {loss.item():.6f}", flush=True)
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    if distributed.get_rank() == 0:
        torch.save({key: weights.detach().clone() for key, weights in model.named_parameters()}, out)
