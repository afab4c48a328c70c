"""The files of a Hugging Face dataset are sorted into its splits, and those splits become ours."""

import os
import re
from collections import defaultdict
from typing import Literal, TypeVar

import msgspec

from mmprep.errors import UsageError
from mmprep.io import listing
from mmprep.io.types import kind_by_suffix
from mmprep.sources.discovery.dataset_card import Config
from mmprep.sources.discovery.file_names import (
    chosen_among,
    held_out_among,
    is_in_special_folder,
    manifests_among,
    split_word,
)
from mmprep.sources.discovery.found import Found, FoundManifest, some_of
from mmprep.sources.formats.sidecar_pairs import documents_among

Splits = dict[str, list[str]]  # the dataset's own name for a split → its files, relative to the dataset's folder
Saved = TypeVar("Saved")

_OUR_SPLITS: dict[str, Literal["train", "validation"]] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}
_NO_SPLIT = "(no name)"
_SHARD = re.compile(r"(?P<series>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})[^/]*")
_PARTIAL_COPY = re.compile(r"/partial[-/][^/]+/\d{4,}\.parquet$")
_NAMES_PARTIAL_COPY = re.compile(r"(^|/)partial(-[^/]*|/[^/]*)?(/[^/]*\.parquet|/\*+)?/?$")
_MAX_STATE_BYTES = 64 << 20
# What follows is from data_files.py in `datasets`. A word counts in lower case only, and between these separators.
_PUSHED_SHARD = re.compile(r"data/(?P<split>[^/]*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_WORDS_OF_SPLIT = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_SEPARATOR = re.compile("[-._ 0-9/]")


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
    matched = {
        split: paths if is_read(split) else [path for pattern in paths for path in _matches(folder, pattern)]
        for split, paths in splits.items()
    }
    _refuse_shared_files(matched, f"The card of {folder} puts")
    return splits


def _refuse_shared_files(splits: Splits, subject: str) -> None:
    held_out = {path for split, paths in splits.items() if _our_split(split) != "train" for path in paths}
    trained = [path for split, paths in splits.items() if _our_split(split) == "train" for path in paths]
    if both := [path for path in trained if path in held_out]:
        raise UsageError(f"{subject} {some_of(both)} into the train split and into another. Name the files to use.")


def _matches(folder: str, pattern: str) -> list[str]:
    """As in `datasets`, a glob enters a folder such as __old__ only if it spells the two underscores."""
    paths = listing.files_matching(folder, pattern)
    return [path for path in paths if is_in_special_folder(pattern) or not is_in_special_folder(path)]


def _matching(folder: str, patterns: list[str], split: str) -> list[str]:
    paths = []
    for pattern in patterns:
        matched = _matches(folder, pattern)
        if not matched:
            raise UsageError(
                f"{folder} has no file that matches {pattern}, which its card lists for the split {split!r}. "
                "Download the whole dataset, or name the files to use."
            )
        paths += matched
    paths = list(dict.fromkeys(paths))
    named = [path for path in paths if path in patterns]  # A file that the card names is never passed over.
    wanted = {*manifests_among(named), *chosen_among(paths, folder)}
    if not wanted and not any(map(kind_by_suffix, paths)):
        wanted = set(documents_among(paths))
    if wanted:
        return [path for path in paths if path in wanted]
    raise UsageError(
        f"The split {split!r} of {folder} holds no file that lists rows, only {some_of(paths)}. "
        "If its media has sidecars, name the folder that holds it. Otherwise write a manifest."
    )


def sharded_splits(folder: str) -> Splits:
    """Return the files that are named as `push_to_hub` names them: data/SPLIT-00000-of-00002.parquet."""
    splits = defaultdict(list)
    for path in manifests_among(listing.files_matching(folder, "data/*-of-*")):
        if shard := _PUSHED_SHARD.fullmatch(path):
            splits[shard["split"]].append(path)
    return {split: chosen_among(paths, folder) for split, paths in splits.items()}


def stated_splits(paths: list[str]) -> Splits:
    """Sort files as `datasets` does: by their folders if any folder states a split, and else by their own names."""
    for part_of in (os.path.dirname, os.path.basename):
        words = {path: set(_SEPARATOR.split(part_of(path))) for path in paths}
        splits = {split: [path for path in paths if own & words[path]] for split, own in _WORDS_OF_SPLIT.items()}
        if any(splits.values()):
            splits[_NO_SPLIT] = sorted(set(paths).difference(*splits.values()))
            return {split: own for split, own in splits.items() if own}
    return {}


def dataset_splits(folder: str, paths: list[str]) -> Splits:
    """Return the splits that `datasets` gives these files. Raise where that would train on held-out data."""
    if splits := stated_splits(paths):
        _refuse_shared_files(splits, f"The names in {folder} put")
        return splits
    if held_out := held_out_among(paths):
        raise UsageError(
            f"{folder} has only a train split for `datasets`, which takes in files that are named as held-out data "
            f"({some_of(list(held_out))}). Name the files to use."
        )
    return {"train": paths}


def splits_by_name(paths: list[str]) -> Splits:
    """Sort what `datasets` does not read, such as Kaldi's folders. If no name states a split, all are for training."""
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


def refuse_partial_copy(name: str, found: Found) -> None:
    """The hub converts only the first 5 GB of a large dataset to Parquet, and then calls the folder partial-train."""
    for manifest in found.manifests:
        if _PARTIAL_COPY.search(manifest.location) and not _NAMES_PARTIAL_COPY.search(name):
            raise UsageError(
                f"{name} is only the start of its dataset: the hub converts the first 5 GB of a split, and no more. "
                f"Name the dataset's own files; or, to use just this part, name {os.path.dirname(manifest.location)}."
            )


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
