"""A short build spends most of its time on imports, which this makes cheaper."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector. Imports make many objects that all stay, and it would scan them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # What a calling program has frozen must stay so.
            gc.freeze()
            gc.unfreeze()  # The two move everything to the oldest generation, with no scan.
        if was_enabled:
            gc.enable()


def import_modules(modules: Iterable[str]) -> None:
    with importing():
        for module in modules:
            import_module(module)
