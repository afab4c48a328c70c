"""In ms-swift's environment, on two ranks: compare our shares with its own, and take a step on each of some shards.

Flash attention runs with plain stand-ins for its kernels.
"""

import itertools
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from swift.sequence_parallel.sequence_parallel import SequenceParallel
from swift.trainers import TrainerFactory

import mmprep
from mmprep.integrations.swift import _train
from mmprep.oracles.flash import flash_attention


def swifts_share(batch, rank, size, layout, pad_token_id):
    is_ring = layout == "zigzag"
    ranks = {"sp_rank": 0 if is_ring else rank, "rp_rank": rank if is_ring else -1}
    splitter = type("OneRank", (SequenceParallel,), ranks)()
    splitter.world_size, splitter.tokenizer = size, SimpleNamespace(pad_token_id=pad_token_id)
    splitter.sp_world_size, splitter.rp_world_size = (1, size) if is_ring else (size, 1)
    positions = batch["position_ids"]
    types = [(splitter.pad(batch["mm_token_type_ids"], 0, positions[0]), 0, -1)]  # It takes these padded.
    ids, _, labels, positions, _, _, (types,) = splitter.pad_and_split_inputs(
        batch["input_ids"], None, batch["labels"], positions, None, None, None, positions[0], types
    )
    return {"input_ids": ids, "shift_labels": labels, "position_ids": positions, "mm_token_type_ids": types}


runs = json.loads(sys.argv[1])
dataset = mmprep.PackedDataset(runs[0]["dataset"])
for batch, layout, size in itertools.product(dataset, ("contiguous", "zigzag"), (2, 3, 4)):
    for rank in range(size):
        ours = mmprep.split_sequence(batch, rank, size, layout)
        for key, theirs in swifts_share(batch, rank, size, layout, dataset.stored.layout.pad_token_id).items():
            assert torch.equal(ours[key], theirs), (layout, size, rank, key)

transformers.PreTrainedModel._check_and_adjust_attn_implementation = lambda _, name, *__, **___: name or "sdpa"
with flash_attention(torch.nn.Module()):
    for settings in runs:
        sys.argv[1:] = [str(word) for name, value in settings.items() for word in (f"--{name}", value)]
        with mock.patch.object(TrainerFactory, "get_trainer_cls", TrainerFactory.get_trainer_cls):  # A run replaces it.
            _train()
