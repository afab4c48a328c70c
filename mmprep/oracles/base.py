"""A reference makes a sample from its source files in the way of the model's own pipeline.

Where mmprep differs from that pipeline on purpose, the pipeline is given the corrected input, such as the upright
image. All that it makes can then still be compared.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime, time
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, ClassVar
from unittest import mock

import msgspec
import numpy as np
import transformers
from jinja2 import TemplateError
from PIL import Image
from tokenizers import AddedToken, normalizers
from transformers.utils import chat_template_utils

from mmprep.common import json_values
from mmprep.config.recipe import Recipe
from mmprep.errors import UsageError
from mmprep.io.types import Kind
from mmprep.media.types import Plan, video_metadata
from mmprep.models.base import Family
from mmprep.oracles import answers
from mmprep.rows.parsed import Conversation, MediaRef, Turn
from mmprep.text.control_tokens import GUARD

CONTROL_TOKENS = "control tokens in the text stay text"


class TheirDecoderError(Exception):
    """The pipeline's own decoder cannot read a video, or counts other frames than a start-to-end decode."""


@dataclass(frozen=True)
class SourceMedia:
    """One of a sample's media is given as its row names it, as it was stored, and as a plain decode finds it."""

    ref: MediaRef
    plan: Plan
    stored: np.ndarray
    pictures: list[Image.Image]  # the image or the planned frames, upright and on white
    path: str | None = None  # of a video that the pipeline may sample and decode for itself
    takes_planned_size: bool = False  # whether it is sized on purpose in another way than the pipeline's


@dataclass(frozen=True)
class Case:
    """A reference is asked to make this sample."""

    content: Any  # as the task parsed it, and as the row was found to have it
    kinds: list[Kind]  # of its media
    plans: list[Plan]
    is_prompt: bool
    chat_template: str | None  # one to use in place of the model's own
    adds_end_tokens: bool = False
    is_side_of_pair: bool = False  # Its last answer is then all that follows the generation prompt.


@dataclass
class Expected:
    """This is what a pipeline makes of a sample."""

    inputs: dict[str, Any]  # the model's arguments for the sample alone
    trained: np.ndarray | None = None  # what `answers` asks of each of its `input_ids`
    purposes: list[str] = field(default_factory=list)  # how its text was corrected
    unchecked: list[str] = field(default_factory=list)  # what was taken from the build on trust


