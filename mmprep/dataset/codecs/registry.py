"""These are the codecs, by the name that `decode.store` and the media table give them."""

from mmprep.common.registry import Registry
from mmprep.dataset.codecs.base import Codec
from mmprep.media.types import Plan

CODECS: Registry[Codec] = Registry(
    "codec",
    {
        "raw": "mmprep.dataset.codecs.raw:RAW",
        "jpeg": "mmprep.dataset.codecs.jpeg:JPEG",
        "compact": "mmprep.dataset.codecs.compact:COMPACT",
        "h264": "mmprep.dataset.codecs.h264:H264",
        "flac": "mmprep.dataset.codecs.flac:FLAC",
        "source": "mmprep.dataset.codecs.source:SOURCE",
        "processed": "mmprep.dataset.codecs.raw:PROCESSED",
        "encoded": "mmprep.dataset.codecs.raw:ENCODED",
    },
)


def is_store(name: str) -> bool:
    """Say whether `decode.store` may have this name."""
    return name in CODECS and bool(CODECS[name].kinds)


def stores() -> list[str]:
    """Return the names that `decode.store` may have."""
    return [name for name in CODECS if is_store(name)]


def encoding_for(store: str, plan: Plan) -> str:
    """Return the name of the codec for an item, when `decode.store` is `store`."""
    if plan.encoded is not None:
        return "encoded"
    if plan.processed is not None:
        return "processed"
    return store if plan.kind in CODECS[store].kinds else "raw"
