"""A pack is compared with its samples alone: their tokens, boundaries and positions, and a tiny model's logits."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from mmprep.loader.dataset import PackedDataset
from mmprep.models.batch_formats import IGNORE, LOSS_WEIGHTS
from mmprep.models.processor.tiny_model import tiny_model
from mmprep.oracles.base import Reference
from mmprep.oracles.flash import flash_attention, has_flash_attention
from mmprep.verify.findings import Evidence, MismatchError
from mmprep.verify.sequences import StoredSequence, stored_sequences

PACKS_TO_RUN = 8  # of each split. A leak comes of the model and the layout, so a few packs show it, and each is slow.
_LOGIT_TOLERANCE = 1e-3  # of the largest logit
_KEYS_BY_TOKEN = ("input_ids", "tokens", "labels", "mm_token_type_ids", "loss_mask", LOSS_WEIGHTS)
_MODEL_ERRORS = (OSError, ValueError, RuntimeError, TypeError, KeyError, IndexError, AttributeError, ImportError)
BatchPlace = tuple[int, slice]  # a sequence's row in a batch, and its tokens there


class TinyModel:
    """The model is made when it is first needed, and serves every split."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self.why_absent = "no model of transformers takes this family's batches"

    @cached_property
    def network(self) -> Any:
        """This is the model, or None."""
        if not (self._reference.has_model and self._reference.checkpoint):
            return None
        try:
            return tiny_model(self._reference.checkpoint)
        except _MODEL_ERRORS as error:
            self.why_absent = f"no small model can be made of the checkpoint's config ({str(error)[:100]})"
            return None

    @torch.inference_mode()
    def logits(self, batch: Mapping[str, Any]) -> torch.Tensor:
        """Run the model on a batch as it stands, but without its labels."""
        arguments = {key: value for key, value in batch.items() if key not in ("labels", LOSS_WEIGHTS)}
        if "input_ids" not in batch:  # An encoder-decoder model would make this of the labels.
            arguments["decoder_input_ids"] = batch["labels"].clamp(min=0).roll(1, 1)
            arguments["decoder_input_ids"][:, 0] = self.network.config.decoder_start_token_id
        return self.network(**arguments).logits

    def rope_positions(self, inputs: Mapping[str, Any]) -> torch.Tensor | None:
        """Return the rows of M-RoPE that the model gives one sample, if it has a way to."""
        rope_index = getattr(getattr(self.network, "model", None), "get_rope_index", None)
        if rope_index is None:
            return None
        known = inspect.signature(rope_index).parameters  # Older versions take no other arguments.
        arguments = self._reference.rope_arguments(inputs)
        return rope_index(**{key: value for key, value in arguments.items() if key in known})[0][:, 0]


@dataclass
class _Pack:
    evidence: Evidence = field(default_factory=Evidence)
    fault: str | None = None
    positions: dict[StoredSequence, torch.Tensor] = field(default_factory=dict)  # each [rows, tokens]


