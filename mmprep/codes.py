"""Every reason to reject a row or to leave it out, and every warning, is listed here, with its meaning.

The codes are stored in datasets and read by users' scripts, so a released one never changes. The manual's tables
of codes are generated from this module.
"""

from enum import StrEnum
from typing import Self

from msgspec import Struct


class _Code(StrEnum):
    meaning: str

    def __new__(cls, code: str, meaning: str = "") -> Self:
        member = str.__new__(cls, code)
        member._value_ = code
        member.meaning = meaning
        return member


class Reason(_Code):
    """A reason says why a row was rejected."""

    BAD_JSON = "bad_json", "The line is not JSON"
    BAD_CSV = "bad_csv", "The row of a CSV file has a stray quote, or more or fewer cells than the header"
    BAD_CUT = "bad_cut", "The audio of a Lhotse cut cannot be reproduced, or would not match its text"
    BAD_ENCODING = "bad_encoding", "The line is not UTF-8"
    ROW_TOO_LARGE = "row_too_large", "The row is over 256 MiB, or nested over 100 levels"
    UNKNOWN_SHAPE = "unknown_shape", "The row's keys fit no known shape"
    BAD_FIELD = "bad_field", "A field is missing, or its value is of the wrong kind"
    BAD_ROLE = "bad_role", "A turn has no role, or an unknown one"
    BAD_MEDIA_ENTRY = "bad_media_entry", "A media entry is no path, URL or inline file"
    BAD_GROUP = "bad_group", "The field that `bucket.group_by` names is missing, or is not text"
    BAD_LANGUAGE = (
        "bad_language",
        "The row's language is missing, unclear, unknown to the model, or not its text's",
    )
    BAD_TRANSCRIPT = "bad_transcript", "Nobody could say the transcript in the time, or it holds a control token"
    BAD_TURNS = "bad_turns", "The turns do not alternate, or a tool's reply belongs to no call"
    AMBIGUOUS_CAPTION = "ambiguous_caption", "The text may be one caption, several, or a question"
    AMBIGUOUS_BOXES = "ambiguous_boxes", "The text holds boxes in pixels, and the image is resized"
    UNUSED_MEDIA = (
        "unused_media",
        "The row holds or names media that the sample would lack",
    )
    UNUSED_FIELD = (
        "unused_field",
        "The row has a field that changes its meaning, and the sample would be wrong without it",
    )
    PREFERENCE_PAIR = (
        "preference_pair",
        "The row has a chosen and a rejected answer",
    )
    BAD_PAIR = "bad_pair", "The row's chosen and rejected sides make no pair"
    EQUAL_ANSWERS = "equal_answers", "The model would be given the same for the chosen and the rejected side"
    MARKED_UNTRAINED = (
        "marked_untrained",
        "The row marks its answer as bad, or as not to be trained on",
    )
    PLACEHOLDER_MISMATCH = "placeholder_mismatch", "The row's tags and its media do not pair"
    GROUNDING_TAGS = (
        "grounding_tags",
        "The row's `<bbox>` and `<ref-object>` tags do not pair with its `objects`, or the model has no box format",
    )
    BAD_BOX = "bad_box", "A box of `objects` is malformed, reversed or outside its image, or names no image"
    NOTHING_TO_TRAIN = "nothing_to_train", "The row has no answer, or none is left after a cut"
    EMPTY_PROMPT = "empty_prompt", "The row has no question"
    NO_CAPTION = "no_caption", "The clip has no caption"
    TEMPLATE_ERROR = "template_error", "A template fails on the row, or drops part of it"
    TEMPLATE_IGNORES_TOOLS = "template_ignores_tools", "The chat template drops the row's tools, calls or tool replies"
    TRANSFORM_ERROR = "transform_error", "The function of `--transform` fails on the row, or returns no row"
    WORKER_CRASH = (
        "worker_crash",
        "Parsing or tokenizing the row kept killing its worker",
    )
    UNSUPPORTED_MEDIA = "unsupported_media", "The model does not take that kind of media"
    MEDIA_MISSING = "media_missing", "The file is not there"
    MEDIA_AMBIGUOUS = (
        "media_ambiguous",
        "The path names different files, under several media roots or within an archive or a folder",
    )
    NOT_A_FILE = "not_a_file", "The path names a folder, a pipe or a device"
    PREPROCESSED_MISSING = "preprocessed_missing", "A video lacks its saved frames"
    PROTOCOL_REFUSED = "protocol_refused", "The row names a playlist, or a URL that may not be read"
    MEDIA_UNREADABLE = "media_unreadable", "The file is in no known format"
    MEDIA_DAMAGED = "media_damaged", "The file is cut off or corrupt"
    MEDIA_CHANGED = (
        "media_changed",
        "The file kept changing while it was read",
    )
    MEDIA_IO_ERROR = "media_io_error", "Reading the file kept failing"
    OUT_OF_MEMORY = (
        "out_of_memory",
        "Reading the file needed more memory than its worker had",
    )
    DECODE_TIMEOUT = "decode_timeout", "Reading the file hung"
    DECODE_CRASH = "decode_crash", "Reading the file kept killing its worker"
    ENCODE_FAILED = "encode_failed", "The neural encoder fails on the media or on the caption"
    MEDIA_TOO_LARGE = "media_too_large", "The media is over a limit on pixels, frames or bytes"
    DOWNLOAD_TOO_LARGE = "download_too_large", "The download is over `decode.http_max_bytes`"
    MEDIA_SHAPE = "media_shape", "The picture is thinner than the model takes"
    MEDIA_OVER_BUDGET = "media_over_budget", "Even at its smallest, the media is over `media.max_tokens_per_sample`"
    NO_AUDIO = "no_audio", "The file has no audio"
    NO_SUCH_CHANNEL = "no_such_channel", "The audio lacks the channel that was asked for"
    AUDIO_TOO_LONG = "audio_too_long", "The audio is longer than the encoder's window"
    AUDIO_TOO_SHORT = "audio_too_short", "The audio is too short for the encoder"
    SOUND_NOT_INTERLEAVED = (
        "sound_not_interleaved",
        "A video's sound is out of step with it, or only some of the row's videos have sound",
    )
    EMPTY_WINDOW = "empty_window", "The time range that was asked for lies outside the file"
    ENDS_EARLY = "ends_early", "The file ends well before the end of the part that was asked for"
    ROW_DISAGREES = "row_disagrees", "The row's frame numbers or times rest on another rate or length than its file has"
    FPS_OUT_OF_RANGE = "fps_out_of_range", "`clips.min_fps` or `clips.max_fps` drops the video"
    WINDOW_TOO_SHORT = "window_too_short", "The window has too few frames or seconds for `[clips]`"
    CHUNK_TOO_SMALL = "chunk_too_small", "An image or a time step is over `chunks.max_tokens`"
    SPLIT_CONFLICT = (
        "split_conflict",
        "The row would put one media file into both the train and the validation split",
    )
    OVERLONG = "overlong", "The sample has more tokens than a pack"
    TOO_MANY_VISUAL_TOKENS = "too_many_visual_tokens", "The sample is over `pack.max_visual_tokens`"
    OUT_OF_RANGE = "out_of_range", "The sample's size lies outside the limits of `[bucket]`"
    INCOMPLETE_BATCH = "incomplete_batch", "`bucket.drop_last` drops the sample's batch"


