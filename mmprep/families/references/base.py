"""A reference makes a sample from its source files in the way of the model's own pipeline."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np
import transformers
from PIL import Image

from mmprep import jsonvalues
from mmprep.errors import UsageError
from mmprep.families.base import Family
from mmprep.manifest.parsed import Conversation, MediaRef, Turn
from mmprep.media.plain import plain_frames
from mmprep.media.types import Kind, Plan, video_metadata
from mmprep.recipe.schema import Recipe


@dataclass(frozen=True)
class SourceMedia:
    """One of a sample's media is given as its row names it, as it was stored, and as a local file."""

    ref: MediaRef
    plan: Plan
    stored: np.ndarray
    path: str


@dataclass(frozen=True)
class Case:
    """A reference is asked to make this sample."""

    content: Any  # as the task parsed it
    kinds: list[Kind]  # of the row's media
    plans: list[Plan]  # of the stored media, of which a cut may have left fewer
    is_prompt: bool
    chat_template: str | None  # one to use in place of the model's own


class Reference:
    """This base has no pipeline, so only the stored media is compared, with a plain decode."""

    loader: ClassVar[Any] = transformers.AutoProcessor
    packages: ClassVar[tuple[str, ...]] = ("torchvision",)  # those of the extra "reference" that it needs

    def __init__(self, family: Family, recipe: Recipe, model: str | None) -> None:
        if not all(map(find_spec, self.packages)):
            raise UsageError('--reference needs the extra "reference". In mmprep\'s folder: pip install ".[reference]"')
        self.family, self.recipe = family, recipe
        transformers.logging.set_verbosity_error()
        try:
            self.processor: Any = model and self.loader.from_pretrained(model, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"The processor of {model} cannot be loaded ({error}). Name its folder with --model."
            ) from error
        self.tokenizer: Any = getattr(self.processor, "tokenizer", self.processor)

    def render(self, case: Case) -> str | None:
        """Return the text that the chat template writes for the sample, or None if it is no conversation."""
        return None

    def inputs(self, case: Case, media: list[SourceMedia]) -> dict[str, Any] | None:
        """Return the model's arguments for the sample alone, or None if the pipeline cannot make them."""
        return None


class ChatReference(Reference):
    """The processor renders the conversation, and takes whole images, the planned frames and the stored audio."""

    def render(self, case: Case) -> str | None:
        if not isinstance(case.content, Conversation):
            return None
        prompt = self.recipe.prompt
        options = {} if prompt.enable_thinking is None else {"enable_thinking": prompt.enable_thinking}
        text = self.processor.apply_chat_template(
            [self._message(turn, case) for turn in case.content.turns],
            chat_template=case.chat_template,
            tools=jsonvalues.loads(case.content.tools or "null"),
            add_generation_prompt=case.is_prompt,
            tokenize=False,
            **options,
        )
        return text + prompt.response_prefix

    def _message(self, turn: Turn, case: Case) -> dict[str, Any]:
        calls = jsonvalues.loads(turn.tool_calls or "[]")
        optional = {"reasoning_content": turn.reasoning, "tool_calls": calls, **turn.details}
        message = {"role": turn.role, "content": self.turn_content(turn, case)}
        return message | {key: value for key, value in optional.items() if value}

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

    def inputs(self, case: Case, media: list[SourceMedia]) -> dict[str, Any] | None:
        text, arguments = self.render(case), self.media_arguments(media)
        if text is None or arguments is None:
            return None
        return dict(self.processor(text=text, **self.text_options(text), **arguments))

    def text_options(self, text: str) -> dict[str, Any]:
        """As `apply_chat_template` does, add no special tokens if the template has written the first."""
        return {"return_tensors": "pt", "add_special_tokens": not text.startswith(self.tokenizer.bos_token or "\0")}

    def media_arguments(self, media: list[SourceMedia]) -> dict[str, Any] | None:
        """Return the processor's arguments for all of a sample's media, or None if it cannot take them."""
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
            return {"images": [Image.open(item.path).copy()]}
        frames = plain_frames(item.path, item.plan.frame_indices)
        return {"videos": [np.array(frames)], "video_metadata": [video_metadata(item.plan)]}
