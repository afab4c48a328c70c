"""A text manifest is read with bookmarks, so that another process can start in its middle."""

import io
import json
from collections import deque

from mmprep.sources.formats.base import Bookmark, OpenManifest, Place

MARK_CHARACTERS = 1 << 14  # between two bookmarks, since each takes as long as many short rows do


class MarkedText:
    """The reader of `stream` calls `mark` now and then. A position includes the decoder's state, for any encoding."""

    def __init__(self, manifest: OpenManifest, *, newline: str | None = None) -> None:
        encoding = json.detect_encoding(manifest.head)
        # Bytes that are not text become lone surrogates, which reject their own row only.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        self.stream = io.TextIOWrapper(manifest.stream, encoding, errors, newline=newline)
        self._wants_places = manifest.wants_places
        self._bookmarks: deque[Bookmark] = deque()

    def position(self) -> str:
        """Return where the stream stands, if anybody will ask. A pipe could not say."""
        return str(self.stream.tell()) if self._wants_places else ""

    def mark(self, bookmark: Bookmark) -> None:
        if self._wants_places:
            self._bookmarks.append(bookmark)

    def place_of(self, line: int) -> Place | None:
        """Return the place of a line that has been read. The lines must be asked for in order."""
        while len(self._bookmarks) > 1 and self._bookmarks[1].number < line:
            self._bookmarks.popleft()
        return Place(self._bookmarks[0], line) if self._wants_places else None

    def go_to(self, bookmark: Bookmark) -> None:
        self.stream.seek(int(bookmark.position))
        self.stream.read(bookmark.skip)