class LeftOut(_Code):
    """A row that is left out on purpose is counted under one of these, and is no reject."""

    FILTERED = "filtered", "The function of `--transform` gave nothing for the row"
    NOT_IN_SHARE = "not_in_share", "The row is not in its source's `fraction`"
    EXCLUDED = "excluded", "The file of `rows.exclude` lists the row"
    ERASED = "erased", "`mmprep erase` has removed the row, or one of its media files"
    DUPLICATE = "duplicate", '`rows.duplicates` is `"drop"`, and an earlier sample has the same text and media'
    IN_VALIDATION = "in_validation", "The validation split has the same sample, or one of its media files"
    NEAR_COPY = "near_copy", "The validation split has one of its pictures or videos, encoded otherwise or resized"
    BEYOND_WINDOWS = "beyond_windows", "`[clips]` takes no window from this part of the video"
    TOO_SHORT = "too_short", "The window or the scene is shorter than every clip of `[clips]`"
    BLACK = "black", "Most of the clip's frames are black"
    FROZEN = "frozen", "Nothing moves in the clip"


class WarningCode(_Code):
    """A warning describes a sample that is right. A sample that may be wrong is a reject."""

    TAGS_ADDED = "tags_added", "Placeholders were added for media that had none"
    TAGS_REMOVED = "tags_removed", "Placeholders that had no media were removed"
    NO_GROUND_TRUTH = (
        "no_ground_truth",
        "The prompt has no ground truth",
    )
    TRUNCATED = "truncated", "The sample was cut by `pack.overlong`"
    MEDIA_SHRUNK = "media_shrunk", "The media was shrunk to `media.max_tokens_per_sample`"
    FRAMES_CAPPED = "frames_capped", "A limit of the recipe left fewer frames than were asked for"
    FRAMES_CLAMPED = "frames_clamped", "The video has fewer frames than were asked for"
    FRAME_RATE_ASSUMED = "frame_rate_assumed", "A list of frames has no `sample_fps`, so 2 was taken"
    VARIABLE_FRAME_RATE = "variable_frame_rate", "Frames were sampled by their real times"
    CAPTION_SHARED = "caption_shared", "The clip is one of several that `[clips]` cuts from a captioned window"
    AUDIO_CUT = "audio_cut", "The audio was cut by `audio.overlong`"
    NO_SOUND_TRACK = "no_sound_track", "`video.with_audio` is set, and the video is silent"
    PREPROCESSED_UNUSABLE = "preprocessed_unusable", "The video was decoded in place of its saved frames"
    ROW_DISAGREES = (
        "row_disagrees",
        "The row states another rate or length than its file has, and nothing rests on it",
    )
    REASONING_DROPPED = "reasoning_dropped", "The chat template left out the reasoning of a turn that is only history"
    END_TOKEN_ADDED = (
        "end_token_added",
        "The chat template ends an answer with no token, so the model's EOS token was added",
    )


class SampleWarning(Struct, frozen=True, array_like=True):
    """A warning about one sample. A dataset stores it as its text, "code: what happened"."""

    code: WarningCode
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def code_of(stored_warning: str) -> str:
    """Return the code of a warning as a dataset stores it. A later release may have written one that we lack."""
    return stored_warning.partition(":")[0]
