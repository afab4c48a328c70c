"""Rows are marked as left out: those that `rows.exclude` lists, and those beyond their source's `fraction`.

An entry that nearly names a row stops the build, which would otherwise train on that row. An entry whose row has
left the manifest is harmless. It differs from its neighbours in its number, so another number is never taken for a
slip.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmprep.codes import LeftOut
from mmprep.common.arrays import to_numpy
from mmprep.common.hashing import key_of
from mmprep.dataset.folder import Folder, stated_checksum
from mmprep.dataset.index import TEXT, read_table, with_column, write_table
from mmprep.errors import UsageError
from mmprep.executors.base import Job
from mmprep.executors.supervision import run_or_stop
from mmprep.io.locations import absolute
from mmprep.io.types import MediaSource
from mmprep.pipeline.stages.split_points import sides_of
from mmprep.pipeline.work.cache import Namespace, WorkCache
from mmprep.pipeline.work.context import CachedJob, Context, run_cached
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.plans import Files
from mmprep.pipeline.work.rows import KEPT_COLUMNS, ROWS, Rows, inline_files, with_file_refs
from mmprep.sources.exclusions import Exclusions, file_named_by


@dataclass(frozen=True)
class Matches:
    """These are the entries that may not do what the user meant, each with its place in the list."""

    unmatched: list[str]
    several: list[str]  # ids that more than one row has


def exclude(context: Context, read: Callable[[], Rows], exclusions: Exclusions | None) -> tuple[Rows, Matches]:
    """Read the rows, and leave out the listed ones before any of their media is looked for.

    The cache keeps nothing of an excluded row but its id. So a fragment is read again if one of those is wanted back.
    """
    rows, listed = read(), exclusions or Exclusions("", {})
    while True:
        listed = listed if exclusions is None else exclusions.read_loosely(_literal_lines(rows, exclusions))
        matcher, chosen, outdated = _Matcher(listed, rows.manifests), {}, []
        for number, fragment in enumerate(rows.table):
            if exclusions is not None or fragment["reason"].null_count < len(fragment):
                is_listed, is_marked = matcher.listed(fragment), _has_reason(fragment, [LeftOut.EXCLUDED])
                if (is_marked & ~is_listed).any():
                    outdated.append(rows.table.names[number])
                elif (is_new := is_listed & ~_has_reason(fragment, LeftOut)).any():
                    chosen[number] = is_new
        if not outdated:
            break
        context.cache.forget(outdated)
        rows = read()
    if exclusions is None:
        return rows, Matches([], [])
    marked = _emptied(context, rows, chosen)
    refuse_moved_lines(context.cache, listed, matcher.hashes_by_line(), marked)
    if unmatched := matcher.unmatched():
        refuse_near_misses(listed, unmatched, marked)
    return marked, Matches(list(map(listed.describe, unmatched)), matcher.several())


def _has_reason(rows: pa.Table, reasons: Iterable[LeftOut]) -> np.ndarray:
    return to_numpy(pc.is_in(rows["reason"], pa.array(list(map(str, reasons)))))


def _emptied(context: Context, rows: Rows, chosen: dict[int, np.ndarray]) -> Rows:
    """Replace, in the cache too, each fragment that has rows to exclude."""
    names = list(rows.table.names)
    jobs = (Job(_empty_rows, (context.folder, names[number], own), label=number) for number, own in chosen.items())
    for job, name in run_or_stop(context.executor, jobs):
        old_inline = inline_files(context.folder, names[job.label])
        context.cache.forget([names[job.label]])
        context.cache.release(old_inline)
        names[job.label] = name
    if not chosen:
        return rows
    for name in names:  # Two fragments may share their inline media.
        context.cache.keep([name, *inline_files(context.folder, name)])
    return replace(rows, table=FragmentedTable(context.folder, names, ROWS, kept=KEPT_COLUMNS))


def _literal_lines(rows: Rows, exclusions: Exclusions) -> set[str]:
    """Return the lines that name a row just as they stand, though they seem to have quotes, commas or a comment."""
    if not (loose := exclusions.loose_lines()):
        return set()
    lines = pa.array(loose, TEXT)
    ids = {each for table in rows.table for each in table["id"].filter(pc.is_in(table["id"], lines)).to_pylist()}
    return ids | exclusions.places(rows.manifests).keys()


def keep_shares(context: Context, rows: Rows, files: Files) -> Rows:
    """Leave out the rows beyond a source's `fraction` that were read only to see whether they are held out."""
    is_outside = rows.table.column("is_outside_share").astype(bool)
    if not is_outside.any():
        return rows
    is_outside &= ~sides_of(context, rows, files).is_held_out
    by_fragment = (is_outside[rows.table.span(number)] for number in range(len(rows.table.names)))
    chosen = {number: is_chosen for number, is_chosen in enumerate(by_fragment) if is_chosen.any()}

    def job(number: int) -> CachedJob:
        name, is_chosen = rows.table.names[number], chosen[number]
        return CachedJob(key_of(name, is_chosen.tobytes()), _mark_beyond_share, lambda: (name, is_chosen))

    marked = dict(zip(chosen, run_cached(context, Namespace.ROWS, map(job, chosen)), strict=True))
    names = [marked.get(number, name) for number, name in enumerate(rows.table.names)]
    return replace(rows, table=FragmentedTable(context.folder, names, ROWS, kept=KEPT_COLUMNS))


