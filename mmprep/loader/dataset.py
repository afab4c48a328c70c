"""The loader gives a dataset's packs, and its samples one by one."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import Dataset

from mmprep.common import json_values
from mmprep.dataset.index import SPLITS
from mmprep.dataset.reader import Run
from mmprep.dataset.shard_reader import Fetched
from mmprep.errors import DatasetError
from mmprep.io.copies import DEFAULT_CACHE_BYTES, loader_copies
from mmprep.loader.augmenting import AugmentPixels, refuse_boxes
from mmprep.loader.batch import Batch, ready_for_model
from mmprep.loader.compatibility import kinds_written_otherwise, processor_differences
from mmprep.loader.drawn import Drawn, Turn
from mmprep.loader.items import Chunk, MediaItem, Prompt, TiledMedia
from mmprep.loader.latents import normalized_latents
from mmprep.loader.stored_split import LoadOptions, StoredSplit
from mmprep.models.base import Item
from mmprep.models.batch_formats import Seq2SeqFormat, StoredTokens
from mmprep.models.encoder_facts import VaeFacts
from mmprep.models.transformers_versions import generate_takes_positions
from mmprep.tasks.prompt import PromptDetails


class PackedDataset(Dataset[Batch]):
    """The packs of one split of a dataset. `dataset[i]` is one micro-batch: use `DataLoader(batch_size=None)`.

    It stays on the version that it opened, also when pickled, whatever is published later.

    Args:
        version: a fingerprint, or the start of one.
        pixels: "uint8" leaves normalising to `to_device` or `batch.to`, and moves a quarter of the bytes.
        pad_to: pad every row to this many tokens, or to the recipe's "seq_len".
        dummy_media: give a pack a small untrained sample for each encoder that it would leave unused.
        augment: called with each waveform (float32 [samples]) before features are made. It must keep the length.
        augment_pixels: called with each training image or video (uint8 [frames, H, W, 3]) and a NumPy generator, which
            is seeded by the sample and the epoch. It must keep the type and the shape.
        augment_moves_nothing: says that `augment_pixels` leaves everything in its place, so that boxes stay right.
        cache_dir, cache_bytes: for a dataset in object storage, where its index is kept, and how much of its shards.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        version: str | None = None,
        split: str = "train",
        pixels: Literal["float32", "uint8"] = "float32",
        pad_to: int | Literal["seq_len"] | None = None,
        dummy_media: bool = False,
        augment: Callable[[np.ndarray], np.ndarray] | None = None,
        augment_pixels: AugmentPixels | None = None,
        augment_moves_nothing: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        for name, value, choices in (("split", split, SPLITS), ("pixels", pixels, ("float32", "uint8"))):
            if value not in choices:
                raise ValueError(f"{name} is {value!r}; it must be one of {choices}")
        cache, augment_pixels = loader_copies(cache_dir, cache_bytes), augment_pixels if split == "train" else None
        options = LoadOptions(split, augment, pixels == "float32", dummy_media, cache, augment_pixels)
        self.stored, self._epoch = StoredSplit(os.fspath(path), version, options), 0
        if self.stored.reader.folder.has_cheap_sizes:  # A copy that is unpickled in a worker does not check again.
            self.stored.reader.check_sizes()
        if (augment or augment_pixels) and self.stored.family.encoders.keys() - {"text"}:
            raise DatasetError(f"{os.fspath(path)} holds codes or latents, which cannot be augmented. Remove that.")
        if augment is not None and not self.stored.reader.has_kind("audio"):
            raise DatasetError(f"augment changes waveforms, and {os.fspath(path)} has no audio. Remove it.")
        if augment_pixels is not None and not any(map(self.stored.reader.has_kind, ("image", "video"))):
            raise DatasetError(f"augment_pixels changes images and videos, and {os.fspath(path)} has none. Remove it.")
        if augment_pixels is not None and not augment_moves_nothing:
            refuse_boxes(self.stored.reader)
        self._arrangement = self.stored.arrangement(self.stored.layout.kind, pad_to=self.stored.padded_length(pad_to))

    def __repr__(self) -> str:
        stored = self.stored
        return (
            f"PackedDataset({stored.reader.location!r}, version={self.fingerprint[:12]!r}, "
            f"split={stored.options.split!r}): {len(self):,} packs of {stored.samples.rows:,} samples"
        )

    @property
    def fingerprint(self) -> str:
        """Names this version: it is a hash of the content."""
        return self.stored.reader.version.fingerprint

    @property
    def samples(self) -> pa.Table:
        """This split's samples, in manifest order. The methods that take a sample take its row here.

        The first use reads all of the index, which nothing else in training does.
        """
        return self.stored.reader.following(lambda: self.stored.samples.table)

    @property
    def vocab_size(self) -> int | None:
        """The size for `model.resize_token_embeddings`, where speech codes are ids. Otherwise it is None."""
        return self.stored.family.vocab_size

    @property
    def rejects(self) -> pa.Table:
        return self.stored.reader.rejects

    def __len__(self) -> int:
        return len(self.stored.pack_list)

    def __getitem__(self, pack: int) -> Batch:
        stored, run = self.stored, self.stored.pack_run(pack)
        if stored.layout.kind == "packed":
            stored.family.transformers_support.require_packs(stored.family.title)
        tokens, items = stored.read(run, stored.fetch_pack(pack))
        if stored.options.augment_pixels:
            turn, listing = self._turn_of(pack), int(stored.listing_of_pack[pack])
            seeds = ((*turn, listing, sample) for sample in self.pack_samples(pack))
            items = list(map(stored.augmented, items, seeds))
        if stored.options.dummy_media:
            tokens, items = stored.with_dummies(tokens, items)
        return stored.batch([run], tokens, items, self._arrangement)

    def set_epoch(self, epoch: int) -> None:
        """Give `augment_pixels` the epoch. This is needed only without an mmprep sampler, which does that itself."""
        self._epoch = int(epoch)

    def _turn_of(self, number: int) -> Turn:
        return getattr(number, "turn", None) or Turn(epoch=self._epoch)

    def _augmented(self, sample: int, items: list[Item]) -> list[Item]:
        return self.stored.augmented(items, (*self._turn_of(sample), 0, int(sample) % self.stored.samples.rows))

    def _read(self, sample: int, run: Run, fetched: Fetched | None = None) -> tuple[StoredTokens, list[list[Item]]]:
        tokens, (items,) = self.stored.read(run, fetched)
        return tokens, [self._augmented(sample, items)]

    def pack_samples(self, pack: int) -> list[int]:
        """Return the rows of `samples` in a pack, in order."""
        return self.stored.row("pack", pack, "samples")[0]

    def sample(self, sample: int) -> Batch:
        """Return one sample as the model's own processor would, with its labels. A pair is two padded rows."""
        run = self.stored.sample_run(sample)
        return self.stored.batch([run], *self._read(sample, run), self.stored.arrangement("alone"))

    def pair(self, sample: int) -> tuple[Batch, Batch]:
        """Return the chosen and the rejected side of a preference pair, each as `sample` gives a conversation."""
        if not self.stored.holds_pairs:
            task = self.stored.layout.task
            raise DatasetError(f'This dataset\'s task is "{task}". Build it with --set task=preference.')
        run = self.stored.sample_run(sample)
        chosen, rejected = self.stored.sequences(run, *self._read(sample, run))
        return chosen, rejected

    def media(self, sample: int) -> list[MediaItem]:
        """Return a sample's stored pixels and waveforms, in prompt order."""
        return [MediaItem.of(plan, data) for plan, data in self.stored.media(sample) if plan.encoded is None]

    def encoded(self, sample: int) -> dict[str, torch.Tensor]:
        """Return what the recipe's encoders have made of a sample, as int64 or float32.

        That is "audio_codes" [codebooks, frames]; "latent_mean" and "latent_logvar" [channels, T, H, W], as the VAE
        gives them; and "text_embeddings" [tokens, width], beside "empty_text_embeddings".
        """
        arrays = self.stored.task.encoded(self.stored.media(sample))
        return {
            name: torch.from_numpy(values.astype(np.float32 if values.dtype.kind == "f" else np.int64))
            for name, values in arrays.items()
        }

    def latents(
        self, batch: Mapping[str, Any], *, draw: bool = True, generator: torch.Generator | None = None
    ) -> torch.Tensor:
        """Draw the latents of a batch, or of what `encoded` gives, and normalise them by the VAE's own settings.

        Args:
            draw: False takes the mean.
        """
        if not isinstance(vae := self.stored.family.encoders.get("video"), VaeFacts):
            raise DatasetError("This dataset has no latents. Build it with --set encode.video=VAE.")
        return normalized_latents(batch, vae, draw=draw, generator=generator)

    def extras(self, sample: int) -> dict[str, Any]:
        """Return the fields of a sample's row that mmprep did not use."""
        return json_values.loads(self.stored.row("sample", sample, "extras")[0])

    def prompt(self, sample: int) -> Prompt:
        """Return what a rollout engine needs. The dataset's task must be "prompt"."""
        details = self.stored.details(sample)
        if not isinstance(details, PromptDetails):
            raise DatasetError(f'This dataset\'s task is "{self.stored.layout.task}". Build it with --set task=prompt.')
        family = self.stored.family
        items = self.stored.media(sample)
        tiled_for = None if all(family.engine_takes(plan) for plan, _ in items) else family.title
        items = items if tiled_for else self._augmented(sample, items)
        media, arguments = [MediaItem.of(*item) for item in items], family.engine_arguments([plan for plan, _ in items])
        return Prompt(details.ground_truth, details.raw_prompt_ids, media, tiled_for, arguments)

    def chunks(self, sample: int) -> list[Chunk]:
        """Return a sample's chunks. The recipe must have had a [chunks] section."""
        pool = self.stored.layout.focus_pool
        if pool is None:
            raise DatasetError("This dataset has no chunks. Build it with --set chunks.max_tokens=N.")
        shape = self.stored.family.block_shape()
        return [Chunk.of(plan, shape, pool) for plan in self.stored.details(sample).chunks]

    def pack_chunks(self, pack: int) -> list[list[Chunk]]:
        """Return the chunks of each sample of a pack. Shorter lists end in empty chunks, so all are as long."""
        lists = [self.chunks(sample) for sample in self.pack_samples(pack)]
        return [each + [Chunk(each[-1].end, each[-1].end)] * (max(map(len, lists)) - len(each)) for each in lists]

    def to_device(
        self,
        batch: Mapping[str, Any],
        device: torch.device | str | int,
        dtype: torch.dtype = torch.float32,
        *,
        non_blocking: bool = True,
    ) -> Batch:
        """Move a batch to `device`, and there turn its pixels into normalised `dtype`."""
        return self.stored.to_device(batch, device, dtype, non_blocking=non_blocking)

    def check_processor(self, processor: Any) -> None:
        """Raise `DatasetError` unless this dataset was built for `processor`, or for this bare tokenizer."""
        if not hasattr(getattr(processor, "tokenizer", processor), "backend_tokenizer"):
            raise TypeError("processor must be a processor or a tokenizer, as AutoProcessor.from_pretrained returns")
        if differences := processor_differences(self.stored.reader, processor):
            raise DatasetError(
                f"{self.stored.reader.location} was built for {self.stored.reader.version.model.name}, "
                f"and this processor has another {', '.join(differences)}. Build the dataset again with --model."
            )
        if kinds := kinds_written_otherwise(self.stored.reader, processor):
            raise DatasetError(
                f"This processor writes other tokens around {', '.join(kinds)} than {self.stored.reader.location} has, "
                "so a model would be served other tokens than it was trained on. That depends on the version of "
                'transformers: where the processor runs, `pip install "transformers>=5.27"`.'
            )


