"""A batch format turns stored tokens into a model's arguments, in the way of transformers, Megatron or seq2seq."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from mmprep.common.arrays import offsets_of, ranges
from mmprep.packing.buckets import round_up

IGNORE = -100
LOSS_WEIGHTS = "loss_weights"
FLASH_ATTENTION_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


# A token's flags: bit 0 says that it is trained on, and the bits above hold its type.
TRAINED = 1


TYPE_SHIFT = 1


@dataclass(frozen=True)
class StoredTokens:
    """These are the tokens of some samples, one sample after another."""

    lengths: np.ndarray
    input_ids: np.ndarray
    token_flags: np.ndarray
    positions: np.ndarray | None = None
    last_tokens: np.ndarray | None = None  # each sample's last label, where labels are shifted
    loss_weights: np.ndarray | None = None  # float32, in line with the flags; set if the dataset has any

    @classmethod
    def joined(cls, pieces: Sequence["StoredTokens"]) -> "StoredTokens":
        names = [name for name, value in vars(pieces[0]).items() if value is not None]
        return cls(**{name: np.concatenate([getattr(piece, name) for piece in pieces]) for name in names})

    def part(self, start: int, stop: int) -> "StoredTokens":
        """Return a run of the tokens as one sample. Its labels must not be shifted."""
        by_token = ("input_ids", "token_flags", "positions", "loss_weights")
        arrays = {name: values[start:stop] for name in by_token if (values := getattr(self, name)) is not None}
        return StoredTokens(np.array([stop - start]), **arrays)


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    """This says how samples lie in a batch.

    "packed" joins them into one row, and "padded" gives each a row. "alone" is one sample as the model's processor
    returns it, which leaves positions to the model.
    """

    kind: Literal["packed", "padded", "alone"]
    pad_token_id: int
    align: int = 1  # Each sample is padded to a multiple of this.
    pad_to: int | None = None
    for_generation: bool = False  # Padding then goes on the left, where the format allows it.


@dataclass(frozen=True)
class _Grid:
    """This says where each sample's tokens go in an array of `shape`, counted row by row."""

    shape: tuple[int, int]
    starts: np.ndarray
    lengths: np.ndarray
    segments: np.ndarray  # the length of each sample with its padding, and in a pack of any padding after them all

    @classmethod
    def of(cls, lengths: np.ndarray, arrangement: Arrangement, *, pad_left: bool = False) -> "_Grid":
        sizes, pad_to = round_up(lengths, arrangement.align), arrangement.pad_to
        needed = int(sizes.sum() if arrangement.kind == "packed" else lengths.max())
        if pad_to is not None and needed > pad_to:
            raise ValueError(f"pad_to is {pad_to:,}, and a row has {needed:,} tokens; raise it")
        if arrangement.kind == "packed":
            segments = np.append(sizes, pad_to - needed) if pad_to is not None and pad_to > needed else sizes
            return cls((1, int(segments.sum())), offsets_of(sizes)[:-1], lengths, segments)
        width = needed if arrangement.kind == "alone" else pad_to or int(sizes.max())
        starts = np.arange(len(lengths)) * width + (width - lengths if pad_left else 0)
        return cls((len(lengths), width), starts, lengths, np.full(len(lengths), width))

    @cached_property
    def _places(self) -> np.ndarray:
        return ranges(self.starts, self.lengths)

    def spread(self, values: np.ndarray | int, fill: int, dtype: type = np.int64) -> np.ndarray:
        """Return an array with a value for each token in its place, and `fill` as the padding."""
        result: np.ndarray = np.full(self.shape[0] * self.shape[1], fill, dtype)
        result[self._places] = values
        return result.reshape(self.shape)

    def counting_tokens(self) -> np.ndarray:
        """Return positions that count each sample's tokens from 0, and are 0 in the padding."""
        return self.spread(ranges(np.zeros_like(self.lengths), self.lengths), 0)

    def counting_segments(self) -> np.ndarray:
        """Return positions that run on through a sample's padding, and so restart only where a segment does."""
        return ranges(np.zeros_like(self.segments), self.segments).reshape(self.shape)


def _labels(tokens: StoredTokens, grid: _Grid) -> np.ndarray:
    """Return each trained token as its own label; or where labels are shifted, the token after it."""
    targets = tokens.input_ids.astype(np.int64)
    if tokens.last_tokens is not None:
        targets = np.roll(targets, -1)
        targets[np.cumsum(tokens.lengths) - 1] = tokens.last_tokens
    return grid.spread(np.where(tokens.token_flags & TRAINED, targets, IGNORE), IGNORE)


def _loss_weights(tokens: StoredTokens, grid: _Grid) -> np.ndarray:
    """Return each label's weight, and 0 where there is no label."""
    weights = 1.0 if tokens.loss_weights is None else tokens.loss_weights
    return grid.spread((tokens.token_flags & TRAINED) * weights, 0, np.float32)


