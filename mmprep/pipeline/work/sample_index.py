"""A worker joins the work tables into one split's table of samples, since that reads every row."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from mmprep.codes import code_of
from mmprep.common.arrays import list_offsets, one_array, side_by_side, to_numpy
from mmprep.dataset import schemas
from mmprep.dataset.fingerprint import Fingerprint
from mmprep.dataset.tables import FileInfo, index_batches, write_index
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.plans import with_row_columns
from mmprep.pipeline.work.tokens import MEDIA_TOKEN_COUNTS

# The driver hands over what it has worked out for each sample in a table of this form, which is too large to send.
PLACES = pa.schema(
    {
        "candidate": pa.int64(),
        "result": pa.int64(),
        "pack": pa.int64(),
        "token_start": pa.int64(),
        "media": pa.large_list(pa.int64()),
    }
)
_OF_ROWS = ["id", "source", "line", "group", "extras", "row_hash", "source_name", "output"]
_OF_TOKENS = ["digest", "length", "details", "warnings", "trained_tokens", *MEDIA_TOKEN_COUNTS]
_IN_FINGERPRINT = ["id", "line", "part", "group", "extras", "digest", "pack", "media"]


@dataclass(frozen=True)
class WorkTables:
    rows: FragmentedTable
    candidates: FragmentedTable
    tokens: FragmentedTable


@dataclass
class SampleIndex:
    name: str
    info: FileInfo
    digests: dict[str, bytes]  # its part of the fingerprint
    warnings: Counter[str]  # the number of samples with each code


def write_sample_index(tables: WorkTables, split: str, places_name: str) -> SampleIndex:
    folder, fingerprint, warnings = tables.rows.folder, Fingerprint(), Counter[str]()

    def pieces() -> Iterator[pa.Table]:
        for batch in index_batches(folder, places_name):
            places = pa.Table.from_batches([batch])
            for fragment, held in tables.candidates.by_fragment(to_numpy(places["candidate"])):
                table = _joined(tables, fragment, places[held], warnings)
                fingerprint.add(split, table, _IN_FINGERPRINT)
                yield table

    name, info = write_index(folder, f"index/samples-{split}-", schemas.SAMPLES, pieces())
    return SampleIndex(name, info, fingerprint.digests(), warnings)


def _joined(tables: WorkTables, fragment: int, places: pa.Table, counts: Counter[str]) -> pa.Table:
    candidates = to_numpy(places["candidate"])
    of_rows = with_row_columns(tables.rows, tables.candidates, fragment, candidates, _OF_ROWS)
    of_tokens = tables.tokens.take(to_numpy(places["result"]), _OF_TOKENS)
    warnings = _all_warnings(
        tables.candidates.take(candidates, ["warnings"])["warnings"], of_tokens["warnings"], counts
    )
    return side_by_side(of_rows, of_tokens, places, pa.table({"warnings": warnings}))


def _all_warnings(of_plans: pa.ChunkedArray, of_tokens: pa.ChunkedArray, counts: Counter[str]) -> pa.Array:
    """Join each sample's warnings from the two stages that give them, and count the codes."""
    if not list_offsets(of_plans)[-1] and not list_offsets(of_tokens)[-1]:
        return one_array(of_plans)
    joined = [first + second for first, second in zip(of_plans.to_pylist(), of_tokens.to_pylist(), strict=True)]
    for warnings in joined:
        counts.update(sorted(set(map(code_of, warnings))))
    return pa.array(joined, schemas.WARNINGS)
