"""A build publishes a version, unless the current one was made from the same inputs."""

import time
from importlib import metadata
from typing import Any

import xxhash
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from mmprep.common.hashing import checksum, key_of
from mmprep.config.loading import as_table
from mmprep.dataset.catalog import Catalog
from mmprep.dataset.folder import CURRENT
from mmprep.dataset.index import SPLITS, FileInfo
from mmprep.dataset.paths import PublishedPaths
from mmprep.dataset.version import FORMAT, Layout, Model, Version, publish, requirements_of
from mmprep.io.locations import absolute, storable
from mmprep.pipeline.settings import Settings
from mmprep.pipeline.stages.pack import pack
from mmprep.pipeline.stages.publish_index import StageOutputs, VersionWriter, intact_files
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import ALGORITHMS, Context
from mmprep.pipeline.work.ledger import Ledger, count_by_source, count_left_out
from mmprep.pipeline.work.rows import unused_fields
from mmprep.pipeline.work.samples import Packs, Samples
from mmprep.pipeline.work.tokens import Tokens
from mmprep.text.settings import TokenSettings


def published_paths(context: Context, settings: Settings, ledger: Ledger) -> PublishedPaths:
    manifests, sources = list(map(storable, ledger.rows.manifests)), [files.source.name for files in settings.sources]
    return PublishedPaths.of(storable(context.folder.base), manifests=manifests, sources=sources)


def publish_packs(
    context: Context,
    settings: Settings,
    token_settings: TokenSettings,
    outputs: StageOutputs,
    previous: Version | None,
    *,
    is_limited: bool,
) -> Version:
    """Run the pack stage, write the files, and commit. Return the version that is then current."""
    folder, recipe, tokenizer = context.folder, context.recipe, token_settings.tokenizer
    unused = unused_fields(outputs.ledger.rows)
    sources = {files.source.name: files.as_stored() for files in settings.sources}
    manifests = {storable(name): storable(absolute(name)) for name in outputs.ledger.rows.manifests}
    paths = published_paths(context, settings, outputs.ledger)
    made_from = (ALGORITHMS, settings.given, recipe, token_settings, is_limited, unused, sources, manifests, paths.base)
    inputs, model = key_of(made_from, _outputs_key(outputs)).hex(), _model(settings, token_settings)
    if previous is not None and previous.inputs == inputs and _is_intact(context, previous):
        if previous.model != model:  # Another commit may have the same tokenizer and settings.
            publish(folder, previous := replace(previous, model=model))
        for namespace in (Namespace.BUCKETS, Namespace.SHARDS):  # This build does not pack, but the next one may.
            context.cache.keep(context.cache.files(namespace))
        folder.touch(CURRENT)  # Make compares its time with the manifest's.
        return previous

    with context.reporter.progress("Packing", None, ""):
        packs = pack(context, outputs.ledger.plans, outputs.samples)
    written = VersionWriter(context, outputs, packs, paths).write()
    context.done.packs_written += len(packs)
    if tokenizer is not None:
        definition = folder.read(tokenizer.file)
        written.lists.files[tokenizer.file] = FileInfo(len(definition), checksum(definition))

    layout = Layout(
        task=recipe.task,
        kind=str(recipe.pack.layout),
        seq_len=recipe.pack.seq_len,
        align=recipe.pack.multiple,
        pad_token_id=0 if tokenizer is None else tokenizer.pad_token_id,
        family=context.family.stored_settings(),
        focus_pool=recipe.chunks.focus_pool if recipe.chunks.is_set else None,
        has_loss_weights=outputs.samples.source_weights is not None or UNSET,
    )
    counts = count_samples(outputs.ledger, outputs.tokens, outputs.samples, packs)
    fingerprint, (tables, size) = written.lists.fingerprint(layout), written.lists.write(folder)
    version = Version(
        format_version=FORMAT,
        builder=metadata.version("mmprep"),
        requires=requirements_of(layout, written.encodings),
        fingerprint=fingerprint,
        published_at=time.time(),
        replaces=_replaced(previous, fingerprint),
        inputs=inputs,
        model=model,
        location=paths.base,
        manifests=manifests,
        sources=sources,
        transform=settings.transform.name if settings.transform else UNSET,
        recipe=as_table(recipe),
        recipe_as_given=as_table(settings.given),
        layout=layout,
        counts=counts
        | {"limited": is_limited, "warnings": dict(written.warnings.most_common()), "unused_fields": unused},
        tables=tables,
        total_bytes=size,
    ).with_short_names(paths)
    publish(folder, version)
    return version


def _model(settings: Settings, token_settings: TokenSettings) -> Model:
    """Return what dataset.json says about the model."""
    name, tokenizer = settings.recipe.model, token_settings.tokenizer
    base = settings.checkpoint.base if settings.checkpoint else None
    return Model(
        name=name,
        fingerprint=key_of(tokenizer, settings.family.stored_settings(), settings.chat_template).hex(),
        tokenizer=None if tokenizer is None else tokenizer.file,
        chat_template=settings.chat_template,
        revision=settings.commits.get(name or "", UNSET),
        base=UNSET if base is None else storable(base),
        other_revisions={key: commit for key, commit in settings.commits.items() if key != name} or UNSET,
    )


def count_samples(ledger: Ledger, tokens: Tokens, samples: Samples, packs: Packs) -> dict[str, Any]:
    """Return the figures that dataset.json keeps under `counts`."""
    total = int(samples.lengths.sum())
    by_kind = {
        kind: int(tokens.column(f"{kind}_tokens", samples.candidates).sum())
        for kind in ("trained", "image", "video", "audio")
    }
    text = total - by_kind["image"] - by_kind["video"] - by_kind["audio"]
    return {
        "rows": ledger.rows.manifest_rows,
        "samples": len(samples),
        "rejected": len(ledger.rejected()),
        "left_out": count_left_out(ledger),
        **samples.duplicates.as_counts(),
        "sources": count_by_source(ledger, samples, tokens),
        "packs": len(packs),
        "repeated_packs": len(packs.order) - len(packs),
        "fill": total / packs.slots if samples.padding is None else 1 - samples.padding,
        "histogram": samples.histogram,
        "tokens": {"total": total, "text": text, **by_kind, "padding": packs.slots - total},
        "splits": {name: int((samples.splits == number).sum()) for number, name in enumerate(SPLITS)},
    }


def _replaced(previous: Version | None, fingerprint: str) -> str | UnsetType:
    """Return the version that a new one takes the place of. The same content, published again, replaces nothing new."""
    if previous is None:
        return UNSET
    return previous.replaces if previous.fingerprint == fingerprint else previous.fingerprint


def _outputs_key(outputs: StageOutputs) -> bytes:
    """Return a hash of the stages' outputs. A work file's name is its checksum, so the names stand for the content."""
    ledger = outputs.ledger
    rejects = xxhash.xxh3_128(ledger.is_accepted.tobytes())
    for table in ledger.rejects():
        rejects.update(key_of(table["message"].to_pylist()))
    return key_of(ledger.rows.table.names, ledger.plans.candidates.names, outputs.items.result_files, rejects.digest())


def _is_intact(context: Context, version: Version) -> bool:
    folder = context.folder
    if not all(folder.exists(name) and folder.read(name) == version.encode() for name in (CURRENT, version.name)):
        return False
    if not folder.is_intact(version.tables["files"]):
        return False
    files = Catalog(folder, version).files
    return intact_files(context, files) == files.keys()
