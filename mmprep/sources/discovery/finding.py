"""The names that a user gives, which may be folders, globs, ranges and datasets, become a list of manifests."""

import glob
import math
import os
import re
from contextlib import suppress
from dataclasses import replace

from braceexpand import braceexpand

from mmprep.errors import UsageError
from mmprep.io import listing, locations
from mmprep.io.secrets import redacted
from mmprep.sources.discovery import hub
from mmprep.sources.discovery.dataset_card import Config, choice_among, read_configs
from mmprep.sources.discovery.dataset_splits import refuse_partial_copy
from mmprep.sources.discovery.file_names import manifests_among, refuse_held_out
from mmprep.sources.discovery.folders import DataFolder
from mmprep.sources.discovery.found import Found, FoundManifest, some_of
from mmprep.sources.discovery.media_beside import with_media_beside
from mmprep.sources.formats import kaldi
from mmprep.sources.formats.text import refuse_lfs_pointer


def find(name: str, *, pinned_revision: str | None = None) -> Found:
    """Return the manifests that a file, a folder, a glob, a brace range or a dataset stands for.

    `pinned_revision` is the commit that the last build recorded for this name, which a hub dataset then keeps.
    """
    name = locations.checked_argument(name)
    if locations.scheme_of(name) in locations.HTTP:
        raise UsageError(f"{redacted(name)}: a manifest is not read over http(s). Download it first.")
    found = _on_the_hub(name, pinned_revision) if name.startswith(hub.PREFIX) else _at(name)
    refuse_partial_copy(name, found)
    for manifest in found.manifests:
        refuse_lfs_pointer(manifest.location)
    return with_media_beside(found)


def _at(name: str) -> Found:
    kind = listing.kind_at(name)
    if kind == "file":
        return Found([FoundManifest(kaldi.manifest_for(name))])
    if kind is None and (names := expand_braces(name)) != [name]:
        return _in_range(name, names)
    if kind is None and (paths := listing.matches(name)):
        refuse_held_out(name, paths)
        return _each_of(paths)
    return _in_folder(name) if kind == "folder" else _config_of_clone(name)


def _each_of(names: list[str]) -> Found:
    """Join what several names stand for. One that is named like a manifest is not asked after again."""
    files = {name for name in manifests_among(names) if not glob.has_magic(name) and not os.path.isdir(name)}
    parts = [Found([FoundManifest(name)]) if name in files else _at(name) for name in names]
    manifests = [manifest for part in parts for manifest in part.manifests]
    return Found(manifests, [note for part in parts for note in part.notes])


def _in_range(name: str, names: list[str]) -> Found:
    """One listing of each folder tells of its shards, where asking after each would take thousands of requests."""
    shards: set[str] = set()
    for folder in {os.path.dirname(each) for each in names if not glob.has_magic(each)}:
        if listing.kind_at(folder or ".") == "folder":
            shards.update(os.path.join(folder, entry) for entry in listing.names_in(folder or "."))
    if missing := [each for each in names if each not in shards and not glob.has_magic(each)]:
        raise UsageError(f"{name} takes in {some_of(missing)}, which cannot be found. Fetch it, or correct the range.")
    return _each_of(names)


def _in_folder(name: str) -> Found:
    """A folder within a clone may have a config's name, and then the card says which of its files are which."""
    root, own_name = os.path.split(locations.absolute(name))
    if config := _named(_configs_above(root), own_name):
        return DataFolder(root, root).find_config(config)
    return DataFolder(name, name).find()


def _config_of_clone(name: str) -> Found:
    root, own_name = os.path.split(name.rstrip("/"))
    configs = _configs_above(root or ".")
    if config := _named(configs, own_name):
        return DataFolder(root or ".", root or ".").find_config(config)
    fix = (
        f"If you mean a config of that dataset: {choice_among(configs, root or '.')}" if configs else "Check the path."
    )
    raise UsageError(f"There is no manifest at {name}. {fix}")


def _configs_above(root: str) -> list[Config]:
    """The user has named only something within this folder, so its card need be neither sound nor readable."""
    with suppress(UsageError, OSError):
        return read_configs(root) or []
    return []


def _named(configs: list[Config], name: str) -> Config | None:
    return next((config for config in configs if config.name == name), None)


def _on_the_hub(name: str, pinned_revision: str | None) -> Found:
    resolved = hub.resolve(name, pinned_revision)
    newest = f"{hub.PREFIX}{resolved.dataset}@main"
    if listing.kind_at(resolved.root) is None:
        fix = f"For its newest commit, write {newest}" if resolved.is_pinned else "Check the name and the revision"
        raise UsageError(f"The hub has no {resolved.root}. {fix}; or log in, if the dataset is gated or private.")
    location = listing.joined(resolved.root, resolved.path)
    is_folder = listing.kind_at(location) == "folder"
    configs = (read_configs(resolved.root) or []) if is_folder or "/" not in resolved.path else []
    if config := _named(configs, resolved.path):
        found = DataFolder(resolved.root, resolved.root).find_config(config)
    elif is_folder:
        folder = DataFolder(location, name)
        is_plain = bool(resolved.path) and folder.has_own_manifests()
        found = folder.own_manifests() if is_plain else folder.find_dataset([] if resolved.path else configs)
    else:
        found = _at(location)
    notes = [f"{name} stays at commit {resolved.commit[:12]}, as in the last build. {newest} names the newest."]
    return replace(found, notes=found.notes + (notes if resolved.is_pinned else []), revision=resolved.commit)


MAX_NAMES = 1_000_000
_GROUP = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"(-?\d{1,30})\.\.(-?\d{1,30})(?:\.\.-?\d+)?")


def expand_braces(name: str) -> list[str]:
    """Return the names that `name` spells, in their order. Without a range or a list, that is only itself."""
    if "{" not in name:
        return [name]
    if math.prod(map(_choices, _GROUP.findall(name))) > MAX_NAMES:
        raise UsageError(f"{name} stands for over {MAX_NAMES:,} files. Check its range.")
    try:
        return list(dict.fromkeys(braceexpand(name, escape=False)))
    except ValueError:  # Its braces do not pair up.
        return [name]


def _choices(group: str) -> int:
    if ends := _RANGE.fullmatch(group):
        return abs(int(ends[2]) - int(ends[1])) + 1
    return MAX_NAMES + 1 if re.search(r"\d{31}", group) and ".." in group else group.count(",") + 1
