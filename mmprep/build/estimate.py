"""A dry run gives these estimates in place of publishing."""

import numpy as np

from mmprep.store.media_writer import header_room
from mmprep.work.context import Context
from mmprep.work.plans import Plans
from mmprep.work.samples import Samples
from mmprep.work.tokens import Tokens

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


def expected_bytes(context: Context, plans: Plans, tokens: Tokens, samples: Samples) -> int:
    """Return the size of the files that a version would list."""
    requests = tokens.kept_requests(plans, samples.entries)
    _, first_uses = np.unique(plans.requests.column("key")[requests], return_index=True)
    item_count = len(first_uses)
    media = plans.stored_bytes(requests[first_uses]) + header_room(1) * item_count

    tokenizer = sum(entry.size for entry in context.folder.entries("tokenizer").values())
    id_bytes = 2 if tokenizer < 5 << 20 else 4  # A vocabulary of over 65,536 tokens takes a larger file.
    token_bytes = id_bytes + 1 + 2 * context.family.position_rows  # an id, its flags and its positions

    index = _INDEX_BYTES["files"] + _INDEX_BYTES["sample"] * len(samples) + _INDEX_BYTES["media"] * item_count
    extras = sum(fragment["extras"].nbytes for fragment in plans.rows.table)
    return media + int(samples.lengths.sum()) * token_bytes + tokenizer + index + extras
