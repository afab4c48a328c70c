"""Samplers with equal steps on every rank, and a state of a few integers that any world size can resume."""

from collections.abc import Iterator, Mapping
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import torch.distributed as distributed
from torch.utils.data import Sampler

from mmprep.common.arrays import occurrences
from mmprep.errors import DatasetError
from mmprep.loader.dataset import PackedDataset, SampleDataset
from mmprep.loader.drawn import Turn, drawn
from mmprep.loader.mixing import MixedDataset, Mixture, splits_of
from mmprep.loader.read_ahead import FOLLOWING
from mmprep.loader.schedule import Items, Steps, plan_steps
from mmprep.loader.stored_split import StoredSplit

T = TypeVar("T")
GroupOrder = Literal["shuffled", "round_robin"]


class _StepSampler(Sampler[T], Generic[T]):
    def __init__(
        self,
        mixture: Mixture,
        splits: list[StoredSplit],
        each: int,
        rank: int | None,
        world_size: int | None,
        seed: int,
        drop_last: bool,
        groups: GroupOrder,
        group_size: int = 1,
    ) -> None:
        joined = distributed.is_available() and distributed.is_initialized()
        self.world_size = (distributed.get_world_size() if joined else 1) if world_size is None else world_size
        self.rank = (distributed.get_rank() if joined else 0) if rank is None else rank
        if not 0 <= self.rank < self.world_size:
            raise ValueError(
                f"rank is {self.rank} and world_size {self.world_size}; rank must be from 0 to world_size - 1"
            )
        if group_size < 1 or self.world_size % group_size:
            raise ValueError(f"sequence_parallel_size is {group_size}; it must divide world_size, {self.world_size}")
        self.rank, self.world_size = self.rank // group_size, self.world_size // group_size
        if groups not in ("shuffled", "round_robin"):
            raise ValueError(f'groups is {groups!r}; it must be "shuffled" or "round_robin"')
        self._mixture, self._each, self._width = mixture, each, each * self.world_size
        self._settings: dict[str, Any] = {"seed": int(seed), "drop_last": drop_last, "groups": groups}
        self._augments = any(stored.options.augment_pixels for stored in splits)
        self._begin(0, [], 0, mixture)

    def _begin(self, epoch: int, earlier: list[list[int]], step: int, mixture: Mixture) -> None:
        """`earlier` holds the width and the steps of each stretch of this epoch that ran at another width."""
        self._epoch, self._earlier, self._first, self._step, self._started = epoch, earlier, step, step, False
        self._planned: tuple[Items, Steps] | None = None
        self._mixture_of_epoch = mixture
        self._is_chosen = False  # by `set_epoch`

    def _plan(self) -> tuple[Items, Steps]:
        if self._planned is None:
            seed = self._settings["seed"]
            items, in_order = self._mixture_of_epoch.items(seed, self._epoch), any(self._mixture_of_epoch.are_ordered)
            turn = 0 if self._settings["groups"] == "round_robin" else None
            self._repeats = occurrences(items.numbers) if self._augments else None
            for number, (width, done) in enumerate([*self._earlier, [self._width, 0]]):
                drop_last = self._settings["drop_last"]
                steps = plan_steps(
                    items,
                    width=width,
                    drop_last=drop_last,
                    first_turn=turn,
                    seed=(seed, self._epoch, number),
                    in_order=in_order,
                )
                if done:
                    turn = None if turn is None else int(items.groups[steps.places[done - 1, 0]]) + 1
                    left = np.ones(len(items.numbers), bool)
                    left[steps.consumed(done)] = False
                    items, self._repeats = items.take(left), None if self._repeats is None else self._repeats[left]
            self._planned = items, steps
        return self._planned

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. A loaded state of this very epoch stays in force."""
        if epoch != self._epoch:
            self._begin(int(epoch), [], 0, self._mixture)
        else:
            self._rewind()
        self._is_chosen = True

    def _rewind(self) -> None:
        if self._started:
            planned = None if self._earlier or self._mixture_of_epoch is not self._mixture else self._planned
            self._begin(self._epoch, [], 0, self._mixture)
            self._planned = planned

    @property
    def repeated(self) -> int:
        """How many items this epoch yields a second time, over all ranks, to fill its steps."""
        return self._plan()[1].repeated

    @property
    def dropped(self) -> int:
        """How many items `drop_last` leaves out of this epoch."""
        return self._plan()[1].dropped

    def _steps_left(self) -> int:
        return len(self._plan()[1].places) - self._first

    def _steps(self) -> Iterator[list[int]]:
        """Yield this rank's items of each step."""
        # A DataLoader may make an iterator and drop it, so a loaded state is spent only once something is drawn.
        self._rewind()
        self._started = True
        items, steps = self._plan()
        for self._step in range(self._first + 1, len(steps.places) + 1):  # noqa: B020
            places = steps.places[self._step - 1, self.rank :: self.world_size]
            numbers = items.numbers[places].tolist()
            if self._repeats is not None:
                turns = (Turn(self._settings["seed"], self._epoch, repeat) for repeat in self._repeats[places].tolist())
                numbers = [drawn(number, turn=turn) for number, turn in zip(numbers, turns, strict=True)]
            yield numbers

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return the state after the last step yielded. It is JSON, and the same on every rank.

        A DataLoader with workers draws ahead. Then give `consumed`: the steps that training has taken since this
        pass over the loader began.
        """
        step = self._step if consumed is None else self._first + consumed
        if not self._first <= step <= self._step:
            raise ValueError(f"consumed is {consumed}, and this pass has yielded {self._step - self._first} steps")
        stretches = [*self._earlier, *([[self._width, step]] if step else [])]
        return {
            "format": 1 if self._mixture_of_epoch.as_first_planned is None else 2,
            **self._mixture.identity,
            **self._settings,
            "epoch": self._epoch,
            "stretches": stretches,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, with its seed and its settings, at this sampler's rank and world size."""
        if state.get("format") not in (1, 2):
            raise ValueError(
                "state does not come from the state_dict() of an mmprep sampler of this or an earlier release"
            )
        for key, ours in self._mixture.identity.items():
            if state[key] != ours and key == "versions":
                raise DatasetError(
                    f"This state is for the version {', '.join(state[key])}, and the open one is {', '.join(ours)}. "
                    f'Open that with PackedDataset(path, version="{state[key][0]}").'
                )
            if state[key] != ours:
                raise DatasetError(f"This state has {key} {state[key]}, and this sampler {ours}. Make it as it was.")
        self._settings = {key: state[key] for key in self._settings}
        earlier = [list(stretch) for stretch in state["stretches"]]
        step = earlier.pop()[1] if earlier and earlier[-1][0] == self._width else 0
        chosen = self._epoch if self._is_chosen and not self._started else 0
        is_begun_by_first_plan = state["format"] == 1 and bool(state["stretches"])
        first_plan = self._mixture.as_first_planned if is_begun_by_first_plan else None
        self._begin(state["epoch"], earlier, step, first_plan or self._mixture)
        # StatefulDataLoader loads only as a pass begins: after the training loop has chosen the next epoch.
        if chosen > self._epoch and not self._steps_left():
            self.set_epoch(chosen)


