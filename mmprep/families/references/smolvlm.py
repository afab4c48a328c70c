"""SmolVLM2's pipeline is its processor."""

from typing import Any

from mmprep.families.references.base import ChatReference, SourceMedia


class SmolVLMReference(ChatReference):
    def media_arguments(self, media: list[SourceMedia]) -> dict[str, Any] | None:
        arguments = super().media_arguments(media) or {}
        if "images" not in arguments:
            return arguments
        if "videos" in arguments:
            return None  # Its processor cannot take both at once.
        return arguments | {"size": {"longest_edge": max(media[0].plan.views[0].sizes[0])}}
