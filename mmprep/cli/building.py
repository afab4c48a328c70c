"""Running a build or a collection, and saying how it went."""

import shlex
import sys
from contextlib import closing, nullcontext, redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.text import Text

from mmprep.build.options import BuildOptions
from mmprep.cli.charts import histogram_lines
from mmprep.cli.output import console, exits_on_error, fail, labelled, plain, print_json, warning_lines
from mmprep.cli.progress import TerminalReporter
from mmprep.errors import TooManyRejects
from mmprep.executors.base import Executor, usable_cores
from mmprep.executors.local import LocalExecutor
from mmprep.units import counted, size_text

if TYPE_CHECKING:
    from mmprep.build.summary import Summary
    from mmprep.store.gc import Collected


def build(options: BuildOptions, *, as_json: bool, quiet: bool) -> None:
    with exits_on_error(as_json=as_json):
        # Ray prints its news of lost nodes on stdout, which belongs to --json.
        with redirect_stdout(sys.stderr), closing(_executor(options)) as executor:
            from mmprep.build.run import run_build

            summary = run_build(options, executor, TerminalReporter(quiet=quiet))
        if as_json:
            print_json(asdict(summary))
        if summary.error or not quiet:
            for line in _summary_lines(summary, options):
                console(stderr=True).print(line)
    if summary.error:
        fail(summary.error, TooManyRejects.exit_code)


def _executor(options: BuildOptions) -> Executor:
    preload = ["mmprep.stages.probe", "mmprep.stages.decode"]
    if options.ray is not None:
        from mmprep.executors.cluster import RayExecutor

        return RayExecutor(options.ray, options.workers, preload=preload)
    executor = LocalExecutor(options.workers or usable_cores(), preload=preload)
    executor.start(2)  # They import while this process does.
    return executor


def _summary_lines(summary: "Summary", options: BuildOptions) -> list[Text]:
    if summary.published:
        state = "Published" if summary.packs_written else "Up to date:"
        title = f"{state} {summary.out} (version {str(summary.fingerprint)[:12]})"
    elif summary.dry_run:
        title = "Dry run: nothing was written"
    else:
        title = "Stopped" if summary.error else f"Finished {summary.stage} in {summary.out}"
    held_out = f", {count:,} of them for validation" if (count := summary.splits.get("validation")) else ""
    lines = [
        Text(),
        plain(f"{title}, {summary.seconds:.1f} s", "bold red" if summary.error else "bold green"),
        labelled("Samples", f"{summary.samples:,} from {counted(summary.rows, 'row')}{held_out}"),
        labelled("Rejected", f"{summary.rejected:,}" + (f" ({summary.new_rejects:,} new)" if summary.rejected else "")),
    ]
    for reason, count in summary.rejects.items():
        lines += [labelled("", f"{count:,} {reason}", "yellow"), labelled("", f"  {summary.examples[reason]}")]
    if summary.rejects_file:
        lines.append(labelled("", f"All are listed in {summary.rejects_file}"))
    if summary.warnings:
        lines += warning_lines(summary.warnings, summary.warning_examples)
    if summary.fits:
        lines.append(
            labelled("Would fit", ", ".join(f"{share:.1%} at {length:,}" for length, share in summary.fits.items()))
        )
    if summary.error:
        return lines
    if summary.stage == "bucket" or summary.dry_run:
        lines += histogram_lines(summary.histogram, summary.histogram_unit)
        if summary.padding is not None:
            lines.append(labelled("Padding", f"{summary.padding:.2%}"))
    if summary.packs:
        content = counted(summary.tokens, "token" if summary.model else "frame")
        lines.append(labelled("Packs", f"{summary.packs:,}, {summary.fill:.1%} full, {content}"))
    lines.append(labelled("Size", size_text(summary.bytes)))
    if summary.dry_run:
        return [
            *lines,
            labelled("Next", "run the same command without --dry-run; decoding may find more damaged files"),
        ]
    work = f"{summary.media_decoded:,} media decoded, {summary.media_reused:,} reused"
    if summary.stage != "decode" and summary.model:
        work += f"; {summary.samples_tokenized:,} tokenized"
    lines.append(labelled("Work", work))
    if summary.changes:
        lines.append(labelled("Because", "; ".join(summary.changes)))
    if summary.gc:
        lines.append(labelled("Cleaned", _collected_text(summary.gc)))
    return [*lines, labelled("Next", _next_step(summary, options))]


def _next_step(summary: "Summary", options: BuildOptions) -> str:
    if not summary.published:
        return "run the same command with `pack` to finish and publish"
    opening = f"mmprep.PackedDataset({options.out!r})"
    look = ("mmprep info {} --rejects" if summary.rejected else "mmprep report {}").format(shlex.quote(options.out))
    return f"{look}, or " + (f"train with model(**{opening}[0])" if summary.model else f"read batches from {opening}")


def _collected_text(result: "Collected") -> str:
    freed = f"{'would free' if result.dry_run else 'freed'} {size_text(max(result.bytes_freed, 0))}"
    return (
        f"{freed}: {counted(len(result.versions_removed), 'version')} and {counted(result.files_removed, 'file')} "
        f"removed, {counted(result.shards_compacted, 'shard')} compacted, "
        f"{counted(len(result.versions_kept), 'version')} kept"
    )


def collect_garbage(directory: str, *, keep_days: float, dry_run: bool, as_json: bool, quiet: bool) -> None:
    from mmprep.store.folders import open_folder
    from mmprep.store.gc import collect
    from mmprep.store.version import load_version

    with exits_on_error(as_json=as_json):
        folder = open_folder(directory)
        load_version(folder)
        with nullcontext() if dry_run else folder.locked():
            result = collect(folder, keep_days=keep_days, dry_run=dry_run)
        if as_json:
            print_json(asdict(result))
        elif not quiet:
            console(stderr=False).print(plain(f"{directory}: {_collected_text(result)}."))
