"""The keys that nothing used are listed, and those that the sample should not be without are acted on."""

import os
import re
from collections import defaultdict
from functools import lru_cache

from mmprep.codes import Reason, SampleWarning
from mmprep.errors import RowError
from mmprep.manifest.conditions import Made
from mmprep.manifest.meanings import Meaning, meanings_of
from mmprep.manifest.media_values import key_words, kind_in_key, media_in
from mmprep.manifest.row import Leftover, Level
from mmprep.media.types import Kind, MediaSource

_MOST_KEYS = 64  # An object that is keyed by ids would otherwise fill the list.
_KEY_CHARACTERS = 80
# A key with one of these words says where the sample's media came from, or is a small copy of it.
_ORIGIN_WORDS = frozenset(
    [
        "source",
        "sources",
        "src",
        "orig",
        "original",
        "origin",
        "raw",
        "parent",
        "link",
        "license",
        "licence",
        "id",
        "ids",
    ]
)
_COPY_WORDS = frozenset(["thumbnail", "thumb", "preview", "poster", "cover", "avatar"])


class UnusedMedia(RowError):
    """This reject knows the keys that hold the media, by kind, so that a mapping can be tried for them."""

    def __init__(self, message: str, found: dict[Kind, list[Leftover]]) -> None:
        super().__init__(Reason.UNUSED_MEDIA, message)
        self.found = found


def unused_keys(leftovers: list[Leftover]) -> tuple[str, ...]:
    """Return the dotted keys to report. An object is reported by the keys within it, unless they are too many."""
    return _keys_to_report(tuple([(leftover.path, leftover.level) for leftover in leftovers]))


@lru_cache(256)
def _keys_to_report(leftovers: tuple[tuple[str, Level], ...]) -> tuple[str, ...]:
    """The rows of a manifest mostly have the same keys, so the answer is kept."""
    paths = dict.fromkeys(path[:_KEY_CHARACTERS] for path, _ in leftovers)
    holders = {path.rpartition(".")[0] for path in paths}
    keys = [path for path in paths if path not in holders]
    if len(keys) > _MOST_KEYS:
        keys = list(dict.fromkeys(path[:_KEY_CHARACTERS] for path, level in leftovers if level != "object"))
    return tuple(keys[:_MOST_KEYS])


def judge_meanings(leftovers: list[Leftover], made: Made) -> list[SampleWarning]:
    """Raise `RowError` for a key without which the sample is surely wrong, and return warnings where it may be."""
    found: dict[Meaning, list[str]] = {}
    for path, key, value, level in leftovers:
        for meaning in meanings_of(key, level):
            if meaning.holds(made.row.as_meant(value), made) and not made.row.is_plain(path):
                found.setdefault(meaning, []).append(path[:_KEY_CHARACTERS])
                break
    warnings = []
    for meaning, all_paths in found.items():
        paths = list(dict.fromkeys(all_paths))[:8]
        cause, fix = f"{_quoted(paths, ' with ')} {meaning.cause}", meaning.fix.format(**_ends_among(leftovers))
        if isinstance(meaning.outcome, Reason):
            raise RowError(meaning.outcome, f"{cause}. {fix}. If it is only data, {_declare(paths)}.")
        warnings.append(SampleWarning(meaning.outcome, f"{cause}; {fix}; or if it is only data, {_declare(paths)}"))
    return warnings


def _ends_among(leftovers: list[Leftover]) -> dict[str, str]:
    """Return the row's keys for the start and the end of a range. One that it lacks keeps our name."""
    timed = [each.path for each in leftovers if meanings_of(each.key, each.level)]
    return {
        end: next((path[:_KEY_CHARACTERS] for path in timed if re.search(words, path, re.IGNORECASE)), f"video_{end}")
        for end, words in (("start", "start|begin"), ("end", "end|stop"))
    }


def _quoted(paths: list[str], joint: str) -> str:
    return joint.join(f'"{path}"' for path in paths)


def _declare(paths: list[str]) -> str:
    return f"add {_quoted(paths, ', ')} to rows.plain_fields"


def unused_media(leftovers: list[Leftover], made: Made) -> dict[Kind, list[Leftover]]:
    """Return, by kind, the keys whose values are or name media that the sample would lack."""
    found: dict[Kind, list[Leftover]] = defaultdict(list)
    for leftover in leftovers:
        if isinstance(leftover.value, int | float):
            continue
        for kind, value in media_in(leftover.key, leftover.value):
            if not _is_about_the_media(leftover.path, kind, value, made) and not made.row.is_plain(leftover.path):
                found[kind].append(leftover)
                break
    return found


def refuse_unused_media(leftovers: list[Leftover], made: Made) -> None:
    """Raise `UnusedMedia` if the sample would be made without some of the row's media."""
    if found := unused_media(leftovers, made):
        paths = list(dict.fromkeys(each.path[:_KEY_CHARACTERS] for own in found.values() for each in own))[:8]
        cause = f"{_quoted(paths, ' with ')} holds or names {' and '.join(found)} that the sample would lack"
        raise UnusedMedia(f"{cause}. List it with the row's media; or if it is only data, {_declare(paths)}.", found)


def _is_about_the_media(path: str, kind: Kind, value: str | bytes, made: Made) -> bool:
    """Say whether a value only describes the sample: it is its media again, or says where that came from."""
    if f"<{kind}>" in made.question:
        return False  # A tag is waiting for it.
    refs, words = made.parsed.media if made.parsed else [], key_words(path)
    is_url = isinstance(value, str) and value.startswith(("http://", "https://"))
    if not refs:
        return is_url and not words.isdisjoint(_ORIGIN_WORDS | _COPY_WORDS) and kind_in_key(path) is None
    if not words.isdisjoint(_ORIGIN_WORDS | _COPY_WORDS) and isinstance(value, str):
        return True
    own = [source for ref in refs for source in ref.sources if source.kind == kind]
    if isinstance(value, bytes):
        return any(source.data == value for source in own)
    is_name_of_inline = any(source.data is not None for source in own) and not value.startswith("data:")
    if own and (is_url or is_name_of_inline or any(_stem(source.path) == _stem(value) for source in own)):
        return not _is_beside(value, own)
    # A video beside frames, saved frames or audio is the one that they were taken from.
    has_frames = any(ref.is_frame_list or ref.sources[0].kind == "tensor" for ref in refs)
    return kind == "video" and not own and (has_frames or kind_in_key(path) == "video")


def _stem(name: str) -> str:
    return os.path.splitext(name.replace("\\", "/").rpartition("/")[2])[0]


def _is_beside(name: str, own: list[MediaSource]) -> bool:
    """Say whether a path is another file of the same name, as masks/1.png is beside images/1.png."""
    if "://" in name or "/" not in name or any(source.data is not None for source in own):
        return False
    ends = (os.path.normpath(source.path) for source in own)
    name = os.path.normpath(name)
    return not any(name.endswith(end) or end.endswith(name) for end in ends)
