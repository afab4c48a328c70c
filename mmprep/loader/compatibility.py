"""These functions say whether a dataset fits a processor, or another dataset."""

import json
import warnings
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from mmprep.common.arrays import to_numpy
from mmprep.config.recipe import ImageSettings
from mmprep.dataset.reader import Reader
from mmprep.dataset.version import SPLITS
from mmprep.io.types import Kind
from mmprep.media.types import Plan, video_metadata
from mmprep.models.base import Family
from mmprep.models.batch_formats import TransformersFormat
from mmprep.models.pixels import Normalization

# Normalisers and pre-tokenizers differ on case, accents, digits, contractions, white space and scripts.
_TRIAL_TEXT = "It's 12345.6 o'clock, I'LL say:\n\n\tCafe\u0301 or café?!  ﬁne_x=(1+20) 你好，世界 नमस्ते ที่นี่ 🙂\r\n  end "


class _Essentials(NamedTuple):
    """This is what decides a tokenizer's ids."""

    vocabulary: list[Any]
    splitting: list[Any]  # Versions of transformers write the same rules in different ways.


def _essentials(definition: str | bytes, spare: tuple[str, ...] = ()) -> _Essentials:
    parsed = json.loads(definition)
    added = [(token["id"], token["content"]) for token in parsed["added_tokens"] if token["content"] not in spare]
    vocabulary = [added, parsed["model"].get("vocab"), parsed["model"].get("merges")]
    return _Essentials(vocabulary, [parsed["normalizer"], parsed["pre_tokenizer"]])


def _tokenizes_alike(definition: bytes, backend: Any, spare: tuple[str, ...]) -> bool:
    """Say whether a stored tokenizer gives the ids of `backend`. Rules that are written differently are tried out."""
    their_definition = backend.to_str()
    ours, theirs = _essentials(definition, spare), _essentials(their_definition, spare)
    if ours.vocabulary != theirs.vocabulary or ours.splitting == theirs.splitting:
        return ours == theirs
    stored, copy = (type(backend).from_str(each) for each in (definition.decode(), their_definition))
    copy.no_padding()
    copy.no_truncation()
    our_ids, their_ids = (each.encode(_TRIAL_TEXT, add_special_tokens=False).ids for each in (stored, copy))
    return our_ids == their_ids


def same_tokenizer(one: Reader, other: Reader) -> bool:
    ours, theirs = one.version.model.tokenizer, other.version.model.tokenizer
    if ours == theirs or ours is None or theirs is None:
        return ours == theirs
    return _essentials(one.folder.read(ours)) == _essentials(other.folder.read(theirs))


def media_spelling_differences(reader: Reader, family: Family, processor: Any) -> list[str]:
    """Return, for example, ["spelling of video"]: the dataset's kinds of media that the processor writes otherwise."""
    if not isinstance(family.batch_format, TransformersFormat) or not hasattr(processor, "tokenizer"):
        return []
    if family.needs_trial:  # Its tokens are those of a processor, which the loader does not run.
        return []
    kinds = [kind for kind in family.kinds if _holds(reader, kind)]
    return [f"spelling of {kind}" for kind in kinds if spells_differently(family, kind, processor)]


def _holds(reader: Reader, kind: Kind) -> bool:
    return any(to_numpy(reader.packs(split).table[f"{kind}_tokens"]).any() for split in SPLITS)


def processor_differences(reader: Reader, family: Family, processor: Any) -> list[str]:
    """Return which of the processor's settings are not the dataset's. The spelling of media is not among them."""
    model, differences = reader.version.model, []
    if model.tokenizer is None:
        return ["task"]
    backend = getattr(processor, "tokenizer", processor).backend_tokenizer
    if not _tokenizes_alike(reader.folder.read(model.tokenizer), backend, family.spare_tokens):
        differences.append("tokenizer")
    # A template that the recipe supplied differs on purpose, and a family's stand-in for a missing one in spelling.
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


def spells_differently(family: Family, kind: Kind, processor: Any) -> bool:
    """Say whether the processor expands this kind's placeholder to other tokens than the family does."""
    tokenizer, plan = processor.tokenizer, _trial_plan(family, kind)
    expansion, *further = family.expand(plan, tokenizer.convert_ids_to_tokens)
    if further:  # The processor knows no video, and is given each frame as an image.
        return kind != "image" and spells_differently(family, "image", processor)
    placeholder, arguments = expansion.markers[0], _blank_media(plan) | family.processor_arguments(plan)
    try:
        theirs = processor(text=[placeholder], add_special_tokens=False, return_tensors="pt", **arguments)["input_ids"]
    except Exception as error:  # A processor may raise anything, and that shows no difference.
        warnings.warn(f"How this processor spells {kind} was not checked: it failed with {error!r}.", stacklevel=2)
        return False
    ours = tokenizer(expansion.text or placeholder, add_special_tokens=False)["input_ids"]
    media_ids = set(family.media_token_ids().values())
    return _without_repeats(ours, media_ids) != _without_repeats(theirs[0].tolist(), media_ids)
