"""A file's name says whether a folder's reader should take it for a manifest."""

import os
import re

from mmprep.errors import UsageError
from mmprep.sources.discovery.found import some_of
from mmprep.sources.formats.registry import INPUTS

# Files of these kinds are a folder's manifests whenever it has some. A CSV or a tar beside them is something else.
_FIRST_CHOICE = (".json", ".jsonl", ".ndjson", ".parquet")
_NOT_MANIFESTS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_METADATA = re.compile(r"metadata\.(csv|jsonl|parquet)")


def suffixes() -> tuple[str, ...]:
    return tuple(sorted(suffix for kind in INPUTS.values() for suffix in kind.suffixes))


def _ends_in(path: str, endings: tuple[str, ...]) -> bool:
    name = os.path.basename(path)
    has_suffix = name.lower().endswith(endings) or name.lower().removesuffix(".gz").endswith(endings)
    return has_suffix and not name.startswith(".") and name not in _NOT_MANIFESTS


def is_first_choice(path: str) -> bool:
    return _ends_in(path, _FIRST_CHOICE)


def is_metadata(path: str) -> bool:
    """Say whether a file is named like the list of an imagefolder, an audiofolder or a videofolder."""
    return bool(_METADATA.fullmatch(os.path.basename(path)))


def is_in_special_folder(path: str) -> bool:
    """Say whether a relative path passes through a folder such as __old__, which is no part of a dataset."""
    return any(folder.startswith("__") for folder in path.split("/")[:-1])


def manifests_among(paths: list[str]) -> list[str]:
    endings = suffixes()
    return [path for path in paths if _ends_in(path, endings)]


def chosen_among(paths: list[str], folder: str) -> list[str]:
    """Return those of a dataset's files that list its rows: metadata files, or else files of one kind."""
    manifests = manifests_among(paths)
    if metadata := list(filter(is_metadata, manifests)):
        if len(set(map(os.path.dirname, metadata))) < len(metadata):
            raise UsageError(f"{folder} has several metadata files in one folder ({some_of(metadata)}). Name one.")
        return metadata
    if preferred := list(filter(is_first_choice, manifests)):
        return preferred
    kinds = [own for kind in INPUTS.values() if (own := [path for path in manifests if _ends_in(path, kind.suffixes)])]
    if len(kinds) > 1:
        raise UsageError(
            f"{folder} holds files of several kinds, such as {kinds[0][0]} and {kinds[1][0]}. "
            "Name those that list its rows, or give a glob that matches only them."
        )
    return manifests
