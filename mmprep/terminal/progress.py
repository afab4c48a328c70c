"""Progress goes to stderr: as bars in a terminal, and as sparse lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from mmprep.common.reporter import Advance, Reporter
from mmprep.terminal.text import console, plain

_LOG_EVERY_SECONDS = 60


def _status(done: int, total: int | None, unit: str, seconds: float, *, running: bool) -> str:
    if not unit:
        return f"{seconds:.1f} s"
    if done == 1 and not (total and running):
        unit = unit.removesuffix("s")
    rate = done / max(seconds, 1e-9)
    text = f"{done:,}{f'/{total:,}' if total and running else ''} {unit}, {rate:,.{1 if rate < 100 else 0}f}/s"
    if not running:
        return f"{text}, {seconds:.1f} s"
    return f"{text}, {timedelta(seconds=round((total - done) / rate))} left" if total and done else text


class TerminalReporter(Reporter):
    def __init__(self, *, quiet: bool) -> None:
        self._console = console(stderr=True)
        self._console.quiet = quiet

    def note(self, text: str) -> None:
        self._console.print(plain(text))

    @contextmanager
    def progress(self, title: str, total: int | None, unit: str) -> Iterator[Advance]:
        started = logged = time.monotonic()
        done, is_terminal = 0, self._console.is_terminal  # Asking costs system calls, and `advance` runs for each file.

        def status(*, running: bool = True) -> str:
            return _status(done, total, unit, time.monotonic() - started, running=running)

        def advance(amount: int) -> None:
            nonlocal done, logged
            done += amount
            if not is_terminal and time.monotonic() - logged > _LOG_EVERY_SECONDS:
                logged = time.monotonic()
                self.note(f"{title}: {status()}")

        if is_terminal and not self._console.quiet:
            from rich.live import Live
            from rich.progress_bar import ProgressBar
            from rich.table import Table

            def bar() -> Table:
                row = Table.grid(padding=(0, 1))
                row.add_row(plain(title, "bold"), ProgressBar(total, done, width=24), plain(status()))
                return row

            with Live(get_renderable=bar, console=self._console, transient=True, refresh_per_second=5):
                yield advance
        else:
            yield advance
        if done or time.monotonic() - started > 1:
            self._console.print(plain(f"{title}: {status(running=False)}", "dim"))
