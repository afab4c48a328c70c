"""Clips are captioned runs of frames, for video generation. They need no model."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, cast

import numpy as np
from msgspec.structs import replace

from mmprep.codes import LeftOut
from mmprep.common.hashing import key_of
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import Recipe
from mmprep.errors import RowError, UsageError
from mmprep.io.limits import MAX_SAMPLE_FRAMES
from mmprep.media.types import Plan
from mmprep.models.base import Arrays, Family, Item
from mmprep.models.batch_formats import Arrangement
from mmprep.models.latents import Latents
from mmprep.models.pixels import PixelOutput
from mmprep.models.planning import PlanSettings, Probed
from mmprep.models.sampling import PIXEL_KEYS
from mmprep.rows.dialects import clips as dialect
from mmprep.rows.parsed import Clip, ParsedRow
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.tasks.base import Planned, StoredSamples, Task
from mmprep.tasks.clip_latents import encoded_arrays, encoded_inputs, with_encodings
from mmprep.tasks.clip_sizes import sizes_by_ratio
from mmprep.tasks.clip_windows import ClipDetails, PlannedClip, plan_clips, plan_still
from mmprep.text.encoded import Encoded
from mmprep.text.encoder import TextEncoder

_BATCH_CLIPS = 4
_FRAME_KEYS = ("video.fps", "video.num_frames", "video.min_frames", "video.max_frames")


class Clips(Task[Clip]):
    """A clip has no tokens. Its frame numbers are stored in their place, so its length counts frames."""

    content_type = Clip
    planned_type = ClipDetails
    details_type = ClipDetails
    field_names = dialect.FIELD_NAMES
    own_keys = ("clips", "encode.video", "encode.text", "encode.keep_pixels")
    has_varied_shapes = True
    unit = "frame"

    def own_family(self, recipe: Recipe, checkpoint: Checkpoint | None, encoders: Mapping[str, Any]) -> Family | None:
        if not encoders:
            return None
        return Latents(vae=encoders.get("video"), text=encoders.get("text"), keeps_pixels=recipe.encode.keep_pixels)

    def resolve(self, recipe: Recipe) -> Recipe:
        for key in (*PIXEL_KEYS, *_FRAME_KEYS, "video.with_audio", "chunks.max_tokens"):
            if attrgetter(key)(recipe):
                cause = "which take their frames and sizes from [clips]"
                raise UsageError(f"{key} has no meaning for clips, {cause}. Remove it.")
        if recipe.video.snap_seconds:
            raise UsageError("video.snap_seconds would break the even stride of clips. Remove it.")
        if recipe.decode.backend == "decord":
            raise UsageError("decord sees neither interlacing nor a pixel's shape. Remove decode.backend.")
        if recipe.clips.resolution is not None:
            sizes, multiple = sizes_by_ratio(recipe.clips).values(), recipe.clips.multiple or 1
            odd_sizes = [size for size in sizes if size[0] % multiple or size[1] % multiple]
            if odd_sizes and recipe.clips.fit != "inside":
                raise UsageError(
                    f"clips.resolution has the size {odd_sizes[0][1]}×{odd_sizes[0][0]}, and each side must be a "
                    f"multiple of {multiple}. Choose another, or set clips.pixels in its place."
                )
        bucket = recipe.bucket
        if bucket.budget is None and bucket.by != "duration":
            most = bucket.max_samples or _BATCH_CLIPS
            bucket = replace(bucket, max_samples=most, budget=MAX_SAMPLE_FRAMES * most)
        return replace(recipe, bucket=bucket, pack=replace(recipe.pack, seq_len=MAX_SAMPLE_FRAMES))

    def parse(self, row: Row, settings: ParseSettings) -> ParsedRow[Clip]:
        return dialect.read(row, settings)

    def plan(
        self, content: Clip, media: list[Probed], family: Family, settings: PlanSettings
    ) -> dict[int, Planned | RowError | LeftOut]:
        (video,) = media

        def planned(clip: PlannedClip) -> Planned:
            shape_key = int.from_bytes(key_of([plan.shape for plan in clip.plans])[:8])
            pixels = Planned(clip.details, [video] * len(clip.plans), clip.plans, clip.warnings, shape_key)
            return with_encodings(pixels, clip.details.caption, cast(Latents, family)) if family.encoders else pixels

        if video.ref.kind == "image":
            return {0: planned(plan_still(content, video, settings.clips))}
        by_part = plan_clips(content, video, settings)
        return {part: planned(clip) if isinstance(clip, PlannedClip) else clip for part, clip in by_part.items()}

    def encode(self, content: ClipDetails, plans: Sequence[Plan], text: TextEncoder) -> Encoded:
        encoded = Encoded.plain(plans[0].frame_indices or (0,), media_count=len(plans))
        encoded.details = content
        return encoded

    def collate(self, samples: StoredSamples, family: Family, arrangement: Arrangement, output: PixelOutput) -> Arrays:
        details: list[ClipDetails] = samples.load_details()
        indices = samples.tokens.input_ids.astype(np.int64).reshape(len(details), -1)
        inputs: Arrays = {"captions": [each.caption for each in details]}
        for name in ("source_fps", "achieved_fps", "window"):
            inputs[name] = np.array([getattr(each, name) for each in details])
        inputs |= {"first_frame": indices[:, 0].copy(), "last_frame": indices[:, -1].copy(), "frame_indices": indices}
        pixels = ([data for plan, data in items if plan.encoded is None] for items in samples.media)
        has_clip = "video" not in family.encoders or cast(Latents, family).keeps_pixels
        names = ["video", "image_context"] if has_clip else ["image_context"]
        for name, clips in zip(names, zip(*pixels, strict=True), strict=False):
            inputs[name] = _channels_first(list(clips), output)
        if family.encoders:
            inputs |= encoded_inputs(samples.media, cast(Latents, family), arrangement.pad_to)
        return inputs

    def encoded(self, items: Sequence[Item]) -> dict[str, np.ndarray]:
        return encoded_arrays(items)

    def caption(self, details: ClipDetails) -> str:
        return details.caption

    def notes(self, details: ClipDetails, plans: Sequence[Plan]) -> dict[str, Any]:
        frames = plans[0].frame_indices
        return {"window": details.window, "frames": f"{frames[0]} to {frames[-1]}"} if frames else {}


CLIPS = Clips()


def _channels_first(clips: list[np.ndarray], output: PixelOutput) -> np.ndarray:
    """Join clips [T, H, W, 3] into uint8 [B, 3, T, H, W]."""
    joined = output.allocate((len(clips), 3, *clips[0].shape[:3]), np.uint8)
    for target, frames in zip(joined, clips, strict=True):
        for number, frame in enumerate(frames):  # A frame at a time stays in the processor's cache.
            target[:, number] = frame.transpose(2, 0, 1)
    return joined
