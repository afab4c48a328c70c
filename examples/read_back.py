"""Print what a model would be given for the first pack: python read_back.py SHARDS"""

import sys

import torch

import mmprep

dataset = mmprep.PackedDataset(sys.argv[1])
print(dataset)
print("Pack 0 holds the samples", dataset.pack_samples(0))
for name, value in dataset[0].items():
    print(f"  {name:<20}", f"{value.dtype} {list(value.shape)}" if isinstance(value, torch.Tensor) else value)
