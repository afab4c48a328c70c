"""These are the encoders, by the `kind` of their source. A build's worker holds one at a time."""

import gc
import sys
from collections.abc import Mapping
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from msgspec.structs import replace

from mmprep.common.registry import Registry
from mmprep.config.recipe import EncodeSettings
from mmprep.encoders.source import EncoderSource, find_source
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


def open_encoder(source: EncoderSource, key: str | None = None, *, keeps_others: bool = False) -> Any:
    """Return the loaded encoder. With `key`, it must be the one whose facts have that."""
    if source not in _held:
        libraries_of(source)
        if not keeps_others:
            release_encoder()
        _held[source] = ENCODERS[source.kind](source)
    if key not in (None, _held[source].key):
        raise UsageError(f"{source.name} has other files than the build found. Put them back, or build again.")
    return _held[source]


def encoder_of(role: str, settings: EncodeSettings, commits: Mapping[str, str], key: str) -> Any:
    """Return one of a built dataset's encoders, on the best device of this machine."""
    return open_encoder(
        _source_of(role, replace(settings, device="auto"), tuple(commits.items())), key, keeps_others=True
    )


@lru_cache(4)
def _source_of(role: str, settings: EncodeSettings, commits: tuple[tuple[str, str], ...]) -> EncoderSource:
    return find_source(role, settings, dict(commits), {})[0]


def release_encoder() -> None:
    if _held:
        _held.clear()
        gc.collect()
        sys.modules["torch"].cuda.empty_cache()