class _Matcher:
    def __init__(self, exclusions: Exclusions, manifests: list[str]) -> None:
        self._exclusions, self._places = exclusions, exclusions.places(manifests)
        self._lines: dict[str, list[int]] = defaultdict(list)  # by manifest
        for manifest, line in self._places.values():
            self._lines[manifest].append(line)
        self._hash_at_place: dict[tuple[str, int], int] = {}  # of the rows that were found
        self._rows_of_id: Counter[str] = Counter()

    def listed(self, fragment: pa.Table) -> np.ndarray:
        """Return whether the list names each row."""
        entries = self._exclusions.line_of_entry  # Arrow's `is_in` would hash all of them again for each fragment.
        is_listed = np.array([each in entries for each in fragment["id"].to_pylist()], bool)
        found = fragment.select(["id", "source", "line"]).filter(is_listed).to_pydict().values()
        for entry, *place in dict.fromkeys(zip(*found, strict=True)):  # A transform's rows count once.
            self._rows_of_id[entry] += 1
            if entry in self._places and self._places[entry] != tuple(place):
                one, other = (f"{absolute(manifest)}:{line}" for manifest, line in (self._places[entry], place))
                raise UsageError(
                    f"{self._exclusions.describe(entry)} names one row by its line, and is the id of another. "
                    f"Write {one} for the first, or {other} for the second."
                )
        lines = to_numpy(fragment["line"])
        for manifest in self._lines.keys() & fragment["source"].unique().to_pylist():
            is_at_place = to_numpy(pc.equal(fragment["source"], manifest)) & np.isin(lines, self._lines[manifest])
            for row in fragment.select(["line", "row_hash"]).filter(is_at_place).to_pylist():
                self._hash_at_place[manifest, row["line"]] = row["row_hash"]
            is_listed |= is_at_place
        return is_listed

    def unmatched(self) -> list[str]:
        return [
            entry
            for entry in self._exclusions.line_of_entry
            if not self._rows_of_id[entry] and self._places.get(entry) not in self._hash_at_place
        ]

    def hashes_by_line(self) -> dict[str, int]:
        """Return the hash of the row that each FILE:LINE names, or 0."""
        return {entry: self._hash_at_place.get(place, 0) for entry, place in self._places.items()}

    def several(self) -> list[str]:
        counts = ((entry, self._rows_of_id[entry]) for entry in self._exclusions.line_of_entry)
        return [
            f"{self._exclusions.describe(entry)} is the id of {count:,} rows" for entry, count in counts if count > 1
        ]


# What follows runs in a worker.


