"""One build, from the first stage to the one that was asked for."""

import tempfile
import time
import uuid
from contextlib import ExitStack

import msgspec
import numpy as np

from mmprep import jsonvalues
from mmprep.errors import Terminated, UsageError
from mmprep.executors.base import Executor
from mmprep.hashing import checksum, key_of
from mmprep.manifest.files import find_manifests
from mmprep.recipe.loading import as_table
from mmprep.stages import guards, history
from mmprep.stages.bucket import bucket
from mmprep.stages.context import ALGORITHMS, Build, Reporter
from mmprep.stages.decode import Media, decode
from mmprep.stages.estimate import expected_bytes, fit_shares
from mmprep.stages.ledger import Ledger
from mmprep.stages.options import BuildOptions
from mmprep.stages.pack import plan_packs
from mmprep.stages.plan import plan
from mmprep.stages.probe import probe
from mmprep.stages.publish import count_samples, publish_packs
from mmprep.stages.read import read
from mmprep.stages.settings import Settings, settle
from mmprep.stages.summary import Summary, count_rejects
from mmprep.stages.tokenize import Setup, tokenize
from mmprep.stages.tokenizer_export import tokenizer_export
from mmprep.store.folder import REJECTS_FILE, Folder
from mmprep.store.folders import open_folder
from mmprep.store.gc import collect, prune_work
from mmprep.store.media_writer import recover_open_shards
from mmprep.store.version import Version
from mmprep.store.warnings import warning_examples
from mmprep.text.encode import TextSettings


class _Refused(Exception):
    """Too many rows are rejected to go on."""


def run_build(options: BuildOptions, executor: Executor, reporter: Reporter) -> Summary:
    """Build, and stop `executor`. Where there are too many rejects, the summary has an `error`."""
    started = time.monotonic()
    manifests, folder = find_manifests(options.manifests), open_folder(options.out)
    last = history.load_last(folder)
    previous = guards.published_version(folder)
    settings = settle(options, previous, last, reporter)
    with ExitStack() as stack:
        if options.dry_run:
            try:
                folder.refuse_if_foreign()
                guards.refuse_slips(options, previous, settings.given.model)
            except UsageError as error:
                reporter.note(f"The real build would stop: {error}")
            folder = Folder(stack.enter_context(tempfile.TemporaryDirectory(prefix="mmprep-dry-run-")))
        stack.enter_context(folder.locked())
        try:
            _check_shared(folder, executor)
            recover_open_shards(folder)
            folder.clear_scratch()
            build = Build(options, folder, settings.recipe, settings.family, executor, reporter)
            summary = _Run(build, settings, last).through_stages(manifests)
            executor.on_every_node(folder.clear_scratch)
            folder.clear_scratch()
            if summary.published and options.gc_keep_days is not None:
                summary.gc = collect(folder, keep_days=options.gc_keep_days, dry_run=False)
        except Terminated:
            executor.close()
            recover_open_shards(folder)
            raise
        finally:
            executor.close()  # No worker may write once the lock is given up.
    summary.seconds = round(time.monotonic() - started, 3)
    return summary


def _check_shared(folder: Folder, executor: Executor) -> None:
    if executor.is_distributed:
        folder.write(name := f"work/tmp/{uuid.uuid4().hex}.tmp", b"")
        try:
            blind = [node for node, sees in executor.on_every_node(folder.exists, name).items() if not sees]
        finally:
            folder.delete(name)
        if blind:
            raise UsageError(
                f"The node {blind[0]} does not see {folder.location}. Give --out a folder that all nodes share, "
                "or one in object storage that all have credentials for."
            )


