"""The composed family has only a tokenizer for a pipeline, so only its rows without media can be made."""

from typing import Any

import transformers

from mmprep.families.references.base import Case, ChatReference, SourceMedia
from mmprep.manifest.parsed import Turn


class ComposedReference(ChatReference):
    loader = transformers.AutoTokenizer

    def turn_content(self, turn: Turn, case: Case) -> Any:
        return "".join(part for part in turn.parts if isinstance(part, str))

    def inputs(self, case: Case, media: list[SourceMedia]) -> dict[str, Any] | None:
        text = self.render(case)
        if media or text is None:
            return None
        return {"tokens": self.tokenizer(text, **self.text_options(text))["input_ids"][:, :-1]}
