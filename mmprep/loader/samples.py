"""Single samples, for trainers that make their own batches."""

from collections.abc import Sequence
from typing import Any, Literal

from torch.utils.data import Dataset

from mmprep.loader.batch import Batch, ready_for_model
from mmprep.loader.dataset import PackedDataset
from mmprep.loader.items import TiledMedia
from mmprep.models.batch_formats import Seq2SeqFormat, StoredTokens
from mmprep.models.transformers_versions import generate_takes_positions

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
        item |= {"index": int(sample), "id": name, "group": group}
        if self.stored.task.ends_with_generation_prompt:
            prompt = self._dataset.prompt(sample)
            item |= {"ground_truth": prompt.ground_truth, "raw_prompt_ids": prompt.raw_prompt_ids}
            item["multi_modal_data"] = TiledMedia(prompt.tiled_for) if prompt.tiled_for else prompt.multi_modal_data
        return item

    def collate(self, items: Sequence[dict[str, Any]]) -> Batch:
        """Return the model's arguments, left-padded, and each other field as a list; None where a row lacks it.

        `batch.for_generate()` gives those of them that `model.generate` takes.
        """
        samples = [item["index"] for item in items]
        fetched = self.stored.fetch([[sample] for sample in samples])
        stored = [self.stored.read([sample], fetched) for sample in samples]
        tokens, media = StoredTokens.joined([each for each, _ in stored]), [own for _, (own,) in stored]
        batch = ready_for_model(self.stored.batch(samples, tokens, media, self._arrangement))
        if self.stored.task.ends_with_generation_prompt or isinstance(self.stored.family.batch_format, Seq2SeqFormat):
            unwanted = {"labels"} if generate_takes_positions() else {"labels", "position_ids"}
            batch._generation_keys = tuple(key for key in batch if key not in unwanted)
        for key in dict.fromkeys(key for item in items for key in item):
            batch[f"row_{key}" if key in batch else key] = [item.get(key) for item in items]
        return batch
