"""These find what a dataset's build did to its samples that a saved processor cannot repeat."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pyarrow.compute as pc
from msgspec.structs import replace
from PIL import ExifTags, Image

from mmprep.codes import WarningCode
from mmprep.common.units import counted
from mmprep.config.recipe import Recipe
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.reader import Reader
from mmprep.errors import RowError
from mmprep.loader.compatibility import writes_other_tokens
from mmprep.media.types import Plan, Size, VideoProbe, decode_plan
from mmprep.media.video.timeline import Timeline
from mmprep.models.base import Family
from mmprep.serving.families import Caveat, Serving
from mmprep.text.template import uses_date

UNSERVED_SIZES = "vllm_video_size"
_CHECKED_ITEMS = 1000
# What a warning means for serving. Each follows "In N samples, ".
_AFTER_WARNING = {
    WarningCode.MEDIA_SHRUNK: "the media was shrunk to media.max_tokens_per_sample. A processor has no limit for a "
    "whole sample, so lower the limits of such a request yourself.",
    WarningCode.END_TOKEN_ADDED: "the EOS token was added after each answer, since the template writes none. Stop "
    "generating at that token, and add it to the earlier answers of a conversation.",
    WarningCode.VARIABLE_FRAME_RATE: "frames were chosen by their real times, where other tools assume a steady rate. "
    "Convert such videos to a constant frame rate.",
    WarningCode.FRAMES_CLAMPED: "a video had fewer frames than were asked for. Other tools may refuse so short a "
    "video, so ask for no more frames than it has.",
    WarningCode.AUDIO_CUT: "the audio was cut to the encoder's window. Split longer audio before you serve it.",
}
# What a field of the plans means for serving, by the caveat's code. Each follows "In N media items, ".
_AFTER_TREATMENT = {
    "colours": (
        "to_srgb",
        "HDR was tone-mapped, or a colour profile was converted to sRGB. Loaders do neither, so convert such files to "
        "sRGB or BT.709 first.",
    ),
    "audio_timestamps": (
        "by_timestamps",
        "holes in the audio were filled with silence, where loaders close them. Convert such files with FFmpeg's "
        "filter aresample=async=1 first.",
    ),
    "audio_gain": ("gain", "audio that passes full scale was scaled to fit. Divide such audio by its peak first."),
}


def find_caveats(reader: Reader, recipe: Recipe, family: Family, serving: Serving, processor: Any) -> list[Caveat]:
    """Return the caveats that apply to this dataset. `processor` is the one that is being saved."""
    template = reader.version.model.chat_template
    caveats = [*serving.caveats, *_of_prompts(recipe, template), *_of_media(reader, recipe, family)]
    for code, message in _AFTER_WARNING.items():
        if count := reader.version.counts["warnings"].get(code):
            caveats.append(Caveat(str(code), f"In {counted(count, 'sample')}, {message}"))
    caveats += _of_treatments(reader)
    if reader.has_kind("video"):
        caveats += [*serving.video_caveats, *_of_video_settings(recipe), *_of_video_tokens(family, processor)]
        caveats += _of_served_sizes(reader, recipe, family, serving, processor)
    return caveats


def _of_prompts(recipe: Recipe, chat_template: str | None) -> Iterator[Caveat]:
    prompt = recipe.prompt
    if prompt.template is not None:
        yield Caveat("prompt_template", "prompt.template rewrote each question. Word your requests in the same way.")
    if prompt.response_prefix:
        yield Caveat("response_prefix", f"Each prompt ended with {prompt.response_prefix!r}. Add that to yours.")
    if prompt.enable_thinking is not None:
        message = f"A processor stores no template arguments. Pass enable_thinking={prompt.enable_thinking} each time."
        yield Caveat("template_arguments", message)
    if uses_date(chat_template or ""):
        yield Caveat("date", f"The template writes the date: {prompt.date} in training, and the day's own when served.")


def _of_treatments(reader: Reader) -> Iterator[Caveat]:
    """Look at every plan, since a few files among many may have needed one. A plan names only the fields it sets."""
    plans = reader.distinct_items(["plan"])["plan"]
    for code, (name, message) in _AFTER_TREATMENT.items():
        if count := pc.sum(pc.match_substring(plans, f'"{name}":')).as_py():
            yield Caveat(code, f"In {counted(count, 'media item')}, {message}")


def _of_video_settings(recipe: Recipe) -> Iterator[Caveat]:
    if seconds := recipe.video.snap_seconds:
        message = f"video.snap_seconds moved frames by up to {seconds:g} s to a keyframe. Other tools do not."
        yield Caveat("snapped_frames", message)
    if recipe.video.square_pixels:
        message = "video.square_pixels stretched videos whose pixels are not square. Do so before you serve one."
        yield Caveat("square_pixels", message)


def _of_media(reader: Reader, recipe: Recipe, family: Family) -> Iterator[Caveat]:
    """Look at evenly spaced items, since a dataset records neither a row's own settings nor a file's orientation."""
    items = _some_items(reader)
    pictures = [(plan, path) for plan, path in items if plan.kind != "audio"]

    if unlike := [path for plan, path in pictures if not _follows_recipe(plan, recipe, family)]:
        message = (
            f"The recipe alone gives other frames or sizes for {len(unlike):,} of {counted(len(pictures), 'item')} "
            f"checked, such as {unlike[0]}. A row's own settings, a time range, a list of frames or shrinking does "
            "that. Give such a request the same."
        )
        yield Caveat("row_settings", message)
    if any(plan.kind == "image" and _may_need_fixing(path) for plan, path in pictures):
        message = (
            "Images were turned upright by their EXIF tag, and put on white where transparent. Not every loader does "
            "that, so apply PIL.ImageOps.exif_transpose and a white background first."
        )
        yield Caveat("exif", message)
    if any(plan.kind in CODECS[recipe.decode.store].lossy_kinds for plan, _ in pictures):
        message = f"Pixels were stored as {recipe.decode.store}, so training saw a loss that serving will not have."
        yield Caveat("lossy_storage", message)
    if any(plan.channel is not None for plan, _ in items):
        message = (
            "One channel of the audio was taken, as asked or since the channels cancel, where loaders mix them. "
            "Pick it yourself."
        )
        yield Caveat("audio_channel", message)


def _some_items(reader: Reader) -> list[tuple[Plan, str]]:
    table = reader.items
    numbers = np.linspace(0, table.rows - 1, min(table.rows, _CHECKED_ITEMS), dtype=int).tolist()
    return [(decode_plan(plan), path) for plan, path in (table.row(number, ["plan", "path"]) for number in numbers)]


def _of_served_sizes(
    reader: Reader, recipe: Recipe, family: Family, serving: Serving, processor: Any
) -> Iterator[Caveat]:
    """Ask the video processor what size the flags for vLLM give each video. It cannot enlarge by the frame."""
    settings = serving.vllm.get("--mm-processor-kwargs", {}).get("videos_kwargs")
    part: Any = getattr(processor, "video_processor", None)
    if settings is None or not hasattr(part, "cap_pixels_per_frame"):
        return

    import torch  # The processor has imported it already.

    @cache
    def served_size(frames: int, size: Size) -> Size:
        # A tensor on "meta" has a shape and no pixels. The processor's own function that counts patches can be wrong.
        video = torch.empty(frames, 3, *size, dtype=torch.uint8, device="meta")
        _, rows, columns = part(videos=[video], **settings)["video_grid_thw"][0].tolist()
        return rows * part.patch_size, columns * part.patch_size

    videos = [(plan, path) for plan, path in _some_items(reader) if plan.kind == "video"]
    if unlike := [
        path
        for plan, path in videos
        if _follows_recipe(plan, recipe, family)
        and served_size(len(plan.frame_indices), plan.source_size) != plan.shape[1:3]
    ]:
        message = (
            f"No flags give {len(unlike):,} of {counted(len(videos), 'video')} checked the trained size, such as "
            f"{unlike[0]}, so these make the server refuse video files. Give LLM.generate the output of qwen-vl-utils; "
            "or build with video.num_frames, or with a video.min_pixels that enlarges no video."
        )
        yield Caveat(UNSERVED_SIZES, message)


def _follows_recipe(plan: Plan, recipe: Recipe, family: Family) -> bool:
    """Return whether a whole file like the item's would get the same frames and sizes from the recipe alone."""
    try:
        if plan.kind == "image":
            return family.plan_image(plan.source_size, recipe.image, 1.0).shape == plan.shape
        whole = Timeline.between(VideoProbe(plan.source_size, plan.source_frames, plan.source_fps), None, None)
        plain, _ = family.plan_video(whole, replace(recipe.video, snap_seconds=0.0), 1.0)
    except RowError:
        return False
    return plain.shape == plan.shape and (recipe.video.snap_seconds > 0 or plain.frame_indices == plan.frame_indices)


def _may_need_fixing(path: str) -> bool:
    """Return whether an image is turned or transparent, or is no longer there to say."""
    if not os.path.isfile(path):
        return True
    try:
        with Image.open(path) as image:
            # Image's own method reads only the header, where that of a PNG would decode the file.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
            return orientation != 1 or image.has_transparency_data
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return True


def _of_video_tokens(family: Family, processor: Any) -> Iterator[Caveat]:
    import transformers

    if writes_other_tokens(family, "video", processor):
        message = (
            f"The processor of transformers {transformers.__version__} writes other tokens around a video than the "
            "dataset has, and vLLM follows the installed version. Serve with one on which this caveat is not printed."
        )
        yield Caveat("video_spelling", message)
