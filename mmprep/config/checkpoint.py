"""A checkpoint's settings, read from its JSON files. Importing transformers for them would cost seconds."""

import json
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from mmprep.common.hashing import checksum, key_of
from mmprep.errors import UsageError, first_line

TOKENIZER_FILES = (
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
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_ADAPTER_FILE = "adapter_config.json"
PIPELINE_FILE = "model_index.json"  # It lists the parts of a pipeline of diffusers.
# The parts of a processor, and the file of each where it is not nested in processor_config.json.
PROCESSOR_PARTS = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    snapshots: dict[str, str] = field(default_factory=dict)  # each hub repository that it came from → its cached folder
    base: str | None = None  # the model that it is an adapter of

    @property
    def commits(self) -> dict[str, str]:
        """The commit of each hub repository that it came from. The hub's cache names its folders by them."""
        return {key: Path(folder).name for key, folder in self.snapshots.items()}

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in _VOCABULARY_FILES)

    @property
    def has_processor(self) -> bool:
        is_nested = not PROCESSOR_PARTS.keys().isdisjoint(self.json("processor_config.json"))
        return is_nested or (self.folder / "preprocessor_config.json").is_file()

    @property
    def is_adapter(self) -> bool:
        """Whether it needs a base model. An adapter that was saved with all of a model's settings does not."""
        if not (self.folder / _ADAPTER_FILE).is_file():
            return False
        return not ("model_type" in self.config and self.has_tokenizer and self.has_processor)

    def copy_files(self, names: Iterable[str], folder: Path) -> None:
        """Copy those of these files that it has into `folder`."""
        for name in names:
            if (self.folder / name).is_file():
                shutil.copyfile(self.folder / name, folder / name)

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

    def settings_key(self) -> bytes:
        """Return a hash of all the files that transformers makes its config and its processor of."""
        files = [path for name in _SETTINGS_FILES if (path := self.folder / name).is_file()]
        return key_of(self.tokenizer_key(), [(path.name, checksum(path.read_bytes())) for path in files])

    def tokenizer_key(self) -> bytes:
        """Return a hash of everything that decides how transformers builds this checkpoint's tokenizer."""
        files = [path for name in TOKENIZER_FILES if (path := self.folder / name).is_file()]
        return key_of(self.config.get("model_type"), [(path.name, checksum(path.read_bytes())) for path in files])


def find_checkpoint(
    name: str,
    *,
    revision: str | None = None,
    pinned: Mapping[str, str] | None = None,
    known_folders: Mapping[str, str] | None = None,
) -> Checkpoint:
    """Return the folder `name`, or the hub model's small files. An adapter is joined with its base model.

    `pinned` and `known_folders` are an earlier build's `commits` and `snapshots`. A pinned commit is used unless
    `revision` asks for another, and while the hub's cache still has it, the network is left alone.
    """
    if revision is not None and Path(name).is_dir():
        raise UsageError(
            f"--revision is for a model on the hub, and {name} is a folder. Remove it. "
            f'An adapter gives the revision of its base model as "revision" in {_ADAPTER_FILE}.'
        )
    pinned, known_folders = pinned or {}, known_folders or {}
    chain = [_find_files(name, name, revision or pinned.get(name), known_folders)]
    while chain[-1].is_adapter:
        base = _find_base(chain[-1], pinned, known_folders)
        if any(base.folder.samefile(earlier.folder) for earlier in chain):
            names = " → ".join(each.name for each in (*chain, base))
            raise UsageError(
                f"These adapters name each other as their base: {names}. "
                f'Set "base_model_name_or_path" in {_ADAPTER_FILE} to a whole model.'
            )
        chain.append(base)
    checkpoint = chain.pop()
    for adapter in reversed(chain):
        checkpoint = _joined(adapter, checkpoint)
    return checkpoint


