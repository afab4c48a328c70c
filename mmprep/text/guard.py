"""The guard keeps a model's control tokens, where a row's text spells them, as plain text."""

import re
from collections.abc import Iterable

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
