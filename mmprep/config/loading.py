"""A recipe file and the flags that are laid over it become one `Recipe`."""

import copy
import difflib
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from mmprep.config.recipe import Recipe, SourceSettings
from mmprep.errors import (
    UsageError,
    flag_value,
    toml_value,
)
from mmprep.io.locations import checked_argument, is_local, storable
from mmprep.io.secrets import redacted

_TEMPLATE_KEYS = ("prompt.template", "prompt.chat_template")
_CHECKPOINT_KEYS = (
    "model",
    "composed.tokenizer",
    "composed.image_processor",
    "encode.audio",
    "encode.video",
    "encode.text",
)
_OPEN_TABLES = {"fields.": 1, "clips.table.": 3}  # and how deep their keys go
_EARLIER_DEFAULTS = {
    "prompt.placeholders": "lenient",
    "audio.language": "en",
    "composed.video_token_id": -300,
    "composed.audio_token_id": -400,
}
# A flag that sets one of a pair takes the place of the recipe's other.
_RIVAL_PAIRS = (
    ("video.fps", "video.num_frames"),
    ("clips.fps", "clips.max_stride"),
    ("clips.pixels", "clips.resolution"),
)
_RIVALS = dict(_RIVAL_PAIRS) | {other: one for one, other in _RIVAL_PAIRS}


def shipped_recipes() -> dict[str, Path]:
    """Return the recipes that come with mmprep, by name."""
    package = Path(__file__).parent.parent
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_recipe(name: str) -> Path:
    shipped = shipped_recipes()
    if Path(name).is_file():
        return Path(name)
    if name not in shipped:
        raise UsageError(f"There is no recipe or file named {name!r}. The shipped recipes are: {', '.join(shipped)}.")
    return shipped[name]


