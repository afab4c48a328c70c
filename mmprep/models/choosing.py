"""A recipe and its checkpoints decide the family. A checkpoint that needs code of its own is refused."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import Recipe
from mmprep.errors import UsageError
from mmprep.models.base import Family
from mmprep.models.composed import Composed
from mmprep.models.processor.family import ProcessorFamily
from mmprep.models.registry import FAMILIES


def checkpoints_named(recipe: Recipe) -> list[str]:
    """Return the checkpoints that `choose_family` needs."""
    return [name for name in (recipe.model, recipe.composed.image_checkpoint) if name]


def choose_family(recipe: Recipe, checkpoints: dict[str, Checkpoint]) -> Family:
    """Return the composed family if the recipe describes one, and otherwise the family of its model."""
    family: Family
    if recipe.composed.tokenizer:
        family = Composed.from_recipe(recipe, checkpoints.get(recipe.composed.image_checkpoint or ""))
    else:
        checkpoint = checkpoints[str(recipe.model)]
        family = detect_family(checkpoint)
        _refuse_shared_rescaling(recipe, checkpoint)
    return family.with_chunks(recipe.chunks) if recipe.chunks.is_set else family


def detect_family(checkpoint: Checkpoint) -> Family:
    """Return the first family that takes the checkpoint, built-in ones first, or else that of its own processor."""
    for name in FAMILIES:
        family_class = FAMILIES[name]
        if not family_class.takes(checkpoint):
            continue
        if family_class.__struct_config__.tag != name:
            raise UsageError(f'The family {name!r} would be stored under another name. Give its class tag="{name}".')
        try:
            family = family_class.from_checkpoint(checkpoint)
        except KeyError as error:
            raise UsageError(
                f"{checkpoint.name} lacks the setting {error}. Save the model and its processor again."
            ) from error
        family.transformers_support.require_model(family.title)
        return family
    _refuse_ctc(checkpoint)
    refuse_own_code(checkpoint)
    if not checkpoint.config.get("model_type"):
        raise UsageError(
            f"{checkpoint.name} has no config.json with a model_type, so its model is unknown. "
            "Give --model a checkpoint of transformers, or save the model's config there."
        )
    return ProcessorFamily.from_checkpoint(checkpoint)


def _refuse_ctc(checkpoint: Checkpoint) -> None:
    """A speech encoder that is only pre-trained is fine-tuned with CTC too, and its config has settings for that."""
    config = checkpoint.config
    if "ctc_loss_reduction" in config or any(name.endswith("ForCTC") for name in config.get("architectures") or ()):
        raise UsageError(
            f"{checkpoint.name} is a CTC model, and CTC models are not supported. "
            "For speech recognition, use a Whisper model: --recipe whisper."
        )


def _refuse_shared_rescaling(recipe: Recipe, checkpoint: Checkpoint) -> None:
    """Some rotary embeddings are rescaled by the longest sample of a batch, which then changes all the others."""
    config = checkpoint.config.get("text_config") or checkpoint.config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind, limit = rope.get("rope_type", rope.get("type")), config.get("max_position_embeddings")
    is_phis = "short_factor" in rope  # Phi-3's configs also call longrope "su" and "yarn".
    if is_phis:
        name = "original_max_position_embeddings"
        limit = config.get(name) or rope.get(name) or limit
    if (is_phis or kind == "dynamic") and limit and recipe.pack.seq_len > limit and recipe.max_samples != 1:
        raise UsageError(
            f"{checkpoint.name} rescales the positions of a whole batch once a sample has over {limit:,} tokens, so "
            f"that sample would change the others. Use --seq-len {limit}, or --set pack.max_samples=1."
        )


# The table of tokenizers is not among these, since it also names models that transformers lacks.
_TABLES = ("auto_mappings.py", "configuration_auto.py", "modeling_auto.py", "processing_auto.py")
# The last part of a model's name → its makers' or Hugging Face's conversion for transformers.
_TWINS = {
    r"InternVL3-(1|2|8|14|38|78)B": r"OpenGVLab/InternVL3-\1B-hf",
    r"InternVL3_5-(1|2|4|8|14|38)B": r"OpenGVLab/InternVL3_5-\1B-HF",
    r"llava-v1\.5-(7|13)b": r"llava-hf/llava-1.5-\1b-hf",
    r"llava-v1\.6-(mistral-7b|vicuna-7b|vicuna-13b|34b)": r"llava-hf/llava-v1.6-\1-hf",
    r"llava-onevision-qwen2-(0\.5|7)b-(ov|si)": r"llava-hf/llava-onevision-qwen2-\1b-\2-hf",
}
# The start of a model type → the models of that line which transformers has.
_LINES = {
    "internvl": "an InternVL whose name ends in -hf, such as OpenGVLab/InternVL3-8B-hf",
    "llava": "one of llava-hf, such as llava-hf/llava-1.5-7b-hf",
    "minicpmv": "MiniCPM-V 4.6",
}


def own_code_of(checkpoint: Checkpoint) -> str | None:
    """Return what transformers lacks of a checkpoint that brings code, if anything.

    An `auto_map` alone says nothing: many checkpoints have kept theirs since transformers took their model in.
    """
    config = checkpoint.config
    if "mm_vision_tower" in config:  # LLaVA's own repository saves this, under a type that transformers also has.
        return "the original LLaVA's layout"
    wanted = []
    if "auto_map" in config:
        wanted += [("model type", config.get("model_type"))]
        wanted += [("model class", name) for name in config.get("architectures", ())]
    for file_name in ("config.json", "processor_config.json", "preprocessor_config.json"):
        classes = checkpoint.json(file_name).get("auto_map")
        if isinstance(classes, dict) and "AutoProcessor" in classes:
            wanted.append(("processor", str(classes["AutoProcessor"]).rpartition(".")[2]))
    lacking = (f"the {what} {name}" for what, name in wanted if name and str(name).lower() not in _known_names())
    return next(lacking, None)


def refuse_own_code(checkpoint: Checkpoint) -> None:
    """Raise `UsageError` if the checkpoint cannot be loaded without its own code."""
    if lacking := own_code_of(checkpoint):
        raise UsageError(
            f"{checkpoint.name} needs its own code, which mmprep never runs: transformers lacks {lacking}. "
            f"{_alternative(checkpoint)}"
        )


def _alternative(checkpoint: Checkpoint) -> str:
    for pattern, twin in _TWINS.items():
        if match := re.fullmatch(pattern, Path(checkpoint.name).name):
            return f"Use {match.expand(twin)}, its conversion for transformers."
    for start, models in _LINES.items():
        if str(checkpoint.config.get("model_type")).startswith(start):
            return f"Use {models}, which needs none."
    return "Use a conversion of it for transformers, if there is one, or a newer transformers that has the model."


@cache
def _known_names() -> frozenset[str]:
    """Return the types and classes in transformers' tables, in lower case.

    The tables are read as text, since importing them takes seconds, and imports torch.
    """
    package = find_spec("transformers")
    assert package is not None and package.origin is not None
    tables = [Path(package.origin).parent / "models" / "auto" / name for name in _TABLES]
    text = "".join(path.read_text(encoding="utf-8") for path in tables if path.is_file())
    return frozenset(re.findall(r'"([\w.-]+)"', text.lower()))
