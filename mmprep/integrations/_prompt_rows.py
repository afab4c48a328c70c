"""Stored prompts are shown to TRL as the rows of a table, and give the model their own tokens and media."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
import torch
from torch.utils.data import Dataset

from mmprep.common import json_values
from mmprep.common.arrays import occurrences, to_numpy
from mmprep.errors import UsageError
from mmprep.export.rows import RowMaker
from mmprep.loader.dataset import PackedDataset, SampleDataset
from mmprep.loader.drawn import Turn, drawn
from mmprep.models.base import TOKEN_TYPES

STORED = "mmprep_prompt"  # the key of a row's `StoredPrompt`
_TAG = re.compile(f"<({'|'.join(TOKEN_TYPES)})>")
# TRL reads the columns of these names itself, or gives a reward function arguments of its own under them.
_TRLS = {"prompt", "prompts", "completion", "completions", "completion_ids", "image", "images", "environment"}
_TRLS |= {"environments", "trainer_state", "log_extra", "log_metric"}
_OURS = {"id", "source_name", "ground_truth", STORED}


@dataclass(frozen=True)
class StoredPrompt:
    dataset: int  # which of the trainer's
    sample: int
    repeat: int  # With the next two, this seeds its augmentation.
    seed: int = 0
    epoch: int = 0


class PromptRows(Dataset[dict[str, Any]]):
    """There is a row for each prompt of an epoch, so a repeated source has each of its own several times."""

    def __init__(self, dataset: PackedDataset, *, number: int) -> None:
        self.dataset, self._number, self._samples = dataset, number, dataset.stored.epoch_samples()
        self._repeats = occurrences(self._samples)
        # As in a table, a row has None for each field that only others have.
        extras = (text for chunk in dataset.stored.samples.column("extras").chunks for text in chunk.to_pylist())
        self._fields = list(dict.fromkeys(key for text in extras for key in json_values.loads(text)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_row_maker"}

    @cached_property
    def _row_maker(self) -> RowMaker:
        return RowMaker(self.dataset.stored.reader, file_of=str)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        stored, sample = self.dataset.stored, int(self._samples[index])
        made, extras = self._row_maker.row(stored.sample_run(sample)), self.dataset.extras(sample)
        row = dict.fromkeys(("answer", "solution"), made["ground_truth"])  # as reward functions commonly name it
        row |= {f"row_{key}" if key in _TRLS | _OURS else key: extras.get(key, row.get(key)) for key in self._fields}
        row["id"], row["source_name"] = stored.row("sample", sample, "id", "source_name")
        has_media = any(f"{kind}s" in made for kind in TOKEN_TYPES)
        return row | {
            "prompt": [turn | {"content": _parts(turn["content"])} if has_media else turn for turn in made["messages"]],
            "ground_truth": made["ground_truth"],
            STORED: StoredPrompt(self._number, sample, int(self._repeats[index])),
        }

    def token_ids(self, prompt: StoredPrompt) -> list[int]:
        return self.dataset.stored.tokens(prompt.sample).input_ids.tolist()

    def model_arguments(self, prompts: list[StoredPrompt], ids: torch.Tensor, dtype: torch.dtype) -> dict[str, Any]:
        """Return all that the model needs beside `ids`, whose rows hold these prompts, and maybe their completions."""
        samples = [drawn(each.sample, turn=Turn(each.seed, each.epoch, each.repeat)) for each in prompts]
        batch = SampleDataset(self.dataset).collate([{"index": sample} for sample in samples])
        batch = self.dataset.to_device(batch, ids.device, dtype)
        arguments = batch.for_generate()
        prompt_ids, is_token = arguments.pop("input_ids"), arguments.pop("attention_mask") == 1

        # Both are padded on the left, so all prompts end in one column. The longest shows which.
        longest = int(is_token.sum(1).argmax())
        own = prompt_ids[longest][is_token[longest]]
        starts = (ids[longest].unfold(0, len(own), 1) == own).all(1).nonzero()
        if not len(starts):
            raise UsageError("TRL has changed the tokens of a stored prompt, which would then not match its media.")
        past_the_end = torch.arange(ids.shape[1], device=ids.device) - (int(starts[0]) + len(own) - 1)
        columns = (prompt_ids.shape[1] - 1 + past_the_end).clamp(0, prompt_ids.shape[1] - 1)
        for key in arguments.keys() & {"position_ids", "mm_token_type_ids", *batch._token_keys}:
            arguments[key] = arguments[key][..., columns]  # A completion is text, as the end of its prompt is.
        if "position_ids" in arguments:
            arguments["position_ids"] += past_the_end.clamp(min=0)
        return arguments

    def control_ids(self) -> set[int]:
        """Return the tokens that stand for media, or around it."""
        reader = self.dataset.stored.reader
        tokenizer: Any = tokenizers.Tokenizer.from_buffer(reader.tokenizer_json())
        around = set() if reader.family.needs_trial else set(reader.family.control_texts(tokenizer.id_to_token))
        found = {tokenizer.token_to_id(text) for text in around} | set(reader.family.media_token_ids().values())
        return found - {None}

    def use_the_same_encoders(self) -> bool:
        counts = (to_numpy(self.dataset.stored.samples.column(f"{kind}_tokens")) for kind in TOKEN_TYPES)
        return all(np.all(each) or not np.any(each) for each in counts)


def _parts(text: str) -> list[dict[str, str]]:
    """Return a turn's content as TRL gives it for a prompt with media."""
    pieces = _TAG.split(text)  # Tags are at the odd places.
    return [{"type": piece} if at % 2 else {"type": "text", "text": piece} for at, piece in enumerate(pieces) if piece]
