"""The files of a Hugging Face dataset are sorted into its splits, and those splits become ours."""

import os
import re
from collections import defaultdict
from typing import Literal, TypeVar

import msgspec

from mmprep.errors import UsageError
from mmprep.inputs import listing
from mmprep.inputs.dataset_card import Config
from mmprep.inputs.file_names import chosen_among, manifests_among
from mmprep.inputs.found import Found, FoundManifest, some_of
from mmprep.inputs.held_out import split_word

Splits = dict[str, list[str]]  # the dataset's own name for a split → its files, relative to the dataset's folder
Saved = TypeVar("Saved")

_OUR_SPLITS: dict[str, Literal["train", "validation"]] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}
_NO_SPLIT = "(no name)"
_SHARD = re.compile(r"(?P<series>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})[^/]*")
_MAX_STATE_BYTES = 64 << 20


class _SavedFile(msgspec.Struct):
    filename: str


class _State(msgspec.Struct):
    files: list[_SavedFile] = msgspec.field(name="_data_files")


class _SavedSplits(msgspec.Struct):
    splits: list[str]


def saved_splits(folder: str, names: list[str]) -> Splits | None:
    """Return the files that `save_to_disk` has written into a folder with these names, in their order."""
    if "dataset_dict.json" in names:
        splits = _saved(folder, "dataset_dict.json", _SavedSplits).splits
        return {split: _saved_files(folder, f"{split}/") if is_read(split) else [split] for split in splits}
    if "state.json" in names and ("dataset_info.json" in names or any(name.endswith(".arrow") for name in names)):
        return {"train": _saved_files(folder, "")}  # The user has named this split, whichever it is.
    return None


def _saved_files(folder: str, prefix: str) -> list[str]:
    paths = [prefix + file.filename for file in _saved(folder, f"{prefix}state.json", _State).files]
    present = {prefix + name for name in listing.names_in(listing.joined(folder, prefix))}
    if missing := [path for path in paths if path not in present]:
        raise UsageError(f"{folder} lacks {some_of(missing)}, which its state.json lists. Copy or save it again.")
    return paths


def _saved(folder: str, path: str, kind: type[Saved]) -> Saved:
    location = listing.joined(folder, path)
    try:
        return msgspec.json.decode(listing.start_of(location, _MAX_STATE_BYTES), type=kind)
    except (FileNotFoundError, ValueError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise UsageError(f"{location} is not as save_to_disk writes it ({cause}). Copy or save it again.") from None


def configured_splits(folder: str, config: Config) -> Splits:
    """Return the files that a config's globs match. A split that is left out keeps its globs, and is not listed."""
    splits: Splits = {}
    for split, patterns in config.patterns.items():
        splits[split] = _matching(folder, patterns, split) if is_read(split) else patterns
    held_out = {
        path
        for split, patterns in config.patterns.items()
        if _our_split(split) != "train"
        for pattern in patterns
        for path in listing.files_matching(folder, pattern)
    }
    trained = [path for split, paths in splits.items() if _our_split(split) == "train" for path in paths]
    if both := [path for path in trained if path in held_out]:
        raise UsageError(
            f"The card of {folder} puts {some_of(both)} into the train split and into another. Name the files to use."
        )
    return splits


def _matching(folder: str, patterns: list[str], split: str) -> list[str]:
    paths = []
    for pattern in patterns:
        matched = listing.files_matching(folder, pattern)
        if not matched:
            raise UsageError(
                f"{folder} has no file that matches {pattern}, which its card lists for the split {split!r}. "
                "Download the whole dataset, or name the files to use."
            )
        paths += matched
    paths = list(dict.fromkeys(paths))
    named = [path for path in paths if path in patterns]  # A file that the card names is never passed over.
    wanted = {*manifests_among(named), *chosen_among(paths, folder)}
    if wanted:
        return [path for path in paths if path in wanted]
    raise UsageError(
        f"The split {split!r} of {folder} holds no file that lists rows, only {some_of(paths)}. "
        "If its media has sidecars, name the folder that holds it. Otherwise write a manifest."
    )


def sharded_splits(folder: str) -> Splits:
    """Return the files that are named as `push_to_hub` names them: data/SPLIT-00000-of-00002.parquet."""
    splits = defaultdict(list)
    for path in listing.files_matching(folder, "data/*-*.parquet"):
        name = os.path.basename(path)
        shard = _SHARD.fullmatch(name)
        splits[shard["series"] if shard else name.partition("-")[0]].append(path)
    return dict(splits) if any(map(is_read, splits)) or any(map(split_word, splits)) else {}


def splits_by_name(paths: list[str]) -> Splits:
    """Sort paths by the split that their names or their folders' state. If none states one, all are for training."""
    splits = defaultdict(list)
    for path in paths:
        splits[split_word(path) or _NO_SPLIT].append(path)
    return {"train": paths} if list(splits) == [_NO_SPLIT] else dict(splits)


def _our_split(split: str) -> Literal["train", "validation"] | None:
    return _OUR_SPLITS.get(split.lower())


def is_read(split: str) -> bool:
    return _our_split(split) is not None


def found_in(folder: str, splits: Splits) -> Found:
    """Return a dataset's train and validation files, with a note for each split that is left out."""
    if not any(_our_split(split) == "train" for split in splits):
        example = next((paths[0] for paths in splits.values() if paths), "")
        raise UsageError(
            f"{folder} has no train split, only {some_of(list(splits), 20) or 'an empty list'}. A split of another "
            f"name is read if you name its files, its folder or a glob, such as {listing.joined(folder, example)}."
        )
    manifests, notes = [], []
    for split, paths in sorted(splits.items(), key=lambda item: _our_split(item[0]) != "train"):
        if ours := _our_split(split):
            _refuse_missing_shards(folder, paths)
            manifests += [FoundManifest(listing.joined(folder, path), ours) for path in paths]
        else:
            what = "files that name no split are" if split == _NO_SPLIT else f"split {split!r} is"
            notes.append(f"{folder}: its {what} left out ({some_of(paths)}). What you name yourself is read.")
    return Found(manifests, notes)


def _refuse_missing_shards(folder: str, paths: list[str]) -> None:
    """A download that was cut short leaves some of train-00000-of-00008.parquet and its fellows."""
    present = defaultdict(set)
    for shard in filter(None, map(_SHARD.fullmatch, paths)):
        present[shard["series"], int(shard["count"])].add(shard["number"])
    for (series, count), numbers in present.items():
        if len(numbers) < count:
            raise UsageError(
                f"{folder} has only {len(numbers):,} of the {count:,} files of {series}. Download the rest, "
                f"or give the glob '{listing.joined(folder, series)}-*' to read those that are there."
            )
