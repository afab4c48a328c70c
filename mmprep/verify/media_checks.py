"""A stored media item is held to a plain decode of its source, and to the frames that the pipeline would choose."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
from PIL import Image

from mmprep.codes import WarningCode
from mmprep.dataset.codecs.base import MIN_IMAGE_PSNR, Codec
from mmprep.io.types import MediaSource
from mmprep.media.processed import preview_of
from mmprep.media.types import Plan, Size
from mmprep.media.views import render_views
from mmprep.oracles.base import Reference, SourceMedia, resized_width_first
from mmprep.rows.parsed import MediaRef
from mmprep.verify import plain_decode
from mmprep.verify.findings import Evidence, MismatchError
from mmprep.verify.plain_decode import plain_frame_paths

_MIN_AUDIO_PSNR = 25  # Resamplers differ in what they keep near the highest frequency.
_CANCELLED_SHARE = 0.1  # Channels cancel if their sum has less than this share of their energy.
_STEADY_SECONDS = 0.25  # A video is sampled by real time if a frame lies further than this from index / rate.
_ROUNDING_SECONDS = 0.002
_PADDING_SECONDS = 0.15  # at most this much of an MP4's last packet is padding, which some versions of FFmpeg drop


def blank_media(ref: MediaRef, plan: Plan, stored: np.ndarray) -> SourceMedia:
    """Return an item with black pictures, which gives the right tokens where the source cannot be read."""
    count = 0 if plan.kind == "audio" else max(len(plan.frame_indices), 1)
    return SourceMedia(ref, plan, stored, [Image.new("RGB", plan.source_size[::-1])] * count, takes_planned_size=True)


@dataclass
class MediaCheck:
    """This checks the media of one sample, and prepares each item for the reference."""

    reference: Reference
    warnings: Collection[str]  # the sample's codes
    store: Codec
    evidence: Evidence
    files: ExitStack  # keeps local copies for as long as the reference needs them
    has_true_pictures: bool = field(default=True, init=False)  # whether the reference's pixels can be compared
    _min_psnr: float = field(default=MIN_IMAGE_PSNR, init=False)  # the lowest of its items

    @property
    def min_psnr(self) -> float | None:
        """The sample's pixels must be this near to the reference's. It is None if they cannot be compared."""
        return self._min_psnr if self.has_true_pictures else None

    def check(self, ref: MediaRef, plan: Plan, stored: np.ndarray, *, location: str, backend: str) -> SourceMedia:
        """Return the item for the reference, or raise `MismatchError`. `location` is that of its first file."""
        if ref.has_video_behind_saved_frames and backend != "torch":
            ref = MediaRef(ref.kind, ref.sources[1:], ref.options)
        if ref.sources[0].kind == "tensor":
            return self._unreadable(ref, plan, stored, "frames that were saved as a tensor")
        if ref.kind == "video" and not ref.is_frame_list and (paths := plain_frame_paths(location)):
            names = [path.rpartition("/")[2] for path in paths]
            ref, location = (
                MediaRef("video", tuple(MediaSource("image", name) for name in names), ref.options),
                paths[0],
            )
        item = SourceMedia(ref, plan, stored, [], takes_planned_size=plan.kind != "audio" and self._is_resized())
        if ref.is_frame_list:
            return self._frame_files(item, location)
        path = self.files.enter_context(plain_decode.as_file(ref.sources[0], location))
        if ref.kind == "audio":
            self._audio(item, path)
            return item
        if ref.kind == "image":
            return self._with_pictures(item, [self._image(path, plan)], path)
        treatments = {
            plain_decode.TO_SRGB: plan.to_srgb,
            "frames are deinterlaced": plan.deinterlace,
            "HD with no colour tags is read as BT.709": plan.assume_bt709,
        }
        self.evidence.purposes += [purpose for purpose, holds in treatments.items() if holds]
        if backend == "pillow":
            self.evidence.unchecked.append("which frames of an animation are taken")
            return self._with_frames(item, plain_decode.plain_animation(path, plan), path)
        frames, times = plain_decode.plain_video(path, plan)
        item = self._with_frames(item, frames, path)
        if not plan.timestamps_seconds:  # It is a still, such as a clip's context frame.
            return item
        if ref.options.may_be_cut and plan.source_frames == len(times):  # The file is the row's range already.
            whole = msgspec.structs.replace(ref.options, start_seconds=None, end_seconds=None)
            item = replace(item, ref=msgspec.structs.replace(ref, options=whole))
        their_decoder_agrees = self._check_frame_choice(item, times) and not any(treatments.values())
        return replace(item, path=path) if their_decoder_agrees else item

    def _is_resized(self) -> bool:
        purposes = {
            "the media is shrunk to media.max_tokens_per_sample": WarningCode.MEDIA_SHRUNK in self.warnings,
            "media is sized for [chunks]": self.reference.recipe.chunks.focus_size > 1,
        }
        if found := [purpose for purpose, holds in purposes.items() if holds]:
            self.evidence.purposes += found
            self.evidence.unchecked.append("the size and the number of frames of media that is resized on purpose")
        return bool(found)

    def _unreadable(self, ref: MediaRef, plan: Plan, stored: np.ndarray, what: str) -> SourceMedia:
        self.evidence.unchecked.append(f"the pixels of {what}")
        self.has_true_pictures = False
        return blank_media(ref, plan, stored)

    def _image(self, path: str, plan: Plan) -> Image.Image:
        picture, steps = plain_decode.plain_image(path, to_srgb=plan.to_srgb)
        self.evidence.purposes += steps
        return picture

    def _frame_files(self, item: SourceMedia, location: str) -> SourceMedia:
        """The index has only the first file's location, so the others are looked for under the same root."""
        sources, plan = item.ref.sources, item.plan
        first_path = sources[min(plan.frame_indices[0], len(sources) - 1)].path
        known = next((path for path in (sources[0].path, first_path) if location.endswith(path)), None)
        if known is None or max(plan.frame_indices) >= len(sources):
            return self._unreadable(item.ref, plan, item.stored, "frame files that cannot be found again")
        frames, root = {}, location.removesuffix(known)
        for index in set(plan.frame_indices):
            source = sources[index]
            with plain_decode.as_file(
                source, source.path if source.path.startswith("/") else root + source.path
            ) as path:
                frames[index] = self._image(path, plan)
        if list(frames_in_order := dict.fromkeys(plan.frame_indices)) != sorted(frames_in_order):
            raise MismatchError("its frames are not in the order of its row")
        if len(frames) == len(sources):
            self.evidence.checked.append("frame numbers")
        else:
            self.evidence.unchecked.append("which frames are kept of a list that is thinned")
        return self._with_frames(item, frames, location)

    def _with_frames(self, item: SourceMedia, frames: dict[int, Image.Image], path: str) -> SourceMedia:
        if missing := set(item.plan.frame_indices) - frames.keys():
            raise MismatchError(f"a start-to-end decode of {path} has no frame {min(missing)}")
        return self._with_pictures(item, [frames[index] for index in item.plan.frame_indices], path)

    def _with_pictures(self, item: SourceMedia, pictures: list[Image.Image], path: str) -> SourceMedia:
        """Compare frame by frame, since one wrong frame would be lost in the mean of many."""
        min_psnr = self.store.min_psnr(item.plan, item.ref.kind)
        self._min_psnr = min(self._min_psnr, min_psnr)
        for place, (picture, ours) in enumerate(zip(pictures, np.split(item.stored, len(pictures)), strict=True)):
            theirs = render_views(np.asarray(picture), item.plan, _resized_by_pillow)
            theirs = theirs if item.plan.processed is None else preview_of(theirs, item.plan.kind)
            if (score := plain_decode.psnr(ours, theirs)) < min_psnr:
                what = "image" if item.ref.kind == "image" else f"frame {place + 1} of {len(pictures)}"
                raise MismatchError(f"its {what} is {score:.0f} dB from that of a start-to-end decode of {path}")
        self.evidence.checked.append("pixels" if item.ref.kind == "image" else "frames")
        size = item.plan.source_size[::-1]
        has_no_model = self.reference.checkpoint is None  # Then no pipeline's geometry is kept to.
        is_squared = item.ref.kind == "video" and (has_no_model or self.reference.recipe.video.square_pixels)
        if (is_squared or item.ref.is_frame_list) and any(picture.size != size for picture in pictures):
            purpose = "frames are given one size" if item.ref.is_frame_list else "pixels are made square"
            self.evidence.purposes.append(purpose)
            self.has_true_pictures = False  # They are resized twice.
            pictures = [picture.resize(size) for picture in pictures]
        return replace(item, pictures=pictures)

    def _check_frame_choice(self, item: SourceMedia, stamps: list[float | None]) -> bool:
        """Check the frames' numbers and times. Return whether the pipeline's own decoder would take the same."""
        plan, options, evidence = item.plan, item.ref.options, self.evidence
        ours, times = np.array(plan.frame_indices), _steady_or_real_times(stamps, plan.source_fps)
        is_steady = np.allclose(plan.timestamps_seconds, ours / plan.source_fps, rtol=0, atol=1e-9)
        is_variable = WarningCode.VARIABLE_FRAME_RATE in self.warnings and not is_steady
        tolerance = _STEADY_SECONDS + 1 / plan.source_fps if is_steady else _ROUNDING_SECONDS
        if np.abs(times[ours] - plan.timestamps_seconds).max() > tolerance:
            raise MismatchError("the times of its frames are not those of a start-to-end decode")
        snap = self.reference.recipe.video.snap_seconds
        evidence.purposes += ["a variable frame rate is sampled by real time"] * is_variable
        has_window = options.start_seconds is not None or options.end_seconds is not None
        numbers, frames = None, len(times)
        if not (item.takes_planned_size or (has_window and is_variable)):
            numbers = self.reference.frame_numbers(item.ref, frames=frames, fps=plan.source_fps)
        if numbers is None:
            evidence.unchecked.append("which frames are taken, since the pipeline has no rule for that here")
            return False
        if not has_window and plan.source_frames != frames:
            raise MismatchError(f"its video is taken to have {plan.source_frames:,} frames, and has {frames:,}")
        if len(numbers) != len(ours):
            raise MismatchError(f"it has {len(ours)} frames, and the reference takes {len(numbers)}")
        earliest = latest = theirs = np.array(numbers)
        if is_variable:  # Take the frames that are on show at evenly spaced moments, as far as rounding can tell.
            moments = np.linspace(numbers[0], numbers[-1], len(numbers)) / max(frames - 1, 1) * times[frames - 1]
            earliest, theirs, latest = (
                (np.searchsorted(times, moments + shift, "right") - 1).clip(0)
                for shift in (-_ROUNDING_SECONDS, 0, _ROUNDING_SECONDS)
            )
        is_equal = (earliest <= ours) & (ours <= latest)
        is_snapped = (np.abs(times[ours] - times[theirs]) <= snap + _ROUNDING_SECONDS) & (snap > 0)
        if not (is_equal | is_snapped).all():
            place = int(np.argmin(is_equal | is_snapped))
            raise MismatchError(f"it takes frame {ours[place]}, where the reference takes {theirs[place]}")
        evidence.checked.append("frame numbers")
        evidence.purposes += [] if is_equal.all() else ["frames are snapped to keyframes"]
        return bool(is_equal.all()) and not is_variable and self.has_true_pictures

    def _audio(self, item: SourceMedia, path: str) -> None:
        plan, options, ours = item.plan, item.ref.options, item.stored
        channels, delay = plain_decode.plain_audio(path, plan)
        offset = options.start_seconds or 0
        starts = {offset, max(offset - delay, 0)} | ({0} if options.may_be_cut else set())
        is_at_offset = any(abs(plan.first_sample - start * plan.sample_rate) <= 0.501 for start in starts)
        if not item.ref.is_audio_track and not is_at_offset:
            raise MismatchError("its audio does not start at its row's offset")
        channels = channels[:, plan.first_sample :][:, : plan.samples]
        theirs = channels.mean(axis=0) if plan.channel is None else channels[plan.channel]
        is_mix_asked = options.channel is None and self.reference.recipe.audio.channel is None
        do_cancel = (
            is_mix_asked and np.square(channels.sum(axis=0)).sum() < _CANCELLED_SHARE * np.square(channels).sum()
        )
        if do_cancel and plan.channel is None:  # A quiet segment stays a mix.
            theirs = max(theirs, channels[0], key=lambda each: plain_decode.psnr(ours[: len(each)], each))
        treatments = {
            "one channel is taken, since the channels cancel in a mix": do_cancel,
            "audio is placed by its timestamps": plan.by_timestamps,
            "audio is scaled, and not clipped": plan.gain is not None,
        }
        self.evidence.purposes += [purpose for purpose, holds in treatments.items() if holds]
        theirs = theirs.clip(-1, 1)
        peak = float(np.abs(theirs).max(initial=0)) + 1e-3
        is_short = len(theirs) < len(ours) - _PADDING_SECONDS * plan.sample_rate
        if is_short or plain_decode.psnr(ours[: len(theirs)], theirs, peak) < _MIN_AUDIO_PSNR:
            raise MismatchError(f"its audio is not that of a start-to-end decode of {path}")
        self.evidence.checked.append("audio")


def _resized_by_pillow(pixels: np.ndarray, size: Size, filter_name: str) -> np.ndarray:
    return np.asarray(resized_width_first(Image.fromarray(pixels), size[::-1], Image.Resampling[filter_name.upper()]))


def _steady_or_real_times(stamps: list[float | None], fps: float) -> np.ndarray:
    """Return each frame's time from the first. Where the file's are missing or out of order, count frames."""
    times = np.array(stamps, float)
    return times - times[0] if (np.diff(times) > 0).all() and len(times) > 1 else np.arange(len(times)) / fps
