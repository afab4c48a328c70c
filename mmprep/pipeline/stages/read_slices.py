"""Manifests are cut into slices by workers where that can be done, and not at all while they stay unchanged.

A worker cuts a plain UTF-8 file, and gives the driver only each slice's place and digest. The driver streams any
other manifest, and its slices carry their content. Either way the slices are remembered under the manifest's
signature.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec

from mmprep.common.hashing import key_of
from mmprep.errors import MmprepError
from mmprep.executors.base import Job
from mmprep.io.locations import is_local, path_bytes
from mmprep.io.signatures import Signature, signature_if_file, wait_for_next_tick
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import ALGORITHMS, Context
from mmprep.sources.formats.base import SLICE_BYTES, Place, Slice, manifest_changed
from mmprep.sources.formats.registry import INPUTS
from mmprep.sources.reading import ManifestSlice, SliceLost, placed_slices, slices_of

_SIGNATURES_AT_ONCE = 16  # Each is a request, in object storage.


class _Outline(msgspec.Struct, frozen=True, array_like=True):
    """This is a slice without its content."""

    rows: int
    nbytes: int
    digest: bytes
    place: Place | None
    reader_bytes: int

    @classmethod
    def of(cls, piece: Slice) -> "_Outline":
        return cls(piece.rows, piece.nbytes, piece.digest, piece.place, piece.reader_bytes)


class _Cut(msgspec.Struct, frozen=True, array_like=True):
    """This is what is remembered of a manifest."""

    input_name: str
    container: bytes | None
    surroundings: bytes
    slices: list[_Outline]

    def holds_here(self, manifest: str) -> bool:
        """Say whether the driver, now, finds around the manifest what was found when it was cut."""
        return self.input_name in INPUTS and self.surroundings == INPUTS[self.input_name].surroundings(manifest)


class Slicer:
    """This gives the slices of one build's manifests. A build that is not `is_whole` stops early, and streams them."""

    def __init__(self, context: Context, manifests: list[str], max_rows: int, *, is_whole: bool) -> None:
        self._context, self._max_rows, self._is_whole = context, max_rows, is_whole
        self._signatures = _signatures_of([manifest for manifest in manifests if is_whole or is_local(manifest)])
        self._unseen: set[str] = set()  # the manifests that some node of the cluster lacks
        self._unshared: set[str] = set()  # those that some node lacks, or has only a copy of
        self._cuts: dict[str, _Cut] = {}
        self._streamed_cuts: dict[str, _Cut] = {}  # for the next build only
        self._opened: set[str] = set()  # the manifests that this build has read, or tried to
        self._stream: tuple[str, Iterator[ManifestSlice]] | None = None  # See `readable`.

    def cut(self) -> None:
        """Recall the slices of the unchanged manifests, and have the workers cut the others."""
        if self._context.executor.is_distributed:
            self._compare_with_nodes()
        if self._is_whole:
            self._cuts = self._recalled()
            changed = [manifest for manifest in self._signatures if manifest not in self._cuts]
            self._opened.update(changed)
            wait_for_next_tick(self._signatures[manifest] for manifest in changed)
            self._cut_in_workers([manifest for manifest in changed if manifest not in self._unshared])

    def slices(self, manifest: str, max_rows: int) -> Iterator[ManifestSlice]:
        """Yield a manifest's slices. One that is to be parsed must go through `readable`."""
        cut = self._cuts.get(manifest)
        if cut is None:
            yield from self._streamed(manifest, max_rows)
            return
        for each in cut.slices:
            piece = Slice(each.rows, each.nbytes, each.digest, None, each.place, each.reader_bytes)
            file = self._signatures[manifest] if each.place else None
            yield ManifestSlice(manifest, cut.input_name, piece, cut.container, file)

    def readable(self, piece: ManifestSlice) -> ManifestSlice:
        """Return the slice as a worker can read it, or raise `SliceLost`.

        A remembered slice that has no place gets its content by streaming its manifest as far as that slice.
        """
        manifest = piece.manifest
        if piece.slice.content is not None:
            return piece
        self._opened.add(manifest)
        if piece.file is not None:
            return piece
        if self._stream is None or self._stream[0] != manifest:
            self._stream = manifest, slices_of(manifest, self._max_rows, workers_see_it=manifest not in self._unseen)
        for found in self._stream[1]:
            if (found.slice.digest, found.container) == (piece.slice.digest, piece.container):
                return found
        raise SliceLost

    def stream_instead(self, manifests: set[str]) -> None:
        """Stream these from now on. The driver holds such a file open, so a rename over it does no harm."""
        self._check_unchanged(_signatures_of(sorted(manifests)))
        self._opened |= manifests & self._signatures.keys()
        self._stream = None
        for manifest in manifests:
            self._cuts.pop(manifest, None)

    def finish(self) -> None:
        """Raise if a manifest was written to. Remember the slices of each whose signature has stayed the same."""
        self._stream = None
        now = _signatures_of(sorted(self._opened))
        self._check_unchanged(now)
        found = self._cuts | self._streamed_cuts
        cuts = {
            self._key(manifest): found[manifest]
            for manifest, signature in self._signatures.items()
            if manifest in found and signature.is_reliable
            if manifest not in self._opened or now.get(manifest) == signature
        }
        if cuts:
            self._context.cache.save(Namespace.SLICES, cuts)

    def _check_unchanged(self, now: dict[str, Signature]) -> None:
        """The rows that were read are of one state of the file, but a writer may have been only halfway then."""
        for manifest, signature in now.items():
            if manifest in self._signatures and self._signatures[manifest].was_written_to(signature):
                raise manifest_changed(manifest)

    def _compare_with_nodes(self) -> None:
        here = {manifest: signature for manifest, signature in self._signatures.items() if is_local(manifest)}
        nodes = self._context.executor.on_every_node(
            _signatures_of, [signature.location for signature in here.values()]
        )
        for manifest, signature in here.items():
            for there in ((node or {}).get(signature.location) for node in nodes.values()):
                if there != signature:
                    self._unshared.add(manifest)
                if there is None or not there.has_content_of(signature):
                    self._unseen.add(manifest)

    def _key(self, manifest: str) -> str:
        sizes, on_nodes = (self._max_rows, SLICE_BYTES), (manifest in self._unseen, manifest in self._unshared)
        return key_of(
            ALGORITHMS["read"], list(INPUTS), sizes, path_bytes(manifest), self._signatures[manifest], on_nodes
        ).hex()

    def _recalled(self) -> dict[str, _Cut]:
        known = self._context.cache.load(Namespace.SLICES, dict[str, _Cut]) or {}
        cuts = {manifest: known[key] for manifest in self._signatures if (key := self._key(manifest)) in known}
        return {manifest: cut for manifest, cut in cuts.items() if cut.holds_here(manifest)}

    def _cut_in_workers(self, manifests: list[str]) -> None:
        jobs = (Job(_cut, (name, self._signatures[name], self._max_rows), label=name) for name in manifests)
        for job, cut in self._context.executor.run(jobs):
            if isinstance(cut, _Cut) and cut.holds_here(job.label):
                self._cuts[job.label] = cut

    def _streamed(self, manifest: str, max_rows: int) -> Iterator[ManifestSlice]:
        cut = None
        for piece in slices_of(manifest, max_rows, workers_see_it=manifest not in self._unseen):
            if self._is_whole and manifest in self._signatures and INPUTS[piece.input_name].is_remembered:
                name = piece.input_name
                cut = cut or _Cut(name, piece.container, INPUTS[name].surroundings(manifest), [])
                cut.slices.append(_Outline.of(piece.slice))
            yield piece
        if cut is not None:
            self._streamed_cuts[manifest] = cut


def _signatures_of(manifests: list[str]) -> dict[str, Signature]:
    with ThreadPoolExecutor(_SIGNATURES_AT_ONCE) as threads:
        return {
            name: signature
            for name, signature in zip(manifests, threads.map(signature_if_file, manifests), strict=True)
            if signature
        }


def _cut(manifest: str, signature: Signature, max_rows: int) -> _Cut | None:
    """This runs in a worker. It leaves any fault to the driver, which may have credentials that a node lacks."""
    try:
        found = placed_slices(manifest, signature, max_rows)
    except MmprepError:
        return None
    if found is None:
        return None
    name, slices = found
    return _Cut(name, None, INPUTS[name].surroundings(manifest), list(map(_Outline.of, slices)))
