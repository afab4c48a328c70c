"""A video with a caption or with captioned windows, or an image with a caption, for the task "clips"."""

from typing import Any

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows import captions
from mmprep.rows.dialects.unknown import unknown_shape
from mmprep.rows.media_entries import media_ref, row_level_options
from mmprep.rows.media_fields import sole_entry
from mmprep.rows.parsed import Clip, MediaOptions, ParsedRow, Window
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.rows.values import as_json, as_number, as_text, bad_field

SHAPES = (("video", "caption", "chunk_index", "start_frame", "end_frame"),)
FIELD_NAMES = (*SHAPES[0], "image", "video_start", "video_end", "sample_fps")
_WINDOW_KEYS = ("start_frame", "end_frame")
_START_KEYS, _END_KEYS = ("start_frame", "begin_frame", "frame_start"), ("end_frame", "stop_frame", "frame_end")
WINDOW_FIELDS = ("t2w_windows", "i2w_windows_later_frames", *_WINDOW_KEYS)  # which only clips can apply


def read(row: Row, settings: ParseSettings) -> ParsedRow[Clip]:
    key = "video" if row.peek("video") is not None else "video_path"
    if (entry := row.take("video", "video_path")) is None:
        if (found := sole_entry(row, "video")) is None:
            return _read_still(row, settings)
        key, entry = found
    shared = row_level_options(row, "video")
    # These two ask other tasks for frames. Here [clips] does that, so they can only describe the file.
    video_fps, nframes = shared.pop("video_fps", None), shared.pop("nframes", None)
    ref = media_ref("video", entry, row, row.own_key(key), shared)
    if replace(ref.options, sample_fps=None, start_seconds=None, end_seconds=None, may_be_cut=False) != MediaOptions():
        raise bad_field("video", entry, "a video with no settings but a time range: [clips] chooses its frames")
    caption = row.take(settings.caption_key)
    listed = row.take(settings.windows_key)
    if caption is None and not listed and settings.caption_key == "caption":
        caption = _caption_under_other_key(row)
    if listed:
        windows = _windows(listed, row, settings, caption)
    elif caption is not None:
        start, end = (as_number(row.read(*keys), keys[0], whole=True) for keys in (_START_KEYS, _END_KEYS))
        windows = [Window(start or 0, end, as_text(caption, settings.caption_key))]
    else:
        raise RowError(
            Reason.NO_CAPTION,
            f'the row has neither "{settings.windows_key}" nor "{settings.caption_key}". '
            "Add one, or name your field with clips.windows_key or clips.caption_key.",
        )
    windows = [replace(each, caption=each.caption and captions.without_media_tags(each.caption)) for each in windows]
    has_range = bool(ref.options.start_seconds) or ref.options.end_seconds is not None
    if has_range and [(window.start, window.end) for window in windows] != [(0, None)]:
        raise RowError(Reason.BAD_FIELD, "the row gives both a time range and frame numbers. Keep one.")
    frames = _stated(row.read("num_frames", "nb_frames", "total_frames", "frame_count") or nframes)
    clip = Clip(
        windows,
        as_number(row.read("chunk_index"), "chunk_index", whole=True),
        _stated(row.read("fps", "framerate", "frame_rate") or video_fps),
        round(frames) if frames else None,
    )
    return ParsedRow(clip, [ref])


def _read_still(row: Row, settings: ParseSettings) -> ParsedRow[Clip]:
    found = ("image", row.take("image")) if row.peek("image") is not None else sole_entry(row, "image")
    if found is None:
        raise unknown_shape(row, list(SHAPES))
    key, entry = found
    ref = media_ref("image", entry, row, row.own_key(key))
    if ref.options != MediaOptions():
        raise bad_field("image", entry, "an image with no settings: [clips] chooses its size")
    caption = row.take(settings.caption_key)
    if caption is None and settings.caption_key == "caption":
        caption = _caption_under_other_key(row)
    text = None if caption is None else captions.without_media_tags(as_text(caption, settings.caption_key))
    return ParsedRow(Clip([Window(0, None, text)], None, None, None), [ref])


def _caption_under_other_key(row: Row) -> str | None:
    if captions.is_exchange(row):
        return None
    key = captions.PROMPT_KEY if captions.has_bare_prompt(row) else captions.first_key(row, captions.CAPTION_KEYS)
    if key is None or (key == captions.PROMPT_KEY and captions.is_request(row.peek(key))):
        return None
    return captions.caption_text(row.take(key), row.own_key(key))


def _stated(value: Any) -> float | None:
    """What a row says about its file is only compared with the file, so a value that is no number is let pass."""
    try:
        return as_number(value, "")
    except RowError:
        return None


def _windows(listed: Any, row: Row, settings: ParseSettings, row_caption: Any) -> list[Window]:
    wanted = 'a list of objects with "start_frame" and "end_frame"'
    listed = as_json(listed, settings.windows_key, wanted)
    if not isinstance(listed, list) or not listed or not all(isinstance(window, dict) for window in listed):
        raise bad_field(settings.windows_key, listed, wanted)
    windows = []
    for window in listed:
        start, end = (as_number(window.get(key), key, whole=True) for key in _WINDOW_KEYS)
        if start is None or end is None:
            raise bad_field(settings.windows_key, window, wanted)
        caption = window.get(settings.caption_key)
        caption = row_caption if caption is None else caption
        windows.append(Window(start, end, None if caption is None else as_text(caption, settings.caption_key)))
        row.leave(window, (*_WINDOW_KEYS, settings.caption_key), row.own_key(settings.windows_key), "object")
    return windows
