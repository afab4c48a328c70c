"""The terminal: users' text as plain text, and faults as messages and exit codes."""

import errno
import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from rich.console import Console
from rich.text import Text

from mmprep.errors import MmprepError, Terminated

# Control characters, the marks that reverse the direction of text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def console(*, stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def plain(text: str, style: str = "", *, lines: bool = False) -> Text:
    """Return text that cannot move the cursor, restyle the terminal or, unless `lines`, start a new line."""
    text = _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    return Text(text if lines else text.replace("\n", "\\n"), style)


def labelled(label: str, text: str, style: str = "") -> Text:
    return Text.assemble((f"  {label:<10}", "bold"), plain(text, style))


def print_json(value: Any) -> None:
    print(json.dumps(value))


def fail(message: str, exit_code: int) -> NoReturn:
    console(stderr=True).print(Text.assemble(("Error: ", "bold red"), plain(message)))
    sys.exit(exit_code)


@contextmanager
def exits_on_error(*, as_json: bool = False) -> Iterator[None]:
    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise Terminated

    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
        return
    except MmprepError as error:
        message, code = str(error), error.exit_code
    except KeyboardInterrupt:
        message, code = "Interrupted. Run the command again to go on from here.", 130
    except Terminated:
        message, code = "Terminated. Run the command again to go on from here.", 143
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        mend = "Free some space" if full else "Mend that"
        place = f"{error.filename}: " if error.filename else ""
        message, code = (
            f"{place}{error.strerror or error}. {mend}, then run the command again; finished work is kept.",
            1,
        )
    if as_json:
        print_json({"error": message, "published": False})
    fail(message, code)


def warning_lines(counts: dict[str, int], examples: dict[str, str]) -> list[Text]:
    lines: list[Text] = []
    for code, count in counts.items():
        lines += [
            labelled("" if lines else "Warnings", f"{count:,} {code}", "yellow"),
            labelled("", f"  {examples[code]}"),
        ]
    return lines
