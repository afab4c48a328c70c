"""A tiny random model has a checkpoint's architecture and vocabulary, and a few small layers of random weights.

It needs only config.json. Whether packed samples see each other, and which positions a model expects, depend on the
architecture and not on the weights.
"""

import copy
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import transformers

from mmprep.models.processor.tiny_config import cut_layers, move_layers_forward, narrow, parts

MAX_PARAMETERS = 200_000_000
_OUTPUTS = 16  # Logits for a whole vocabulary would take gigabytes, and a leak shows in any few of them.
_EMBEDDING_SCALE = 0.2
_GAIN = 1.3  # With the usual small weights attention is so even that a wrong position hardly shows.
_AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForMultimodalLM",  # transformers 4 lacks this one.
    "AutoModelForSeq2SeqLM",
    "AutoModelForCausalLM",
)


def tiny_config(checkpoint: str) -> Any:
    """Return a checkpoint's config with small sizes, and with at least one layer of each type that it has."""
    config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    config = getattr(config, "thinker_config", config)  # An Omni model's other parts only speak.
    for part in parts(config):
        vars(part).pop("quantization_config", None)
    text = config.get_text_config(decoder=True)
    if "mrope_section" in (rope := vars(config).get("rope_parameters") or {}):
        # From an older config.json without a text_config, transformers 5 may not hand these on to the text model.
        text.rope_parameters = rope | text.rope_parameters
    narrow(config)
    move_layers_forward(config)
    cut_layers(config, _without_weights(config, _from_config))
    return config


def tiny_model(checkpoint: str) -> Any:
    """Return a seeded float32 model of `tiny_config`. It gives only a few logits a token, so takes no labels.

    A model that the rules leave with more than `MAX_PARAMETERS` is a ValueError, before any memory is taken for it.
    """
    return _seeded(tiny_config(checkpoint), _from_config)


def tiny_decoder(checkpoint: str) -> Any:
    """Return the checkpoint's language model alone, as `tiny_model` does. It gives hidden states."""
    config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    config = getattr(config, "thinker_config", config).get_text_config(decoder=True)
    vars(config).pop("quantization_config", None)
    narrow(config)
    move_layers_forward(config)
    cut_layers(config, _without_weights(config, _decoder_from_config))
    return _seeded(config, _decoder_from_config)


def _seeded(config: Any, make: Callable[[Any], Any]) -> Any:
    with torch.random.fork_rng(devices=[]):
        size = sum(parameter.numel() for parameter in _without_weights(config, make).parameters())
        if size > MAX_PARAMETERS:
            raise ValueError(f"it would still have {size:,} parameters, and the limit is {MAX_PARAMETERS:,}")
        torch.manual_seed(0)
        model = make(config).float()  # transformers 4 gives each part the dtype in its own config.
        if make is _from_config:
            _give_few_logits(model)
        model.eval().requires_grad_(False)
        if model.device.type != "meta":
            _draw_weights(model)
    return model


def _decoder_from_config(config: Any) -> Any:
    """Many language models within another are known to no auto class, and are found beside their config."""
    if type(config) in transformers.AutoModel._model_mapping:
        return transformers.AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
    module = import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    for name, found in vars(module).items():
        if name.endswith("Model") and "PreTrained" not in name and getattr(found, "config_class", None) is type(config):
            return found._from_config(config, dtype=torch.float32)
    raise ValueError(f"transformers has no language model of type {config.model_type}")


def _from_config(config: Any) -> Any:
    for name in _AUTO_CLASSES:
        auto_class = getattr(transformers, name, None)
        if auto_class is not None and type(config) in auto_class._model_mapping:
            return auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    raise ValueError(f"transformers has no model of type {config.model_type} that gives text")


def _without_weights(config: Any, make: Callable[[Any], Any]) -> Any:
    with torch.device("meta"):
        return make(copy.deepcopy(config))


def _give_few_logits(model: Any) -> None:
    """Replace the output layer, which some models leave to a language model within them."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and (head := module.get_output_embeddings()) is not None:
            module.set_output_embeddings(torch.nn.Linear(head.in_features, _OUTPUTS, bias=False))
            return
    raise ValueError("it has no output layer for tokens")


def _draw_weights(model: torch.nn.Module) -> None:
    """Let every path count. Many projectors, gates and scales start at or near zero, and would hide what they carry."""
    for module in model.modules():
        if isinstance(getattr(module, "scaling", None), float) and isinstance(getattr(module, "head_dim", None), int):
            # Unscaled random attention is so sharp that a few layers turn a rounding error into a difference.
            module.scaling = min(module.scaling, module.head_dim**-0.5)  # type: ignore[operator, type-var]
        for name, weights in module.named_parameters(recurse=False):
            if isinstance(module, torch.nn.Embedding):
                weights.normal_(std=_EMBEDDING_SCALE)
            elif name == "A_log":
                weights.fill_(-2)  # A recurrent state then fades slowly.
            elif name == "dt_bias":
                weights.zero_()
            elif weights.squeeze().ndim > 1 or (isinstance(module, torch.nn.Linear) and name == "weight"):
                is_convolution = hasattr(module, "kernel_size")
                inputs = weights[0].numel() if is_convolution else weights.shape[-1]
                weights.normal_(std=_GAIN / inputs**0.5)
            elif "bias" not in name and weights.numel() and weights.abs().max() < 0.2:
                weights.fill_(0.5)
