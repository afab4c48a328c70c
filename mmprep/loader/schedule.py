"""Which items each step of an epoch gets: pure functions of the items, the seed, and what has been consumed.

Items of one lane may share a step. Within a lane, a step takes items of about the same weight, and the steps are then
shuffled. So a plan depends on the step's width, and where that changes in the middle of an epoch, the rest of the
epoch is planned anew over the items that are left.
"""

from dataclasses import dataclass

import numpy as np

from mmprep.common.hashing import unit_interval
from mmprep.packing.order import members, permutation, shuffled_within

_WEIGHT_CLASSES = 40  # for each factor of e: weights within 2.5% count as equal, and mix anew each epoch


@dataclass(frozen=True)
class Items:
    numbers: np.ndarray  # what the sampler yields
    groups: np.ndarray
    encoders: np.ndarray  # a bit for each of the three
    weights: np.ndarray

    def take(self, chosen: np.ndarray) -> "Items":
        return Items(*(values[chosen] for values in vars(self).values()))


@dataclass(frozen=True)
class Steps:
    places: np.ndarray  # [steps, width]: places among the items
    own: np.ndarray  # for each step, how many of its places come first and are no repeats
    dropped: int

    @property
    def repeated(self) -> int:
        return int(self.places.size - self.own.sum())

    def consumed(self, steps: int) -> np.ndarray:
        """Return the places that the first `steps` steps have used up."""
        return self.places[:steps][np.arange(self.places.shape[1]) < self.own[:steps, None]]


def plan_steps(
    items: Items,
    *,
    width: int,
    drop_last: bool,
    first_turn: int | None,
    seed: tuple[object, ...],
    in_order: bool = False,
) -> Steps:
    """With a `first_turn`, groups take turns from that one on, until each runs out.

    `in_order` keeps the items' order: a step takes its lane's next ones, and comes when its first one is due.
    """
    lanes = items.groups.astype(np.int64) * 8 + items.encoders
    if in_order:
        order = np.argsort(lanes, kind="stable")
    else:
        classes = (np.log1p(items.weights, dtype=np.float32) * (_WEIGHT_CLASSES if width > 1 else 0)).astype(np.int16)
        order = shuffled_within(lanes * (int(classes.max(initial=0)) + 1) + classes, seed, "items")
    pieces, own, dropped = [np.empty((0, width), np.int64)], [np.empty(0, np.int64)], 0
    sizes = np.bincount(lanes)
    for lane in np.split(order, np.cumsum(sizes[sizes > 0]))[:-1]:
        full, short = divmod(len(lane), width)
        # The short step lies at a seeded place, so that it is not always the heaviest items that repeat or drop.
        at = width * (full if in_order else int(unit_interval(seed, int(lanes[lane[0]])) * (full + 1)))
        pieces.append(np.delete(lane, slice(at, at + short)).reshape(full, width))
        own.append(np.full(full, width))
        if short and drop_last:
            dropped += short
        elif short:
            neighbours = (
                lane[at + short : at + width] if at + width <= len(lane) else lane[max(at + short - width, 0) : at]
            )
            pieces.append(np.resize(np.concatenate([lane[at : at + short], neighbours]), (1, width)))
            own.append(np.array([short]))
    places, owned = np.concatenate(pieces), np.concatenate(own)
    turns = np.argsort(places[:, 0]) if in_order else permutation(len(places), seed, "steps")
    if first_turn is not None:
        groups = items.groups[places[turns, 0]]
        rounds = np.empty(len(turns), np.int64)
        for chosen in members(groups):
            rounds[chosen] = np.arange(len(chosen)) + (groups[chosen[0]] < first_turn)
        turns = turns[np.argsort(rounds * (int(groups.max(initial=0)) + 1) + groups)]
    return Steps(places[turns], owned[turns], dropped)
