"""All the stages of one build share its context."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # A worker that only finds files imports this module, and needs none of these.
    from mmprep.common.reporter import Reporter
    from mmprep.config.recipe import Recipe
    from mmprep.dataset.folder import Folder
    from mmprep.executors.base import Executor
    from mmprep.models.base import Family
    from mmprep.tasks.base import Task

# Raise a number when that stage's results or its work files change, so that the next build redoes it.
# The number of "decode" is part of every stored item's key: raising it decodes every user's media again.
ALGORITHMS = {"read": 6, "probe": 4, "plan": 6, "decode": 1, "tokenize": 5, "bucket": 2, "pack": 2, "trial": 2}


@dataclass
class WorkDone:
    """These count what this run did, and what it found done already."""

    rows_read: int = 0
    files_probed: int = 0
    media_decoded: int = 0
    media_reused: int = 0
    samples_tokenized: int = 0
    packs_written: int = 0
    packs_reused: int = 0


@dataclass
class Context:
    folder: Folder
    recipe: Recipe  # with every default filled in
    task: Task
    family: Family
    executor: Executor
    reporter: Reporter
    allow_http: bool
    done: WorkDone = field(default_factory=WorkDone)
    used_files: set[str] = field(default_factory=set)  # the work files that this run rests on; the others are pruned
