"""What the launchers share: finding a trainer's hooks, opening the shards that its arguments name, and exiting."""

import argparse
import importlib
import importlib.metadata
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

from mmprep.errors import DatasetError, MmprepError, UsageError

if TYPE_CHECKING:
    from mmprep.integrations._loading import Packs


@dataclass(frozen=True)
class Host:
    """A trainer that we run inside of."""

    package: str
    tested: str  # the version that the tests run

    def version(self) -> str:
        try:
            return importlib.metadata.version(self.package)
        except importlib.metadata.PackageNotFoundError:
            raise UsageError(f"{self.package} is not installed. Run: pip install '{self._pin}'") from None

    @property
    def _pin(self) -> str:
        return f"{self.package}=={self.tested}.*"

    def moved(self, what: str) -> UsageError:
        return UsageError(
            f"{self.package} {self.version()} no longer has {what}, which mmprep hooks into. "
            f"Install the tested version: pip install '{self._pin}'"
        )

    def find(self, module: str, *names: str) -> Any:
        """Return the module, if it has each of these dotted names."""
        self.version()
        try:
            found: Any = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not module.startswith(error.name or ""):
                raise
            raise self.moved(module) from None
        for name in names:
            if reduce(lambda holder, key: getattr(holder, key, None), name.split("."), found) is None:
                raise self.moved(f"{module}.{name}")
        return found


@contextmanager
def exiting_on_errors() -> Iterator[None]:
    """Print what a user can fix with no traceback."""
    try:
        yield
    except MmprepError as error:
        print(f"mmprep: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def changed_settings(arguments: Any, names: Iterable[str]) -> dict[str, Any]:
    """Return those of a dataclass's fields with these names that are not at their defaults."""
    fields = arguments.__dataclass_fields__
    return {
        name: value for name in names if name in fields and (value := getattr(arguments, name)) != fields[name].default
    }


def take_augmentation(arguments: dict[str, Any] | list[str]) -> dict[str, Any]:
    """Take our two arguments out of a trainer's settings or its command line, and return them for `PackedDataset`."""
    from mmprep.sources.transform import read_transform

    names = ("augment_pixels", "augment_moves_nothing")
    if isinstance(arguments, dict):
        function, moves_nothing = (arguments.pop(name, None) for name in names)
    else:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for name in names:
            parser.add_argument(f"--{name}", nargs="?", const="true")
        ours, arguments[:] = parser.parse_known_args(arguments)
        function, moves_nothing = (getattr(ours, name) for name in names)
    if function is None:
        return {}
    (named := read_transform(str(function), "augment_pixels")).loaded()  # A mistake in it is found now.
    return {"augment_pixels": named, "augment_moves_nothing": str(moves_nothing).lower() in ("true", "1")}


def open_packs(
    training: Sequence[str],
    held_out: Sequence[str],
    *,
    wants_split: bool,
    weights: Sequence[float] | None,
    world_size: int,
    augmentation: dict[str, Any] | None = None,
) -> "tuple[Packs | None, Packs | None]":
    """Return the packs to train on, and those to evaluate on.

    A `held_out` folder gives its validation split, or if it has none, all that it holds. With none, `wants_split` asks
    for the validation splits of the `training` folders.
    """
    from mmprep.loader.dataset import PackedDataset
    from mmprep.loader.mixing import MixedDataset

    def opened(folder: str, split: str, **options: Any) -> PackedDataset:
        # On several devices, these trainers need every encoder to run in every step.
        dataset = PackedDataset(folder, split=split, pixels="uint8", dummy_media=world_size > 1, **options)
        dataset.stored.refuse_loss_weights("this trainer")
        return dataset

    def joined(parts: list[PackedDataset], weights: Sequence[float] | None = None) -> "Packs | None":
        return MixedDataset(parts, weights) if len(parts) > 1 else next(iter(parts), None)

    trained, evaluated = [opened(folder, "train") for folder in training], []
    if augmentation:  # Folders of text alone may stand among the others. Where all are so, the first is refused.
        shown = [at for at, each in enumerate(trained) if any(map(each.stored.reader.has_kind, ("image", "video")))]
        for at in shown or range(len(trained)):
            trained[at] = opened(training[at], "train", **augmentation)
    for folder in held_out or (training if wants_split else []):
        if len(part := opened(folder, "validation")):
            evaluated.append(part)
        elif part.fingerprint not in {each.fingerprint for each in trained}:
            evaluated.append(opened(folder, "train"))
    if (held_out or wants_split) and not evaluated:
        raise DatasetError(
            "Evaluation is asked for, and the shards have no validation split. "
            "Build them again with --set split.validation=0.01, or name other shards to evaluate on."
        )
    return joined(trained, weights), joined(evaluated)
