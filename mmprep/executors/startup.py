"""A short build spends most of its time starting and ending its processes. These make that cheaper."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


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


def keep_pandas_from_arrow() -> None:
    """Have Arrow go on as if pandas were not installed. This lasts, so it is only for a process of our own.

    Arrow imports pandas when it makes its first array, only to ask whether the values are a Series. It tries once.
    Workers do not call this: they convert users' values, and with pandas a time in nanoseconds is written otherwise.
    """
    import pyarrow as pa

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([0])
    finally:
        sys.meta_path.remove(finder)


class _NoPandas:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)
