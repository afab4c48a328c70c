"""These functions say whether a dataset fits a processor, or another dataset."""

import json
import warnings
from collections.abc import Mapping
from functools import reduce
from operator import itemgetter
from typing import Any

import numpy as np
from msgspec.structs import replace

from mmprep.common.arrays import to_numpy
from mmprep.config.recipe import ImageSettings
from mmprep.dataset.index import SPLITS
from mmprep.dataset.reader import Reader
from mmprep.errors import DatasetError, UsageError
from mmprep.io.types import Kind
from mmprep.loader.stored_split import StoredSplit
from mmprep.media.types import Plan, video_metadata
from mmprep.models.base import Family
from mmprep.models.batch_formats import TransformersFormat
from mmprep.models.pixels import Normalization
from mmprep.models.registry import FAMILIES

# Normalisers and pre-tokenizers differ on case, accents, digits, contractions, white space and scripts.
_TRIAL_TEXT = "It's 12345.6 o'clock, I'LL say:\n\n\tCafe\u0301 or café?!  ﬁne_x=(1+20) 你好，世界 नमस्ते ที่นี่ 🙂\r\n  end "


def _stored_tokenizer(reader: Reader) -> Any:
    from tokenizers import Tokenizer  # Reading batches needs no tokenizer.

    return Tokenizer.from_buffer(reader.tokenizer_json())


def vocabulary_difference(reader: Reader, vocabulary: Mapping[str, int], *, may_grow: bool = False) -> str | None:
    """Return how a tokenizer's vocabulary differs from the dataset's, or None if every id has the same meaning.

    `may_grow` allows further tokens, which trainers add.
    """
    stored, spare = _stored_tokenizer(reader).get_vocab(), reader.family.spare_tokens
    for token, number in sorted(stored.items(), key=itemgetter(1)):
        if vocabulary.get(token) != number and (token in vocabulary or token not in spare):
            return f"does not have {token!r} as id {number}"
    further = vocabulary.keys() - stored.keys() - set(spare)
    return f"has the further token {min(further)!r}" if further and not may_grow else None


def _tokenizes_alike(reader: Reader, tokenizer: Any) -> bool:
    """Say whether a tokenizer of the `tokenizers` library gives the dataset's ids."""
    if vocabulary_difference(reader, tokenizer.get_vocab()):
        return False
    stored = _stored_tokenizer(reader)
    ours, theirs = json.loads(stored.to_str()), json.loads(tokenizer.to_str())
    if any(ours["model"].get(key) != theirs["model"].get(key) for key in ("vocab", "merges")):
        return False
    if all(ours[key] == theirs[key] for key in ("normalizer", "pre_tokenizer")):
        return True
    # Versions of transformers write the same rules in different ways, so these are tried out.
    copy = type(stored).from_str(json.dumps(theirs | {"padding": None, "truncation": None}))
    our_ids, their_ids = (each.encode(_TRIAL_TEXT, add_special_tokens=False).ids for each in (stored, copy))
    return our_ids == their_ids


def same_tokenizer(one: Reader, other: Reader) -> bool:
    ours, theirs = one.version.model.tokenizer, other.version.model.tokenizer
    if ours == theirs or ours is None or theirs is None:
        return ours == theirs
    return _tokenizes_alike(one, _stored_tokenizer(other))


def kinds_written_otherwise(reader: Reader, processor: Any) -> list[Kind]:
    """Return the dataset's kinds of media around which the processor writes other tokens."""
    family = reader.family
    if not isinstance(family.batch_format, TransformersFormat) or not hasattr(processor, "tokenizer"):
        return []
    if family.encoders:
        return []
    if family.needs_trial:  # Its tokens come from a processor, which the loader does not run.
        return []
    return [kind for kind in family.kinds if _holds(reader, kind) and writes_other_tokens(family, kind, processor)]


def _holds(reader: Reader, kind: Kind) -> bool:
    return any(to_numpy(reader.catalog.pack_list(split)[f"{kind}_tokens"]).any() for split in SPLITS)


def processor_differences(reader: Reader, processor: Any) -> list[str]:
    """Return which of the processor's settings are not the dataset's."""
    model, family, differences = reader.version.model, reader.family, []
    if model.tokenizer is None:
        return ["task"]
    backend = getattr(processor, "tokenizer", processor).backend_tokenizer
    if not _tokenizes_alike(reader, backend):
        differences.append("tokenizer")
    # A template that the recipe supplied differs on purpose, and a family's stand-in for a missing one is worded
    # otherwise.
    is_checkpoints = not reader.version.recipe["prompt"]["chat_template"] and model.chat_template
    if (
        is_checkpoints
        and model.chat_template != family.fallback_template
        and model.chat_template != processor.chat_template
    ):
        differences.append("chat template")
    for name, ours in family.processor_settings().items():
        theirs = reduce(lambda holder, key: getattr(holder, key, None), name.split("."), processor)
        if theirs is not None and not np.array_equal(ours, theirs):
            differences.append(name.rpartition(".")[2])
    if (images := getattr(processor, "image_processor", None)) is not None and family.normalization is not None:
        terms = Normalization.from_settings(images.to_dict(), mean=images.image_mean, std=images.image_std)
        if not np.allclose([terms.scale, terms.shift], [family.normalization.scale, family.normalization.shift]):
            differences.append("image mean or deviation")
    return differences


