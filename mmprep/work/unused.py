"""The keys of rows that nothing used are counted here, for the summary, `info` and the report."""

from collections import Counter

from mmprep.store.tables import one_array
from mmprep.work.rows import Rows

_MOST_KEYS = 200  # Rows may have keys of their own, such as ids, and dataset.json must stay small.


def unused_fields(rows: Rows) -> dict[str, int]:
    """Return the most common unused keys, dotted, each with its number of rows. A row lists each key once."""
    return _tally(rows, "unused_fields")


def assumptions(rows: Rows) -> dict[str, int]:
    """Return what was supplied or taken for granted as rows were parsed, each with its number of rows."""
    return _tally(rows, "assumed")


def _tally(rows: Rows, column: str) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for fragment in rows.table:
        if column in fragment.column_names:
            tally = one_array(fragment[column]).flatten().value_counts()
            counts.update(dict(zip(tally.field("values").to_pylist(), tally.field("counts").to_pylist(), strict=True)))
    by_count_then_name = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return dict(by_count_then_name[:_MOST_KEYS])
