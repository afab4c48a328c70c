"""A sample's tokens depend on these settings, and on no others."""

import datetime
from typing import Any, Literal, Self

from msgspec import Struct, to_builtins

from mmprep.config.recipe import Recipe
from mmprep.models.base import Family
from mmprep.text.template import uses_date


class TokenizerInfo(Struct, frozen=True):
    file: str  # in the dataset's folder
    special_tokens: dict[str, str]
    pad_token_id: int
    prefix_ids: tuple[int, ...]  # what `add_special_tokens` puts around a text
    suffix_ids: tuple[int, ...]
    languages: dict[str, str] = {}  # Whisper's, name → code


class Cut(Struct, frozen=True):
    side: Literal["left", "right"]
    max_tokens: int


class Chunking(Struct, frozen=True):
    max_tokens: int
    steps_together: int  # the time steps of a video that no chunk may part


class TokenSettings(Struct, frozen=True, kw_only=True):
    """A worker is given this struct in place of the recipe, and the hash of all of it is part of each cache key."""

    task: str
    family: dict[str, Any]
    tokenizer: TokenizerInfo | None  # None for a task that needs no model
    chat_template: str
    response_prefix: str
    enable_thinking: bool | None
    language: str | None
    cut: Cut | None
    chunking: Chunking | None
    date: datetime.date | None = None  # None where the chat template asks for none
    fast_tokenizer: str | None = None  # its name and version, if it may be used

    @classmethod
    def of(cls, recipe: Recipe, family: Family, tokenizer: TokenizerInfo | None, chat_template: str) -> Self:
        cut = chunking = None
        side, chunks = recipe.pack.overlong, recipe.chunks
        if side == "left" or side == "right":
            # Where labels are shifted, the last token is not stored, and so takes no room.
            cut = Cut(side, recipe.pack.capacity + family.batch_format.shifts_labels)
        if chunks.is_set:
            chunking = Chunking(chunks.max_tokens or recipe.pack.seq_len, chunks.focus_size if chunks.pool_time else 1)
        return cls(
            task=recipe.task,
            family=to_builtins(family),
            tokenizer=tokenizer,
            chat_template=chat_template,
            response_prefix=recipe.prompt.response_prefix,
            enable_thinking=recipe.prompt.enable_thinking,
            language=recipe.audio.language,
            cut=cut,
            chunking=chunking,
            date=recipe.prompt.date if uses_date(chat_template) else None,
        )
