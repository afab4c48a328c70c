"""A dry run gives these estimates in place of publishing."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from mmprep.codes import code_of
from mmprep.dataset.codecs.registry import stores
from mmprep.dataset.paths import PublishedPaths
from mmprep.dataset.shards import header_room
from mmprep.media.types import decode_plan
from mmprep.pipeline.work.context import Context
from mmprep.pipeline.work.items import expected_media_bytes
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.plans import Files, Plans
from mmprep.pipeline.work.samples import Samples
from mmprep.pipeline.work.tokens import Tokens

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


def warnings(
    ledger: Ledger, tokens: Tokens, samples: Samples, paths: PublishedPaths
) -> tuple[dict[str, int], dict[str, str]]:
    """Return the number of samples with each warning, most common first, and the first of each."""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    candidates = np.sort(samples.candidates)
    for _, held in ledger.plans.candidates.by_fragment(candidates):
        own = candidates[held]
        stages = (table.take(own, ["warnings"])["warnings"].to_pylist() for table in (ledger.plans.candidates, tokens))
        for candidate, of_plan, of_tokens in zip(own.tolist(), *stages, strict=True):
            first_of_code = {code_of(warning): warning for warning in reversed(of_plan + of_tokens)}
            counts.update(first_of_code.keys())
            for code in first_of_code.keys() - examples.keys():
                examples[code] = paths.place(ledger.place(candidate)) + first_of_code[code].removeprefix(code)
    return dict(counts.most_common()), examples


class Sizes(NamedTuple):
    media_bytes: dict[str, int]  # under each `decode.store` that has a meaning for the build
    other_bytes: int


def sizes(context: Context, files: Files, plans: Plans, tokens: Tokens, samples: Samples) -> Sizes:
    """Return the size of the files that a version would list."""
    requests = tokens.kept_requests(plans, samples.candidates)
    requests = requests[np.unique(plans.requests.column("key")[requests], return_index=True)[1]]
    names = stores() if has_choice_of_store(plans) else [context.recipe.decode.store]
    media = {store: int(expected_media_bytes(files, plans, requests, store).sum()) for store in names}
    return Sizes(media, _bytes_beside_media(context, plans, samples, len(requests)))


def has_choice_of_store(plans: Plans) -> bool:
    """Say whether there is media, and it is not a processor's tensors. All of a build's media is those, or none."""
    first_plans = plans.requests.take(np.arange(min(len(plans.requests), 1)), ["plan"])["plan"].to_pylist()
    return any(decode_plan(plan).processed is None for plan in first_plans)


def _bytes_beside_media(context: Context, plans: Plans, samples: Samples, item_count: int) -> int:
    tokenizer = sum(about.size for about in context.folder.files_in("tokenizer").values())
    id_bytes = 2 if tokenizer < 5 << 20 else 4  # A vocabulary of over 65,536 tokens takes a larger file.
    token_bytes = id_bytes + 1 + 2 * context.family.position_rows  # an id, its flags and its positions

    index = _INDEX_BYTES["files"] + _INDEX_BYTES["sample"] * len(samples) + _INDEX_BYTES["media"] * item_count
    extras = sum(fragment["extras"].nbytes for fragment in plans.rows.table)
    return header_room(1) * item_count + int(samples.lengths.sum()) * token_bytes + tokenizer + index + extras
