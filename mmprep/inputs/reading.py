"""A manifest is opened, and handed to the input that recognises it."""

import gzip
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from mmprep import locations
from mmprep.inputs import listing
from mmprep.inputs.base import OpenManifest, Slice
from mmprep.inputs.records import Record
from mmprep.inputs.registry import INPUTS
from mmprep.inputs.watching import open_watched, reading_errors

SLICE_ROWS = 4096
_GZIP_SIGNATURE = b"\x1f\x8b"
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class ManifestSlice:
    """This is a slice, with the manifest that it is of and the input that reads it."""

    manifest: str
    input_name: str
    slice: Slice
    container: bytes | None  # See `OpenManifest`.

    def records(self) -> Iterator[Record]:
        return islice(INPUTS[self.input_name].read(self.slice.content), self.slice.rows)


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
            name = next(name for name in INPUTS if INPUTS[name].recognises(manifest))
            if INPUTS[name].holds_media and workers_see_it and not is_gzipped:
                manifest = replace(manifest, container=_container(location))
            for piece in INPUTS[name].slices(manifest, max_rows):
                check_unchanged()  # The caller may stop at this slice.
                yield ManifestSlice(location, name, piece, manifest.container)


def _slices_of_folder(location: str, max_rows: int) -> Iterator[ManifestSlice]:
    folder = OpenManifest(location, io.BytesIO(), b"", is_folder=True)
    name = next(name for name in INPUTS if INPUTS[name].recognises(folder))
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
