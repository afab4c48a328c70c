"""A processor's tensors for single items are joined into those that it would give for a whole batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct

from mmprep.media.processed import Tensor


class Join(Struct, frozen=True, omit_defaults=True):
    """Tensors follow one another along `axis`, and their other axes are filled up with `fill`. No axis adds them up."""

    axis: int | None = 0
    fill: int = 0


class Rule(Struct, frozen=True, omit_defaults=True):
    """This says how one argument of the model is made of its items' tensors."""

    within: Join = Join()  # a sample
    across: Join = Join()  # the samples


@dataclass(frozen=True)
class Joined:
    """These tensors are joined only when they are written, so that pixels are converted straight into the batch."""

    pieces: Sequence["Tensor | Joined"]
    join: Join

    @property
    def dtype(self) -> str:
        return self.pieces[0].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = np.array([piece.shape for piece in self.pieces], np.int64)
        shape = shapes.max(0)
        if self.join.axis is not None and len(self.pieces) > 1:
            shape[self.join.axis] = shapes[:, self.join.axis].sum()
        return tuple(shape.tolist())

    def array(self, allocate: Callable[[tuple[int, ...], Any], np.ndarray] = np.empty) -> np.ndarray:
        self.write_to(target := allocate(self.shape, np.dtype(self.dtype)))
        return target

    def write_to(self, target: np.ndarray) -> None:
        axis = self.join.axis
        if len(self.pieces) == 1:
            self.pieces[0].write_to(target)
        elif axis is None:
            target[...] = sum(piece.array() for piece in self.pieces)
        else:
            shapes, start = [piece.shape for piece in self.pieces], 0
            if sum(map(np.prod, shapes)) < target.size:
                target[...] = self.join.fill
            for piece, shape in zip(self.pieces, shapes, strict=True):
                place = [slice(side) for side in shape]
                place[axis] = slice(start, start + shape[axis])
                piece.write_to(target[tuple(place)])
                start += shape[axis]


def joined(samples: Sequence[Sequence[Mapping[str, Tensor]]], rules: Mapping[str, Rule]) -> dict[str, Joined]:
    """Return each argument of a batch. `samples` holds the tensors of each item of each sample."""
    arguments = {}
    for key in dict.fromkeys(key for items in samples for item in items for key in item):
        rule = rules.get(key, Rule())
        by_sample = [[item[key] for item in items if key in item] for items in samples]
        arguments[key] = Joined([Joined(own, rule.within) for own in by_sample if own], rule.across)
    return arguments
