"""A caption is the text of a row that has media and no question. Every task finds it by these rules."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.row import Row
from mmprep.rows.tags import OUR_TAG, Tag, names_media, other_placeholders, tags_in, with_tags_replaced
from mmprep.rows.values import as_text, bad_field, folded

CAPTION_KEYS = ("caption", "text", "txt")
PROMPT_KEY = "prompt"  # the field of a row, which has nothing to do with the task of that name
# Beside one of these keys a text is a question, an answer or a passage. A key is matched without "_", "-" or space.
_EXCHANGE_KEY = re.compile(
    r"q|questions?|questionid|qid|query|instruction|problem|options|choices|chosen|rejected|rewardmodel"
    r"|(gt|correct)?(ans|answers?)|responses?|completion|output|reply|solution|gt|groundtruth"
)
_BESIDE_A_PROMPT = (
    *CAPTION_KEYS,
    *("messages", "conversations", "instruction", "query", "completion", "response"),
    *("answer", "ground_truth", "solution", "reward_model"),
)
_ASKING = re.compile(
    r"[?？؟]|^\W*(what|which|who|whose|why|how|(is|are|was|were|does|do|did|can|could) (the|this|there|it|you|these)"
    r"|please|describe|explain|summari[sz]e|tell|list|identify|count|answer|write|give|provide|find|locate|select"
    r"|choose|classify|analy[sz]e|determine|transcribe|caption|compare|based on|given|you are)\b|^\W*(请|描述)",
    re.IGNORECASE,
)


def is_exchange(row: Row) -> bool:
    """Say whether some field shows that the row is a question and an answer, also under names that no dialect knows."""
    mapped = (name for name in row.renames if row.peek(name) is not None)
    return _shows_exchange(row, [*mapped, *(key for key, value in row.values.items() if value not in (None, "", []))])


def _shows_exchange(row: Row, keys: Iterable[str]) -> bool:
    captions = [row.renames.get(name) for name in CAPTION_KEYS]
    return any(_is_exchange_key(key) and key not in captions and not row.is_plain(key) for key in keys)


@lru_cache(4096)
def _is_exchange_key(key: str) -> bool:
    return _EXCHANGE_KEY.fullmatch(folded(key)) is not None


def first_key(row: Row, names: tuple[str, ...]) -> str | None:
    """Return the first of these fields that the row has. One that the recipe maps comes before the others."""
    present = [name for name in names if row.peek(name) is not None and not row.is_plain(name)]
    return next((name for name in present if name in row.renames), present[0] if present else None)


def has_bare_prompt(row: Row) -> bool:
    """Say whether the row's only text is a "prompt", which is what video generation calls a caption.

    A column for an answer shows that it is a question, even in a row that leaves that column empty.
    """
    if (
        not isinstance(row.peek(PROMPT_KEY), str)
        or PROMPT_KEY in row.renames
        or row.peek(*_BESIDE_A_PROMPT) is not None
    ):
        return False
    has_label = isinstance(row.peek("label"), str) and not row.is_plain("label")
    return not has_label and not _shows_exchange(row, [*row.renames, *row.columns])


def refuse_prompt_as_caption(prompt: str, *, is_of_video: bool) -> None:
    """Raise `RowError` unless a "prompt" is surely a caption. Beside an image it is as often a question."""
    if not is_of_video or is_request(prompt):
        raise RowError(
            Reason.NOTHING_TO_TRAIN,
            'it has no assistant turn. Add an answer, or prepare prompts alone with task = "prompt". '
            'If "prompt" is a caption, say so with fields.caption.',
            {"task": "prompt"} if is_request(prompt) else {"fields.caption": PROMPT_KEY},
        )


def is_request(text: str) -> bool:
    """Say whether a text reads like a question or an instruction to a model."""
    return _ASKING.search(text) is not None or has_media_tag(text)


def has_media_tag(text: str) -> bool:
    return bool(_media_tags(text))


def without_media_tags(caption: str) -> str:
    """Return a caption without the tags that mark the place of its media, which the task decides."""
    tags = _media_tags(caption)
    return with_tags_replaced(caption, tags, lambda _: "").strip() if tags else caption


def _media_tags(text: str) -> list[Tag]:
    if "<" not in text:
        return []
    ours = [Tag(*found.span(), found[0]) for found in tags_in(text, OUR_TAG)]
    return sorted(ours + [tag for tag in other_placeholders(text) if tag.text[0] == "<" and names_media(tag.text)])


def caption_text(value: Any, key: str) -> str:
    """Return a caption, also from a list that holds only it."""
    if isinstance(value, list) and len(value) != 1:
        raise bad_field(key, value, "one text: write a row for each caption, as --transform can")
    return as_text(value[0] if isinstance(value, list) else value, key)
