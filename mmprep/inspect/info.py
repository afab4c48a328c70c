"""A dataset's figures."""

from collections import Counter
from typing import Any

import pyarrow as pa
import pyarrow.compute as compute

from mmprep.common import json_values
from mmprep.config.loading import dotted, known_keys
from mmprep.dataset.reader import Reader
from mmprep.dataset.version import SPLITS, fingerprint_in, version_files
from mmprep.dataset.warnings import warning_examples
from mmprep.tasks.registry import TASKS


def count_values(*columns: pa.ChunkedArray) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for column in columns:
        counts.update({row["values"]: row["counts"] for row in column.value_counts().to_pylist()})
    return dict(counts.most_common())


def describe(reader: Reader) -> dict[str, Any]:
    """Return what `mmprep info --json` prints."""
    version = reader.version
    sizes: Counter[str] = Counter()
    for name, info in version.files.items():
        sizes[name.partition("/")[0]] += info.bytes
    groups = count_values(*(reader.samples(split).table["group"] for split in SPLITS))
    return {
        "path": reader.location,
        "fingerprint": version.fingerprint,
        "format_version": version.format_version,
        "published_at": version.published_at,
        "versions": list(map(fingerprint_in, reversed(version_files(reader.folder)))),
        "model": version.model.name,
        "revision": version.model.revision or None,
        "base_model": version.model.base or None,
        "other_revisions": version.model.other_revisions or {},
        "family": version.layout.family["name"],
        "task": version.layout.task,
        "unit": TASKS[version.layout.task].unit,
        "layout": version.layout.kind,
        "seq_len": version.layout.seq_len,
        "recipe": version.recipe,
        "transform": version.transform or None,
        "left_out": {},  # The first release left no row out, and had no sources.
        "duplicates": None,  # Nor did it count these.
        "most_repeated": [],
        "in_validation_example": None,
        **version.counts,
        "sources": {name: version.sources[name] | counts for name, counts in version.counts.get("sources", {}).items()},
        "unused_fields": version.counts.get("unused_fields", {}),  # The first release did not count them.
        "warning_examples": warning_examples(reader.folder, version),
        "media": count_values(reader.items.table["kind"]),
        "boxes": _count_boxes(reader),
        "bytes": version.size,
        "sizes": dict(sizes.most_common()),
        "groups": {name: count for name, count in groups.items() if name},
        "rejects": count_values(reader.rejects.table["reason"]),
    }


def _count_boxes(reader: Reader) -> int:
    """Return how many boxes and points were written from the rows' `objects`."""
    count = 0
    for split in SPLITS:
        details = reader.samples(split).table["details"]
        for chunk in details.filter(compute.match_substring(details, '"boxes"')).chunks:
            count += sum(len(json_values.loads(text).get("boxes", ())) for text in chunk.to_pylist())
    return count


def chosen_settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe's values that the user or the family set."""
    defaults = known_keys()
    return {
        key: value
        for key, value in dotted(recipe)
        if key not in ("model", "task", "sources") and value != defaults.get(key)
    }
