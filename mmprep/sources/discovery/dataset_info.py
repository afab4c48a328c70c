"""A source may be an entry of LLaMA-Factory's dataset_info.json, which names files and maps their columns."""

import difflib
import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct, structs

from mmprep.config.recipe import SourceSettings
from mmprep.errors import UsageError
from mmprep.io import locations
from mmprep.rows.turns import ROLES

_FILE_NAME = "dataset_info.json"
# Their name for a column or a tag → our name for the field.
_FIELDS = {
    **{name: name for name in ("history", "messages", "system", "tools", "images", "videos", "audios")},
    **{name: name for name in ("chosen", "rejected")},
    **{"prompt": "instruction", "query": "input", "response": "output", "role_tag": "role", "content_tag": "content"},
}
_ROLE_OF_TAG = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": "function_call",
    "system_tag": "system",
}


class _Stated(Struct):
    """This is an entry as the file has it."""

    file_name: str | None = None
    hf_hub_url: str | None = None
    cloud_file_name: str | None = None
    subset: str | None = None
    folder: str | None = None
    split: str = "train"
    ranking: bool = False
    num_samples: int | None = None
    columns: dict[str, str | None] = {}
    tags: dict[str, str | None] = {}


@dataclass(frozen=True)
class InfoEntry:
    settings: SourceSettings  # with the path, the media root and the fields that the entry states
    role_tags: dict[str, str]  # the spellings of roles that we would not read so → ours


def refuse_as_manifest(name: str) -> None:
    if os.path.basename(name) == _FILE_NAME:
        raise UsageError(
            f"{name} describes datasets, and holds no rows. For LLaMA-Factory's, name an entry in a recipe: "
            f'[[sources]] with path = "{name}" and name = "ENTRY". For a Hugging Face dataset, name its folder.'
        )


def entry_of(settings: SourceSettings, *, takes_pairs: bool) -> InfoEntry | None:
    """Return the entry that a source's `name` chooses, or None if its path is no dataset_info.json."""
    if os.path.basename(settings.path) != _FILE_NAME:
        return None
    stated, place = _read_entry(settings), f'{settings.path}, entry "{settings.name}"'
    if stated.num_samples is not None and settings.fraction == 1:
        raise UsageError(f"{place}: num_samples is not followed. Give the source a fraction, or remove that key.")
    mapped = {key: value for key, value in (stated.columns | stated.tags).items() if value}
    if unknown := sorted(mapped.keys() - _FIELDS.keys() - _ROLE_OF_TAG.keys()):
        raise UsageError(f"{place}: its column {unknown[0]} is not read. Convert its rows with --transform.")
    fields = {_FIELDS[key]: value for key, value in mapped.items() if key in _FIELDS and value != _FIELDS[key]}
    if stated.ranking and not takes_pairs:
        raise UsageError(f"{place}: it holds preference pairs. Build it with --set task=preference.")
    roles = {mapped[tag]: role for tag, role in _ROLE_OF_TAG.items() if tag in mapped}
    folder = locations.parent_of(settings.path)
    own = structs.replace(
        settings,
        path=_path(stated, folder, place),
        media_root=settings.media_root or folder,
        fields=fields | settings.fields,
    )
    return InfoEntry(own, {spelling: role for spelling, role in roles.items() if not _is_read_as(spelling, role)})


def with_our_roles(values: dict[str, Any], fields: Mapping[str, Any], role_tags: Mapping[str, str]) -> dict[str, Any]:
    """Return a row whose turns spell their roles as we do."""
    role_key = fields.get("role", "from")

    def respelt(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(respelt, value))
        if isinstance(value, dict) and isinstance(spelling := value.get(role_key), str):
            return value | {role_key: role_tags.get(spelling, spelling)}
        return value

    with_turns = (fields.get("messages", "conversations"), *(fields.get(side, side) for side in ("chosen", "rejected")))
    return {key: respelt(value) if key in with_turns else value for key, value in values.items()}


def _is_read_as(spelling: str, role: str) -> bool:
    is_call = spelling.endswith("_call")
    return spelling == role or (ROLES.get(spelling) == role and not is_call)


def _read_entry(settings: SourceSettings) -> _Stated:
    try:
        with locations.open_location(settings.path) as file:
            entries = msgspec.json.decode(file.read().decode("utf-8-sig"), type=dict[str, Any])
        if settings.name in entries:
            return msgspec.convert(entries[str(settings.name)], _Stated)
    except FileNotFoundError:
        raise UsageError(f"There is no file at {settings.path}. Check the source's path.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UsageError(f"{settings.path} cannot be read as LLaMA-Factory's, in UTF-8: {error}. Fix it.") from None
    nearest = ", ".join(difflib.get_close_matches(str(settings.name), entries, n=5, cutoff=0)) or "none"
    raise UsageError(
        f'{settings.path} has no entry "{settings.name}". Set the source\'s name to one of its entries: {nearest}.'
    )


def _path(stated: _Stated, folder: str, place: str) -> str:
    """Return where an entry's rows lie, choosing as LLaMA-Factory does."""
    if stated.hf_hub_url:
        if stated.split != "train":
            raise UsageError(
                f'{place}: it takes the split "{stated.split}". Write a source of your own for it, whose path is '
                f"a glob of that split's files under hf://datasets/{stated.hf_hub_url}."
            )
        return "/".join(filter(None, ["hf://datasets", stated.hf_hub_url, stated.folder or stated.subset]))
    if name := stated.cloud_file_name or stated.file_name:
        return posixpath.join(folder, name) if locations.is_local(name) else name
    raise UsageError(
        f"{place}: it names neither a file nor a Hugging Face dataset, and no script is run. "
        "Download its files, and name them with file_name."
    )
