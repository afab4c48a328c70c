"""The options say what the user asked of one build. They come from flags, or from `mmprep.pack`."""

from dataclasses import dataclass, field
from typing import Any, Literal

Stage = Literal["decode", "encode", "tokenize", "bucket", "pack"]


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    manifests: tuple[str, ...]
    out: str
    until: Stage = "pack"
    recipe: str | None = None
    model: str | None = None
    revision: str | None = None
    seq_len: int | None = None
    assignments: tuple[str, ...] = ()  # each "key=value", as --set takes it
    settings: dict[str, Any] = field(default_factory=dict)  # the same as Python values, by their keys
    media_roots: tuple[str, ...] = ()
    transform: str | None = None  # FILE.py:FUNCTION
    workers: int | None = None
    max_rejects: float | None = None
    limit: int | None = None
    dry_run: bool = False
    allow_http: bool = False
    ray: str | None = None
    force: bool = False
    reuse: str | None = None
    gc_keep_days: float | None = None  # None for no garbage collection
