"""Each family's processor is set here to treat media as a recipe does."""

import dataclasses
import math
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

from mmprep.config.recipe import Recipe, VideoSettings
from mmprep.errors import UsageError
from mmprep.models.base import Family
from mmprep.models.llava_next import LlavaNext
from mmprep.models.qwen.audio import Qwen2Audio
from mmprep.models.qwen.geometry import frame_pixel_limits
from mmprep.models.qwen.omni import QwenOmni
from mmprep.models.qwen.vl import Qwen2VL, Qwen3VL
from mmprep.models.smolvlm import Idefics3, SmolVLM
from mmprep.models.text_llm import TextLLM
from mmprep.models.whisper import Whisper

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


_OWN_SAMPLING = Caveat(
    "video_files",
    "Given a video file, vLLM's server and the processor take frames up to one step earlier than in training, and for "
    "under 1% of lengths one frame more. For the very same frames, give either the output of qwen-vl-utils, with the "
    "processor's arguments.",
)
_FLOOR_MARGIN = 1.05  # Neither qwen-vl-utils nor the processors shrink a frame below this many times its least size.
_SHARE_OF_BUDGET = 0.9  # Qwen2-VL's video processor spends this much of its `max_video_tokens`.


def qwen_serving(
    family: Qwen2VL, recipe: Recipe, *, sizes_whole_videos: bool = False, video_caveats: tuple[Caveat, ...] = ()
) -> Serving:
    """`sizes_whole_videos` is for a video processor whose limits on pixels count all frames together."""
    video = recipe.video
    image = {"min_pixels": recipe.image.min_pixels, "max_pixels": recipe.image.max_pixels}
    pixels = {"min_pixels": video.min_pixels, "max_pixels": video.max_pixels, "total_pixels": video.total_pixels}
    pixels = {key: value for key, value in pixels.items() if value is not None}
    frames = frame_arguments(video, count_name="nframes")
    if "nframes" in frames:  # The build rounds a number to whole time steps, and then keeps within max_frames.
        step = family.temporal_patch_size
        most = (video.max_frames or frames["nframes"]) // step * step
        frames["nframes"] = max(step, min(round(frames["nframes"] / step) * step, most))
    count = frames.get("nframes")
    # Some processors have a default rate, and refuse a number beside that. Between equal limits, any rate will do.
    sampling = {"fps": 2, "min_frames": count, "max_frames": count} if count else dict(frames)
    sampling["min_frames"] += -sampling["min_frames"] % family.temporal_patch_size
    sizing = _video_sizing(family, video, count, sizes_whole_videos)
    image_sizing = _with_size(image["min_pixels"], image["max_pixels"])
    # A setting of None is removed.
    old_spelling = (
        dict.fromkeys(("min_pixels", "max_pixels")) if sizes_whole_videos else _with_size(*sizing["size"].values())
    )
    return Serving(
        parts={
            "image_processor": image_sizing,
            "video_processor": sampling | sizing | old_spelling | {"num_frames": None},
        },
        replaced_fields=("min_pixels", "max_pixels", "focus_size", "focus_steps"),
        qwen_vl_utils={
            "image": image,
            "video": frames | pixels,
            "process_vision_info": {"image_patch_size": family.patch_size, "return_video_metadata": True},
        },
        processor_arguments={"do_resize": False, "do_sample_frames": False},
        vllm={
            "--mm-processor-kwargs": {
                "images_kwargs": {"size": image_sizing["size"]},
                "videos_kwargs": sizing | {"do_sample_frames": False},
            },
            # Unlike the loader for Qwen3-VL, this one rounds down to whole time steps, as qwen-vl-utils does.
            "--media-io-kwargs": {"video": {"video_backend": "qwen2_vl"} | sampling},
        },
        caveats=_chunk_caveats(family),
        video_caveats=(_OWN_SAMPLING, *video_caveats),
    )


def _with_size(least: int | None, most: int | None) -> Arguments:
    """Return limits on pixels in both spellings, since versions of transformers differ in which one they prefer."""
    return {"size": _size(least, most), "min_pixels": least, "max_pixels": most}


def _size(least: int | None, most: int | None) -> Arguments:
    return {"shortest_edge": least, "longest_edge": most}


def _video_sizing(family: Qwen2VL, video: VideoSettings, count: int | None, sizes_whole_videos: bool) -> Arguments:
    """Return the video processor's settings that size frames as the recipe does. `count` is a fixed number of them."""
    step, cell = family.temporal_patch_size, family.unit**2
    # With the fewest frames, each may have the most pixels that any frame gets.
    least, most = map(int, frame_pixel_limits(count=count or step, settings=video, step=step, cell=cell))
    if count or (most <= least * _FLOOR_MARGIN and not sizes_whole_videos):  # Every video has the same limits.
        frames = count if count and sizes_whole_videos else 1
        return {"size": _size(least * frames, most * frames), "cap_pixels_per_frame": False}
    most_frames = video.max_frames or step
    total = video.total_pixels or most * most_frames
    if not sizes_whole_videos:
        size, tokens = _size(least, most), math.ceil(total / cell / _SHARE_OF_BUDGET)
    elif total * step >= most * most_frames or most <= least * _FLOOR_MARGIN:
        # Every frame has one limit. The processor's floor can state it in pixels, and its cap only in whole tokens.
        size, tokens = _size(math.ceil(most / _FLOOR_MARGIN), most * most_frames), 1
    else:
        size, tokens = _size(least, total * step), most // cell
    return {"size": size, "cap_pixels_per_frame": True, "max_video_tokens": tokens}


