"""Publishing a version, unless the current one was made from the same inputs."""

import time
from typing import Any

import numpy as np
import xxhash

from mmprep.hashing import checksum, key_of
from mmprep.locations import absolute, storable
from mmprep.recipe.loading import as_table
from mmprep.stages.bucket import Buckets
from mmprep.stages.context import ALGORITHMS, Build
from mmprep.stages.decode import Media
from mmprep.stages.ledger import Ledger
from mmprep.stages.pack import Packs, plan_packs
from mmprep.stages.settings import Settings
from mmprep.stages.tokenize import Setup, Tokenized
from mmprep.stages.write import VersionWriter
from mmprep.store.folder import CURRENT, stated_checksum
from mmprep.store.shards import usable_files
from mmprep.store.tables import FileInfo, is_intact
from mmprep.store.version import SPLITS, Layout, Model, Version, publish


def publish_packs(
    build: Build,
    settings: Settings,
    setup: Setup,
    previous: Version | None,
    ledger: Ledger,
    media: Media,
    tokenized: Tokenized,
    buckets: Buckets,
) -> Version:
    folder, recipe = build.folder, build.recipe
    inputs = _inputs(build, settings, setup, ledger, media)
    if previous is not None and previous.inputs == inputs and _is_whole(build, previous):
        folder.touch(CURRENT)  # Make compares its time with the manifest's.
        return previous

    with build.reporter.progress("Packing", None, ""):
        packs = plan_packs(recipe, buckets)
    written = VersionWriter(build, ledger, media, tokenized, buckets, packs).write()
    build.done["packs_written"] += len(packs)
    tokenizer, pad = (setup.tokenizer.file, setup.tokenizer.pad_token_id) if setup.tokenizer else (None, 0)
    if tokenizer is not None:
        definition = folder.read(tokenizer)
        written.files[tokenizer] = FileInfo(len(definition), checksum(definition))
    focus_pool = recipe.chunks.focus_pool if recipe.chunks.is_set else None
    pack = recipe.pack
    layout = Layout(recipe.task, str(pack.layout), pack.seq_len, pack.multiple, pad, setup.family, focus_pool)
    model = key_of(setup.tokenizer, setup.family, settings.chat_template).hex()
    version = Version(
        fingerprint=written.fingerprint.finish(layout),
        published_at=time.time(),
        inputs=inputs,
        model=Model(recipe.model, model, tokenizer, settings.chat_template),
        manifests={storable(name): storable(absolute(name)) for name in ledger.rows.manifests},
        recipe=as_table(recipe),
        recipe_as_given=as_table(settings.given),
        layout=layout,
        counts=count_samples(build, ledger, tokenized, buckets, packs)
        | {"warnings": dict(written.warnings.most_common())},
        tables=written.tables,
        files=dict(sorted(written.files.items())),
    )
    publish(folder, version)
    return version


def count_samples(build: Build, ledger: Ledger, tokenized: Tokenized, buckets: Buckets, packs: Packs) -> dict[str, Any]:
    tokens = int(buckets.lengths.sum())
    by_kind = {
        kind: int(tokenized.column(f"{kind}_tokens", buckets.entries).sum(dtype=np.int64))
        for kind in ("trained", "image", "video", "audio")
    }
    text = tokens - by_kind["image"] - by_kind["video"] - by_kind["audio"]
    return {
        "rows": len(ledger.row_hashes),
        "samples": len(buckets.entries),
        "rejected": int((~ledger.alive).sum()),
        "packs": len(packs),
        "fill": tokens / packs.slots if buckets.padding is None else 1 - buckets.padding,
        "histogram": buckets.histogram,
        "tokens": {"total": tokens, "text": text, **by_kind, "padding": packs.slots - tokens},
        "splits": {name: int((buckets.splits == number).sum()) for number, name in enumerate(SPLITS)},
        "limited": build.options.limit is not None,
    }


def _inputs(build: Build, settings: Settings, setup: Setup, ledger: Ledger, media: Media) -> str:
    """Return a hash of everything that a version's files follow from."""
    state = xxhash.xxh3_128(ledger.alive.tobytes())
    for table in ledger.rejects():
        state.update(key_of(table["message"].to_pylist()))
    holders = np.unique(np.searchsorted(media.records.offsets, media.stored_at[media.stored_at >= 0], "right") - 1)
    records = sorted(media.records.names[number] for number in holders.tolist())
    manifests = list(map(storable, ledger.rows.manifests))
    recipes = settings.given, settings.recipe, build.options.limit is None
    return key_of(ALGORITHMS, recipes, setup, manifests, ledger.plans.entries.names, records, state.digest()).hex()


def _is_whole(build: Build, version: Version) -> bool:
    folder = build.folder
    return (
        all(folder.exists(name) and folder.read(name) == version.encode() for name in (CURRENT, version.name))
        and usable_files(folder, version.files) == version.files.keys()
        and all(is_intact(folder, name) for name in version.files if stated_checksum(name))
    )
