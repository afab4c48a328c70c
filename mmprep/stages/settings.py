"""Flags, the recipe and the checkpoint → the settings of one build. Everything wrong with them is found here."""

import os
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from mmprep.checkpoint import Checkpoint, find_checkpoint
from mmprep.errors import UsageError
from mmprep.families import detect_family
from mmprep.families.base import Family
from mmprep.families.clips import Clips
from mmprep.families.composed import Composed
from mmprep.locations import checked_argument, is_local
from mmprep.manifest.parse import check_settings
from mmprep.media import decord_backend
from mmprep.recipe.loading import load_recipe
from mmprep.recipe.schema import DEFAULT_MODEL, DEFAULT_SPEECH_MODEL, Recipe
from mmprep.registry import Registry
from mmprep.stages.context import Reporter
from mmprep.stages.guards import refuse_slips
from mmprep.stages.history import LastBuild
from mmprep.stages.options import BuildOptions
from mmprep.store.codecs.registry import CODECS
from mmprep.store.folder import CURRENT, MARKER
from mmprep.store.folders import open_folder
from mmprep.store.version import Version
from mmprep.text.template import compile_chat_template


@dataclass(frozen=True)
class Settings:
    given: Recipe
    recipe: Recipe  # with the family's defaults
    family: Family
    checkpoint: Checkpoint | None  # None for clips
    chat_template: str
    checkpoint_folders: dict[str, str]


def settle(options: BuildOptions, previous: Version | None, last: LastBuild, reporter: Reporter) -> Settings:
    _check_folders(options)
    stored = None
    if options.recipe is None and options.model is None:
        stored = previous.recipe_as_given if previous else last.recipe_as_given
    given = load_recipe(
        name=options.recipe,
        stored=stored,
        model=options.model,
        seq_len=options.seq_len,
        assignments=options.assignments,
    )
    _check_choice("decode.store", given.decode.store, CODECS)
    check_settings(given)
    if given.decode.backend == "decord" and not decord_backend.is_available():
        raise UsageError(
            'decode.backend is "decord", which is not installed (it has wheels for x86-64 only). Use "auto".'
        )
    model = _announced_model(given, options, reporter, is_stored=bool(stored))
    given = replace(given, model=model)
    if not options.dry_run:
        refuse_slips(options, previous, model)
    if model is None:
        return Settings(given, Clips().resolve(given), Clips(), None, "", {})

    names = [name for name in (model, given.composed.image_checkpoint) if name]
    checkpoint, *others = found = [
        find_checkpoint(name, known_folder=last.checkpoint_folders.get(name)) for name in names
    ]
    family: Family
    if given.composed.tokenizer:
        family = Composed.from_recipe(given, others[0] if others else None)
    else:
        family = detect_family(checkpoint)
    if given.chunks.is_set:
        family = family.with_chunks(given.chunks)
    template = given.prompt.chat_template or family.chat_template(checkpoint)
    if template is None:
        raise UsageError(f"{model} has no chat template. Give one with --set prompt.chat_template=FILE.jinja.")
    compile_chat_template(template)
    return Settings(
        given, family.resolve(given), family, checkpoint, template, {each.name: str(each.folder) for each in found}
    )


def _check_choice(key: str, name: str, registry: Registry[Any]) -> None:
    if name not in registry:
        raise UsageError(f"The recipe: {key}: {name!r} will not do. Choose one of: {', '.join(registry)}.")


def _announced_model(given: Recipe, options: BuildOptions, reporter: Reporter, *, is_stored: bool) -> str | None:
    """Say which model the build is for, and return it: None for clips."""
    if given.task == "clips":
        reporter.note("Building clips, which need no model.")
        return None
    named = given.composed.tokenizer or given.model
    model = named or (DEFAULT_SPEECH_MODEL if given.task == "asr" else DEFAULT_MODEL)
    if named is None:
        reporter.note(f"Building for {model}, the default. Choose another with --model or --recipe.")
    elif is_stored:
        reporter.note(
            f"Building for {model}, with the recipe stored in {options.out}. --model or --recipe replaces it."
        )
    else:
        reporter.note(f"Building for {model}.")
    return model


def _check_folders(options: BuildOptions) -> None:
    for root in map(checked_argument, options.media_roots):
        if is_local(root) and not os.path.isdir(root):
            raise UsageError(f"--media-root {root} is not a folder. Check the path, and that it is mounted.")
    if options.reuse is not None and not any(map(open_folder(options.reuse).exists, (CURRENT, MARKER))):
        raise UsageError(f"--reuse {options.reuse} is not an mmprep dataset. Name the --out of an earlier build.")
