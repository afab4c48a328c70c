"""Media files are paired with their sidecars by name: a.mp4 with a.txt, a.caption or a.json, or with a.mp4.txt.

Subtitles may have a label too, as in a.de.vtt. In a folder of text files, each stands alone, as a document.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from mmprep.io.types import kind_by_suffix

TEXT_SUFFIXES = (".txt", ".caption")
SUBTITLE_SUFFIXES = (".srt", ".vtt")
DOCUMENT_SUFFIXES = (".txt", ".md", ".markdown")
_FIELDS_SUFFIX = ".json"
# A file of such a name that has no media is about the whole folder, and has not lost its media.
_ABOUT_THE_FOLDER = re.compile(r"readme|licen[cs]e|notice|citation|config|dataset_infos?", re.IGNORECASE)


@dataclass
class Pair:
    """These files share a name. A sound pair has one media file, and one text or one JSON object or both."""

    name: str
    media: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)
    subtitles: list[str] = field(default_factory=list)

    @property
    def has_media_and_text(self) -> bool:
        return bool(self.media and (self.sidecars or self.subtitles))

    @property
    def sidecars(self) -> list[str]:
        return self.texts + self.fields


@dataclass(frozen=True)
class Pairing:
    pairs: list[Pair]
    others: list[str]  # the files that are in no pair
    are_documents: bool = False  # If so, each pair is one text file.


def pair_up(paths: list[str]) -> Pairing:
    """Return every media file and every sidecar in a pair, in the order of their names."""
    media = {path for path in paths if kind_by_suffix(path)}
    sidecars: dict[str, list[str]] = defaultdict(list)
    others = []
    for path in paths:
        stem, suffix = os.path.splitext(path)
        if suffix.lower() in (*TEXT_SUFFIXES, _FIELDS_SUFFIX):
            sidecars[stem].append(path)
        elif path not in media and suffix.lower() not in SUBTITLE_SUFFIXES:
            others.append(path)

    subtitles = [path for path in paths if path.lower().endswith(SUBTITLE_SUFFIXES)]
    subtitle_stems = {stem for path in subtitles for stem in stems_of(path)}
    pairs: dict[str, Pair] = {}
    for path in sorted(media):
        name = path if path in sidecars or path in subtitle_stems else os.path.splitext(path)[0]
        pairs.setdefault(name, Pair(name)).media.append(path)
    lone_subtitles = _add_subtitles(pairs, subtitles)
    subtitled = {name for name, pair in pairs.items() if pair.subtitles}
    if subtitled and pairs.keys().isdisjoint(sidecars):
        pairs |= {path: Pair(path, subtitles=[path]) for path in lone_subtitles}
    else:
        others += lone_subtitles
    for name, own in sidecars.items():
        # A downloader leaves a.info.json beside a recording and its subtitles.
        if name not in pairs and (_is_about_the_folder(name) or not subtitled.isdisjoint(stems_of(name))):
            others += own
            continue
        pair = pairs.setdefault(name, Pair(name))
        for path in own:
            (pair.fields if path.lower().endswith(_FIELDS_SUFFIX) else pair.texts).append(path)
    return Pairing([pairs[name] for name in sorted(pairs)], sorted(others))


def rows_among(paths: list[str]) -> Pairing | None:
    """Return a folder's media with its text, or else its documents. Return None if it has neither."""
    pairing = pair_up(paths)
    if any(pair.has_media_and_text for pair in pairing.pairs):
        return pairing
    documents = documents_among(paths)
    kinds = [kind for path in paths if (kind := kind_by_suffix(path))]
    is_illustrated = set(kinds) == {"image"} and not all(path.lower().endswith(".txt") for path in documents)
    if not documents or not (len(documents) > 2 * len(kinds) or is_illustrated):
        return None  # These may be the texts of that media, in another folder or under other names.
    return Pairing([Pair(path, texts=[path]) for path in documents], sorted(set(paths) - set(documents)), True)


def documents_among(paths: list[str]) -> list[str]:
    texts = (path for path in paths if path.lower().endswith(DOCUMENT_SUFFIXES))
    return [path for path in texts if "/" in path or not _is_about_the_folder(os.path.splitext(path)[0])]


def stems_of(path: str) -> Iterator[str]:
    """Yield "a.de", and then "a", for "a.de.vtt"."""
    while (stem := os.path.splitext(path)[0]) != path:
        yield (path := stem)


def _is_about_the_folder(name: str) -> bool:
    return _ABOUT_THE_FOLDER.fullmatch(os.path.basename(name)) is not None


def _add_subtitles(pairs: dict[str, Pair], subtitles: list[str]) -> list[str]:
    """Give each file to the recording with the longest name that it starts with. Return those that have none."""
    recordings = {
        name: pair
        for pair in (pairs.values() if subtitles else ())
        for path in pair.media
        if kind_by_suffix(path) != "image"
        for name in (path, os.path.splitext(path)[0])
    }
    lone: list[str] = []
    for path in subtitles:
        pair = next((recordings[stem] for stem in stems_of(path) if stem in recordings), None)
        (lone if pair is None else pair.subtitles).append(path)
    return lone
