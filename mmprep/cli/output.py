"""A command ends with JSON or a message, and an exit code."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from rich.text import Text

from mmprep.errors import MmprepError, StorageError, Terminated
from mmprep.terminal.text import console, plain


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
        message, code = str(StorageError.of(error)), StorageError.exit_code
    if as_json:
        print_json({"error": message, "published": False})
    fail(message, code)
