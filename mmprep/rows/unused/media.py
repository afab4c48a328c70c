"""A row is rejected if a key that nothing used is or names media that the sample would lack."""

import os
from collections import defaultdict

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.types import Kind, MediaSource
from mmprep.rows.key_words import key_words, words
from mmprep.rows.media_values import kind_in_key, media_in
from mmprep.rows.row import UnusedField
from mmprep.rows.unused.base import Reading, doubt

# A key with one of these words says where the sample's media came from, or is a small copy of it.
_ORIGIN_WORDS = words("source sources src orig original origin raw parent link license licence id ids")
_COPY_WORDS = words("thumbnail thumb preview poster cover avatar")


class UnusedMedia(RowError):
    """This reject knows the keys that hold the media, by kind, so that a mapping can be tried for them."""

    def __init__(self, found: dict[Kind, list[UnusedField]]) -> None:
        keys = [key for own in found.values() for key in own]
        says = f"holds or names {' and '.join(found)} that the sample would lack"
        error = doubt(keys, says, "List it with the row's media")
        super().__init__(Reason.UNUSED_MEDIA, error.cause, error.settings)
        self.found = found


def unused_media(unused_fields: list[UnusedField], reading: Reading) -> dict[Kind, list[UnusedField]]:
    """Return, by kind, the keys whose values are or name media that the sample would lack."""
    found: dict[Kind, list[UnusedField]] = defaultdict(list)
    for unused_field in unused_fields:
        if isinstance(unused_field.value, int | float):
            continue
        for kind, value in media_in(unused_field.key, unused_field.value):
            if not _is_about_the_media(unused_field.path, kind, value, reading) and not reading.row.is_plain(
                unused_field.path
            ):
                found[kind].append(unused_field)
                break
    return found


def refuse_unused_media(unused_fields: list[UnusedField], reading: Reading) -> None:
    """Raise `UnusedMedia` if the sample would be made without some of the row's media."""
    if found := unused_media(unused_fields, reading):
        raise UnusedMedia(found)


def _is_about_the_media(path: str, kind: Kind, value: str | bytes, reading: Reading) -> bool:
    """Say whether a value only describes the sample: it is its media again, or says where that came from."""
    if f"<{kind}>" in reading.question:
        return False  # A tag is waiting for it.
    refs, own_words = reading.parsed.media if reading.parsed else [], key_words(path)
    is_url = isinstance(value, str) and value.startswith(("http://", "https://"))
    if not refs:
        return is_url and not own_words.isdisjoint(_ORIGIN_WORDS | _COPY_WORDS) and kind_in_key(path) is None
    if not own_words.isdisjoint(_ORIGIN_WORDS | _COPY_WORDS) and isinstance(value, str):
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
