"""Stored codes, latents and embeddings are compared with what their encoder makes of the source, each item alone."""

import numpy as np
from msgspec.structs import replace

from mmprep.dataset.reader import Reader
from mmprep.encoders.registry import encoder_of
from mmprep.errors import RowError
from mmprep.io.media_files import file_at
from mmprep.media.decode import decode
from mmprep.media.probe import probe
from mmprep.media.types import Plan
from mmprep.rows.parsed import MediaRef
from mmprep.verify import plain_decode
from mmprep.verify.findings import MismatchError
from mmprep.verify.media_checks import MediaCheck

# Another device gives other last bits. A code then falls to its neighbour, and the later codebooks follow.
_LEAST_EQUAL_CODES = {"float32": 0.95, "bfloat16": 0.75}
_MOST_RELATIVE_ERROR = {"float32": 0.01, "bfloat16": 0.1}


def check_encoded(reader: Reader, number: int, ref: MediaRef, check: MediaCheck) -> None:
    """Raise `MismatchError` unless the item is right. Its input is decoded again, and held to a plain decode."""
    plan, stored = reader.media(number)
    location, backend = reader.items.row(number, ["path", "backend"])
    if plan.encoded is None:
        check.check(ref, plan, stored, location=location, backend=backend)
        return
    source: np.ndarray | str = plan.text
    if plan.kind != "text":
        if len(ref.sources) > 1:
            check.evidence.unchecked.append("the latents of a list of frame files")
            return
        source = _decoded(plan, ref, location)
        check.check(ref, replace(plan, encoded=None), source, location=location, backend=backend)
    role, settings = plan.encoder_role, reader.recipe.encode
    encoder = encoder_of(role, settings, reader.version.model.commits, reader.family.encoders[role].key)
    if isinstance(outputs := encoder.encode([source])[0], RowError):
        raise outputs
    title, theirs = plan.encoded.name.replace("_", " "), outputs[plan.encoded.name]
    if stored.shape != theirs.shape:
        raise MismatchError(f"its {title} have the shape {list(stored.shape)}, and the encoder's {list(theirs.shape)}")
    if plan.kind == "audio":
        if (equal := (stored == theirs).mean()) < _LEAST_EQUAL_CODES[settings.dtype]:
            raise MismatchError(f"only {equal:.0%} of its codes are those that the encoder makes")
    else:
        # The mean and the log-variance each count, since the one is far larger than the other.
        for ours, expected in zip(stored, theirs, strict=True) if plan.kind != "text" else [(stored, theirs)]:
            ours, expected = ours.astype(np.float32), expected.astype(np.float32)
            if np.linalg.norm(ours - expected) > _MOST_RELATIVE_ERROR[settings.dtype] * np.linalg.norm(expected):
                raise MismatchError(f"its {title} are not those that the encoder makes")
    check.evidence.checked.append(title)


def _decoded(plan: Plan, ref: MediaRef, location: str) -> np.ndarray:
    if plain_decode.plain_frame_paths(location):
        return next(decode([file := file_at("video", location)], probe(file, "auto"), [plan])).data
    with plain_decode.as_file(ref.sources[0], location) as path:
        return next(decode([file := file_at(ref.kind, path)], probe(file, "auto"), [plan])).data
