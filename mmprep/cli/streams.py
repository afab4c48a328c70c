"""A command works also when it is started with its standard streams closed."""

import os
import sys

from mmprep.executors.base import fill_standard_descriptors


def open_closed_streams() -> None:
    """Put /dev/null in place of each standard stream that is closed, which Python has set to None."""
    fill_standard_descriptors()
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8", errors="replace"))  # noqa: SIM115