_OURS = ("index", "id", "group", "raw_prompt_ids", "multi_modal_data")


class SampleDataset(Dataset[dict[str, Any]]):
    """A dataset's samples one by one, for `DataLoader(samples, batch_sampler=…, collate_fn=samples.collate)`.

    An item holds the row's other fields, its `index`, `id` and `group`, and for the task "prompt" its
    `ground_truth`, `raw_prompt_ids` and `multi_modal_data`. Batches are padded to the longest sample, or to `pad_to`.
    Their pixels are normalised, whatever the dataset's `pixels`. Of preference pairs, a batch has a row for each
    chosen side and then one for each rejected side, and its lists have an entry for each pair.
    """

    def __init__(self, dataset: PackedDataset, *, pad_to: int | Literal["seq_len"] | None = None) -> None:
        self._dataset, self.stored = dataset, dataset.stored
        self._arrangement = self.stored.arrangement(
            "padded", pad_to=self.stored.padded_length(pad_to), for_generation=True
        )

    def __len__(self) -> int:
        return self.stored.samples.rows

    def __getitem__(self, sample: int) -> dict[str, Any]:
        name, group = self.stored.row("sample", sample, "id", "group")
        item = {(f"row_{key}" if key in _OURS else key): value for key, value in self._dataset.extras(sample).items()}
        item |= {"index": sample if isinstance(sample, Drawn) else int(sample), "id": name, "group": group}
        if self.stored.task.ends_with_generation_prompt:
            prompt = self._dataset.prompt(sample)
            item |= {"ground_truth": prompt.ground_truth, "raw_prompt_ids": prompt.raw_prompt_ids}
            item["multi_modal_data"] = TiledMedia(prompt.tiled_for) if prompt.tiled_for else prompt.multi_modal_data
        return item

    def collate(self, items: Sequence[dict[str, Any]]) -> Batch:
        """Return the model's arguments, left-padded, and each other field as a list; None where a row lacks it.

        `batch.for_generate()` gives those of them that `model.generate` takes.
        """
        runs = [self.stored.sample_run(item["index"]) for item in items]
        fetched = self.stored.fetch(runs)
        stored = [self._dataset._read(item["index"], run, fetched) for item, run in zip(items, runs, strict=True)]
        tokens, media = StoredTokens.joined([each for each, _ in stored]), [own for _, (own,) in stored]
        batch = ready_for_model(self.stored.batch(runs, tokens, media, self._arrangement))
        if self.stored.task.ends_with_generation_prompt or isinstance(self.stored.family.batch_format, Seq2SeqFormat):
            unwanted = {"labels", "decoder_input_ids"} | (set() if generate_takes_positions() else {"position_ids"})
            batch._generation_keys = tuple(key for key in batch if key not in unwanted)
        for key in dict.fromkeys(key for item in items for key in item):
            batch[f"row_{key}" if key in batch else key] = [item.get(key) for item in items]
        return batch
