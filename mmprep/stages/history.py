"""What the last build in a folder was made from, so that the next can say what changed."""

from typing import Any

import msgspec

from mmprep.recipe.loading import dotted
from mmprep.store.folder import Folder
from mmprep.store.tables import intact_files, write_bytes

_SUBFOLDER = "work/last"


class LastBuild(msgspec.Struct, frozen=True):
    recipe_as_given: dict[str, Any] = {}
    checkpoint_folders: dict[str, str] = {}
    recipe: dict[str, Any] = {}
    algorithms: dict[str, int] = {}
    hashes: dict[str, str] = {}  # "the manifest", "the tokenizer" and so on


def load_last(folder: Folder) -> LastBuild:
    names = intact_files(folder, _SUBFOLDER, tidy=False)
    return msgspec.json.decode(folder.read(names[-1]), type=LastBuild) if names else LastBuild()


def save_last(folder: Folder, last: LastBuild) -> None:
    name = write_bytes(folder, f"{_SUBFOLDER}/", msgspec.json.encode(last), ".json")
    for other in folder.entries(_SUBFOLDER).keys() - {name}:
        folder.delete(other)


def changes(before: LastBuild, now: LastBuild) -> list[str]:
    found = [f"{name} changed" for name, value in now.hashes.items() if before.hashes.get(name, value) != value]
    old, new = dict(dotted(before.recipe)), dict(dotted(now.recipe))
    for key in sorted(old.keys() | new.keys()) if old else []:
        if old.get(key) != new.get(key):
            shown = [repr(value) if value is not None else "unset" for value in (old.get(key), new.get(key))]
            found.append(f"{key} changed" + (f" from {shown[0]} to {shown[1]}" if len("".join(shown)) < 80 else ""))
    return found + [
        f"mmprep's {stage} algorithm changed"
        for stage, number in now.algorithms.items()
        if before.algorithms.get(stage, number) != number
    ]
