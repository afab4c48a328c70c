"""A task is given a text encoder, which holds the model's tokenizer and its chat template."""

from functools import cached_property
from typing import TYPE_CHECKING

from mmprep.models.registry import family_from_settings
from mmprep.text.chat import ChatEncoder
from mmprep.text.control_tokens import Guard
from mmprep.text.document import DocumentEncoder
from mmprep.text.settings import TokenSettings

if TYPE_CHECKING:
    from mmprep.text.tokenizer import Tokenizer


class TextEncoder:
    """Each tool is set up when a task first uses it, since not every model has a chat template or a tokenizer."""

    def __init__(self, settings: TokenSettings, tokenizer: "Tokenizer | None") -> None:
        self.settings = settings
        self.family = family_from_settings(settings.family)
        self._tokenizer = tokenizer

    @property
    def tokenizer(self) -> "Tokenizer":
        assert self._tokenizer is not None, "a task that needs no model has no tokenizer"
        return self._tokenizer

    @cached_property
    def guard(self) -> Guard:
        """Pass a row's text through this before it is tokenized, so that the family's control tokens stay text."""
        return Guard(self.family.control_texts(self.tokenizer.token_text))

    @cached_property
    def chat(self) -> ChatEncoder:
        """This encodes conversations."""
        return ChatEncoder(self.tokenizer, self.family, self.settings)

    @cached_property
    def document(self) -> DocumentEncoder:
        """This encodes documents."""
        return DocumentEncoder(self.tokenizer, self.family, self.settings)
