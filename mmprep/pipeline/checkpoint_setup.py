"""Before a build starts, other processes export the checkpoint's tokenizer and try its processor."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from mmprep.common.hashing import key_of
from mmprep.common.reporter import Reporter
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import Recipe
from mmprep.dataset.index import write_bytes
from mmprep.dataset.reader import open_folder
from mmprep.errors import BuildError, UsageError
from mmprep.executors.base import Executor, Job, Lost
from mmprep.executors.local import start_module
from mmprep.models.base import Family
from mmprep.models.registry import family_from_settings
from mmprep.pipeline.history import LastBuild
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import ALGORITHMS, Context
from mmprep.text.encoder import TextEncoder
from mmprep.text.export_script import WRITE_FAILED
from mmprep.text.settings import TokenizerInfo, TokenSettings
from mmprep.text.tokenizer import Tokenizer


@contextmanager
def tokenizer_export(context: Context, checkpoint: Checkpoint | None) -> Iterator[Callable[[], TokenizerInfo | None]]:
    """Yield a function that waits for the tokenizer."""
    if checkpoint is None:
        yield lambda: None
        return
    folder = context.folder
    key = key_of(checkpoint.tokenizer_key(), version("transformers"), version("tokenizers"))
    if name := context.cache.files_by_key(Namespace.TOKENIZER).get(key):
        info = msgspec.json.decode(folder.read(name), type=TokenizerInfo)
        if folder.is_intact(info.file):
            context.cache.keep([name])
            yield lambda: info
            return
    with folder.temporary() as result, folder.temporary() as log, open(log, "wb") as stderr:
        process = start_module(
            "mmprep.text.export_script", str(checkpoint.folder), str(result), str(os.getpid()), stderr=stderr
        )
        try:
            yield partial(_finish, context, checkpoint, process, result, log, Namespace.TOKENIZER.prefix(key))
        finally:
            process.kill()
            process.wait()


def _finish(
    context: Context, checkpoint: Checkpoint, process: "subprocess.Popen[bytes]", result: Path, log: Path, prefix: str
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
    exported = msgspec.json.decode(result.read_bytes())
    file = write_bytes(context.folder, "tokenizer/", exported.pop("tokenizer").encode(), ".json")
    info = msgspec.convert(exported | {"file": file}, TokenizerInfo)
    context.cache.keep([write_bytes(context.folder, prefix, msgspec.json.encode(info), ".json")])
    return info


@lru_cache(1)
def text_encoder(location: str, encoded_settings: bytes) -> TextEncoder:
    """Loading a tokenizer takes longer than most jobs, so a worker keeps it."""
    settings = msgspec.msgpack.decode(encoded_settings, type=TokenSettings)
    info = settings.tokenizer
    tokenizer = None if info is None else Tokenizer(open_folder(location).read(info.file).decode(), info)
    return TextEncoder(settings, tokenizer)


_TIMEOUT_SECONDS = 1800


def tried(
    family: Family,
    recipe: Recipe,
    checkpoint: Checkpoint,
    template: str,
    last: LastBuild,
    executor: Executor,
    reporter: Reporter,
) -> tuple[Family, dict[str, dict[str, Any]]]:
    """Return the family as its trial proves it, and what spares the next build that trial."""
    if not family.needs_trial:
        return family, {}
    releases = [version(package) for package in ("transformers", "torch")]
    key = key_of(
        ALGORITHMS["trial"], checkpoint.settings_key(), releases, template, recipe.prompt.enable_thinking
    ).hex()
    if (settings := last.trials.get(key)) is None:
        job = Job(_run_trial, (family, recipe, checkpoint.name, template), timeout_seconds=_TIMEOUT_SECONDS)
        with reporter.progress("Trying the model's processor", None, ""):
            ((_, settings),) = executor.run([job])
        if isinstance(settings, Lost):
            raise BuildError(
                f"The worker that tried {checkpoint.name} was lost ({settings.detail}). If memory is short, free some."
            )
    return family_from_settings(settings).in_folder(str(checkpoint.folder.absolute())), {key: settings}


def _run_trial(family: Any, recipe: Recipe, name: str, template: str) -> dict[str, Any]:
    from mmprep.oracles.trial import trial  # It imports torch, which a build's driver does without.

    try:
        return trial.run(family, recipe, template).stored_settings()
    except UsageError as error:
        raise UsageError(f"{name} is refused: {error}") from None
