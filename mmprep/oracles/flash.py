"""A model runs its flash-attention path on a CPU, with plain stand-ins for the two kernels.

Everything around the kernels is the model's and transformers' own: which boundaries reach which attention, and how.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers import modeling_flash_attention_utils as flash_utils

_IMPLEMENTATION = "flash_attention_2"
_NO_WINDOW = (-1, -1)


def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
) -> torch.Tensor:
    """This stands for `flash_attn_func`. Its tensors are [batch, tokens, heads, width]."""
    q, k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2).transpose(1, 2) for each in (q, k, v))
    queries, keys = q.shape[2], k.shape[2]
    if window_size == _NO_WINDOW and not softcap and queries == keys:  # This takes no memory for the scores.
        return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=softmax_scale).transpose(1, 2)
    scores = q @ k.transpose(2, 3) * (softmax_scale or q.shape[-1] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    # How far each key lies after each query, when the last query is in line with the last key.
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    most_behind, most_ahead = window_size[0], 0 if causal else window_size[1]
    is_hidden = ((most_behind >= 0) & (-ahead > most_behind)) | ((most_ahead >= 0) & (ahead > most_ahead))
    return (scores.masked_fill(is_hidden, -torch.inf).softmax(-1) @ v).transpose(1, 2)


def _varlen_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
) -> torch.Tensor:
    """This stands for `flash_attn_varlen_func`. It raises where the kernel would leave tokens unwritten, or overrun."""
    for tokens, edges, longest in ((q, cu_seqlens_q, max_seqlen_q), (k, cu_seqlens_k, max_seqlen_k)):
        if edges[0] != 0 or edges[-1] != len(tokens) or edges.diff().max() > longest:
            raise ValueError(f"an attention over {len(tokens):,} tokens is given the boundaries of other tokens")
    queries, keys = ([slice(*ends) for ends in pairwise(edges.tolist())] for edges in (cu_seqlens_q, cu_seqlens_k))
    options = dropout_p, softmax_scale, causal, window_size, softcap
    outputs = [
        _attention(q[None, own], k[None, seen], v[None, seen], *options)[0]
        for own, seen in zip(queries, keys, strict=True)
    ]
    return torch.cat(outputs)


def has_flash_attention(model: Any) -> bool:
    return bool(getattr(model, "_supports_flash_attn", False))


@contextmanager
def flash_attention(model: Any) -> Iterator[None]:
    """Within this, each part of the model that can use flash attention does."""
    parts = [module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)]
    unsupported = {id(part.config) for part in parts if not has_flash_attention(part)}
    configs = {id(module.config): module.config for module in model.modules() if hasattr(module, "config")}
    # transformers keeps the kernels that it has imported in globals. Its later versions have one for paged caches.
    loaded = [name for name in vars(flash_utils) if name.endswith("_fn") or name == "_loaded_implementation"]
    paged = [None] if "_flash_with_kvcache_fn" in loaded else []
    kernels = (_attention, _varlen_attention, *paged, flash_utils._pad_input, flash_utils._unpad_input)
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(flash_utils, "_lazy_imports", lambda *_, **__: kernels))
        for name in loaded:
            patches.enter_context(mock.patch.object(flash_utils, name, None))
        for key, config in configs.items():
            if key not in unsupported and isinstance(config, transformers.PretrainedConfig):
                patches.enter_context(mock.patch.object(config, "_attn_implementation_internal", _IMPLEMENTATION))
        yield
