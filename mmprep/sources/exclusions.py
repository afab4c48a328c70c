"""The file of `rows.exclude` names rows to leave out: by id, or by file and line."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mmprep.errors import UsageError
from mmprep.io.locations import absolute, is_local, open_location, parent_of, storable
from mmprep.io.secrets import without_secrets

_MAX_BYTES = 1 << 26
_PLACE = re.compile(r"(.+):([0-9]{1,18})")
_BULLET = re.compile(r"[-*•]\s+")
# Within a line: a text in quotes, the start of a comment, or else a bare text up to a separator or a comment.
_PIECE = re.compile(
    r"""["“](?P<double>[^"”]*)["”]|['‘`](?P<single>[^'’`]*)['’`]|(?P<comment>\#|//)"""
    r"""|(?P<bare>[^\s,;\[\]](?:(?!\s+(?:\#|//))[^\t,;\]])*)"""
)


@dataclass(frozen=True)
class Exclusions:
    path: str
    line_of_entry: dict[str, int]  # where each entry first stands in the file

    def loose_lines(self) -> list[str]:
        """Return the lines that are written with more than an entry, unless a row has just such an id."""
        return [line for line in self.line_of_entry if entries_in(line) != [line]]

    def read_loosely(self, literal: Collection[str]) -> "Exclusions":
        """Return the entries without the quotes, commas and comments around them. `literal` lines stay as they are."""
        line_of_entry: dict[str, int] = {}
        for line, number in self.line_of_entry.items():
            for entry in [line] if line in literal else entries_in(line):
                line_of_entry.setdefault(entry, number)
        return Exclusions(self.path, line_of_entry)

    def describe(self, entry: str) -> str:
        return f"{storable(self.path)}:{self.line_of_entry[entry]}: {entry}"

    def places(self, manifests: Sequence[str]) -> dict[str, tuple[str, int]]:
        """Return the manifest and the line of each entry that names one. The other entries are ids."""
        names, places = _ManifestNames(manifests, parent_of(self.path)), {}
        for entry in self.line_of_entry:
            if (found := _PLACE.fullmatch(entry)) and (fitting := names.fitting(found[1])):
                if len(fitting) > 1:
                    first, second = fitting[:2]
                    raise UsageError(
                        f"{self.describe(entry)} fits both {first} and {second}. Write the file's name as one of those."
                    )
                places[entry] = storable(fitting[0]), int(found[2])
        return places


class _ManifestNames:
    """A name may be as the build was given it, a path from here or from the list's `folder`, or the end of a path."""

    def __init__(self, manifests: Sequence[str], folder: str) -> None:
        self._folder = folder
        self._as_given = {storable(manifest): [manifest] for manifest in manifests}
        self._by_end: dict[str, list[str]] = defaultdict(list)
        for manifest in manifests:
            path = absolute(manifest)
            for end in {path, *(path[slash.end() :] for slash in re.finditer("/", path))}:
                self._by_end[end].append(manifest)

    def fitting(self, name: str) -> list[str]:
        paths = [absolute(name), absolute(os.path.join(self._folder, name))] if is_local(name) else []
        found = dict.fromkeys(manifest for end in (*paths, name) for manifest in self._by_end.get(end, ()))
        return self._as_given.get(name) or list(found)


def entries_in(line: str) -> list[str]:
    """Return the entries of a line as people type one: `- "a1", a2  # blurry` has a1 and a2."""
    entries = []
    for piece in _PIECE.finditer(line, bullet.end() if (bullet := _BULLET.match(line)) else 0):
        if piece["comment"]:
            break
        entries.append((piece["double"] or piece["single"] or piece["bare"] or "").strip())
    return list(filter(None, entries))


def file_named_by(entry: str) -> str | None:
    """Return the FILE of an entry that is written as FILE:LINE."""
    return found[1] if (found := _PLACE.fullmatch(entry)) else None


def is_entry(text: str) -> bool:
    """Say whether a line with this text would be read as that very entry."""
    return bool(text) and text == text.strip() and not {"\r", "\n"} & set(text) and text.split()[0] != "#"


def read_exclusions(path: str) -> Exclusions:
    """Raise `UsageError` if the file cannot be read, since the build would then train on what it lists."""
    try:
        with open_location(path) as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise UsageError(f"rows.exclude names {path}, which is over 64 MiB. Remove the rows from their manifests.")
        lines = re.split(r"\r\n|\r|\n", data.decode("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        fix = "Name a text file in UTF-8 with an id or a file:line on each line. It may be empty."
        raise UsageError(f"rows.exclude names {path}, which cannot be read: {error}. {fix}") from error
    line_of_entry: dict[str, int] = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if is_entry(line):
            line_of_entry.setdefault(without_secrets(line), number)  # as the ids are kept
    return Exclusions(path, line_of_entry)
