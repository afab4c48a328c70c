"""A source is a MANIFEST or one of a recipe's `[[sources]]`: some manifest files, and how their rows are read."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import Struct, structs

from mmprep.common import json_values
from mmprep.common.hashing import unit_interval
from mmprep.config.recipe import Recipe, SourceSettings
from mmprep.errors import RowError, UsageError
from mmprep.io.locations import absolute, is_local, path_bytes, storable
from mmprep.io.secrets import redacted
from mmprep.rows.dialects.lhotse_cuts import supervised_rows
from mmprep.rows.records import Record, record_like
from mmprep.rows.settings import ParseSettings
from mmprep.sources.discovery import dataset_info, hub
from mmprep.sources.discovery.finding import find
from mmprep.sources.discovery.found import Found, FoundManifest
from mmprep.sources.transform import Transform, transformed

SOURCE_NAME = "source_name"  # the column of the index, and the value of `bucket.group_by` that groups by it
# A row may say of itself that it is held out, as by "split": "test". One without such a word is spared the parsing.
_NAME_OF_A_SPLIT = re.compile(r'["_-](?:test|val(?!ue)|dev|eval|h[eo]ld)[\w -]{0,12}"', re.IGNORECASE)


class Source(Struct, frozen=True, kw_only=True):
    """A worker is given this with a source's rows, and the hash of all of it is in the read stage's cache key."""

    name: str
    parse: ParseSettings
    is_from_recipe: bool = False
    media_roots: tuple[bytes, ...] = ()  # in place of --media-root
    fraction: float = 1.0
    seed: int = 0  # of the share, if there is one
    is_for_validation: bool = False  # whether the recipe holds all of it out
    is_split: bool = False  # whether `split.validation` holds out some of its rows
    role_tags: dict[str, str] = {}  # the source's own spelling of a role → ours
    transform: Transform | None = None

    def is_in_share(self, record: Record) -> bool:
        """Say whether the row is among `fraction` of them. Only its content counts, and not the rows around it."""
        if self.fraction == 1:
            return True
        try:
            text = json_values.dumps(record.fields())
        except RowError:
            text = record.text
        return unit_interval(self.seed, "share", text.encode(errors="backslashreplace")) < self.fraction

    def may_hold_out(self, record: Record, *, is_in_validation_file: bool) -> bool:
        """Say whether a row that is not in the share must be read all the same, since held-out rows are all kept.

        The `fraction` of a validation source can only be meant for its held-out rows, and so does thin them.
        """
        if self.is_for_validation:
            return False
        return is_in_validation_file or self.is_split or bool(_NAME_OF_A_SPLIT.search(record.text))

    def is_group_of(self, record: Record) -> bool:
        """Say whether the source's name is the row's group. In a MANIFEST, a field of the row's own comes first."""
        if self.parse.group_by != SOURCE_NAME:
            return False
        try:
            return self.is_from_recipe or record.fields().get(SOURCE_NAME) is None
        except RowError:
            return False

    def rows_of(self, record: Record) -> list[Record]:
        """Return the rows to parse in a record's place, or raise `RowError`. A transform or a cut may make several."""
        records = [record] if self.transform is None else transformed(record, self.transform)
        records = [self._with_our_roles(each) for each in records] if self.role_tags else records
        return [row for each in records for row in supervised_rows(each)]

    def _with_our_roles(self, record: Record) -> Record:
        values = dataset_info.with_our_roles(record.fields(), self.parse.fields, self.role_tags)
        return record_like(record, values)


@dataclass(frozen=True)
class SourceFiles:
    """These are a source's manifests. The split of each is "validation", or else it is trained on."""

    source: Source
    path: str
    manifests: list[FoundManifest]
    revision: str | None

    def for_task(self, task: str) -> "SourceFiles":
        """Return these files for another task: a model may change the default one after they were found."""
        return replace(self, source=structs.replace(self.source, parse=structs.replace(self.source.parse, task=task)))

    def as_stored(self) -> dict[str, Any]:
        """Return what dataset.json keeps: the commit to read again, and what `verify` needs to parse a row."""
        source = self.source
        known = {"revision": self.revision, "fields": source.parse.fields, "role_tags": source.role_tags}
        path = absolute(self.path) if is_local(self.path) else self.path
        return {"path": storable(redacted(path))} | {key: value for key, value in known.items() if value}


