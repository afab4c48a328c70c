"""A family says here how its processor, and the tools around it, are set to repeat what a recipe did to media."""

from dataclasses import dataclass, field
from typing import Any

from mmprep.config.recipe import VideoSettings

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Caveat:
    """This is something that training did and that no setting repeats. `message` says what to do about it."""

    code: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Serving:
    """These are the settings and arguments under which a model gets, when it is served, what it was trained on."""

    parts: dict[str, Arguments]  # each part of the processor, such as "image_processor" → the settings to change
    replaced_fields: tuple[str, ...] = ()  # the family's fields on which another checkpoint may therefore differ
    qwen_vl_utils: dict[str, Arguments] = field(default_factory=dict)  # for "image", "video" and "process_vision_info"
    processor_arguments: Arguments = field(default_factory=dict)  # for a call with the output of qwen-vl-utils
    video_frames: Arguments = field(default_factory=dict)  # where the caller has to sample a video's frames
    vllm: dict[str, Arguments] = field(default_factory=dict)  # flag → its value, as JSON
    caveats: tuple[Caveat, ...] = ()
    video_caveats: tuple[Caveat, ...] = ()  # for a dataset that has videos


def frame_arguments(video: VideoSettings, *, count_name: str = "num_frames") -> Arguments:
    """Return the settings that decide how many frames are taken: a fixed number, or a rate and its limits."""
    if video.num_frames is not None:
        return {count_name: video.num_frames}
    return {"fps": video.fps, "min_frames": video.min_frames, "max_frames": video.max_frames}
