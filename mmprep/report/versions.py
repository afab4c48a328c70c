"""The versions that a dataset keeps are listed here."""

from collections import Counter
from typing import Any

from mmprep.errors import DatasetError, UnknownName
from mmprep.store.folder import Folder
from mmprep.store.version import Version, load_version, read_version_file, version_files


def kept_versions(folder: Folder) -> tuple[list[Version], list[str]]:
    """Return the versions, the current one first and then by age, and the files of those that are damaged."""
    current, earlier, damaged = load_version(folder), [], []
    for name in version_files(folder):
        try:
            if name != current.name:
                earlier.append(read_version_file(folder, name))
        except UnknownName:
            raise
        except DatasetError:
            damaged.append(name)
    return [current, *sorted(earlier, key=lambda version: -version.published_at)], damaged


def list_versions(folder: Folder) -> dict[str, Any]:
    """Return what `mmprep versions --json` prints."""
    versions, damaged = kept_versions(folder)
    users = Counter(name for version in versions for name in version.files)
    rows = [
        {
            "fingerprint": version.fingerprint,
            "current": version is versions[0],
            "published_at": version.published_at,
            "model": version.model.name,
            **{key: version.counts[key] for key in ("rows", "samples", "rejected", "packs")},
            "tokens": version.counts["tokens"]["total"],
            "bytes": version.size,
            "own_bytes": sum(info.bytes for name, info in version.files.items() if users[name] == 1),
        }
        for version in versions
    ]
    return {"path": folder.location, "versions": rows, "damaged": damaged}


def version_before(folder: Folder, version: Version) -> str:
    """Return the fingerprint of the version that the current one replaced, or else of the newest other one."""
    others = [each.fingerprint for each in kept_versions(folder)[0] if each.fingerprint != version.fingerprint]
    if not others:
        raise DatasetError(f"{folder.location} has only one version. A build that changes something adds another.")
    return version.replaces if version.replaces in others else others[0]
