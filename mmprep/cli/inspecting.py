"""The commands that look into a dataset."""

import json
import os
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.text import Text

from mmprep.cli.output import fail, print_json
from mmprep.errors import UsageError
from mmprep.locations import is_local, parent_of
from mmprep.report.info import chosen_settings, describe
from mmprep.report.rejects import each_reject, write_rejected_rows
from mmprep.store.folders import open_folder
from mmprep.store.reader import Reader
from mmprep.terminal.progress import TerminalReporter
from mmprep.terminal.text import console, labelled, plain, unused_lines, warning_lines
from mmprep.units import counted, size_text

_LISTED = 12


def _tally(counts: dict[str, Any], show: Any = "{:,}".format) -> str:
    shown = [f"{name} {show(count)}" for name, count in counts.items() if count]
    return (
        ", ".join(shown[:_LISTED] + ([f"and {len(shown) - _LISTED:,} more"] if len(shown) > _LISTED else [])) or "none"
    )


def info(directory: str, *, version: str | None, as_json: bool, rejects: bool, out: str | None) -> None:
    reader = Reader(open_folder(directory), version)
    if out is not None:
        _write_rejects(reader, out)
    elif as_json:
        print_json(describe(reader) | ({"rejected_rows": list(each_reject(reader))} if rejects else {}))
    elif rejects:
        screen = console(stderr=False)
        for row in each_reject(reader):
            screen.print(
                plain(f"{row['source']}:{row['line']}: "),
                plain(f"[{row['reason']}] ", "yellow"),
                plain(row["message"]),
                sep="",
            )
    else:
        for line in _info_lines(describe(reader)):
            console(stderr=False).print(line)


def _write_rejects(reader: Reader, out: str) -> None:
    if os.path.exists(out):
        raise UsageError(f"{out} exists already. Give --out a new file.")
    written, skipped = write_rejected_rows(reader, out)
    roots = ", ".join(dict.fromkeys(map(parent_of, reader.version.manifests.values())))
    large = f" Left out: {counted(skipped, 'row')} of over 1 MiB, no longer in their manifests." if skipped else ""
    console(stderr=True).print(
        plain(f"Wrote {counted(written, 'row')} to {out}.{large} Their manifests lie in {roots}.")
    )


def _info_lines(about: dict[str, Any]) -> list[Text]:
    tokens = dict(about["tokens"])
    total = tokens.pop("total")
    settings = {key: json.dumps(value) for key, value in chosen_settings(about["recipe"]).items()}
    rows = {
        "Model": f"{about['model']} ({about['family']})" if about["model"] else "none",
        "Job": about["task"],
        "Recipe": ", ".join(f"{key}={value if len(value) < 40 else '…'}" for key, value in settings.items()),
        "Samples": f"{about['samples']:,} from {counted(about['rows'], 'row')}: {_tally(about['splits'])}",
        "Packs": f"{about['packs']:,}, {about['layout']}, {about['fill']:.1%} full",
        f"{about['unit'].capitalize()}s": f"{total:,}" + (f": {_tally(tokens)}" if about["model"] else ""),
        "Media": _tally(about["media"]),
        "Size": f"{size_text(about['bytes'])}: {_tally(about['sizes'], size_text)}",
        "Groups": _tally(about["groups"]),
        "Rejects": _tally(about["rejects"]) + (" (list them with --rejects)" if about["rejects"] else ""),
    }
    warnings = warning_lines(about["warnings"], about["warning_examples"]) or [labelled("Warnings", "none")]
    title = f"{about['path']}, version {about['fingerprint']} ({len(about['versions'])} kept)"
    facts = [labelled(label, text) for label, text in rows.items()]
    return [plain(title, "bold"), *facts, *warnings, *unused_lines(about["unused_fields"])]


