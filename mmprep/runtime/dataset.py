"""The loader."""

import operator
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import Dataset

from mmprep import jsonvalues
from mmprep.errors import DatasetError
from mmprep.families import family_from_settings
from mmprep.media.types import Plan
from mmprep.runtime import collate
from mmprep.runtime.batch import Batch
from mmprep.runtime.collate import StoredTokens
from mmprep.runtime.items import MediaItem, Prompt
from mmprep.store.folder import open_folder
from mmprep.store.reader import IndexTable, Reader
from mmprep.store.version import SPLITS


class PackedDataset(Dataset[Batch]):
    """The packs of one split of a dataset. `dataset[i]` is one micro-batch: use `DataLoader(batch_size=None)`.

    It stays on the version that it opened, also when pickled, whatever is published later. `version` is a
    fingerprint, or the start of one. `augment` is called with each waveform (float32 [samples]) before features
    are made from it, and must return one of the same length.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        version: str | None = None,
        split: str = "train",
        augment: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        if split not in SPLITS:
            raise ValueError(f"split is {split!r}; it must be one of {SPLITS}")
        self._reader = Reader(open_folder(path), version)
        self._split, self._augment = split, augment
        self._layout = self._reader.version.layout
        self._family = family_from_settings(self._layout.family)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_reader", "_family")}
        return state | {"_place": (self._reader.folder.location, self.fingerprint)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        location, fingerprint = state.pop("_place")
        vars(self).update(state, _reader=Reader(open_folder(location), fingerprint))
        self._family = family_from_settings(self._layout.family)

    def __repr__(self) -> str:
        return (
            f"PackedDataset({self._reader.folder.location!r}, version={self.fingerprint[:12]!r}, "
            f"split={self._split!r}): "
            f"{len(self):,} packs of {self._samples.rows:,} samples"
        )

    @property
    def _samples(self) -> IndexTable:
        return self._reader.tables[f"samples/{self._split}"]

    @property
    def _packs(self) -> IndexTable:
        return self._reader.tables[f"packs/{self._split}"]

    @property
    def fingerprint(self) -> str:
        """Names this version: it is a hash of the content."""
        return self._reader.version.fingerprint

    @property
    def samples(self) -> pa.Table:
        """This split's samples, in manifest order. The methods that take a sample take its row here."""
        return self._samples.table

    @property
    def rejects(self) -> pa.Table:
        return self._reader.tables["rejects"].table

    def __len__(self) -> int:
        return self._packs.rows

    def __getitem__(self, pack: int) -> Batch:
        samples, shard = _row(self._packs, pack, "pack", "samples", "shard")
        rows = [self._samples.row(sample, ("token_start", "length", "media")) for sample in samples]
        lengths = np.array([length for _, length, _ in rows], np.int64)
        tokens = StoredTokens(
            lengths,
            **self._reader.tokens(shard, rows[0][0], rows[0][0] + int(lengths.sum())),
            last_tokens=self._last_tokens(samples),
        )
        arrange = collate.packed if self._layout.kind == "packed" else collate.padded
        return self._batch(arrange(tokens, self._family, self._layout), [item for *_, media in rows for item in media])

    def _batch(self, inputs: dict[str, Any], media: list[int], *, alone: bool = False) -> Batch:
        items = [self._augmented(*self._reader.media(number)) for number in media]
        inputs |= self._family.media_inputs(items, normalize=True, alone=alone)
        return Batch(_as_tensors(inputs))

    def _augmented(self, plan: Plan, data: np.ndarray) -> tuple[Plan, np.ndarray]:
        if plan.kind != "audio" or self._augment is None:
            return plan, data
        changed = np.asarray(self._augment(data), np.float32)
        if changed.shape != data.shape:
            raise ValueError(
                f"augment turned a waveform of shape {data.shape} into {changed.shape}; it must keep the length"
            )
        return plan, changed

    def _details(self, sample: int) -> dict[str, Any]:
        return jsonvalues.loads(_row(self._samples, sample, "sample", "details")[0])

    def _last_tokens(self, samples: list[int]) -> np.ndarray | None:
        return np.array([self._details(each)["last_token"] for each in samples]) if self._family.shifts_labels else None

    def pack_samples(self, pack: int) -> list[int]:
        """Return the rows of `samples` in a pack, in order."""
        return _row(self._packs, pack, "pack", "samples")[0]

    def _stored(self, sample: int) -> tuple[StoredTokens, list[int]]:
        pack, start, length, media = _row(self._samples, sample, "sample", "pack", "token_start", "length", "media")
        tokens = self._reader.tokens(self._packs.row(pack, ["shard"])[0], start, start + length)
        return StoredTokens(np.array([length], np.int64), **tokens, last_tokens=self._last_tokens([sample])), media

    def sample(self, sample: int) -> Batch:
        """Return one sample as the model's own processor would, with its labels."""
        tokens, media = self._stored(sample)
        return self._batch(collate.alone(tokens, self._family, self._layout), media, alone=True)

    def media(self, sample: int) -> list[MediaItem]:
        """Return a sample's stored media, in prompt order."""
        return [MediaItem.of(*self._reader.media(item)) for item in _row(self._samples, sample, "sample", "media")[0]]

    def extras(self, sample: int) -> dict[str, Any]:
        """Return the fields of a sample's row that mmprep did not use."""
        return jsonvalues.loads(_row(self._samples, sample, "sample", "extras")[0])

    def prompt(self, sample: int) -> Prompt:
        """Return what a rollout engine needs. The dataset's task must be "prompt"."""
        if self._layout.task != "prompt":
            raise DatasetError(f'This dataset\'s task is "{self._layout.task}". Build it with --set task=prompt.')
        details = self._details(sample)
        return Prompt(details["ground_truth"], details["raw_prompt_ids"], self.media(sample))


def _as_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_tensors(item) for key, item in value.items()}
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def _row(table: IndexTable, number: int, noun: str, *columns: str) -> list[Any]:
    if not -table.rows <= (number := operator.index(number)) < table.rows:
        raise IndexError(f"there is no {noun} {number:,}: this split has {table.rows:,}")
    return table.row(number % table.rows, columns)
