"""These data loaders give each rank its own packs, so accelerate neither shards them nor wraps them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from mmprep.errors import DatasetError
from mmprep.loader.batch import Batch
from mmprep.loader.dataset import PackedDataset
from mmprep.loader.losses import Targets
from mmprep.loader.mixing import MixedDataset, Mixture
from mmprep.loader.sampler import PackSampler
from mmprep.loader.schedule import plan_steps

Packs = PackedDataset | MixedDataset
COUNTS = "mmprep_counts"  # Under this key a batch carries its numbers of `COUNTED`, until the trainer takes them out.
COUNTED = ("samples", "tokens", "trained_tokens", "loss_weight")
SOURCE_NAMES = "mmprep_sources"  # The source of each of its samples is carried in the same way.


class Draw(NamedTuple):
    pack: int
    is_counted: bool = True  # False for a pack that only fills a step of an evaluation


class CountedPacks(Dataset[Batch]):
    """Packs with their counts, which leave out padding and dummy media. Each of `fields` lists its rows' values."""

    def __init__(self, packs: Packs, fields: Sequence[str], *, names_sources: bool) -> None:
        self.packs, self._fields, self._names_sources = packs, fields, names_sources

    def __len__(self) -> int:
        return len(self.packs)

    def __getitem__(self, draw: Draw) -> Batch:
        dataset, pack = (
            self.packs.locate(draw.pack) if isinstance(self.packs, MixedDataset) else (self.packs, draw.pack)
        )
        batch, lengths = dataset[pack].with_labels(), dataset.stored.pack_run(pack).lengths
        targets = Targets.of(batch)
        counts = len(lengths), int(lengths.sum()), int(targets.is_trained.sum()), float(targets.weights.double().sum())
        batch[COUNTS] = {name: count * draw.is_counted for name, count in zip(COUNTED, counts, strict=True)}
        for name in self._fields:
            batch[name] = [dataset.extras(sample).get(name) for sample in dataset.pack_samples(pack)]
        if self._names_sources:
            samples = dataset.pack_samples(pack)
            batch[SOURCE_NAMES] = [dataset.stored.row("sample", sample, "source_name")[0] for sample in samples]
        return batch


class Replica(NamedTuple):
    """The ranks that run one sequence together get the same packs, and count as one replica of the model."""

    number: int
    total: int


class TrainingDraws:
    """A batch sampler of one pack a step. It reads `epoch` as a pass begins, so no wrapper can hide a new epoch."""

    def __init__(self, packs: Packs, arguments: Any, replica: Replica) -> None:
        seed = arguments.seed if arguments.data_seed is None else arguments.data_seed
        self._sampler = PackSampler(packs, *replica, seed, drop_last=arguments.dataloader_drop_last)
        self.epoch, self._steps = 0, len(self._sampler)
        if not self._steps:
            raise DatasetError("The training set fills no step. Give it more packs, or turn off dataloader_drop_last.")
        # What decides which pack comes at which step.
        state = self._sampler.state_dict()
        self.order = {key: state[key] for key in ("versions", "splits", "counts", "dummy_media", "seed", "drop_last")}
        self.order["order_format"] = state["format"]
        self.order |= {name: getattr(arguments, name) for name in ("world_size", "gradient_accumulation_steps")}
        self.order["sequence_parallel_size"] = arguments.world_size // replica.total

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[Draw]]:
        # Trainer wants epochs of one length. On several ranks, those of a weighted mix can differ by a few steps.
        self._sampler.set_epoch(self.epoch)
        passes = repeat(self._sampler, self._steps)  # One pass is nearly always enough.
        return ([Draw(pack)] for pack in islice(chain.from_iterable(passes), self._steps))


def shared_draws(packs: Packs, rank: int, world_size: int) -> list[list[Draw]]:
    """Return a rank's part of an evaluation. Every pack is counted once, and a step's packs use the same encoders."""
    items = Mixture.of_packs(packs).everything
    steps = plan_steps(items, width=world_size, drop_last=False, first_turn=None, seed=(0,))
    numbers = items.numbers[steps.places[:, rank]]
    return [[Draw(int(pack), bool(rank < own))] for pack, own in zip(numbers, steps.own, strict=True)]


def all_draws(packs: Packs, rank: int) -> list[list[Draw]]:
    """Return every pack in order, for each rank alike. Only the first rank counts them."""
    return [[Draw(pack, rank == 0)] for pack in range(len(packs))]


def _only(batches: list[Batch]) -> Batch:
    return batches[0]


def loader_of(packs: CountedPacks, draws: Iterable[list[Draw]], arguments: Any) -> DataLoader[Batch]:
    workers = arguments.dataloader_num_workers
    return DataLoader(
        packs,
        batch_sampler=draws,
        collate_fn=_only,
        num_workers=workers,
        pin_memory=arguments.dataloader_pin_memory and arguments.device.type != "cpu",
        persistent_workers=bool(workers)
        and arguments.dataloader_persistent_workers
        and isinstance(draws, TrainingDraws),
        multiprocessing_context=getattr(arguments, "dataloader_multiprocessing_context", None) if workers else None,
        prefetch_factor=arguments.dataloader_prefetch_factor if workers else None,
        # With a generator of its own, starting a pass leaves dropout's random numbers as an unbroken run has them.
        generator=torch.Generator().manual_seed(arguments.seed + arguments.process_index),
    )
