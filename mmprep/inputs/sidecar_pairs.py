"""Media files are paired with their sidecars by name: a.mp4 with a.txt, a.caption or a.json, or with a.mp4.txt."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field

from mmprep.manifest.media_values import kind_by_suffix

TEXT_SUFFIXES = (".txt", ".caption")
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

    @property
    def sidecars(self) -> list[str]:
        return self.texts + self.fields


@dataclass(frozen=True)
class Pairing:
    pairs: list[Pair]
    others: list[str]  # the files that are in no pair


def pair_up(paths: list[str]) -> Pairing:
    """Return every media file and every sidecar in a pair, in the order of their names."""
    media = {path for path in paths if kind_by_suffix(path)}
    sidecars: dict[str, list[str]] = defaultdict(list)
    others = []
    for path in paths:
        stem, suffix = os.path.splitext(path)
        if suffix.lower() in (*TEXT_SUFFIXES, _FIELDS_SUFFIX):
            sidecars[stem].append(path)
        elif path not in media:
            others.append(path)

    pairs: dict[str, Pair] = {}
    for path in sorted(media):
        name = path if path in sidecars else os.path.splitext(path)[0]
        pairs.setdefault(name, Pair(name)).media.append(path)
    for name, own in sidecars.items():
        if name not in pairs and _ABOUT_THE_FOLDER.fullmatch(os.path.basename(name)):
            others += own
            continue
        pair = pairs.setdefault(name, Pair(name))
        for path in own:
            (pair.fields if path.lower().endswith(_FIELDS_SUFFIX) else pair.texts).append(path)
    return Pairing([pairs[name] for name in sorted(pairs)], sorted(others))
