"""The Qwen-VL pipeline is qwen-vl-utils, which samples and resizes, and then the processor."""

import logging
from typing import Any

import msgspec

from mmprep.families.references.base import ChatReference, SourceMedia
from mmprep.manifest.parsed import MediaOptions


class QwenReference(ChatReference):
    packages = ("torchvision", "qwen_vl_utils")

    def media_arguments(self, media: list[SourceMedia]) -> dict[str, Any] | None:
        return {**(super().media_arguments(media) or {}), "do_resize": False}

    def item_arguments(self, item: SourceMedia) -> dict[str, list[Any]]:
        kind, patch_size = item.ref.kind, self.processor.image_processor.patch_size
        request = {kind: item.path} | _request(msgspec.structs.asdict(getattr(self.recipe, kind)), item.ref.options)
        if kind == "image":
            return {"images": [_qwen_vl_utils().fetch_image(request, patch_size)]}
        frames, about = _qwen_vl_utils().fetch_video(request, patch_size, return_video_metadata=True)
        return {"videos": [frames], "video_metadata": [about]}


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