def show(directory: str, sample: str, *, version: str | None, split: str, by_id: bool, frames: str | None) -> None:
    from mmprep.report.sample_view import SampleViewer, contact_sheet

    viewer, screen = SampleViewer(Reader(open_folder(directory), version), split), console(stderr=False)
    number, *others = viewer.find(sample, by_id=by_id)
    view = viewer.view(number)
    row = view.row
    screen.print(plain(f"Sample {number}, id {row['id']}", "bold"))
    facts = {"Source": f"{row['source']}:{row['line']}", "Pack": f"{row['pack']:,}"}
    trained = f", of which {row['trained_tokens']:,} are trained on" if row["trained_tokens"] else ""
    facts["Length"] = counted(row["length"], viewer.task.unit) + trained
    facts |= {"Same id": ", ".join(map(str, others[:_LISTED])), "Group": row["group"]}
    for label, text in [
        *facts.items(),
        *(("Warning", each) for each in row["warnings"]),
        *(("Note", f"{k}: {v}") for k, v in view.notes.items()),
    ]:
        if text:
            screen.print(labelled(label, text))
    body, has_colour = Text("\n"), screen.color_system is not None
    for kind, text in view.pieces:
        style = {"text": "", "trained": "black on green", "media": "bold magenta"}[kind]
        body += plain(f"⟦{text}⟧" if kind == "trained" and not has_colour else text, style, lines=True)
    screen.print(body)
    if frames is not None:
        if not row["media"]:
            raise UsageError(f"Sample {number} has no media to save.")
        if Path(frames).suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
            raise UsageError(f"--frames {frames}: end the name in .png, .jpg or .webp.")
        contact_sheet(viewer.media(view)).save(frames)
        console(stderr=True).print(plain(f"Saved its frames to {frames}"))


def report(directory: str, *, version: str | None, out: str | None) -> None:
    from mmprep.report.page import render_report

    page = render_report(Reader(open_folder(directory), version))
    out = out or os.path.join(directory if is_local(directory) else "", "report.html")
    Path(out).write_text(page, encoding="utf-8")
    console(stderr=False).print(plain(f"Wrote {out}"))


def verify(
    directory: str, *, reference: int | None, model: str | None, recipe_template: bool, as_json: bool, quiet: bool
) -> None:
    from mmprep.report.verify import verify as verify_files

    reporter, findings = TerminalReporter(quiet=quiet), []
    with reporter.progress("Checking", None, "files") as advance:
        result = verify_files(folder := open_folder(directory), advance)
    if reference and (result.damaged_earlier or not result.damaged):
        from mmprep.report.reference import Comparison

        with reporter.progress("Comparing", reference, "samples") as advance:
            for finding in Comparison(directory, model=model, recipe_template=recipe_template).check(reference):
                findings.append(finding)
                advance(1)
    verdicts = Counter(finding.verdict for finding in findings)
    if verdicts["differs"]:
        fault = f"{counted(verdicts['differs'], 'sample')} of {len(findings):,} differ from the reference."
    elif result.damaged_earlier:
        fault = (
            f"{counted(len(result.damaged), 'file')} of earlier versions damaged; the current version is intact. "
            f"To give those up, delete {', '.join(map(folder.path, result.damaged_earlier))}, and run `mmprep gc`."
        )
    elif result.damaged:
        fault = (
            f"{counted(len(result.damaged), 'file')} damaged. Run the build again: it makes the current version's anew."
        )
    else:
        fault = (
            "No sample could be compared with its source." if findings and verdicts["skipped"] == len(findings) else ""
        )
    if as_json:
        print_json({"ok": not fault, **asdict(result), "reference": list(map(asdict, findings))})
    elif fault or not quiet:
        screen = console(stderr=False)
        for name, what in result.damaged.items():
            screen.print(plain(f"{folder.path(name)} {what}", "red"))
        for finding in findings:
            if finding.verdict != "same":
                verdict = "differs on purpose" if finding.verdict == "on purpose" else finding.verdict
                screen.print(
                    plain(f"{finding.place} {verdict}: {finding.detail}", "red" if verdict == "differs" else "")
                )
        if not result.damaged:
            screen.print(
                plain(f"{counted(result.files, 'file')} of {size_text(result.bytes)} are intact, and match the index.")
            )
        if findings:
            screen.print(plain(f"Against the reference: {_tally(dict(verdicts.most_common()))}."))
    if fault:
        sys.stdout.flush()
        fail(fault, 1)
