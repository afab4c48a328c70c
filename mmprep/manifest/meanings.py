"""This table holds the keys that change what a sample means, where a row has one and no dialect has used it.

They are collected from the formats of LLaMA-Factory, ms-swift, TRL, axolotl, OpenAI, Ollama, NeMo and the common
benchmarks. A key that can mean only one thing is read by a dialect, and gets here only where it could not be applied.
The row is rejected where its sample would surely be wrong, and gets a warning where it may be.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mmprep.codes import Reason, WarningCode
from mmprep.manifest import conditions as when
from mmprep.manifest.conditions import Made
from mmprep.manifest.parsed import Clip, Conversation, Transcript
from mmprep.manifest.row import Level


@dataclass(frozen=True)
class Meaning:
    keys: str  # a regular expression for a whole key, in lower case and with no "_", "-" or space
    levels: tuple[Level, ...]
    holds: Callable[[Any, Made], bool]  # whether this value has that meaning in this row
    outcome: Reason | WarningCode
    cause: str  # what the key says
    fix: str  # "{start}" and "{end}" stand for the row's keys for those


_ROW: tuple[Level, ...] = ("row",)
_ROW_OR_OBJECT: tuple[Level, ...] = ("row", "object")
_IN_TURNS: tuple[Level, ...] = ("turn", "part")
_ANYWHERE: tuple[Level, ...] = ("row", "turn", "part", "entry", "object")
_ENDS = r"(video|audio|clip|segment|seg|time)?(start|begin|end|stop)(times?|s|sec|secs|seconds?|ms|ts|timestamp)?"
_RANGES = r"(start|end)frame|frame(start|end)|timestamps?|segments?|span|timespan|timerange|timereference|bound|offset"
_IGNORED, _SETTING = WarningCode.FIELD_IGNORED, WarningCode.SETTING_IGNORED

# The first entry that holds for a key counts.
MEANINGS = (
    # Which answers are good
    Meaning(
        r"(chosen|rejected)(messages|response|answer|completion|output|images|videos|audios)?"
        r"|(response|answer)(chosen|rejected)|(non)?preferredoutput",
        _ROW,
        when.is_pair,
        Reason.PREFERENCE_PAIR,
        "makes the row a preference pair, and this sample would not hold that pair",
        'Pairs need task = "preference". To fine-tune on the chosen answer alone, make it the last turn',
    ),
    Meaning(
        r"labels?|ktotag|desirable",
        _ROW,
        when.is_false,
        Reason.MARKED_UNTRAINED,
        "marks the answer as a bad one",
        "Leave such rows out",
    ),
    Meaning(
        r"ktotag|train|trainable|loss|lossweight|lossscale|sampleweight|weight",
        _ROW,
        when.is_off,
        Reason.MARKED_UNTRAINED,
        "marks the row as not to be trained on",
        "Leave such rows out",
    ),
    Meaning(
        r"label",
        _ROW,
        when.is_zero_beside_completion,
        _IGNORED,
        "may mark the answer as a bad one",
        "leave such rows out",
    ),
    Meaning(
        r"(is)?(correct|valid|good)|correctness|verified|accepted|passed|ktotag",
        _ROW_OR_OBJECT,
        when.is_false,
        _IGNORED,
        "may mark the answer as a bad one",
        "leave such rows out",
    ),
    Meaning(
        r"(is)?(rejected|deleted|bad|wrong)|skip|exclude|ignore|donottrain",
        _ROW,
        when.is_true,
        _IGNORED,
        "may mark the row as not to be trained on",
        "leave such rows out",
    ),
    Meaning(
        r"lossweight|lossscale|sampleweight",
        _ROW,
        when.is_weight,
        _IGNORED,
        "is a loss weight, and all rows weigh the same",
        "weigh whole datasets with MixedDataset",
    ),
    Meaning(
        r"split",
        _ROW,
        when.is_held_out,
        _IGNORED,
        "says that the row is held out, and it is trained on",
        "leave such rows out",
    ),
    # Which pieces of an answer are trained on
    Meaning(
        r"traindetails?|trainingdetails?|lossmask",
        _IN_TURNS,
        lambda value, made: made.is_trained and when.has_content(value),
        Reason.UNUSED_FIELD,
        "says which pieces of a turn to train on",
        'Write them as text parts, with "train": false on the others',
    ),
    Meaning(
        r"label|lossmask",
        _IN_TURNS,
        when.is_off,
        Reason.UNUSED_FIELD,
        "marks a turn as not to be trained on",
        'Write "train": false',
    ),
    Meaning(
        r"mask", _IN_TURNS, when.is_true, _IGNORED, "may mark a turn as not to be trained on", 'write "train": false'
    ),
    # Text that the sample lacks
    Meaning(
        r"refusal",
        _IN_TURNS,
        when.is_in_a_chat,
        Reason.UNUSED_FIELD,
        "is text of a turn",
        'Make it the turn\'s "content"',
    ),
    Meaning(
        r"content|value|text|parts|recipient",
        (*_IN_TURNS, "entry"),
        when.is_not_shown,
        _IGNORED,
        "is more text of a turn, and the sample lacks it",
        "give it a text part",
    ),
    Meaning(
        r"channel",
        ("turn",),
        lambda value, _: value == "analysis",
        _IGNORED,
        "marks a turn as reasoning, and it is read as an answer",
        'give it as "reasoning_content"',
    ),
    Meaning(
        r"options|choices|candidates|(option|choice)s?(list|s)?|answerchoices|answeroptions",
        _ROW_OR_OBJECT,
        when.is_not_shown,
        _IGNORED,
        "holds options that the question does not show",
        "put them in with prompt.template, as the recipe rl-video does",
    ),
    Meaning(
        r"[a-e]|a[0-4]|(option|choice)([a-e]|\d)|op[a-d]",
        _ROW,
        when.is_option_not_shown,
        _IGNORED,
        "holds options that the question does not show",
        "put them in with prompt.template, as the recipe rl-video does",
    ),
    Meaning(
        r"context|passage|input|hint|subtitles?|documents|history|system|systemprompt|systemmessage",
        _ROW,
        when.is_not_shown,
        _IGNORED,
        "may be a part of the question, and the sample lacks it",
        "put it in with prompt.template, or as a turn",
    ),
    Meaning(
        r"chattemplatekwargs|enablethinking",
        _ROW,
        when.is_in_a_chat,
        _IGNORED,
        "is a setting of the chat template for this row alone",
        "set prompt.enable_thinking",
    ),
    # Media that the sample lacks
    Meaning(
        r"(image|img|video|vid|audio)(id|ids|name)",
        _ROW,
        lambda value, made: made.is_a(Conversation) and not made.kinds and value != "",
        _IGNORED,
        "may name media, and the sample has none",
        'list its file under "images", "videos" or "audios"',
    ),
    # Which part of a file
    Meaning(
        f"{_ENDS}|{_RANGES}",
        ("entry",),
        when.has("video", Clip),
        Reason.UNUSED_FIELD,
        "gives a part of the video",
        'Give it in frames, as the row\'s "start_frame" and "end_frame"',
    ),
    Meaning(
        f"{_ENDS}|{_RANGES}",
        ("entry", *_IN_TURNS),
        when.has_timed_media,
        _SETTING,
        "may give a part of the file, and all of it is used",
        "write video_start and video_end, or for audio offset and duration, in seconds",
    ),
    Meaning(
        _ENDS,
        _ROW_OR_OBJECT,
        when.has("video", Conversation),
        _IGNORED,
        "may give a part of the video, and all of it is used",
        "unless it is the answer, map it: --set fields.video_start={start} --set fields.video_end={end}",
    ),
    Meaning(
        _ENDS,
        _ROW_OR_OBJECT,
        when.has("audio", Conversation),
        _IGNORED,
        "may give a part of the audio, and all of it is used",
        "unless it is the answer, map it: --set fields.audio_start={start} --set fields.audio_end={end}",
    ),
    Meaning(
        f"{_ENDS}|{_RANGES}",
        _ROW_OR_OBJECT,
        lambda value, made: made.is_a(Conversation) and when.has_timed_media(value, made),
        _IGNORED,
        "may give a part of the media, and all of it is used",
        "give that in seconds as video_start and video_end, or audio_start and audio_end",
    ),
    Meaning(
        f"{_ENDS}|{_RANGES}",
        _ROW,
        when.has("video", Clip),
        _IGNORED,
        "may give a part of the video, and the clip is not limited to it",
        'give that in frames, as "start_frame" and "end_frame" or as windows',
    ),
    Meaning(
        f"{_ENDS}|(start|end)(sample|frame)",
        _ROW,
        when.has("audio", Transcript),
        _IGNORED,
        "may give another part of the audio than is used",
        'give that in seconds, as "offset" and "duration" alone',
    ),
    Meaning(
        r"frame(indices|idx|ids)|frames(indices|idx)",
        ("row", "entry"),
        when.has("video", Conversation),
        _IGNORED,
        "may choose the frames, and the recipe has chosen them",
        "give the video as a list of frame files",
    ),
    Meaning(
        r"resized(height|width)|numframes|crop|rotate|rotation",
        ("entry", "part"),
        when.is_a_time,
        _SETTING,
        "is another tool's setting",
        "write max_pixels or nframes, or change the file",
    ),
    # Which audio, and in which language
    Meaning(
        r"language|lang|locale|(source|src)lang(uage)?|lang(uage)?code",
        _ANYWHERE,
        when.is_other_language,
        _IGNORED,
        "names another language than the sample is labelled with",
        "map it with fields.language",
    ),
    Meaning(
        r"channel(id|index|selector)?",
        _ANYWHERE,
        when.is_a_channel,
        _IGNORED,
        "may choose a channel of the audio",
        'write "channel" in the audio\'s entry',
    ),
    Meaning(
        r"useaudio(invideo)?|withaudio|audioinvideo|loadaudio(fromvideo)?",
        _ANYWHERE,
        when.wants_audio_track,
        _IGNORED,
        "asks for the video's audio, and the sample lacks it",
        "set video.with_audio",
    ),
    Meaning(
        r"(audio|video)(track|stream)(index|id)?|streamindex|track",
        ("row", "entry"),
        lambda value, made: type(value) is int and when.has_timed_media(value, made),
        _IGNORED,
        "may choose a track, and the file's default one is used",
        "save that track as a file of its own",
    ),
    # In which order
    Meaning(
        r"(image|images|frame|frames|video|media)?order|image(indices|idx|index)|permutation",
        _ROW,
        when.is_another_order,
        _IGNORED,
        "may give the order of the media, which is taken as it is listed",
        "list it in that order",
    ),
)


@lru_cache(4096)
def meanings_of(key: str, level: Level) -> tuple[Meaning, ...]:
    """Return the entries that may hold for a key. "start_time", "startTime" and "Start time" are one key."""
    bare = re.sub(r"[-_ ]", "", key.lower())
    return tuple(meaning for meaning in MEANINGS if level in meaning.levels and re.fullmatch(meaning.keys, bare))
