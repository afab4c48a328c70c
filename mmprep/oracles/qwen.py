"""The pipeline of the Qwen models is qwen-vl-utils, which samples and resizes, and then the processor."""

import logging
from collections.abc import Mapping
from typing import Any
from unittest import mock

import msgspec
import numpy as np
import torch
from PIL import Image

from mmprep.config.recipe import Recipe
from mmprep.errors import UsageError
from mmprep.media.types import video_metadata
from mmprep.models.base import Family
from mmprep.models.transformers_versions import installed_release
from mmprep.oracles.base import Case, ChatReference, SourceMedia, TheirDecoderError, resized_width_first
from mmprep.rows.parsed import MediaOptions, MediaRef, Turn


class QwenReference(ChatReference):
    packages = ("torchvision", "qwen_vl_utils")

    def media_arguments(self, media: list[SourceMedia]) -> dict[str, Any]:
        arguments: dict[str, Any] = super().media_arguments(media) | {"do_resize": False}
        if "videos" in arguments and (installed_release() or (5, 0)) < (5, 0):  # Later ones read it from the metadata.
            arguments["fps"] = [_sampled_fps(about) for about in arguments["video_metadata"]]
        return arguments

    def frame_numbers(self, ref: MediaRef, *, frames: int, fps: float) -> list[int] | None:
        utils, request = _qwen_vl_utils(), self._request_for(ref)
        try:
            first, last, frames = utils.calculate_video_frame_range(request, frames, fps)
            count = utils.smart_nframes(request, frames, fps)
        except ValueError:  # The video is too short for it.
            return None
        return torch.linspace(first, last, count).round().long().tolist()

    def _request_for(self, ref: MediaRef) -> dict[str, Any]:
        return _request(msgspec.structs.asdict(getattr(self.recipe, ref.kind)), ref.options)

    def item_arguments(self, item: SourceMedia) -> dict[str, list[Any]]:
        utils, patch_size = _qwen_vl_utils(), self.processor.image_processor.patch_size
        request, about = self._request_for(item.ref), video_metadata(item.plan) if item.plan.kind == "video" else None
        if item.takes_planned_size:
            request["resized_height"], request["resized_width"] = item.plan.shape[1:3]
        if item.plan.kind == "image":
            size = utils.fetch_image(request | {"image": item.pictures[0]}, patch_size).size
            return {"images": [resized_width_first(item.pictures[0], size)]}
        if item.path is not None:
            frames, about = _fetch_file(item, request, patch_size)
        elif item.ref.is_frame_list and not item.takes_planned_size:
            frames = utils.fetch_video(request | {"video": item.pictures}, patch_size)
        else:
            frames = _fetch_decoded(item.pictures, request, patch_size)
        return {"videos": [frames], "video_metadata": [about]}


def _sampled_fps(metadata: dict[str, Any]) -> float:
    return len(metadata["frames_indices"]) / metadata["total_num_frames"] * metadata["fps"]


def _fetch_file(item: SourceMedia, request: dict[str, Any], patch_size: int) -> tuple[Any, dict[str, Any]]:
    """Have qwen-vl-utils decode a video, whose planned frames have been found right by a start-to-end decode."""
    request = request | {"video": item.path}
    try:
        frames, about = _qwen_vl_utils().fetch_video(request, patch_size, return_video_metadata=True)
    except (AttributeError, RuntimeError) as error:
        raise TheirDecoderError from error
    if list(map(int, about["frames_indices"])) != list(item.plan.frame_indices):
        raise TheirDecoderError
    return frames, about


def _fetch_decoded(pictures: list[Image.Image], request: dict[str, Any], patch_size: int) -> Any:
    """Have qwen-vl-utils size and resize these frames, as though its own decoder had given them."""
    utils, frames = _qwen_vl_utils(), torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2)
    readers: dict[str, Any] = dict.fromkeys(utils.VIDEO_READER_BACKENDS, lambda _: (frames, {}, 0.0))
    with mock.patch.dict(utils.VIDEO_READER_BACKENDS, readers):
        return utils.fetch_video(request | {"video": ""}, patch_size)


def _qwen_vl_utils() -> Any:
    from qwen_vl_utils import vision_process

    if vision_process.is_decord_available():
        vision_process.FORCE_QWENVL_VIDEO_READER = vision_process.FORCE_QWENVL_VIDEO_READER or "decord"
    vision_process.logger.setLevel(logging.ERROR)
    return vision_process


