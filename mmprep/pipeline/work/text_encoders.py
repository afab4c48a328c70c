"""A worker makes its text encoder from the tokenizer that the build has saved in the dataset's folder."""

from functools import lru_cache

import msgspec

from mmprep.dataset.folders import open_folder
from mmprep.text.encoder import TextEncoder
from mmprep.text.settings import TokenSettings
from mmprep.text.tokenizer import Tokenizer


@lru_cache(1)
def text_encoder(location: str, encoded_settings: bytes) -> TextEncoder:
    """Loading a tokenizer takes longer than most jobs, so a worker keeps it."""
    settings = msgspec.msgpack.decode(encoded_settings, type=TokenSettings)
    info = settings.tokenizer
    tokenizer = None if info is None else Tokenizer(open_folder(location).read(info.file).decode(), info)
    return TextEncoder(settings, tokenizer)
