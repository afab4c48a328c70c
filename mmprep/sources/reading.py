"""A manifest is opened, and handed to the input that recognises it."""

import gzip
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from mmprep.errors import MmprepError
from mmprep.io import listing, locations
from mmprep.io.signatures import Signature, has_changed_while_open, signature_of, signature_of_open
from mmprep.rows.records import Record
from mmprep.sources.formats.base import OpenManifest, Slice, manifest_changed, reading_errors
from mmprep.sources.formats.registry import INPUTS
from mmprep.sources.formats.text import is_utf8

SLICE_ROWS = 4096
_GZIP_SIGNATURE = b"\x1f\x8b"
_HEAD_BYTES = 4096


class SliceLost(Exception):
    """A slice is not found again at its place: the file has changed, or this process cannot read it."""


@dataclass(frozen=True)
class ManifestSlice:
    """This is a slice, with the manifest that it is of and the input that reads it."""

    manifest: str
    input_name: str
    slice: Slice
    container: bytes | None  # See `OpenManifest`.
    file: Signature | None = None  # If it is set, the slice has no content, and is read at its place in this file.

    def records(self) -> Iterator[Record]:
        content = self.slice.content if self.file is None else self._content_in(self.file)
        return islice(INPUTS[self.input_name].read(content), self.slice.rows)

    def _content_in(self, file: Signature) -> Any:
        """Cut the slice again. Its digest is a hash of its rows, so no other rows can pass for them."""
        assert self.slice.place is not None
        try:
            stream = locations.open_location(file.location, file.size)
            with stream:
                manifest = OpenManifest(self.manifest, stream, stream.peek(_HEAD_BYTES), start=self.slice.place)
                found = next(INPUTS[self.input_name].slices(manifest, self.slice.rows), None)
        except (OSError, UnicodeError, MmprepError) as error:
            raise SliceLost from error
        if found is None or found.digest != self.slice.digest:
            raise SliceLost
        return found.content


def slices_of(location: str, max_rows: int = SLICE_ROWS, *, workers_see_it: bool = True) -> Iterator[ManifestSlice]:
    """Yield a manifest's slices, as it is streamed. All are of one state of the file, or else this raises."""
    with reading_errors(location):
        if listing.kind_at(location) == "folder":
            yield from _slices_of_folder(location, max_rows)
            return
        with open_watched(location) as (file, check_unchanged):
            is_gzipped = file.peek(2).startswith(_GZIP_SIGNATURE)
            stream = io.BufferedReader(gzip.GzipFile(fileobj=file)) if is_gzipped else file
            manifest = OpenManifest(location, stream, stream.peek(_HEAD_BYTES))
            name = _input_of(manifest)
            if INPUTS[name].holds_media and workers_see_it and not is_gzipped:
                manifest = replace(manifest, container=_container(location))
            for piece in INPUTS[name].slices(manifest, max_rows):
                check_unchanged()  # The caller may stop at this slice.
                yield ManifestSlice(location, name, replace(piece, place=None), manifest.container)


def placed_slices(location: str, file: Signature, max_rows: int) -> tuple[str, list[Slice]] | None:
    """Return a UTF-8 file's input, and its slices with places and no content. None says that it must be streamed."""
    with reading_errors(location), open_watched(file.location) as (stream, _):
        manifest = OpenManifest(location, stream, stream.peek(_HEAD_BYTES))
        if manifest.head.startswith(_GZIP_SIGNATURE) or not is_utf8(manifest):
            return None
        if not INPUTS[name := _input_of(manifest)].gives_places:
            return None
        return name, [replace(piece, content=None) for piece in INPUTS[name].slices(manifest, max_rows)]


def _input_of(manifest: OpenManifest) -> str:
    return next(name for name in INPUTS if INPUTS[name].recognises(manifest))


def _slices_of_folder(location: str, max_rows: int) -> Iterator[ManifestSlice]:
    folder = OpenManifest(location, io.BytesIO(), b"", is_folder=True)
    name = _input_of(folder)
    return (ManifestSlice(location, name, piece, None) for piece in INPUTS[name].slices(folder, max_rows))


def _container(location: str) -> bytes | None:
    """Return the name by which another process opens this manifest. A pipe or a deleted file has none."""
    if not locations.is_local(location):
        return os.fsencode(location)
    path = os.path.realpath(location)
    return os.fsencode(path) if os.path.isfile(path) else None


def read_records(location: str) -> Iterator[Record]:
    """Yield every row of a manifest, in this process."""
    for piece in slices_of(location):
        yield from piece.records()


@contextmanager
def open_watched(location: str) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Yield the open file, and a function that raises if it has changed since. The block's end checks that too."""
    before = None if locations.is_local(location) else signature_of(location)
    with locations.open_location(location, before.size if before else None) as file, ExitStack() as stack:
        watched = file
        if before is None and stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # A pipe is always being written to.
            watched = stack.enter_context(open(os.dup(file.fileno()), "rb"))  # A reader may close `file` at its end.
            before = signature_of_open(location, watched)

        def check_unchanged() -> None:
            if before is not None and has_changed_while_open(before, watched):
                raise manifest_changed(location)

        try:
            yield file, check_unchanged
        except Exception:
            check_unchanged()  # A change explains any fault that the reader has found.
            raise
        check_unchanged()
