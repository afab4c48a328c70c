"""LLaVA-NeXT's pipeline is its processor, which is given each frame of a video as an image."""

from typing import Any

from mmprep.oracles.base import Case, ChatReference, SourceMedia
from mmprep.rows.parsed import Turn


class LlavaNextReference(ChatReference):
    def turn_content(self, turn: Turn, case: Case) -> Any:
        content = []  # Its templates take only lists of parts.
        for part in turn.parts:
            if isinstance(part, str):
                content.append({"type": "text", "text": part})
            else:
                frames = len(case.plans[part].frame_indices)
                content += [{"type": "image"}] * max(frames, 1)
        return content

    def item_arguments(self, item: SourceMedia) -> dict[str, list[Any]]:
        if item.plan.kind == "video":
            return {"images": item.pictures}
        return super().item_arguments(item)
