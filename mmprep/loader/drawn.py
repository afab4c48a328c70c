"""Only the sampler knows the epoch and the order, and a DataLoader's workers never see it. So the numbers that it
yields carry what a dataset needs of those.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Turn(NamedTuple):
    """With a sample's number, this seeds its augmentation."""

    seed: int = 0
    epoch: int = 0
    repeat: int = 0  # how often the epoch has had this pack or sample before


class Drawn(int):
    """This is the number of a pack or a sample, as a sampler has drawn it."""

    following: Sequence[int] = ()  # the packs that the same rank will ask for next
    turn: Turn | None = None


def drawn(number: int, following: Sequence[int] = (), turn: Turn | None = None) -> Drawn:
    found = Drawn(number)
    found.following, found.turn = following, turn
    return found


def renumbered(pack: int, start: int, stop: int) -> int:
    """Return a mix's pack as the dataset numbers it which holds `start` to `stop`. Other datasets' packs become -1."""
    if not isinstance(pack, Drawn):
        return pack - start
    return drawn(pack - start, [each - start if start <= each < stop else -1 for each in pack.following], pack.turn)
