"""A folder remembers what its last build was made from, so that the next can say what changed.

A stored recipe holds absolute paths. When its project is copied or moved, they follow the dataset.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from mmprep.config.loading import dotted, fixed_start, known_keys, with_paths_changed
from mmprep.dataset.version import Version
from mmprep.io.locations import is_local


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


_MANIFESTS_TRIED = 20


@dataclass(frozen=True)
class Move:
    """A project, which is a folder that holds a dataset and some of its inputs, lies at another place now."""

    old: Path
    new: Path

    def of(self, path: str) -> str:
        """Return where something lies now. What lay outside the project has stayed."""
        if not Path(path).is_relative_to(self.old):
            return path
        return str(self.new / Path(path).relative_to(self.old))

    def of_checkpoint(self, name: str) -> str:
        """A model is large, and is often left behind."""
        return self.of(name) if os.path.isdir(self.of(name)) else name

    def of_recipe(self, recipe: dict[str, Any]) -> dict[str, Any]:
        return with_paths_changed(recipe, data=self.of, checkpoint=self.of_checkpoint)


def find_move(previous: Version | None, last: LastBuild, location: str) -> Move | None:
    """Return the move of the dataset's project, or None if it has stayed, or if the dataset was moved alone.

    The project is the largest folder around the dataset in which an input is found again, at its old relative place.
    """
    built_at = previous.location if previous else last.location
    if built_at == location or not is_local(location) or not is_local(built_at or ""):
        return None
    paths = _paths_in(previous.recipe_as_given if previous else last.recipe_as_given)
    paths += islice(previous.manifests.values(), _MANIFESTS_TRIED) if previous else ()
    inputs = {Path(fixed_start(path)) for path in paths if os.path.isabs(path)}
    if built_at:
        return _move_from(Path(built_at), Path(location), inputs)
    origins = _likely_origins(previous, Path(location), inputs) if previous else ()
    return next(filter(None, (_move_from(origin, Path(location), inputs) for origin in origins)), None)


def _move_from(origin: Path, location: Path, inputs: set[Path]) -> Move | None:
    moves = [Move(old, new) for old, new in zip(origin.parents, location.parents, strict=False) if old != new]
    for move in reversed(moves):
        # An input is evidence only for the smallest folder that holds both it and the dataset.
        evidence = (path for path in inputs - {move.old} if Path(os.path.commonpath([path, origin])) == move.old)
        if any(os.path.exists(move.of(str(path))) for path in evidence):
            return move
    return None


def _likely_origins(version: Version, location: Path, inputs: set[Path]) -> Iterator[Path]:
    """Yield where a version that does not say so may have been built: near its inputs, under its folder's name.

    If its project was copied, the original has this version too. If it was moved, the old folder is gone.
    """
    folders = sorted({folder for path in inputs for folder in path.parents}, reverse=True)
    for project in location.parents:
        for folder in folders:
            origin = folder / location.relative_to(project)
            if not os.path.exists(folder) or os.path.exists(origin / version.name):
                yield origin


def _paths_in(recipe: dict[str, Any]) -> list[str]:
    paths: list[str] = []

    def note(path: str) -> str:
        paths.append(path)
        return path

    with_paths_changed(recipe, data=note, checkpoint=note)
    return paths
