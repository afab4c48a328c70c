"""An export goes into an empty folder, and leaves nothing there but itself."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mmprep.dataset.folder import Folder
from mmprep.dataset.reader import Reader, open_folder
from mmprep.errors import UsageError
from mmprep.io.locations import is_local

_UNFINISHED = ".mmprep-export"  # It lets a rerun start again in the folder of an export that was cut off.


@dataclass(frozen=True)
class Exported:
    """`--json` prints these fields."""

    out: str
    fingerprint: str
    samples: int
    files: int
    bytes: int


@contextmanager
def export_folder(reader: Reader, out: str) -> Iterator[Folder]:
    folder = open_folder(out)
    if f"{folder.location}/".startswith(f"{reader.location}/"):
        raise UsageError(f"--out {out} lies within the dataset. Give --out a folder of its own.")
    if (names := folder.top_names()) and _UNFINISHED not in names and folder.all_files():
        raise UsageError(f"{folder.location} is not empty. Give --out a new or empty folder.")
    for name in set(folder.all_files() if names else ()) - {_UNFINISHED}:
        folder.delete(name)
    folder.write(_UNFINISHED, b"")
    yield folder
    for name in folder.all_files("work"):
        folder.delete(name)
    if is_local(folder.location):
        shutil.rmtree(folder.path("work"), ignore_errors=True)
    folder.delete(_UNFINISHED)
