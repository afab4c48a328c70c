"""An erasure is recorded first, and all else follows from that record. So a rerun finishes one that was cut off."""

import os
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import UNSET
from msgspec.structs import replace

from mmprep.codes import LeftOut, code_of
from mmprep.dataset.catalog import Catalog, Lists
from mmprep.dataset.erased import ERASED_FILE, Erased, name_hash
from mmprep.dataset.folder import CURRENT, Folder
from mmprep.dataset.index import SAMPLES, Tensor, tensors_in
from mmprep.dataset.lease import LEASE_FILE
from mmprep.dataset.mixture import EPOCH_COUNTS, with_shares
from mmprep.dataset.paths import resolved_path
from mmprep.dataset.remote import RemoteFolder
from mmprep.dataset.rewrite import Changes, rewritten
from mmprep.dataset.shard_reader import ShardReader
from mmprep.dataset.shards import DAMAGE_FILE
from mmprep.dataset.upgrade import open_catalog
from mmprep.dataset.version import ORIGIN_FILE, Version, all_versions, load_version, publish
from mmprep.erase.finding import find, is_erased
from mmprep.erase.searching import Marks, search
from mmprep.errors import DatasetError
from mmprep.io.copies import loader_copies
from mmprep.io.secrets import redacted
from mmprep.models.base import TOKEN_TYPES
from mmprep.pipeline.gc import Sweep, sweep
from mmprep.pipeline.work.cache import LAYOUT_FILE, Namespace, WorkCache
from mmprep.pipeline.work.media_writer import recover_open_shards

# These hold only hashes, sizes and settings. With them the next build neither hashes nor decodes any file again.
_KEPT_WORK = (
    *(Namespace.FILES, Namespace.PROBES, Namespace.IDENTITIES, Namespace.MEDIA),
    *(Namespace.TOKENIZER, Namespace.LAST, Namespace.SLICES, Namespace.BUCKETS),
    *(DAMAGE_FILE, LAYOUT_FILE, LEASE_FILE, ORIGIN_FILE),
)


@dataclass
class Erasure:
    """`--json` prints these fields."""

    rows: list[dict[str, Any]] = field(default_factory=list)  # each with its id, source and line
    media: list[str] = field(default_factory=list)  # the files whose stored pixels or sound go
    shared_media: list[str] = field(default_factory=list)  # those that stay, since other rows use them
    samples: dict[str, int] = field(default_factory=dict)  # by the fingerprint of each version that changes
    versions: dict[str, str] = field(default_factory=dict)  # the new fingerprint of each
    marks: int = 0  # that the folder was searched for
    searched_bytes: int = 0
    in_kept_samples: dict[str, list[str]] = field(default_factory=dict)  # a file → the kinds of marks that it holds
    in_other_files: dict[str, list[str]] = field(default_factory=dict)  # likewise, for files that mmprep did not write


