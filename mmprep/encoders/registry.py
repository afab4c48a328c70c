"""These are the encoders, by the `kind` of their source. A process holds one at a time."""

import gc
import sys
from importlib.util import find_spec
from typing import Any

from mmprep.common.registry import Registry
from mmprep.encoders.source import EncoderSource
from mmprep.errors import UsageError

# Each is a subclass of `Encoder`, whose module imports torch.
ENCODERS: Registry[Any] = Registry(
    "encoder",
    {
        "audio": "mmprep.encoders.audio_codec:AudioCodec",
        "video": "mmprep.encoders.vae:Vae",
        "video of a pipeline": "mmprep.encoders.vae:Vae",
        "text": "mmprep.encoders.text:TextModel",
        "text of a pipeline": "mmprep.encoders.text:PipelineText",
    },
)
_held: dict[EncoderSource, Any] = {}


def libraries_of(source: EncoderSource) -> tuple[str, ...]:
    """Return the packages that run this encoder, or raise `UsageError` if one is missing."""
    if source.role != "video" and not source.parts:
        return "torch", "transformers"
    if find_spec("diffusers") is None:
        raise UsageError(
            f'encode.{source.role} needs the extra "diffusers". In mmprep\'s folder: pip install ".[diffusers]"'
        )
    return "torch", "transformers", "diffusers"


def open_encoder(source: EncoderSource, key: str | None = None) -> Any:
    """Return the loaded encoder. With `key`, it must be the one whose facts have that."""
    if source not in _held:
        libraries_of(source)
        release_encoder()
        _held[source] = ENCODERS[source.kind](source)
    if key not in (None, _held[source].key):
        raise UsageError(f"{source.name} has other files than the build found. Put them back, or build again.")
    return _held[source]


def release_encoder() -> None:
    if _held:
        _held.clear()
        gc.collect()
        sys.modules["torch"].cuda.empty_cache()
