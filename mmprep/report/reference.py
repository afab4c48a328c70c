"""Running stored samples through the model's own pipeline, from their source rows and files."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

import msgspec
import numpy as np
import torch
import transformers
from PIL import Image

from mmprep import jsonvalues
from mmprep.errors import MmprepError, UsageError
from mmprep.families.base import Item
from mmprep.manifest.files import read_rows, row_hash
from mmprep.manifest.parse import parse_row
from mmprep.manifest.row import Row, parse_json
from mmprep.manifest.sample import MediaRef, Sample
from mmprep.media.views import render_views
from mmprep.packing.order import permutation
from mmprep.recipe.schema import Recipe
from mmprep.report import reference_media as media
from mmprep.runtime.dataset import PackedDataset
from mmprep.runtime.items import MediaItem
from mmprep.store.codecs.registry import CODECS

Verdict = Literal["same", "on purpose", "differs", "skipped"]
_SOUND_DECIBELS = 25  # Resamplers differ in what they keep near the highest frequency.
_FEATURE_TOLERANCE = 0.01
_PURPOSES = {
    "variable_frame_rate": "a variable frame rate is sampled by real time",
    "media_shrunk": "the media is shrunk to media.max_tokens_per_sample",
    "truncated": "the sample is cut",
    "frames_clamped": "a video is too short for the reference",
    "cut_off": "only the sound part of a video is used",
}


@dataclass(frozen=True)
class Finding:
    place: str
    verdict: Verdict
    detail: str = ""


class Reference:
    def __init__(self, location: str, *, model: str | None, recipe_template: bool) -> None:
        self._location, self._dataset = location, PackedDataset(location)
        self._version = self._dataset._source.reader.version
        self._recipe, self._family = msgspec.convert(self._version.recipe, Recipe), self._version.layout.family
        self._is_qwen = "merge_size" in self._family
        if find_spec("torchvision") is None or (self._is_qwen and find_spec("qwen_vl_utils") is None):
            raise UsageError('--reference needs the extra "reference". In mmprep\'s folder: pip install ".[reference]"')
        self._template = self._recipe.prompt.chat_template if recipe_template else None
        self._processor: Any = None
        if name := model or self._version.model.name:
            transformers.logging.set_verbosity_error()
            loader = transformers.AutoTokenizer if self._family["name"] == "composed" else transformers.AutoProcessor
            try:
                self._processor = loader.from_pretrained(name, trust_remote_code=False)
            except (OSError, ValueError) as error:
                raise UsageError(
                    f"The processor of {name} cannot be loaded ({error}). Name its folder with --model."
                ) from error

    def check(self, count: int) -> Iterator[Finding]:
        """Check `count` seeded samples of the train split."""
        numbers = sorted(permutation(self._dataset.samples.num_rows, self._recipe.seed, "verify")[:count].tolist())
        rows = self._dataset.samples.take(numbers).to_pylist()
        texts = self._source_rows({(row["source"], row["line"]) for row in rows})
        for number, row in zip(numbers, rows, strict=True):
            place, text = (
                f"sample {number} ({row['source']}:{row['line']})",
                texts.get((row["source"], row["line"]), ""),
            )
            if row_hash(text) != row["row_hash"]:
                yield Finding(place, "skipped", "its manifest has changed or moved since the build")
                continue
            try:
                yield Finding(
                    place,
                    *self._compare(number, row, parse_row(Row(parse_json(text), self._recipe.fields), self._recipe)),
                )
            except FileNotFoundError as error:
                yield Finding(place, "skipped", f"its source file is gone: {error}")

    def _source_rows(self, wanted: set[tuple[str, int]]) -> dict[tuple[str, int], str]:
        found: dict[tuple[str, int], str] = {}
        for source in {source for source, _ in wanted}:
            try:
                rows = read_rows(self._version.manifests.get(source, source))
                found |= {(source, line): text for line, text in rows if (source, line) in wanted}
            except MmprepError:
                continue
        return found

    def _compare(self, number: int, row: dict[str, Any], sample: Sample) -> tuple[Verdict, str]:
        reader = self._dataset._source.reader
        stored = [reader.media(item) for item in row["media"]]
        purposes = self._purposes(row, sample)
        messages = None if self._recipe.task in ("asr", "clips") else self._messages(sample, stored)
        if messages and (fault := self._template_fault(messages, sample)):
            return "differs", fault
        refs = sample.media * len(stored) if self._recipe.task == "clips" else sample.media
        if len(refs) != len(stored) or any(len(ref.sources) > 1 or ref.sources[0].kind == "tensor" for ref in refs):
            return (
                ("on purpose", purposes[0])
                if purposes
                else ("skipped", "frame files, saved frames and silent videos are not compared")
            )
        with ExitStack() as stack:
            locations = [reader.tables["media"].row(item, ["path"])[0] for item in row["media"]]
            paths = [
                stack.enter_context(media.as_file(ref.sources[0], at)) for ref, at in zip(refs, locations, strict=True)
            ]
            purposes += [
                odd
                for ref, path in zip(refs, paths, strict=True)
                if ref.kind == "image" and (odd := media.image_oddity(path))
            ]
            timed = [(item, path) for item, ref, path in zip(stored, refs, paths, strict=True) if ref.kind != "image"]
            if "cut_off" not in str(row["warnings"]) and (fault := self._plain_decode_fault(timed)):
                return "differs", fault
            if self._recipe.task == "clips" or (self._family["name"] == "composed" and stored):
                return "same", ""
            try:
                fault = self._difference(self._dataset.sample(number), self._inputs(sample, messages, stored, paths))
            except (ValueError, RuntimeError, AssertionError, ZeroDivisionError, AttributeError) as error:
                fault = f"the reference pipeline fails: {str(error)[:200]}"
        if fault is None:
            return "same", ""
        if fault.startswith("pixel_values_videos are"):  # Ours have just been found equal to a plain decode's.
            purposes.append("their decoder gives other frames than a start-to-end decode")
        return ("on purpose", "; ".join(purposes)) if purposes else ("differs", fault)

    def _purposes(self, row: dict[str, Any], sample: Sample) -> list[str]:
        recipe, has_video = self._recipe, any(ref.kind == "video" for ref in sample.media)
        found = [_PURPOSES[code] for warning in row["warnings"] if (code := warning.partition(":")[0]) in _PURPOSES]
        tokenizer = getattr(self._processor, "tokenizer", self._processor)
        text = "".join(part for turn in sample.text.turns for part in turn.parts if isinstance(part, str))
        ours = (
            set(self._dataset._source.family.control_texts(tokenizer.convert_ids_to_tokens))
            if text and tokenizer
            else set()
        )
        conditions = {
            "frames are snapped to keyframes": has_video and recipe.video.snap_seconds,
            "pixels are made square": has_video and recipe.video.square_pixels,
            "media is sized for [chunks]": sample.media and recipe.chunks.focus_size > 1,
            "control tokens in the text stay text": ours
            and any(token in text for token in ours | set(tokenizer.all_special_tokens)),
        }
        return found + [purpose for purpose, holds in conditions.items() if holds]

    def _messages(self, sample: Sample, stored: list[Item]) -> list[dict[str, Any]]:
        def parts(part: str | int) -> list[dict[str, str]]:
            if isinstance(part, str):
                return [{"type": "text", "text": part}]
            if (
                (kind := sample.media[part].kind) == "video"
                and self._family["name"] == "llava_next"
                and part < len(stored)
            ):
                return [{"type": "image"}] * len(stored[part][0].frame_indices)
            return [{"type": kind, kind: ""}]

        messages = []
        for turn in sample.text.turns:
            content: Any = [each for part in turn.parts for each in parts(part)]
            if self._family["name"] != "llava_next" and (
                self._family["name"] == "composed" or all(isinstance(p, str) for p in turn.parts)
            ):
                content = "".join(part for part in turn.parts if isinstance(part, str))
            more = {
                "reasoning_content": turn.reasoning,
                "tool_calls": jsonvalues.loads(turn.tool_calls or "[]"),
                **turn.details,
            }
            messages.append(
                {"role": turn.role, "content": content} | {key: value for key, value in more.items() if value}
            )
        return messages

    def _render(self, messages: list[dict[str, Any]], sample: Sample, template: str | None) -> str:
        prompt = self._recipe.prompt
        options = {} if prompt.enable_thinking is None else {"enable_thinking": prompt.enable_thinking}
        text = self._processor.apply_chat_template(
            messages,
            chat_template=template,
            tools=jsonvalues.loads(sample.text.tools or "null"),
            add_generation_prompt=self._recipe.task == "prompt",
            tokenize=False,
            **options,
        )
        return text + prompt.response_prefix

    def _template_fault(self, messages: list[dict[str, Any]], sample: Sample) -> str | None:
        """This comes first, so that no difference made on purpose can hide it."""
        theirs = self._template or self._processor.chat_template
        if self._render(messages, sample, theirs) == self._render(messages, sample, self._version.model.chat_template):
            return None
        hint = (
            " Its recipe supplies one; --recipe-template compares with that."
            if self._recipe.prompt.chat_template
            else ""
        )
        return f"it was built with another chat template than the model's.{hint}"

    def _plain_decode_fault(self, timed: list[tuple[Item, str]]) -> str | None:
        for (plan, data), path in timed:
            if plan.kind == "audio":
                theirs = media.plain_sound(path, plan.sample_rate, plan.channel)[plan.first_sample :][: plan.samples]
                if (
                    len(theirs) < len(data) - 2
                    or media.psnr(data[: len(theirs)], theirs, float(np.abs(theirs).max()) + 1e-3) < _SOUND_DECIBELS
                ):
                    return f"its sound is not that of a start-to-end decode of {path}"
                continue
            frames = [render_views(frame, plan) for frame in media.plain_frames(path, plan.frame_indices)]
            if (score := media.psnr(data, np.concatenate(frames))) < CODECS[self._recipe.decode.store].min_decibels:
                return f"its frames are {score:.0f} dB from those of a start-to-end decode of {path}"
        return None

    def _inputs(self, sample: Sample, messages: Any, stored: list[Item], paths: list[str]) -> dict[str, Any]:
        processor, name = self._processor, self._family["name"]
        if name == "whisper":
            if self._family["multilingual"]:
                language = (
                    (sample.text.language or self._recipe.audio.language).lower().replace("_", "-").partition("-")[0]
                )
                processor.tokenizer.set_prefix_tokens(language=language, task="transcribe")
            labels = processor.tokenizer(sample.text.turns[1].parts[0], return_tensors="pt")["input_ids"][:, 1:]
            return {
                **processor(stored[0][1], sampling_rate=stored[0][0].sample_rate, return_tensors="pt"),
                "labels": labels,
            }
        text = self._render(messages, sample, self._template)
        tokenizer = getattr(processor, "tokenizer", processor)
        options: dict[str, Any] = {
            "return_tensors": "pt",
            "add_special_tokens": not text.startswith(tokenizer.bos_token or "\0"),
        }
        if name == "composed":
            return {"tokens": tokenizer(text, **options)["input_ids"][:, :-1]}
        for ref, item, path in zip(sample.media, stored, paths, strict=True):
            for key, values in (
                self._qwen_media(ref, path) if self._is_qwen else self._other_media(item, path)
            ).items():
                options.setdefault(key, []).extend(values)
        if self._is_qwen:
            options["do_resize"] = False
        elif name == "smolvlm":
            if "images" in options and "videos" in options:
                return {}  # Its processor cannot take both at once.
            options |= {"size": {"longest_edge": max(stored[0][0].views[0].sizes[0])}} if "images" in options else {}
        return dict(processor(text=text, **options, **({"do_sample_frames": False} if "videos" in options else {})))

    def _qwen_media(self, ref: MediaRef, path: str) -> dict[str, list[Any]]:
        request = {ref.kind: path} | media.qwen_request(self._version.recipe[ref.kind], ref.options)
        if ref.kind == "image":
            return {"images": [media.qwen_vl_utils().fetch_image(request, self._family["patch_size"])]}
        frames, about = media.qwen_vl_utils().fetch_video(
            request, self._family["patch_size"], return_video_metadata=True
        )
        return {"videos": [frames], "video_metadata": [about]}

    def _other_media(self, item: Item, path: str) -> dict[str, list[Any]]:
        plan, data = item
        if plan.kind != "video":
            return {"audio": [data]} if plan.kind == "audio" else {"images": [Image.open(path).copy()]}
        frames = media.plain_frames(path, plan.frame_indices)
        if self._family["name"] == "llava_next":
            return {"images": frames}
        return {"videos": [np.array(frames)], "video_metadata": [MediaItem.of(plan, data).metadata]}

    def _difference(self, ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
        family = self._dataset._source.family
        for key in sorted(theirs, key=lambda key: key in family.pixel_keys):
            if key not in ours or ours[key].shape != theirs[key].shape:
                shape = list(ours[key].shape) if key in ours else None
                return f"{key} has the shape {shape}, and theirs {list(theirs[key].shape)}"
            if key in family.pixel_keys:
                score = media.psnr(ours[key], theirs[key], 255 * max(family.normalization_of(key).scale))
                if score < CODECS[self._recipe.decode.store].min_decibels:
                    return f"{key} are {score:.0f} dB from theirs"
            elif not torch.allclose(ours[key], theirs[key].to(ours[key].dtype), rtol=0, atol=_FEATURE_TOLERANCE):
                return f"{key} differ"
        return None
