"""The tables of a published dataset."""

import pyarrow as pa

TEXT = pa.large_string()
WARNINGS = pa.list_(pa.string())

SAMPLES = pa.schema(
    {
        "id": TEXT,
        "source": TEXT,
        "line": pa.int64(),
        "part": pa.int32(),
        "length": pa.int32(),
        "group": TEXT,
        "warnings": WARNINGS,
        "trained_tokens": pa.int32(),
        "image_tokens": pa.int32(),
        "video_tokens": pa.int32(),
        "audio_tokens": pa.int32(),
        "pack": pa.int64(),
        "token_start": pa.int64(),
        "media": pa.large_list(pa.int64()),
        "extras": TEXT,
        "details": TEXT,
        "row_hash": pa.uint64(),
        "source_name": TEXT,  # The first release wrote neither this column nor the next.
        "output": pa.int32(),
    }
)

PACKS = pa.schema(
    {
        "samples": pa.large_list(pa.int64()),
        "shard": TEXT,
        "group": TEXT,
        "bucket": pa.int32(),
        "tokens": pa.int64(),
        "image_tokens": pa.int64(),
        "video_tokens": pa.int64(),
        "audio_tokens": pa.int64(),
    }
)

MEDIA = pa.schema(
    {
        "key": pa.binary(16),
        "kind": pa.string(),
        "path": TEXT,
        "plan": TEXT,
        "shard": pa.string(),
        "tensor": pa.string(),
        "offset": pa.int64(),
        "nbytes": pa.int64(),
        "encoding": pa.string(),
        "frame_ends": pa.large_list(pa.int64()),
        "backend": pa.string(),
        "method": pa.string(),
    }
)

REJECTS = pa.schema(
    {
        "id": TEXT,
        "source": TEXT,
        "line": pa.int64(),
        "part": pa.int32(),
        "reason": pa.string(),
        "message": TEXT,
        "row": TEXT,
        "row_hash": pa.uint64(),
    }
)

# A token's flags: bit 0 says that it is trained on, and the bits above hold its type.
TRAINED = 1
TYPE_SHIFT = 1