def _find_files(name: str, key: str, revision: str | None, known_folders: Mapping[str, str]) -> Checkpoint:
    """Return one folder or hub repository as it stands. `key` is what its commit is recorded under."""
    if Path(name).is_dir():
        return Checkpoint(name, Path(name))
    if os.path.isabs(name) or name.startswith("."):
        raise UsageError(f"The model folder {name} does not exist. Give a folder or a hub id with --model.")
    if key in known_folders and _is_still_right(Path(known_folders[key]), revision):
        return Checkpoint(name, Path(known_folders[key]), {key: known_folders[key]})
    snapshot = download(name, revision, [*TOKENIZER_FILES, *_SETTINGS_FILES, _ADAPTER_FILE, PIPELINE_FILE])
    return Checkpoint(name, snapshot, {key: str(snapshot)})


def _is_still_right(snapshot: Path, revision: str | None) -> bool:
    """Return whether a folder of the hub's cache is that of `revision`. Only the hub knows where a branch is now."""
    head = snapshot.parent.parent / "refs" / "main"
    if revision is None and head.is_file():
        revision = head.read_text().strip()
    return revision == snapshot.name and (any(snapshot.glob("*config.json")) or (snapshot / PIPELINE_FILE).is_file())


def _find_base(adapter: Checkpoint, pinned: Mapping[str, str], known_folders: Mapping[str, str]) -> Checkpoint:
    settings = adapter.json(_ADAPTER_FILE)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    fix = f'Set "base_model_name_or_path" in its {_ADAPTER_FILE}, or give the base model with --model.'
    if not name or not isinstance(name, str):
        raise UsageError(f"{adapter.name} is an adapter that names no base model. {fix}")
    if not Path(name).is_dir() and (adapter.folder / name).is_dir():  # peft looks only in the working directory.
        name = os.path.normpath(adapter.folder.resolve() / name)
    key = (
        f"{name}@{revision}" if revision else name
    )  # An adapter that names another revision does not take the pinned one.
    try:
        return _find_files(name, key, pinned.get(key) or (str(revision) if revision else None), known_folders)
    except UsageError as error:
        cause = f" ({first_line(error.__cause__)})" if error.__cause__ else ""
        raise UsageError(f"{adapter.name} is an adapter of {key}, which cannot be found{cause}. {fix}") from error


def _joined(adapter: Checkpoint, base: Checkpoint) -> Checkpoint:
    """Return the base model with the tokenizer, the processor and the template that were saved with the adapter.

    They are put together in a temporary folder, which transformers can load, and which lasts as long as the result.
    """
    folder = Path(tempfile.mkdtemp(prefix="mmprep-adapter-"))
    joined = Checkpoint(adapter.name, folder, adapter.snapshots | base.snapshots, base.base or base.name)
    weakref.finalize(joined, shutil.rmtree, folder, ignore_errors=True)

    (adapter if adapter.has_tokenizer else base).copy_files(TOKENIZER_FILES, folder)
    for source in (base, adapter):
        source.copy_files([name for name in _SETTINGS_FILES if not name.startswith("chat_template")], folder)
    inherited = base.json("processor_config.json")
    if adapter.has_processor:  # The base model's settings would be found first if they stayed nested here.
        inherited = {key: value for key, value in inherited.items() if key not in PROCESSOR_PARTS}
    if processor := inherited | adapter.json("processor_config.json"):
        processor.pop("chat_template", None)
        (folder / "processor_config.json").write_text(json.dumps(processor), encoding="utf-8")

    template = adapter.chat_template(of_tokenizer=False) or base.chat_template(of_tokenizer=False)
    if template := template or (None if joined.chat_template() else base.chat_template()):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return joined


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
def download(name: str, revision: str | None, patterns: list[str], *, ignored: list[str] | None = None) -> Path:
    from huggingface_hub import snapshot_download

    fetch = partial(snapshot_download, name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored)
    try:
        return Path(fetch())
    except Exception as error:  # The hub's client lets the errors of its HTTP library through.
        try:
            return Path(fetch(local_files_only=True))
        except (OSError, ValueError):
            fix = "Check the name, log in if the model is gated, or give its folder with --model."
            if revision is not None:
                raise UsageError(
                    f"Revision {revision!r} of {name!r} could not be fetched from the hub ({first_line(error)}). "
                    f"{fix} A build takes another revision with --revision, such as main."
                ) from error
            raise UsageError(
                f"The model {name!r} is not a folder, and could not be fetched from the hub ({first_line(error)}). "
                f"{fix}"
            ) from error
