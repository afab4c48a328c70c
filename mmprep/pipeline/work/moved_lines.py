"""An entry FILE:LINE of `rows.exclude` is meant for one row. If that row moves, it would be trained on again."""

import numpy as np

from mmprep.codes import LeftOut
from mmprep.errors import UsageError
from mmprep.pipeline.work.cache import Namespace, WorkCache
from mmprep.pipeline.work.rows import Rows
from mmprep.sources.exclusions import Exclusions


def refuse_moved_lines(cache: WorkCache, exclusions: Exclusions, hash_of_entry: dict[str, int], rows: Rows) -> None:
    """Raise `UsageError` if the row that an entry named in the last build stands at another line, and is kept.

    `hash_of_entry` has the hash of the row that each such entry names now, or 0. It is kept for the next build.
    """
    before = cache.load(Namespace.EXCLUDED, dict[str, int]) or {}
    if before == hash_of_entry:
        return
    displaced = {old: entry for entry, old in before.items() if old and hash_of_entry.get(entry, old) != old}
    if displaced:
        found = np.flatnonzero(np.isin(rows.table.column("row_hash"), np.array(list(displaced), np.uint64)))
        for row in rows.table.take(found, ["row_hash", "reason", "source", "line"]).to_pylist():
            if row["reason"] != LeftOut.EXCLUDED:
                raise UsageError(
                    f"{exclusions.describe(displaced[row['row_hash']])} named a row that has moved to line "
                    f"{row['line']}. Write {row['source']}:{row['line']}, or give the rows ids and list those."
                )
    cache.save(Namespace.EXCLUDED, hash_of_entry)
