"""Run as a script in another environment: try datasets on its transformers, and save what happened as JSON.

try_version.py FOLDER RESULT    FOLDER holds datasets that are named FAMILY-LAYOUT.
"""

import json
import sys
import tempfile
import warnings
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from transformers import modeling_flash_attention_utils

import mmprep
from tests.support.checkpoints import MAKERS, SMOLVLM, tiny_smolvlm
from tests.support.reference import sample_spans


def attend(q, k, v, softmax_scale=None, causal=False, **_):
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    options = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)


def attend_in_segments(q, k, v, cu_seqlens_q, softmax_scale=None, causal=False, **_):
    segments = ([each[None, start:end] for each in (q, k, v)] for start, end in pairwise(cu_seqlens_q.tolist()))
    return torch.cat([attend(*segment, softmax_scale, causal)[0] for segment in segments])


def use_flash_attention(model):
    """Take transformers' own path for flash attention. Only the kernels, which need a GPU, are stand-ins."""
    kernels = {"flash_attn_func": attend, "flash_attn_varlen_func": attend_in_segments, "flash_attn_with_kvcache": None}
    sys.modules["flash_attn"] = SimpleNamespace(**kernels, __spec__=torch.__spec__)
    sys.modules["flash_attn.bert_padding"] = SimpleNamespace(pad_input=None, unpad_input=None)
    modeling_flash_attention_utils.is_flash_attn_2_available = lambda *_, **__: True
    for name, module in model.named_modules():
        if hasattr(module, "config") and "audio_tower" not in name:
            module.config._attn_implementation_internal = "flash_attention_2"


def load(name, folder):
    """Return a family's model and processor, as this version of transformers makes them."""
    if name == "smolvlm":
        return tiny_smolvlm().eval(), transformers.AutoProcessor.from_pretrained(SMOLVLM)
    MAKERS[name](name, folder)
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return model_class.from_pretrained(folder).eval(), transformers.AutoProcessor.from_pretrained(folder)


def try_pack(model, dataset):
    """Return how far the first pack's logits are from those of its samples alone, in each way of running it."""
    try:
        batch = dataset[0]
    except mmprep.DatasetError as error:
        return {"refused": str(error)}
    alone = []
    for sample, span in sample_spans(dataset, 0, batch):
        inputs = dataset.sample(sample)
        if batch["position_ids"].ndim == 3:  # Versions disagree on a video's M-RoPE, and that is no leak.
            inputs["position_ids"] = batch["position_ids"][(slice(None), *span)][:, None]
        alone.append((span, model(**inputs).logits[0]))

    def distance(**changes):
        logits = model(**batch | changes).logits
        return max(float((logits[span] - expected).abs().max()) for span, expected in alone)

    result = {"plain": distance()}
    if "attention_mask" not in batch:
        result["with a mask"] = distance(attention_mask=torch.ones_like(batch["input_ids"]))
        if transformers.__version__ != "5.6.0":  # Its flash attention fails on any batch at all.
            use_flash_attention(model)
            result["flash"] = distance()
    return result


def complaint(dataset, processor):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "How this processor")
        try:
            return dataset.check_processor(processor)
        except mmprep.DatasetError as error:
            return str(error)


@torch.no_grad()
def main(folder, result):
    found = {}
    for name in sorted({path.name.partition("-")[0] for path in Path(folder).iterdir()}):
        if name in transformers.CONFIG_MAPPING:
            with tempfile.TemporaryDirectory() as scratch:
                model, processor = load(name, scratch)
                padded, packed = (mmprep.PackedDataset(f"{folder}/{name}-{layout}") for layout in ("padded", "packed"))
                found[name] = {"padded": try_pack(model, padded), "packed": try_pack(model, packed)}
                found[name]["processor"] = complaint(padded, processor)
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
