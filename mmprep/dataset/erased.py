"""A folder remembers what `mmprep erase` has removed, so that no later build brings it back. It keeps only hashes."""

import msgspec
from msgspec import Struct

from mmprep.common.hashing import key_of
from mmprep.dataset.folder import Folder
from mmprep.errors import DatasetError

ERASED_FILE = "erased.json"


def name_hash(name: str) -> str:
    return key_of(name.encode(errors="backslashreplace")).hex()


class Erased(Struct, frozen=True):
    rows: frozenset[int] = frozenset()  # as the column `row_hash` has them
    ids: frozenset[str] = frozenset()  # the `name_hash` of rows' own ids
    contents: frozenset[str] = frozenset()  # of media files, as the column `contents` has them
    names: frozenset[str] = frozenset()  # the `name_hash` of each WHAT, by which a rerun knows it
    is_finished: bool = True

    @classmethod
    def load(cls, folder: Folder) -> "Erased":
        try:
            return msgspec.json.decode(folder.read(ERASED_FILE), type=cls)
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except msgspec.DecodeError as error:
            raise DatasetError(
                f"{folder.path(ERASED_FILE)} is damaged ({error}), so a build could bring back what was erased. "
                "Restore it, or delete it and erase those rows again."
            ) from None

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self, order="deterministic")) + b"\n"

    def save(self, folder: Folder) -> None:
        folder.write(ERASED_FILE, self.encode())
