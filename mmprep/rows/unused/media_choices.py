"""These keys choose among a row's media, or within it: by an id, a channel, a track, an order or a size."""

from mmprep.codes import Reason
from mmprep.rows.key_words import is_named, words
from mmprep.rows.media_entries import channel_of
from mmprep.rows.media_values import kind_in_key
from mmprep.rows.row import Inference, UnusedField
from mmprep.rows.unused.base import Key, Reading, Rule, doubt, inferred, refusal
from mmprep.rows.values import as_flag

_MEDIA = words("image images img video videos vid audio frame frames media")
_PLACES = words("id ids idx index indices")
_AUDIO_IN_VIDEO = words("use with load in from has video")
_OTHER_TOOLS_SETTINGS = words("resized crop rotate rotation flip")


def _judge_ids(keys: list[UnusedField], reading: Reading) -> None:
    """An id in a row with no media is most often the name of its file. A number may need a prefix or zeros."""
    if reading.conversation and not reading.kinds and (keys := [key for key in keys if key.value not in ("", [])]):
        fix = 'List its file under "images", "videos" or "audios"'
        kind = kind_in_key(keys[0].key)
        is_a_name = kind is not None and isinstance(keys[0].value, str)
        settings = {f"fields.{kind}s": keys[0].path} if is_a_name else {}
        raise refusal(Reason.UNUSED_MEDIA, keys, "may name media, and the sample has none", fix, settings)


def _judge_channel(keys: list[UnusedField], reading: Reading) -> Inference | None:
    sounds = [ref for ref in reading.media if ref.kind == "audio"]
    chosen = {ref.options.channel for ref in sounds}
    keys = [key for key in keys if sounds and channel_of(key.value) not in (None, *chosen)]
    is_free = len(sounds) == 1 and chosen == {None} and not reading.row.is_named("audio_channel")
    if is_free and reading.conversation and [key.level for key in keys] == ["row"]:
        return inferred(keys, "the channel of the audio", audio_channel=keys[0].value)
    if keys:
        raise doubt(keys, "may choose a channel of the audio", 'Write "channel" in the audio\'s entry')
    return None


def _judge_audio_in_video(keys: list[UnusedField], reading: Reading) -> None:
    asking = [key for key in keys if as_flag(key.value)]
    if asking and reading.conversation and "video" in reading.kinds and "audio" not in reading.kinds:
        says = "asks for the video's audio, and the sample lacks it"
        raise doubt(asking, says, "Set video.with_audio", {"video.with_audio": True})


def _judge_track(keys: list[UnusedField], reading: Reading) -> None:
    if reading.kinds - {"image"} and (keys := [key for key in keys if key.value]):
        says = "may choose a track, and the file's default one is used"
        raise doubt(keys, says, "Save that track as a file of its own")


def _judge_order(keys: list[UnusedField], reading: Reading) -> None:
    files = sum(len(ref.sources) for ref in reading.media)
    for key in keys:
        is_sorted = key.value == sorted(key.value, key=lambda item: (len(str(item)), str(item)))
        if files > 1 and not is_sorted:
            says = "may give the order of the media, which is taken as it is listed"
            raise doubt([key], says, "List it in that order")


def _judge_frame_numbers(keys: list[UnusedField], reading: Reading) -> None:
    has_video_file = any(ref.kind == "video" and ref.sources[0].kind == "video" for ref in reading.media)
    if reading.conversation and has_video_file and (keys := [key for key in keys if key.value]):
        says = "may choose the frames, and the recipe has chosen them"
        raise doubt(keys, says, "Give the video as a list of frame files")


def _judge_settings(keys: list[UnusedField], reading: Reading) -> None:
    if reading.kinds and (keys := [key for key in keys if key.value]):
        raise doubt(
            keys, "is another tool's setting, which is not applied", "Write max_pixels or nframes, or change the file"
        )


def _names_an_id(key: Key) -> bool:
    is_of_a_file = bool(key.words & _MEDIA - {"frame", "frames", "media"})
    return key.level == "row" and is_of_a_file and is_named(key.words, by=words("id ids name"), beside=_MEDIA)


def _names_audio_in_video(key: Key) -> bool:
    asks = not key.words.isdisjoint(("use", "with", "load", "in"))
    return asks and is_named(key.words, by=words("audio"), beside=_AUDIO_IN_VIDEO)


def _names_a_track(key: Key) -> bool:
    is_number = key.level in ("row", "entry") and key.type is int
    return is_number and is_named(key.words, by=words("track stream"), beside=words("audio video index idx"))


def _names_an_order(key: Key) -> bool:
    is_order = is_named(key.words, by=words("order permutation"), beside=_MEDIA)
    is_of_images = "image" in key.words and is_named(key.words, by=words("idx index indices"), beside=_MEDIA)
    return key.level == "row" and key.type is list and (is_order or is_of_images)


def _names_frame_numbers(key: Key) -> bool:
    is_of_frames = not key.words.isdisjoint(("frame", "frames"))
    return key.level in ("row", "entry") and is_of_frames and is_named(key.words, by=_PLACES, beside=_MEDIA)


def _names_a_setting(key: Key) -> bool:
    is_setting = bool(key.words & _OTHER_TOOLS_SETTINGS) or key.words == {"num", "frames"}
    return key.level in ("entry", "part") and is_setting


RULES = (
    Rule(_names_an_id, _judge_ids),
    Rule(
        lambda key: (
            not key.in_list and is_named(key.words, by=words("channel"), beside=_PLACES | {"audio", "selector"})
        ),
        _judge_channel,
    ),
    Rule(_names_audio_in_video, _judge_audio_in_video),
    Rule(_names_a_track, _judge_track),
    Rule(_names_an_order, _judge_order),
    Rule(_names_frame_numbers, _judge_frame_numbers),
    Rule(_names_a_setting, _judge_settings),
)
