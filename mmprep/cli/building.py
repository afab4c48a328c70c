"""The commands that change a dataset run it here, and say how it went."""

import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict

from mmprep import api
from mmprep.cli.output import exits_on_error, fail, print_json
from mmprep.errors import TooManyRejects
from mmprep.pipeline.options import BuildOptions
from mmprep.terminal.progress import TerminalReporter
from mmprep.terminal.summary import collected_text, print_summary
from mmprep.terminal.text import console, plain


def build(options: BuildOptions, *, as_json: bool, quiet: bool) -> None:
    with exits_on_error(as_json=as_json):
        with redirect_stdout(sys.stderr):  # Ray prints its news of lost nodes on stdout, which belongs to --json.
            summary = api.run(options, TerminalReporter(quiet=quiet), owns_process=True)
        if as_json:
            print_json(asdict(summary))
        if summary.error or not quiet:
            print_summary(summary)
    if summary.error:
        fail(summary.error, TooManyRejects.exit_code)


def collect_garbage(directory: str, *, keep_days: float, dry_run: bool, as_json: bool, quiet: bool) -> None:
    from mmprep.dataset.reader import open_folder
    from mmprep.dataset.version import load_version
    from mmprep.pipeline.gc import collect

    folder = open_folder(directory)
    load_version(folder)
    with nullcontext() if dry_run else folder.locked():
        result = collect(folder, keep_days=keep_days, dry_run=dry_run)
    if as_json:
        print_json(asdict(result))
    elif not quiet:
        console(stderr=False).print(plain(f"{directory}: {collected_text(result)}."))
