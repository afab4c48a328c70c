"""A trial of each neural encoder finds these facts. Plans are made of them, and dataset.json keeps them."""

import math

from msgspec import Struct
from msgspec.structs import replace

from mmprep.media.types import Encoding, Plan

_CHARACTERS_A_TOKEN = 4  # only to estimate sizes


class CodecFacts(Struct, frozen=True, tag="codec"):
    key: str  # a hash of its weights and of its settings
    model_type: str
    sample_rate: int
    codebooks: int
    codebook_size: int
    hop_samples: int  # Audio has (samples + offset) // hop frames.
    offset_samples: int

    def frames(self, samples: int) -> int:
        return (samples + self.offset_samples) // self.hop_samples

    def planned(self, audio: Plan) -> Plan:
        return replace(audio, encoded=Encoding(self.key, "audio_codes", (self.codebooks, self.frames(audio.samples))))


class VaeFacts(Struct, frozen=True, tag="vae"):
    key: str
    channels: int
    spatial_ratio: int
    temporal_ratio: int  # The first frame makes one latent frame, and so many further ones each next. 1 for images.
    # A normalised latent is (latent - shift) × scale, by channel. Both are empty if the VAE states no such rule.
    shift: tuple[float, ...]
    scale: tuple[float, ...]

    def planned(self, pixels: Plan) -> Plan:
        frames, *sides, _ = pixels.shape
        steps = (frames - 1) // self.temporal_ratio + 1
        shape = (2, self.channels, steps, *(side // self.spatial_ratio for side in sides))
        return replace(pixels, encoded=Encoding(self.key, "latents", shape))


class TextFacts(Struct, frozen=True, tag="text"):
    key: str
    width: int
    pooled_width: int = 0  # set if it also gives one vector for the whole text
    padded_tokens: int = 0  # set if its model takes no mask, and always so many tokens, with zeros after the text

    def planned(self, text: str) -> list[Plan]:
        shapes: dict[str, tuple[int, ...]] = {
            "text_embeddings": (math.ceil(len(text) / _CHARACTERS_A_TOKEN) + 1, self.width)
        }
        if self.pooled_width:
            shapes["pooled_text_embeddings"] = (self.pooled_width,)
        return [Plan("text", text=text, encoded=Encoding(self.key, name, shape)) for name, shape in shapes.items()]


EncoderFacts = CodecFacts | VaeFacts | TextFacts
