"""Rows are marked as left out: those that `rows.exclude` lists, and those beyond their source's `fraction`.

An entry that nearly names a row stops the build, which would otherwise train on that row. An entry whose row has
left the manifest is harmless. It differs from its neighbours in its number, so another number is never taken for a
slip.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmprep.codes import LeftOut
from mmprep.common.arrays import to_numpy
from mmprep.common.hashing import key_of
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import TEXT, read_table, write_table
from mmprep.errors import UsageError
from mmprep.io.locations import absolute
from mmprep.pipeline.stages.split_points import sides_of
from mmprep.pipeline.work.cache import Namespace, WorkCache
from mmprep.pipeline.work.context import CachedJob, Context, run_cached
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.plans import Files
from mmprep.pipeline.work.rows import KEPT_COLUMNS, ROWS, Rows
from mmprep.sources.exclusions import Exclusions, file_named_by


@dataclass(frozen=True)
class Matches:
    """These are the entries that may not do what the user meant, each with its place in the list."""

    unmatched: list[str]
    several: list[str]  # ids that more than one row has


def exclude(context: Context, rows: Rows, exclusions: Exclusions) -> tuple[Rows, Matches]:
    """Leave out the listed rows, before any of their media is looked for."""
    exclusions = exclusions.read_loosely(_literal_lines(rows, exclusions))
    matcher = _Matcher(exclusions, rows.manifests)
    marked = _marked(context, rows, map(matcher.listed, rows.table), LeftOut.EXCLUDED)
    refuse_moved_lines(context.cache, exclusions, matcher.hashes_by_line(), marked)
    if unmatched := matcher.unmatched():
        refuse_near_misses(exclusions, unmatched, marked)
    return marked, Matches(list(map(exclusions.describe, unmatched)), matcher.several())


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
    return _marked(context, rows, by_fragment, LeftOut.NOT_IN_SHARE)


def _marked(context: Context, rows: Rows, chosen_by_fragment: Iterable[np.ndarray], why: LeftOut) -> Rows:
    """Return the rows with a marked copy in place of each fragment that has some of the chosen ones."""
    chosen = {number: is_chosen for number, is_chosen in enumerate(chosen_by_fragment) if is_chosen.any()}

    def job(number: int) -> CachedJob:
        name, is_chosen = rows.table.names[number], chosen[number]
        return CachedJob(key_of(name, is_chosen.tobytes(), why), _mark_rows, lambda: (name, is_chosen, why))

    marked = dict(zip(chosen, run_cached(context, Namespace.ROWS, map(job, chosen)), strict=True))
    names = [marked.get(number, name) for number, name in enumerate(rows.table.names)]
    return replace(rows, table=FragmentedTable(context.folder, names, ROWS, kept=KEPT_COLUMNS))


class _Matcher:
    def __init__(self, exclusions: Exclusions, manifests: list[str]) -> None:
        self._exclusions, self._places = exclusions, exclusions.places(manifests)
        self._ids = pa.array(list(exclusions.line_of_entry), TEXT)
        self._lines: dict[str, list[int]] = defaultdict(list)  # by manifest
        for manifest, line in self._places.values():
            self._lines[manifest].append(line)
        self._hash_at_place: dict[tuple[str, int], int] = {}  # of the rows that were found
        self._rows_of_id: Counter[str] = Counter()

    def listed(self, fragment: pa.Table) -> np.ndarray:
        """Return whether the list names each row."""
        is_listed = to_numpy(pc.is_in(fragment["id"], self._ids))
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


def _mark_rows(folder: Folder, prefix: str, name: str, is_chosen: np.ndarray, why: LeftOut) -> str:
    """A row that was rejected is no longer a reject. One that is left out already keeps its reason."""
    table = read_table(folder, name)
    kept_reasons = [str(code) for code in LeftOut if (code, why) != (LeftOut.FILTERED, LeftOut.NOT_IN_SHARE)]
    is_marked = is_chosen & ~to_numpy(pc.is_in(table["reason"], pa.array(kept_reasons)))
    marks: dict[str, object] = {"reason": str(why), "message": None, "unused_fields": [], "assumed": []}
    if why == LeftOut.EXCLUDED:  # The others' files have been found by then, and are numbered by their file references.
        marks["file_refs"] = []
    for column, mark in marks.items():
        values = [mark if marked else own for marked, own in zip(is_marked, table[column].to_pylist(), strict=True)]
        table = table.set_column(ROWS.get_field_index(column), column, pa.array(values, ROWS.field(column).type))
    return write_table(folder, prefix, table)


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
    for manifest in rows.manifests:
        for entry, _ in files.near(pa.array([os.path.basename(manifest)], TEXT)):
            yield _Miss(entry, f"is nearly a line of {manifest}", f"Write {manifest}:LINE, with one line's number")

    ids = _Spellings(
        (entry, word) for entry in entries if not _is_line_of_a_file(entry) for word in (entry, *_words(entry))
    )
    file_names = {os.path.basename(entry): entry for entry in entries if re.search(_SUFFIX, entry)}
    sought = "|".join(map(re.escape, list(file_names)[:_FILE_NAMES_SOUGHT]))
    for fragment in rows.table:
        is_excluded = pc.is_in(fragment["reason"], pa.array([str(LeftOut.EXCLUDED)]))
        kept = fragment.select(["id", "source", "line", "row"]).filter(pc.invert(is_excluded))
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
