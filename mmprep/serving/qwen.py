"""The Qwen-VL models are served with qwen-vl-utils, whose rules for frames and sizes the build follows."""

import math

from mmprep.config.recipe import Recipe, VideoSettings
from mmprep.models.qwen.geometry import frame_pixel_limits
from mmprep.models.qwen.vl import Qwen2VL
from mmprep.serving.base import Arguments, Caveat, Serving, frame_arguments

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