def source_as_stored(name: str, stored: Mapping[str, Any], recipe: Recipe, transform: Transform | None) -> Source:
    """Return a source that parses rows as a build did, from what `SourceFiles.as_stored` gave."""
    fields = {
        ours: theirs if isinstance(theirs, str) else tuple(theirs)
        for ours, theirs in stored.get("fields", recipe.fields).items()
    }
    group_by = None if recipe.bucket.group_by == SOURCE_NAME else recipe.bucket.group_by  # No row needs that field.
    parse = structs.replace(ParseSettings.of(recipe), fields=fields, group_by=group_by)
    return Source(name=name, parse=parse, role_tags=stored.get("role_tags", {}), transform=transform)


def find_sources(
    names: Sequence[str],
    recipe: Recipe,
    *,
    transform: Transform | None,
    revisions: Mapping[str, str],
    note: Callable[[str], None],
    takes_pairs: bool = False,
) -> list[SourceFiles]:
    """Return the MANIFESTs, and then the recipe's sources. `revisions` are the last build's, by path."""
    if not names and not recipe.sources:
        raise UsageError("There is nothing to read. Name a MANIFEST, or give a recipe with [[sources]].")

    def found_at(path: str) -> Found:
        found = find(path, pinned_revision=revisions.get(storable(redacted(path))))
        for text in found.notes:
            note(text)
        return found

    parse, is_split, sources = ParseSettings.of(recipe), recipe.split.validation > 0, []
    seen: set[str] = set()
    for name in names:
        dataset_info.refuse_as_manifest(name)
        found = found_at(name)
        new = [manifest for manifest in found.manifests if absolute(manifest.location) not in seen]
        seen.update(absolute(manifest.location) for manifest in new)
        if new:  # A file that is named twice is read once.
            source = Source(name=storable(redacted(name)), parse=parse, is_split=is_split, transform=transform)
            sources.append(SourceFiles(source, name, new, found.revision))
    for settings in recipe.sources:
        entry = dataset_info.entry_of(settings, takes_pairs=takes_pairs)
        settings = entry.settings if entry else settings
        found = found_at(settings.path)
        source = Source(
            name=settings.name or settings.path,
            parse=structs.replace(parse, fields=_joined_fields(recipe.fields, settings.fields)),
            is_from_recipe=True,
            media_roots=tuple(path_bytes(hub.at_commit(absolute(root))) for root in settings.media_roots),
            fraction=settings.fraction,
            seed=recipe.seed if settings.fraction < 1 else 0,
            is_for_validation=settings.split == "validation",
            is_split=is_split,
            role_tags=entry.role_tags if entry else {},
            transform=transform,
        )
        sources.append(SourceFiles(source, settings.path, _in_split(settings, found.manifests, note), found.revision))
    _refuse_repeats(sources)
    return sources


def _joined_fields(common: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe's `[fields]` with a source's own. A column that the source maps has no other meaning."""
    return {ours: theirs for ours, theirs in common.items() if theirs not in own.values()} | own


def _in_split(
    settings: SourceSettings, manifests: list[FoundManifest], note: Callable[[str], None]
) -> list[FoundManifest]:
    """Return a source's manifests. As a validation source, a dataset gives its validation split if it has one."""
    if settings.split == "train":
        return manifests
    own = [manifest for manifest in manifests if manifest.split == "validation"]
    if own and len(own) < len(manifests):
        note(f"{settings.name} is a validation source, so only its own validation split is read.")
    return own or [replace(manifest, split="validation") for manifest in manifests]


def _refuse_repeats(sources: list[SourceFiles]) -> None:
    names: set[str] = set()
    readers: dict[str, list[tuple[Source, bool]]] = {}  # of each file, with whether they hold it out
    for files in sources:
        source = files.source
        if source.name in names:
            raise UsageError(f'Two sources are named "{source.name}". Give each of [[sources]] a name of its own.')
        names.add(source.name)
        for manifest in files.manifests:
            earlier, is_held_out = readers.setdefault(absolute(manifest.location), []), manifest.split == "validation"
            for other, was_held_out in earlier:
                is_read_alike = (other.parse, other.media_roots) == (source.parse, source.media_roots)
                if is_read_alike or was_held_out != is_held_out:
                    raise UsageError(
                        f'The sources "{other.name}" and "{source.name}" both read {redacted(manifest.location)}. '
                        "Name it in one of them. To hold out a part of a file, set split.validation."
                    )
            earlier.append((source, is_held_out))
