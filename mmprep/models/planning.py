"""A sample's probed media gets its plans from the family, within the row's and the recipe's limits."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from mmprep.codes import Reason, SampleWarning, WarningCode
from mmprep.config.recipe import (
    AudioSettings,
    ClipSettings,
    ImageSettings,
    MediaSettings,
    PromptSettings,
    Recipe,
    VideoSettings,
)
from mmprep.errors import RowError
from mmprep.io import limits
from mmprep.media.types import AudioProbe, ImageProbe, Plan, Probe, VideoProbe
from mmprep.models import sampling
from mmprep.models.base import Family
from mmprep.rows.parsed import MediaOptions, MediaRef

_FRAME_LIST_FPS = 2.0  # as qwen-vl-utils takes it
_SAME_LENGTH_SECONDS = 0.05
_LATE_START_SECONDS = 0.1  # A smaller delay of a video's sound is its encoder's.


class PlanSettings(Struct, frozen=True, kw_only=True):
    """A worker is given this struct in place of the recipe, and the hash of all of it is the plan stage's cache key."""

    task: str
    family: dict[str, Any]
    image: ImageSettings
    video: VideoSettings
    audio: AudioSettings
    media: MediaSettings
    clips: ClipSettings
    seed: int
    store: str
    prompt: PromptSettings  # only what decides which samples a row makes

    @classmethod
    def of(cls, recipe: Recipe, family: Family, chat_template: str = "") -> Self:
        return cls(
            task=recipe.task,
            family=to_builtins(family),
            image=recipe.image,
            video=recipe.video,
            audio=recipe.audio,
            media=recipe.media,
            clips=recipe.clips,
            seed=recipe.seed,
            store=recipe.decode.store,
            prompt=PromptSettings(
                chat_template=chat_template,
                enable_thinking=recipe.prompt.enable_thinking,
                text_boxes=recipe.prompt.text_boxes,
            ),
        )


@dataclass(frozen=True)
class Probed:
    """This is one of a sample's media, narrowed to the files that will be read, all of which can be."""

    ref: MediaRef
    number: int  # its place in the sample's media
    probe: Probe  # of the first file
    name: str  # of the first file
    content_ids: list[bytes]  # of each file
    first_ref: int  # by which the decode stage finds the files


def plan_media(
    family: Family, settings: PlanSettings, media: Sequence[Probed]
) -> tuple[list[Plan], list[SampleWarning]]:
    """Return a plan for each of a sample's media, and warnings. Together they keep to `media.max_tokens_per_sample`."""
    if not media:
        return [], []
    media = _without_ranges_already_cut(media)
    planned = [_plan_one(family, settings, item, 1.0) for item in media]
    plans = family.finish_plans([plan for plan, _ in planned])
    warnings = [warning for _, own in planned for warning in own]
    tokens, budget = _tokens(family, plans), settings.media.max_tokens_per_sample
    if budget is not None and tokens > budget:
        plans = _shrunk_plans(family, settings, media, budget)
        message = f"from {tokens:,} to {_tokens(family, plans):,} tokens, for media.max_tokens_per_sample"
        warnings.append(SampleWarning(WarningCode.MEDIA_SHRUNK, message))
    limits.check_sample_frames(sum(len(plan.frame_indices) for plan in plans))
    limits.check_sample_bytes(sum(plan.nbytes for plan in plans))
    return plans, warnings


def source_warnings(media: Sequence[Probed]) -> list[SampleWarning]:
    """Return the warnings about the media's files, whatever is planned for them."""
    return [warning for item in media for warning in item.probe.warnings]


def frame_list_probe(ref: MediaRef, first: ImageProbe, fps: float) -> VideoProbe:
    """Describe a list or a folder of frames as a video of this rate."""
    return VideoProbe(first.size, first.frame_count or len(ref.sources), fps)


def _without_ranges_already_cut(media: Sequence[Probed]) -> list[Probed]:
    """Take the time range from each video that is that range already, and from its sound track, which follows it."""
    result, is_cut = [], False
    for item in media:
        ref, probe = item.ref, item.probe
        if not ref.is_audio_track:
            if isinstance(probe, ImageProbe) and (fps := ref.options.sample_fps or ref.options.fps):
                probe = frame_list_probe(ref, probe, fps)
            is_cut = isinstance(probe, VideoProbe) and sampling.is_cut_already(probe, ref.options)
        if is_cut:
            whole = replace(ref.options, start_seconds=None, end_seconds=None)
            item = dataclasses.replace(item, ref=replace(ref, options=whole))
        result.append(item)
    return result


def _tokens(family: Family, plans: list[Plan]) -> int:
    return sum(map(family.media_tokens, plans))