def _marked(table: pa.Table, is_marked: np.ndarray, why: LeftOut, **more: object) -> pa.Table:
    """A row that was rejected is no longer a reject."""
    for column, mark in {"reason": str(why), "message": None, "unused_fields": [], "assumed": [], **more}.items():
        values = [mark if marked else own for marked, own in zip(is_marked, table[column].to_pylist(), strict=True)]
        table = with_column(table, column, values)
    return table


def _mark_beyond_share(folder: Folder, prefix: str, name: str, is_chosen: np.ndarray) -> str:
    """Their files have been found by now, and are numbered by their file references. So those stay."""
    table = read_table(folder, name)
    is_marked = is_chosen & ~_has_reason(table, set(LeftOut) - {LeftOut.FILTERED})
    return write_table(folder, prefix, _marked(table, is_marked, LeftOut.NOT_IN_SHARE))


def _empty_rows(folder: Folder, name: str, is_chosen: np.ndarray) -> str:
    """Write a fragment again under its key, without the text and the inline media of these rows."""
    nothing: dict[str, object] = {"file_refs": [], "row": None, "parsed": None, "extras": None, "group": ""}
    table = _marked(read_table(folder, name), is_chosen, LeftOut.EXCLUDED, **nothing)
    if old := inline_files(folder, name):
        data, copies = folder.read(old[0]), bytearray()

        def copied(source: MediaSource) -> MediaSource:
            if source.span is None:
                return source
            start, size = source.span
            copies.extend(data[start : start + size])
            return msgspec.structs.replace(source, span=(len(copies) - size, size))

        sources = [
            [copied(msgspec.msgpack.decode(ref["source"], type=MediaSource)) for ref in refs]
            for refs in table["file_refs"].to_pylist()
        ]
        table = with_file_refs(folder, table, sources, copies)
    return write_table(folder, name.removesuffix(f"{stated_checksum(name)}.arrow"), table)


def refuse_moved_lines(cache: WorkCache, exclusions: Exclusions, hash_of_entry: dict[str, int], rows: Rows) -> None:
    """Raise `UsageError` if the row that an entry named in the last build stands at another line, and is kept.

    `hash_of_entry` has the hash of the row that each such entry names now, or 0. It is kept for the next build.
    """
    before = cache.load(Namespace.EXCLUDED, dict[str, int]) or {}
    if before == hash_of_entry:
        return
    displaced = {old: entry for entry, old in before.items() if old and hash_of_entry.get(entry, old) != old}
    if displaced:
        found = np.flatnonzero(np.isin(rows.table.column("row_hash"), np.array(list(displaced), np.uint64)))
        for row in rows.table.take(found, ["row_hash", "reason", "source", "line"]).to_pylist():
            if row["reason"] != LeftOut.EXCLUDED:
                raise UsageError(
                    f"{exclusions.describe(displaced[row['row_hash']])} named a row that has moved to line "
                    f"{row['line']}. Write {row['source']}:{row['line']}, or give the rows ids and list those."
                )
    cache.save(Namespace.EXCLUDED, hash_of_entry)


_SUFFIX = r"\.[A-Za-z][A-Za-z0-9]{1,6}$"
_BETWEEN_WORDS = re.compile(r"[\s:=#|()]+")
_NAME_AND_NUMBER = re.compile(r"(?:.*/)?([^\s:#(]+)[\s:#(]\D*\d")  # as in "train: 4" or "data/train.jsonl line 4"
_FEWEST_LETTERS = 4  # With fewer, one other letter makes another name, and no typing error.
_FILE_NAMES_SOUGHT = 200  # A list that names media files shows that in its first entries.


class _Miss(NamedTuple):
    entry: str
    finding: str
    fix: str


def refuse_near_misses(exclusions: Exclusions, unmatched: list[str], rows: Rows) -> None:
    """Raise `UsageError` if one of the entries that match no row was probably meant for one that is still there."""
    places = exclusions.places(rows.manifests)
    if (miss := next(_misses([entry for entry in unmatched if entry not in places], rows), None)) is not None:
        raise UsageError(
            f"{exclusions.describe(miss.entry)} matches no row, but {miss.finding}. "
            f"{miss.fix}, or remove the entry if its row is gone."
        )


