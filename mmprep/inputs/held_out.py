"""A folder or a glob must not sweep a dataset's test or validation files in with its training files."""

import os
import re

from mmprep.errors import UsageError

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), "train"),
    **dict.fromkeys(("test", "testing", "testset", "testdev", "testmini"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "valset", "dev", "devset", "eval"), "validation"),
    **dict.fromkeys(("holdout", "heldout"), "validation"),
}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SHOWN = 3


def refuse_held_out(name: str, paths: list[str]) -> None:
    """Raise if `paths`, which the folder or glob `name` stands for, mix a held-out split with anything else."""
    shared_folder = os.path.commonprefix(paths).rpartition("/")[0]
    own_parts = {path: path[len(shared_folder) :].strip("/") for path in sorted(paths)}
    has_train = any(_split_of(part, anywhere=True) == "train" for part in own_parts.values())
    splits = {path: _split_of(part, anywhere=has_train) for path, part in own_parts.items()}
    held_out = [path for path, split in splits.items() if split not in (None, "train")]
    if not held_out or len(set(splits.values())) == 1:
        return
    shown = ", ".join(own_parts[path] for path in held_out[:_SHOWN])
    more = f" and {len(held_out) - _SHOWN:,} more" if len(held_out) > _SHOWN else ""
    example = next((path for path, split in splits.items() if split in (None, "train")), held_out[0])
    raise UsageError(
        f"{name} takes in files that are named as held-out data ({shown}{more}), and they would be trained on. "
        f"Name the files to use, such as {example}, or give a glob that matches only those. "
        "A held-out file is read if you name it."
    )


def _split_of(path: str, *, anywhere: bool) -> str | None:
    """Return the split that a path's name states, or else that of the nearest folder which states one.

    Unless `anywhere` is set, only a name's first and last word count, which lets "unit_test_writing.jsonl" pass.
    """
    *folders, name = path.split("/")
    stem = name.removesuffix(".gz").rsplit(".", 1)[0]
    for part in (stem, *reversed(folders)):
        words = [word.lower() for word in _WORD.findall(part) if word != "of"]  # as in test-00000-of-00002
        stated = [_SPLIT_OF_WORD.get(word) for word in (words if anywhere else words[:1] + words[-1:])]
        if any(stated):
            return next(filter(None, reversed(stated)))
    return None
