"""One split of one version turns stored samples into batches. The public datasets are views of it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch

from mmprep.common.arrays import occurrences, one_array, to_numpy
from mmprep.dataset.mixture import stored_packs
from mmprep.dataset.reader import Reader, Run, open_folder
from mmprep.dataset.shard_reader import NOTHING_FETCHED, Fetched
from mmprep.dataset.tables import JoinedTable
from mmprep.errors import DatasetError
from mmprep.io.copies import LocalCopies
from mmprep.io.types import Kind
from mmprep.loader.arrays import Buffers, TensorAllocator
from mmprep.loader.augmenting import AugmentPixels, PixelAugmenter, Seed
from mmprep.loader.batch import Batch, as_batch, moved_batch, normalized
from mmprep.loader.read_ahead import ReadAhead
from mmprep.models.base import TOKEN_TYPES, Arrays, Item
from mmprep.models.batch_formats import Arrangement, StoredTokens
from mmprep.models.pixels import PixelOutput
from mmprep.tasks.base import StoredSamples, Task


@dataclass(frozen=True)
class LoadOptions:
    split: str
    augment: Callable[[np.ndarray], np.ndarray] | None
    normalize: bool
    dummy_media: bool
    cache: LocalCopies
    augment_pixels: AugmentPixels | None = None


class StoredSplit:
    """One split of an opened version, read as arrays and laid out as batches."""

    def __init__(self, location: str, fingerprint: str | None, options: LoadOptions) -> None:
        self.reader, self.options = Reader(open_folder(location, options.cache), fingerprint), options
        self.layout = self.reader.version.layout
        self.family, self.task = self.reader.family, self.reader.task
        self._buffers = Buffers()
        self._augmenter = options.augment_pixels and PixelAugmenter(self.reader, options.augment_pixels)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredSplit, (self.reader.location, self.reader.version.fingerprint, self.options)

    @property
    def holds_pairs(self) -> bool:
        return len(self.task.sequence_names) == 2

    @property
    def is_ordered(self) -> bool:
        """Say whether the packs are a curriculum, to be trained on in their order."""
        return self.reader.version.recipe["pack"]["order"] == "manifest"

    def refuse_loss_weights(self, trainer: str) -> None:
        if self.layout.has_loss_weights:
            raise DatasetError(
                f"{self.reader.location} has loss weights, which {trainer} would ignore. Use PackTrainer or "
                "PackSFTTrainer, or build it without weights: a source's `repeat` works in every trainer."
            )

    @property
    def samples(self) -> JoinedTable:
        return self.reader.samples(self.options.split)

    @property
    def packs(self) -> JoinedTable:
        return self.reader.packs(self.options.split)

    @property
    def pack_list(self) -> pa.Table:
        """Each pack's group and its tokens of media, for which no part of the index is read."""
        return self.reader.following(lambda: self.reader.catalog.pack_list(self.options.split))

    @cached_property
    def has_repeats(self) -> bool:
        return bool(self.listing_of_pack.any())

    @property
    def epoch_size(self) -> int:
        """The number of samples in an epoch, with their repeats."""
        return len(self.epoch_samples()) if self.has_repeats else self.samples.rows

    def epoch_samples(self) -> np.ndarray:
        """Return the samples of an epoch in manifest order, and each repeated source as often as the recipe asks."""
        samples = np.arange(self.samples.rows)
        if not self.has_repeats:
            return samples
        _, stored_pack, listings = np.unique(stored_packs(self.pack_list), return_inverse=True, return_counts=True)
        samples = np.repeat(samples, listings[stored_pack][to_numpy(self.samples.column("pack"))])
        sources = to_numpy(one_array(self.samples.column("source_name")).dictionary_encode().indices)
        return samples[np.lexsort((samples, occurrences(samples), sources[samples]))]

    def _checked(self, noun: Literal["sample", "pack"], number: int) -> int:
        count = self.samples.rows if noun == "sample" else len(self.pack_list)
        if not -count <= (number := operator.index(number)) < count:
            raise IndexError(f"there is no {noun} {number:,}: this split has {count:,}")
        return number % count

    def row(self, noun: Literal["sample", "pack"], number: int, *columns: str) -> list[Any]:
        number = self._checked(noun, number)
        return self.reader.following(lambda: (self.samples if noun == "sample" else self.packs).row(number, columns))

    def details(self, sample: int) -> Any:
        """Return a sample's details, of its task's `details_type`."""
        return self.task.details_type.from_json(self.row("sample", sample, "details")[0])

    def _details_of(self, runs: Sequence[Run]) -> list[Any]:
        return [self.task.details_type.from_json(text) for run in runs for text in run.details.to_pylist()]

    def pack_run(self, pack: int) -> Run:
        return self.reader.pack_run(self.options.split, self._checked("pack", pack))

    def sample_run(self, sample: int) -> Run:
        return self.reader.sample_run(self.options.split, self._checked("sample", sample))

    def fetch(self, runs: Sequence[Run]) -> Fetched:
        """Fetch at once, from object storage, what `read` needs for each of these runs of samples."""
        return self.reader.fetch([run.pack for run in runs], [item for run in runs for item in run.all_items])

    def fetch_pack(self, pack: int) -> Fetched:
        """Fetch what `read` needs for a pack, and read ahead if its number comes from a sampler."""
        if not self.reader.is_remote:
            return NOTHING_FETCHED
        return self._read_ahead.take(pack if isinstance(pack, int) else operator.index(pack))

    @cached_property
    def _read_ahead(self) -> ReadAhead:
        def stored_bytes(pack: int) -> int:
            return sum(tensor.nbytes for tensor in self.reader.stored_tensors(self.pack_run(pack).all_items))

        return ReadAhead(lambda pack: self.fetch([self.pack_run(pack)]), stored_bytes)

    def read(
        self, run: Run, fetched: Fetched | None = None, *, as_stored: bool = False
    ) -> tuple[StoredTokens, list[list[Item]]]:
        """Return the tokens and the media of samples that follow one another in one pack.

        `as_stored` leaves the waveforms without `augment`.
        """
        fetched = self.fetch([run]) if fetched is None else fetched
        tokens = self.reader.tokens(run, fetched)
        if self.family.batch_format.shifts_labels:
            tokens["last_tokens"] = np.array([details.last_token for details in self._details_of([run])])
        media = [[self._item(number, fetched, as_stored) for number in numbers] for numbers in run.items]
        return StoredTokens(run.lengths, **tokens), media

    def augmented(self, items: list[Item], seed: Seed) -> list[Item]:
        """Return one sample's media as `augment_pixels` makes it, if there is such a function."""
        return self._augmenter(items, seed) if self._augmenter else items

    @cached_property
    def listing_of_pack(self) -> np.ndarray:
        """For each pack, how often the list has had it before. That is 0 unless its source is repeated."""
        return occurrences(stored_packs(self.pack_list))

    def tokens(self, sample: int) -> StoredTokens:
        """Return a sample's tokens, without reading its media."""
        run = self.sample_run(sample)
        return StoredTokens(run.lengths, **self.reader.tokens(run))

    def media(self, sample: int) -> list[Item]:
        """Return a sample's media as it is shown to a user."""
        numbers = self.sample_run(sample).all_items
        fetched = self.reader.fetch([], numbers)
        return [self.reader.media(number, fetched=fetched) for number in numbers]

    def _item(self, number: int, fetched: Fetched, as_stored: bool) -> Item:
        plan, data = item = self.reader.media(number, for_model=True, fetched=fetched)
        if plan.kind != "audio" or self.options.augment is None or as_stored:
            return item
        if plan.processed is not None:
            raise ValueError(f"augment changes waveforms, and {self.family.title} stores finished features; remove it")
        changed = np.asarray(self.options.augment(data), np.float32)
        if changed.shape != data.shape:
            raise ValueError(
                f"augment turned a waveform of shape {data.shape} into {changed.shape}; it must keep the length"
            )
        return plan, changed

    def padded_length(self, pad_to: int | str | None) -> int | None:
        """Return the number of tokens that a user's `pad_to` stands for."""
        if pad_to == "seq_len":
            return self.layout.seq_len
        if pad_to is not None and not (isinstance(pad_to, int) and pad_to > 0):
            raise ValueError(f'pad_to is {pad_to!r}; it must be a number of tokens, or "seq_len"')
        return pad_to

    def arrangement(self, kind: Any, *, pad_to: int | None = None, for_generation: bool = False) -> Arrangement:
        layout = self.layout
        return Arrangement(
            kind=kind,
            pad_token_id=layout.pad_token_id,
            align=layout.align,
            pad_to=pad_to,
            for_generation=for_generation,
        )

    def batch(
        self, runs: Sequence[Run], tokens: StoredTokens, media: list[list[Item]], arrangement: Arrangement
    ) -> Batch:
        """Have the task lay out what `read` returned for these samples."""
        if arrangement.kind != "alone":
            self.family.transformers_support.require_batches(self.family.title)
        stored = StoredSamples(tokens, media, lambda: self._details_of(runs))
        return self._collated(self.task.collate, stored, arrangement)

    def sequences(self, run: Run, tokens: StoredTokens, media: list[list[Item]]) -> list[Batch]:
        """Return each of a sample's sequences alone, as the model's processor would give it."""
        stored = StoredSamples(tokens, media, lambda: self._details_of([run]))
        return [self.sequence_batch(each, self.arrangement("alone")) for each in self.task.split(stored)]

    def sequence_batch(self, sequences: StoredSamples, arrangement: Arrangement) -> Batch:
        """Lay out some sequences, each as a sample of its own, whatever the task."""
        if arrangement.kind != "alone":
            self.family.transformers_support.require_batches(self.family.title)
        return self._collated(partial(Task.collate, self.task), sequences, arrangement)

    def _collated(self, collate: Callable[..., Arrays], stored: StoredSamples, arrangement: Arrangement) -> Batch:
        allocator = TensorAllocator(self._buffers)
        output = PixelOutput(arrangement.kind == "alone" or self.options.normalize, allocator.allocate)
        arguments = allocator.as_tensors(collate(stored, self.family, arrangement, output))
        for key in self.family.transformers_support.unwanted_keys():
            arguments.pop(key, None)
        raw_keys = () if output.normalize else arguments.keys() & self.family.pixel_keys
        batch = as_batch(arguments, {key: self.family.normalization_of(key) for key in raw_keys})
        batch._pad_token_id, batch._token_keys = arrangement.pad_token_id, self.family.batch_format.own_token_keys
        return batch

    def pack_column(self, name: str) -> np.ndarray:
        return to_numpy(self.pack_list[name]).astype(np.int64)

    @cached_property
    def _encoders(self) -> list[Kind]:
        return list(
            dict.fromkeys(
                self.family.encoder_of(kind) for kind in TOKEN_TYPES if self.pack_column(f"{kind}_tokens").any()
            )
        )

    def with_dummies(self, tokens: StoredTokens, media: list[list[Item]]) -> tuple[StoredTokens, list[list[Item]]]:
        """Add a small untrained sample for each encoder that the dataset uses and these samples do not."""
        used = {self.family.encoder_of(plan.kind) for items in media for plan, _ in items}
        for kind in self._encoders:
            if kind not in used:
                dummy, item = self.family.dummy_sample(kind)
                dummy = replace(dummy, loss_weights=np.zeros(len(dummy.input_ids), np.float32))
                tokens, media = StoredTokens.joined([tokens, dummy]), [*media, [item]]
        return tokens, media

    def to_device(
        self, batch: Mapping[str, Any], device: torch.device | str | int, dtype: torch.dtype, *, non_blocking: bool
    ) -> Batch:
        result = moved_batch(batch, device, non_blocking=non_blocking and str(device) != "cpu")
        for key in result.keys() & self.family.pixel_keys:
            result[key] = normalized(result[key], self.family.normalization_of(key)).to(dtype)
        return result
