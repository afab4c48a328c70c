"""A version says what its reader must know, and a reader refuses what it does not know, by name.

A reader of format 1 takes an unknown task for fine-tuning and an unknown codec for JPEG. So a dataset stays in format
1 only while it uses nothing that such a reader lacks. Any other is of format 2, and lists all that it uses.
"""

from collections.abc import Iterable
from typing import Any

from mmprep.common.registry import Registry
from mmprep.dataset.codecs.registry import CODECS
from mmprep.errors import UnknownName
from mmprep.models.registry import FAMILIES
from mmprep.tasks.registry import TASKS

FORMAT = 2
_REGISTRIES: dict[str, Registry[Any]] = {registry.noun: registry for registry in (TASKS, FAMILIES, CODECS)}


def requirements_of(*, task: str, family: str, codecs: Iterable[str] = ()) -> list[str]:
    """Return what a reader must know, each as "kind:name"."""
    return [f"task:{task}", f"family:{family}", *(f"codec:{name}" for name in sorted(codecs))]


def refuse_unknown(path: str, requires: Iterable[str]) -> None:
    """Raise `UnknownName` unless this mmprep knows all that the version file at `path` requires."""
    for requirement in requires:
        kind, _, name = requirement.partition(":")
        registry = _REGISTRIES.get(kind)
        if registry is None or name not in registry:
            fix = "Upgrade mmprep." if registry is None else registry.fix
            raise UnknownName(f"{path} needs the {kind} {name!r}, which this mmprep does not know. {fix}")
