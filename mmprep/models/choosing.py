"""A recipe and its checkpoints decide the family."""

from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import Recipe
from mmprep.errors import UsageError
from mmprep.models.base import Family
from mmprep.models.composed import Composed
from mmprep.models.own_code import refuse_own_code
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
