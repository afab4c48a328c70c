"""The command line parses flags and prints results."""

import gc
import io
import os
import sys

from mmprep.executors.base import fill_standard_descriptors


def main() -> None:
    _open_closed_streams()  # before an import can open a file
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr has it, for a locale that lacks a character
    from mmprep.cli.commands import app

    try:
        app(prog_name="mmprep")
    finally:
        gc.freeze()  # Python would otherwise search all its objects for garbage, several times, as it ends.


def _open_closed_streams() -> None:
    """Put /dev/null in place of each standard stream that is closed, which Python has set to None."""
    fill_standard_descriptors()
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8", errors="replace"))  # noqa: SIM115
