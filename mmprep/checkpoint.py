"""A checkpoint's settings, read from its JSON files. Importing transformers for them would cost seconds."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mmprep.errors import UsageError
from mmprep.hashing import checksum, key_of

_TOKENIZER_FILES = (
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
_SETTINGS_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path

    def json(self, file_name: str) -> dict[str, Any]:
        """Return a JSON file's settings without its nulls; none if the file is absent."""
        path = self.folder / file_name
        if not path.is_file():
            return {}
        try:
            return {key: value for key, value in json.loads(path.read_bytes()).items() if value is not None}
        except (ValueError, AttributeError) as error:
            raise UsageError(f"{path} is not a JSON object ({error}). Download or save the model again.") from error

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.json("config.json")

    def processor_settings(self, part: str) -> dict[str, Any]:
        """Return the settings of `image_processor`, `video_processor` or `feature_extractor`, from either layout."""
        nested = self.json("processor_config.json").get(part)
        own_file = self.json("video_preprocessor_config.json") if part == "video_processor" else None
        settings = nested or own_file or self.json("preprocessor_config.json")
        if not settings:
            raise UsageError(
                f"{self.name} has neither processor_config.json nor preprocessor_config.json. "
                "Save the processor beside the model: processor.save_pretrained(folder)."
            )
        return {key: value for key, value in settings.items() if value is not None}

    def chat_template(self, *, of_tokenizer: bool = True) -> str | None:
        """Return the template that transformers' processor would use, or failing that the tokenizer's."""
        found = self.json("processor_config.json").get("chat_template")
        found = found or self.json("chat_template.json").get("chat_template")
        if not found and (self.folder / "chat_template.jinja").is_file():
            return (self.folder / "chat_template.jinja").read_text(encoding="utf-8")
        if of_tokenizer:
            found = found or self.json("tokenizer_config.json").get("chat_template")
        if isinstance(found, dict):
            return found.get("default")
        if isinstance(found, list):
            return next((entry["template"] for entry in found if entry["name"] == "default"), None)
        return found

    def tokenizer_key(self) -> bytes:
        """Return a hash of everything that decides how transformers builds this checkpoint's tokenizer."""
        files = [path for name in _TOKENIZER_FILES if (path := self.folder / name).is_file()]
        return key_of(self.config.get("model_type"), [(path.name, checksum(path.read_bytes())) for path in files])


def find_checkpoint(name: str, *, known_folder: str | None = None) -> Checkpoint:
    """Return the folder `name`, or the hub model's small files.

    `known_folder` is where an earlier build found this hub model. While the hub's cache still points there, the
    network is left alone.
    """
    if Path(name).is_dir():
        return Checkpoint(name, Path(name))
    if os.path.isabs(name) or name.startswith("."):
        raise UsageError(f"The model folder {name} does not exist. Give a folder or a hub id with --model.")
    if known_folder is not None:
        snapshot = Path(known_folder)
        head = snapshot.parent.parent / "refs" / "main"
        if any(snapshot.glob("*config.json")) and head.is_file() and head.read_text().strip() == snapshot.name:
            return Checkpoint(name, snapshot)
    return Checkpoint(name, _download(name))


@contextmanager
def _quiet_hub() -> Iterator[None]:
    """Keep the hub's client from printing, and then give its settings back to the program that called the build."""
    from huggingface_hub import utils

    verbosity, had_bars = utils.logging.get_logger().level, not utils.are_progress_bars_disabled()
    utils.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):  # It warns where the environment has decided on bars.
        utils.disable_progress_bars()
        try:
            yield
        finally:
            utils.logging.set_verbosity(verbosity)
            if had_bars:
                utils.enable_progress_bars()


@_quiet_hub()
def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [*_TOKENIZER_FILES, *_SETTINGS_FILES]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The hub's client lets the errors of its HTTP library through.
        try:
            return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        except (OSError, ValueError):
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise UsageError(
                f"The model {name!r} is not a folder, and could not be fetched from the hub ({cause}). "
                "Check the name, log in if the model is gated, or give its folder with --model."
            ) from error
