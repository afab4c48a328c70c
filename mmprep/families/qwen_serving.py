"""The Qwen-VL models are served with qwen-vl-utils, whose rules for frames and sizes the build follows."""

from typing import TYPE_CHECKING

from mmprep.families.qwen_geometry import MAX_FRAME_TOKENS
from mmprep.families.serving import Arguments, Caveat, Serving, frame_arguments
from mmprep.recipe.schema import Recipe, VideoSettings

if TYPE_CHECKING:
    from mmprep.families.qwen import Qwen2VL

_OWN_SAMPLING = Caveat(
    "video_files",
    "Given a video file, the processor and vLLM's server choose frames and sizes by their own rules, which only come "
    "near the trained ones. Give them the frames and the metadata from qwen-vl-utils, with the processor's arguments.",
)
DROPPED_METADATA = Caveat(
    "vllm_video_metadata",
    "vLLM 0.24 drops a video's metadata, so second_per_grid_ts, and with it the video's positions in time, is wrong. "
    "Check that value in the version that you serve with.",
)


def qwen_serving(
    family: "Qwen2VL", recipe: Recipe, *, sizes_whole_videos: bool = False, video_caveats: tuple[Caveat, ...] = ()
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
    most_frames = frames.get("nframes") or video.max_frames
    return Serving(
        parts={
            "image_processor": _with_size(image["min_pixels"], image["max_pixels"]),
            "video_processor": _video_processor(family, video, frames, sizes_whole_videos),
        },
        replaced_fields=("min_pixels", "max_pixels", "focus_size", "focus_steps"),
        qwen_vl_utils={
            "image": image,
            "video": frames | pixels,
            "process_vision_info": {"image_patch_size": family.patch_size, "return_video_metadata": True},
        },
        processor_arguments={"do_resize": False, "do_sample_frames": False},
        vllm={
            "--mm-processor-kwargs": image,
            "--media-io-kwargs": {"video": {"num_frames": most_frames} | ({"fps": video.fps} if video.fps else {})},
        },
        caveats=_chunk_caveats(family),
        video_caveats=(_OWN_SAMPLING, *video_caveats),
    )


def _with_size(least: int | None, most: int | None) -> Arguments:
    """Return limits on pixels in both spellings, since versions of transformers differ in which one they prefer."""
    return {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": least, "max_pixels": most}


def _video_processor(family: "Qwen2VL", video: VideoSettings, frames: Arguments, sizes_whole_videos: bool) -> Arguments:
    """Return the nearest that the video processor's own settings come to the recipe. None removes a setting."""
    if "nframes" in frames:  # Some have a default rate, and refuse a number beside that. Any rate will do here.
        frames = {"fps": 2, "min_frames": frames["nframes"], "max_frames": frames["nframes"]}
    step, least = family.temporal_patch_size, video.min_pixels or family.unit**2
    most = max(least, min(MAX_FRAME_TOKENS * family.unit**2, video.max_pixels or 2**31))
    if not sizes_whole_videos:
        return frames | _with_size(least, most) | {"num_frames": None}
    total = min(most * frames["max_frames"], (video.total_pixels or 2**31) * step)
    size = {"shortest_edge": least * step, "longest_edge": max(least * step, total)}
    return frames | {"size": size, "min_pixels": None, "max_pixels": None, "num_frames": None}


def _chunk_caveats(family: "Qwen2VL") -> tuple[Caveat, ...]:
    if family.focus_size == 1:
        return ()
    side, frames = family.unit * family.focus_size, family.temporal_patch_size * family.focus_steps
    message = (
        f"[chunks] made each side a multiple of {side} pixels, and each video's frames a multiple of {frames}. No "
        "processor does that. Give qwen-vl-utils such values as resized_height, resized_width and nframes."
    )
    return (Caveat("chunk_grids", message),)
