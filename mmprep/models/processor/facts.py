"""A trial learns these facts about a processor, and dataset.json keeps them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from mmprep.common.hashing import key_of
from mmprep.io.types import Kind
from mmprep.models.base import TOKEN_TYPES, Family
from mmprep.models.batch_formats import TYPE_SHIFT, Arrangement, StoredTokens, TransformersFormat
from mmprep.models.processor.joining import Rule


class KindFacts(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """This is how a processor treats one kind of media."""

    marker: str  # what the chat template writes for an item, and the processor expands
    pad: str = ""  # the token whose places the item's features take
    pad_id: int = -1
    is_shape_enough: bool = False  # whether the processor runs on tensors that have a shape and no values
    samples_frames: bool = False  # whether the processor chooses a video's frames by itself
    takes_several: bool = True  # in one sample
    # Whether an item's tensors differ when its sample has several items.
    depends_on_batching: bool = field(default=False, name="minds_company")
    joins_any_shapes: bool = True  # If not, only samples whose tensors have the same shapes share a batch.
    dummy: bytes = b""  # a blank sample, compressed
    # This is set if the processor can be spared its floats. For each argument that holds pixels, it says where the
    # channels lie: along this axis if it is negative, and else in runs of so many values.
    channels: dict[str, int] = {}


class TokenArgument(Struct, frozen=True, omit_defaults=True):
    """An argument with a value for each token, such as `token_type_ids`. It is `of_text` unless it is listed here."""

    dtype: str = "int64"
    of_text: int = 0
    of_media: dict[Kind, int] = {}
    of_ids: tuple[tuple[int, int], ...] = ()  # tokens around media, each with its value

    def values(self, ids: np.ndarray, types: np.ndarray) -> np.ndarray:
        values = np.full(ids.shape, self.of_text, self.dtype)
        for value in {value for _, value in self.of_ids}:
            values[np.isin(ids, [token for token, own in self.of_ids if own == value])] = value
        for kind, value in self.of_media.items():
            values[types == TOKEN_TYPES[kind]] = value
        return values


@dataclass(frozen=True, kw_only=True)
class ProcessorFormat(TransformersFormat):
    """A padded batch is the processor's own, and so leaves the positions to the model."""

    token_arguments: dict[str, TokenArgument]

    @property
    def own_token_keys(self) -> tuple[str, ...]:
        return tuple(self.token_arguments)

    def token_inputs(self, tokens: StoredTokens, arrangement: Arrangement) -> dict[str, Any]:
        inputs = super().token_inputs(tokens, arrangement)
        if arrangement.kind != "packed":
            inputs.pop("position_ids", None)
        types = self.laid_out(tokens.token_flags >> TYPE_SHIFT, tokens, arrangement)
        return inputs | {key: each.values(inputs["input_ids"], types) for key, each in self.token_arguments.items()}


class ProcessorFacts(Family, frozen=True, kw_only=True):
    """These are the stored fields of the processor family."""

    model_type: str
    folder: str = ""  # of the checkpoint. It is not stored, since the loader needs none.
    has_processor: bool = True  # If not, its pipeline is a bare tokenizer.
    # The trial fills in the rest.
    behaviour: str = ""  # a hash of the processor's settings, and of what it made of the trial's media
    media: dict[Kind, KindFacts] = field(default_factory=dict)
    refused: dict[Kind, str] = field(default_factory=dict)  # each kind that failed the trial → how
    control_tokens: tuple[str, ...] = ()
    sample_rate: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # the processor's plain settings, by their dotted names
    rules: dict[str, Rule] = field(default_factory=dict)
    token_arguments: dict[str, TokenArgument] = field(default_factory=dict)
    # For each argument that holds pixels: how much one step of the uint8 is in it.
    pixel_scales: dict[str, float] = field(default_factory=dict)
    mixes_kinds: bool = True  # in a sample
    mixes_samples: bool = True  # with different kinds of media, or none, in a batch
    text_joins: Kind | None = None  # If they do not mix: the kind with which samples without media may share a batch.
    shares_batches: bool = True  # If not, each sample is a batch of its own.
    rope_rows: int = 0
    packs_on: tuple[int, int] | None = None  # the release of transformers on which packing was proved
    why_padded: str = ""
    takes_boundaries: bool | None = None  # whether a pack has flash attention's arguments; None if that was not tried

    def without_shortcut(self) -> Self:
        """Return the family that always takes the processor's floats. Its items have other keys."""
        media = {kind: replace(facts, channels={}) for kind, facts in self.media.items()}
        return replace(self, media=media, behaviour=key_of(self.behaviour).hex())
