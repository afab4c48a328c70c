"""A checkpoint's tokenizer is exported once for each machine, copied into the dataset, and loaded by each worker."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path

import msgspec

from mmprep.common.hashing import checksum, key_of
from mmprep.config.checkpoint import Checkpoint
from mmprep.dataset.index import write_bytes
from mmprep.dataset.reader import open_folder
from mmprep.errors import UsageError
from mmprep.executors.local import start_module
from mmprep.io.copies import LocalCopies, user_cache
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import ALGORITHMS, Context
from mmprep.text.encoder import TextEncoder
from mmprep.text.export_script import WRITE_FAILED
from mmprep.text.settings import TokenizerInfo, TokenSettings
from mmprep.text.tokenizer import Tokenizer

_CHECKSUM_CHARACTERS = 32


def machine_tokenizers() -> LocalCopies:
    """Return what this machine remembers of tokenizers, for the builds of all its folders."""
    return LocalCopies(os.fsencode(user_cache() / "tokenizers"), max_bytes=1 << 30)


@contextmanager
def tokenizer_export(context: Context, checkpoint: Checkpoint | None) -> Iterator[Callable[[], TokenizerInfo | None]]:
    """Yield a function that waits for the tokenizer."""
    if checkpoint is None:
        yield lambda: None
        return
    folder = context.folder
    key = key_of(ALGORITHMS["export"], checkpoint.tokenizer_key(), version("transformers"), version("tokenizers"))
    if name := context.cache.files_by_key(Namespace.TOKENIZER).get(key):
        info = msgspec.json.decode(folder.read(name), type=TokenizerInfo)
        if folder.is_intact(info.file):
            context.cache.keep([name])
            yield lambda: info
            return
    if (exported := _exported_before(key)) is not None:
        yield partial(_put_into_folder, context, key, exported)
        return
    with folder.temporary() as result, folder.temporary() as log, open(log, "wb") as stderr:
        process = start_module(
            "mmprep.text.export_script", str(checkpoint.folder), str(result), str(os.getpid()), stderr=stderr
        )
        try:
            yield partial(_finish, context, checkpoint, process, result, log, key)
        finally:
            process.kill()
            process.wait()


def _exported_before(key: bytes) -> bytes | None:
    """The machine's copy starts with its checksum. A damaged one is passed over."""
    copy = machine_tokenizers().read(key) or b""
    stated, exported = copy[:_CHECKSUM_CHARACTERS], copy[_CHECKSUM_CHARACTERS:]
    return exported if stated == checksum(exported).encode() else None


def _finish(
    context: Context, checkpoint: Checkpoint, process: "subprocess.Popen[bytes]", result: Path, log: Path, key: bytes
) -> TokenizerInfo:
    with context.reporter.progress("Loading the tokenizer", None, ""):
        code = process.wait()
    if code > WRITE_FAILED:
        raise OSError(code - WRITE_FAILED, os.strerror(code - WRITE_FAILED), str(result))
    if code:
        cause = ["it was killed", *log.read_text(errors="replace").strip().splitlines()][-1]
        raise UsageError(
            f"The tokenizer of {checkpoint.name} cannot be loaded ({cause}). "
            "It must load with transformers alone: a checkpoint's own code is never run."
        )
    exported = result.read_bytes()
    machine_tokenizers().keep({key: checksum(exported).encode() + exported})
    return _put_into_folder(context, key, exported)


def _put_into_folder(context: Context, key: bytes, exported: bytes) -> TokenizerInfo:
    fields = msgspec.json.decode(exported)
    file = write_bytes(context.folder, "tokenizer/", fields.pop("tokenizer").encode(), ".json")
    info = msgspec.convert(fields | {"file": file}, TokenizerInfo)
    prefix = Namespace.TOKENIZER.prefix(key)
    context.cache.keep([write_bytes(context.folder, prefix, msgspec.json.encode(info), ".json")])
    return info


@lru_cache(1)
def text_encoder(location: str, encoded_settings: bytes) -> TextEncoder:
    """Loading a tokenizer takes longer than most jobs, so a worker keeps it."""
    settings = msgspec.msgpack.decode(encoded_settings, type=TokenSettings)
    if (info := settings.tokenizer) is None:
        return TextEncoder(settings, None)
    definition = open_folder(location).read(info.file).decode()
    return TextEncoder(settings, Tokenizer(definition, info, may_be_fast=settings.fast_tokenizer is not None))
