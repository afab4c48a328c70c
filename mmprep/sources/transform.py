"""The user's own function, which `--transform` names, makes any number of rows of each row."""

import copy
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, SOURCE_SUFFIXES, ExtensionFileLoader, FileFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from msgspec import Struct

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.common.hashing import checksum
from mmprep.errors import RowError, UsageError
from mmprep.io.locations import path_bytes, path_text, storable
from mmprep.io.secrets import redacted
from mmprep.rows.records import Record, as_written, record_like

MOST_OUTPUTS = 100_000
_TURN_KEYS = (("role", "content"), ("from", "value"))
_STDLIB = os.path.dirname(os.__file__)


class Transform(Struct, frozen=True):
    """The file is read once, by the driver. Every worker then runs the same code."""

    path: bytes  # absolute, as `path_bytes` gives it
    function: str
    code: bytes
    flag: str = "--transform"  # by which the user has named it

    def __call__(self, *arguments: Any) -> Any:
        return self.loaded()(*arguments)

    def loaded(self) -> Callable[..., Any]:
        """Run the file, once in each process, and return its function."""
        return _loaded(self)

    @property
    def name(self) -> str:
        return f"{storable(path_text(self.path))}:{self.function}"


def read_transform(name: str, flag: str = "--transform") -> Transform:
    """Return the transform that FILE.py:FUNCTION names. None of its code runs yet."""
    path, _, function = name.rpartition(":")
    if not path or not function.isidentifier():
        raise UsageError(f"{flag} {name}: write FILE.py:FUNCTION, as in {flag} convert.py:my_function.")
    try:
        return Transform(path_bytes(os.path.abspath(path)), function, Path(path).read_bytes(), flag)
    except OSError as error:
        raise UsageError(f"{flag} {name}: {path} cannot be read ({error.strerror}). Check the path.") from error


def transformed(record: Record, transform: Transform) -> list[Record]:
    """Return the rows that the function makes of a record, or raise `RowError`."""
    function = _loaded(transform)
    row = copy.deepcopy(
        as_written(record)
    )  # The function may change it. Bytes are not copied, so keep their addresses.
    try:
        with redirect_stdout(sys.stderr):  # stdout belongs to --json.
            return [record_like(record, _plain(output)) for output in _outputs(function(row))]
    except RowError:
        raise
    except (Exception, SystemExit) as error:
        message = f"{transform.function} raised {_described(error, transform)}. Fix it, or return None for such a row."
        raise RowError(Reason.TRANSFORM_ERROR, message) from None


@cache
def _loaded(transform: Transform) -> Callable[..., Any]:
    path = path_text(transform.path)
    module = ModuleType(f"mmprep_transform_{checksum(transform.code)}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    _allow_imports_from(os.path.dirname(path))
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(transform.code, path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        cause = f"loading the file raised {_described(error, transform)}"
        raise UsageError(f"{transform.flag}: {cause}. Fix it.") from None
    function = getattr(module, transform.function, None)
    if not callable(function):
        cause = f"{storable(path)} has no function named {transform.function}"
        raise UsageError(f"{transform.flag}: {cause}. Check the name.")
    return function


class _SourceLoader(SourceFileLoader):
    """Python's cached bytecode misses an edit that keeps a module's size and its time in whole seconds."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def _allow_imports_from(folder: str) -> None:
    """Let the transform import the modules beside it and below it, as their source is now."""
    loaders = (ExtensionFileLoader, EXTENSION_SUFFIXES), (_SourceLoader, SOURCE_SUFFIXES)

    def finder_for(path: str) -> FileFinder:
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts) or path.startswith(_STDLIB)
        if is_installed or not Path(path).is_relative_to(folder) or not os.path.isdir(path):
            raise ImportError(path)  # Python's own finder takes it.
        return FileFinder(path, *loaders)

    sys.path_hooks.insert(0, finder_for)
    sys.path_importer_cache.pop(folder, None)
    sys.path.append(folder)


def _described(error: BaseException, transform: Transform) -> str:
    """Return an exception, with the last line of the user's file that it passed through."""
    path = path_text(transform.path)
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == path]
    place = f" at {os.path.basename(path)}:{lines[-1]}" if lines else ""
    return storable(f"{type(error).__name__}{place}: {redacted(str(error))[:300]}")


def _outputs(result: Any) -> Iterator[Mapping[str, Any]]:
    is_several = isinstance(result, list | tuple | Iterator) and not _is_conversation(result)
    for number, output in enumerate(result if is_several else [result]):
        if number == MOST_OUTPUTS:
            raise RowError(Reason.TRANSFORM_ERROR, f"the transform makes over {MOST_OUTPUTS:,} rows of it. Make fewer.")
        if isinstance(output, Mapping):
            yield output
        elif _is_conversation(output):
            yield {"messages": output}
        elif output is not None:
            cause = f"the transform gave {type(output).__name__} where a row belongs"
            raise RowError(Reason.TRANSFORM_ERROR, f"{cause}. Return a dict, a list of dicts, or None.")


def _is_conversation(value: Any) -> bool:
    """Tell a list of turns, which is one row, from a list of rows."""

    def is_turn(item: Any) -> bool:
        return isinstance(item, Mapping) and any(speaker in item and text in item for speaker, text in _TURN_KEYS)

    return isinstance(value, list | tuple) and bool(value) and is_turn(value[0])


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
    if not json_values.can_keep(value):
        cause = f"the transform's row holds a value of the type {type(value).__name__}"
        raise RowError(Reason.TRANSFORM_ERROR, f"{cause}. Give JSON's types, and media as a path or as a file's bytes.")
    return value
