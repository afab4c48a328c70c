"""A media entry, as a row writes it, becomes a `MediaRef`."""

import base64
import binascii
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.limits import MAX_SOURCE_FRAMES
from mmprep.io.secrets import has_password
from mmprep.io.types import FRAME_SUFFIXES, Kind, MediaSource, SourceKind
from mmprep.rows.media_values import kind_of_inline, media_in
from mmprep.rows.parsed import MediaOptions, MediaRef
from mmprep.rows.row import Row
from mmprep.rows.times import as_seconds, is_plain_time, ranges_in, time_role
from mmprep.rows.values import as_number, kind_of, with_decimal_point

KINDS: tuple[Kind, ...] = ("image", "video", "audio")


class _Option(NamedTuple):
    ours: str  # its field in `MediaOptions`
    names: tuple[str, ...]  # Of several that an entry has, the last counts.
    least: float
    is_whole: bool = False


_VISUAL_OPTIONS = (
    _Option("fps", ("fps", "video_fps"), 1e-9),
    _Option("sample_fps", ("sample_fps",), 1e-6),
    _Option("num_frames", ("nframes",), 1, True),
    *(
        _Option(name, (name,), 1, True)
        for name in ("min_frames", "max_frames", "min_pixels", "max_pixels", "total_pixels")
    ),
    _Option("start_seconds", ("start_time", "start_seconds", "video_start"), 0),
    _Option("end_seconds", ("end_time", "end_seconds", "video_end"), 0),
)
_AUDIO_OPTIONS = (
    _Option("start_seconds", ("start_time", "start_seconds", "audio_start", "offset"), 0),
    _Option("end_seconds", ("end_time", "end_seconds", "audio_end"), 0),
    _Option("duration_seconds", ("duration",), 1e-9),
)
_VISUAL_NAMES = frozenset(name for option in _VISUAL_OPTIONS for name in option.names)
_AUDIO_NAMES = frozenset(name for option in _AUDIO_OPTIONS for name in option.names)
# These may also stand at the top of a row. There, a bare `fps` usually describes the file and asks for nothing.
ROW_LEVEL_OPTIONS: dict[Kind, tuple[str, ...]] = {
    "image": (),
    "video": ("video_fps", "sample_fps", "nframes", "video_start", "video_end"),
    "audio": ("audio_start", "audio_end", "audio_channel"),
}
_CHANNEL_NAMES = {"left": 0, "right": 1, "a": 0, "b": 1}


def row_level_options(row: Row, kind: Kind) -> dict[str, Any]:
    """Return the settings that the row gives for all its media of one kind."""
    options = {}
    for name in ROW_LEVEL_OPTIONS[kind]:
        if (value := row.take(name) if kind == "video" else row.read(name)) is not None:
            options[name] = _in_seconds(value, row.own_key(name)) if name.endswith(("start", "end")) else value
    if row.is_supplied(f"{kind}_start"):
        options["may_be_cut"] = True
    return options


def _in_seconds(value: Any, key: str) -> Any:
    """A value that is no time stays as it is, to be refused where it is read."""
    seconds = as_seconds(with_decimal_point(value), key)
    return value if seconds is None else seconds


def media_refs(kind: Kind, value: Any, row: Row, path: str, *, is_plural: bool) -> list[MediaRef]:
    """Read a field that holds one entry or a list. Under a singular key, a list of pictures is one video."""
    is_one = not isinstance(value, list) or (kind == "video" and not is_plural and _looks_like_frames(value))
    shared = row_level_options(row, kind)
    return [media_ref(kind, entry, row, path, shared) for entry in ([value] if is_one else value)]


def _looks_like_frames(entries: list[Any]) -> bool:
    """Tell one video's frames from several videos. Nothing is opened yet, so only their names can say."""
    names = (entry.get("path") or entry.get("image") if isinstance(entry, dict) else entry for entry in entries)
    return all(
        isinstance(name, str) and (name.lower().endswith(FRAME_SUFFIXES) or name.startswith("data:image/"))
        for name in names
    )


def media_ref(kind: Kind, entry: Any, row: Row, path: str, shared: dict[str, Any] | None = None) -> MediaRef:
    """`entry` may be an object within an object, as in {"image_url": {"url": …}}; each level may hold settings."""
    entry, settings = _unwrap(kind, entry, row, path)
    options = _options(kind, (shared or {}) | settings) if shared or settings else MediaOptions()
    if kind == "video" and isinstance(entry, list) and 0 < len(entry) <= MAX_SOURCE_FRAMES:
        return MediaRef(kind, tuple(source("image", _unwrap("image", frame, row, path)[0]) for frame in entry), options)
    return MediaRef(kind, (source(kind, entry),), options)


