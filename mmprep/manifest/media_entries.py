"""A media entry, as a row writes it, becomes a `MediaRef`."""

import base64
import binascii
from typing import Any
from urllib.parse import unquote_to_bytes

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.locations import has_password
from mmprep.manifest.parsed import MediaOptions, MediaRef
from mmprep.manifest.row import Row, as_number, kind_of
from mmprep.media.limits import MAX_SOURCE_FRAMES
from mmprep.media.types import Kind, MediaSource, SourceKind

KINDS: tuple[Kind, ...] = ("image", "video", "audio")
# Our name, the rows' names, the least value, and whether it is whole.
_OPTIONS = (
    ("fps", ("fps", "video_fps"), 1e-9, False),
    ("sample_fps", ("sample_fps",), 1e-6, False),
    ("num_frames", ("nframes",), 1, True),
    ("min_frames", ("min_frames",), 1, True),
    ("max_frames", ("max_frames",), 1, True),
    ("min_pixels", ("min_pixels",), 1, True),
    ("max_pixels", ("max_pixels",), 1, True),
    ("total_pixels", ("total_pixels",), 1, True),
    ("start_seconds", ("video_start", "offset"), 0, False),
    ("end_seconds", ("video_end",), 0, False),
    ("duration_seconds", ("duration",), 1e-9, False),
)
# Beside the media lists, a bare `fps` usually describes the file and asks for nothing.
ROW_LEVEL_OPTIONS = ("video_fps", "sample_fps", "nframes", "video_start", "video_end")
# Other tools' names for settings, which would be wrong to pass over in silence.
_FOREIGN_OPTIONS = ("start", "end", "start_time", "end_time", "resized_height", "resized_width")
_STILLS = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".heic")


def listed_media(row: Row) -> dict[Kind, list[MediaRef]]:
    """Return the media that the row lists beside its text, by kind."""
    listed: dict[Kind, list[MediaRef]] = {}
    for kind in KINDS:
        plural = row.take(f"{kind}s")
        value = plural or row.take(kind)
        if not value:
            listed[kind] = []
            continue
        shared = {name: row.take(name) for name in ROW_LEVEL_OPTIONS} if kind == "video" else {}
        one = not isinstance(value, list) or (kind == "video" and not plural and _looks_like_frames(value))
        listed[kind] = [media_ref(kind, entry, shared) for entry in ([value] if one else value)]
    return listed


def _looks_like_frames(entries: list[Any]) -> bool:
    """Tell one video's frames from several videos. Nothing is opened yet, so only their names can say."""
    names = (entry.get("path") or entry.get("image") if isinstance(entry, dict) else entry for entry in entries)
    return all(
        isinstance(name, str) and (name.lower().endswith(_STILLS) or name.startswith("data:image/")) for name in names
    )


def media_ref(kind: Kind, entry: Any, shared: dict[str, Any] | None = None) -> MediaRef:
    """`entry` may be an object within an object, as in {"image_url": {"url": …}}; each level may hold settings."""
    entry, settings = _unwrap(kind, entry)
    options = _options(kind, (shared or {}) | settings) if shared or settings else MediaOptions()
    if kind == "video" and isinstance(entry, list) and 0 < len(entry) <= MAX_SOURCE_FRAMES:
        return MediaRef(kind, tuple(source("image", _unwrap("image", frame)[0]) for frame in entry), options)
    return MediaRef(kind, (source(kind, entry),), options)


def entry_keys(kind: Kind) -> tuple[str, ...]:
    return ("bytes", kind, f"{kind}_url", f"input_{kind}", "url", "path", "value", "data", "frames")


def _unwrap(kind: Kind, entry: Any) -> tuple[Any, dict[str, Any]]:
    settings: dict[str, Any] = {}
    while isinstance(entry, dict):
        settings |= {key: value for key, value in entry.items() if value is not None}
        key = next((key for key in entry_keys(kind) if entry.get(key)), None)
        if key is None:
            raise RowError(
                Reason.BAD_MEDIA_ENTRY, f'a {kind} entry has the keys {list(entry)[:8]}. Give it "path" or "bytes".'
            )
        entry = entry[key]
        if key in ("bytes", "data") and isinstance(entry, str) and not entry.startswith("data:"):
            entry = _from_base64(entry)
    return entry, settings


def source(kind: SourceKind, entry: Any) -> MediaSource:
    if isinstance(entry, bytes):
        return _inline(kind, entry)
    if not isinstance(entry, str) or not entry.strip():
        what = "empty" if entry in ("", []) or isinstance(entry, str) else kind_of(entry)
        raise RowError(
            Reason.BAD_MEDIA_ENTRY, f"a {kind} entry is {what}. Give a path, a data URI or an object with a path."
        )
    if entry.startswith("data:") and "," in entry:
        header, _, payload = entry.partition(",")
        return _inline(kind, _from_base64(payload) if header.endswith(";base64") else unquote_to_bytes(payload))
    if has_password(entry):
        raise RowError(
            Reason.BAD_MEDIA_ENTRY, "a URL holds a password. Give credentials through the environment instead."
        )
    return MediaSource(kind, entry)


def _inline(kind: SourceKind, data: bytes) -> MediaSource:
    if not data:
        raise RowError(Reason.BAD_MEDIA_ENTRY, f"the inline {kind} is empty. Encode it again.")
    return MediaSource(kind, data=data)


def _from_base64(text: str) -> bytes:
    try:
        compact = "".join(text.split()).replace("-", "+").replace("_", "/").rstrip("=")
        return base64.b64decode(compact + "=" * (-len(compact) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise RowError(Reason.BAD_MEDIA_ENTRY, "inline media is not valid base64. Encode it again.") from None


def _options(kind: Kind, settings: dict[str, Any]) -> MediaOptions:
    values = {}
    for ours, names, least, whole in _OPTIONS:
        for name in (name for name in names if (name in ("offset", "duration")) == (kind == "audio")):
            if (number := as_number(settings.get(name), name, least=least, whole=whole)) is not None:
                values[ours] = number
    if "fps" in values and "num_frames" in values:
        raise RowError(Reason.BAD_MEDIA_ENTRY, 'a video has both "fps" and "nframes". Keep one.')
    return MediaOptions(**values, ignored=tuple(name for name in _FOREIGN_OPTIONS if name in settings))
