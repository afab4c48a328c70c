"""A source may be repeated. Its packs are stored once, and stand several times in the list of packs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from mmprep.common.arrays import to_numpy

EPOCH_COUNTS = ("samples", "tokens", "trained_tokens")


def with_shares(sources: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return each source's counts with its shares of an epoch: `share_of_tokens` from `epoch_tokens`, and so on."""
    found = {name: dict(counts) for name, counts in sources.items()}
    for title in EPOCH_COUNTS:
        counted = [counts for counts in found.values() if f"epoch_{title}" in counts]
        total = sum(counts[f"epoch_{title}"] for counts in counted)
        for counts in counted:
            counts[f"share_of_{title}"] = counts[f"epoch_{title}"] / max(total, 1)
    return found


def stored_packs(pack_list: pa.Table) -> np.ndarray:
    """Return a number for each row of a list of packs. The rows of a repeated pack have the same."""
    parts, rows = (to_numpy(pack_list[name]).astype(np.int64) for name in ("part", "row"))
    return parts << 32 | rows
