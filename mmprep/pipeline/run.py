"""One build runs from the first stage to the one that was asked for."""

import tempfile
import time
import uuid
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cache, partial

from mmprep.common.hashing import checksum, key_of
from mmprep.common.reporter import Reporter
from mmprep.config.loading import as_table
from mmprep.dataset.catalog import Catalog
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.erased import Erased
from mmprep.dataset.folder import REJECTS_FILE, Folder
from mmprep.dataset.reader import open_folder, warning_examples
from mmprep.dataset.version import Version
from mmprep.errors import Terminated, TooManyRejects, UsageError
from mmprep.executors.base import Executor
from mmprep.io.locations import storable
from mmprep.models.base import ShortcutError
from mmprep.pipeline import estimate, guards, history
from mmprep.pipeline.fast_tokenizing import with_fast_tokenizer
from mmprep.pipeline.gc import collect
from mmprep.pipeline.options import BuildOptions
from mmprep.pipeline.settings import Settings, resolve_settings
from mmprep.pipeline.stages.bucket import bucket
from mmprep.pipeline.stages.decode import decode
from mmprep.pipeline.stages.encode import encode
from mmprep.pipeline.stages.pack import pack
from mmprep.pipeline.stages.plan import plan
from mmprep.pipeline.stages.probe import media_search, probe
from mmprep.pipeline.stages.publish import count_samples, publish_packs, published_paths
from mmprep.pipeline.stages.publish_index import StageOutputs
from mmprep.pipeline.stages.read import read
from mmprep.pipeline.stages.read_exclusions import exclude, keep_shares
from mmprep.pipeline.stages.tokenize import keep_used_tokens, tokenize
from mmprep.pipeline.summary import Summary, count_rejects, deciding_settings, list_rejects, size_advice
from mmprep.pipeline.tokenizer_setup import tokenizer_export
from mmprep.pipeline.work.cache import Namespace, WorkCache
from mmprep.pipeline.work.context import ALGORITHMS, Context
from mmprep.pipeline.work.items import Items, source_bytes
from mmprep.pipeline.work.ledger import Ledger, count_by_source, count_left_out
from mmprep.pipeline.work.media_writer import recover_open_shards
from mmprep.pipeline.work.plans import Files
from mmprep.pipeline.work.rows import Rows, assumptions, unused_fields
from mmprep.pipeline.work.samples import Samples
from mmprep.pipeline.work.tokens import Tokens
from mmprep.text.settings import TokenSettings


def run_build(options: BuildOptions, executor: Executor, reporter: Reporter) -> Summary:
    """Build, and stop `executor`. Where there are too many rejects, the summary has an `error`."""
    started = time.monotonic()
    folder = open_folder(options.out)
    last = WorkCache(folder, read_only=True).load(Namespace.LAST, history.LastBuild) or history.LastBuild()
    settings = resolve_settings(options, guards.published_version(folder), last, executor, reporter)
    with ExitStack() as stack:
        dataset = folder
        if options.dry_run:
            try:
                folder.refuse_if_foreign()
            except UsageError as error:
                guards.stop_or_warn(error, options, reporter)
            folder = Folder(stack.enter_context(tempfile.TemporaryDirectory(prefix="mmprep-dry-run-")))
        stack.enter_context(folder.locked())
        try:
            _check_shared(folder, executor)
            cache, erased = WorkCache(folder, executor), Erased.load(dataset)
            if not erased.is_finished:
                reporter.note(
                    "An erasure was cut off, so earlier versions may hold its rows. Run `mmprep erase` again."
                )
            recover_open_shards(folder)
            executor.on_every_node(folder.clear_scratch)
            folder.clear_scratch()
            context = Context(
                cache,
                settings.recipe,
                settings.task,
                settings.family,
                executor,
                reporter,
                options.allow_http,
                erased,
                settings.encoders,
            )
            summary = _through_stages(context, options, settings, last)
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


def _through_stages(context: Context, options: BuildOptions, settings: Settings, last: history.LastBuild) -> Summary:
    """Run the stages. If a shortcut of the family's turns out wrong, run them again, and use nothing that it made."""
    try:
        return _Build(context, options, settings, last).through_stages()
    except ShortcutError as error:
        context.executor.drop_jobs()
        context.reporter.note(f"Unlike in its trial, {error.cause}. So all media is decoded again, the long way.")
        family = error.family
    settings = replace(settings, family=family, trials=dict.fromkeys(settings.trials, family.stored_settings()))
    return _Build(replace(context, family=family), options, settings, last).through_stages()


def _check_shared(folder: Folder, executor: Executor) -> None:
    """Make sure that every node of a cluster sees a file that the driver writes, and can lock files."""
    if not executor.is_distributed:
        return
    name = f"work/tmp/{uuid.uuid4().hex}.tmp"
    folder.write(name, b"")
    try:
        blind = [node for node, sees in executor.on_every_node(folder.exists, name).items() if not sees]
    finally:
        folder.delete(name)
    if blind:
        raise UsageError(
            f"The node {blind[0]} does not see {folder.location}. Give --out a folder that all nodes share, "
            "or one in object storage that all have credentials for."
        )
    for node, fault in executor.on_every_node(folder.lock_fault).items():
        if fault:
            raise UsageError(f"On the node {node}, {fault}")