def dotted(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of nested tables under their dotted keys."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def as_table(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe as it comes back from a file: with lists, where `to_builtins` would leave tuples."""
    return msgspec.json.decode(msgspec.json.encode(recipe))


def known_keys() -> dict[str, Any]:
    """Return every dotted key with its default. The keys of the open tables, such as `fields`, are the user's."""
    return dict(dotted(as_table(Recipe())))


def load_recipe(
    *,
    name: str | None,
    stored: dict[str, Any] | None = None,
    model: str | None = None,
    seq_len: int | None = None,
    assignments: Sequence[str] = (),
    settings: dict[str, Any] | None = None,
) -> Recipe:
    """Start from the recipe `name`, else from `stored`, and lay the flags over it."""
    values = _chosen_values(stored or {}) if name is None else _read_file(find_recipe(name))
    flags = dict(pair for text in assignments for pair in _parse_assignment(text))
    flags |= {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in dotted(settings or {})
    }
    if model is not None:
        flags["composed.tokenizer" if "composed.tokenizer" in values | flags else "model"] = model
    if seq_len is not None:
        flags["pack.seq_len"] = seq_len
    _check_keys(flags, origin="settings" if settings else "--set")
    for key in flags.keys() & _RIVALS.keys():
        values.pop(_RIVALS[key], None)
    values |= _with_files(flags, Path())
    return _validate(values, origin=name or "The recipe")


def _chosen_values(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the values of a stored recipe. One that an earlier release stored holds defaults that nobody chose."""
    values = dict(dotted(stored))
    unchosen = {} if "prompt.text_boxes" in values else _EARLIER_DEFAULTS
    return {key: value for key, value in values.items() if value is not None and value != unchosen.get(key)}


def _read_file(path: Path) -> dict[str, Any]:
    try:
        values = dict(dotted(tomllib.loads(path.read_text(encoding="utf-8-sig"))))
    except (tomllib.TOMLDecodeError, UnicodeError, OSError) as error:
        raise UsageError(f"{path} cannot be read as TOML in UTF-8: {error}.") from error
    _check_keys(values, origin=str(path))
    return _with_files(values, path.parent)


def _parse_assignment(text: str) -> Iterator[tuple[str, Any]]:
    key, equals, value = text.partition("=")
    key = key.strip()
    if not equals:
        raise UsageError(f"--set {text}: write KEY=VALUE, as in --set video.fps=1.")
    return dotted({key: flag_value(value)})


def _check_keys(values: dict[str, Any], *, origin: str) -> None:
    known = known_keys()
    for key in values:
        if key.startswith("sources."):
            raise UsageError(f"{origin}: sources is a list. In a recipe, begin each source with [[sources]].")
        if key not in known and not key.startswith(tuple(_OPEN_TABLES)):
            same_name = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
            nearest = difflib.get_close_matches(key, same_name or known, n=1, cutoff=0)[0]
            raise UsageError(f"{origin}: {key} is not a recipe key. Did you mean {nearest}?")


def _with_files(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make the values independent of `folder`: read template files, and make a model's folder absolute."""
    values = dict(values)
    for key in _TEMPLATE_KEYS:
        value = values.get(key)
        if isinstance(value, str) and value.endswith((".jinja", ".j2")) and "{" not in value:
            try:
                values[key] = (folder / value).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise UsageError(f"{key} names {folder / value}, which cannot be read: {error}.") from error
    for key in _CHECKPOINT_KEYS:
        if isinstance(name := values.get(key), str) and name not in ("", "plain", "stretched", "tiled"):
            places = (folder / Path(name).expanduser(), Path(name))
            values[key] = next((os.path.abspath(place) for place in places if place.is_dir()), name)
    if "rows.exclude" in values:
        values["rows.exclude"] = _anchored(values["rows.exclude"], folder)
    if isinstance(values.get("sources"), list | tuple):
        values["sources"] = [_anchored_source(source, folder) for source in values["sources"]]
    return values


def _anchored_source(source: Any, folder: Path) -> Any:
    """Return a source with absolute paths. Unless it has a name, its path as it was written becomes that."""
    if not isinstance(source, dict) or not isinstance(source.get("path"), str | os.PathLike):
        return source  # The schema says what is wrong with it.
    roots = source.get("media_root", [])
    return source | {
        "name": source.get("name") or storable(redacted(os.fspath(source["path"]))),
        "path": _anchored(source["path"], folder),
        "media_root": [_anchored(root, folder) for root in (roots if isinstance(roots, list | tuple) else [roots])],
    }


def _anchored(path: Any, folder: Path) -> Any:
    """Return a path as it lies beside the recipe, or else in the current folder. It may hold a pattern."""
    if not isinstance(path, str | os.PathLike) or not path:
        return path
    path = os.path.expanduser(checked_argument(os.fspath(path)))
    if not is_local(path):
        return path
    is_only_here = not (folder / fixed_start(path)).exists() and Path(fixed_start(path)).exists()
    return os.path.abspath(path if is_only_here else folder / path)


def fixed_start(path: str) -> str:
    """Return a path, or if it holds a pattern, the folders before that."""
    return re.split(r"[^/]*[*?[{]", path)[0]


def with_paths_changed(
    stored: dict[str, Any], *, data: Callable[[str], str], checkpoint: Callable[[str], str]
) -> dict[str, Any]:
    """Return a stored recipe with each path passed through one of the functions."""
    changed = copy.deepcopy(stored)
    for key, change in (dict.fromkeys(_CHECKPOINT_KEYS, checkpoint) | {"rows.exclude": data}).items():
        section, _, name = key.rpartition(".")
        if (table := changed.get(section, {}) if section else changed).get(name):
            table[name] = change(table[name])
    for source in changed.get("sources", ()):
        source |= {"path": data(source["path"]), "media_root": list(map(data, source["media_root"]))}
    return changed


def _validate(values: dict[str, Any], *, origin: str) -> Recipe:
    table: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(
            ".", next((depth for start, depth in _OPEN_TABLES.items() if key.startswith(start)), 1)
        )
        holder = table
        for section in sections:
            if not isinstance(holder := holder.setdefault(section, {}), dict):
                raise UsageError(f"{origin}: {key} lies within a key that has a value of its own. Remove that one.")
        holder[name] = value
    try:
        return msgspec.convert(table, Recipe, strict=False)
    except msgspec.ValidationError as error:
        cause, _, where = str(error).partition(" - at `$.")
        key = where.rstrip("`")
        if place := re.match(r"sources\[(\d+)\]\.?(.*)", key):
            key = f"source {int(place[1]) + 1}" + (f": {place[2]}" if place[2] else "")
            cause = f"{cause.replace('`', '')}. A source takes {', '.join(SourceSettings.__struct_fields__)}"
        elif key in values:
            cause = f"{values[key]!r} will not do. {_choices(key) or re.sub(r' [|] null|`', '', cause)}"
        raise UsageError(f"{origin}: {key + ': ' if key else ''}{cause}.") from error


def choices_of(key: str) -> list[str]:
    """Return the words that a key takes, if the schema lists them."""
    kind: Any = msgspec.inspect.type_info(Recipe)
    for name in key.split("."):
        kind = next((field.type for field in getattr(kind, "fields", ()) if field.name == name), None)
    return [word for option in getattr(kind, "types", [kind]) for word in getattr(option, "values", ())]


def _choices(key: str) -> str | None:
    words = choices_of(key)
    return f"Choose one of: {', '.join(words)}" if words else None


def grows(key: str, value: Any) -> bool:
    """Say whether a setting is a list of names, to which a reject only adds."""
    return isinstance(value, list) and all(isinstance(each, str) for each in value) and not key.startswith("fields.")


def merged(settings: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` and `more`. A value that is set already stays, unless it grows."""
    result = dict(settings)
    for key, value in more.items():
        if grows(key, value):
            result[key] = list(dict.fromkeys([*result.get(key, ()), *value]))
        else:
            result.setdefault(key, value)
    return result


def as_toml(settings: dict[str, Any]) -> str:
    """Return dotted keys and their values as the text of a recipe."""
    entries = sorted((*key.rpartition(".")[::2], toml_value(value)) for key, value in settings.items())
    sections = []
    for section, own in groupby(entries, key=lambda entry: entry[0]):
        header = [f"[{section}]"] if section else []
        sections.append("\n".join([*header, *(f"{name} = {value}" for _, name, value in own)]))
    return "\n\n".join(sections)
