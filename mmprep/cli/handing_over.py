"""The commands that make a copy to hand over, and that erase what nobody may keep."""

import sys
from collections.abc import Sequence
from dataclasses import asdict

from rich.text import Text

from mmprep.cli.output import fail, print_json
from mmprep.common.units import counted, size_text
from mmprep.dataset.reader import Reader, open_folder
from mmprep.dataset.version import load_version
from mmprep.erase.erasing import Eraser, Erasure
from mmprep.errors import UsageError
from mmprep.io.locations import is_local
from mmprep.terminal.progress import TerminalReporter
from mmprep.terminal.text import console, labelled, plain

_LISTED = 20


def export(directory: str, *, out: str, version: str | None, form: str, as_json: bool, quiet: bool) -> None:
    reader = Reader(open_folder(directory), version)
    if form == "files":
        from mmprep.export.as_files import export_files

        total = len(reader.items.distinct[0]) + reader.version.counts["samples"]
        with TerminalReporter(quiet=quiet).progress("Exporting", total, "files and rows") as advance:
            done = export_files(reader, out, advance)
    else:
        from mmprep.export.as_dataset import export_dataset

        with TerminalReporter(quiet=quiet).progress("Exporting", None, ""):
            done = export_dataset(reader, out)
    if as_json:
        print_json(asdict(done))
    elif not quiet:
        what = f"{counted(done.samples, 'sample')} of version {done.fingerprint[:12]}"
        console(stderr=False).print(plain(f"Exported {what} to {out}: {size_text(done.bytes)}."))


def erase(directory: str, names: list[str], *, yes: bool, as_json: bool) -> None:
    folder, screen = open_folder(directory), console(stderr=as_json)
    load_version(folder)
    with folder.locked():
        eraser = Eraser(folder, names)
        for line in _plan_lines(directory, eraser.erasure):
            screen.print(line)
        if not yes and not _is_agreed():
            raise UsageError("Nothing was erased. Answer yes, or give --yes.")
        with TerminalReporter(quiet=False).progress("Erasing, then searching", None, "files") as advance:
            erasure = eraser.run(advance)
    if as_json:
        print_json(asdict(erasure))
    for line in _result_lines(erasure, is_in_bucket=not is_local(folder.location)):
        screen.print(line)
    if erasure.in_other_files:
        fail(f"Parts of what was erased are still in {counted(len(erasure.in_other_files), 'file')}. Look at those.", 1)


def _is_agreed() -> bool:
    print("This cannot be undone. Erase? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin is not None and sys.stdin.readline().strip().lower() in ("y", "yes")


def _section(label: str, texts: Sequence[str], style: str = "") -> list[Text]:
    texts = [*texts[:_LISTED], f"and {len(texts) - _LISTED:,} more"] if len(texts) > _LISTED else texts
    return [labelled("" if number else label, text, style) for number, text in enumerate(texts)]


def _plan_lines(directory: str, erasure: Erasure) -> list[Text]:
    places = [(f"{row['source']}:{row['line']}", row["id"]) for row in erasure.rows]
    versions = [f"{name[:12]} loses {counted(count, 'sample')}" for name, count in erasure.samples.items()]
    note = ["Each gets a new fingerprint, and a job that is reading one will stop."] if versions else []
    return [
        plain(f"To erase from {directory}", "bold"),
        *_section(
            "Rows", [place if place.endswith(name) else f"{place}, id {name}" for place, name in places] or ["none"]
        ),
        *_section("Media", erasure.media),
        *_section(
            "Stays", [f"{path}, which other rows use; name the file to erase it" for path in erasure.shared_media]
        ),
        *_section("Versions", versions),
        *_section("", note),
        labelled("Also", "the cached rows and tokens, media that no version uses, and the reports that are outdated"),
    ]


def _result_lines(erasure: Erasure, *, is_in_bucket: bool) -> list[Text]:
    searched = f"{size_text(erasure.searched_bytes)} for {counted(erasure.marks, 'piece')} of what was erased"
    unreached = [
        "your manifests and media files, which later builds leave out",
        "copies, exports and backups of this folder, and datasets that took its media with --reuse",
        "the caches of other machines, and any cache_dir of your own",
        *(["old versions of objects, if the bucket keeps those"] if is_in_bucket else []),
        "models that were trained on it",
    ]
    kept = [
        f"{name}: a sample that stays has the same {' and '.join(kinds)}"
        for name, kinds in erasure.in_kept_samples.items()
    ]
    others = [f"{name} holds some of its {' and '.join(kinds)}" for name, kinds in erasure.in_other_files.items()]
    return [
        plain(f"Erased {counted(len(erasure.rows), 'row')} and {counted(len(erasure.media), 'media file')}", "bold"),
        *_section("Versions", [f"{old[:12]} is now {new[:12]}" for old, new in erasure.versions.items()]),
        labelled("Searched", searched + ("" if kept or others else ", and found none")),
        *_section("Same", kept, "yellow"),
        *_section("Found", others, "red"),
        plain("Beyond mmprep's reach", "bold"),
        *(plain(f"  {each}") for each in unreached),
    ]
