"""These rules make any config of transformers narrow and shallow, going by the names of its settings.

What no rule names stays as it is: token ids, the vocabulary, patches, windows, pooling and the rotary embedding.
"""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers

_WIDTH = 32
_MAX_HEAD_WIDTH = 128
_MAX_MULTIPLE = 16  # A width that is a larger multiple of another is so by chance.
_MAIN_WIDTHS = ("embed_dim", "hidden_size", "d_model", "hidden_dim")
_INNER_WIDTH = re.compile(
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim|feed_forward_size|expert_dim).*|d_ff|dff|dim_ff|n_inner"
)
_OTHER_WIDTH = re.compile(
    r"(?!patch_embed_hidden).*hidden_(size|dim)(_global)?|.*(embed|emb|output|proj|projection|out|_in)_dim|.*_(input|output)_dim"
    r"|d_model|n_embd|d_inner|lru_width|embedding_(size|dim)|decoder_dim|adapter_input_size|pooler_output_size"
    r"|.*_out_channel|nemo_conv_channels"
)
_HEADS = re.compile(r"(?!linear_|index|mtp_|ngram).*(_heads?|^heads)(_per_layer)?")
_DEPTH = re.compile(
    r"(\w+_)?num_hidden_layers|(num_|n_)?((en|de)coder_)?layers|n_layer|depth|num_(blocks|global_layers)"
)
_EXPERTS = re.compile(
    r"(moe_)?(num|n)_(local_|routed_)?experts(_per_tok(en)?)?|top_k_experts|moe_(k|topk|top_k)|zero_expert_num"
)
_AT_MOST = {
    **dict.fromkeys(("n_group", "topk_group", "n_groups", "mamba_n_groups", "mamba_ngroups", "o_groups"), 1),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"), 2),
    **dict.fromkeys(("hidden_size_per_layer_input",), 4),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), 8),
    **dict.fromkeys(("state_size", "ssm_state_size", "mamba_d_state"), 8),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "o_lora_rank"), _WIDTH),
}
_MAMBA_WIDTHS = ("mamba_d_head", "mamba_head_dim", "mamba_headdim", "mamba_d_ssm")
# These settings name the layers of an encoder after which its states are taken or merged.
_TAPS = ("vision_feature_layer", "deepstack_visual_indexes", "intermediate_layers_indices", "insert_layer_id")
# These list the layers that are of some type.
_LAYER_NUMBERS = re.compile(r".*(layer_ids|layer_indices|_layers)")


def parts(config: Any) -> Iterator[Any]:
    """Yield a config and all those within it."""
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PretrainedConfig):
            yield from parts(value)


def narrow(config: Any) -> None:
    """Give each part one head, two experts and small widths. Widths that were equal, or multiples, stay so."""
    text = config.get_text_config(decoder=True)
    widths = {}
    if width := _main_width(text):
        widths[width] = _text_width(text, width)
    for part in parts(config):
        if width := _main_width(part):
            widths.setdefault(width, _WIDTH)
    for part in parts(config):
        _narrow_part(part, widths, is_text=part is text)


def _main_width(config: Any) -> int | None:
    return next((width for name in _MAIN_WIDTHS if type(width := getattr(config, name, None)) is int), None)


def _text_width(config: Any, width: int) -> int:
    """A head keeps its width, which M-RoPE's sections add up to. Unless that is set apart, it is the model's width."""
    heads = None if _layer_overrides(config) else getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int):
        return _WIDTH
    head_width = vars(config).get("head_dim")
    if not head_width:
        return width // heads
    # Some models take for granted that their heads add up to their width. None with very wide heads does.
    return head_width if head_width * heads == width and head_width <= _MAX_HEAD_WIDTH else _WIDTH


