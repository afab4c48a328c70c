"""The command `verify` checks a dataset's files, and compares its samples with the model's own pipeline."""

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict

from mmprep.cli.output import fail, print_json
from mmprep.common.units import counted, size_text
from mmprep.dataset.reader import open_folder
from mmprep.terminal.progress import TerminalReporter
from mmprep.terminal.text import console, plain
from mmprep.verify.findings import Finding


def verify(
    directory: str,
    *,
    reference: int | None,
    model: str | None,
    recipe_template: bool,
    transform: str | None,
    as_json: bool,
    quiet: bool,
) -> None:
    """Check the files, and then `reference` samples. Exit with 1 for a fault."""
    from mmprep.verify.files import verify as verify_files

    reporter, findings = TerminalReporter(quiet=quiet), []
    with reporter.progress("Checking", None, "files") as advance:
        result = verify_files(folder := open_folder(directory), advance)
    if reference and (result.damaged_earlier or not result.damaged):
        from mmprep.verify.reference import Comparison

        with reporter.progress("Comparing", reference, "samples") as advance:
            comparison = Comparison(directory, model=model, recipe_template=recipe_template, transform=transform)
            for finding in comparison.check(reference):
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
        for line in _summary_lines(findings) if findings else ():
            screen.print(plain(line))
    if fault:
        sys.stdout.flush()
        fail(fault, 1)


def _summary_lines(findings: list[Finding]) -> list[str]:
    """Say how the samples ended, in how many each thing was found right, and what could not be checked."""
    unchecked = Counter(what for finding in findings for what in finding.unchecked)
    return [
        f"Against the reference: {_tally(finding.verdict for finding in findings)}.",
        f"Checked: {_tally(what for finding in findings for what in finding.checked)}.",
        *(f"Not checked in {counted(count, 'sample')}: {what}." for what, count in unchecked.most_common()),
    ]


def _tally(names: Iterable[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in Counter(names).most_common()) or "nothing"
