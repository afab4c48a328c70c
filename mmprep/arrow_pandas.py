"""Where pandas is installed, Arrow imports it on making its first array, only to ask whether the values are a Series.

That takes as long as all the other imports of a worker. So our own processes put it off until users' values need it.
"""

import sys
from contextlib import suppress
from functools import cache

_is_put_off = False


class _NoPandas:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def put_off_pandas() -> None:
    """Have Arrow go on as if pandas were not installed. It looks only once, so this is for a process of our own."""
    import pyarrow as pa

    global _is_put_off
    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([0])
    finally:
        sys.meta_path.remove(finder)
    _is_put_off = True


@cache
def restore_pandas() -> None:
    """Let Arrow use pandas after all. A user's code may count on that, and a time in nanoseconds converts otherwise."""
    import pyarrow as pa

    if _is_put_off:
        with suppress(ImportError):
            pa.array([0]).to_pandas()  # Asked for pandas outright, Arrow looks again.
