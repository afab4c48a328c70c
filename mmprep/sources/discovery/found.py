"""These types say what a name of the user's stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

_SHOWN = 3


@dataclass(frozen=True)
class FoundManifest:
    location: str
    split: Literal["train", "validation"] | None = None  # set where the dataset that holds it says which
    media_folder: str | None = None  # set where its relative paths lie in this folder, and in no other


@dataclass(frozen=True)
class Found:
    """This is what one name of the user's stands for."""

    manifests: list[FoundManifest]
    notes: list[str] = field(default_factory=list)  # for the user, such as that a test split was left out
    revision: str | None = None  # the commit of a hub dataset


def some_of(names: Sequence[str], shown: int = _SHOWN) -> str:
    """Return the first few names for a message, and how many more there are."""
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
