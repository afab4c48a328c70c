"""Every byte that no kept version uses is removed: whole files, and the dead tensors of media shards."""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from mmprep.dataset.catalog import Catalog
from mmprep.dataset.compaction import ShardUse, TensorCopier
from mmprep.dataset.folder import REPORT_FILE, Folder
from mmprep.dataset.index import tensors_in
from mmprep.dataset.rewrite import Changes, rewritten
from mmprep.dataset.shards import usable_files
from mmprep.dataset.upgrade import open_catalog
from mmprep.dataset.version import Version, all_versions, fingerprint_in, load_version, publish
from mmprep.errors import DatasetError
from mmprep.pipeline.work.cache import Namespace, WorkCache
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.media_writer import MEDIA_RESULTS, recover_open_shards, shards_of

KEEP_VERSIONS = 3
_HASH = "[0-9a-f]{32}"
_OURS = re.compile(
    rf"(media|packs)/{_HASH}\.safetensors|index/[a-z-]+-{_HASH}\.arrow|(tokenizer|versions)/{_HASH}\.json"
    rf"|work/[a-z]+/({_HASH}-)?{_HASH}\.(arrow|json|bin)"
)
_REPORT_OF = re.compile(r"· mmprep</title>.*?· version ([0-9a-f]{12}) ·", re.DOTALL)


@dataclass
class Collected:
    dry_run: bool
    versions_kept: list[str] = field(default_factory=list)
    versions_removed: list[str] = field(default_factory=list)
    files_removed: int = 0
    shards_compacted: int = 0
    bytes_freed: int = 0


@dataclass(frozen=True)
class Sweep:
    """This says what stays."""

    kept: list[Version]  # the current one first
    removed: list[str]  # the files of the other versions
    spared_shards: Collection[str] = ()  # these stay as they are, whatever they hold
    reports: Collection[str] = (REPORT_FILE,)  # each goes if its version does


def collect(folder: Folder, *, keep_days: float, dry_run: bool) -> Collected:
    """The caller holds the folder's lock."""
    versions, damaged = all_versions(folder, load_version(folder))
    work = WorkCache(folder, read_only=dry_run)
    if not dry_run:
        recover_open_shards(folder)
        folder.clear_scratch()
    last_current = _replacement_times(versions) | {versions[0].fingerprint: (now := time.time())}
    recent = [version for version in versions if last_current[version.fingerprint] > now - keep_days * 86_400]
    kept = [version for number, version in enumerate(versions) if number < KEEP_VERSIONS or version in recent]

    # A job of an earlier release may be reading a recent version, and could not follow it into the current format.
    catalogs = (open_catalog(folder, version) for version in recent)
    spared = {name for catalog in catalogs if not catalog.is_as_written for name in catalog.files}
    removed = damaged + [version.name for version in versions if version not in kept]
    return sweep(work, Sweep(kept, removed, spared | _unfinished_shards(work, versions)), dry_run=dry_run)


def _unfinished_shards(work: WorkCache, versions: list[Version]) -> set[str]:
    """Return the media that was decoded since a build last finished. It belongs to one that is still to be."""
    settled = work.load(Namespace.SETTLED, frozenset[str]) or frozenset()
    names = [name for name in work.files(Namespace.MEDIA) if name not in settled]
    shards = {shard for table in FragmentedTable(work.folder, names, MEDIA_RESULTS) for shard in shards_of(table)}
    for version in versions if shards else ():
        with suppress(DatasetError):
            shards -= open_catalog(work.folder, version).files.keys()
    return shards


