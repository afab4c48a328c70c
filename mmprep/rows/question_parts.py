"""A row may keep its question's context and its options in fields of their own. They are written after the question."""

import re
from string import ascii_uppercase
from typing import Any

from mmprep.rows.row import Row
from mmprep.rows.turns import DraftTurn
from mmprep.rows.values import as_list, as_text, bad_field

FIELD_NAMES = ("context", "options")
LABEL = re.compile(r"\s*(?:\(([A-Za-z])\)|([A-Za-z])\s?[.):、：．])\s*")  # "(A) ", "A. ", "a) "


def add_question_parts(row: Row, turns: list[DraftTurn]) -> None:
    """Add what the recipe maps to `context` and to `options`, or what was inferred to be that."""
    questions = [turn for turn in turns if turn.role == "user"]
    if not questions:
        return
    lines = []
    if context := row.take_if_named("context"):
        lines += [
            as_text(piece, row.own_key("context")) for piece in (context if isinstance(context, list) else [context])
        ]
    if written := row.take_if_named("options"):
        if (options := option_lines(written)) is None:
            raise bad_field(row.own_key("options"), written, "a list of up to 26 texts")
        lines += options
    questions[-1].parts += [f"\n{line}" for line in lines]


def option_lines(value: Any) -> list[str] | None:
    """Return each option after its label, as in "A. A dog"; None if the value is no list of options."""
    if isinstance(value, str) and as_list(value) is None:
        return [value] if LABEL.match(value) else None
    if (labelled := _labelled(value)) is None:
        return None
    texts = [text for _, text in labelled]
    if not 1 < len(texts) <= len(ascii_uppercase) or not all(isinstance(text, str | int | float) for text in texts):
        return None
    if has_labels(texts):
        return texts
    return [f"{label or letter}. {text}" for (label, text), letter in zip(labelled, ascii_uppercase, strict=False)]


def has_labels(texts: list[Any]) -> bool:
    """Say whether the texts begin with A, B and so on."""
    labels = [LABEL.match(text) if isinstance(text, str) else None for text in texts]
    letters = [(label[1] or label[2]).upper() if label else "" for label in labels]
    return len(letters) > 1 and letters == list(ascii_uppercase[: len(letters)])


def _labelled(value: Any) -> list[tuple[Any, Any]] | None:
    """Return each option with its own label, if any: from a list, from {"A": …}, or from "label" and "text"."""
    if isinstance(value, dict):
        labels, texts = value.get("label"), value.get("text")
        if isinstance(labels, list) and isinstance(texts, list):
            return list(zip(labels, texts, strict=False))
        are_labels = all(len(key) <= 2 for key in value)
        return [(label, text) for label, text in value.items() if text not in (None, "")] if are_labels else None
    if (items := as_list(value)) is None:
        return None
    return [(item.get("label"), item.get("text")) if isinstance(item, dict) else (None, item) for item in items]
