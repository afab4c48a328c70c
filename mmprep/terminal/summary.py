"""A build's summary is printed as a few labelled lines."""

import shlex
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.text import Text

from mmprep.common.units import counted, size_text
from mmprep.config.loading import as_toml
from mmprep.errors import as_flags
from mmprep.terminal.text import (
    console,
    duplicate_lines,
    labelled,
    left_out_lines,
    plain,
    source_lines,
    unused_lines,
    warning_lines,
)

if TYPE_CHECKING:
    from mmprep.pipeline.gc import Collected
    from mmprep.pipeline.summary import Summary

_LISTED_ENTRIES = 5


def print_summary(summary: "Summary") -> None:
    """Print the summary on stderr."""
    for line in (*_summary_lines(summary), *_settings_lines(summary.settings)):
        console(stderr=True).print(line)


def _summary_lines(summary: "Summary") -> list[Text]:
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
        *source_lines(summary.sources),
        *left_out_lines(summary.left_out),
        *_exclude_lines(summary),
        *duplicate_lines(vars(summary)),
        labelled("Rejected", f"{summary.rejected:,}" + (f" ({summary.new_rejects:,} new)" if summary.rejected else "")),
    ]
    for reason, count in summary.rejects.items():
        lines += [labelled("", f"{count:,} {reason}", "yellow"), labelled("", f"  {summary.examples[reason]}")]
    if summary.rejects_file:
        lines.append(labelled("", f"All are listed in {summary.rejects_file}"))
    if summary.warnings:
        lines += warning_lines(summary.warnings, summary.warning_examples)
    lines += unused_lines(summary.unused_fields)
    lines += [labelled("Assumed", f"in {counted(rows, 'row')}, {what}") for what, rows in summary.assumed.items()]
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
        repeats = f"; an epoch has {summary.repeated_packs:,} more, as repeats" if summary.repeated_packs else ""
        lines.append(labelled("Packs", f"{summary.packs:,}, {summary.fill:.1%} full, {content}{repeats}"))
    lines.append(labelled("Size", size_text(summary.bytes)))
    if len(summary.bytes_by_store) > 1:
        sizes = (f"{size_text(size)} {store}" for store, size in summary.bytes_by_store.items())
        lines.append(labelled("", f"by decode.store, about: {', '.join(sizes)}"))
    if summary.size_advice:
        lines.append(labelled("", summary.size_advice, "yellow"))
    if summary.encode_seconds:
        times = (f"{timedelta(seconds=round(seconds))} for {role}" for role, seconds in summary.encode_seconds.items())
        lines.append(labelled("Encoding", f"all of it would take about {', '.join(times)}"))
    if summary.dry_run:
        return [
            *lines,
            labelled("Next", "run the same command without --dry-run; decoding may find more damaged files"),
        ]
    work = f"{summary.media_decoded:,} media decoded, {summary.media_reused:,} reused"
    if summary.encoded:
        work += "; encoded: " + ", ".join(f"{count:,} {role}" for role, count in summary.encoded.items())
    if summary.stage not in ("decode", "encode") and summary.model:
        work += f"; {summary.samples_tokenized:,} tokenized"
    if summary.packs_reused:
        work += f"; {summary.packs_reused:,} of {counted(summary.packs, 'pack')} reused"
    lines.append(labelled("Work", work))
    if summary.changes:
        lines.append(labelled("Because", "; ".join(summary.changes)))
    if summary.gc:
        lines.append(labelled("Cleaned", collected_text(summary.gc)))
    return [*lines, labelled("Next", _next_step(summary))]


def _settings_lines(settings: dict[str, Any]) -> list[Text]:
    """The block stands last and is not indented, so that it can be copied as it is."""
    if not settings:
        return []
    advice = "# These settings build rejected rows. Check each against its reject above, and add it to the recipe:"
    return [
        Text(),
        plain(advice, "bold"),
        plain(as_toml(settings), lines=True),
        plain(f"# Or give: {as_flags(settings)}", "dim"),
    ]


def _exclude_lines(summary: "Summary") -> list[Text]:
    notes = [*(f"{entry} matches no row" for entry in summary.exclude_unmatched), *summary.exclude_several]
    if len(notes) > _LISTED_ENTRIES:
        notes[_LISTED_ENTRIES:] = [f"and {len(notes) - _LISTED_ENTRIES:,} more, which --json lists"]
    return [labelled("" if number else "Exclude", note, "yellow") for number, note in enumerate(notes)]


def _next_step(summary: "Summary") -> str:
    if not summary.published:
        return "run the same command with `pack` to finish and publish"
    opening = f"mmprep.PackedDataset({summary.out!r})"
    look = ("mmprep info {} --rejects" if summary.rejected else "mmprep report {}").format(shlex.quote(summary.out))
    is_for_model = summary.model and not summary.encoded
    return f"{look}, or " + (f"train with model(**{opening}[0])" if is_for_model else f"read batches from {opening}")


def collected_text(result: "Collected") -> str:
    freed = f"{'would free' if result.dry_run else 'freed'} {size_text(max(result.bytes_freed, 0))}"
    return (
        f"{freed}: {counted(len(result.versions_removed), 'version')} and {counted(result.files_removed, 'file')} "
        f"removed, {counted(result.shards_compacted, 'shard')} compacted, "
        f"{counted(len(result.versions_kept), 'version')} kept"
    )


_WIDTH = 32


def histogram_lines(rows: list[dict[str, Any]], unit: str) -> list[Text]:
    digits, title = (2, "Seconds") if unit == "duration" else (0, unit.capitalize())
    labels = [f"{row['low']:,.{digits}f} to {row['high']:,.{digits}f}" for row in rows]
    most, indent = max(row["samples"] for row in rows), max(map(len, labels))
    lines = []
    for place, (label, row) in enumerate(zip(labels, rows, strict=True)):
        bar = "█" * -(-_WIDTH * row["samples"] // most)
        padding = "" if row["padding"] is None else f", {row['padding']:.1%} padding"
        heading = f"  {'' if place else title:<10}", "bold"
        lines.append(
            Text.assemble(heading, f"{label:>{indent}} ", (f"{bar:<{_WIDTH}}", "cyan"), f" {row['samples']:,}{padding}")
        )
    return lines
