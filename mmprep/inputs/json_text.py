"""The inputs for JSON and for JSONL share this: they only find where each row's text begins and ends."""

import io
import json
from abc import abstractmethod
from collections.abc import Iterator
from typing import IO

from mmprep.hashing import checksum, key_of
from mmprep.inputs.base import SLICE_BYTES, Input, OpenManifest, Slice
from mmprep.inputs.records import TextRecord

BLOCK_CHARACTERS = 1 << 20


def opening_text(manifest: OpenManifest) -> str:
    """Return the text that the manifest starts with, after any white space."""
    return manifest.head.decode(json.detect_encoding(manifest.head), "ignore").lstrip()


class JsonText(Input):
    """A slice carries its rows' text, since a gzipped file or a JSON array cannot be entered in the middle."""

    @abstractmethod
    def row_texts(self, text: IO[str], location: str) -> Iterator[tuple[int, str]]:
        """Yield each row's line and its text."""

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        encoding = json.detect_encoding(manifest.head)
        # Bytes that are not text become lone surrogates, which reject their own row only.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        lines: list[int] = []
        texts: list[str] = []
        size = 0
        for line, text in self.row_texts(io.TextIOWrapper(manifest.stream, encoding, errors), manifest.location):
            lines.append(line)
            texts.append(text)
            size += len(text)
            if len(lines) == max_rows or size > SLICE_BYTES:
                yield _slice(lines, texts, size)
                lines, texts, size = [], [], 0
        if lines:
            yield _slice(lines, texts, size)

    def read(self, content: tuple[list[int], list[str]]) -> Iterator[TextRecord]:
        return map(TextRecord, *content)


def _slice(lines: list[int], texts: list[str], size: int) -> Slice:
    stamp = key_of(lines, checksum("\n".join(texts).encode(errors="surrogatepass")))
    return Slice(len(lines), size, stamp, (lines, texts))
