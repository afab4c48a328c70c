"""These say what a dataset holds: its counts, its versions and its rejected rows."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow.compute as compute

from mmprep.common import json_values
from mmprep.common.arrays import count_values
from mmprep.config.loading import dotted, known_keys
from mmprep.dataset.folder import Folder
from mmprep.dataset.reader import Reader, warning_examples
from mmprep.dataset.upgrade import open_catalog
from mmprep.dataset.version import Version, all_versions, fingerprint_in, load_version, version_files
from mmprep.errors import DatasetError, MmprepError
from mmprep.rows.records import row_hash
from mmprep.sources.reading import read_records
from mmprep.tasks.registry import TASKS


def describe(reader: Reader) -> dict[str, Any]:
    """Return what `mmprep info --json` prints."""
    version = reader.version
    sizes: Counter[str] = Counter()
    for name, info in reader.catalog.files.items():
        sizes[name.partition("/")[0]] += info.bytes
    groups = count_values(table["group"] for table in reader.catalog.each_samples(["group"]))
    return {
        "path": reader.location,
        "fingerprint": version.fingerprint,
        "format_version": version.format_version,
        "builder": version.builder or None,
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
        "repeated_packs": 0,
        **version.counts,
        "sources": {name: version.sources[name] | counts for name, counts in version.counts.get("sources", {}).items()},
        "unused_fields": version.counts.get("unused_fields", {}),  # The first release did not count them.
        "warning_examples": warning_examples(reader.catalog),
        "media": count_values([reader.distinct_items(["kind"])["kind"]]),
        "boxes": _count_boxes(reader),
        "bytes": version.size,
        "sizes": dict(sizes.most_common()),
        "groups": {name: count for name, count in groups.items() if name},
        "rejects": count_values([reader.rejects["reason"]]),
    }


def _count_boxes(reader: Reader) -> int:
    """Return how many boxes and points were written from the rows' `objects`."""
    count = 0
    for table in reader.catalog.each_samples(["details"]):
        details = table["details"]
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


def list_versions(folder: Folder) -> dict[str, Any]:
    """Return what `mmprep versions --json` prints."""
    versions, damaged = all_versions(folder, load_version(folder))
    files = {version.fingerprint: open_catalog(folder, version).files for version in versions}
    users = Counter(name for own in files.values() for name in own)
    rows = [
        {
            "fingerprint": version.fingerprint,
            "current": version is versions[0],
            "published_at": version.published_at,
            "model": version.model.name,
            **{key: version.counts[key] for key in ("rows", "samples", "rejected", "packs")},
            "tokens": version.counts["tokens"]["total"],
            "bytes": version.size,
            "own_bytes": sum(info.bytes for name, info in files[version.fingerprint].items() if users[name] == 1),
        }
        for version in versions
    ]
    return {"path": folder.location, "versions": rows, "damaged": damaged}


def version_before(folder: Folder, version: Version) -> str:
    """Return the fingerprint of the version that the current one replaced, or else of the newest other one."""
    others = [each.fingerprint for each in all_versions(folder, version)[0][1:]]
    if not others:
        raise DatasetError(f"{folder.location} has only one version. A build that changes something adds another.")
    return version.replaces if version.replaces in others else others[0]


def each_reject(reader: Reader) -> Iterator[dict[str, Any]]:
    for batch in reader.rejects.drop_columns("row_hash").to_batches():
        yield from batch.to_pylist()


def write_rejected_rows(reader: Reader, path: str) -> tuple[int, int]:
    """Write each rejected row once, as it stood. Return how many were written, and how many were too large to keep."""
    rejects = reader.rejects.select(["source", "line", "row", "row_hash"]).to_pylist()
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
