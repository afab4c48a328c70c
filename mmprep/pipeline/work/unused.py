"""The keys of rows that nothing used are counted here, for the summary, `info` and the report."""

from mmprep.pipeline.work.rows import Rows

_MOST_KEYS = 200  # Rows may have keys of their own, such as ids, and dataset.json must stay small.


def unused_fields(rows: Rows) -> dict[str, int]:
    """Return the most common unused keys, dotted, each with its number of rows. A row lists each key once."""
    return _tally(rows, "unused_fields")


def assumptions(rows: Rows) -> dict[str, int]:
    """Return what was supplied or taken for granted as rows were parsed, each with its number of rows."""
    return _tally(rows, "assumed")


def _tally(rows: Rows, column: str) -> dict[str, int]:
    by_count_then_name = sorted(rows.tally(column).items(), key=lambda item: (-item[1], item[0]))
    return dict(by_count_then_name[:_MOST_KEYS])
