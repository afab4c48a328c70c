"""What the stages of one build share."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from mmprep.executors.base import Executor
from mmprep.families.base import Family
from mmprep.recipe.schema import Recipe
from mmprep.stages.options import BuildOptions
from mmprep.store.folder import Folder

# Raise a number when that stage's results or its work files change, so that the next build redoes it.
ALGORITHMS = {"read": 2, "probe": 2, "plan": 2, "decode": 1, "tokenize": 1, "bucket": 1, "pack": 1}


class Reporter(Protocol):
    def note(self, text: str) -> None: ...

    def progress(self, title: str, total: int | None, unit: str) -> AbstractContextManager[Callable[[int], None]]:
        """Yield a function to call with each amount of work done."""


@dataclass
class Build:
    options: BuildOptions
    folder: Folder
    recipe: Recipe  # resolved
    family: Family
    executor: Executor
    reporter: Reporter
    done: Counter[str] = field(default_factory=Counter)  # what this run did, and what it found done
    used: set[str] = field(default_factory=set)  # the work files that this run rests on
