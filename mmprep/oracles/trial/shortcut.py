"""A processor turns pixels into floats, and storing turns them back. The trial finds whether both can be skipped."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from mmprep.common.hashing import key_of
from mmprep.media.processed import ProcessedItem, Tensor
from mmprep.models.processor import items
from mmprep.models.processor.family import ProcessorFamily
from mmprep.oracles.trial.calibration import Calibration, Sample, TrialMedia, awkward_item, sampled_by_processor
from mmprep.oracles.trial.learning import FAILURES, with_facts


def with_shortcut(calibration: Calibration, family: ProcessorFamily, media: TrialMedia) -> ProcessorFamily:
    """Return the family that takes these pixels from the processor as uint8, if that gives what its floats give.

    It does not if the processor pads after normalising, or resizes floats.
    """
    kind = media.first.plan.kind
    if kind == "audio":
        return family
    facts, trial_items = family.media[kind], [media.first, media.unlike, media.blank]
    if facts.samples_frames:
        trial_items.append(sampled_by_processor(family))
    with suppress(*FAILURES):  # A build would reject it too.
        calibration.items(family, (awkward := awkward_item(family, kind),))
        trial_items.append(awkward)
    samples: list[Sample] = [(item,) for item in trial_items]
    if facts.depends_on_batching:
        samples.append((media.first, media.alike))
    try:
        cases = [_Case(calibration, family, sample) for sample in samples]
    except FAILURES:
        return family

    channels = {}
    for key, tensor in cases[0].by_floats.items():
        if tensor.quantisation is not None:
            fitting = (place for place in _channel_places(tensor) if all(case.agrees(key, place) for case in cases))
            channels[key] = next(fitting, tensor.quantisation.run)
    if not channels or not all(case.agrees(key, channels.get(key)) for case in cases for key in case.keys):
        return family
    return replace(with_facts(family, kind, channels=channels), behaviour=key_of(family.behaviour, channels).hex())


class _Case:
    """The first item of a sample is processed in both ways."""

    def __init__(self, calibration: Calibration, family: ProcessorFamily, sample: Sample) -> None:
        self._family = family
        self._plan, stored = calibration.items(family, sample)[0]
        self.by_floats = ProcessedItem.from_array(stored).tensors
        self._unscaled = items.on_media(family, self._plan, sample[0].decoded, unscaled=True).tensors
        self.keys = self.by_floats.keys() | self._unscaled.keys()

    def agrees(self, key: str, channels: int | None) -> bool:
        if key not in self.by_floats or key not in self._unscaled:
            return False
        return items.of_unscaled(self._family, self._plan, self._unscaled[key], channels).equals(self.by_floats[key])


def _channel_places(tensor: Tensor) -> Iterator[int]:
    """Yield what `KindFacts.channels` may be for such a tensor. An axis holds for all sizes, and so comes first."""
    assert tensor.quantisation is not None
    yield from (axis for axis in range(-len(tensor.shape), 0) if tensor.shape[axis] == 3)
    yield tensor.quantisation.run
