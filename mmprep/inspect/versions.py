"""The versions that a dataset keeps are listed here."""

from collections import Counter
from typing import Any

from mmprep.dataset.folder import Folder
from mmprep.dataset.version import Version, all_versions, load_version
from mmprep.errors import DatasetError


def list_versions(folder: Folder) -> dict[str, Any]:
    """Return what `mmprep versions --json` prints."""
    versions, damaged = all_versions(folder, load_version(folder))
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
    others = [each.fingerprint for each in all_versions(folder, version)[0][1:]]
    if not others:
        raise DatasetError(f"{folder.location} has only one version. A build that changes something adds another.")
    return version.replaces if version.replaces in others else others[0]
