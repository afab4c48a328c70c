"""A small random model of the checkpoint's config shows which batches give each sample the logits that it has alone."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal
from unittest import mock

import torch
from msgspec.structs import replace

from mmprep.models.processor import rope
from mmprep.models.processor.family import ProcessorFamily
from mmprep.models.processor.running import first_line
from mmprep.models.processor.tiny_model import tiny_decoder, tiny_model
from mmprep.models.transformers_versions import installed_release
from mmprep.oracles.flash import flash_attention, has_flash_attention
from mmprep.oracles.trial.calibration import Calibration, Sample
from mmprep.oracles.trial.learning import FAILURES

_Layout = Literal["packed", "padded"]
_TOLERANCE = 1e-3  # of the largest logit


class ModelError(Exception):
    """The small model cannot be made, or fails on some arguments."""


class Proof:
    def __init__(self, calibration: Calibration, folder: str, *, of_decoder: bool = False) -> None:
        """`of_decoder` takes the language model alone, which shows only how text attends."""
        self._calibration, self._folder, self._of_decoder = calibration, folder, of_decoder
        self._alone: dict[tuple[Sample, int], torch.Tensor] = {}
        self._alone_under_flash: dict[tuple[Sample, int], torch.Tensor] = {}
        try:
            with warnings.catch_warnings(action="ignore"):
                self._model = tiny_decoder(folder) if of_decoder else tiny_model(folder)
        except Exception as error:  # A model's code may raise anything when its sizes do not suit it.
            raise ModelError(f"no small model can be made of its config ({first_line(error)})") from error

    @torch.inference_mode()
    def _logits(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        try:
            with warnings.catch_warnings(action="ignore"):
                arguments = {key: each.float() if _is_half(each) else each for key, each in inputs.items()}
                if self._of_decoder:
                    logits = self._model(input_ids=inputs["input_ids"], use_cache=False)[0]
                else:
                    logits = self._model(**arguments | {"use_cache": False}).logits
        except Exception as error:
            raise ModelError(f"a small model of it fails ({first_line(error)})") from error
        if logits.shape[:2] != inputs["input_ids"].shape or not logits.isfinite().all():
            raise ModelError("a small model of it does not give logits for each token")
        return logits

    def alone(self, sample: Sample, variant: int = 0) -> torch.Tensor:
        """Return the logits for the processor's own output, or raise `ModelError`."""
        if (sample, variant) not in self._alone:
            self._alone[sample, variant] = self._logits(self._calibration.theirs((sample,), variant))[0]
        return self._alone[sample, variant]

    def failure(self, sample: Sample) -> str | None:
        """Say how the model fails on the processor's own output, if it does."""
        try:
            self.alone(sample)
        except ModelError as error:
            return str(error)
        return None

    def is_causal(self, sample: Sample) -> bool:
        """Say whether the text's logits are blind to the token that follows. If not, training would see its labels."""
        inputs, logits = self._calibration.theirs((sample,)), self.alone(sample)
        ids = inputs["input_ids"].clone()
        ids[0, -1] = self._calibration.tokenizer.encode("7").ids[-1]
        return _is_near(self._logits(inputs | {"input_ids": ids})[0, :-1], logits[:-1])

    def fault(self, family: ProcessorFamily, samples: list[Sample], layout: _Layout) -> str | None:
        """Put together those samples that may share a batch, and say what goes wrong, if anything does."""
        try:
            return self._difference(family, samples, layout)
        except (ModelError, *FAILURES) as error:
            return f"on a {layout} batch, {error}"

    def _difference(self, family: ProcessorFamily, samples: list[Sample], layout: _Layout) -> str | None:
        for group in _groups(family, samples):
            together, start = self._logits(self._calibration.ours(family, group, layout)), 0
            for number, sample in enumerate(group):
                alone = self.alone(sample, number)
                ours = together[0, start:] if layout == "packed" else together[number]
                if not _is_near(ours[: len(alone)], alone):
                    return f"in a {layout} batch, a small model of it gives other logits than for the samples alone"
                start += len(alone)
        return None

    def with_packing(self, family: ProcessorFamily, samples: list[Sample]) -> ProcessorFamily:
        """Return the family that packs, if that is right for this model, or else one that says why it does not."""
        try:
            rows = self._rope_rows(samples)
        except Exception as error:  # from the model's own `get_rope_index`
            return replace(family, why_padded=f"its positions cannot be worked out ahead ({first_line(error)})")
        faults = []
        # Some models need a pack's boundaries, and others hand them on to their vision tower, which they do not fit.
        for takes_boundaries in (True, False):
            candidate = replace(family, rope_rows=rows, packs_on=installed_release(), takes_boundaries=takes_boundaries)
            if (fault := self._packing_fault(candidate, samples)) is None:
                return candidate
            faults.append(fault)
        return replace(family, why_padded=faults[0])

    def _packing_fault(self, family: ProcessorFamily, samples: list[Sample]) -> str | None:
        try:
            return self.fault(family, samples, "packed") or self._flash_fault(family, samples)
        except Exception as error:
            return f"its positions cannot be worked out ahead ({first_line(error)})"

    def _flash_fault(self, family: ProcessorFamily, samples: list[Sample]) -> str | None:
        if not has_flash_attention(self._model):
            return None
        with flash_attention(self._model), mock.patch.object(self, "_alone", self._alone_under_flash):
            taken = [sample for sample in samples if self.failure(sample) is None]
            fault = self.fault(family, taken, "packed")
        if fault is None and taken != samples:
            # The model fails on the processor's own output, and yet may run a pack. It must then give the plain logits.
            with flash_attention(self._model), suppress(ModelError):
                fault = self._difference(family, samples, "packed")
        return fault and f"under flash attention, {fault}"

    def _rope_rows(self, samples: list[Sample]) -> int:
        with_media = [sample for sample in samples if sample]
        if not with_media or not rope.has_rope_index(self._folder):
            return 0
        return len(rope.rope_positions(self._folder, self._calibration.theirs((with_media[0],))))


def _groups(family: ProcessorFamily, samples: list[Sample]) -> Iterator[list[Sample]]:
    """Yield the samples that a build may put into one batch. A lone one is given a copy of itself for company."""
    by_key = defaultdict(list)
    for sample in samples:
        with suppress(*FAILURES):  # A build would reject such a row.
            by_key[family.shape_key(family.finish_plans([item.plan for item in sample]))].append(sample)
    yield from (group if len(group) > 1 else group * 2 for group in by_key.values())


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float16)


def _is_near(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max())
