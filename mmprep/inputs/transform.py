"""The user's own function, which `--transform` names, makes any number of rows of each row."""

import copy
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from msgspec import Struct

from mmprep import jsonvalues
from mmprep.arrow_pandas import restore_pandas
from mmprep.codes import Reason
from mmprep.errors import RowError, UsageError
from mmprep.hashing import checksum
from mmprep.inputs.records import Record, record_like
from mmprep.locations import path_bytes, path_text, redacted, storable

MOST_OUTPUTS = 100_000


class Transform(Struct, frozen=True):
    """The file is read once, by the driver. Every worker then runs the same code, and the cache key holds it."""

    path: bytes  # absolute, as `path_bytes` gives it
    function: str
    code: bytes

    @property
    def name(self) -> str:
        return f"{storable(path_text(self.path))}:{self.function}"


def read_transform(name: str) -> Transform:
    """Return the transform that FILE.py:FUNCTION names. None of its code runs yet."""
    path, _, function = name.rpartition(":")
    if not path or not function.isidentifier():
        raise UsageError(f"--transform {name}: write FILE.py:FUNCTION, as in --transform convert.py:to_messages.")
    try:
        return Transform(path_bytes(os.path.abspath(path)), function, Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"--transform {name}: {path} cannot be read ({error.strerror}). Check the path.") from error


def transformed(record: Record, transform: Transform) -> list[Record]:
    """Return the rows that the function makes of a record, or raise `RowError`."""
    function = _loaded(transform)
    row = copy.deepcopy(record.fields())  # The function may change it. Bytes are not copied, and keep their addresses.
    try:
        with redirect_stdout(sys.stderr):  # stdout belongs to --json.
            return [record_like(record, _plain(output)) for output in _outputs(function(row))]
    except RowError:
        raise
    except (Exception, SystemExit) as error:
        message = f"{transform.function} raised {_described(error, transform)}. Fix it, or return None for such a row."
        raise RowError(Reason.TRANSFORM_ERROR, message) from None


@cache
def _loaded(transform: Transform) -> Callable[[dict[str, Any]], Any]:
    restore_pandas()
    path = path_text(transform.path)
    module = ModuleType(f"mmprep_transform_{checksum(transform.code)}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    sys.path.append(os.path.dirname(path))  # It may import the files beside it.
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(transform.code, path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise UsageError(f"--transform: loading the file raised {_described(error, transform)}. Fix it.") from None
    function = getattr(module, transform.function, None)
    if not callable(function):
        raise UsageError(f"--transform: {storable(path)} has no function named {transform.function}. Check the name.")
    return function


def _described(error: BaseException, transform: Transform) -> str:
    """Return an exception, with the last line of the user's file that it passed through."""
    path = path_text(transform.path)
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == path]
    place = f" at {os.path.basename(path)}:{lines[-1]}" if lines else ""
    return storable(f"{type(error).__name__}{place}: {redacted(str(error))[:300]}")


def _outputs(result: Any) -> Iterator[Mapping[str, Any]]:
    is_several = isinstance(result, list | tuple | Iterator)
    for number, output in enumerate(result if is_several else [result]):
        if number == MOST_OUTPUTS:
            raise RowError(Reason.TRANSFORM_ERROR, f"the transform makes over {MOST_OUTPUTS:,} rows of it. Make fewer.")
        if isinstance(output, Mapping):
            yield output
        elif output is not None:
            cause = f"the transform gave {type(output).__name__} where a row belongs"
            raise RowError(Reason.TRANSFORM_ERROR, f"{cause}. Return a dict, a list of dicts, or None.")


def _plain(value: Any) -> Any:
    """Return a value as a manifest could hold it. It is copied, since a generator may yield one dict many times."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not jsonvalues.can_keep(value):
        cause = f"the transform's row holds a value of the type {type(value).__name__}"
        raise RowError(Reason.TRANSFORM_ERROR, f"{cause}. Give JSON's types, and media as a path or as a file's bytes.")
    return value