def sweep(work: WorkCache, plan: Sweep, *, dry_run: bool = False) -> Collected:
    folder, kept = work.folder, [open_catalog(work.folder, version) for version in plan.kept]
    result = Collected(dry_run, [each.fingerprint for each in plan.kept], list(map(fingerprint_in, plan.removed)))
    before = _our_files(folder) | _stale_reports(folder, plan)
    use, partly_dead = _partly_dead(folder, kept, plan.spared_shards)
    result.shards_compacted = len(partly_dead)
    if partly_dead and not dry_run:
        kept = _compact(kept, use, partly_dead)

    needed = {name for catalog in kept for name in (catalog.version.name, *catalog.files)} | set(plan.spared_shards)
    needed -= set(partly_dead) if dry_run else set()
    doomed = [name for name in before if not name.startswith("work/") and name not in needed]
    results = FragmentedTable(folder, work.files(Namespace.MEDIA), MEDIA_RESULTS)
    doomed += [
        name for name, table in zip(results.names, results, strict=True) if not shards_of(table).keys() <= needed
    ]
    # Versions go first, so that a crash leaves none that names a missing file.
    for name in [] if dry_run else sorted(doomed, key=lambda name: not name.startswith("versions/")):
        folder.delete(name)
    result.files_removed = len(doomed)
    if dry_run:
        result.bytes_freed = sum(before[name] for name in doomed) - sum(map(use.used_bytes, partly_dead))
    else:
        result.bytes_freed = sum(before.values()) - sum(_our_files(folder).values())
    return result


def _our_files(folder: Folder) -> dict[str, int]:
    subfolders = ("media", "packs", "index", "tokenizer", "versions", Namespace.MEDIA)
    return {
        name: about.size for sub in subfolders for name, about in folder.files_in(sub).items() if _OURS.fullmatch(name)
    }


def _stale_reports(folder: Folder, plan: Sweep) -> dict[str, int]:
    """Return the sizes of the reports that show a version which is gone."""
    kept, stale = {version.fingerprint[:12] for version in plan.kept}, {}
    for name in filter(folder.exists, plan.reports):
        page = folder.read(name)
        if (found := _REPORT_OF.search(page[: 1 << 16].decode(errors="replace"))) and found[1] not in kept:
            stale[name] = len(page)
    return stale


def _replacement_times(newest_first: list[Version]) -> dict[str, float]:
    """Return when each earlier version was last current, by fingerprint. A job may have opened it until then.

    That is when the next one was published. A version that becomes current again gets a new time, which can only make
    the one before it seem younger. But a build that died before its commit leaves a version that never was current,
    so a later one that names the version it replaced counts too.
    """
    times = {older.fingerprint: max(newer.published_at, older.published_at) for newer, older in pairwise(newest_first)}
    for version in newest_first:
        if isinstance(version.replaces, str) and version.replaces in times:
            times[version.replaces] = max(times[version.replaces], version.published_at)
    return times


def _partly_dead(folder: Folder, kept: list[Catalog], spared: Collection[str]) -> tuple[ShardUse, list[str]]:
    """Return what the versions use, and the shards that hold more. A damaged one is left for a build to replace."""
    holders = {entry.media: catalog for catalog in kept for entry in catalog.parts}  # Versions share most tables.
    use = ShardUse(tensors_in(catalog.whole(name, ["tensors"])) for name, catalog in holders.items())
    files = {name: info for catalog in kept for name, info in catalog.files.items()}
    usable = usable_files(folder, {name: files[name] for name in use.shards if name not in spared})
    return use, [name for name in sorted(usable) if not use.is_whole(folder, name, files[name])]


def _compact(kept: list[Catalog], use: ShardUse, shards: list[str]) -> list[Catalog]:
    """Copy the live tensors to new shards, and point each version at them. Fingerprints stay as they are.

    The next build finds the items again through the current version.
    """
    folder = kept[0].folder
    copier = TensorCopier(folder)
    for shard in shards:
        copier.copy(folder, shard, use.offsets(shard))
    copier.finish()
    compacted = []
    for catalog in kept:
        if catalog.files.keys() & shards:
            version, _ = rewritten(catalog, folder, Changes(media=copier.relocated, new_shards=copier.files))
            publish(folder, version, is_current=catalog is kept[0])
            compacted.append(Catalog(folder, version))
        else:
            compacted.append(catalog)
    return compacted
