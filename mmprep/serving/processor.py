"""The model's processor is saved with a dataset's settings, so that serving repeats what training saw.

The checkpoint's own files are copied and their JSON is edited. Saving with transformers would write them in the
layout of the installed version, which the one that serves the model may not read.
"""

import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from mmprep.config.checkpoint import PROCESSOR_PARTS, TOKENIZER_FILES, Checkpoint, find_checkpoint
from mmprep.dataset.folder import MARKER
from mmprep.dataset.reader import Reader
from mmprep.errors import UsageError
from mmprep.io.locations import is_local
from mmprep.loader.compatibility import vocabulary_difference
from mmprep.models.base import Family
from mmprep.models.choosing import detect_family
from mmprep.serving.caveats import UNSERVED_SIZES, find_caveats
from mmprep.serving.families import Arguments, Caveat, Serving, serving_for

_TEMPLATE_FILE = "chat_template.jinja"
_OLD_TEMPLATE_FILE = "chat_template.json"


@dataclass(frozen=True, kw_only=True)
class SavedProcessor:
    """These are the fields of `mmprep processor --json`. `Serving` explains the arguments."""

    out: str
    model: str
    revision: str | None
    files: list[str]
    template_arguments: Arguments  # for apply_chat_template
    qwen_vl_utils: dict[str, Arguments]
    processor_arguments: Arguments
    video_frames: Arguments
    vllm: list[str]  # the words after `vllm serve MODEL`
    caveats: list[Caveat]


def save_processor(reader: Reader, out: str, *, model: str | None) -> SavedProcessor:
    """Save the processor of `model`, or of the dataset's own model, in `out`. A refusal leaves `out` as it was."""
    version = reader.version
    recipe, family = reader.recipe, reader.family
    serving = serving_for(family, recipe)
    target = _target(out, built_for=str(version.model.name))
    source = find_checkpoint(model or str(version.model.name), pinned=version.model.commits)
    _check_family(source, family, serving)
    if "model_type" in target.config:
        _check_model_type(target, family)

    with tempfile.TemporaryDirectory(prefix="mmprep-processor-") as temporary:
        staged = Path(temporary)
        tokenizer_source = target if target.has_tokenizer else source
        tokenizer_source.copy_files(TOKENIZER_FILES, staged)
        source.copy_files(["config.json"], staged)  # It tells transformers the classes, and is not saved.
        settings = _settings_files(source, serving, version.model.chat_template, target)
        _write(settings, staged)
        processor = _load(staged, source.name)
        _check_vocabulary(reader, processor, tokenizer_source.name)
        settings["processor_config.json"]["processor_class"] = type(processor).__name__
        _write(settings, staged)
        caveats = find_caveats(reader, recipe, family, serving, processor)
        copied = [] if target.has_tokenizer else [name for name in TOKENIZER_FILES if (staged / name).exists()]
        files = sorted([*settings, *copied])
        _install(files, staged, target.folder)

    thinking = recipe.prompt.enable_thinking
    template_arguments = {} if thinking is None else {"enable_thinking": thinking}
    flags = serving.vllm | ({"--default-chat-template-kwargs": template_arguments} if template_arguments else {})
    if any(caveat.code == UNSERVED_SIZES for caveat in caveats):
        flags["--limit-mm-per-prompt"] = {"video": 0}
    vllm = ["--chat-template", str(target.folder / _TEMPLATE_FILE)] if _TEMPLATE_FILE in files else []
    for flag, value in flags.items():
        vllm += [flag, json.dumps(value)]
    return SavedProcessor(
        out=str(target.folder),
        model=source.name,
        revision=source.commits.get(source.name),
        files=files,
        template_arguments=template_arguments,
        qwen_vl_utils=serving.qwen_vl_utils,
        processor_arguments=serving.processor_arguments,
        video_frames=serving.video_frames,
        vllm=vllm,
        caveats=caveats,
    )


