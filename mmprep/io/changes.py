"""What is read from a file counts only if the file is still the one that was located and hashed.

Results are cached by a file's hash. Without this check, a file that is replaced during a build would leave its new
pixels, or its failure, under the hash of its old content, for every later build and for every copy of the old file.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from mmprep.errors import RowError
from mmprep.io import locations
from mmprep.io.content import content_id, is_copied
from mmprep.io.media_files import changed, described_again
from mmprep.io.retry import PERMANENT_REASONS
from mmprep.io.types import MediaFile

T = TypeVar("T")

_ATTEMPTS = 3


class Watch:
    """This reads from some files, and checks after each read that they have not changed."""

    def __init__(self, files: Sequence[MediaFile]) -> None:
        self._files = [file for file in files if not is_copied(file)]

    def read(self, action: Callable[[], T], *, restart: Callable[[], None] = lambda: None) -> T:
        """Return what `action` gives, or raise what it raises, provided that it has read the files' known content.

        If a file was only touched, or written again with the same bytes, `restart` and then `action` are run again.
        """
        # An object that is replaced and put back has its old ETag again, so its failure must show twice.
        trusts_failure = not any(map(_is_object, self._files))
        for _ in range(_ATTEMPTS):
            try:
                result = action()
            except Exception as error:
                is_permanent = isinstance(error, RowError) and error.reason in PERMANENT_REASONS
                if self._are_untouched() and (trusts_failure or not is_permanent):
                    raise
                trusts_failure = True
            else:
                if self._are_untouched():
                    return result
            restart()
        raise changed()

    def _are_untouched(self) -> bool:
        """Say whether every file has its last signature, and note the new ones. Raise if a file has other content."""
        are_untouched = True
        for number, file in enumerate(self._files):
            if file.is_inline:
                continue
            try:
                now = described_again(file)
                if now.signature != file.signature:
                    if now.size != file.size or content_id(now) != file.content:
                        raise changed()
                    self._files[number], are_untouched = replace(now, content=file.content), False
            except (FileNotFoundError, NotADirectoryError, RowError):
                raise changed() from None
        return are_untouched


def _is_object(file: MediaFile) -> bool:
    return not file.is_inline and not locations.is_local(file.location)
