"""Stored samples are compared with what their family's reference makes of their source rows and files."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec
import numpy as np
import torch

from mmprep.codes import WarningCode, code_of
from mmprep.errors import MmprepError
from mmprep.families.references.base import Case, SourceMedia
from mmprep.inputs.reading import read_records
from mmprep.inputs.records import Record, row_hash
from mmprep.manifest.parsed import ParsedRow
from mmprep.manifest.settings import ParseSettings
from mmprep.media import plain
from mmprep.media.views import render_views
from mmprep.packing.order import permutation
from mmprep.recipe.schema import Recipe
from mmprep.runtime.dataset import PackedDataset
from mmprep.store.codecs.registry import CODECS
from mmprep.tasks.parsing import parse_record

Verdict = Literal["same", "on purpose", "differs", "skipped"]
_AUDIO_DECIBELS = 25  # Resamplers differ in what they keep near the highest frequency.
_FEATURE_TOLERANCE = 0.01
_PURPOSES: dict[str, str] = {
    WarningCode.VARIABLE_FRAME_RATE: "a variable frame rate is sampled by real time",
    WarningCode.MEDIA_SHRUNK: "the media is shrunk to media.max_tokens_per_sample",
    WarningCode.TRUNCATED: "the sample is cut",
    WarningCode.FRAMES_CLAMPED: "a video is too short for the reference",
    WarningCode.CUT_OFF: "only the intact part of a video is used",
}


@dataclass(frozen=True)
class Finding:
    place: str
    verdict: Verdict
    detail: str = ""


class Comparison:
    def __init__(self, location: str, *, model: str | None, recipe_template: bool) -> None:
        self._dataset = PackedDataset(location)
        split = self._dataset._split
        self._reader, self._version, self._task, self._family = (
            split.reader,
            split.reader.version,
            split.task,
            split.family,
        )
        self._recipe = msgspec.convert(self._version.recipe, Recipe)
        self._template = self._recipe.prompt.chat_template if recipe_template else None
        self._min_decibels = CODECS[self._recipe.decode.store].min_decibels
        self._reference = self._family.reference(self._recipe, model or self._version.model.name)

    def check(self, count: int) -> Iterator[Finding]:
        """Check `count` seeded samples of the train split."""
        numbers = sorted(permutation(self._dataset.samples.num_rows, self._recipe.seed, "verify")[:count].tolist())
        rows, settings = self._dataset.samples.take(numbers).to_pylist(), ParseSettings.of(self._recipe)
        records = self._source_records({(row["source"], row["line"]) for row in rows})
        for number, row in zip(numbers, rows, strict=True):
            place, record = (
                f"sample {number} ({row['source']}:{row['line']})",
                records.get((row["source"], row["line"])),
            )
            if record is None or row_hash(record.text) != row["row_hash"]:
                yield Finding(place, "skipped", "its manifest has changed or moved since the build")
                continue
            sample = parse_record(record, settings)
            try:
                yield Finding(place, *self._compare(number, row, sample))
            except FileNotFoundError as error:
                yield Finding(place, "skipped", f"its source file is gone: {error}")

    def _source_records(self, wanted: set[tuple[str, int]]) -> dict[tuple[str, int], Record]:
        found: dict[tuple[str, int], Record] = {}
        for source in {source for source, _ in wanted}:
            with suppress(MmprepError):
                records = read_records(self._version.manifests.get(source, source))
                found |= {(source, record.line): record for record in records if (source, record.line) in wanted}
        return found

    def _compare(self, number: int, row: dict[str, Any], sample: ParsedRow[Any]) -> tuple[Verdict, str]:
        stored = [self._reader.media(item) for item in row["media"]]
        kinds, plans = [ref.kind for ref in sample.media], [plan for plan, _ in stored]
        case = Case(sample.content, kinds, plans, self._task.ends_with_generation_prompt, self._template)
        if fault := self._template_fault(case):
            return "differs", fault
        purposes = self._purposes(row, sample)
        # A clip and its context frame are both taken from the row's one video.
        refs = sample.media * len(stored) if len(sample.media) == 1 and stored else sample.media
        if len(refs) != len(stored) or any(len(ref.sources) > 1 or ref.sources[0].kind == "tensor" for ref in refs):
            if purposes:
                return "on purpose", purposes[0]
            return "skipped", "frame files, saved frames and silent videos are not compared"
        with ExitStack() as stack:
            media = []
            for ref, item, media_row in zip(refs, stored, row["media"], strict=True):
                (location,) = self._reader.tables["media"].row(media_row, ["path"])
                media.append(SourceMedia(ref, *item, stack.enter_context(plain.as_file(ref.sources[0], location))))
            purposes += filter(None, (plain.image_oddity(item.path) for item in media if item.ref.kind == "image"))
            if WarningCode.CUT_OFF not in map(code_of, row["warnings"]) and (fault := self._plain_decode_fault(media)):
                return "differs", fault
            try:
                fault = self._difference(self._dataset.sample(number), self._reference.inputs(case, media) or {})
            except (ValueError, RuntimeError, AssertionError, ZeroDivisionError, AttributeError) as error:
                fault = f"the reference pipeline fails: {str(error)[:200]}"
        if fault is None:
            return "same", ""
        if fault.startswith("pixel_values_videos are"):  # Ours have just been found equal to a plain decode's.
            purposes.append("their decoder gives other frames than a start-to-end decode")
        return ("on purpose", "; ".join(purposes)) if purposes else ("differs", fault)

    def _purposes(self, row: dict[str, Any], sample: ParsedRow[Any]) -> list[str]:
        recipe, has_video = self._recipe, any(ref.kind == "video" for ref in sample.media)
        found = [_PURPOSES[code] for code in map(code_of, row["warnings"]) if code in _PURPOSES]
        conditions = {
            "frames are snapped to keyframes": has_video and recipe.video.snap_seconds,
            "pixels are made square": has_video and recipe.video.square_pixels,
            "media is sized for [chunks]": sample.media and recipe.chunks.focus_size > 1,
            "control tokens in the text stay text": self._holds_control_tokens(sample),
        }
        return found + [purpose for purpose, holds in conditions.items() if holds]

    def _holds_control_tokens(self, sample: ParsedRow[Any]) -> bool:
        if not (tokenizer := self._reference.tokenizer):
            return False
        text = msgspec.json.encode(sample.content).decode()
        tokens = [*self._family.control_texts(tokenizer.convert_ids_to_tokens), *tokenizer.all_special_tokens]
        return any(token in text for token in tokens)

    def _template_fault(self, case: Case) -> str | None:
        """This is asked first, so that no difference made on purpose can hide it."""
        templates = (
            self._template or getattr(self._reference.processor, "chat_template", None),
            self._version.model.chat_template,
        )
        theirs, ours = (self._reference.render(replace(case, chat_template=template)) for template in templates)
        if theirs == ours:
            return None
        hint = (
            " Its recipe supplies one; --recipe-template compares with that."
            if self._recipe.prompt.chat_template
            else ""
        )
        return f"it was built with another chat template than the model's.{hint}"

    def _plain_decode_fault(self, media: list[SourceMedia]) -> str | None:
        for item in media:
            plan, ours = item.plan, item.stored
            if item.ref.kind == "audio":
                theirs = plain.plain_audio(item.path, plan.sample_rate, plan.channel)[plan.first_sample :][
                    : plan.samples
                ]
                peak = float(np.abs(theirs).max(initial=0)) + 1e-3
                if len(theirs) < len(ours) - 2 or plain.psnr(ours[: len(theirs)], theirs, peak) < _AUDIO_DECIBELS:
                    return f"its audio is not that of a start-to-end decode of {item.path}"
            elif item.ref.kind == "video":
                frames = [render_views(frame, plan) for frame in plain.plain_frames(item.path, plan.frame_indices)]
                if (score := plain.psnr(ours, np.concatenate(frames))) < self._min_decibels:
                    return f"its frames are {score:.0f} dB from those of a start-to-end decode of {item.path}"
        return None

    def _difference(self, ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
        for key in sorted(theirs, key=lambda key: key in self._family.pixel_keys):
            if key not in ours or ours[key].shape != theirs[key].shape:
                shape = list(ours[key].shape) if key in ours else None
                return f"{key} has the shape {shape}, and theirs {list(theirs[key].shape)}"
            if key in self._family.pixel_keys:
                score = plain.psnr(ours[key], theirs[key], 255 * max(self._family.normalization_of(key).scale))
                if score < self._min_decibels:
                    return f"{key} are {score:.0f} dB from theirs"
            elif not torch.allclose(ours[key], theirs[key].to(ours[key].dtype), rtol=0, atol=_FEATURE_TOLERANCE):
                return f"{key} differ"
        return None