class Eraser:
    """The caller holds the folder's lock. Nothing changes before `run`."""

    def __init__(self, folder: Folder, names: list[str]) -> None:
        self._folder, self._marks, self.erasure = folder, Marks(), Erasure()
        versions, self._damaged = all_versions(folder, load_version(folder))
        self._catalogs, before = [open_catalog(folder, version) for version in versions], Erased.load(folder)
        # A file and a line that were erased may name another row by now.
        new_names = [name for name in names if before.is_finished or name_hash(name) not in before.names]
        self._erased = find(self._catalogs, new_names, before)
        for name in names:
            self._marks.add_text(os.path.basename(redacted(name)))
        self._survey()

    def _survey(self) -> None:
        rows: dict[int, dict[str, Any]] = {}
        paths: dict[str, tuple[ShardReader, Tensor, str]] = {}  # of the erased samples' tensors
        labels: dict[str, str] = {}  # of the same. Media that lay within its row has no path to tell it by.
        kept_tensors: set[str] = set()
        for catalog in self._catalogs:
            dropped, shards = self._dropped(catalog), ShardReader(catalog)
            for number, is_dropped in dropped.items():
                part = catalog.part(catalog.parts[number])
                for sample in part.samples.filter(is_dropped).to_pylist():
                    rows.setdefault(sample["row_hash"], sample)
                    self._marks.add_sample(catalog, shards, sample, part.packs["shard"][sample["pack"]].as_py())
                    for item in part.media.take(pa.array(sample["media"], pa.int64())).to_pylist():
                        path = resolved_path(item["path"], catalog.version.base(catalog.folder))
                        for each in item["tensors"]:
                            paths[each["tensor"]] = shards, Tensor(**each), path
                            labels[each["tensor"]] = path if "/" in path else f"{path} of {sample['id']}"
            rejects = self._rejects(catalog)
            for reject in rejects:
                rows.setdefault(reject["row_hash"], reject)
                self._marks.add_text(reject["row"])
            if dropped or rejects:
                self.erasure.samples[catalog.version.fingerprint] = sum(int(own.sum()) for own in dropped.values())
        for catalog in self._catalogs if paths else ():
            kept_tensors |= self._kept_tensors(catalog) & paths.keys()
        for name in paths.keys() - kept_tensors:
            self._marks.add_tensor(*paths[name])
        self.erasure.rows = [{key: row[key] for key in ("id", "source", "line")} for row in rows.values()]
        self.erasure.media = sorted({labels[name] for name in labels.keys() - kept_tensors})
        self.erasure.shared_media = sorted({labels[name] for name in kept_tensors})

    def _dropped(self, catalog: Catalog) -> dict[int, np.ndarray]:
        masks = (is_erased(table, self._erased) for table in catalog.each_samples(["row_hash"]))
        return {number: mask for number, mask in enumerate(masks) if mask.any()}

    def _rejects(self, catalog: Catalog) -> list[dict[str, Any]]:
        return [
            row for table in catalog.each_rejects() for row in table.filter(is_erased(table, self._erased)).to_pylist()
        ]

    def _kept_tensors(self, catalog: Catalog) -> set[str]:
        names: set[str] = set()
        for entry in catalog.parts:
            samples = catalog.whole(entry.samples, ["media", "row_hash"])
            used = samples.filter(~is_erased(samples, self._erased))["media"].combine_chunks().flatten().unique()
            names.update(tensors_in(catalog.whole(entry.media, ["tensors"]).take(used))["tensor"].to_pylist())
        return names

    def run(self, advance: Callable[[int], None]) -> Erasure:
        """`advance` counts the files that are searched."""
        folder = self._folder
        self._erased.save(folder)
        work = WorkCache(folder)
        recover_open_shards(folder)
        folder.clear_scratch()
        work.forget(name for name in folder.all_files("work") if not name.startswith((*_KEPT_WORK, "work/tmp/")))

        self._rewrite_versions()
        versions = all_versions(folder, load_version(folder))[0]
        reports = [name for name in folder.all_files() if name.endswith((".html", ".htm"))]
        sweep(work, Sweep(versions, self._damaged, reports=reports))
        if isinstance(folder, RemoteFolder):
            for copies in (folder.work_copies, loader_copies()):
                shutil.rmtree(copies.folder, ignore_errors=True)

        self._check(advance)
        replace(self._erased, is_finished=True).save(folder)
        return self.erasure

    def _rewrite_versions(self) -> None:
        """The current version goes first. An earlier one may then turn out to have its content, and just goes."""
        published = {catalog.version.fingerprint for catalog in self._catalogs} - self.erasure.samples.keys()
        for catalog in self._catalogs:
            old, is_current = catalog.version, catalog is self._catalogs[0]
            if old.fingerprint not in self.erasure.samples:
                continue
            dropped = self._dropped(catalog)
            changes = Changes(rejects=self._without_erased, dropped=dropped)
            version, lists = rewritten(catalog, self._folder, changes)
            counts = _counts_without(version, catalog, dropped, self._rejects(catalog))
            counts = _with_packs(counts, version, lists)
            version = replace(version, fingerprint=lists.fingerprint(version.layout), counts=counts, inputs="")
            if is_current or version.fingerprint not in published:
                publish(self._folder, replace(version, replaces=UNSET), is_current=is_current)
            published.add(version.fingerprint)
            self._folder.delete(old.name)
            self.erasure.versions[old.fingerprint] = version.fingerprint

    def _without_erased(self, rejects: pa.Table) -> pa.Table:
        return rejects.filter(~own) if (own := is_erased(rejects, self._erased)).any() else rejects

    def _check(self, advance: Callable[[int], None]) -> None:
        """The versions are read again from their files. A sample that stays may well have some of the same words."""
        folder, erasure = self._folder, self.erasure
        catalogs = [open_catalog(folder, version) for version in all_versions(folder, load_version(folder))[0]]
        for catalog in catalogs:
            if self._dropped(catalog) or self._rejects(catalog):
                raise DatasetError(f"{folder.path(catalog.version.name)} still has erased rows. Run this again.")
        ours = {name for catalog in catalogs for name in catalog.files}
        erasure.marks = len(self._marks)
        erasure.searched_bytes, found = search(folder, self._marks, advance)
        for name, kinds in found.items():
            if name in ours and name.startswith(("media/", "packs/")) and (own := sorted(set(kinds) - {"text"})):
                erasure.in_kept_samples[name] = own
            elif name not in ours and not name.startswith(("versions/", CURRENT, ERASED_FILE, *_KEPT_WORK)):
                erasure.in_other_files[name] = kinds