class _Run:
    def __init__(self, build: Build, settings: Settings, last: history.LastBuild) -> None:
        self._build, self._settings, self._last = build, settings, last
        self._previous = guards.published_version(build.folder)
        self._known = guards.Known.of(build.folder, self._previous)
        self._summary = Summary(
            stage=build.options.until, out=build.options.out, model=build.recipe.model, dry_run=build.options.dry_run
        )
        self._hashes = {
            "the chat template": checksum(settings.chat_template.encode()),
            "the model's preprocessing settings": key_of(settings.family).hex(),
        }

    def through_stages(self, manifests: list[str]) -> Summary:
        build = self._build
        with ExitStack() as stack:
            if build.options.until != "decode":
                self._tokenizer = stack.enter_context(tokenizer_export(build, self._settings.checkpoint))
            rows = read(build, manifests)
            probes = stack.enter_context(probe(build, rows))
            ledger = Ledger(rows, plan(build, rows, probes))
            self._hashes["the manifest"] = rows.content
            self._hashes["the set of media files"] = probes.content
            try:
                self._check(ledger)  # before hours of decoding
                media = None if build.options.dry_run else decode(build, probes, ledger.plans, ledger)
                self._after_decode(ledger, media)
            except _Refused as refusal:
                self._summary.error = f"{refusal} Nothing was published."
        return self._finish(ledger)

    def _check(self, ledger: Ledger, *, last: bool = False) -> None:
        if self._build.options.dry_run and ledger.alive.any() and not last:
            return  # Going on costs little, and its figures help with the mend.
        if cause := guards.too_many_rejects(ledger, self._known, self._build.options.max_rejects):
            raise _Refused(cause)

    def _after_decode(self, ledger: Ledger, media: Media | None) -> None:
        build, settings, summary = self._build, self._settings, self._summary
        if media is not None:
            summary.bytes = int(media.records.column("nbytes")[media.stored_at[media.stored_at >= 0]].sum())
        self._check(ledger)
        if build.options.until == "decode":
            return
        text = TextSettings.of(build.recipe, build.family, settings.chat_template)
        setup = Setup(self._tokenizer(), msgspec.to_builtins(build.family), text)
        self._hashes["the tokenizer"] = key_of(setup.tokenizer).hex()
        tokenized = tokenize(build, ledger, setup)
        lengths = tokenized.column("length", np.flatnonzero(ledger.alive))
        summary.tokens = int(lengths.sum(dtype=np.int64))
        if media is None and len(lengths) and build.recipe.task != "clips":
            summary.fits = fit_shares(lengths, build.recipe.pack.seq_len)
        self._check(ledger)
        if build.options.until == "tokenize":
            return
        buckets = bucket(build, ledger, tokenized)
        self._check(ledger)
        assert buckets is not None
        summary.tokens, summary.padding = int(buckets.lengths.sum()), buckets.padding
        summary.histogram, summary.histogram_unit = buckets.histogram, build.recipe.bucket.by or "tokens"
        if media is None:
            packs = plan_packs(build.recipe, buckets)
            summary.packs, summary.fill = len(packs), count_samples(build, ledger, tokenized, buckets, packs)["fill"]
            summary.bytes = expected_bytes(build, ledger, tokenized, buckets)
            self._check(ledger, last=True)
        elif build.options.until == "pack":
            guards.refuse_loss(build.options, self._previous, len(buckets.entries))
            self._published(publish_packs(build, settings, setup, self._previous, ledger, media, tokenized, buckets))

    def _published(self, version: Version) -> None:
        summary, counts = self._summary, version.counts
        summary.published, summary.fingerprint, summary.bytes = True, version.fingerprint, version.size
        summary.packs, summary.fill = counts["packs"], counts["fill"]
        summary.splits, summary.warnings = counts["splits"], counts["warnings"]
        summary.warning_examples = warning_examples(self._build.folder, version)
        prune_work(self._build.folder, self._build.used)

    def _finish(self, ledger: Ledger) -> Summary:
        build, settings, summary = self._build, self._settings, self._summary
        summary.rows, summary.samples = len(ledger.row_hashes), int(ledger.alive.sum())
        summary.rejected, summary.new_rejects = int((~ledger.alive).sum()), self._known.new_rejects(ledger)
        summary.rejects, summary.examples = count_rejects(ledger.rejects())
        for name, count in build.done.items():
            setattr(summary, name, count)
        if summary.dry_run:
            return summary
        if summary.rejected and not summary.published:
            summary.rejects_file = _list_rejects(build.folder, ledger)
        else:
            build.folder.delete(REJECTS_FILE)
        now = history.LastBuild(
            as_table(settings.given),
            settings.checkpoint_folders,
            as_table(build.recipe),
            ALGORITHMS,
            self._last.hashes | self._hashes,
        )
        summary.changes = history.changes(self._last, now)
        if now != self._last:
            history.save_last(build.folder, now)
        return summary


def _list_rejects(folder: Folder, ledger: Ledger) -> str:
    with folder.temporary() as path:
        with open(path, "w", encoding="utf-8") as file:
            for table in ledger.rejects():
                rows = table.select(["source", "line", "id", "reason", "message"]).to_pylist()
                file.writelines(jsonvalues.dumps(row) + "\n" for row in rows)
        folder.adopt(path, REJECTS_FILE)
    return folder.path(REJECTS_FILE)
