"""The tokenize stage says where each candidate's tokens are."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mmprep.common.arrays import KEY, by_windows, constant
from mmprep.dataset.index import MEDIA_TOKEN_COUNTS, TEXT, WARNINGS
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.plans import Plans

MEDIA_COUNTS = (*MEDIA_TOKEN_COUNTS, "first_media", "media_count")
TOKENS = pa.schema(
    {
        "key": KEY,
        "dedup_key": KEY,  # of the tokens, and of the details without their provenance, so duplicates share it
        "input_ids": pa.large_list(pa.int32()),
        "token_flags": pa.large_list(pa.uint8()),
        "positions": pa.large_list(pa.int32()),  # [tokens, rows], flattened; empty where they only count up
        "loss_weights": pa.list_(pa.float32()),  # empty where all are 1
        **dict.fromkeys(("length", "trained_tokens", *MEDIA_TOKEN_COUNTS), pa.int32()),
        "first_media": pa.int32(),  # A cut may drop media at either end of a sample.
        "media_count": pa.int32(),
        "details": TEXT,
        "warnings": WARNINGS,
        "reason": pa.string(),  # set if the candidate cannot be tokenized
        "message": TEXT,
    }
)


@dataclass(frozen=True)
class Tokens:
    """Entries with equal content and equal plans share one result of the token cache."""

    results: FragmentedTable
    result_of_candidate: np.ndarray  # -1 for a candidate that was rejected earlier

    def column(self, name: str, candidates: np.ndarray) -> np.ndarray:
        """Return one of the counts for each of `candidates`."""
        values = self.results.column(name)
        if not values.any():
            return constant(0, len(candidates), values.dtype)
        return by_windows(lambda some: values[self.result_of_candidate[some]], candidates, dtype=values.dtype)

    def take(self, candidates: np.ndarray, columns: list[str]) -> pa.Table:
        return self.results.take(self.result_of_candidate[candidates], columns)

    def kept_requests(self, plans: Plans, candidates: np.ndarray) -> np.ndarray:
        """Return the requests of `candidates`, one candidate after another, without those that a cut has dropped."""
        return plans.requests_of(
            candidates, *(self.column(name, candidates) for name in ("first_media", "media_count"))
        )
