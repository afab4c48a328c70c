"""Frames that another tool has sampled and saved with `torch.save`, as {"frames": …, "metadata": …}."""

import warnings
from typing import Any

import numpy as np

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.content import open_media
from mmprep.io.limits import MAX_SAMPLE_BYTES, check_sample_bytes, check_sample_frames
from mmprep.io.retry import is_transient
from mmprep.io.types import MediaFile
from mmprep.media.types import VideoProbe


def _unreadable(cause: str) -> RowError:
    return RowError(
        Reason.MEDIA_UNREADABLE,
        f'{cause}. Save {{"frames": a [T, 3, H, W] tensor, "metadata": {{"fps": …, "frames_indices": […]}}}}, '
        'or set video.preprocessed = "never".',
    )


def load_frames(file: MediaFile) -> tuple[np.ndarray, VideoProbe]:
    """Return uint8 [T, H, W, 3], and the frames' metadata."""
    import torch

    check_sample_bytes(file.size // 4)
    with open_media(file) as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            saved = torch.load(stream, map_location="cpu", weights_only=True)
        except Exception as error:  # The restricted unpickler raises many types.
            if is_transient(error):
                raise
            raise _unreadable("it is not a file of plain tensors, lists and numbers") from error
    frames = saved.get("frames") if isinstance(saved, dict) else None
    if not isinstance(frames, torch.Tensor) or frames.ndim != 4 or not 0 < frames.numel() <= MAX_SAMPLE_BYTES:
        raise _unreadable('it has no usable "frames" tensor')
    check_sample_frames(len(frames))
    if frames.shape[1] == 3:
        frames = frames.permute(0, 2, 3, 1)
    if frames.shape[3] != 3 or frames.min().item() < -64:
        raise _unreadable("its frames are not RGB")
    if frames.is_floating_point():
        if frames.min() < -0.25 and frames.max() < 8:
            raise _unreadable("its frames are normalised, and must be 0 to 255")
        frames = (frames.float() * (255 if frames.max() <= 1 else 1)).round()
    pixels = frames.detach().clamp(0, 255).to(torch.uint8).contiguous().numpy()
    return pixels, _probe(pixels, saved.get("metadata"))


def _probe(pixels: np.ndarray, metadata: Any) -> VideoProbe:
    try:
        fps = float(metadata["fps"])
        indices = tuple(int(index) for index in metadata.get("frames_indices", range(len(pixels))))
        total = round(float(metadata.get("total_num_frames") or indices[-1] + 1))
    except (TypeError, KeyError, ValueError, IndexError, AttributeError, OverflowError) as error:
        raise _unreadable('its "metadata" gives no fps or frame indices') from error
    if len(indices) != len(pixels) or not 0 < fps < 1e6 or min(indices) < 0 or not 0 < max(total, *indices) < 2**31:
        raise _unreadable(f'its "metadata" does not fit its {len(pixels)} frames')
    return VideoProbe(pixels.shape[1:3], len(pixels), fps, "torch", saved_indices=indices, saved_total=max(total, 1))
