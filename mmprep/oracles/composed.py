"""The composed family has only a tokenizer for a pipeline, so its runs of media tokens keep the build's lengths."""

from typing import Any

import torch
import transformers

from mmprep.oracles.base import Case, ChatReference, Expected, SourceMedia
from mmprep.rows.parsed import Turn

_MEDIA = "<|verify:media|>"


class ComposedReference(ChatReference):
    loader = transformers.AutoTokenizer
    has_model = False

    def turn_content(self, turn: Turn, case: Case) -> Any:
        return "".join(part if isinstance(part, str) else _MEDIA for part in turn.parts)

    def expected(self, case: Case, media: list[SourceMedia]) -> Expected | None:
        self.tokenizer.add_tokens([_MEDIA], special_tokens=True)
        result = super().expected(case, media)
        if result and media:
            result.unchecked.append("how many tokens media takes, since the family has no processor")
        return result

    def process(self, text: str, media: list[SourceMedia]) -> dict[str, Any]:
        placeholder, media_ids = self.tokenizer.convert_tokens_to_ids(_MEDIA), self.family.media_token_ids()
        runs = ([media_ids[item.plan.kind]] * self.family.media_tokens(item.plan) for item in media)
        ids: list[int] = []
        for token in self.tokenizer(text, **self.text_options(text))["input_ids"][0].tolist():
            ids += next(runs) if token == placeholder else [token]
        return {"input_ids": torch.tensor([ids])}
