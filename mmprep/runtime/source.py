"""One split of one version: stored samples in, batches out. `PackedDataset` and `SampleDataset` are views of it."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from mmprep import jsonvalues
from mmprep.families import family_from_settings
from mmprep.families.base import TOKEN_TYPES, Item
from mmprep.families.pixels import PixelOutput
from mmprep.media.types import Kind
from mmprep.runtime import collate
from mmprep.runtime.arrays import TensorAllocator
from mmprep.runtime.batch import Batch
from mmprep.runtime.collate import StoredTokens
from mmprep.store.folders import open_folder
from mmprep.store.range_cache import RangeCache
from mmprep.store.reader import IndexTable, Reader
from mmprep.store.schemas import TYPE_SHIFT
from mmprep.store.tables import to_numpy


@dataclass(frozen=True)
class LoadOptions:
    split: str
    augment: Callable[[np.ndarray], np.ndarray] | None
    normalize: bool
    dummy_media: bool
    cache: RangeCache


class Source:
    def __init__(self, location: str, fingerprint: str | None, options: LoadOptions) -> None:
        self.reader, self.options = Reader(open_folder(location, options.cache), fingerprint), options
        self.layout = self.reader.version.layout
        self.family = family_from_settings(self.layout.family)

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.reader.folder.location, self.reader.version.fingerprint, self.options)

    def table(self, noun: Literal["sample", "pack"]) -> IndexTable:
        return self.reader.tables[f"{noun}s/{self.options.split}"]

    def row(self, noun: Literal["sample", "pack"], number: int, *columns: str) -> list[Any]:
        table = self.table(noun)
        if not -table.rows <= (number := operator.index(number)) < table.rows:
            raise IndexError(f"there is no {noun} {number:,}: this split has {table.rows:,}")
        return table.row(number % table.rows, columns)

    def details(self, sample: int) -> dict[str, Any]:
        return jsonvalues.loads(self.row("sample", sample, "details")[0])

    def stored(self, samples: Sequence[int]) -> tuple[StoredTokens, list[Item]]:
        """Return the tokens and the media of samples that follow one another in one pack."""
        rows = [self.row("sample", sample, "token_start", "length", "media") for sample in samples]
        shard = self.row("pack", self.row("sample", samples[0], "pack")[0], "shard")[0]
        lengths = np.array([length for _, length, _ in rows], np.int64)
        tokens = self.reader.tokens(shard, rows[0][0], rows[0][0] + int(lengths.sum()))
        if self.family.shifts_labels:
            tokens["last_tokens"] = np.array([self.details(sample)["last_token"] for sample in samples])
        items = [self._augmented(self.reader.media(number)) for *_, media in rows for number in media]
        return StoredTokens(lengths, **tokens), items

    def _augmented(self, item: Item) -> Item:
        plan, data = item
        if plan.kind != "audio" or self.options.augment is None:
            return item
        changed = np.asarray(self.options.augment(data), np.float32)
        if changed.shape != data.shape:
            raise ValueError(
                f"augment turned a waveform of shape {data.shape} into {changed.shape}; it must keep the length"
            )
        return plan, changed

    def batch(
        self,
        samples: Sequence[int],
        tokens: StoredTokens,
        items: list[Item],
        arrange: Callable[..., Any],
        **options: Any,
    ) -> Batch:
        if self.layout.task == "clips":
            inputs = collate.clips(tokens, [self.details(sample) for sample in samples])
        else:
            inputs = arrange(tokens, self.family, self.layout, **options)
        alone = arrange is collate.alone
        arrays = TensorAllocator()
        inputs |= self.family.media_inputs(
            items, PixelOutput(alone or self.options.normalize, arrays.allocate), alone=alone
        )
        return Batch(arrays.as_tensors(inputs))

    def encoder(self, kind: Kind) -> Kind:
        """Return which of the model's encoder passes takes this kind of media."""
        return "image" if kind == "video" and "pixel_values_videos" not in self.family.pixel_keys else kind

    def pack_column(self, name: str) -> np.ndarray:
        return to_numpy(self.table("pack").table[name])

    @cached_property
    def _encoders(self) -> list[Kind]:
        return list(
            dict.fromkeys(self.encoder(kind) for kind in TOKEN_TYPES if self.pack_column(f"{kind}_tokens").any())
        )

    def with_dummies(self, tokens: StoredTokens, items: list[Item]) -> tuple[StoredTokens, list[Item]]:
        """Add a small untrained sample for each encoder that the dataset uses and these samples do not."""
        used = {self.encoder(plan.kind) for plan, _ in items}
        for kind in self._encoders:
            if kind not in used:
                plan = self.family.dummy_plan(kind)
                count = self.family.media_tokens(plan)
                dummy = StoredTokens(
                    np.array([count]),
                    np.full(count, self.family.media_token_ids()[kind]),
                    np.full(count, TOKEN_TYPES[kind] << TYPE_SHIFT, np.uint8),
                    self.family.positions(count, [(0, plan)]).T if self.family.position_rows else None,
                    np.zeros(1, np.int64) if self.family.shifts_labels else None,
                )
                tokens = StoredTokens.joined([tokens, dummy])
                items = [*items, (plan, np.zeros(plan.shape, np.float32 if kind == "audio" else np.uint8))]
        return tokens, items

    def to_device(
        self, batch: Mapping[str, Any], device: torch.device | str | int, dtype: torch.dtype, *, non_blocking: bool
    ) -> Batch:
        moved, family = Batch(batch).to(device, non_blocking=non_blocking and str(device) != "cpu"), self.family
        for key in moved.keys() & family.pixel_keys:
            pixels, terms = moved[key], family.normalization_of(key)
            if pixels.dtype == torch.uint8 and pixels.numel():
                values = pixels.shape[1] // 3 if pixels.ndim == 2 else math.prod(pixels.shape[-2:])
                scale, shift = (
                    torch.tensor(term, device=pixels.device)[:, None] for term in (terms.scale, terms.shift)
                )
                pixels = torch.addcmul(shift, pixels.reshape(-1, 3, values), scale).view(pixels.shape)
            moved[key] = pixels.to(dtype)
        return moved
