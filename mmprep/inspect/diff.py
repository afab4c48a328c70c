"""What changed between two versions of a dataset."""

from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import to_builtins

from mmprep.common.arrays import to_numpy
from mmprep.config.loading import dotted, known_keys
from mmprep.config.recipe import SourceSettings
from mmprep.dataset.folder import Folder
from mmprep.dataset.reader import Reader
from mmprep.dataset.version import Version
from mmprep.inspect.info import version_before
from mmprep.inspect.sample_changes import Matching, Side, compare_samples, mixed, pair_by_id, shared_numbers

_EXAMPLES = 5


def diff_versions(folder: Folder, old_name: str | None, new_name: str | None) -> dict[str, Any]:
    """Return what `mmprep diff --json` prints. Figures of both versions stand under "old" and "new"."""
    new_reader = Reader(folder, new_name)
    old, new = Side(Reader(folder, old_name or version_before(folder, new_reader.version))), Side(new_reader)
    before, after = old.reader.version, new.reader.version
    changes = compare_samples(old, new)
    changed = np.flatnonzero(np.any(list(changes.differences.values()), axis=0))
    fixed_rejects, new_rejects = _changed_rejects(old.reader, new.reader)

    def changed_example(pair: int) -> dict[str, Any]:
        what = [name for name, differs in changes.differences.items() if differs[pair]]
        return new.describe(int(changes.paired[pair])) | {"what": what}

    sources = _by_source(old), _by_source(new)
    none = {"samples": 0, "tokens": 0}
    return {
        "path": folder.location,
        "old": before.fingerprint,
        "new": after.fingerprint,
        "published_at": {"old": before.published_at, "new": after.published_at},
        "added": len(changes.added),
        "removed": len(changes.removed),
        "changed": len(changed),
        "unchanged": len(changes.paired) - len(changed),
        "changes": {name: int(differs.sum()) for name, differs in changes.differences.items() if differs.any()},
        "new_rejects": len(new_rejects),
        "fixed_rejects": len(fixed_rejects),
        "examples": {
            "added": list(map(new.describe, changes.added[:_EXAMPLES].tolist())),
            "removed": list(map(old.describe, changes.removed[:_EXAMPLES].tolist())),
            "changed": list(map(changed_example, changed[:_EXAMPLES].tolist())),
            "new_rejects": new_rejects[:_EXAMPLES].to_pylist(),
            "fixed_rejects": fixed_rejects[:_EXAMPLES].to_pylist(),
        },
        "settings": _differing_settings(before, after),
        "left_out": _side_by_side(before.counts.get("left_out", {}), after.counts.get("left_out", {}), 0),
        "tokens": _side_by_side(before.counts["tokens"], after.counts["tokens"], 0),
        "sources": _side_by_side(*sources, none),
    }


def _side_by_side(old: dict[str, Any], new: dict[str, Any], absent: Any) -> dict[str, dict[str, Any]]:
    return {key: {"old": old.get(key, absent), "new": new.get(key, absent)} for key in old | new}


def _changed_rejects(old_reader: Reader, new_reader: Reader) -> tuple[pa.Table, pa.Table]:
    """Return the rejects that only the old version has, and those that only the new one has."""
    old, new = (reader.rejects for reader in (old_reader, new_reader))
    matching, parts = Matching(len(old), len(new)), (to_numpy(old["part"]), to_numpy(new["part"]))
    matching.pair_rest(mixed(to_numpy(old["row_hash"]), parts[0]), mixed(to_numpy(new["row_hash"]), parts[1]))
    pair_by_id(matching, old, new)
    # A row that was edited, and is still rejected at its line for the same reason, is neither new nor fixed.
    places = (shared_numbers(old[column], new[column]) for column in ("id", "source", "line", "part", "reason"))
    matching.pair_rest(*(mixed(*side) for side in zip(*places, strict=True)))
    columns, (gone, came) = ["id", "source", "line", "reason", "message"], matching.unpaired()
    return old.select(columns).take(gone), new.select(columns).take(came)


def _by_source(side: Side) -> dict[str, dict[str, int]]:
    sums = side.table.select(["source_name", "length"]).group_by("source_name", use_threads=False)
    rows = sums.aggregate([("length", "count"), ("length", "sum")]).to_pylist()
    return {row["source_name"]: {"samples": row["length_count"], "tokens": row["length_sum"]} for row in rows}


def _differing_settings(old: Version, new: Version) -> dict[str, dict[str, Any]]:
    both = _side_by_side(_settings(old), _settings(new), None)
    return {key: values for key, values in both.items() if values["old"] != values["new"]}


def _settings(version: Version) -> dict[str, Any]:
    """Return the recipe's keys, and what else a build was given. A key that a release did not have had its default."""
    settings = known_keys() | dict(dotted(version.recipe))
    for source in settings.pop("sources"):
        settings |= dotted(to_builtins(SourceSettings(path=source["path"])) | source, f"sources.{source['name']}.")
        del settings[f"sources.{source['name']}.name"]
    for name, source in version.sources.items():
        settings[f"sources.{name}.revision"] = source.get("revision")
    model = version.model
    return settings | {
        "model": model.name,
        "--revision": model.revision or None,
        "--transform": version.transform or None,
        "--limit": version.counts.get("limited", False),
        "the tokenizer": model.tokenizer,
        "the chat template": model.chat_template,
    }
