"""Some file systems are shared with other machines, which may delete a file that this one has open."""

import os
import re
from pathlib import Path

# Parallel file systems, such as Lustre, GPFS and CephFS, keep a deleted file for those who have it open.
_FORGETFUL = re.compile(r"nfs4?|cifs|smb3|smbfs|9p|fuse(\..*)?")
_MOUNTS = Path("/proc/self/mounts")


def is_on_network(path: str) -> bool:
    """Say whether a path lies on such a file system. Only Linux tells."""
    try:
        lines = _MOUNTS.read_text(encoding="utf-8", errors="surrogateescape").splitlines()
    except OSError:
        return False
    kinds = {place.replace("\\040", " "): kind for _, place, kind, *_ in map(str.split, lines)}
    real = Path(os.path.realpath(path))
    kind = next((kinds[str(folder)] for folder in (real, *real.parents) if str(folder) in kinds), "")
    return bool(_FORGETFUL.fullmatch(kind))
