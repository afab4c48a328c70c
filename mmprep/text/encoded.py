"""A task encodes each sample into this."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from msgspec import Struct

from mmprep.codes import SampleWarning
from mmprep.common import json_values
from mmprep.packing.chunks import ChunkPlan
from mmprep.rows.parsed import Outline


class Details(Struct, kw_only=True):
    """This is what the index keeps of a sample beside its tokens. A task that needs more has a subclass."""

    # These fields only tell where a sample came from, or how it is shown. Samples that differ in them are duplicates.
    provenance: ClassVar[tuple[str, ...]] = ("boxes", "has_written_boxes")

    chunks: list[ChunkPlan] | None = None
    last_token: int | None = None  # where labels are shifted
    boxes: list[Outline] | None = None
    has_written_boxes: bool | None = None  # set where its own text gives places in its pictures

    def to_json(self) -> str:
        """Return the stored form. A field of this base class is left out when it is not set."""
        if self == _NO_DETAILS:
            return "{}"  # Most samples have no details.
        values = (msgspec.structs.asdict(self) | {"boxes": msgspec.to_builtins(self.boxes)}).items()
        return json_values.dumps({k: v for k, v in values if v is not None or k not in Details.__struct_fields__})

    def without_provenance(self) -> Self:
        return msgspec.structs.replace(self, **dict.fromkeys(self.provenance))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return msgspec.convert(json_values.loads(text), cls)


_NO_DETAILS = Details()


@dataclass
class Encoded:
    """One sample's tokens are packed as one unit. The arrays have a value for each token."""

    ids: np.ndarray  # int32
    types: np.ndarray  # uint8: 0 for text, else from TOKEN_TYPES
    trained: np.ndarray  # bool
    media: range  # which of the sample's plans are kept
    positions: np.ndarray | None = None  # [rows, tokens]; None where they only count up
    loss_weights: np.ndarray | None = None  # float32; None where all are 1
    details: Details = field(default_factory=Details)
    warnings: list[SampleWarning] = field(default_factory=list)

    @classmethod
    def plain(cls, ids: np.ndarray | list[int] | tuple[int, ...], *, media_count: int, trained: bool = False) -> Self:
        """Return a sample whose tokens are all text, and are all trained on or not."""
        count = len(ids)
        return cls(np.asarray(ids, np.int32), np.zeros(count, np.uint8), np.full(count, trained), range(media_count))

    def shifted(self) -> Self:
        """Drop the last token, which is only ever a label. `trained` then marks the tokens whose next is trained on."""
        details = msgspec.structs.replace(self.details, last_token=int(self.ids[-1]))
        inputs = replace(self, ids=self.ids[:-1], types=self.types[:-1], details=details)
        weights = None if self.loss_weights is None else self.loss_weights[1:]
        return replace(inputs, trained=self.trained[1:], loss_weights=weights)


class Run(NamedTuple):
    """A run of media tokens belongs to the media item with this number."""

    start: int
    length: int
    number: int