def _misses(entries: list[str], rows: Rows) -> Iterator[_Miss]:
    files = _Spellings((entry, found[1]) for entry in entries if (found := _NAME_AND_NUMBER.match(entry)))
    manifest_of_name = {os.path.basename(manifest): manifest for manifest in reversed(rows.manifests)}
    for entry, name in files.near(pa.array(list(manifest_of_name), TEXT)):
        manifest = manifest_of_name[name]
        yield _Miss(entry, f"is nearly a line of {manifest}", f"Write {manifest}:LINE, with one line's number")

    ids = _Spellings(
        (entry, word) for entry in entries if not _is_line_of_a_file(entry) for word in (entry, *_words(entry))
    )
    file_names = {os.path.basename(entry): entry for entry in entries if re.search(_SUFFIX, entry)}
    sought = "|".join(map(re.escape, list(file_names)[:_FILE_NAMES_SOUGHT]))
    for fragment in rows.table:
        kept = fragment.select(["id", "source", "line", "row"]).filter(~_has_reason(fragment, [LeftOut.EXCLUDED]))
        for entry, near in ids.near(kept["id"]):
            yield _Miss(entry, f"is nearly the id {near}", f"Write {near}")
        if sought:
            pattern = f'["/]({sought})"'
            for row in kept.filter(pc.match_substring_regex(kept["row"], pattern)).slice(0, 1).to_pylist():
                entry = file_names[re.findall(pattern, row["row"])[0]]
                yield _Miss(
                    entry, f"is a file that {row['source']}:{row['line']} uses", f"Write that row's id, {row['id']}"
                )


def _words(entry: str) -> list[str]:
    return list(filter(None, _BETWEEN_WORDS.split(entry)))


def _is_line_of_a_file(entry: str) -> bool:
    return re.search(_SUFFIX, file_named_by(entry) or "") is not None


class _Spellings:
    """This finds the texts that are nearly one of some spellings, each of which stands for an entry."""

    def __init__(self, entries_and_spellings: Iterable[tuple[str, str]]) -> None:
        pairs = list(entries_and_spellings)
        folded = _folded(pa.array([spelling for _, spelling in pairs], TEXT))
        self._digits = pc.unique(_digits(folded))
        self._entry_of_variant = {
            variant: entry
            for (entry, _), text in zip(pairs, folded.to_pylist(), strict=True)
            for variant in _variants(text)
        }

    def near(self, texts: pa.Array | pa.ChunkedArray) -> Iterator[tuple[str, str]]:
        """Yield each such text, after its entry."""
        if not self._entry_of_variant:
            return
        folded = _folded(texts)
        has_the_digits = pc.is_in(_digits(folded), self._digits)
        candidates = texts.filter(has_the_digits).to_pylist(), folded.filter(has_the_digits).to_pylist()
        for text, folded_text in zip(*candidates, strict=True):
            for variant in _variants(folded_text):
                if variant in self._entry_of_variant:
                    yield self._entry_of_variant[variant], text


def _folded(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return what "Clip_042", "clip-42" and "videos/clip 0042.mp4" have in common, which is "clip42"."""
    texts = pc.utf8_lower(pc.utf8_normalize(texts, "NFKD"))
    for pattern, replacement in (
        (rf"^.*[/\\](.+){_SUFFIX}", r"\1"),  # the folder of a file's name
        (rf"{_SUFFIX}|\.0+$", ""),  # A spreadsheet writes 7 as 7.0.
        (r"(^|[^0-9])0+([0-9])", r"\1\2"),
        (r"([0-9])[^\pL\pN]+([0-9])", "\\1\x00\\2"),  # 1-23 is not 12-3.
        (r"[^\pL\pN\x00]", ""),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _digits(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return pc.replace_substring_regex(texts, "[^0-9]", "")


def _variants(text: str) -> list[str]:
    """Return a text, and the same without each of its letters. Texts that are one typing error apart share one."""
    letters = [place for place, character in enumerate(text) if character.isalpha()]
    shorter = [text[:place] + text[place + 1 :] for place in letters] if len(letters) >= _FEWEST_LETTERS else []
    return [text, *shorter] if text else []
