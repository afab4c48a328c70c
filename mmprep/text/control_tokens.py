"""Control tokens stay plain text where a row's text holds them, and are written at a document's end and its media."""

import re
from collections.abc import Collection, Iterable

from mmprep.errors import UsageError

# Two Unicode noncharacters. Inside a control token they stop it from matching, and the normaliser then drops them.
GUARD = "\ufdd0\ufdef"


class Guard:
    def __init__(self, control_texts: Iterable[str]) -> None:
        texts = sorted({text for text in control_texts if len(text) > 1}, key=len, reverse=True)
        # Each match is one character long, so that control texts which overlap are all broken up.
        self._pattern = re.compile(f"(?=(?:{'|'.join(map(re.escape, texts)) or '(?!)'})).", re.DOTALL)
        self._any = re.compile("|".join(map(re.escape, texts)) or "(?!)")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda match: match[0] + GUARD, text) if self._any.search(text) else text


# An instruct checkpoint may give the end of a turn as its EOS token. Its base model ended documents with another.
_TURN_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eot|>", "<|end|>", "<|return|>", "<end_of_turn>", "<turn|>"),
    *("<end_of_utterance>", "<|END_OF_TURN_TOKEN|>"),
)
_DOCUMENT_ENDS = ("<|end_of_text|>", "<|endoftext|>", "<eos>", "<EOS_TOKEN>", "</s>")


def end_of_document(eos_token: str | None, special_tokens: Collection[str]) -> str:
    """Return the tokenizer's EOS token, unless that ends a turn and the tokenizer has one that ends a text."""
    if eos_token is None:
        raise UsageError("The tokenizer has no EOS token to end a document with. Set its eos_token, and save it again.")
    if eos_token not in _TURN_ENDS:
        return eos_token
    return next((token for token in _DOCUMENT_ENDS if token in special_tokens), eos_token)


def wrapped(marker: str, *, with_media: str, without: str, added_tokens: Collection[str]) -> str | None:
    """Return `marker` with the tokens that a chat template puts right around it, or None if it does not write it.

    `with_media` and `without` are its renders of one turn.
    """
    own = [token for token in added_tokens if token.strip() and token in with_media and token not in without]
    around = f"(?:{'|'.join(map(re.escape, own)) or '(?!)'})*"
    found = re.search(around + re.escape(marker) + around, with_media)
    return found[0] if found else None
