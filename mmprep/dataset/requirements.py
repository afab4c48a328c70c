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

NEWEST_FORMAT = 2
_REGISTRIES: dict[str, Registry[Any]] = {registry.noun: registry for registry in (TASKS, FAMILIES, CODECS)}

# This is what the first release reads. It is a fact about that release, and never grows.
_IN_FORMAT_1 = frozenset(
    {
        *("task:sft", "task:prompt", "task:asr", "task:clips"),
        *("family:qwen2_vl", "family:qwen2_5_vl", "family:qwen3_vl", "family:qwen3_5", "family:smolvlm"),
        *("family:llava_next", "family:qwen2_audio", "family:whisper", "family:composed", "family:clips"),
        *("codec:raw", "codec:jpeg"),
    }
)


def requirements_of(*, task: str, family: str, codecs: Iterable[str] = ()) -> list[str]:
    """Return what a reader must know, each as "kind:name"."""
    return [f"task:{task}", f"family:{family}", *(f"codec:{name}" for name in sorted(codecs))]


def format_fields(*, task: str, family: str, codecs: Iterable[str]) -> dict[str, Any]:
    """Return the `format_version` of a dataset that uses these, and from version 2 on its `requires`."""
    requires = requirements_of(task=task, family=family, codecs=codecs)
    return {"format_version": 1} if _IN_FORMAT_1.issuperset(requires) else {"format_version": 2, "requires": requires}


def refuse_unknown(path: str, requires: Iterable[str]) -> None:
    """Raise `UnknownName` unless this mmprep knows all that the version file at `path` requires."""
    for requirement in requires:
        kind, _, name = requirement.partition(":")
        registry = _REGISTRIES.get(kind)
        if registry is None or name not in registry:
            fix = "Upgrade mmprep." if registry is None else registry.fix
            raise UnknownName(f"{path} needs the {kind} {name!r}, which this mmprep does not know. {fix}")