def _counts_without(
    version: Version, catalog: Catalog, dropped: dict[int, np.ndarray], rejects: list[dict[str, Any]]
) -> dict[str, Any]:
    """Return a version's counts without some samples and rejects. Its histogram stays as it was."""
    counts = version.counts_of_samples
    tokens, splits, warnings = Counter(counts["tokens"]), Counter(counts["splits"]), Counter(counts["warnings"])
    sources = {name: Counter(own) for name, own in counts["sources"].items()}
    short_names = dict(zip(catalog.version.sources, version.sources, strict=True))
    for number, is_dropped in dropped.items():
        entry = catalog.parts[number]
        for sample in catalog.whole(entry.samples, SAMPLES.names).filter(is_dropped).to_pylist():
            length, media = sample["length"], {kind: sample[f"{kind}_tokens"] for kind in TOKEN_TYPES}
            tokens.subtract(
                {"total": length, "text": length - sum(media.values()), "trained": sample["trained_tokens"]}
            )
            tokens.subtract(media)
            splits[entry.split] -= 1
            warnings.subtract(set(map(code_of, sample["warnings"])))
            if own := sources.get(short_names.get(sample["source_name"], "")):
                own.subtract(
                    {"samples": 1, "tokens": length, "left_out": -1} | ({entry.split: 1} if entry.split in own else {})
                )
                if entry.split == "train" and own["epoch_samples"]:
                    repeat = own["epoch_samples"] // (own["samples"] + 1 - own["validation"])
                    amounts = zip(EPOCH_COUNTS, (1, length, sample["trained_tokens"]), strict=True)
                    own.subtract({f"epoch_{title}": repeat * amount for title, amount in amounts})
    gone = counts["samples"] - splits.total() + len(rejects)
    return counts | {
        "samples": splits.total(),
        "rejected": counts["rejected"] - len(rejects),
        "left_out": dict(Counter(counts.get("left_out", {})) + Counter({str(LeftOut.ERASED): gone})),
        "sources": with_shares(sources),
        "tokens": dict(tokens),
        "splits": dict(splits),
        "warnings": dict(+warnings),
    }


def _with_packs(counts: dict[str, Any], version: Version, lists: Lists) -> dict[str, Any]:
    packs = sum(part.pack_count for part in lists.parts)
    counts = counts | {"packs": packs, "repeated_packs": sum(map(len, lists.pack_lists.values())) - packs}
    if version.layout.kind != "packed":
        return counts
    slots, total = packs * version.layout.seq_len, counts["tokens"]["total"]
    return counts | {
        "fill": total / max(slots, 1),
        "tokens": counts["tokens"] | {"padding": slots - total},
    }
