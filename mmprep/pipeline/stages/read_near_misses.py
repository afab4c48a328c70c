"""An entry of `rows.exclude` that nearly names a row stops the build, which would otherwise train on that row.

An entry whose row has left the manifest is harmless. It differs from its neighbours in its number, so another number
is never taken for a slip.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from mmprep.codes import LeftOut
from mmprep.dataset.index import TEXT
from mmprep.errors import UsageError
from mmprep.pipeline.work.rows import Rows
from mmprep.sources.exclusions import Exclusions, file_named_by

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