def _trial_plan(family: Family, kind: Kind) -> Plan:
    """Return a plan that is small, but shows what lies between tiles and between time steps."""
    if kind == "image":
        return family.plan_image((64, 128), ImageSettings(max_pixels=1024**2), 1.0)
    if kind == "audio":
        return family.dummy_plan(kind)
    return replace(
        family.dummy_plan(kind),
        frame_indices=(0, 1, 2, 3),
        timestamps_seconds=(0.0, 1.0, 2.0, 3.0),
        source_fps=1.0,
        source_frames=4,
        duration_seconds=4.0,
    )


def _blank_media(plan: Plan) -> dict[str, Any]:
    """Return a processor's arguments for the plan's source, black or silent."""
    if plan.kind == "audio":
        return {"audio": [np.zeros(plan.samples, np.float32)]}
    frame = np.zeros((*plan.source_size, 3), np.uint8)
    if plan.kind == "image":
        return {"images": [frame]}
    frames = np.stack([frame] * len(plan.frame_indices))
    return {"videos": [[frames]], "video_metadata": [video_metadata(plan)], "do_sample_frames": False}


def _without_repeats(ids: list[int], media_ids: set[int]) -> list[int]:
    """Cut each run of media tokens to one. Its length comes of size limits, which a recipe changes on purpose."""
    return [token for at, token in enumerate(ids) if token not in media_ids or at == 0 or ids[at - 1] != token]


def writes_other_tokens(family: Family, kind: Kind, processor: Any) -> bool:
    """Say whether the processor expands this kind's placeholder to other tokens than the family does."""
    tokenizer, plan = processor.tokenizer, _trial_plan(family, kind)
    expansion, *further = family.expand(plan, tokenizer.convert_ids_to_tokens)
    if further:  # The processor knows no video, and is given each frame as an image.
        return kind != "image" and writes_other_tokens(family, "image", processor)
    placeholder, arguments = expansion.markers[0], _blank_media(plan) | family.processor_arguments(plan)
    try:
        theirs = processor(text=[placeholder], add_special_tokens=False, return_tensors="pt", **arguments)["input_ids"]
    except Exception as error:  # A processor may raise anything, and that shows no difference.
        warnings.warn(f"This processor's tokens for {kind} were not checked: it failed with {error!r}.", stacklevel=2)
        return False
    ours = tokenizer(expansion.text or placeholder, add_special_tokens=False)["input_ids"]
    media_ids = set(family.media_token_ids().values())
    return _without_repeats(ours, media_ids) != _without_repeats(theirs[0].tolist(), media_ids)


def check_model(stored: StoredSplit, model: Any, processor: Any) -> None:
    """Raise an error if a dataset's tokens would mean something else to this model."""
    if hasattr(model, "thinker"):
        raise UsageError("This is a whole Omni model, which also makes speech. Give model.thinker in its place.")
    if difference := _other_model(stored, model) or _other_token(stored, processor):
        raise DatasetError(
            f"{stored.reader.location} was built for {stored.reader.version.model.name}, and {difference}. "
            "Build it again with --model."
        )
    if (needed := stored.family.vocab_size) and getattr(getattr(model, "config", None), "vocab_size", needed) < needed:
        raise UsageError(
            "The codes are ids that the model lacks. Call model.resize_token_embeddings(dataset.vocab_size)."
        )


def _other_model(stored: StoredSplit, model: Any) -> str | None:
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type in stored.family.model_types:
        return None
    # A type that no family claims may be a user's variant of the right model.
    others = [FAMILIES[name].title for name in FAMILIES if model_type in FAMILIES[name].model_types]
    title = next((each for each in others if isinstance(each, str)), f"of the type {model_type}")
    return f"this model is {title}" if others else None


def _other_token(stored: StoredSplit, processor: Any) -> str | None:
    """Trainers add tokens and change templates. That does no harm while every stored id keeps its meaning."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "get_vocab"):
        return None
    difference = vocabulary_difference(stored.reader, tokenizer.get_vocab(), may_grow=True)
    return difference and f"this tokenizer {difference}"
