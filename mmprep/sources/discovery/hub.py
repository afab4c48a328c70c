"""A name on the Hugging Face hub is tied to one commit, so that all the files of a build are of the same state."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from mmprep.errors import UsageError
from mmprep.io import locations

PREFIX = "hf://datasets/"
# A revision ends at the next slash, but for the hub's own references, such as refs/convert/parquet and refs/pr/3.
_NAME = re.compile(r"(?P<id>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<path>.*))?")
_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class HubName:
    dataset: str  # its id
    commit: str
    path: str  # within the dataset: nothing, a config, a folder, a file or a glob
    is_pinned: bool  # whether the commit is that of an earlier build

    @property
    def root(self) -> str:
        return f"{PREFIX}{self.dataset}@{self.commit}"


def resolve(name: str, pinned_revision: str | None) -> HubName:
    """Return the name at its commit. A pinned commit is used unless the name asks for a revision."""
    parts = _NAME.fullmatch(name.removeprefix(PREFIX))
    if parts is None:
        raise UsageError(f"{name} is not a dataset's name. Write {PREFIX}OWNER/NAME, and @REVISION if you want one.")
    dataset, path = parts["id"], (parts["path"] or "").strip("/")
    if parts["revision"] is None and pinned_revision is not None:
        return HubName(dataset, pinned_revision, path, is_pinned=True)
    revision = unquote(parts["revision"] or "main")
    commit = revision if _COMMIT.fullmatch(revision) else _commit_of(dataset, revision)
    return HubName(dataset, commit, path, is_pinned=False)


def at_commit(location: str) -> str:
    """Return a media root. One on the hub is tied to its commit, so that its files need not be asked after again."""
    if not location.startswith(PREFIX):
        return location
    name = resolve(location, None)
    return f"{name.root}/{name.path}".rstrip("/")


def _commit_of(dataset: str, revision: str) -> str:
    from huggingface_hub import HfApi, constants

    from mmprep.io.hub_files import patiently

    try:
        with locations.storage_errors(PREFIX + dataset):
            about = patiently(
                lambda: HfApi().dataset_info(
                    dataset, revision=revision, expand=["sha"], timeout=constants.HF_HUB_ETAG_TIMEOUT
                )
            )
    except OSError as error:
        raise UsageError(
            f"Revision {revision!r} of the dataset {dataset!r} could not be fetched from the hub ({error.strerror}). "
            "Check the name, log in if the dataset is gated or private, or download it and give its folder."
        ) from None
    return str(about.sha)
