"""A file's name says whether it is a manifest, and whether it holds a held-out split.

A folder or a glob must not sweep a dataset's test or validation files in with its training files.
"""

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


_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), "train"),
    **dict.fromkeys(("test", "testing", "testset", "testdev", "testmini"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "valset", "dev", "devset", "eval"), "validation"),
    **dict.fromkeys(("evaluation", "holdout", "heldout"), "validation"),
}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_OF_WORD)})(?![a-z])", re.IGNORECASE)
_IS_ONLY_A_SPLIT = re.compile(r"(test|val|valid|validation|dev|eval)[\d_-]*\.txt", re.IGNORECASE)


def refuse_held_out(name: str, paths: list[str]) -> None:
    """Raise if `paths`, which the folder or glob `name` stands for, mix a held-out split with anything else."""
    if held_out := held_out_among(paths):
        _refuse(name, paths, held_out)


def _refuse(name: str, paths: list[str], held_out: dict[str, str]) -> None:
    example = min(paths, key=lambda path: (path in held_out, split_word(os.path.basename(path)) != "train", path))
    raise UsageError(
        f"{name} takes in files that are named as held-out data ({some_of(list(held_out.values()))}), and they would "
        f"be trained on. Name the files to use, such as {example}, or give a glob that matches only those. "
        "A held-out file is read if you name it."
    )


def refuse_held_out_documents(name: str, paths: list[str]) -> None:
    """A title may well have the word "test". It marks a split where it stands alone, or where a twin has "train"."""
    names = {path: os.path.basename(path) for path in paths}
    splits = {path: split for path, own in names.items() if (split := _split_of(own, anywhere=True))}
    forms = {path: _SPLIT_WORD.sub("\0", names[path]) for path in splits}
    trained = {forms[path] for path, split in splits.items() if split == "train"}
    held_out = {
        path: names[path]
        for path, split in splits.items()
        if split != "train" and (forms[path] in trained or _IS_ONLY_A_SPLIT.fullmatch(names[path]))
    }
    if 0 < len(held_out) < len(paths):
        _refuse(name, paths, held_out)


def held_out_among(paths: list[str]) -> dict[str, str]:
    """Return the held-out paths, each with its part below the shared folder. If all are of one split, none is."""
    shared_folder = os.path.commonprefix(paths).rpartition("/")[0]
    own_parts = {path: path[len(shared_folder) :].strip("/") for path in sorted(paths)}
    has_train = any(_split_of(part, anywhere=True) == "train" for part in own_parts.values())
    splits = {path: _split_of(part, anywhere=has_train) for path, part in own_parts.items()}
    if len(set(splits.values())) == 1:
        return {}
    return {path: own_parts[path] for path, split in splits.items() if split not in (None, "train")}


def _split_of(path: str, *, anywhere: bool) -> str | None:
    return _SPLIT_OF_WORD.get(split_word(path, anywhere=anywhere) or "")


def split_word(path: str, *, anywhere: bool = True) -> str | None:
    """Return the word by which a path's name states a split, or else that of the nearest folder which states one.

    Unless `anywhere` is set, only a name's first and last word count, which lets "unit_test_writing.jsonl" pass.
    """
    *folders, name = path.split("/")
    stem = name.removesuffix(".gz").rsplit(".", 1)[0]
    for part in (stem, *reversed(folders)):
        words = [word.lower() for word in _WORD.findall(part) if word != "of"]  # as in test-00000-of-00002
        if stated := [word for word in (words if anywhere else words[:1] + words[-1:]) if word in _SPLIT_OF_WORD]:
            return stated[-1]
    return None