class BatchFormat:
    """This base lays out no tokens, which suits a task that has none."""

    shifts_labels: ClassVar[bool] = False  # A label is then the next token, and a sample is stored one token shorter.
    has_media_tokens: ClassVar[bool] = False  # whether media takes places among the tokens

    @property
    def own_token_keys(self) -> tuple[str, ...]:
        """The arguments with a value for each token that depend on the checkpoint."""
        return ()

    def token_inputs(self, tokens: StoredTokens, arrangement: Arrangement) -> dict[str, Any]:
        """Return the model's arguments apart from its media."""
        return {}


@dataclass(frozen=True, kw_only=True)
class TransformersFormat(BatchFormat):
    """A model of transformers tells packed samples apart by their positions, but only with no mask and no cache."""

    has_media_tokens = True

    with_token_types: bool = False  # `mm_token_type_ids`
    with_seq_idx: bool = False  # for linear attention, when packed

    def token_inputs(self, tokens: StoredTokens, arrangement: Arrangement) -> dict[str, Any]:
        grid = _Grid.of(tokens.lengths, arrangement, pad_left=arrangement.for_generation)
        inputs: dict[str, Any] = {
            "input_ids": grid.spread(tokens.input_ids, arrangement.pad_token_id),
            "labels": _labels(tokens, grid),
        }
        if tokens.loss_weights is not None:
            inputs[LOSS_WEIGHTS] = _loss_weights(tokens, grid)
        if self.with_token_types:
            inputs["mm_token_type_ids"] = grid.spread(tokens.token_flags >> TYPE_SHIFT, 0)
        if arrangement.kind == "packed":
            inputs |= self._boundaries(grid)
        else:
            inputs["attention_mask"] = grid.spread(1, 0)
        if arrangement.kind != "alone":
            inputs["position_ids"] = self._positions(tokens, grid, is_packed=arrangement.kind == "packed")
            if not arrangement.for_generation:
                inputs["use_cache"] = False
        return inputs

    def laid_out(self, values: np.ndarray, tokens: StoredTokens, arrangement: Arrangement) -> np.ndarray:
        """Return a value for each token in the place of its id, and 0 in the padding."""
        return _Grid.of(tokens.lengths, arrangement, pad_left=arrangement.for_generation).spread(values, 0)

    def _positions(self, tokens: StoredTokens, grid: _Grid, *, is_packed: bool) -> np.ndarray:
        """Return [batch, length]; or for M-RoPE [4, batch, length], with the text positions first."""
        text_positions = grid.counting_segments() if is_packed else grid.counting_tokens()
        if tokens.positions is None:
            return text_positions
        is_token = grid.spread(1, 0) == 1
        rows = (np.where(is_token, grid.spread(row, 0), text_positions) for row in tokens.positions.T)
        return np.stack([text_positions, *rows])

    def _boundaries(self, grid: _Grid) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        if self.with_seq_idx:
            inputs["seq_idx"] = np.repeat(np.arange(len(grid.segments), dtype=np.int32), grid.segments)[None]
        for side in "qk":
            inputs[f"cu_seq_lens_{side}"] = offsets_of(grid.segments).astype(np.int32)
            inputs[f"max_length_{side}"] = int(grid.segments.max())
        return inputs


class MegatronFormat(BatchFormat):
    """Megatron takes shifted labels with a loss mask, and packs with the arguments of its `PackedSeqParams`."""

    shifts_labels = True
    has_media_tokens = True

    def token_inputs(self, tokens: StoredTokens, arrangement: Arrangement) -> dict[str, Any]:
        grid = _Grid.of(tokens.lengths, arrangement)
        inputs: dict[str, Any] = {
            "tokens": grid.spread(tokens.input_ids, arrangement.pad_token_id),
            "labels": _labels(tokens, grid),
            "loss_mask": _loss_weights(tokens, grid),
            "position_ids": grid.counting_segments(),
        }
        if arrangement.kind == "packed":
            inputs["packed_seq_params"] = self._packed_seq_params(grid)
        return inputs

    def _packed_seq_params(self, grid: _Grid) -> dict[str, Any]:
        lengths = np.append(grid.lengths, grid.segments[len(grid.lengths) :])  # Padding at the end is a sequence too.
        fields: dict[str, Any] = {"qkv_format": "thd"}
        for side in ("q", "kv"):
            fields[f"cu_seqlens_{side}"] = offsets_of(lengths).astype(np.int32)
            fields[f"cu_seqlens_{side}_padded"] = offsets_of(grid.segments).astype(np.int32)
            fields[f"max_seqlen_{side}"] = int(grid.segments.max())
        return fields


class Seq2SeqFormat(BatchFormat):
    """An encoder-decoder model takes labels alone, and makes its decoder's input from them."""

    shifts_labels = True

    def token_inputs(self, tokens: StoredTokens, arrangement: Arrangement) -> dict[str, Any]:
        grid = _Grid.of(tokens.lengths, arrangement)
        inputs = {"labels": _labels(tokens, grid)}
        if tokens.loss_weights is not None:  # The model is then given no labels.
            inputs["decoder_input_ids"] = grid.spread(tokens.input_ids, arrangement.pad_token_id)
            inputs[LOSS_WEIGHTS] = _loss_weights(tokens, grid)
        return inputs
