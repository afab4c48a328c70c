"""A model answers the samples of a split, from their stored tokens and media."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from mmprep.common import json_values
from mmprep.common.arrays import to_numpy, windows
from mmprep.errors import DatasetError
from mmprep.loader.compatibility import check_model
from mmprep.loader.dataset import PackedDataset
from mmprep.loader.stored_split import StoredSplit
from mmprep.media.frames import Item
from mmprep.models.batch_formats import TRAINED, TYPE_SHIFT, MegatronFormat, Seq2SeqFormat, StoredTokens
from mmprep.models.transformers_versions import generate_takes_positions
from mmprep.rows.parsed import Document
from mmprep.tasks.base import StoredSamples
from mmprep.terminal.progress import TerminalReporter

_COLUMNS = pa.schema(dict.fromkeys(("id", "source_name", "reference", "prediction"), pa.large_string()))
_FOR_TRAINING = ("labels", "decoder_input_ids")


class _Question(NamedTuple):
    sample: int
    tokens: StoredTokens
    media: list[Item]
    reference: str | None
    options: dict[str, Any]  # for `generate`


def generate(model: Any, processor: Any, dataset: PackedDataset, *, batch_size: int = 8, **options: Any) -> pa.Table:
    """Return a table of each sample's `id`, `source_name`, `reference` and `prediction`, in the order of `samples`.

    A conversation is given up to its last answer, which is the reference. A prompt's reference is its ground truth,
    and that of speech its transcript. Pixels are never augmented.

    Args:
        processor: the model's processor, or its tokenizer.
        options: for `model.generate`, such as `max_new_tokens`.
    """
    stored, tokenizer = _checked(model, processor, dataset), getattr(processor, "tokenizer", processor)
    settings = vars(options.get("generation_config") or model.generation_config) | options
    if batch_size < 1 or (settings.get("num_return_sequences") or 1) > 1:
        raise ValueError("batch_size must be at least 1, and num_return_sequences 1")
    # For beams, transformers repeats each row of an argument, and a row of pixels need not be one sample's.
    if (settings.get("num_beams") or 1) > 1 and stored.family.batch_format.has_media_tokens and stored.family.kinds:
        batch_size = 1

    answerer, count = _Answerer(model, tokenizer, stored), stored.samples.rows
    references: list[str | None] = [None] * count
    predictions, was_training = [""] * count, model.training
    model.eval()
    try:
        with TerminalReporter(quiet=False).progress("Generating", count, "samples") as advance:
            for questions in answerer.batches(batch_size):
                for question, prediction in zip(questions, answerer.predictions(questions, options), strict=True):
                    references[question.sample], predictions[question.sample] = question.reference, prediction
                advance(len(questions))
    finally:
        model.train(was_training)
    table = stored.samples.select(["id", "source_name"])
    return pa.table([*table.columns, references, predictions], schema=_COLUMNS)


def _checked(model: Any, processor: Any, dataset: PackedDataset) -> StoredSplit:
    if not isinstance(dataset, PackedDataset):
        raise TypeError("dataset must be an mmprep.PackedDataset, such as PackedDataset(path, split='validation')")
    stored, where = dataset.stored, dataset.stored.reader.location
    if not stored.task.needs_model or stored.task.content_type is Document or stored.family.encoders:
        raise DatasetError(f'{where} has the task "{stored.layout.task}", and so no questions to answer.')
    if isinstance(stored.family.batch_format, MegatronFormat):
        raise DatasetError(f"{where} holds batches for Megatron. Build it with a model of transformers.")
    if not len(dataset):
        raise DatasetError(f"This split of {where} is empty. For a validation split, build with split.validation.")
    check_model(stored, model, processor)
    return stored


@dataclass(frozen=True)
class _Answerer:
    model: Any
    tokenizer: Any
    stored: StoredSplit

    @property
    def _is_speech(self) -> bool:
        return isinstance(self.stored.family.batch_format, Seq2SeqFormat)

    def batches(self, size: int) -> Iterator[list[_Question]]:
        """Yield samples of like length that may share a batch. The longest come first, so a lack of memory shows."""
        family = self.stored.family
        size = size if getattr(family, "shares_batches", True) else 1
        order = np.argsort(-to_numpy(self.stored.samples.column("length")), kind="stable").tolist()

        def kind_of(question: _Question) -> tuple[int, str]:
            return family.shape_key([plan for plan, _ in question.media]), str(question.options)

        for window in windows(len(order), size):
            for _, alike in groupby(sorted(map(self._question, order[window]), key=kind_of), kind_of):
                yield list(alike)

    def _question(self, sample: int) -> _Question:
        stored, details = self.stored, self.stored.details(sample)
        tokens, (media,) = stored.read(stored.sample_run(sample), as_stored=True)
        if self._is_speech:
            ids = [*tokens.input_ids.tolist(), details.last_token]
            return _Question(sample, tokens, media, self._text(ids), self._speech_options(ids))
        if stored.task.ends_with_generation_prompt:
            truth = details.ground_truth
            reference = truth if truth is None or isinstance(truth, str) else json_values.dumps(truth)
            return _Question(sample, tokens, media, reference, {})

        first = stored.task.sequences(details, len(tokens.input_ids), len(media))[0]  # of a pair, the chosen side
        is_trained = (tokens.token_flags[first.tokens] & TRAINED).astype(np.int8)
        start, stop = np.flatnonzero(np.diff(is_trained, prepend=0, append=0))[-2:].tolist()
        media, later_tokens = (
            media[first.media],
            np.count_nonzero(tokens.token_flags[first.tokens][start:] >> TYPE_SHIFT),
        )
        while later_tokens > 0:  # Media may follow the last answer.
            later_tokens -= stored.family.media_tokens(media.pop()[0])
        return _Question(sample, tokens.part(0, start), media, self._text(tokens.input_ids[start:stop].tolist()), {})

    def _speech_options(self, ids: list[int]) -> dict[str, Any]:
        """Return the language and the task that a transcript's first tokens state."""
        language, task = self.tokenizer.convert_ids_to_tokens(ids[1:3])
        if task not in ("<|transcribe|>", "<|translate|>"):
            return {}
        return {"language": language, "task": task.strip("<|>")}

    def predictions(self, questions: list[_Question], options: dict[str, Any]) -> list[str]:
        stored, device = self.stored, self.model.device
        samples = StoredSamples(
            StoredTokens.joined([each.tokens for each in questions]), [each.media for each in questions], list
        )
        batch = stored.sequence_batch(samples, stored.arrangement("padded", for_generation=True))
        batch = stored.to_device(batch, device, self.model.dtype, non_blocking=False)
        unwanted = _FOR_TRAINING if generate_takes_positions() else (*_FOR_TRAINING, "position_ids")
        inputs = {key: value for key, value in batch.items() if key not in unwanted}
        if self._is_speech:
            inputs["input_features"] = inputs["input_features"].to(self.model.dtype)
        with torch.no_grad():
            output = self.model.generate(**inputs, **questions[0].options | options)
        sequences = output if isinstance(output, torch.Tensor) else output["sequences"]
        return list(map(self._text, sequences[:, 0 if self._is_speech else inputs["input_ids"].shape[1] :].tolist()))

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()
