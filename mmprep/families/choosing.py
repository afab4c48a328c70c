"""A recipe and its checkpoints decide the family."""

from mmprep.checkpoint import Checkpoint
from mmprep.errors import UsageError
from mmprep.families.base import Family
from mmprep.families.composed import Composed
from mmprep.families.processor.family import ProcessorFamily
from mmprep.families.registry import FAMILIES
from mmprep.recipe.schema import Recipe


def checkpoints_named(recipe: Recipe) -> list[str]:
    """Return the checkpoints that `choose_family` needs."""
    return [name for name in (recipe.model, recipe.composed.image_checkpoint) if name]


def choose_family(recipe: Recipe, checkpoints: dict[str, Checkpoint]) -> Family:
    """Return the composed family if the recipe describes one, and otherwise the family of its model."""
    family: Family
    if recipe.composed.tokenizer:
        family = Composed.from_recipe(recipe, checkpoints.get(recipe.composed.image_checkpoint or ""))
    else:
        family = detect_family(checkpoints[str(recipe.model)])
    return family.with_chunks(recipe.chunks) if recipe.chunks.is_set else family


def detect_family(checkpoint: Checkpoint) -> Family:
    """Return the first family that takes the checkpoint's `model_type`. The built-in ones come first."""
    model_type = checkpoint.config.get("model_type")
    for name in FAMILIES:
        family = FAMILIES[name]
        if model_type not in family.model_types:
            continue
        if family.__struct_config__.tag != name:
            raise UsageError(f'The family {name!r} would be stored under another name. Give its class tag="{name}".')
        family.transformers_support.require_model(family.title)
        try:
            return family.from_checkpoint(checkpoint)
        except KeyError as error:
            raise UsageError(
                f"{checkpoint.name} lacks the setting {error}. Save the model and its processor again."
            ) from error
    if model_type:
        return ProcessorFamily.from_checkpoint(checkpoint)
    found = f"is a {model_type!r} model" if model_type else "has no config.json with a model_type"
    supported = ", ".join(f"{each.title} ({each.model_types[0]})" for each in FAMILIES.values() if each.model_types)
    raise UsageError(
        f"{checkpoint.name} {found}, which is not supported. "
        f"The supported families are: {supported}. For a bare tokenizer, use --recipe composed."
    )
