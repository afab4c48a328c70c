"""Decode, tokenize and pack multimodal training data once, offline.

The names in `__all__` are the Python interface. The submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmprep.api import pack
    from mmprep.errors import DatasetError, MmprepError
    from mmprep.runtime.dataset import PackedDataset
    from mmprep.runtime.log_probs import sequence_log_probs
    from mmprep.runtime.mixing import MixedDataset
    from mmprep.runtime.sampler import PackSampler, SampleSampler
    from mmprep.runtime.samples import SampleDataset
    from mmprep.runtime.stock_trainer import single_pack

__all__ = [
    "DatasetError",
    "MixedDataset",
    "MmprepError",
    "PackSampler",
    "PackedDataset",
    "SampleDataset",
    "SampleSampler",
    "pack",
    "sequence_log_probs",
    "single_pack",
]

# Imported on first use: the loader needs torch, and the command line must start without it.
_HOMES = {
    "DatasetError": "mmprep.errors",
    "MixedDataset": "mmprep.runtime.mixing",
    "MmprepError": "mmprep.errors",
    "PackSampler": "mmprep.runtime.sampler",
    "PackedDataset": "mmprep.runtime.dataset",
    "SampleDataset": "mmprep.runtime.samples",
    "SampleSampler": "mmprep.runtime.sampler",
    "pack": "mmprep.api",
    "sequence_log_probs": "mmprep.runtime.log_probs",
    "single_pack": "mmprep.runtime.stock_trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mmprep' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
