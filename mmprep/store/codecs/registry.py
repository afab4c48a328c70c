"""These are the codecs, by the name that `decode.store` and the media table give them."""

from mmprep.media.types import Kind
from mmprep.registry import Registry
from mmprep.store.codecs.base import Codec

CODECS: Registry[Codec] = Registry(
    "codec",
    {
        "raw": "mmprep.store.codecs.raw:RAW",
        "jpeg": "mmprep.store.codecs.jpeg:JPEG",
    },
)


def encoding_for(store: str, kind: Kind) -> str:
    """Return the name of the codec for one kind of media, when `decode.store` is `store`."""
    return store if kind in CODECS[store].kinds else "raw"


def encoding_key(store: str, kind: Kind) -> str | bool:
    """Return what stands for the codec in a stored item's key. Released datasets have True there for raw audio."""
    encoding = encoding_for(store, kind)
    return True if (kind, encoding) == ("audio", "raw") else encoding
