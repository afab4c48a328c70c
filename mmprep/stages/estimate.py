"""What a dry run says in place of publishing."""

import numpy as np

from mmprep.stages.bucket import Buckets
from mmprep.stages.context import Build
from mmprep.stages.decode import stored_size
from mmprep.stages.ledger import Ledger
from mmprep.stages.tokenize import Tokenized
from mmprep.store.media_writer import header_room
from mmprep.store.tables import ranges

_OTHER_LENGTHS = tuple(1 << power for power in range(9, 18))
_INDEX_BYTES = {"files": 8000, "sample": 150, "media": 450}


def fit_shares(lengths: np.ndarray, seq_len: int) -> dict[int, float]:
    """Return the share of samples that would fit at other sequence lengths, up to the first that takes them all."""
    shares = {}
    for limit in sorted({*_OTHER_LENGTHS, seq_len}):
        shares[limit] = float((lengths <= limit).mean())
        if shares[limit] == 1 and limit >= seq_len:
            break
    return shares


def expected_bytes(build: Build, ledger: Ledger, tokenized: Tokenized, buckets: Buckets) -> int:
    """Return the size of the files that a version would list."""
    plans, entries = ledger.plans, buckets.entries
    first = plans.request_offsets[entries] + tokenized.column("first_media", entries)
    requests = ranges(first, tokenized.column("media_count", entries))
    requests = requests[np.unique(plans.requests.column("key")[requests], return_index=True)[1]]
    media = stored_size(build, plans, requests) + header_room(1) * len(requests)
    tokenizer = sum(entry.size for entry in build.folder.entries("tokenizer").values())
    id_bytes = 2 if tokenizer < 5 << 20 else 4  # A vocabulary of over 65,536 tokens takes a larger file.
    tokens = int(buckets.lengths.sum()) * (id_bytes + 1 + 2 * build.family.position_rows)
    index = _INDEX_BYTES["files"] + _INDEX_BYTES["sample"] * len(entries) + _INDEX_BYTES["media"] * len(requests)
    return media + tokens + tokenizer + index + sum(table["extras"].nbytes for table in ledger.rows.parts)
