"""A registry finds the implementations of one interface by name."""

from collections.abc import Iterator
from functools import cached_property
from pkgutil import resolve_name
from typing import Generic, TypeVar

from mmprep.errors import UnknownName, UsageError

T = TypeVar("T")


class Registry(Generic[T]):
    """Each name stands for an object, given as "module:attribute", which is imported only when it is asked for.

    With an `entry_point_group`, other installed packages may add names. Every process looks for them by itself, so
    workers find what the driver finds. They cannot replace a built-in name.
    """

    def __init__(self, noun: str, built_in: dict[str, str], *, entry_point_group: str | None = None) -> None:
        self.noun = noun
        self._built_in = built_in
        self._entry_point_group = entry_point_group
        self._loaded: dict[str, T] = {}

    @cached_property
    def _plugins(self) -> dict[str, str]:
        if self._entry_point_group is None:
            return {}
        from importlib.metadata import entry_points  # Scanning the installed packages is slow, and seldom needed.

        found = entry_points(group=self._entry_point_group)
        return {point.name: point.value for point in sorted(found) if point.name not in self._built_in}

    def __contains__(self, name: str) -> bool:
        return name in self._built_in or name in self._plugins

    def __iter__(self) -> Iterator[str]:
        yield from self._built_in
        yield from self._plugins

    def values(self) -> Iterator[T]:
        """Yield the implementations in order, importing each only when it is reached."""
        return (self[name] for name in self)

    def __getitem__(self, name: str) -> T:
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def _load(self, name: str) -> T:
        if name in self._built_in:
            return resolve_name(self._built_in[name])
        if name not in self._plugins:
            raise UnknownName(f"This mmprep does not know the {self.noun} {name!r}. {self.fix}")
        try:
            return resolve_name(self._plugins[name])
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(
                f"The {self.noun} {name!r} of another package cannot be loaded from {self._plugins[name]} ({error}). "
                "Upgrade or uninstall that package."
            ) from error

    @property
    def fix(self) -> str:
        """This tells a user how to get a name that is unknown here."""
        return "Upgrade mmprep, or install the package that adds it." if self._entry_point_group else "Upgrade mmprep."