def _shrunk_plans(family: Family, settings: PlanSettings, media: Sequence[Probed], budget: int) -> list[Plan]:
    """Find by bisection the largest scale at which the media fits the budget."""

    def at(scale: float) -> list[Plan]:
        return family.finish_plans([_plan_one(family, settings, item, scale)[0] for item in media])

    fitting = at(0.0)
    if _tokens(family, fitting) > budget:
        raise RowError(
            Reason.MEDIA_OVER_BUDGET,
            f"its media takes {_tokens(family, fitting):,} tokens at the smallest, "
            f"and media.max_tokens_per_sample is {budget:,}. Raise that, or split the row.",
        )
    low, high = 0.0, 1.0
    for _ in range(16):
        middle = (low + high) / 2
        trial = at(middle)
        if _tokens(family, trial) <= budget:
            low, fitting = middle, trial
        else:
            high = middle
    return fitting


def _plan_one(family: Family, settings: PlanSettings, item: Probed, scale: float) -> tuple[Plan, list[SampleWarning]]:
    ref, probe, options = item.ref, item.probe, item.ref.options
    try:
        if isinstance(probe, AudioProbe) and ref.is_audio_track:
            plan, warnings = _plan_audio(family, settings.audio, probe, _on_track(options, probe))
            lag = plan.first_sample / plan.sample_rate + probe.delay_seconds - (options.start_seconds or 0)
            return family.plan_track(plan, lag), warnings
        if isinstance(probe, AudioProbe):
            return _plan_audio(family, settings.audio, probe, _from_first_picture(options, probe))
        if ref.kind == "image":
            return family.plan_image(probe.size, _with_row_pixels(settings.image, options), scale), []
        if isinstance(probe, VideoProbe) and probe.backend == "torch":
            return family.plan_saved_frames(_saved_frames(probe), scale), []
        plan, warnings = _plan_video(family, ref, probe, _with_row_settings(settings.video, options), scale)
        if options.min_pixels and settings.video.total_pixels and plan.nbytes / 6 > settings.video.total_pixels:
            # A minimum overrides the total (which counts pairs of frames), and a row may not raise a limit.
            lowered = _with_row_settings(settings.video, replace(options, min_pixels=None))
            return _plan_video(family, ref, probe, lowered, scale)
        return plan, warnings
    except RowError as error:
        raise error.within(item.name) from error


def _plan_video(
    family: Family, ref: MediaRef, probe: ImageProbe | VideoProbe, settings: VideoSettings, scale: float
) -> tuple[Plan, list[SampleWarning]]:
    if isinstance(probe, ImageProbe):
        return _plan_frame_list(family, ref, probe, settings, scale)
    plan, warnings = family.plan_video(sampling.timeline_of(probe, ref.options), settings, scale)
    if (asked := ref.options.num_frames or 0) > (settings.num_frames or asked):
        warnings.append(
            SampleWarning(
                WarningCode.FRAMES_CAPPED,
                f"the row asks for {asked} frames, and the recipe allows {settings.num_frames}",
            )
        )
    return plan, warnings


def _from_first_picture(options: MediaOptions, probe: AudioProbe) -> MediaOptions:
    """A player counts a video's time from its first picture, also where its sound starts later."""
    if probe.delay_seconds <= _LATE_START_SECONDS:
        return options
    start, end = options.start_seconds or 0, options.end_seconds
    end = end if options.duration_seconds is None else start + options.duration_seconds
    return replace(
        options,
        start_seconds=max(0.0, start - probe.delay_seconds),
        end_seconds=None if end is None else end - probe.delay_seconds,
        duration_seconds=None,
    )


def _on_track(options: MediaOptions, probe: AudioProbe) -> MediaOptions:
    """Turn a part of a video, counted from its first picture, into that part of its audio."""
    start, end = options.start_seconds, options.end_seconds
    return replace(
        options,
        start_seconds=start and max(0.0, start - probe.delay_seconds),
        end_seconds=end and min(end - probe.delay_seconds, probe.samples / probe.sample_rate),
    )


