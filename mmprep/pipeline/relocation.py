"""A stored recipe holds absolute paths. When its project is copied or moved, they follow the dataset."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from mmprep.config.loading import fixed_start, with_paths_changed
from mmprep.dataset.version import Version
from mmprep.io.locations import is_local
from mmprep.pipeline.history import LastBuild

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
