"""The keys of rows that nothing used are counted here, for the summary, `info` and the report."""

from collections import Counter

from mmprep.store.tables import one_array
from mmprep.work.rows import Rows

_COLUMN = "unused_fields"
_MOST_KEYS = 200  # Rows may have keys of their own, such as ids, and dataset.json must stay small.


def unused_fields(rows: Rows) -> dict[str, int]:
    """Return the most common unused keys, dotted, each with its number of rows. A row lists each key once."""
    counts: Counter[str] = Counter()
    for fragment in rows.table:
        if _COLUMN in fragment.column_names:
            tally = one_array(fragment[_COLUMN]).flatten().value_counts()
            counts.update(dict(zip(tally.field("values").to_pylist(), tally.field("counts").to_pylist(), strict=True)))
    by_count_then_name = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return dict(by_count_then_name[:_MOST_KEYS])
