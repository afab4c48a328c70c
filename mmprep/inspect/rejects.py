"""A dataset's rejects are listed, or their rows are written as a manifest to fix."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mmprep.dataset.reader import Reader
from mmprep.errors import MmprepError
from mmprep.rows.records import row_hash
from mmprep.sources.reading import read_records


def each_reject(reader: Reader) -> Iterator[dict[str, Any]]:
    for batch in reader.rejects.table.drop_columns("row_hash").to_batches():
        yield from batch.to_pylist()


def write_rejected_rows(reader: Reader, path: str) -> tuple[int, int]:
    """Write each rejected row once, as it stood. Return how many were written, and how many were too large to keep."""
    rejects = reader.rejects.table.select(["source", "line", "row", "row_hash"]).to_pylist()
    rows = {(reject["source"], reject["line"], reject["row_hash"]): reject["row"] for reject in rejects}
    # A stored row lacks its URLs' queries, and a large one is not stored. Those are taken from their manifests.
    altered = {place for place, row in rows.items() if row is None or row_hash(row) != place[2]}
    originals, hashes = {}, {place[2] for place in altered}
    for source in {place[0] for place in altered}:
        with suppress(MmprepError):
            for record in read_records(reader.version.manifests[source]):
                if (found := row_hash(record.text)) in hashes:
                    originals[found] = record.text
    texts = [text for place, row in rows.items() if (text := originals.get(place[2], row))]
    with open(path, "x", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(" ".join(line.strip(" \t") for line in text.split("\n")) + "\n" for text in texts)
    return len(texts), len(rows) - len(texts)