def _target(out: str, *, built_for: str) -> Checkpoint:
    """Return the folder to save in, with whatever it holds already."""
    folder = Path(os.path.abspath(out))
    if not out or not is_local(out) or (folder.exists() and not folder.is_dir()):
        raise UsageError(f"--out {out!r} is not a local folder. Name the trained model's folder, or a new one.")
    if (folder / MARKER).exists():
        raise UsageError(f"--out {out} is a dataset. Name the trained model's folder, or a new one.")
    is_in_hub_cache = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    if is_in_hub_cache or (folder.is_dir() and Path(built_for).is_dir() and folder.samefile(built_for)):
        raise UsageError(
            f"--out {out} is a checkpoint that datasets are built from, and new settings there would change the next "
            "build. Name the trained model's folder, or a new one."
        )
    return Checkpoint(out, folder)


def _check_model_type(checkpoint: Checkpoint, family: Family) -> None:
    if (found := checkpoint.config.get("model_type")) not in family.model_types:
        holds = f"holds a {found!r} model" if found else "has no config.json with a model_type"
        raise UsageError(f"{checkpoint.name} {holds}, and the dataset is for {family.title}. Name such a model.")


def _check_family(source: Checkpoint, family: Family, serving: Serving) -> None:
    """Raise `UsageError` unless the checkpoint has the dataset's settings, apart from those that will be set."""
    _check_model_type(source, family)
    ours, theirs = (json.loads(msgspec.json.encode(each)) for each in (family, detect_family(source)))
    if differing := [key for key in ours if key not in serving.replaced_fields and ours[key] != theirs.get(key)]:
        raise UsageError(
            f"{source.name} differs from the model that the dataset was built for, in: {', '.join(differing)}. "
            "Give that model with --model."
        )


def _settings_files(source: Checkpoint, serving: Serving, template: str | None, target: Checkpoint) -> dict[str, Any]:
    """Return the content of each file, with a file for each part of the processor, as every version reads them."""
    dropped = {*PROCESSOR_PARTS, "chat_template", "auto_map"}  # The last names code, which is not copied.
    whole = {key: value for key, value in source.json("processor_config.json").items() if key not in dropped}
    files: dict[str, Any] = {"processor_config.json": whole}
    for part, changes in serving.parts.items():
        shared = files.get(PROCESSOR_PARTS[part], {})  # Images and audio have one file.
        settings = shared | source.processor_settings(part) | changes | {"auto_map": None}
        files[PROCESSOR_PARTS[part]] = {key: value for key, value in settings.items() if value is not None}
    if template:
        files[_TEMPLATE_FILE] = template
        if (target.folder / _OLD_TEMPLATE_FILE).exists():  # transformers would prefer it.
            files[_OLD_TEMPLATE_FILE] = {"chat_template": template}
    return files


def _write(files: dict[str, Any], folder: Path) -> None:
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content, indent=2) + "\n"
        (folder / name).write_bytes(text.encode())


def _load(folder: Path, name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        cause = " ".join(str(error).split())[:200]
        fix = "It must load with transformers alone: a checkpoint's own code is never run."
        if isinstance(error, ImportError):
            fix = 'It needs the extra "reference". In mmprep\'s folder: pip install ".[reference]"'
        raise UsageError(f"The processor of {name} cannot be loaded ({cause}). {fix}") from error


def _check_vocabulary(reader: Reader, processor: Any, name: str) -> None:
    if difference := vocabulary_difference(reader, getattr(processor, "tokenizer", processor).get_vocab()):
        raise UsageError(
            f"The tokenizer in {name} has another vocabulary than the dataset: it {difference}. Give --model the model "
            "that the dataset was built for, and --out a folder that has its tokenizer or none."
        )


def _install(names: list[str], staged: Path, folder: Path) -> None:
    """Put each file in place whole. A link of that name is replaced, so that what it points to stays as it is."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mmprep-", dir=folder) as beside:
        for name in names:
            shutil.copyfile(staged / name, Path(beside, name))
        for name in names:
            os.replace(Path(beside, name), folder / name)