def _chunk_caveats(family: Qwen2VL) -> tuple[Caveat, ...]:
    if family.focus_size == 1:
        return ()
    side, frames = family.unit * family.focus_size, family.temporal_patch_size * family.focus_steps
    message = (
        f"[chunks] made each side a multiple of {side} pixels, and each video's frames a multiple of {frames}. No "
        "processor does that. Give qwen-vl-utils such values as resized_height, resized_width and nframes."
    )
    return (Caveat("chunk_grids", message),)


_EVERY_FRAME_FPS = 1000  # The processor has no fixed number of frames. At this rate it always takes its most.
_TIMING = Caveat(
    "omni_timing",
    "The processor takes a video's time from its argument fps, and not from the video. Pass the rate of the frames "
    "that were taken. With video.with_audio, also pass load_audio_from_video=True to the processor, and "
    "use_audio_in_video=True to the model. vLLM then needs as many audio items as videos.",
)


@singledispatch
def serving_for(family: Family, recipe: Recipe) -> Serving:
    """Return the settings under which a model of this family is served what `recipe` trained it on."""
    raise UsageError(
        f"There is no processor to save for {family.title}: mmprep knows none that repeats what it does to media. "
        "`mmprep info --json` gives the recipe, for your own preprocessing."
    )


@serving_for.register
def _idefics3(family: Idefics3, recipe: Recipe) -> Serving:
    image = {"size": {"longest_edge": family.image_edge(recipe.image, 1.0)}}
    flags = {"--mm-processor-kwargs": image}
    return Serving(parts={"image_processor": image}, replaced_fields=("longest_edge",), vllm=flags)


@serving_for.register
def _llava_next(family: LlavaNext, recipe: Recipe) -> Serving:
    message = (
        "The processor takes no videos. Give each frame as an image: as many as video_frames says, evenly spaced "
        "from the first frame to the last."
    )
    return Serving(
        parts={"image_processor": {}},
        video_frames=frame_arguments(recipe.video),
        video_caveats=(Caveat("frames_as_images", message),),
    )


@serving_for.register
def _qwen2_audio(family: Qwen2Audio, recipe: Recipe) -> Serving:
    return Serving(parts={"feature_extractor": {}})


@serving_for.register
def _omni(family: QwenOmni, recipe: Recipe) -> Serving:
    visual = qwen_serving(family, recipe, video_caveats=(_TIMING,))
    return dataclasses.replace(visual, parts={"feature_extractor": {}} | visual.parts)


@serving_for.register
def _qwen2_vl(family: Qwen2VL, recipe: Recipe) -> Serving:
    return qwen_serving(family, recipe)


@serving_for.register
def _qwen3_vl(family: Qwen3VL, recipe: Recipe) -> Serving:
    return qwen_serving(family, recipe, sizes_whole_videos=True)


@serving_for.register
def _smolvlm(family: SmolVLM, recipe: Recipe) -> Serving:
    video = recipe.video
    image = {"size": {"longest_edge": family.image_edge(recipe.image, 1.0)}}
    fps, most = video.fps or _EVERY_FRAME_FPS, video.num_frames or video.max_frames
    size = {"longest_edge": family.video_longest_edge}
    frames: dict[str, Any] = {"size": size, "fps": fps, "num_frames": most, "do_sample_frames": True}
    frames["video_sampling"] = {"fps": fps, "max_frames": most, "video_size": size}
    caveats = [Caveat("vllm_video", "The arguments for vLLM cover only images. Serve videos with transformers.")]
    if recipe.prompt.chat_template:
        message = "For a video part the processor uses a template of its own. Write <video> as text in its place."
        caveats.append(Caveat("video_template", message))
    if video.fps and (video.min_frames or 1) > 1:
        message = f"The processor has no video.min_frames. Raise fps where it gives under {video.min_frames}."
        caveats.append(Caveat("min_frames", message))
    return Serving(
        parts={"image_processor": image, "video_processor": frames},
        replaced_fields=("longest_edge", "video_longest_edge", "fps", "max_frames"),
        vllm={"--mm-processor-kwargs": image},
        video_caveats=tuple(caveats),
    )


@serving_for.register
def _text_llm(family: TextLLM, recipe: Recipe) -> Serving:
    raise UsageError(
        "A text-only model has no processor to save. Serve it with its own tokenizer, and with the recipe's "
        "prompt.chat_template if that was set."
    )


@serving_for.register
def _whisper(family: Whisper, recipe: Recipe) -> Serving:
    default = f", {recipe.audio.language!r} unless its row named another" if recipe.audio.language else ""
    message = f"Each transcript began with its language{default}. Give generate() the language and the task."
    caveats = (Caveat("language", message),) if family.multilingual else ()
    return Serving(parts={"feature_extractor": {}}, caveats=caveats)
