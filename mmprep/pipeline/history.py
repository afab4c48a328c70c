"""A folder remembers what its last build was made from, so that the next can say what changed."""

from typing import Any

import msgspec

from mmprep.config.loading import dotted, known_keys


class LastBuild(msgspec.Struct, frozen=True):
    recipe_as_given: dict[str, Any] = {}
    location: str | None = None  # of the folder
    checkpoint_folders: dict[str, str] = {}
    commits: dict[str, str] = {}  # of each hub repository
    trials: dict[str, dict[str, Any]] = {}  # a hash of what a family's trial rests on → the family as it was proved
    sources: dict[str, dict[str, Any]] = {}  # as dataset.json keeps them
    transform: str | None = None
    recipe: dict[str, Any] = {}
    algorithms: dict[str, int] = {}
    hashes: dict[str, str] = {}  # "the manifest", "the tokenizer" and so on


def changes(before: LastBuild, now: LastBuild) -> list[str]:
    """Say what differs between two builds, in words for the summary."""
    new_algorithms = [
        stage for stage, number in now.algorithms.items() if before.algorithms.get(stage, number) != number
    ]
    found = []
    if not new_algorithms:  # Hashes that other algorithms made may differ for the same inputs.
        found += [f"{name} changed" for name, value in now.hashes.items() if before.hashes.get(name, value) != value]
    if before.recipe:
        old, new = known_keys() | dict(dotted(before.recipe)), dict(dotted(now.recipe))  # A new key had its default.
        found += [_change(key, old.get(key), new.get(key)) for key in sorted(old | new) if old.get(key) != new.get(key)]
    return found + [f"mmprep's {stage} algorithm changed" for stage in new_algorithms]


def _change(key: str, old: Any, new: Any) -> str:
    old_text, new_text = ("unset" if value is None else repr(value) for value in (old, new))
    return f"{key} changed from {old_text} to {new_text}" if len(old_text + new_text) < 80 else f"{key} changed"
