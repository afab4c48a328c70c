"""The names that a user gives, which may be folders and globs, become a list of manifest files."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from mmprep import locations
from mmprep.errors import UsageError
from mmprep.inputs.held_out import refuse_held_out
from mmprep.inputs.registry import INPUTS

_NOT_MANIFESTS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


@dataclass(frozen=True)
class FoundManifest:
    location: str
    split: Literal["train", "validation"] | None = None  # set where the dataset that holds it says which


@dataclass(frozen=True)
class Found:
    """This is what one name of the user's stands for."""

    manifests: list[FoundManifest]
    notes: list[str] = field(default_factory=list)  # for the user, such as that a test split was left out
    revision: str | None = None  # the commit of a hub dataset


def find(name: str, *, pinned_revision: str | None = None) -> Found:
    """Return the manifests that a file, a folder or a glob stands for.

    `pinned_revision` is the commit that the last build recorded for this name, which a hub dataset then keeps.
    """
    return Found([FoundManifest(location) for location in find_manifests([name])])


def find_manifests(names: Sequence[str]) -> list[str]:
    """Expand folders and globs. A file that is named twice is read once."""
    paths: list[str] = []
    for name in map(locations.checked_argument, names):
        is_folder, found = _local_matches(name) if locations.is_local(name) else _remote_matches(name)
        if is_folder:
            found = [path for path in found if _is_manifest(os.path.basename(path))]
        if not found and is_folder:
            raise UsageError(
                f"The folder {name} holds no file that ends in {', '.join(_suffixes())}. Name the manifest itself."
            )
        if not found:
            raise UsageError(f"There is no manifest at {name}. Check the path.")
        if len(found) > 1:
            refuse_held_out(name, found)
        paths += sorted(found)
    return list({locations.absolute(path): path for path in paths}.values())


def _suffixes() -> tuple[str, ...]:
    return tuple(sorted(suffix for kind in INPUTS.values() for suffix in kind.suffixes))


def _is_manifest(name: str) -> bool:
    has_suffix = name.lower().removesuffix(".gz").endswith(_suffixes())
    return has_suffix and not name.startswith(".") and name not in _NOT_MANIFESTS


def _local_matches(name: str) -> tuple[bool, list[str]]:
    if os.path.isdir(name):
        return True, [os.path.join(name, entry) for entry in os.listdir(name)]
    return False, [name] if os.path.exists(name) else glob.glob(name, recursive=True)


def _remote_matches(name: str) -> tuple[bool, list[str]]:
    if locations.scheme_of(name) in locations.HTTP:
        raise UsageError(f"{locations.redacted(name)}: a manifest is not read over http(s). Download it first.")
    storage = locations.filesystem(name)
    with locations.storage_errors(name):
        try:
            if storage.info(name)["type"] == "file":
                return False, [name]
            return True, [locations.listed_location(name, path) for path in storage.ls(name, detail=False)]
        except FileNotFoundError:
            return False, [locations.listed_location(name, path) for path in storage.glob(name)]
