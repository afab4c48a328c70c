"""A value is judged to be media, or to name some, by the look of it. No file is opened while rows are parsed."""

import base64
import re
from functools import lru_cache
from typing import Any

from mmprep.io.types import Kind, kind_by_suffix
from mmprep.rows.key_words import Words, is_named, key_words, words

_SIGNATURES: dict[Kind, re.Pattern[bytes]] = {
    "image": re.compile(
        rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|....ftyp(avif|hei|mif1)", re.DOTALL
    ),
    "audio": re.compile(rb"RIFF....WAVE|fLaC|ID3[\x02-\x04]|OggS|\xff[\xfb\xf3\xf1]|....ftypM4A", re.DOTALL),
    "video": re.compile(rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01", re.DOTALL),
}
_DATA_URI = re.compile(r"data:(image|video|audio)/")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{64}")
_LONGEST_PATH = 4096
_SHORTEST_INLINE = 24
_MOST_WORDS_OF_A_NAME = 8
_NOTE_WORDS = words(
    "note notes comment comments remark description desc text caption summary explanation message info log "
    "question query prompt instruction input answer output response content value"
)
_PROSE_WORDS = words("a an and are as called for from in is it named of on or see that the this to was with")

# These are words within a key or a tag, such as "img" and "path" in "imgPath".
_KIND_WORDS: dict[Kind, Words] = {
    "image": words("image images img imgs picture pictures pic pics photo photos screenshot"),
    "video": words("video videos vid clip frames"),
    "audio": words("audio audios wav speech sound"),
}
_FILE_WORDS = words("path paths file files filename filepath dir folder")


def kind_in_key(key: str) -> Kind | None:
    """Return the kind of media that a key's name speaks of, if any."""
    return next((kind for kind, own in _KIND_WORDS.items() if not key_words(key).isdisjoint(own)), None)


def kind_of_inline(data: bytes | str) -> Kind | None:
    """Return the kind of media that bytes, a data URI or bare base64 hold."""
    if isinstance(data, str):
        if found := _DATA_URI.match(data):
            return found[1]  # type: ignore[return-value]
        if not _BASE64.match(data):
            return None
        data = base64.b64decode(data[:64])
    return next((kind for kind, signature in _SIGNATURES.items() if signature.match(data)), None)


def media_in(key: str, value: Any) -> list[tuple[Kind, str | bytes]]:
    """Return the media that the value of `key` is or names: itself, or the elements of a list."""
    if isinstance(value, str | bytes):
        kind = _kind_of(key, value)
        return [] if kind is None else [(kind, value)]
    if isinstance(value, dict):
        return [("audio", b"")] if "array" in value and "sampling_rate" in value else []
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [found for item in value for found in media_in(key, item)]
    return []


def _kind_of(key: str, value: str | bytes) -> Kind | None:
    if isinstance(value, bytes):
        return kind_of_inline(value)
    if len(value) >= _SHORTEST_INLINE and (inline := kind_of_inline(value)):
        return inline
    names_a_file = _names_a_file(key)
    # Nearly all metadata is cleared here, at little cost.
    if (
        not (names_a_file or "." in value[-8:-2] or "://" in value)
        or len(value) > _LONGEST_PATH
        or "\n" in value.strip()
    ):
        return None
    if kind := kind_by_suffix(value):
        is_surely_a_name = names_a_file or is_named(key_words(key), by=_KIND_WORDS[kind])
        return kind if is_surely_a_name or not _is_prose(key, value) else None
    # A key such as "image_dir" names media even with no suffix, unless the suffix is that of something else.
    has_suffix = re.search(r"\.[A-Za-z]\w{1,4}$", value)
    return kind_in_key(key) if names_a_file and value.strip() and not has_suffix else None


@lru_cache(4096)
def _names_a_file(key: str) -> bool:
    return not key_words(key).isdisjoint(_FILE_WORDS)


def _is_prose(key: str, text: str) -> bool:
    """Tell a sentence that ends in a file's name from a path that has spaces in it."""
    pieces = text.split()
    if len(pieces) == 1 or "/" in pieces[0] or "\\" in pieces[0]:
        return False
    if len(pieces) <= _MOST_WORDS_OF_A_NAME and key_words(key).isdisjoint(_NOTE_WORDS):
        return False  # as "rain on the roof.wav"
    return len(pieces) > 4 or pieces[-2].endswith(":") or not _PROSE_WORDS.isdisjoint(word.lower() for word in pieces)
