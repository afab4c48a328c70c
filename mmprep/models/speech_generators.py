"""A speech generator is trained on text, followed by a codec's codes.

Stored tokens hold a placeholder wherever a code will stand, and the loader fills those in. So a new codec tokenizes
little again, and a dataset's fingerprint does not depend on the device that made its codes.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import replace as changed
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import Recipe
from mmprep.errors import RowError, UsageError
from mmprep.media.types import Plan
from mmprep.models.base import TOKEN_TYPES, Arrays, Family
from mmprep.models.batch_formats import IGNORE, TYPE_SHIFT, Arrangement, StoredTokens, TransformersFormat
from mmprep.models.encoder_facts import CodecFacts, EncoderFacts
from mmprep.models.text_llm import TextLLM
from mmprep.models.transformers_versions import TransformersSupport

Render = Callable[[str, list[dict[str, Any]]], str]  # given a chat template and messages
CODES = -1  # Among a turn's ids, this stands for all its codes.


@dataclass(frozen=True, kw_only=True)
class SpeechFormat(TransformersFormat):
    """Only the task `tts` suits it."""


class Spoken(NamedTuple):
    """This is the text of one clip. In it, the tokenizer's special tokens are plain text already."""

    text: str
    speaker: str


class SpeechGenerator(Family, frozen=True, kw_only=True):
    """No checkpoint has one of these for its family: the task chooses it."""

    model_types: ClassVar[tuple[str, ...]] = ()
    kinds = ("audio",)
    pixel_keys = ()
    batch_format = SpeechFormat()

    codec: CodecFacts
    most_tokens: int | None  # Audio of more is rejected before it is encoded.

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        return False

    @property
    def encoders(self) -> dict[str, EncoderFacts]:
        return {"audio": self.codec}

    def resolve(self, recipe: Recipe) -> Recipe:
        rate = self.codec.sample_rate
        if recipe.audio.sample_rate not in (None, rate):
            raise UsageError(f"audio.sample_rate is {recipe.audio.sample_rate}, and the codec takes {rate}. Remove it.")
        return replace(recipe, audio=replace(recipe.audio, sample_rate=rate))

    def media_tokens(self, plan: Plan) -> int:
        return self.codec.frames(plan.samples)

    def placeholder_id(self, pad_token_id: int) -> int:
        return pad_token_id

    def spoken_ids(self, turns: Sequence[Spoken], tokenizer: Any, render: Render) -> list[int]:
        """Return the ids of the turns, with `CODES` once in each."""
        raise NotImplementedError

    def speech_inputs(self, tokens: StoredTokens, codes: np.ndarray, arrangement: Arrangement) -> Arrays:
        """Return a batch. `codes` is [codebooks, frames], for one clip after another."""
        raise NotImplementedError


def _is_audio(tokens: StoredTokens) -> np.ndarray:
    return tokens.token_flags >> TYPE_SHIFT == TOKEN_TYPES["audio"]


class Codebooks(SpeechGenerator, frozen=True, kw_only=True, tag="speech_codebooks"):
    """A frame takes one place in the sequence, and has a code in each codebook there."""

    title = "a speech generator"

    def spoken_ids(self, turns: Sequence[Spoken], tokenizer: Any, render: Render) -> list[int]:
        ids = [token for turn in turns for token in (*tokenizer.encode(turn.text).ids, CODES)]
        return [*tokenizer.info.prefix_ids, *ids]

    def _frames_of(self, tokens: StoredTokens) -> tuple[np.ndarray, np.ndarray]:
        """Return which tokens are frames, and [codebooks, tokens] with the codes of those that no codec made."""
        return _is_audio(tokens), np.zeros((self.codec.codebooks, len(tokens.input_ids)), np.int64)

    def speech_inputs(self, tokens: StoredTokens, codes: np.ndarray, arrangement: Arrangement) -> Arrays:
        """The ids are not called `input_ids`, since a model would train on those alone, with no audio and no error."""
        layout = SpeechFormat()
        inputs, (is_frame, by_token) = layout.token_inputs(tokens, arrangement), self._frames_of(tokens)
        by_token[:, _is_audio(tokens)] = codes
        audio_codes = np.stack([layout.laid_out(row, tokens, arrangement) for row in by_token], axis=1)
        audio_mask = layout.laid_out(is_frame, tokens, arrangement).astype(bool)
        labels = np.where((audio_mask & (inputs["labels"] != IGNORE))[:, None], audio_codes, IGNORE)
        inputs["text_ids"] = inputs.pop("input_ids")
        return inputs | {"audio_codes": audio_codes, "audio_mask": audio_mask, "labels": labels}


