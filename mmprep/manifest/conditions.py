"""A key changes a sample's meaning only with some values, and only in some rows. These functions tell which."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mmprep.manifest.dialects.speech import language_code
from mmprep.manifest.parsed import Conversation, ParsedRow, Transcript
from mmprep.manifest.row import Row
from mmprep.manifest.values import as_flag


@dataclass
class Made:
    """This is what was made of a row, by which a key is judged."""

    row: Row
    parsed: ParsedRow[Any] | None  # None where parsing failed
    is_trained: bool  # A prompt is not, so that its row may well hold bad answers.

    @cached_property
    def kinds(self) -> set[str]:
        return {ref.kind for ref in self.parsed.media} if self.parsed else set()

    def is_a(self, content_type: type) -> bool:
        return self.parsed is not None and isinstance(self.parsed.content, content_type)

    @cached_property
    def question(self) -> str:
        """This is all the text that the model is given and does not write itself."""
        turns = self.parsed.content.turns if self.parsed and self.is_a(Conversation) else []
        return "\n".join(
            part for turn in turns if turn.role != "assistant" for part in turn.parts if isinstance(part, str)
        )


def has_content(value: Any) -> bool:
    return isinstance(value, str | list | dict) and bool(value.strip() if isinstance(value, str) else value)


def is_pair(value: Any, made: Made) -> bool:
    return made.is_trained and has_content(value) and as_flag(value) is None


def is_false(value: Any, made: Made) -> bool:
    flags = value if isinstance(value, list) else [value]
    return made.is_trained and any(as_flag(flag) is False for flag in flags)


def is_true(value: Any, made: Made) -> bool:
    return made.is_trained and as_flag(value) is True


def is_off(value: Any, made: Made) -> bool:
    return is_false(value, made) or (made.is_trained and value == 0)


def is_zero_beside_completion(value: Any, made: Made) -> bool:
    return is_off(value, made) and made.row.peek("completion") is not None


def is_weight(value: Any, made: Made) -> bool:
    return made.is_trained and type(value) in (int, float, list) and value not in (0, 1, [])


def is_held_out(value: Any, made: Made) -> bool:
    return made.is_trained and str(value).lower() in ("test", "val", "valid", "validation", "dev", "eval")


def is_not_shown(value: Any, made: Made) -> bool:
    """Say whether a conversation lacks some of these texts."""
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return (
        made.is_a(Conversation) and has_content(value) and any(str(item).strip() not in made.question for item in items)
    )


def is_option_not_shown(value: Any, made: Made) -> bool:
    return isinstance(value, str) and is_not_shown(value, made)


def is_a_time(value: Any, made: Made) -> bool:
    return not isinstance(value, bool) and value not in (0, "", [], "0")


def has(kind: str, content_type: type) -> Callable[[Any, Made], bool]:
    return lambda value, made: kind in made.kinds and made.is_a(content_type) and is_a_time(value, made)


def has_timed_media(value: Any, made: Made) -> bool:
    return not made.kinds.isdisjoint(("video", "audio")) and is_a_time(value, made)


def is_other_language(value: Any, made: Made) -> bool:
    if not made.parsed or not made.is_a(Transcript) or not isinstance(value, str) or not value.strip():
        return False
    codes = language_code(value), language_code(made.parsed.content.language)
    is_comparable = not codes[1] or len(codes[0]) == len(codes[1])  # A name and a code may mean the same.
    return is_comparable and codes[0] != codes[1]


def is_a_channel(value: Any, made: Made) -> bool:
    return "audio" in made.kinds and (type(value) is int or (isinstance(value, list) and len(value) == 1))


def wants_audio_track(value: Any, made: Made) -> bool:
    return "video" in made.kinds and "audio" not in made.kinds and as_flag(value) is True


def is_another_order(value: Any, made: Made) -> bool:
    has_several = made.parsed is not None and sum(len(ref.sources) for ref in made.parsed.media) > 1
    return (
        has_several and isinstance(value, list) and value != sorted(value, key=lambda item: (len(str(item)), str(item)))
    )


def is_in_a_chat(value: Any, made: Made) -> bool:
    return made.is_a(Conversation) and (has_content(value) or isinstance(value, bool))
