"""Manifest files → raw rows, streamed. Each row is its number and its JSON text."""

import codecs
import glob
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import xxhash

from mmprep import jsonvalues, locations
from mmprep.errors import MmprepError, UsageError

MAX_ROW_CHARACTERS = 256 << 20
TOO_LONG = ""  # stands in for the text of a row that is over the limit

_SUFFIXES = tuple(f".{form}{packed}" for form in ("jsonl", "ndjson", "json", "parquet") for packed in ("", ".gz"))
_NOT_MANIFESTS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_BLOCK = 1 << 20
_SPACE = re.compile(r"[ \t\r\n]*")


def find_manifests(names: Sequence[str]) -> list[str]:
    """Expand folders and globs. A file that is named twice is read once."""
    paths: list[str] = []
    for name in map(locations.checked_argument, names):
        is_folder, found = _local_matches(name) if locations.is_local(name) else _remote_matches(name)
        if is_folder:
            found = [path for path in found if _is_manifest(os.path.basename(path))]
        if not found and is_folder:
            raise UsageError(f"The folder {name} holds no .jsonl, .json or .parquet file. Name the manifest itself.")
        if not found:
            raise UsageError(f"There is no manifest at {name}. Check the path.")
        paths += sorted(found)
    return list({locations.absolute(path): path for path in paths}.values())


def _is_manifest(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not name.startswith(".") and name not in _NOT_MANIFESTS


def _local_matches(name: str) -> tuple[bool, list[str]]:
    if os.path.isdir(name):
        return True, [os.path.join(name, entry) for entry in os.listdir(name)]
    return False, [name] if os.path.exists(name) else glob.glob(name, recursive=True)


def _remote_matches(name: str) -> tuple[bool, list[str]]:
    if (scheme := locations.scheme_of(name)) in locations.HTTP:
        raise UsageError(f"{locations.redacted(name)}: a manifest is not read over http(s). Download it first.")
    storage = locations.filesystem(name)
    with locations.storage_errors(name):
        try:
            if storage.info(name)["type"] == "file":
                return False, [name]
            return True, [f"{scheme}://{path}" for path in storage.ls(name, detail=False)]
        except FileNotFoundError:
            return False, [f"{scheme}://{path}" for path in storage.glob(name)]


def read_rows(path: str) -> Iterator[tuple[int, str]]:
    try:
        file: Any
        with locations.open_location(path) as file:
            stream: Any = io.BufferedReader(gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
            head = stream.peek(4096)
            if head.startswith(b"PAR1"):
                yield from _parquet_rows(stream)
                return
            encoding = _encoding(head)
            # Bytes that are not text become lone surrogates, which reject their own row only.
            errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
            text = io.TextIOWrapper(stream, encoding, errors)
            start = head.decode(encoding, "ignore").lstrip()
            if path.lower().removesuffix(".gz").endswith((".csv", ".tsv")) and not start.startswith(("{", "[")):
                raise UsageError(f"{path}: CSV is not read. Save its rows as JSONL or Parquet.")
            if _is_array(start) or re.match(r"\{\s*\n\s+\"", start):
                yield from _JsonValues(text, path).rows()
            else:
                yield from _lines(text)
    except (OSError, EOFError, zlib.error, UnicodeError, pa.ArrowException) as error:
        raise MmprepError(f"{path} cannot be read to its end: {error}. Write or copy the manifest again.") from error


def row_hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace"))


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return {b"\0{": "utf-16-be", b"\0[": "utf-16-be", b"{\0": "utf-16-le", b"[\0": "utf-16-le"}.get(
        head[:2], "utf-8-sig"
    )


def _is_array(start: str) -> bool:
    """Tell a JSON array from a JSONL file whose first line is, by mistake, a list or a line of a log."""
    first, _, rest = start.partition("\n")
    is_closed = first.rstrip().endswith("]") or ("]" in first and "{" not in first)
    return start.startswith("[") and not (is_closed and rest.lstrip().startswith(("{", "[")))


def _lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            while line and not line.endswith("\n"):
                line = text.readline(_BLOCK)
            yield number, TOO_LONG
        elif row := line.strip(" \t\r\n\ufeff\x1a"):  # Joined files have a BOM in the middle.
            yield number, row


def _parquet_rows(stream: IO[bytes]) -> Iterator[tuple[int, str]]:
    import pyarrow.parquet as pq

    number = 0
    for batch in pq.ParquetFile(stream, buffer_size=_BLOCK, pre_buffer=False).iter_batches(batch_size=128):
        try:
            rows = batch.to_pylist()
        except (ValueError, OverflowError):
            rows = list(map(_python_value, batch.to_struct_array()))
        for row in rows:
            number += 1
            yield number, jsonvalues.dumps({key: value for key, value in row.items() if value is not None})


def _python_value(scalar: pa.Scalar) -> Any:
    """A time that Python's types cannot hold, such as one in nanoseconds, becomes its text."""
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        if isinstance(scalar, pa.StructScalar):
            return {key: _python_value(value) for key, value in scalar.items()}
        if isinstance(scalar, pa.ListScalar):
            return list(map(_python_value, scalar.values))
        return scalar.cast(pa.string()).as_py()


class _JsonValues:
    """The elements of a JSON array, or indented objects one after another.

    The standard library's scanner runs over a sliding window. Unlike a streaming parser it takes the NaN that
    Python writes, and gives each row's text as it stands.
    """

    def __init__(self, text: IO[str], path: str) -> None:
        self._text, self._path = text, path
        self._window, self._at, self._lines_before, self._number = "", 0, 0, 0
        self._scan = json.JSONDecoder().raw_decode

    def rows(self) -> Iterator[tuple[int, str]]:
        while mark := self._peek():
            if mark != "[":
                yield self._value()
                continue
            self._at += 1
            while self._peek() != "]":
                yield self._value()
                if self._peek() == ",":
                    self._at += 1
                elif self._peek() != "]":
                    raise self._broken("a comma or the closing ] is missing", self._at)
            self._at += 1

    def _more(self) -> bool:
        block = self._text.read(max(_BLOCK, len(self._window) - self._at))
        if block:
            self._lines_before += self._window.count("\n", 0, self._at)
            self._window, self._at = self._window[self._at :] + block, 0
        return bool(block)

    def _peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._window, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._more():
                return self._window[self._at : self._at + 1]

    def _value(self) -> tuple[int, str]:
        while True:
            try:
                _, end = self._scan(self._window, self._at)
                if end < len(self._window) or not self._more():
                    break
            except json.JSONDecodeError as error:
                ran_out = error.pos > len(self._window) - 16 or error.msg.startswith("Unterminated string")
                if len(self._window) - self._at > MAX_ROW_CHARACTERS:
                    raise self._broken(f"a row is over {MAX_ROW_CHARACTERS >> 20} MiB", self._at) from error
                if not (ran_out and self._more()):
                    raise self._broken("the file ends early" if ran_out else error.msg, error.pos) from error
            except (RecursionError, ValueError) as error:
                raise self._broken("a row is nested too deeply, or a number is too long", self._at) from error
        row, self._at = self._window[self._at : end], end
        self._number += 1
        return self._number, row

    def _broken(self, cause: str, position: int) -> MmprepError:
        line = self._lines_before + self._window.count("\n", 0, position) + 1
        return MmprepError(
            f"{self._path}:{line}: not valid JSON after row {self._number:,} ({cause}). Mend the file there: "
            "in a JSON array the rows after a fault cannot be found. In JSONL a fault costs only its line."
        )
