"""A part of the index describes the samples of one split that share a token shard. Every part is written here.

So this is also where a dataset is kept free of absolute paths, and of the secrets in URLs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pyarrow as pa
from msgspec import Struct

from mmprep.common.hashing import key_of
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.fingerprint import summed, table_digest
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import MEDIA, PACKS, REJECTS, SAMPLES, FileInfo, tensors_in, with_column, write_index
from mmprep.dataset.paths import PublishedPaths, changed_texts
from mmprep.io.secrets import redacted, without_secrets

_SAMPLE_CONTENT = ["id", "line", "part", "group", "extras", "details", "length", "pack", "token_start", "media"]


@dataclass(frozen=True)
class Part:
    split: str
    samples: pa.Table
    packs: pa.Table
    media: pa.Table


class PartEntry(Struct, frozen=True):
    """A row of `PART_LIST`."""

    split: str
    samples: str
    packs: str
    media: str
    sample_count: int
    pack_count: int
    media_count: int
    digest: str


class RejectsEntry(Struct, frozen=True):
    """A row of `REJECT_LIST`."""

    rejects: str
    digest: str


class PartWriter:
    """This writes parts, and collects their `files`.

    `has_stable_bytes` is that of the dataset's codec. Without it an encoder's bytes may differ between machines, so an
    item counts in a digest by its key, which stands for its source's content, its plan and the store.
    """

    def __init__(self, folder: Folder, paths: PublishedPaths, *, has_stable_bytes: bool) -> None:
        self._folder, self._paths, self._has_stable_bytes = folder, paths, has_stable_bytes
        self.files: dict[str, FileInfo] = {}

    def write(self, part: Part) -> PartEntry:
        part = self._publishable(part)
        return PartEntry(
            split=part.split,
            samples=write_index(self._folder, "samples", part.samples, self.files),
            packs=write_index(self._folder, "packs", part.packs, self.files),
            media=write_index(self._folder, "media", part.media, self.files),
            sample_count=len(part.samples),
            pack_count=len(part.packs),
            media_count=len(part.media),
            digest=self._digest(part),
        )

    def write_rejects(self, rejects: pa.Table) -> RejectsEntry:
        paths = self._paths
        rejects = _changed(
            _as(REJECTS, rejects), "/", source=paths.manifest, message=paths.in_message, row=paths.in_row
        )
        rejects = _changed(rejects, "://", id=without_secrets, message=redacted, row=redacted)
        rows = zip(*rejects.select(["id", "line", "part", "reason"]).to_pydict().values(), strict=True)
        digest = summed(key_of(*row).hex() for row in rows)
        return RejectsEntry(write_index(self._folder, "rejects", rejects, self.files), digest)

    def _publishable(self, part: Part) -> Part:
        paths = self._paths
        samples = _changed(
            _as(SAMPLES, part.samples),
            "/",
            source=paths.manifest,
            source_name=paths.source,
            group=paths.group,
            warnings=paths.in_message,
        )
        samples = _changed(samples, "://", id=without_secrets, extras=without_secrets, warnings=redacted)
        media = _changed(_as(MEDIA, part.media), "/", path=paths.path)
        return replace(part, samples=samples, packs=_as(PACKS, part.packs), media=media)

    def _digest(self, part: Part) -> str:
        """A token shard is named by its content, so its name stands for the tokens."""
        stored = tensors_in(part.media).select(["name", "tensor", "encoding"])
        codecs = (CODECS[name] for name in stored["encoding"].unique().to_pylist())
        is_stable = self._has_stable_bytes and all(codec.has_stable_bytes for codec in codecs)
        tables = (
            part.samples.select(_SAMPLE_CONTENT),
            part.packs.select(["shard"]),
            part.media.select(["plan"]),
            stored if is_stable else part.media.select(["key"]),
        )
        return key_of(part.split, list(map(table_digest, tables))).hex()


def _as(schema: pa.Schema, table: pa.Table) -> pa.Table:
    return table.select(schema.names).cast(schema)


def _changed(table: pa.Table, holding: str, **changes: Callable[[str], str]) -> pa.Table:
    for name, change in changes.items():
        table = with_column(table, name, changed_texts(table[name], change, holding=holding))
    return table