class Reference:
    """This base has no pipeline, so only the stored media is compared, with a plain decode."""

    loader: ClassVar[Any] = transformers.AutoProcessor
    packages: ClassVar[tuple[str, ...]] = ("torchvision",)  # those of the extra "reference" that it needs
    has_model: ClassVar[bool] = True  # whether the checkpoint's config is of a model that takes the batches

    def __init__(self, family: Family, recipe: Recipe, model: str | None) -> None:
        if not all(map(find_spec, self.packages)):
            raise UsageError('--reference needs the extra "reference". In mmprep\'s folder: pip install ".[reference]"')
        family.transformers_support.require_model(family.title)
        self.family, self.recipe, self.checkpoint = family, recipe, model
        transformers.logging.set_verbosity_error()
        try:
            self.processor: Any = model and self.loader.from_pretrained(model, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"The processor of {model} cannot be loaded ({error}). Name its folder with --model."
            ) from error
        self.tokenizer: Any = getattr(self.processor, "tokenizer", self.processor)
        if model:
            teach_breaks(self.tokenizer)

    def render(self, case: Case) -> str | None:
        """Return the text that the chat template writes for the sample, or None if it is no conversation."""
        return None

    def expected(self, case: Case, media: list[SourceMedia]) -> Expected | None:
        """Return what the pipeline makes of the sample, or None if there is no pipeline for it."""
        return None

    def rope_arguments(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the pipeline's output under the names that the model's `get_rope_index` has for it."""
        return inputs

    def frame_numbers(self, ref: MediaRef, *, frames: int, fps: float) -> list[int] | None:
        """Return the frames that the pipeline takes of such a video, or None if it has no rule for these settings."""
        return None


class ChatReference(Reference):
    """The processor renders the conversation, and takes whole images, the planned frames and the stored audio."""

    def render(self, case: Case) -> str | None:
        if not isinstance(case.content, Conversation):
            return None
        return self._render(case, case.content.turns, case.is_prompt) + self.recipe.prompt.response_prefix

    def _render(self, case: Case, turns: Sequence[Turn], add_generation_prompt: bool) -> str:
        thinking = self.recipe.prompt.enable_thinking
        with self._on_the_recipes_date():
            return self.processor.apply_chat_template(
                [self._message(turn, case) for turn in turns],
                chat_template=case.chat_template,
                tools=json_values.loads(case.content.tools or "null"),
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **({} if thinking is None else {"enable_thinking": thinking}),
            )

    def _on_the_recipes_date(self) -> AbstractContextManager[Any]:
        """transformers has no argument for the date of a template's `strftime_now`, so its clock is stopped."""
        if (date := self.recipe.prompt.date) is None:
            return nullcontext()
        return mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: datetime.combine(date, time())))

    def _message(self, turn: Turn, case: Case) -> dict[str, Any]:
        calls = json_values.loads(turn.tool_calls or "[]")
        optional = {"reasoning_content": turn.reasoning, "thinking": turn.reasoning, "tool_calls": calls}
        message = {"role": turn.role, "content": self.turn_content(turn, case)}
        return message | {key: value for key, value in (optional | turn.details).items() if value}

    def turn_content(self, turn: Turn, case: Case) -> Any:
        """Return a turn's content as the chat template takes it: text, or a list of parts where it has media."""
        if all(isinstance(part, str) for part in turn.parts):
            return "".join(map(str, turn.parts))
        return [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": case.kinds[part], case.kinds[part]: ""}
            for part in turn.parts
        ]

    @cached_property
    def _added_tokens(self) -> str:
        return any_of(self.tokenizer.get_added_vocab())

    def _control_tokens(self, case: Case) -> str:
        """Return a pattern for the tokens that stand for media, or that mark turns in a plain conversation."""
        plain = [Turn("user", ["Q"]), Turn("assistant", ["A"])] * 2
        written = self._render(replace(case, content=Conversation()), plain, False)
        marks = [token for token in re.findall(self._added_tokens, written) if "think" not in token]
        ends = filter(None, (self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token))
        return any_of([*marks, *ends, *self.family.control_texts(self.tokenizer.convert_ids_to_tokens)])

    def expected(self, case: Case, media: list[SourceMedia]) -> Expected | None:
        if not isinstance(case.content, Conversation):
            return None
        result = Expected({})
        written = msgspec.to_builtins(msgspec.structs.replace(case.content, ground_truth=""))
        corrected = broken_up(written, self._control_tokens(case))
        if json_values.dumps(corrected) != json_values.dumps(written):
            result.purposes.append(CONTROL_TOKENS)
            case = replace(case, content=msgspec.convert(corrected, Conversation))
        text, found = self.render(case) or "", None if case.is_prompt else self._answers(case)
        if case.adds_end_tokens:
            if found is None:
                return None
            text, found = answers.with_end_tokens(text, found, self.tokenizer.eos_token)
            result.purposes.append("the EOS token is added after each answer")
        if found and case.is_side_of_pair:
            found[-1] = replace(found[-1], end=len(text), closing=len(text))
        keep_broken(self.tokenizer, text)
        result.inputs = self.process(text, media)
        if found is not None:
            ids = result.inputs["input_ids"][0].tolist()
            result.trained = answers.token_states(text, found, self.tokenizer, ids)
        return result

    def _answers(self, case: Case) -> list[answers.Answer] | None:
        template = str(case.chat_template or self.processor.chat_template)
        turns, render = case.content.turns, partial(self._render, case)
        try:
            found = answers.find_answers(
                turns, render, self._added_tokens, marks_generation="endgeneration" in template
            )
            if found and case.is_side_of_pair:
                found[-1] = answers.from_generation_prompt(found[-1], turns, render)
            return found
        except TemplateError:  # A strict template may refuse a tool's reply once the call before it is gone.
            return None

    def process(self, text: str, media: list[SourceMedia]) -> dict[str, Any]:
        """Return the processor's output for a rendered conversation and its media."""
        return dict(self.processor(text=text, **self.text_options(text), **self.media_arguments(media)))

    def text_options(self, text: str) -> dict[str, Any]:
        """As `apply_chat_template` does, add no special tokens if the template has written the first."""
        begins = text.startswith(self.tokenizer.bos_token or "\0")
        return {"return_tensors": "pt", "add_special_tokens": self.family.adds_special_tokens() and not begins}

    def media_arguments(self, media: list[SourceMedia]) -> dict[str, Any]:
        """Return the processor's arguments for all of a sample's media."""
        arguments: dict[str, Any] = {}
        for item in media:
            for key, values in self.item_arguments(item).items():
                arguments.setdefault(key, []).extend(values)
        return arguments | ({"do_sample_frames": False} if "videos" in arguments else {})

    def item_arguments(self, item: SourceMedia) -> dict[str, list[Any]]:
        """Return what one item adds to the processor's lists."""
        if item.plan.kind == "audio":
            return {"audio": [item.stored]}
        if item.plan.kind == "image":
            return {"images": item.pictures}
        return {"videos": [np.array(item.pictures)], "video_metadata": [video_metadata(item.plan)]}


def teach_breaks(tokenizer: Any) -> None:
    """Make a tokenizer drop what `broken_up` puts in."""
    backend = tokenizer.backend_tokenizer
    steps = [normalizers.Replace(GUARD, ""), *([] if backend.normalizer is None else [backend.normalizer])]
    backend.normalizer = normalizers.Sequence(steps)


def keep_broken(tokenizer: Any, text: str) -> None:
    """A normalised token is matched after its break is dropped. Have those that `text` breaks up matched before."""
    if GUARD not in text:
        return
    backend = tokenizer.backend_tokenizer
    for token in backend.get_added_tokens_decoder().values():
        if token.normalized and token.content[0] + GUARD + token.content[1:] in text:
            same = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
            backend.add_tokens([AddedToken(token.content, normalized=False, **same)])


def any_of(texts: Iterable[str]) -> str:
    """Return a pattern that matches each of these texts, and the longest where several would."""
    return "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)"


def broken_up(value: Any, pattern: str) -> Any:
    """Return a text, or nested lists and dicts of texts, in which nothing matches `pattern` any more."""
    if isinstance(value, dict):
        return {broken_up(key, pattern): broken_up(item, pattern) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [broken_up(item, pattern) for item in value]
    return re.sub(f"(?={pattern})(.)", rf"\1{GUARD}", value) if isinstance(value, str) else value


def resized_width_first(
    picture: Image.Image, size: tuple[int, int], resample: Image.Resampling = Image.Resampling.BICUBIC
) -> Image.Image:
    """Resize with Pillow, in the order of transformers' processors. `size` is the width and the height.

    Pillow 13 by itself starts with the height of some pictures. On text, that is 40 dB from them and from its own past.
    """
    return picture.resize((size[0], picture.height), resample).resize(size, resample)
