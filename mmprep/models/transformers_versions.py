"""What a model takes changes between versions of transformers. A family states that, and these types act on it.

The version is read from the package's metadata, since neither a build nor the loader may import transformers.
"""

import re
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from mmprep.errors import DatasetError, UsageError

Release = tuple[int, int]  # major and minor


@cache
def installed_release() -> Release | None:
    """Return the installed version of transformers, or None if there is none."""
    try:
        major, minor = re.findall(r"\d+", metadata.version("transformers"))[:2]
    except metadata.PackageNotFoundError:
        return None
    return int(major), int(minor)


def generate_takes_positions() -> bool:
    """Before 5.2, `generate` does not extend the positions that it is given, so every new token gets the last one."""
    release = installed_release()
    return release is None or release >= (5, 2)


@dataclass(frozen=True, kw_only=True)
class Unwanted:
    """The model fails on these arguments, and does without them, from one release up to but not in another."""

    keys: tuple[str, ...]
    since: Release = (0, 0)
    before: Release = (sys.maxsize, 0)


@dataclass(frozen=True, kw_only=True)
class TransformersSupport:
    """This says which releases have a family's model, and how they differ. With none installed, nothing applies."""

    model_since: Release = (0, 0)
    packs_since: Release = (0, 0)  # Before it, packed samples can see each other, and nothing is raised.
    batches_since: Release = (0, 0)  # Before it, even padded samples may.
    unwanted: tuple[Unwanted, ...] = ()

    def unwanted_keys(self) -> set[str]:
        """Return the arguments to leave out of a batch."""
        release = installed_release()
        return {key for each in self.unwanted if release and each.since <= release < each.before for key in each.keys}

    def require_model(self, title: str) -> None:
        """Raise `UsageError` if the installed transformers lacks the model."""
        if (release := installed_release()) and release < self.model_since:
            raise UsageError(
                f"transformers {_spelled(release)} is installed, and has no {title}. "
                f'Run `pip install "transformers>={_spelled(self.model_since)}"`.'
            )

    def require_batches(self, title: str) -> None:
        """Raise `DatasetError` if the installed transformers may let the samples of any batch affect each other."""
        if (release := installed_release()) and release < self.batches_since:
            raise DatasetError(
                f"On transformers {_spelled(release)}, {title} may let the samples of a batch affect each other, "
                f'with no error. Run `pip install "transformers>={_spelled(self.batches_since)}"`.'
            )

    def require_packs(self, title: str) -> None:
        """Raise `DatasetError` if the installed transformers would let packed samples see each other."""
        if (release := installed_release()) and release < self.packs_since:
            raise DatasetError(
                f"On transformers {_spelled(release)}, {title} can let packed samples see each other, with no error. "
                "Build the dataset again with --set pack.layout=padded, which decodes nothing, "
                f'or run `pip install "transformers>={_spelled(self.packs_since)}"`.'
            )


def _spelled(release: Release) -> str:
    return f"{release[0]}.{release[1]}"
