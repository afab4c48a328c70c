"""A version is described by versions/FINGERPRINT.json, and the current one also by dataset.json.

It lists the task, the family and the codecs that its reader must know, and a reader refuses what it does not know.
"""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from mmprep.common.hashing import checksum
from mmprep.common.registry import Registry
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.folder import CURRENT, REJECTS_FILE, Folder
from mmprep.dataset.index import FileInfo
from mmprep.errors import DatasetError, UnknownName
from mmprep.models.registry import FAMILIES
from mmprep.tasks.registry import TASKS

FORMAT = 2
_REGISTRIES: dict[str, Registry[Any]] = {registry.noun: registry for registry in (TASKS, FAMILIES, CODECS)}


def requirements_of(*, task: str, family: str, codecs: Iterable[str] = ()) -> list[str]:
    """Return what a reader must know, each as "kind:name"."""
    return [f"task:{task}", f"family:{family}", *(f"codec:{name}" for name in sorted(codecs))]


def refuse_unknown(path: str, requires: Iterable[str]) -> None:
    """Raise `UnknownName` unless this mmprep knows all that the version file at `path` requires."""
    for requirement in requires:
        kind, _, name = requirement.partition(":")
        registry = _REGISTRIES.get(kind)
        if registry is None or name not in registry:
            fix = "Upgrade mmprep." if registry is None else registry.fix
            raise UnknownName(f"{path} needs the {kind} {name!r}, which this mmprep does not know. {fix}")


SPLITS = ("train", "validation")
_FINGERPRINT = re.compile(r"[0-9a-f]{4,32}")
_FILE_NAME = re.compile(r"(media|packs|index|tokenizer)/[a-z0-9-]+\.(safetensors|arrow|json)")
_BLANK = b"0" * 32


class Layout(Struct, frozen=True):
    """What the loader needs to turn stored samples into a batch."""

    task: str
    kind: str  # "packed" or "padded"
    seq_len: int
    align: int
    pad_token_id: int
    family: dict[str, Any]
    focus_pool: str | None = None  # set where samples have chunks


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
    requires: list[str] | UnsetType = UNSET  # what a reader must know; format 1 leaves it out
    checksum: str = _BLANK.decode()  # of this file, with zeros here
    fingerprint: str
    published_at: float  # seconds since 1970
    replaces: str | UnsetType = UNSET  # the fingerprint that was current before; the first release left it out
    inputs: str  # a hash of everything that the files were made from
    model: Model
    recipe: dict[str, Any]
    recipe_as_given: dict[str, Any]
    location: str | UnsetType = UNSET  # where the dataset lay, so that the paths here can follow a copy of its project
    manifests: dict[str, str] = {}  # the samples' `source` → where that file lay
    sources: dict[str, dict[str, Any]] = {}  # the samples' `source_name` → where it lay, and how it was read
    transform: str | UnsetType = UNSET  # only to say what to name again: it is never run from here
    layout: Layout
    counts: dict[str, Any]
    tables: dict[str, str]  # "media", "rejects", "samples/<split>" and "packs/<split>" → file
    files: dict[str, FileInfo]

    @property
    def name(self) -> str:
        return f"versions/{self.fingerprint}.json"

    @property
    def media_file(self) -> str:
        return self.tables["media"]

    def samples_file(self, split: str) -> str:
        return self.tables[f"samples/{split}"]

    def packs_file(self, split: str) -> str:
        return self.tables[f"packs/{split}"]

    @property
    def size(self) -> int:
        return sum(info.bytes for info in self.files.values())

    def encode(self) -> bytes:
        blank = msgspec.json.format(msgspec.json.encode(msgspec.structs.replace(self, checksum=_BLANK.decode())))
        return blank.replace(_BLANK, checksum(blank + b"\n").encode(), 1) + b"\n"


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
        refuse_unknown(path, requirements_of(task=version.layout.task, family=version.layout.family["name"]))
    except (msgspec.DecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise DatasetError(f"{path} is damaged ({error}). {fix}") from error
    if not all(_FILE_NAME.fullmatch(file) for file in (*version.files, *version.tables.values())):
        raise DatasetError(f"{path} names files outside the dataset. {fix}")
    return version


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
            f"{folder.location} has no single version {fingerprint!r}; `mmprep gc` may have removed it. "
            f"Its latest versions: {kept}."
        )
    return read_version_file(folder, found[0])


def publish(folder: Folder, version: Version) -> None:
    data = version.encode()
    folder.write(version.name, data)
    folder.commit(data)
