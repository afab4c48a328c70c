"""A version is described by versions/FINGERPRINT.json, and the current one also by dataset.json.

It lists the task, the family and the codecs that its reader must know, and a reader refuses what it does not know.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from mmprep.common.hashing import checksum, key_of
from mmprep.common.registry import Registry
from mmprep.config.loading import with_paths_changed
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.folder import CURRENT, REJECTS_FILE, Folder
from mmprep.dataset.index import FileInfo
from mmprep.dataset.paths import PublishedPaths, relative_path, resolved_path, with_texts
from mmprep.errors import DatasetError, UnknownName
from mmprep.io.locations import storable
from mmprep.models.registry import FAMILIES
from mmprep.tasks.registry import TASKS

FORMAT = 3
_LOSS_WEIGHTS = "tensor:loss_weights"
_REGISTRIES: dict[str, Registry[Any]] = {registry.noun: registry for registry in (TASKS, FAMILIES, CODECS)}


def requirements_of(layout: "Layout", codecs: Iterable[str] = ()) -> list[str]:
    """Return what a reader must know, each as "kind:name"."""
    parts = [f"task:{layout.task}", f"family:{layout.family['name']}", *(f"codec:{name}" for name in sorted(codecs))]
    return [*parts, _LOSS_WEIGHTS] if layout.has_loss_weights else parts


def refuse_unknown(path: str, requires: Iterable[str]) -> None:
    """Raise `UnknownName` unless this mmprep knows all that the version file at `path` requires."""
    for requirement in requires:
        kind, _, name = requirement.partition(":")
        registry = _REGISTRIES.get(kind)
        if requirement != _LOSS_WEIGHTS and (registry is None or name not in registry):
            fix = "Upgrade mmprep." if registry is None else registry.fix
            raise UnknownName(f"{path} needs the {kind} {name!r}, which this mmprep does not know. {fix}")


_FINGERPRINT = re.compile(r"[0-9a-f]{4,32}")
FILE_NAME = re.compile(r"(media|packs|index|tokenizer)/[a-z0-9-]+\.(safetensors|arrow|json)")
_BLANK = b"0" * 32
ORIGIN_FILE = "work/origin.json"


class Layout(Struct, frozen=True):
    """What the loader needs to turn stored samples into a batch."""

    task: str
    kind: str  # "packed" or "padded"
    seq_len: int
    align: int
    pad_token_id: int
    family: dict[str, Any]
    focus_pool: str | None = None  # set where samples have chunks
    has_loss_weights: bool | UnsetType = UNSET  # set where it is true


class Model(Struct, frozen=True):
    name: str | None
    fingerprint: str  # of the tokenizer, the chat template and the family's settings
    tokenizer: str | None  # its file
    chat_template: str | None
    revision: str | UnsetType = UNSET  # its commit, if it came from the hub
    base: str | UnsetType = UNSET  # the model that it is an adapter of
    other_revisions: dict[str, str] | UnsetType = UNSET  # the commits of other hub repositories, such as that base

    @property
    def commits(self) -> dict[str, str]:
        """The commit of each hub repository that the dataset was built from."""
        own = {self.name: self.revision} if self.name and self.revision else {}
        return own | (self.other_revisions or {})


class Version(Struct, frozen=True, kw_only=True):
    format: str = "mmprep"
    format_version: int
    builder: str | UnsetType = UNSET  # the version of mmprep that made the samples; formats 1 and 2 leave it out
    requires: list[str] | UnsetType = UNSET  # what a reader must know; format 1 leaves it out
    checksum: str = _BLANK.decode()  # of this file, with zeros here
    fingerprint: str
    published_at: float  # seconds since 1970
    replaces: str | UnsetType = UNSET  # the fingerprint that was current before; the first release left it out
    inputs: str  # a hash of everything that the files were made from
    model: Model
    recipe: dict[str, Any]
    recipe_as_given: dict[str, Any]
    # Where the dataset lay when it was built. In its file, paths are relative to that; here they are absolute.
    location: str | UnsetType = UNSET
    manifests: dict[str, str] = {}  # the samples' `source` → where that file lay
    sources: dict[str, dict[str, Any]] = {}  # the samples' `source_name` → where it lay, and how it was read
    transform: str | UnsetType = UNSET  # only to say what to name again: it is never run from here
    layout: Layout
    counts: dict[str, Any]
    tables: dict[str, str]  # the file of each of its lists
    total_bytes: int = field(default=0, name="bytes")  # of all its files
    inline_files: dict[str, FileInfo] | UnsetType = field(default=UNSET, name="files")  # only for `upgrade`

    @property
    def name(self) -> str:
        return f"versions/{self.fingerprint}.json"

    @property
    def size(self) -> int:
        return self.total_bytes or sum(info.bytes for info in (self.inline_files or {}).values())

    @property
    def counts_of_samples(self) -> dict[str, Any]:
        """Its counts, without the two that may quote a row which is no sample."""
        return {**self.counts, "in_validation_example": None, "unused_fields": {}}

    def base(self, folder: Folder) -> str:
        """Return the folder that its relative paths start from."""
        return self.location if self.location and os.path.isabs(self.location) else folder.base

    def with_paths(self, change: Callable[[str], str]) -> "Version":
        """Return the version with each path passed through `change`: of its manifests, its recipe and its model."""
        name, base = self.model.name, self.model.base
        return replace(
            self,
            model=replace(self.model, name=name and change(name), base=change(base) if base else base),
            recipe=with_paths_changed(self.recipe, data=change, checkpoint=change),
            recipe_as_given=with_paths_changed(self.recipe_as_given, data=change, checkpoint=change),
            transform=change(self.transform) if self.transform else UNSET,
            manifests={name: change(path) for name, path in self.manifests.items()},
            sources={name: source | {"path": change(source["path"])} for name, source in self.sources.items()},
        )

    def with_short_names(self, paths: PublishedPaths) -> "Version":
        """Return the version with the names that its index gives its manifests and its sources."""

        def renamed(recipe: dict[str, Any]) -> dict[str, Any]:
            named = [source | {"name": paths.source(source["name"])} for source in recipe.get("sources", ())]
            return recipe | {"sources": named}

        counts = self.counts | {
            "sources": {paths.source(name): own for name, own in self.counts.get("sources", {}).items()},
            "most_repeated": [
                each | {"first": paths.place(each["first"]), "second": paths.place(each["second"])}
                for each in self.counts.get("most_repeated", ())
            ],
            "in_validation_example": with_texts(self.counts.get("in_validation_example"), paths.in_message),
        }
        return replace(
            self,
            recipe=renamed(self.recipe),
            recipe_as_given=renamed(self.recipe_as_given),
            manifests={paths.manifest(name): path for name, path in self.manifests.items()},
            sources={paths.source(name): source for name, source in self.sources.items()},
            counts=counts,
        )

    def as_stored(self) -> "Version":
        assert self.format_version == FORMAT and self.location is not UNSET
        return replace(self.with_paths(partial(relative_path, base=self.location)), location=UNSET)

    def encode(self) -> bytes:
        blank = msgspec.json.format(msgspec.json.encode(replace(self.as_stored(), checksum=_BLANK.decode())))
        return blank.replace(_BLANK, checksum(blank + b"\n").encode(), 1) + b"\n"


def _paths_key(stored: Version) -> str:
    return key_of(stored.model.name, stored.recipe_as_given, stored.manifests).hex()


def _with_absolute_paths(folder: Folder, stored: Version) -> Version:
    """The paths start from the folder, unless its work/ says that it was built elsewhere, and has been moved."""
    location = storable(folder.base)
    with suppress(OSError, msgspec.DecodeError):
        origins = msgspec.json.decode(folder.read(ORIGIN_FILE), type=dict[str, str])
        location = origins.get(_paths_key(stored), location)
    return replace(stored.with_paths(partial(resolved_path, base=location)), location=location)


def read_version_file(folder: Folder, name: str) -> Version:
    """Return a version. Raises `UnknownName` if it needs a later mmprep, and `DatasetError` if it is damaged."""
    path, data = folder.path(name), folder.read(name)
    fix = "Open another version from versions/, or build the dataset again."
    try:
        stated = msgspec.json.decode(data, type=dict)
        if stated.get("format") != "mmprep":
            raise DatasetError(f"{path} does not describe an mmprep dataset. {fix}")
        if stated["format_version"] > FORMAT:
            raise UnknownName(
                f"{path} has format version {stated['format_version']}, and this mmprep reads up to "
                f"{FORMAT}. Upgrade mmprep."
            )
        if checksum(data.replace(stated["checksum"].encode(), _BLANK, 1)) != stated["checksum"]:
            raise DatasetError(f"{path} is damaged or was edited: its checksum is wrong. {fix}")
        refuse_unknown(path, stated.get("requires", ()))  # What is unknown may have changed the other keys.
        version = msgspec.convert(stated, Version)
        refuse_unknown(path, requirements_of(version.layout))
    except (msgspec.DecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise DatasetError(f"{path} is damaged ({error}). {fix}") from error
    if not all(FILE_NAME.fullmatch(file) for file in (*(version.inline_files or ()), *version.tables.values())):
        raise DatasetError(f"{path} names files outside the dataset. {fix}")
    return _with_absolute_paths(folder, version) if version.format_version == FORMAT else version


def version_files(folder: Folder) -> list[str]:
    return [name for name in folder.files_in("versions") if re.fullmatch(r"versions/[0-9a-f]{32}\.json", name)]


def all_versions(folder: Folder, current: Version) -> tuple[list[Version], list[str]]:
    """Return the versions, the current one first and then by age, and the files of those that are damaged."""
    earlier, damaged = [], []
    for name in version_files(folder):
        try:
            if name != current.name:
                earlier.append(read_version_file(folder, name))
        except UnknownName:
            raise
        except DatasetError:
            damaged.append(name)
    return [current, *sorted(earlier, key=lambda version: -version.published_at)], damaged


def fingerprint_in(name: str) -> str:
    return name.removeprefix("versions/").removesuffix(".json")


def load_version(folder: Folder, fingerprint: str | None = None) -> Version:
    """Return the current version, or the one whose fingerprint starts with `fingerprint`."""
    if fingerprint is None:
        try:
            return read_version_file(folder, CURRENT)
        except (FileNotFoundError, NotADirectoryError):
            if folder.location.endswith(CURRENT):
                raise DatasetError(f"{folder.location}: name the dataset's folder, not this file.") from None
            fix = "Build the dataset with: mmprep pack MANIFEST --out DIR"
            if folder.exists(REJECTS_FILE):
                fix = f"The last build published nothing; its rejects are in {folder.path(REJECTS_FILE)}"
            raise DatasetError(f"{folder.path(CURRENT)} does not exist. {fix}") from None
    names = version_files(folder)
    found = [
        name for name in names if _FINGERPRINT.fullmatch(fingerprint) and name.startswith(f"versions/{fingerprint}")
    ]
    if len(found) != 1:
        kept = ", ".join(map(fingerprint_in, names[-5:])) or "none"
        raise DatasetError(
            f"{folder.location} has no single version {fingerprint!r}; `mmprep gc` or `erase` may have removed it. "
            f"Its latest versions: {kept}."
        )
    return read_version_file(folder, found[0])


def publish(folder: Folder, version: Version, *, is_current: bool = True) -> None:
    data = version.encode()
    folder.write(version.name, data)
    if is_current:
        folder.write(ORIGIN_FILE, msgspec.json.encode({_paths_key(version.as_stored()): version.location}))
        folder.commit(data)
