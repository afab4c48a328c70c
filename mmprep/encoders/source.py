"""An encoder's files lie in a folder or on the hub. The driver reads its settings, and only a worker its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mmprep.common.hashing import file_checksum, key_of
from mmprep.config.checkpoint import PIPELINE_FILE, Checkpoint, download, find_checkpoint
from mmprep.config.recipe import EncodeSettings
from mmprep.errors import UsageError

# Weights in other formats are pickles, and are never read.
_SUFFIXES = (".json", ".safetensors", ".model", ".txt")
_VARIANTS = ("*.fp16*", "*.bf16*", "*.non_ema*")
_PARTS_OF_A_PIPELINE = {"video": ("vae",), "text": ("text_encoder", "tokenizer")}


@dataclass(frozen=True)
class EncoderSource:
    role: str  # its key under [encode]: "audio", "video" or "text"
    name: str  # a folder, or a repository on the hub
    commit: str | None  # set for a repository
    parts: tuple[str, ...]  # the subfolders that hold it, if the whole is a pipeline of diffusers
    settings: EncodeSettings  # only those that concern it
    signature: bytes  # changes with a folder's files

    @property
    def kind(self) -> str:
        """Its name in the registry."""
        return f"{self.role} of a pipeline" if self.parts else self.role

    def folder(self) -> Path:
        """Return the folder with its weights, which are fetched if need be."""
        if self.commit is None:
            return Path(self.name)
        prefixes = [f"{part}/" for part in self.parts] or [""]
        patterns = [PIPELINE_FILE, *(f"{prefix}*{suffix}" for prefix in prefixes for suffix in _SUFFIXES)]
        return download(self.name, self.commit, patterns, ignored=[*_VARIANTS, "*/*/*" if self.parts else "*/*"])

    def content_key(self, folder: Path) -> str:
        """Return a hash of all that decides its results, but for the device."""
        checksums = []
        for path in _files(folder, self.parts):
            with open(path, "rb") as file:
                checksums.append((str(path.relative_to(folder)), file_checksum(file)))
        pipeline = Checkpoint(self.name, folder).json(PIPELINE_FILE).get("_class_name") if self.role == "text" else None
        return key_of(checksums, pipeline, self.settings.codebooks, self.settings.peak, self.settings.dtype).hex()


def _files(folder: Path, parts: tuple[str, ...]) -> list[Path]:
    paths = (path for part in parts or ("",) for path in (folder / part).glob("*") if path.suffix in _SUFFIXES)
    return sorted(path for path in paths if path.is_file() and not any(map(path.match, _VARIANTS)))


def find_source(
    role: str, settings: EncodeSettings, pinned: Mapping[str, str], known_folders: Mapping[str, str]
) -> tuple[EncoderSource, dict[str, str]]:
    """Return the encoder that the recipe names for a role, and its folder in the hub's cache if it has one."""
    written = getattr(settings, role)
    name, _, revision = (written, "", "") if Path(written).is_dir() else written.partition("@")
    try:
        known = {name: known_folders[written]} if written in known_folders else {}
        checkpoint = find_checkpoint(name, revision=pinned.get(written) or revision or None, known_folders=known)
    except UsageError as error:
        cause = str(error).partition(" A build takes another revision")[0].replace(" with --model", "")
        raise UsageError(f"encode.{role}: {cause}") from error
    components = checkpoint.json(PIPELINE_FILE)
    parts = tuple(
        part
        for part, value in components.items()
        if part.startswith(_PARTS_OF_A_PIPELINE.get(role, ())) and isinstance(value, list) and all(value)
    )
    if components and not parts:
        raise UsageError(f"encode.{role}: the pipeline {name} has no such encoder. Name one that has, or the encoder.")
    commit = checkpoint.commits.get(name)
    states = [] if commit else [(str(path), path.stat()) for path in _files(checkpoint.folder, parts)]
    signature = key_of([(path, about.st_size, about.st_mtime_ns, about.st_ctime_ns) for path, about in states])
    own = EncodeSettings(codebooks=settings.codebooks, peak=settings.peak, dtype=settings.dtype, device=settings.device)
    source = EncoderSource(role, name, commit, parts, own, signature)
    return source, {written: checkpoint.snapshots[name]} if commit else {}
