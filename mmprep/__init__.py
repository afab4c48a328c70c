"""Decode, tokenize and pack multimodal training data once, offline.

The names in `__all__` are the Python interface. The submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmprep.api import pack
    from mmprep.errors import DatasetError, MmprepError
    from mmprep.generating import generate
    from mmprep.loader.dataset import PackedDataset, SampleDataset
    from mmprep.loader.log_probs import sequence_log_probs
    from mmprep.loader.losses import loss
    from mmprep.loader.mixing import MixedDataset
    from mmprep.loader.sampler import PackSampler, SampleSampler
    from mmprep.loader.sequence_parallel import split_sequence
    from mmprep.loader.stock_trainer import single_pack

__all__ = [
    "DatasetError",
    "MixedDataset",
    "MmprepError",
    "PackSampler",
    "PackedDataset",
    "SampleDataset",
    "SampleSampler",
    "generate",
    "loss",
    "pack",
    "sequence_log_probs",
    "single_pack",
    "split_sequence",
]

# Imported on first use: the loader needs torch, and the command line must start without it.
_HOMES = {
    "DatasetError": "mmprep.errors",
    "MixedDataset": "mmprep.loader.mixing",
    "MmprepError": "mmprep.errors",
    "PackSampler": "mmprep.loader.sampler",
    "PackedDataset": "mmprep.loader.dataset",
    "SampleDataset": "mmprep.loader.dataset",
    "SampleSampler": "mmprep.loader.sampler",
    "generate": "mmprep.generating",
    "loss": "mmprep.loader.losses",
    "pack": "mmprep.api",
    "sequence_log_probs": "mmprep.loader.log_probs",
    "single_pack": "mmprep.loader.stock_trainer",
    "split_sequence": "mmprep.loader.sequence_parallel",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mmprep' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
