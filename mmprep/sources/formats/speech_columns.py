"""Projects order the columns of a speech list in many ways, so each column is told by what its cells hold."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import combinations
from statistics import mean

from mmprep.errors import UsageError
from mmprep.io.types import kind_by_suffix
from mmprep.rows.languages import codes_of

Column = list[str]

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_SENTENCE = re.compile(
    r" [^\W\dA-ZА-Я_]|[A-Z]{2} [A-Z]|( \S+){3}"  # a later word in lower case, words in capitals, or four words
    r"|[.!?,।؟][\"'”»]?( |$)|[。！？，、]"  # punctuation
    r"|[\u0e00-\u0eff\u3040-\u9fff]{6}"  # a long run in a script that has no spaces
)
_IDENTIFIER = re.compile(r"[A-Za-z-]*[\d_][\w-]*")
_NAMES_THAT_ARE_CODES = frozenset(("aka", "ava", "bel", "ben", "cat", "dan", "kat", "lin", "mac", "mar", "may", "ron"))
_CODES_THAT_ARE_NO_INITIALS = frozenset(("EN", "ZH", "JP", "JA", "KO", "KR", "DE", "FR", "ES", "RU", "IT", "PT"))
_LINES_TO_COMPARE = 50


@dataclass(frozen=True)
class Columns:
    names: tuple[str, ...]  # of the fields; a column of unknown meaning is called by its number
    likelier_text: str = ""  # set where several columns may be the transcript, and none is named "text"


def columns_of(rows: list[list[str]], location: str) -> Columns:
    """Name the columns of a list, from the cells of its first lines."""
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    width = widths.most_common(1)[0][0] if widths else 2
    rows = [cells for cells in rows if len(cells) == width]
    columns = {at: filled for at in range(width) if (filled := [cells[at] for cells in rows if cells[at]])}
    audio_at = next((at for at, cells in columns.items() if _most(cells, kind_by_suffix)), 0)
    columns.pop(audio_at, None)
    names = {audio_at: "audio"}

    numbers = [at for at, cells in columns.items() if all(map(_NUMBER.fullmatch, cells))]
    if len(columns) > 2:
        _refuse_times([columns[at] for at in numbers], location)
    words = [at for at in columns if at not in numbers] or list(columns)
    language_at = next((at for at in words if len(words) > 1 and _is_language(at, columns)), None)
    if language_at is not None:
        names[language_at] = "language"
        words.remove(language_at)

    texts = _possible_texts({at: columns[at] for at in words})
    if language_at == 2 and 3 in texts:  # GPT-SoVITS and Bert-VITS2, which may add phonemes after the text
        texts = [3]
    if len(texts) == 2 and _say_the_same([(cells[texts[0]], cells[texts[1]]) for cells in rows[:_LINES_TO_COMPARE]]):
        names[texts.pop()] = "normalized_text"
    if len(texts) == 1:
        names[texts[0]] = "text"
    labels = [at for at, cells in columns.items() if at not in (*names, *texts) and "." not in cells[0]]
    if len(labels) == 1:
        names[labels[0]] = "speaker"
    longest = max(texts, key=lambda at: sum(map(len, columns[at]))) if len(texts) > 1 else None
    return Columns(
        tuple(names.get(at, f"column_{at + 1}") for at in range(width)),
        "" if longest is None else f"column_{longest + 1}",
    )


def _most(cells: Column, test: Callable[[str], object]) -> bool:
    return 2 * sum(map(bool, map(test, cells))) > len(cells)


def _refuse_times(numbers: list[Column], location: str) -> None:
    """Two such columns may be a start and an end, or an offset and a duration, in seconds or in other units."""
    for first, second in combinations(numbers, 2):
        are_fractions = any("." in cell for cell in first) and any("." in cell for cell in second)
        is_range = all(float(end) > float(start) + 50 for start, end in zip(first, second, strict=False))
        if are_fractions or is_range:
            raise UsageError(
                f"{location}: the list has no header, and two of its columns may be times ({first[0]} and {second[0]})."
                " Put a line above it that names the columns, such as audio, start, end and text, in seconds."
            )


def _is_language(at: int, columns: dict[int, Column]) -> bool:
    """A speaker's name or a word may be a language's code too, so it takes more than being one."""
    spellings = set(columns[at])
    if len(spellings) > 100 or max(map(len, spellings)) > 20:
        return False
    others = [cells for other, cells in columns.items() if other != at]
    if at == max(columns) and not any(_most(cells, _SENTENCE.search) for cells in others):
        return False
    return all(_names_a_language(cell, has_speakers=len(others) > 1) for cell in spellings)


def _names_a_language(cell: str, *, has_speakers: bool) -> bool:
    if not re.fullmatch(r"[A-Za-z]+([_-][A-Za-z]+){0,2}", cell) or not (codes := codes_of(cell)):
        return False
    if len(cell) == 2 and not cell.islower():
        return has_speakers or cell in _CODES_THAT_ARE_NO_INITIALS
    is_widely_spoken = min(map(len, codes)) == 2  # ISO 639-1 has a code for it.
    return is_widely_spoken and cell.lower() not in _NAMES_THAT_ARE_CODES


def _possible_texts(columns: dict[int, Column]) -> list[int]:
    """Return the columns that may be the transcript. A speaker's is no sentence, or else repeats itself."""
    sentences = [at for at, cells in columns.items() if _most(cells, _SENTENCE.search)]
    if not sentences:
        return [at for at, cells in columns.items() if not all(map(_IDENTIFIER.fullmatch, cells))] or list(columns)
    varied = [at for at in sentences if 2 * len(set(columns[at])) > len(columns[at])]
    return varied or sentences


def _say_the_same(pairs: list[tuple[str, str]]) -> bool:
    """LJSpeech gives each text twice, the second time with its numbers spelled out."""
    ratios = [
        SequenceMatcher(None, one.lower()[:300], other.lower()[:300], False).ratio()
        for one, other in pairs
        if one and other
    ]
    return not ratios or mean(ratios) > 0.5
