"""A build tells its user how it is going through a reporter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]  # It is called with each amount of work done.


class Reporter:
    """This reporter says nothing. The terminal's is a subclass."""

    def note(self, text: str) -> None:
        """Say one line."""

    @contextmanager
    def progress(self, title: str, total: int | None, unit: str) -> Iterator[Advance]:
        """Show the progress of one step, for as long as the block runs."""
        yield lambda amount: None
