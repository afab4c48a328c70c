"""In a WebDataset shard, the members that share a name are one row."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

import numpy as np
import xxhash

from mmprep.codes import Reason
from mmprep.common.hashing import key_of
from mmprep.common.json_values import dumps
from mmprep.errors import RowError, UsageError
from mmprep.io import locations
from mmprep.io.containers.archive_index import Index, index_table
from mmprep.io.containers.archive_members import check_readable
from mmprep.io.containers.archives import archive_at, check_unchanged, is_tar
from mmprep.io.types import Archive, ArchiveMember, Storage
from mmprep.rows import records
from mmprep.rows.records import ArchiveRecord, BrokenRecord, Record
from mmprep.sources.formats.base import SLICE_BYTES, Input, OpenManifest, Slice
from mmprep.sources.formats.webdataset_rows import RowNames, ending_of, is_text, row_of
from mmprep.sources.readings import TextFileRecord, keys_with_lines


@dataclass(frozen=True)
class _ShardRecord(ArchiveRecord, TextFileRecord):
    """A row of a tar has both its media and its text files as members."""


@dataclass
class _Content:
    """A slice holds only addresses. The worker reads the text, and nothing reads the media yet."""

    archive: Archive
    first_line: int
    rows: list[tuple[bytes, list[ArchiveMember]]] = field(default_factory=list)  # each with its name
    text_bytes: int = 0

    def as_slice(self) -> Slice:
        digest = key_of(self.archive.signature, self.first_line, len(self.rows))
        return Slice(len(self.rows), self.text_bytes, digest, self)


class WebDataset(Input):
    suffixes = (".tar",)
    holds_media = True

    def recognises(self, manifest: OpenManifest) -> bool:
        return is_tar(manifest.head)

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        if manifest.container is None:
            raise UsageError(
                f"{manifest.location}: it is a tar archive that is gzipped, piped, or missing on a node of the "
                "cluster, so its media cannot be read in place. Name a plain .tar that every worker can open; "
                "`gzip -d` makes one of a .tar.gz, and there is no need to unpack that."
            )
        archive = archive_at(locations.path_text(manifest.container))
        index, content = Index(index_table(archive)), _Content(archive, 1)
        names = RowNames(lambda: map(index.name, range(index.lost.stop, len(index))))
        for numbers in _members_by_row(index, names):
            members = [index.member(archive, number) for number in numbers]
            content.rows.append((names.of(members[0].name), members))
            content.text_bytes += sum(member.size for member in members if is_text(member.name))
            if len(content.rows) == max_rows or content.text_bytes > SLICE_BYTES:
                yield content.as_slice()
                content = _Content(archive, content.first_line + len(content.rows))
        if content.rows:
            yield content.as_slice()

    def read(self, content: _Content) -> Iterator[Record]:
        with locations.open_location(content.archive.location, content.archive.size) as stream:
            found = [_record(line, *row, stream) for line, row in enumerate(content.rows, content.first_line)]
        check_unchanged(content.archive)
        return iter(found)


def _members_by_row(index: Index, names: RowNames) -> Iterator[list[int]]:
    """Yield each row's members, with the rows in the tar's order.

    `tar` packs a folder in any order, so a row's members need not be neighbours. A member whose header is damaged has
    no name. It is counted to the rows on both sides of it, since either may lack it.
    """
    offsets = np.fromiter(map(index.offset, range(len(index))), np.int64, len(index))
    lost = index.lost
    named = lost.stop + np.argsort(offsets[lost.stop :])
    keys = (xxhash.xxh3_128_digest(names.of(index.name(number))) for number in named.tolist())
    _, firsts, key_of_member = np.unique(np.fromiter(keys, "S16", len(named)), return_index=True, return_inverse=True)
    # A row is known by the place of its first member: the names a b a c give the rows 0 1 0 3.
    row_of_member = firsts[key_of_member]
    by_row = np.argsort(row_of_member, kind="stable")

    lost_of_row: dict[int, int] = {}
    if lost and (not len(named) or (np.diff(row_of_member) < 0).any()):
        raise EOFError(f"the header at byte {offsets[0]:,} is damaged, and any row may lack that member")
    for number, place in zip(lost, np.searchsorted(offsets[named], offsets[: lost.stop]).tolist(), strict=True):
        lost_of_row |= dict.fromkeys(row_of_member[max(place - 1, 0) : place + 1].tolist(), number)

    rows, starts, counts = np.unique(row_of_member[by_row], return_index=True, return_counts=True)
    members = named[by_row]
    for row, start, count in zip(map(int, rows), starts, counts, strict=True):
        yield members[start : start + count].tolist() + ([lost_of_row[row]] if row in lost_of_row else [])


def _record(line: int, row_name: bytes, members: list[ArchiveMember], stream: IO[bytes]) -> Record:
    try:
        _check_members(row_name, members)
        texts = {member.name: _text(member, stream) for member in members if is_text(member.name)}
        values, by_name = row_of(row_name, members, texts)
        keys = keys_with_lines(values, [text.strip() for name, text in texts.items() if not name.endswith(b".json")])
        return _ShardRecord(line, dumps(values), keys=keys, members=by_name)
    except RowError as error:
        names = [locations.path_text(member.name) for member in members[:100] if member.name]
        return BrokenRecord(line, dumps({"members": names}), error)


def _check_members(row_name: bytes, members: list[ArchiveMember]) -> None:
    name = locations.path_text(members[0].name)
    if members[-1].storage == Storage.LOST:
        raise RowError(
            Reason.MEDIA_DAMAGED,
            f"the header at byte {members[-1].offset:,} of the tar is damaged, and its member may belong with {name}. "
            "Copy the shard again.",
        )
    if len({ending_of(member.name, row_name) for member in members}) < len(members):
        raise RowError(
            Reason.MEDIA_AMBIGUOUS,
            f"the tar holds {name}, or another member of its row, twice. Give each row of a shard a name of its own.",
        )
    if sum(member.size for member in members if is_text(member.name)) > records.MAX_ROW_CHARACTERS:
        raise RowError(
            Reason.ROW_TOO_LARGE, f"the text with {name} is over {records.MAX_ROW_CHARACTERS >> 20} MiB. Shorten it."
        )


def _text(member: ArchiveMember, stream: IO[bytes]) -> str:
    name = locations.path_text(member.name)
    try:
        check_readable(member)
        stream.seek(member.offset)
        return stream.read(member.size).decode("utf-8-sig")
    except RowError as error:
        raise error.within(name) from None
    except UnicodeError:
        raise RowError(Reason.BAD_ENCODING, f"{name} is not UTF-8. Save it as UTF-8.") from None


WEBDATASET = WebDataset()
