"""Most samples are one sequence, and a preference pair is two. The checks take one sequence at a time."""

from dataclasses import dataclass
from typing import Any

from mmprep.loader.batch import Batch
from mmprep.loader.dataset import PackedDataset
from mmprep.rows.parsed import Pair, ParsedRow
from mmprep.verify.findings import MismatchError


@dataclass(frozen=True)
class StoredSequence:
    """This is one sequence of a stored sample."""

    sample: int
    side: str  # "chosen" or "rejected", or empty if the sample has no other sequence
    length: int
    media: tuple[int, ...]  # rows of the table of media

    def __str__(self) -> str:
        return f"the {self.side} side of sample {self.sample}" if self.side else f"sample {self.sample}"

    def alone(self, dataset: PackedDataset) -> Batch:
        """Return the model's arguments for this sequence, as a user gets them."""
        if not self.side:
            return dataset.sample(self.sample).with_labels()
        return dataset.pair(self.sample)[dataset.stored.task.sequence_names.index(self.side)]


def stored_sequences(dataset: PackedDataset, sample: int) -> list[StoredSequence]:
    stored = dataset.stored
    length, media = stored.row("sample", sample, "length", "media")
    spans = stored.task.sequences(stored.details(sample), length, len(media))
    return [
        StoredSequence(sample, side, span.tokens.stop - span.tokens.start, tuple(media[span.media]))
        for side, span in zip(stored.task.sequence_names, spans, strict=True)
    ]


def parsed_sequences(parsed: ParsedRow[Any]) -> list[ParsedRow[Any]]:
    """Return each sequence of a parsed row, as a row of its own."""
    if not isinstance(pair := parsed.content, Pair):
        return [parsed]
    first = pair.chosen_media
    return [ParsedRow(pair.chosen, parsed.media[:first]), ParsedRow(pair.rejected, parsed.media[first:])]


def check_pair_cut(lengths: list[int], lost: list[int], side: str) -> None:
    """Raise `MismatchError` unless two sides, which have these tokens left and lost, were cut as one."""
    if not any(lost):
        raise MismatchError("it is said to be cut, and both its sides are whole")
    if side == "left" and lost[0] != lost[1]:
        raise MismatchError(f"its sides have lost {lost[0]:,} and {lost[1]:,} tokens, so their prompts differ")
    if side != "left" and any(count and length < max(lengths) for length, count in zip(lengths, lost, strict=True)):
        raise MismatchError("its shorter side is cut, where the longer should yield first")