def _narrow_part(config: Any, widths: Mapping[int, int], *, is_text: bool) -> None:
    old_width = _main_width(config)
    width = widths.get(old_width or 0, _WIDTH)
    mamba_width = int((getattr(config, "mamba_expand", None) or getattr(config, "expand", 2)) * width)
    is_mamba_alone = hasattr(config, "expand") and "num_attention_heads" not in vars(config)

    def small(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(small(name, each) for each in value)
        if type(value) is float and re.fullmatch(r"(?!attention_multiplier).*_multipliers?", name):
            return 1.0  # Some scale a layer's output down so far that its leak would not show.
        if type(value) is not int or value <= 0:
            return value
        if name in _AT_MOST:
            return min(value, _AT_MOST[name])
        if name in _MAMBA_WIDTHS or (name == "head_dim" and is_mamba_alone):
            return mamba_width
        if name == "head_dim" and not is_text:
            return width
        if _HEADS.fullmatch(name):
            return 1
        if _EXPERTS.fullmatch(name):
            return 2  # Every token goes to both, so rounding never sends one elsewhere.
        if _INNER_WIDTH.fullmatch(name):
            return _multiple(value, {old_width: width} if old_width else {}) or widths.get(value, _WIDTH)
        if _OTHER_WIDTH.fullmatch(name):
            return widths.get(value) or _multiple(value, widths) or min(value, _WIDTH)
        return value

    overrides = _layer_overrides(config)
    for settings in (vars(config), *overrides.values()):
        settings.update({name: small(name, value) for name, value in settings.items()})
    if overrides:
        config.per_layer_config = overrides


def _layer_overrides(config: Any) -> dict[int, dict[str, Any]]:
    """Return, by layer, the settings that differ from the config's own."""
    overrides = config.to_dict()["per_layer_config"] if getattr(config, "is_heterogeneous", False) else {}
    return {int(number): settings for number, settings in overrides.items()}


def _multiple(value: int, widths: Mapping[int, int]) -> int | None:
    multiples = (
        value // old * new for old, new in widths.items() if value % old == 0 and value // old <= _MAX_MULTIPLE
    )
    return next(multiples, None)


def move_layers_forward(config: Any) -> None:
    """Let what happens only deep in a stack happen in its first layers, so that the rest can be cut."""
    for part in parts(config):
        for name in _TAPS:
            taps = vars(part).get(name)
            if isinstance(taps, int):
                setattr(part, name, max(-2, min(taps, 0)))
            elif taps:
                setattr(part, name, type(taps)(range(len(taps))))
        if getattr(part, "fullatt_block_indexes", None):
            part.fullatt_block_indexes = [1]
        if getattr(part, "num_kv_shared_layers", 0):
            part.num_kv_shared_layers = part.num_hidden_layers - _depth_with_each(part.layer_types)


def cut_layers(config: Any, model: torch.nn.Module) -> None:
    """Cut each stack of layers after the first of each type. `model` is of this config, and needs no weights.

    The types are read off the model, so it does not matter how the config spells out their pattern.
    """
    stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    taps = [vars(part).get(name) for part in parts(config) for name in _TAPS]
    tapped = max((len(each) for each in taps if isinstance(each, list | tuple)), default=0)
    text = config.get_text_config(decoder=True)
    for part in parts(config):
        for name, depth in list(vars(part).items()):
            if _DEPTH.fullmatch(name) and type(depth) is int and depth > 2:
                patterns = [each for stack in stacks if len(stack) == depth for each in _built_patterns(stack)]
                patterns += _patterns(part, depth)
                kept = max(2, 0 if part is text else tapped, *map(_depth_with_each, patterns))
                _cut(part, name, min(kept, depth))


def _built_patterns(stack: torch.nn.ModuleList) -> Iterator[Sequence[Hashable]]:
    """Yield the classes that each layer is made of, and the switches of each in the first half.

    Later switches mark the end of the stack, such as the last layer of a type, and move with it.
    """
    yield [frozenset(map(type, layer.modules())) for layer in stack]
    switches = [[item for module in layer.modules() for item in vars(module).items()] for layer in stack]
    yield [frozenset(item for item in each if isinstance(item[1], bool | None)) for each in switches[: len(stack) // 2]]


def _patterns(config: Any, depth: int) -> Iterator[Sequence[Hashable]]:
    """Yield what the config says of each layer, since a model may act on that without its layers showing it."""
    overrides = _layer_overrides(config)
    yield [str(overrides.get(number)) for number in range(depth)]
    for name, value in vars(config).items():
        if _is_list_of_layers(name, value, depth):
            yield [number in value for number in range(depth)]
        elif isinstance(value, list | tuple) and len(value) == depth:
            yield [each if isinstance(each, str) else bool(each) for each in value]


def _is_list_of_layers(name: str, value: Any, depth: int) -> bool:
    is_numbers = isinstance(value, list | tuple) and all(type(each) is int for each in value)
    return bool(is_numbers and _LAYER_NUMBERS.fullmatch(name) and len(set(value)) == len(value))


def _depth_with_each(types: Sequence[Hashable]) -> int:
    return 1 + max(map(types.index, set(types)))


def _cut(config: Any, depth_name: str, kept: int) -> None:
    depth, overrides = getattr(config, depth_name), _layer_overrides(config)
    for name, value in list(vars(config).items()):
        if _is_list_of_layers(name, value, depth):
            setattr(config, name, type(value)(number for number in value if number < kept))
        elif (
            isinstance(value, list | tuple | str)
            and len(value) == depth
            and re.search("layer|pattern|size|type.|ratios", name)
        ):
            setattr(config, name, value[:kept])
    if getattr(config, "num_kv_shared_layers", 0):  # These are counted from the end.
        config.num_kv_shared_layers -= depth - kept
    setattr(config, depth_name, kept)
    if overrides:
        config.per_layer_config = {number: settings for number, settings in overrides.items() if number < kept}
