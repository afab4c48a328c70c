"""Getting a checkpoint's tokenizer into the dataset's folder, in the background while media is decoded."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

import msgspec

from mmprep.checkpoint import Checkpoint
from mmprep.errors import UsageError
from mmprep.executors.local import start_module
from mmprep.hashing import key_of
from mmprep.stages.context import Build
from mmprep.stages.export_script import WRITE_FAILED
from mmprep.store.cache import Memo
from mmprep.store.tables import is_intact, write_bytes
from mmprep.text.tokenizer import TokenizerInfo


@contextmanager
def tokenizer_export(build: Build, checkpoint: Checkpoint | None) -> Iterator[Callable[[], TokenizerInfo | None]]:
    """Yield a function that waits for the tokenizer."""
    if checkpoint is None:
        yield lambda: None
        return
    folder, memo = build.folder, Memo(build.folder, "tokenizer")
    key = key_of(checkpoint.tokenizer_key(), version("transformers"), version("tokenizers"))
    if name := memo.get(key):
        info = msgspec.json.decode(folder.read(name), type=TokenizerInfo)
        if is_intact(folder, info.file):
            build.used.add(name)
            yield lambda: info
            return
    with folder.temporary() as result, folder.temporary() as log, open(log, "wb") as stderr:
        process = start_module(
            "mmprep.stages.export_script", str(checkpoint.folder), str(result), str(os.getpid()), stderr=stderr
        )
        try:
            yield partial(_finish, build, checkpoint, process, result, log, memo.prefix(key))
        finally:
            process.kill()
            process.wait()


def _finish(
    build: Build, checkpoint: Checkpoint, process: "subprocess.Popen[bytes]", result: Path, log: Path, prefix: str
) -> TokenizerInfo:
    with build.reporter.progress("Loading the tokenizer", None, ""):
        code = process.wait()
    if code > WRITE_FAILED:
        raise OSError(code - WRITE_FAILED, os.strerror(code - WRITE_FAILED), str(result))
    if code:
        cause = ["it was killed", *log.read_text(errors="replace").strip().splitlines()][-1]
        raise UsageError(
            f"The tokenizer of {checkpoint.name} cannot be loaded ({cause}). "
            "It must load with transformers alone: a checkpoint's own code is never run."
        )
    exported = msgspec.json.decode(result.read_bytes())
    file = write_bytes(build.folder, "tokenizer/", exported.pop("tokenizer").encode(), ".json")
    info = msgspec.convert(exported | {"file": file}, TokenizerInfo)
    build.used.add(write_bytes(build.folder, prefix, msgspec.json.encode(info), ".json"))
    return info
