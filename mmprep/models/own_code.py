"""A checkpoint that transformers cannot load without the checkpoint's own code is refused, from its JSON alone."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from mmprep.config.checkpoint import Checkpoint
from mmprep.errors import UsageError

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