class PackSampler(_StepSampler[int]):
    """Yields this rank's pack numbers. The ranks of a step get packs of one group, for the same encoders, and with
    about as many visual tokens. Packs are shuffled, unless they were built with `pack.order = "manifest"`.

    Args:
        rank, world_size: default to torch.distributed's.
        drop_last: drop the packs that do not fill a step, in place of repeating others.
        groups: "round_robin" lets the groups of `bucket.group_by` take turns.
        sequence_parallel_size: so many neighbouring ranks get the same pack.
    """

    def __init__(
        self,
        dataset: PackedDataset | MixedDataset,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
        *,
        drop_last: bool = False,
        groups: GroupOrder = "shuffled",
        sequence_parallel_size: int = 1,
    ) -> None:
        super().__init__(
            Mixture.of_packs(dataset),
            splits_of(dataset),
            1,
            rank,
            world_size,
            seed,
            drop_last,
            groups,
            sequence_parallel_size,
        )
        self._reads_ahead = any(stored.reader.is_remote for stored in splits_of(dataset))

    def __len__(self) -> int:
        return self._steps_left()

    def __iter__(self) -> Iterator[int]:
        return (self._announced(pack) for (pack,) in self._steps())

    def _announced(self, pack: int) -> int:
        """Where packs come from object storage, the pack of the current step tells the loader which ones follow."""
        if not self._reads_ahead:
            return pack
        items, steps = self._plan()
        following = steps.places[self._step : self._step + FOLLOWING, self.rank]
        return drawn(pack, items.numbers[following].tolist(), getattr(pack, "turn", None))


class SampleSampler(_StepSampler[list[int]]):
    """A batch sampler over single samples: yields `batch_size` of them at a time, all ranks' from one group."""

    def __init__(
        self,
        dataset: PackedDataset | SampleDataset,
        batch_size: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        groups: GroupOrder = "shuffled",
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}; it must be at least 1")
        super().__init__(
            Mixture.of_samples(dataset.stored), [dataset.stored], batch_size, rank, world_size, seed, drop_last, groups
        )
        self.batch_size = batch_size

    def __len__(self) -> int:
        return self._steps_left()

    def __iter__(self) -> Iterator[list[int]]:
        return self._steps()