class Csm(Codebooks, frozen=True, kw_only=True, tag="csm"):
    """Sesame's CSM has its chat template write the text, and ends each clip with a frame of its own."""

    title = "CSM"
    default_layout = "padded"
    transformers_support = TransformersSupport(packs_since=(5, 27))

    template: str
    audio_token_id: int
    audio_end_id: int
    end_code: int

    @classmethod
    def of(cls, checkpoint: Checkpoint, codec: CodecFacts, most_tokens: int | None) -> Self:
        config, template = checkpoint.config, checkpoint.chat_template()
        own_codec, codebooks = config.get("codec_config", {}).get("model_type", "mimi"), config["num_codebooks"]
        if (codec.model_type, codec.codebooks) != (own_codec, codebooks):
            cause = f"{checkpoint.name} takes {codebooks} codebooks of {own_codec}"
            fix = "Set encode.audio and encode.codebooks to those"
            raise UsageError(f"{cause}, and not {codec.codebooks} of {codec.model_type}. {fix}.")
        if template is None:
            raise UsageError(f"{checkpoint.name} has no chat template. Save its processor beside it.")
        return cls(
            codec=codec,
            most_tokens=most_tokens,
            template=template,
            audio_token_id=config["audio_token_id"],
            audio_end_id=config["audio_eos_token_id"],
            end_code=config.get("codebook_eos_token_id", 0),
        )

    def placeholder_id(self, pad_token_id: int) -> int:
        return self.audio_token_id

    def _messages(self, turns: Sequence[Spoken]) -> list[dict[str, Any]]:
        """CSM knows a speaker by a number. Beside a reference clip, that only says that both are of one speaker."""
        speaker = turns[-1].speaker
        if not (speaker.isascii() and speaker.isdigit()):
            if speaker and len(turns) == 1:
                cause = f"its speaker is {speaker[:40]!r}, and CSM takes a number"
                fix = "Number the speakers, or train all as one"
                raise RowError(Reason.BAD_FIELD, f"{cause}. {fix}.", {"rows.plain_fields": ["speaker", "speaker_id"]})
            speaker = "0"
        return [
            {"role": speaker, "content": [{"type": "text", "text": turn.text}, {"type": "audio"}]} for turn in turns
        ]

    def spoken_ids(self, turns: Sequence[Spoken], tokenizer: Any, render: Render) -> list[int]:
        ids = tokenizer.encode(render(self.template, self._messages(turns))).ids
        return [CODES if token == self.audio_token_id else token for token in ids]

    def _frames_of(self, tokens: StoredTokens) -> tuple[np.ndarray, np.ndarray]:
        is_frame, codes = super()._frames_of(tokens)
        is_end = tokens.input_ids == self.audio_end_id
        codes[:, is_end] = self.end_code
        return is_frame | is_end, codes


# Orpheus has these ids after the tokenizer's last, and then the codes.
_CONTROLS = ("audio", "start_of_speech", "end_of_speech", "start_of_human", "end_of_human", "start_of_ai", "end_of_ai")
_FIRST_CODE = 10


class CodesAsIds(SpeechGenerator, frozen=True, kw_only=True, tag="speech_ids"):
    """Each code is a token of any causal model, whose vocabulary grows by a range of ids for each codebook."""

    model_types = TextLLM.model_types

    model_type: str
    first_id: int  # the first that the tokenizer lacks

    @classmethod
    def of(cls, checkpoint: Checkpoint, codec: CodecFacts, most_tokens: int | None) -> Self:
        """The model's own size would not do, since it grows in training. It counts only where nothing else tells."""
        ids = [int(token) for token in checkpoint.json("tokenizer_config.json").get("added_tokens_decoder", ())]
        if (path := checkpoint.folder / "tokenizer.json").is_file():
            definition = json.loads(path.read_bytes())
            ids += [len(definition["model"]["vocab"]) - 1, *(token["id"] for token in definition["added_tokens"])]
        else:
            ids.append(checkpoint.config["vocab_size"] - 1)
        return cls(
            codec=codec, most_tokens=most_tokens, model_type=checkpoint.config["model_type"], first_id=max(ids) + 1
        )

    @property
    def title(self) -> str:
        return TextLLM(model_type=self.model_type).title

    @property
    def transformers_support(self) -> TransformersSupport:
        return TextLLM(model_type=self.model_type).transformers_support

    @property
    def added_tokens(self) -> Mapping[int, str]:
        return {self.first_id + number: f"<|{name}|>" for number, name in enumerate(_CONTROLS)}

    @property
    def vocab_size(self) -> int:
        return self.first_id + _FIRST_CODE + self.codec.codebooks * self.codec.codebook_size

    def media_tokens(self, plan: Plan) -> int:
        return self.codec.frames(plan.samples) * self.codec.codebooks

    def placeholder_id(self, pad_token_id: int) -> int:
        return self.first_id

    def spoken_ids(self, turns: Sequence[Spoken], tokenizer: Any, render: Render) -> list[int]:
        _, speech, speech_end, human, human_end, answer, answer_end = self.added_tokens
        end = tokenizer.encode(tokenizer.info.special_tokens.get("eos_token", "")).ids
        ids = []
        for text, speaker in turns:
            words = tokenizer.encode(f"{speaker}: {text}" if speaker else text).ids
            ids += [human, *tokenizer.info.prefix_ids, *words, *end, human_end]
            ids += [answer, speech, CODES, speech_end, answer_end]
        return ids

    def speech_inputs(self, tokens: StoredTokens, codes: np.ndarray, arrangement: Arrangement) -> Arrays:
        firsts = self.first_id + _FIRST_CODE + self.codec.codebook_size * np.arange(self.codec.codebooks)
        ids = tokens.input_ids.astype(np.int64)
        ids[_is_audio(tokens)] = (codes.T + firsts).ravel()
        return SpeechFormat().token_inputs(changed(tokens, input_ids=ids), arrangement)


def speech_generator(recipe: Recipe, checkpoint: Checkpoint, codec: CodecFacts) -> SpeechGenerator:
    most_tokens = recipe.pack.capacity if recipe.pack.overlong == "reject" else None
    if recipe.tts.codes == "ids":
        if not TextLLM.takes(checkpoint):
            cause = f"{checkpoint.name} is not a causal text model that is known to keep packed samples apart"
            raise UsageError(f'tts.codes is "ids", and {cause}. Use one such as Llama or Qwen3, or "codebooks".')
        return CodesAsIds.of(checkpoint, codec, most_tokens)
    if checkpoint.config.get("model_type") == "csm":
        return Csm.of(checkpoint, codec, most_tokens)
    return Codebooks(codec=codec, most_tokens=most_tokens)
