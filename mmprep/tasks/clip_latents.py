"""A clip's latents and its caption's embeddings are planned here, and laid out as a batch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmprep.media.types import ImageProbe, Plan
from mmprep.models.base import Arrays, Item
from mmprep.models.latents import Latents
from mmprep.models.planning import Probed
from mmprep.tasks.base import Planned


def with_encodings(clip: Planned, caption: str, family: Latents) -> Planned:
    """Return the clip with its latents first, then any pixels, and then the embeddings of its caption and of none."""
    media, plans = list(clip.media), list(clip.plans)
    if family.vae is not None:
        kept = slice(0 if family.keeps_pixels else 1, None)
        media, plans = [media[0], *media[kept]], [family.vae.planned(plans[0]), *plans[kept]]
    if family.text is not None:
        texts = [*family.text.planned(caption), *family.text.planned("")]
        no_file: Probed = replace(media[0], probe=ImageProbe((0, 0)), name="<caption>", content_ids=[])
        media, plans = media + [no_file] * len(texts), plans + texts
    return replace(clip, media=media, plans=plans)


def _name_of(plan: Plan) -> str:
    assert plan.encoded is not None
    return f"empty_{plan.encoded.name}" if plan.kind == "text" and not plan.text else plan.encoded.name


def encoded_arrays(items: Sequence[Item]) -> dict[str, np.ndarray]:
    """Return one clip's latents and embeddings by name, as they are stored."""
    arrays = {_name_of(plan): data for plan, data in items if plan.encoded is not None}
    if "latents" not in arrays:
        return arrays
    mean, logvar = arrays.pop("latents")
    return {"latent_mean": mean, "latent_logvar": logvar, **arrays}


def encoded_inputs(samples: Sequence[Sequence[Item]], family: Latents, pad_to: int | None) -> Arrays:
    """Return a batch's float32 arrays. Those of the empty caption have one row, which broadcasts."""
    arrays = list(map(encoded_arrays, samples))
    columns = {name: [each[name] for each in arrays[: 1 if "empty" in name else None]] for name in arrays[0]}
    inputs: Arrays = {}
    if family.text is not None:
        longest = max(map(len, columns["text_embeddings"] + columns["empty_text_embeddings"]))
        width = pad_to or family.text.padded_tokens or longest
        if longest > width:
            raise ValueError(f"pad_to is {width:,}, and a caption has {longest:,} tokens; raise it")
        for prefix in ("text", "empty_text"):
            texts = columns[f"{prefix}_embeddings"]
            columns[f"{prefix}_embeddings"] = [np.pad(each, ((0, width - len(each)), (0, 0))) for each in texts]
            inputs[f"{prefix}_mask"] = np.arange(width) < np.array(list(map(len, texts)))[:, None]
    return {name: np.stack(values, dtype=np.float32) for name, values in columns.items()} | inputs