def _request(settings: dict[str, Any], options: MediaOptions) -> dict[str, Any]:
    """Return a recipe's section and a row's own settings, as qwen-vl-utils names them."""
    request = {
        key: settings.get(key)
        for key in ("fps", "min_frames", "max_frames", "min_pixels", "max_pixels", "total_pixels")
    }
    request |= {
        "nframes": settings.get("num_frames"),
        "video_start": options.start_seconds,
        "video_end": options.end_seconds,
    }
    for key in ("max_frames", "max_pixels", "total_pixels"):
        request[key] = min((value for value in (request[key], getattr(options, key)) if value), default=None)
    for key, ceiling in (("min_frames", "max_frames"), ("min_pixels", "max_pixels")):
        if least := getattr(options, key) or request[key]:
            request[key] = min(least, request[ceiling] or least)
    if options.fps:
        request |= {"fps": options.fps, "nframes": None}
    elif options.num_frames:
        request |= {
            "fps": None,
            "nframes": min(options.num_frames, request["nframes"] or request["max_frames"] or options.num_frames),
        }
    return {key: value for key, value in request.items() if value is not None}


class OmniReference(QwenReference):
    """Qwen-Omni adds audio. Its processor is told which audio is which video's sound."""

    def __init__(self, family: Family, recipe: Recipe, model: str | None) -> None:
        super().__init__(family, recipe, model)
        if not hasattr(self.processor, "replace_video_with_audio_token"):
            raise UsageError(
                f"This transformers has an older processor for {family.title}, which --reference cannot run. "
                'Run `pip install "transformers>=5.27"`.'
            )

    def turn_content(self, turn: Turn, case: Case) -> Any:
        """A sound track is no part of a message: the processor puts it into its video."""
        parts = [part for part in turn.parts if isinstance(part, str) or not case.plans[part].is_track]
        return super().turn_content(msgspec.structs.replace(turn, parts=parts), case)

    def item_arguments(self, item: SourceMedia) -> dict[str, list[Any]]:
        return (ChatReference if item.plan.kind == "audio" else QwenReference).item_arguments(self, item)

    def process(self, text: str, media: list[SourceMedia]) -> dict[str, Any]:
        """The processor takes one rate for all the videos of a call, so it is given each one's own as it gets there."""
        arguments = self.media_arguments(media) | _track_arguments(media) | _padding_arguments(media)
        step, expand = self.processor.video_processor.temporal_patch_size, self.processor.replace_video_token
        seconds = [
            step / (len(about["frames_indices"]) / about["total_num_frames"] * about["fps"])
            for about in arguments.get("video_metadata", ())
        ]

        def at_own_rate(video_inputs: dict[str, Any], **options: Any) -> str:
            video_inputs["video_second_per_grid"] = seconds
            return expand(video_inputs, **options)

        with mock.patch.object(self.processor, "replace_video_token", at_own_rate):
            return dict(self.processor(text=text, **self.text_options(text), **arguments))

    def rope_arguments(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        ids, tokenizer = inputs["input_ids"][0], self.tokenizer
        vision, audio = tokenizer.convert_tokens_to_ids([tokenizer.vision_bos_token, tokenizer.audio_bos_token])
        return {
            **inputs,
            "use_audio_in_video": bool(((ids[:-1] == vision) & (ids[1:] == audio)).any()),
            "audio_seqlens": inputs["feature_attention_mask"].sum(1) if "feature_attention_mask" in inputs else None,
            "second_per_grids": inputs.get("video_second_per_grid"),
        }


def _track_arguments(media: list[SourceMedia]) -> dict[str, Any]:
    """Return, for each audio, the number of the video that it is the sound of, if any is."""
    videos, owners = 0, []
    for item in media:
        videos += item.ref.kind == "video"
        if item.ref.kind == "audio":
            owners.append(videos - 1 if item.ref.is_audio_track else None)
    return {"load_audio_from_video": True, "audio_from_video_indices": owners} if set(owners) - {None} else {}


def _padding_arguments(media: list[SourceMedia]) -> dict[str, Any]:
    """Where a cut has dropped the longest clip, the others are still padded to its length."""
    padded = max((item.plan.padded_samples for item in media), default=0)
    if padded <= max((item.plan.samples for item in media), default=0):
        return {}
    return {"audio_kwargs": {"padding": "max_length", "max_length": padded}}