def _plan_audio(
    family: Family, settings: AudioSettings, probe: AudioProbe, options: MediaOptions
) -> tuple[Plan, list[SampleWarning]]:
    rate, warnings = settings.sample_rate or probe.sample_rate, []
    channel = settings.channel if options.channel is None else options.channel
    if probe.channels == 1 and options.channel is not None:
        channel = None  # A mono file is the channel that its row names, taken out of a recording that had more.
    if channel is not None and channel >= probe.channels:
        cause = f"it has {probe.channels} channel(s), counted from 0"
        if options.channel is None:
            raise RowError(Reason.NO_SUCH_CHANNEL, f"{cause}.", {"audio.channel": probe.channels - 1})
        raise RowError(Reason.NO_SUCH_CHANNEL, f'{cause}. Fix the row\'s "channel".')
    total, first = round(probe.samples * rate / probe.sample_rate), round((options.start_seconds or 0) * rate)
    if options.duration_seconds is not None:
        asked = round(options.duration_seconds * rate)
    else:
        asked = (total if options.end_seconds is None else round(options.end_seconds * rate)) - first
    if options.may_be_cut and first + asked > total and abs(asked - total) <= _SAME_LENGTH_SECONDS * rate:
        first, asked = 0, total  # The file is that segment already.
    has_end = options.duration_seconds is not None or options.end_seconds is not None
    if probe.is_cut_off and (not has_end or first + asked > total):
        raise sampling.cut_off(total / rate)
    if (count := min(asked, total - first)) <= 0:
        raise RowError(
            Reason.EMPTY_WINDOW, f"no audio lies at {first / rate:g} s; it lasts {total / rate:.2f} s. Fix the offset."
        )
    if (asked - count) / rate > sampling.audio_overshoot(asked / rate):
        raise sampling.ends_early((first + asked) / rate, total / rate)
    if (window := family.audio_window()) is not None and count > window:
        cause = f"it lasts {count / rate:.2f} s, and the encoder takes {window / rate:g} s"
        if settings.overlong == "reject":
            raise RowError(Reason.AUDIO_TOO_LONG, f"{cause}. Split it, and its text, with offset and duration.")
        count = window
        warnings.append(SampleWarning(WarningCode.AUDIO_CUT, f"{cause}"))
    channel = channel if probe.channels > 1 else None
    plan = Plan(
        "audio", sample_rate=rate, first_sample=first, samples=count, channel=channel, duration_seconds=count / rate
    )
    if family.media_tokens(plan) < family.min_audio_tokens:
        raise RowError(
            Reason.AUDIO_TOO_SHORT, f"{count / rate:.3f} s are too short for the encoder. Give a longer segment."
        )
    return plan, warnings


def _plan_frame_list(
    family: Family, ref: MediaRef, first: ImageProbe, settings: VideoSettings, scale: float
) -> tuple[Plan, list[SampleWarning]]:
    options = ref.options
    fps = options.sample_fps or options.fps
    warnings = []
    if not fps:
        if options.start_seconds or options.end_seconds is not None:
            cause = "a time range is asked of frames that have no rate"
            raise RowError(Reason.BAD_MEDIA_ENTRY, f'{cause}. Give their rate as "sample_fps".')
        message = f"a list of frames has no sample_fps; {_FRAME_LIST_FPS:g} is used"
        warnings.append(SampleWarning(WarningCode.FRAME_RATE_ASSUMED, message))
    timeline = sampling.timeline_of(frame_list_probe(ref, first, fps or _FRAME_LIST_FPS), options)
    count = min(timeline.frames, settings.num_frames or timeline.frames, settings.max_frames or timeline.frames)
    if count < timeline.frames:
        warnings.append(
            SampleWarning(WarningCode.FRAMES_CAPPED, f"{count} of the {timeline.frames} listed frames are kept")
        )
    plan, more = family.plan_frame_list(timeline, replace(settings, fps=None, num_frames=count), scale)
    return plan, warnings + more


def _saved_frames(probe: VideoProbe) -> Plan:
    return Plan(
        "video",
        probe.size,
        frame_indices=probe.saved_indices,
        timestamps_seconds=tuple(index / probe.fps for index in probe.saved_indices),
        source_fps=probe.fps,
        source_frames=probe.saved_total,
        duration_seconds=probe.saved_total / probe.fps,
    )


def _lower(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _with_row_pixels(settings: Any, options: MediaOptions) -> Any:
    """A row may lower the limit on pixels, and move the minimum within it."""
    if options.min_pixels is None and options.max_pixels is None:
        return settings
    most = _lower(settings.max_pixels, options.max_pixels)
    least = options.min_pixels or settings.min_pixels
    return replace(settings, min_pixels=least and _lower(least, most), max_pixels=most)


def _with_row_settings(settings: VideoSettings, options: MediaOptions) -> VideoSettings:
    """A row may lower the limits on frames and pixels, never raise them. Its rate is no limit, and wins."""
    most = _lower(settings.max_frames, options.max_frames)
    fps, count = settings.fps, settings.num_frames
    if options.fps is not None:
        fps, count = options.fps, None
    elif options.num_frames is not None:
        fps, count = None, _lower(count, options.num_frames)
    return replace(
        _with_row_pixels(settings, options),
        fps=fps,
        num_frames=count and _lower(count, most),
        min_frames=_lower(options.min_frames or settings.min_frames, most),
        max_frames=most,
        total_pixels=_lower(settings.total_pixels, options.total_pixels),
    )
