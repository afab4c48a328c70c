"""A brace range, such as shard-{000..099}.tar, names files one by one, so each of them must exist."""

import math
import re

from braceexpand import braceexpand

from mmprep.errors import UsageError

MAX_NAMES = 1_000_000
_GROUP = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"(-?\d{1,30})\.\.(-?\d{1,30})(?:\.\.-?\d+)?")


def expanded(name: str) -> list[str]:
    """Return the names that `name` spells, in their order. Without a range or a list, that is only itself."""
    if "{" not in name:
        return [name]
    if math.prod(map(_choices, _GROUP.findall(name))) > MAX_NAMES:
        raise UsageError(f"{name} stands for over {MAX_NAMES:,} files. Check its range.")
    try:
        return list(dict.fromkeys(braceexpand(name, escape=False)))
    except ValueError:  # Its braces do not pair up.
        return [name]


def _choices(group: str) -> int:
    if ends := _RANGE.fullmatch(group):
        return abs(int(ends[2]) - int(ends[1])) + 1
    return MAX_NAMES + 1 if re.search(r"\d{31}", group) and ".." in group else group.count(",") + 1