class _Build:
    """This calls the stages in turn, checks the rejects between them, and fills in the summary."""

    def __init__(self, context: Context, options: BuildOptions, settings: Settings, last: history.LastBuild) -> None:
        self._context, self._options, self._settings, self._last = context, options, settings, last
        self._previous = guards.published_version(context.folder)
        self._known = guards.KnownRows(context.folder, self._previous)
        self._summary = Summary(
            stage=options.until, out=options.out, model=context.recipe.model, dry_run=options.dry_run
        )
        self._hashes = {  # of what the next build compares with its own, to say what changed
            "the chat template": checksum(settings.chat_template.encode()),
            "the model's preprocessing settings": key_of(settings.family.stored_settings()).hex(),
            "the transform": key_of(settings.transform).hex(),
        }

    def through_stages(self) -> Summary:
        context, options = self._context, self._options
        divides = context.task.divides_by_tokens
        needs_tokens = options.until not in ("decode", "encode")
        checkpoint = None if not needs_tokens and not divides else self._settings.checkpoint
        named = [files.path for files in self._settings.sources]
        named += [root for source in context.recipe.sources for root in source.media_roots]
        search = media_search(context, options.media_roots, [*named, options.out])
        with tokenizer_export(context, checkpoint) as wait_for_tokenizer:

            @cache
            def token_settings() -> TokenSettings:
                template = self._settings.chat_template
                return TokenSettings.of(context.recipe, context.family, wait_for_tokenizer(), template)

            rows = self._read()
            self._check_contents(rows)
            with probe(context, rows, search) as files:
                rows = keep_shares(context, rows, files)
                planning = partial(plan, context, rows, files, chat_template=self._settings.chat_template)
                ledger = Ledger(with_fast_tokenizer(context, token_settings(), planning) if divides else planning())
                self._hashes |= {"the manifest": rows.content_hash, "the set of media files": files.content_hash}
                try:
                    self._check_rejects(ledger)  # before hours of decoding
                    items = None if options.dry_run else self._decode(files, ledger)
                    if needs_tokens:
                        self._from_tokenize(files, ledger, items, token_settings())
                except TooManyRejects as refusal:
                    self._summary.error = f"{refusal} Nothing was published."
        return self._finish(ledger)

    def _read(self) -> Rows:
        exclusions = self._settings.exclusions
        reading = partial(read, self._context, self._settings.sources, limit=self._options.limit)
        rows, matches = exclude(self._context, reading, exclusions)
        if exclusions is None:
            return rows
        self._hashes["the list of rows.exclude"] = key_of(sorted(exclusions.line_of_entry)).hex()
        self._summary.exclude_unmatched, self._summary.exclude_several = matches.unmatched, matches.several
        return rows

    def _check_contents(self, rows: Rows) -> None:
        task = self._context.task
        encoded = (each for fragment in rows.table for each in fragment["parsed"].drop_null().to_pylist())
        try:
            task.check_contents((task.decode_parsed(each).content for each in encoded), self._context.recipe)
        except UsageError as error:
            guards.stop_or_warn(error, self._options, self._context.reporter)

    def _check_rejects(self, ledger: Ledger, *, is_last_check: bool = False) -> None:
        if self._options.dry_run and ledger.is_accepted.any() and not is_last_check:
            return  # A dry run goes on, which costs little, since its figures help with the fix.
        guards.check_rejects(ledger, self._known, self._options.max_rejects)

    def _decode(self, files: Files, ledger: Ledger) -> Items:
        reuse = None if self._options.reuse is None else open_folder(self._options.reuse)
        items = decode(self._context, files, ledger, reuse=reuse)
        if self._context.encoders and self._options.until != "decode":
            self._check_rejects(ledger)
            items = encode(self._context, files, ledger, reuse=reuse)
        self._summary.bytes = items.stored_bytes
        self._advise_on_size(files, ledger, self._summary.bytes)
        self._check_rejects(ledger)
        return items

    def _from_tokenize(self, files: Files, ledger: Ledger, items: Items | None, token_settings: TokenSettings) -> None:
        """Run the stages from tokenize on. A dry run has no `items`, and estimates in place of publishing."""
        context, settings, until = self._context, self._settings, self._options.until
        tokens = self._tokenize(ledger, token_settings)
        if until == "tokenize":
            return
        samples = self._bucket(files, ledger, items, tokens)
        if items is None:
            self._estimate(files, ledger, tokens, samples)
        elif until == "pack":
            excluded = self._known.excluded_samples(ledger)
            guards.refuse_loss(self._options, self._previous, len(samples), count_left_out(ledger), excluded)
            outputs = StageOutputs(ledger, items, tokens, samples)
            is_limited = self._options.limit is not None
            version = publish_packs(context, settings, token_settings, outputs, self._previous, is_limited=is_limited)
            self._note_published(version)
            keep_used_tokens(context, tokens)
            context.cache.prune()
            context.cache.save(Namespace.SETTLED, sorted(context.cache.files(Namespace.MEDIA)))

    def _tokenize(self, ledger: Ledger, token_settings: TokenSettings) -> Tokens:
        self._hashes["the tokenizer"] = key_of(token_settings.tokenizer).hex()
        tokens = with_fast_tokenizer(self._context, token_settings, partial(tokenize, self._context, ledger))
        lengths = tokens.column("length", ledger.accepted())
        self._summary.tokens = int(lengths.sum())
        if self._options.dry_run and len(lengths) and self._context.task.needs_model:
            self._summary.fits = estimate.fit_shares(lengths, self._context.recipe.pack.seq_len)
        self._check_rejects(ledger)
        return tokens

    def _bucket(self, files: Files, ledger: Ledger, items: Items | None, tokens: Tokens) -> Samples:
        samples, summary = bucket(self._context, files, ledger, items, tokens), self._summary
        self._check_rejects(ledger)
        assert samples is not None  # The check has raised if no sample is left.
        summary.tokens, summary.padding = int(samples.lengths.sum()), samples.padding
        summary.sources = count_by_source(ledger, samples, tokens)
        vars(summary).update(samples.duplicates.as_counts())
        summary.histogram, summary.histogram_unit = samples.histogram, self._context.recipe.bucket.by or "tokens"
        return samples

    def _estimate(self, files: Files, ledger: Ledger, tokens: Tokens, samples: Samples) -> None:
        packs, summary = pack(self._context, ledger.plans, samples), self._summary
        counts = count_samples(ledger, tokens, samples, packs)
        summary.packs, summary.fill, summary.splits = counts["packs"], counts["fill"], counts["splits"]
        summary.repeated_packs = counts["repeated_packs"]
        paths = published_paths(self._context, self._settings, ledger)
        summary.warnings, summary.warning_examples = estimate.warnings(ledger, tokens, samples, paths)
        sizes = estimate.sizes(self._context, files, ledger.plans, tokens, samples)
        summary.encode_seconds = estimate.encoder_seconds(self._context, ledger)
        summary.bytes_by_store = {store: sizes.other_bytes + media for store, media in sizes.media_bytes.items()}
        summary.bytes = summary.bytes_by_store[self._context.recipe.decode.store]
        self._advise_on_size(files, ledger, summary.bytes - sizes.other_bytes)
        self._check_rejects(ledger, is_last_check=True)

    def _advise_on_size(self, files: Files, ledger: Ledger, media_bytes: int) -> None:
        if not CODECS[self._context.recipe.decode.store].keeps_files and estimate.has_choice_of_store(ledger.plans):
            self._summary.size_advice = size_advice(media_bytes=media_bytes, source_bytes=source_bytes(files))

    def _note_published(self, version: Version) -> None:
        summary, counts = self._summary, version.counts
        summary.published, summary.fingerprint, summary.bytes = True, version.fingerprint, version.size
        summary.packs, summary.fill, summary.repeated_packs = counts["packs"], counts["fill"], counts["repeated_packs"]
        summary.splits, summary.warnings = counts["splits"], counts["warnings"]
        summary.warning_examples = warning_examples(Catalog(self._context.folder, version))

    def _finish(self, ledger: Ledger) -> Summary:
        folder, summary = self._context.folder, replace(self._summary, **asdict(self._context.done))
        summary.rows, summary.samples = ledger.rows.manifest_rows, int(ledger.is_accepted.sum())
        summary.rejected, summary.new_rejects = len(ledger.rejected()), self._known.new_rejects(ledger)
        summary.rejects, summary.examples = count_rejects(ledger.rejects())
        summary.settings = deciding_settings(ledger.rejects(), self._settings.given, has_samples=summary.samples > 0)
        summary.left_out, summary.sources = count_left_out(ledger), summary.sources or count_by_source(ledger)
        summary.unused_fields = unused_fields(ledger.rows)
        summary.assumed = assumptions(ledger.rows)
        if summary.dry_run:
            return summary
        if summary.rejected and not summary.published:
            summary.rejects_file = list_rejects(folder, ledger.rejects())
        else:
            folder.delete(REJECTS_FILE)
        now = history.LastBuild(
            location=storable(folder.location),
            recipe_as_given=as_table(self._settings.given),
            checkpoint_folders=self._settings.checkpoint_folders,
            commits=self._settings.commits,
            trials=self._settings.trials,
            sources={files.source.name: files.as_stored() for files in self._settings.sources},
            transform=self._settings.transform.name if self._settings.transform else None,
            recipe=as_table(self._context.recipe),
            algorithms=ALGORITHMS,
            hashes=self._last.hashes | self._hashes,
        )
        summary.changes = history.changes(self._last, now)
        self._context.cache.save(Namespace.LAST, now)
        return summary