@cache
def _entry_keys(kind: Kind) -> tuple[str, ...]:
    return ("bytes", kind, f"{kind}_url", f"input_{kind}", "url", "path", "value", "data", "frames")


def source_key(kind: Kind, entry: dict[str, Any]) -> str | None:
    """Return the key under which an object has its file: a usual one, or else the only one that holds media."""
    if usual := next((key for key in _entry_keys(kind) if entry.get(key)), None):
        return usual
    holders = [
        key
        for key, value in entry.items()
        if media_in(key, value) or (isinstance(value, dict) and source_key(kind, value))
    ]
    return holders[0] if len(holders) == 1 else None


def _unwrap(kind: Kind, entry: Any, row: Row, path: str) -> tuple[Any, dict[str, Any]]:
    """Return what the objects wrap, and their settings. Their other keys are left over."""
    settings: dict[str, Any] = {}
    while isinstance(entry, dict):
        key = source_key(kind, entry)
        if key is None:
            raise RowError(
                Reason.BAD_MEDIA_ENTRY, f'its {kind} entry has the keys {list(entry)[:8]}. Give it "path" or "bytes".'
            )
        own = {
            name: value
            for name, value in entry.items()
            if value is not None and _is_setting(kind, name, value) and not row.is_plain(f"{path}.{name}")
        }
        settings |= {name: _in_seconds(value, name) if time_role(name) else value for name, value in own.items()}
        if kind != "image" and not any(time_role(name) in ("start", "end") for name in settings):
            times = {name: entry[name] for name in entry if is_plain_time(name) and not row.is_plain(f"{path}.{name}")}
            if len(ranges := ranges_in(times)) == 1:
                settings |= {"start_seconds": ranges[0].start, "end_seconds": ranges[0].end, "may_be_cut": True}
                settings.pop("duration", None)
                own |= dict.fromkeys(ranges[0].keys)
        # Beside "bytes", a "path" only says what the file was called.
        row.leave(entry, {"type", key, *own, *(["path"] if key == "bytes" else [])}, path, "entry")
        entry, path = entry[key], f"{path}.{key}"
        if key in ("bytes", "data") and isinstance(entry, str) and not entry.startswith("data:"):
            entry = _from_base64(entry)
    return entry, settings


def source(kind: SourceKind, entry: Any) -> MediaSource:
    if isinstance(entry, bytes):
        return _inline(kind, entry)
    if not isinstance(entry, str) or not entry.strip():
        what = "empty" if entry in ("", []) or isinstance(entry, str) else kind_of(entry)
        raise RowError(
            Reason.BAD_MEDIA_ENTRY, f"its {kind} entry is {what}. Give a path, a data URI or an object with a path."
        )
    if entry.startswith("data:") and "," in entry:
        header, _, payload = entry.partition(",")
        return _inline(kind, _from_base64(payload) if header.endswith(";base64") else unquote_to_bytes(payload))
    if len(entry) > 64 and "." not in entry and kind_of_inline(entry):  # bare base64, as Ollama writes it
        return _inline(kind, _from_base64(entry))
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


def _is_setting(kind: Kind, name: str, value: Any) -> bool:
    if kind != "audio":
        return name in _VISUAL_NAMES
    return name in _AUDIO_NAMES or (name == "channel" and channel_of(value) is not None)


def channel_of(value: Any) -> int | None:
    """Return the one channel that a value names, counted from 0; None if it names none, as a broadcaster's name."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, str):
        text = value.strip().lower()
        return int(text) if text.isascii() and text.isdigit() and len(text) < 3 else _CHANNEL_NAMES.get(text)
    return int(value) if type(value) in (int, float) and value in range(100) else None


def _options(kind: Kind, settings: dict[str, Any]) -> MediaOptions:
    channel = channel_of(settings.get("channel", settings.get("audio_channel")))
    values: dict[str, Any] = {"channel": channel, "may_be_cut": settings.get("may_be_cut", False)}
    for ours, names, least, is_whole in _AUDIO_OPTIONS if kind == "audio" else _VISUAL_OPTIONS:
        for name in names:
            if (number := as_number(settings.get(name), name, least=least, whole=is_whole)) is not None:
                values[ours] = number
    if "fps" in values and "num_frames" in values:
        raise RowError(Reason.BAD_MEDIA_ENTRY, 'a video has both "fps" and "nframes". Keep one.')
    return MediaOptions(**values)