class PackCheck:
    """This checks each pack of one split once, however many of its samples are asked about."""

    def __init__(self, dataset: PackedDataset, model: TinyModel) -> None:
        self._dataset, self._model = dataset, model
        self._packs: dict[int, _Pack] = {}
        self._runs = 0

    def check(self, pack: int, sequence: StoredSequence, inputs: Mapping[str, Any] | None, evidence: Evidence) -> None:
        """Check a sequence's positions and its pack. `inputs` is what the reference made of it, if anything."""
        if pack not in self._packs:
            self._packs[pack] = _Pack()
            try:
                self._check_pack(pack, self._packs[pack])
            except MismatchError as error:
                self._packs[pack].fault = str(error)
        found = self._packs[pack]
        if sequence in found.positions:
            self._check_positions(found.positions[sequence], inputs, evidence)
        evidence.add(found.evidence)
        if found.fault:
            raise MismatchError(f"in its pack, {pack}, {found.fault}")

    def _check_positions(self, ours: torch.Tensor, inputs: Mapping[str, Any] | None, evidence: Evidence) -> None:
        theirs = torch.arange(ours.shape[1])[None]
        if len(ours) > 1:
            rope = self._model.rope_positions(inputs) if inputs else None
            if rope is None:
                evidence.unchecked.append("M-RoPE positions, since the model's own could not be made")
                return
            theirs = torch.cat([theirs, rope])
        if not torch.equal(ours, theirs):
            token = int(torch.nonzero((ours != theirs).any(0))[0])
            raise MismatchError(f"position_ids differ from the model's at token {token}")
        evidence.checked.append("positions")

    def _check_pack(self, pack: int, result: _Pack) -> None:
        batch, samples = self._dataset[pack].with_labels(), self._dataset.pack_samples(pack)
        if not any(key in batch for key in _KEYS_BY_TOKEN):
            return
        # Of pairs, all the chosen sides come first.
        by_side = zip(*(stored_sequences(self._dataset, sample) for sample in samples), strict=True)
        sequences = [sequence for side in by_side for sequence in side]
        spans = dict(zip(sequences, self._spans(batch, [each.length for each in sequences]), strict=True))
        padding = torch.ones_like(next(batch[key] for key in _KEYS_BY_TOKEN if key in batch), dtype=torch.bool)
        for sequence, span in spans.items():
            padding[span] = False
            if "position_ids" in batch:
                result.positions[sequence] = torch.atleast_2d(batch["position_ids"][(..., *span)]).clone()
        for sequence, span in spans.items():
            alone = sequence.alone(self._dataset)
            for key in (key for key in _KEYS_BY_TOKEN if key in alone):
                if not torch.equal(batch[key][span], alone[key][0]):
                    raise MismatchError(f"{key} are not those of {sequence}")
        if "labels" in batch and (batch["labels"][padding] != IGNORE).any():
            raise MismatchError("padding is trained on")
        result.evidence.checked.append("pack boundaries")
        self._check_logits(batch, spans, result.evidence)

    def _spans(self, batch: Mapping[str, Any], lengths: list[int]) -> list[BatchPlace]:
        """Work out from the sequences' lengths where they lie, and hold the batch's own boundaries to that."""
        layout = self._dataset.stored.layout
        if layout.kind != "packed":
            is_left_padded = self._dataset.stored.task.ends_with_generation_prompt
            spans = [(row, slice(-n, None) if is_left_padded else slice(n)) for row, n in enumerate(lengths)]
            if "input_ids" in batch:
                mask = torch.zeros_like(batch["input_ids"])
                for span in spans:
                    mask[span] = 1
                if not torch.equal(batch.get("attention_mask", mask[:0]), mask):
                    raise MismatchError("attention_mask does not cover just the samples")
            return spans
        sizes = [length + -length % layout.align for length in lengths]
        starts = torch.tensor([0, *sizes]).cumsum(0).tolist()
        boundaries = {
            "cu_seq_lens_q": starts,
            "cu_seq_lens_k": starts,
            "max_length_q": max(sizes),
            "max_length_k": max(sizes),
        }
        if "packed_seq_params" in batch:
            unpadded = torch.tensor([0, *lengths]).cumsum(0).tolist()
            boundaries = {f"cu_seqlens_{side}": unpadded for side in ("q", "kv")}
            boundaries |= {f"cu_seqlens_{side}_padded": starts for side in ("q", "kv")}
        stated = batch.get("packed_seq_params", batch)
        left_out = self._dataset.stored.family.transformers_support.unwanted_keys()
        for key, value in boundaries.items():
            if key in left_out:
                continue
            if key not in stated or torch.as_tensor(stated[key]).tolist() != value:
                raise MismatchError(f"{key} does not give the boundaries of the samples")
        return [(0, slice(start, start + length)) for start, length in zip(starts, lengths, strict=False)]

    def _check_logits(
        self, batch: Mapping[str, Any], spans: dict[StoredSequence, BatchPlace], evidence: Evidence
    ) -> None:
        if self._model.network is None:
            evidence.unchecked.append(f"pack logits, since {self._model.why_absent}")
            return
        if self._runs >= PACKS_TO_RUN:
            evidence.unchecked.append(f"pack logits, which are run for the first {PACKS_TO_RUN} packs of a split")
            return
        self._runs += 1
        is_checked = self._compare_logits(batch, spans, evidence, "pack logits")
        if is_checked and self._dataset.stored.layout.kind == "packed" and has_flash_attention(self._model.network):
            with flash_attention(self._model.network):
                try:
                    self._compare_logits(batch, spans, evidence, "pack logits under flash attention")
                except MismatchError as error:
                    raise MismatchError(f"under flash attention {error}") from error

    def _compare_logits(
        self, batch: Mapping[str, Any], spans: dict[StoredSequence, BatchPlace], evidence: Evidence, check: str
    ) -> bool:
        """Raise `MismatchError` unless each sequence has the logits that it has alone. Say whether that was run."""
        try:
            alone = {sequence: self._model.logits(sequence.alone(self._dataset))[0] for sequence in spans}
        except _MODEL_ERRORS as error:
            evidence.unchecked.append(f"{check}, since the small model fails on a sample ({str(error)[:100]})")
            return False
        try:
            together = self._model.logits(batch)
        except _MODEL_ERRORS as error:
            if "seq_idx" not in batch:
                raise MismatchError(f"the model fails, though it takes each sample: {str(error)[:200]}") from error
            evidence.unchecked.append(f"{check}, since packed linear attention needs its GPU kernels")
            return False
        for sequence, span in spans.items():
            distance = float((together[span] - alone[sequence]).abs().max())
            if not distance <= _LOGIT_TOLERANCE * float(alone[sequence].abs().max()):
                raise MismatchError(f"the logits of {sequence} are {distance:.2g} from those of it run alone")
        evidence.checked.append(check)
        return True
