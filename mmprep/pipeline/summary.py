"""A build ends with a summary: its figures, its rejects, and the settings that would build those."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from mmprep.common import json_values
from mmprep.common.arrays import one_array
from mmprep.common.units import size_text
from mmprep.config.loading import as_table, dotted, grows, merged
from mmprep.config.recipe import Recipe
from mmprep.dataset.folder import REJECTS_FILE, Folder
from mmprep.errors import settings_in, settings_text
from mmprep.pipeline.gc import Collected

_GROWTH_LIMIT = 10


@dataclass(kw_only=True)
class Summary:
    """`--json` prints these fields, and `mmprep.pack` returns them."""

    stage: str  # the last stage that ran
    out: str  # the dataset's folder
    model: str | None  # None for a task that needs none
    rows: int = 0  # that were read from the manifests
    samples: int = 0  # that were made of them
    rejected: int = 0  # the number of rejects
    new_rejects: int = 0  # those that the version before did not have
    left_out: dict[str, int] = field(default_factory=dict)  # rows that are left out on purpose, by reason
    exclude_unmatched: list[str] = field(default_factory=list)  # the entries of `rows.exclude` that name no row
    exclude_several: list[str] = field(default_factory=list)  # those that name more than one
    duplicates: int = 0  # samples that repeat an earlier one, whether they are kept or not
    most_repeated: list[dict[str, Any]] = field(default_factory=list)  # each with its copies, and the first two places
    in_validation_example: str | None = None  # a training sample that was left out since validation has it
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)  # a source's name → its counts and its shares
    packs: int = 0  # in both splits
    repeated_packs: int = 0  # the further ones of an epoch, which a source's `repeat` adds
    tokens: int = 0  # in all samples; for clips, frames
    fill: float = 0.0  # the share of the packs' room that samples take
    bytes: int = 0  # the size of the version's files
    bytes_by_store: dict[str, int] = field(default_factory=dict)  # in a dry run: `bytes` under each decode.store
    size_advice: str | None = None  # set if the media is over ten times its sources
    media_decoded: int = 0  # items that this build decoded
    media_reused: int = 0  # items that were stored already
    encoded: dict[str, int] = field(default_factory=dict)  # items that each encoder has made in this build
    encode_seconds: dict[str, float] = field(default_factory=dict)  # in a dry run: about what each would take
    files_probed: int = 0  # by this build
    rows_read: int = 0  # that this build parsed
    samples_tokenized: int = 0  # by this build
    packs_written: int = 0  # those of the new version; 0 if the dataset was up to date
    packs_reused: int = 0  # those among them whose shards were there already
    fingerprint: str | None = None  # the name of the version
    published: bool = False  # whether the folder now holds this build
    padding: float | None = None  # its share of padded batches
    histogram: list[dict[str, Any]] = field(default_factory=list)  # each length bucket's range, samples and padding
    histogram_unit: str = "tokens"  # or "duration"
    dry_run: bool = False  # whether nothing was written
    fits: dict[int, float] = field(default_factory=dict)  # in a dry run: a length → the share of samples within it
    splits: dict[str, int] = field(default_factory=dict)  # samples, by split
    rejects: dict[str, int] = field(default_factory=dict)  # by reason
    examples: dict[str, str] = field(default_factory=dict)  # the first reject of each reason
    settings: dict[str, Any] = field(default_factory=dict)  # the keys of the recipe that would build rejected rows
    warnings: dict[str, int] = field(default_factory=dict)  # samples, by warning
    warning_examples: dict[str, str] = field(default_factory=dict)  # the first sample with each warning
    unused_fields: dict[str, int] = field(default_factory=dict)  # a dotted key that nothing used → its rows
    assumed: dict[str, int] = field(default_factory=dict)  # a statement, such as of a default question → its rows
    changes: list[str] = field(default_factory=list)  # since the last build
    rejects_file: str | None = None  # where they are listed when nothing is published
    gc: Collected | None = None  # what `--gc` removed
    error: str | None = None  # why nothing was published
    seconds: float = 0.0  # the build's wall time


def size_advice(*, media_bytes: int, source_bytes: int) -> str | None:
    """Return what to say if a store other than the compact one makes the media far larger than its sources."""
    if not 0 < _GROWTH_LIMIT * source_bytes < media_bytes:
        return None
    return (
        f"The media takes {size_text(media_bytes)}, which is {media_bytes / source_bytes:,.0f} times its sources. "
        "--set decode.store=compact stores it smaller."
    )


def list_rejects(folder: Folder, pieces: Iterable[pa.Table]) -> str:
    """Write the rejects of a build that published nothing to a file, and return its path."""
    with folder.temporary() as path:
        with open(path, "w", encoding="utf-8") as file:
            for table in pieces:
                rows = table.select(["source", "line", "id", "reason", "message"]).to_pylist()
                file.writelines(json_values.dumps(row) + "\n" for row in rows)
        folder.adopt(path, REJECTS_FILE)
    return folder.path(REJECTS_FILE)


def count_rejects(pieces: Iterable[pa.Table]) -> tuple[dict[str, int], dict[str, str]]:
    """Return the number of rejects by reason, most common first, and the first of each."""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for table in pieces:
        reasons = one_array(table["reason"]).to_pylist()
        counts.update(reasons)
        for reason in set(reasons) - examples.keys():
            first = table.select(["source", "line", "message"]).slice(reasons.index(reason), 1).to_pylist()[0]
            examples[reason] = f"{first['source']}:{first['line']}: {first['message']}"
    return dict(counts.most_common()), examples


_MEDIA_FIELDS = {"fields.images", "fields.videos", "fields.audios"}  # Each may name several keys.


def deciding_settings(rejects: Iterable[pa.Table], recipe: Recipe, *, has_samples: bool) -> dict[str, Any]:
    """Return the settings that would build rejected rows. Where two rows want other values, the commoner wins.

    Another task is no fix while this one makes samples of other rows.
    """
    texts: Counter[str] = Counter()
    for table in rejects:
        texts.update(filter(None, map(settings_text, table["message"].to_pylist())))
    found: dict[str, Any] = {}
    for text, _ in texts.most_common():
        settings = settings_in(text)
        for key in _MEDIA_FIELDS & settings.keys() & found.keys():
            names = list(dict.fromkeys([*_as_list(found[key]), *_as_list(settings[key])]))
            found[key] = settings[key] = names if len(names) > 1 else names[0]
        is_at_odds = any(found.get(key, value) != value for key, value in settings.items() if not grows(key, value))
        if not is_at_odds and not (has_samples and "task" in settings):
            found = merged(found, settings)
    given = dict(dotted(as_table(recipe)))
    return merged({key: given[key] for key, value in found.items() if grows(key, value)}, found)


def _as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
