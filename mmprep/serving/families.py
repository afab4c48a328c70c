"""Each family's processor is set here to treat media as a recipe does."""

import dataclasses
from functools import singledispatch
from typing import Any

from mmprep.config.recipe import Recipe
from mmprep.errors import UsageError
from mmprep.models.base import Family
from mmprep.models.idefics3 import Idefics3
from mmprep.models.llava_next import LlavaNext
from mmprep.models.qwen.audio import Qwen2Audio
from mmprep.models.qwen.omni import QwenOmni
from mmprep.models.qwen.vl import Qwen2VL, Qwen3VL
from mmprep.models.smolvlm import SmolVLM
from mmprep.models.text_llm import TextLLM
from mmprep.models.whisper import Whisper
from mmprep.serving.base import Caveat, Serving, frame_arguments
from mmprep.serving.qwen import qwen_serving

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
