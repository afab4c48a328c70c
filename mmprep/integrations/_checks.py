"""These checks refuse what a trainer would get wrong with packs, and report the settings that have no effect."""

import json
import logging
import os
from collections.abc import Mapping
from typing import Any

from mmprep.errors import DatasetError, UsageError
from mmprep.integrations._arguments import ARGUMENTS, Fixed, Limited, Shards
from mmprep.integrations._loading import Packs
from mmprep.loader.compatibility import check_model
from mmprep.loader.mixing import splits_of
from mmprep.loader.stored_split import StoredSplit
from mmprep.models.batch_formats import MegatronFormat
from mmprep.rows.parsed import Document

_LOG = logging.getLogger("mmprep")
_PACKED_ATTENTION = ("eager", "sdpa", "flash", "flex")  # words in the names of those that keep packed samples apart


def say(message: str) -> None:
    """Warn, on the first rank alone."""
    if os.environ.get("RANK", "0") == "0":
        _LOG.warning("mmprep: %s", message)


def judge_arguments(trainer: str, given: Mapping[str, Any], packs: Packs | None) -> None:
    """Put the arguments that a user has given to the trainer's table. Raise `UsageError` for any that is refused."""
    rules, splits = ARGUMENTS[trainer], [] if packs is None else splits_of(packs)
    shards = Shards(
        is_packed=any(stored.layout.kind == "packed" for stored in splits),
        is_ordered=all(stored.is_ordered for stored in splits),
        trained_on=frozenset(map(_trained_on, splits)),
        most_samples=max((stored.samples.rows for stored in splits), default=0),
    )
    for name, value in given.items():
        if isinstance(rule := rules.get(name), Limited) and not rule.allows(value, shards):
            raise UsageError(f"{name}={value!r} does not work with these shards. {rule.fix}")
    for name, value in given.items():
        if isinstance(rule := rules.get(name), Fixed) and splits:
            say(f"{name}={value!r} has no effect: {_as_built(rule.recipe_key, splits[0].reader.version.recipe)}")


def _trained_on(stored: StoredSplit) -> str:
    return "text" if stored.task.content_type is Document else stored.reader.version.recipe["prompt"]["train_on"]


def _as_built(recipe_key: str, recipe: Mapping[str, Any]) -> str:
    if not recipe_key:
        return "the shards hold finished samples, and mmprep draws from them all."
    section, _, key = recipe_key.partition(".")
    ours = (recipe.get(section) or {}).get(key)
    built = "as the model has it" if ours is None else f"= {json.dumps(ours)[:60]}"
    return f"the shards were built with {recipe_key} {built}. Build them again to change that."


def check_devices(trainer: Any) -> None:
    arguments = trainer.args
    if arguments.n_gpu > 1:
        raise UsageError(
            "One process sees several GPUs, and would split each pack between them. "
            "Start it with torchrun or accelerate launch, or set CUDA_VISIBLE_DEVICES to one."
        )
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if trainer.get_tp_size() > 1 or getattr(parallelism, "non_data_parallel_size", 1) > 1:
        raise UsageError(
            "Tensor, context and sequence parallelism do not work with a trainer that gives each rank other packs. "
            "Use DDP, FSDP or ZeRO."
        )


def check_packs(packs: Any, name: str, model: Any, processor: Any, *, pairs: bool) -> Packs:
    """Return `packs`, if this model can be trained on them. `name` is the argument that they were given as."""
    if not isinstance(packs, Packs):
        raise TypeError(f"{name} is a {type(packs).__name__}; it must be an mmprep.PackedDataset or MixedDataset")
    for stored in splits_of(packs):
        where = stored.reader.location
        if stored.holds_pairs and not pairs:
            raise DatasetError(
                f"{where} holds preference pairs, and this trainer would fine-tune on their rejected answers too. "
                "Use mmprep.integrations.trl.PackDPOTrainer, or build the chosen answers with task=sft."
            )
        if pairs and not stored.holds_pairs:
            raise DatasetError(
                f'{where} has the task "{stored.layout.task}", and DPO needs pairs. Build it with task=preference.'
            )
        if stored.task.ends_with_generation_prompt or stored.task.default_model is None:
            raise DatasetError(
                f'{where} has the task "{stored.layout.task}", and so no labels. Build it with task=sft.'
            )
        if isinstance(stored.family.batch_format, MegatronFormat):
            raise DatasetError(f"{where} holds batches for Megatron. Build it with a model of transformers.")
        if stored.family.encoders and stored.family.vocab_size is None:
            raise DatasetError(f'{where} holds codes in codebooks. Use a loop of your own, or set tts.codes = "ids".')
        if stored.layout.kind == "packed" and (fault := _unfit_for_packs(model)):
            raise UsageError(f"{fault} Or build {where} again with --set pack.layout=padded, which decodes nothing.")
        check_model(stored, model, processor)
    if not len(packs):
        raise DatasetError(f"{name} has no packs. For a validation split, build with --set split.validation=0.01.")
    return packs


def _unfit_for_packs(model: Any) -> str | None:
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        return "A learned prompt would stand before a pack, and not before each sample. Use LoRA."
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None) or "sdpa"
    if not any(word in attention for word in _PACKED_ATTENTION):
        return f"The attention {attention!r} is not known to keep packed samples apart. Use sdpa or flash attention."
    return None
