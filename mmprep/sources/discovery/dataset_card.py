"""The YAML at the top of a dataset's README.md says which files make each split of each config."""

import posixpath
from dataclasses import dataclass
from typing import Any

from mmprep.errors import UsageError
from mmprep.io import listing
from mmprep.sources.discovery.found import some_of

CARD = "README.md"
_MAX_CARD_BYTES = 8 << 20
_SHOWN_CONFIGS = 60
_ROW_CHOICES = ("filters", "nrows", "skipfooter")


@dataclass(frozen=True)
class Config:
    name: str
    is_default: bool
    folder: str  # within the dataset
    patterns: dict[str, list[str]]  # each split's globs within `folder`; none if the files' names must tell
    row_choices: tuple[str, ...]  # its keys by which `datasets` takes only some rows of those files


def read_configs(root: str) -> list[Config] | None:
    """Return the configs that a dataset's card lists, which may be none. Return None if the folder has no card."""
    location = listing.joined(root, CARD)
    if listing.kind_at(location) != "file":
        return None
    text = listing.start_of(location, _MAX_CARD_BYTES).decode("utf-8-sig", errors="replace")

    import yaml
    from huggingface_hub.repocard import REGEX_YAML_BLOCK, DatasetCard

    if not REGEX_YAML_BLOCK.search(text):
        return None
    try:
        return [_config(entry) for entry in DatasetCard(text).data.get("configs") or []]
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise UsageError(
            f"{location}: the YAML at its top cannot be read as a dataset's card ({cause}). "
            "Correct it, or name the data files themselves."
        ) from None


def _config(entry: dict[str, Any]) -> Config:
    name, files = _name(entry["config_name"]), entry.get("data_files") or []
    patterns: dict[str, list[str]] = {}
    for item in _as_list(files):
        split, paths = ("train", item) if isinstance(item, str) else (_name(item["split"]), item["path"])
        patterns.setdefault(split, []).extend(map(_within_dataset, _as_list(paths)))
    row_choices = tuple(key for key in _ROW_CHOICES if entry.get(key))
    is_default = name == "default" or entry.get("default") is True
    return Config(name, is_default, _within_dataset(entry.get("data_dir") or ""), patterns, row_choices)


def _name(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError("the name of a config or a split is not text")
    return str(value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _within_dataset(path: str) -> str:
    normal = posixpath.normpath(path)
    if normal.startswith("/") or normal.split("/")[0] == ".." or "://" in path or "::" in path:
        raise ValueError(f"{path} lies outside the dataset")
    return "" if normal == "." else normal


def default_config(configs: list[Config], name: str) -> Config:
    """Return the config that is meant where the user's `name` for the dataset gives none."""
    defaults = configs if len(configs) == 1 else [config for config in configs if config.is_default]
    if len(defaults) != 1:
        raise UsageError(f"{name} has several configs, and no single default. {choice_among(configs, name)}")
    return defaults[0]


def choice_among(configs: list[Config], name: str) -> str:
    names = [config.name for config in configs]
    return f"Choose one, as in {listing.joined(name, names[0])}. Its configs are {some_of(names, _SHOWN_CONFIGS)}."
