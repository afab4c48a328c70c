"""This is the interface of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any, ClassVar, Generic, NamedTuple

import msgspec
import numpy as np

from mmprep.codes import LeftOut, SampleWarning
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import Recipe
from mmprep.errors import RowError
from mmprep.media.types import Plan
from mmprep.models.base import Arrays, Family, Item
from mmprep.models.batch_formats import Arrangement, BatchFormat, StoredTokens
from mmprep.models.encoder_facts import EncoderFacts
from mmprep.models.pixels import PixelOutput
from mmprep.models.planning import PlanSettings, Probed, plan_media, source_warnings
from mmprep.rows.parsed import Content, ParsedRow
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.text.encoded import Details, Encoded
from mmprep.text.encoder import TextEncoder


@dataclass(frozen=True)
class Planned:
    """This is one sample to be: what `encode` will be given, and the media to store for it."""

    content: Any
    media: list[Probed]
    plans: list[Plan]  # one for each of `media`
    warnings: list[SampleWarning] = field(default_factory=list)
    shape_key: int = 0  # Samples whose keys differ never share a batch.


@dataclass(frozen=True)
class StoredSamples:
    """These are the samples of one batch, as the loader has read them."""

    tokens: StoredTokens
    media: list[list[Item]]  # of each sample
    load_details: Callable[[], list[Any]]  # Most tasks need none, so they are parsed only on request.

    @property
    def items(self) -> list[Item]:
        return [item for items in self.media for item in items]

    @classmethod
    def joined(cls, pieces: Sequence["StoredSamples"]) -> "StoredSamples":
        """Return sequences as `Task.split` gives them, one after another."""
        tokens = StoredTokens.joined([piece.tokens for piece in pieces])
        return cls(tokens, [items for piece in pieces for items in piece.media], list)


class SequenceSpan(NamedTuple):
    """One sequence has these of its sample's tokens, and these of its media."""

    tokens: slice
    media: slice


class PartLimits(NamedTuple):
    """One sample may hold this much."""

    tokens: int
    visual_tokens: int | None


class Task(ABC, Generic[Content]):
    """A task has no state. `parse`, `plan` and `encode` run in a build's workers, and `collate` in the loader."""

    content_type: ClassVar[type]  # a struct, which `parse` makes
    planned_type: ClassVar[type | None] = None  # a struct, if `plan` hands on content of another type
    details_type: ClassVar[type[Details]] = Details
    field_names: ClassVar[tuple[str, ...]] = ()  # the fields that it reads, which `[fields]` may rename
    own_keys: ClassVar[tuple[str, ...]] = ()  # the recipe's keys or sections that no other task may be given
    default_model: ClassVar[str | None] = None  # None for a task that needs no model
    batch_formats: ClassVar[tuple[type[BatchFormat], ...]] = (BatchFormat,)  # those of the families that it suits
    can_pack: ClassVar[bool] = False  # whether samples may share a row of a batch
    sequence_names: ClassVar[tuple[str, ...]] = (
        "",
    )  # of the sequences that one sample holds, which never see each other
    has_varied_shapes: ClassVar[bool] = False  # whether `Planned.shape_key` keeps some samples from sharing a batch
    takes_loss_weights: ClassVar[bool] = True  # whether it is trained by the mean loss of its tokens
    uses_chat_template: ClassVar[bool] = True
    divides_by_tokens: ClassVar[bool] = False  # whether the plan stage waits for the tokenizer, and calls `divide`
    splits_by_first_file: ClassVar[bool] = (
        False  # whether both splits may use a row's other files, as untrained prompts
    )
    ends_with_generation_prompt: ClassVar[bool] = False
    unit: ClassVar[str] = "token"  # what a sample's length counts
    overlong_fix: ClassVar[str] = "Raise --seq-len"

    @property
    def needs_model(self) -> bool:
        return self.default_model is not None

    def own_family(
        self, recipe: Recipe, checkpoint: Checkpoint | None, encoders: Mapping[str, EncoderFacts]
    ) -> Family | None:
        """Return the family, if the task and the recipe's encoders decide it, and not the checkpoint alone."""
        return None

    def resolve(self, recipe: Recipe) -> Recipe:
        """Return the recipe with this task's defaults in place of what is not set, or raise `UsageError`."""
        return recipe

    @abstractmethod
    def parse(self, row: Row, settings: ParseSettings) -> ParsedRow[Content]:
        """Read a row, or raise `RowError`. The fields that are not taken from it become its extras."""

    def check_contents(self, contents: Iterator[Content], recipe: Recipe) -> None:
        """Raise `UsageError` if a setting is missing for all the rows that were parsed. They are decoded on demand."""

    def plan(
        self, content: Content, media: list[Probed], family: Family, settings: PlanSettings
    ) -> Mapping[int, Planned | RowError | LeftOut]:
        """Return the samples to make of a row, by their `part`. By default that is one, with the family's plans."""
        plans, warnings = plan_media(family, settings, media)
        return {0: Planned(content, media, plans, warnings + source_warnings(media))}

    def divide(self, whole: Planned, text: TextEncoder, limits: PartLimits) -> list[Planned]:
        """Return the samples to make of the one that `plan` gave, where it takes the row's tokens to tell."""
        return [whole]

    @abstractmethod
    def encode(self, content: Any, plans: Sequence[Plan], text: TextEncoder) -> Encoded:
        """Return the tokens of a planned sample, or raise `RowError`."""

    def sequences(self, details: Any, length: int, media_count: int) -> list[SequenceSpan]:
        """Return where each of `sequence_names` lies in a sample."""
        return [SequenceSpan(slice(0, length), slice(0, media_count))]

    def split(self, samples: StoredSamples) -> list[StoredSamples]:
        """Return each sequence of each sample, as a sample of its own. A dummy, which has no details, stays whole."""
        pieces, start = [], 0
        for length, items, details in zip_longest(
            samples.tokens.lengths.tolist(), samples.media, samples.load_details()
        ):
            whole = [SequenceSpan(slice(0, length), slice(None))]
            for tokens, media in whole if details is None else self.sequences(details, length, len(items)):
                own = samples.tokens.part(start + tokens.start, start + tokens.stop)
                pieces.append(StoredSamples(own, [items[media]], list))
            start += length
        return pieces

    def collate(self, samples: StoredSamples, family: Family, arrangement: Arrangement, output: PixelOutput) -> Arrays:
        """Return a batch. By default the family lays out its tokens and its media."""
        inputs = family.batch_format.token_inputs(samples.tokens, arrangement)
        return inputs | family.batch_inputs(samples.media, output, alone=arrangement.kind == "alone")

    def encoded(self, items: Sequence[Item]) -> dict[str, np.ndarray]:
        """Return, by name, what encoders have made of one sample's media."""
        return {}

    def caption(self, details: Any) -> str:
        """Return the text that `show` and the report give for a sample, if the task has no tokenizer."""
        return ""

    def notes(self, details: Any, plans: Sequence[Plan]) -> dict[str, Any]:
        """Return what else `show` and the report say about a sample."""
        return {}

    @cached_property
    def decode_parsed(self) -> Callable[[bytes], ParsedRow[Content]]:
        """This reads back what `parse` returned, from a work table."""
        return msgspec.msgpack.Decoder(ParsedRow[self.content_type]).decode  # type: ignore[name-defined]

    @cached_property
    def decode_planned(self) -> Callable[[bytes], Any]:
        """This reads back the content that `plan` returned."""
        return msgspec.msgpack.Decoder(self.planned_type or self.content_type).decode
