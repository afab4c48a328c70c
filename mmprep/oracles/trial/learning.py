"""What a processor does with one kind of media is learnt from its outputs, and each thing learnt is then checked."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from mmprep.common.hashing import checksum, key_of
from mmprep.errors import DatasetError, RowError
from mmprep.io.types import Kind
from mmprep.media.processed import ProcessedItem, Tensor
from mmprep.models.processor import items
from mmprep.models.processor.facts import KindFacts, TokenArgument
from mmprep.models.processor.family import ProcessorFamily, dummy_bytes
from mmprep.models.processor.joining import Join, Joined, Rule
from mmprep.oracles.base import any_of
from mmprep.oracles.trial.calibration import (
    Calibration,
    DifferenceError,
    Sample,
    TrialItem,
    TrialMedia,
    require_equal,
    sampled_by_processor,
    trial_media,
)

FAILURES = (DifferenceError, RowError, DatasetError)
_FILLS = (0, -1, 1)


def with_kind(calibration: Calibration, family: ProcessorFamily, kind: Kind) -> tuple[ProcessorFamily, TrialMedia]:
    """Return the family that also takes this kind of media, and its trial media; or raise one of `FAILURES`."""
    part = calibration.runner.part(kind)
    if kind == "audio":
        family = replace(family, sample_rate=part.sampling_rate)
    media, failures = trial_media(family, kind), []
    for marker in _markers(calibration, media.first):  # Some processors need, or replace, the tokens around their own.
        try:
            return _with_marker(calibration, family, media, marker), media
        except FAILURES as error:
            failures.append(error)
    raise failures[0]


def _with_marker(calibration: Calibration, family: ProcessorFamily, media: TrialMedia, marker: str) -> ProcessorFamily:
    kind = media.first.plan.kind
    part = calibration.runner.part(kind)
    singles = [(media.first,), (media.unlike,)]
    facts = KindFacts(marker=marker, samples_frames=bool(getattr(part, "do_sample_frames", False)))
    by_token = {key: TokenArgument() for key in _keys_by_token(calibration, singles)} | family.token_arguments
    family = replace(family, media=family.media | {kind: facts}, token_arguments=by_token)
    family = _with_tokens(calibration, _with_quick_blanks(family, media), media)
    family = with_token_arguments(calibration, family, singles)
    for sample in singles:
        calibration.check(family, sample)
    if facts.samples_frames:
        calibration.check(family, (sampled_by_processor(family),))
    return _with_stored_facts(calibration, _with_joins(calibration, family, media), media)


def with_facts(family: ProcessorFamily, kind: Kind, **changes: Any) -> ProcessorFamily:
    return replace(family, media=family.media | {kind: replace(family.media[kind], **changes)})


def passes(calibration: Calibration, family: ProcessorFamily, *samples: Sample) -> bool:
    with suppress(*FAILURES):
        calibration.check(family, *samples)
        return True
    return False


def _added_tokens(calibration: Calibration, text: str) -> list[str]:
    return re.findall(any_of(calibration.runner.tokenizer.get_added_vocab()), text)


def _markers(calibration: Calibration, item: TrialItem) -> list[str]:
    """Return what may be the placeholder for such an item: the processor's token, and all that the template writes."""
    kind = item.plan.kind
    stated = getattr(calibration.runner.processor, f"{kind}_token", None)
    if stated and not calibration.reference.takes_parts(calibration.template):
        return [str(stated)]
    written = calibration.render((item,))
    markers = [str(stated)] if stated and str(stated) in written else []
    if new := list(
        Counter(_added_tokens(calibration, written)) - Counter(_added_tokens(calibration, calibration.render(())))
    ):
        markers.append(written[written.index(new[0]) : written.rindex(new[-1]) + len(new[-1])])
    if not markers:
        raise DifferenceError(f"its chat template writes no placeholder for {kind}")
    return list(dict.fromkeys(markers))


def _keys_by_token(calibration: Calibration, samples: Sequence[Sample]) -> list[str]:
    """Return the outputs that have a value for each token, whatever the length of the text."""
    outputs = [calibration.theirs((sample,), variant) for variant, sample in enumerate(samples)]
    if "labels" in outputs[0] or "input_ids" not in outputs[0]:
        raise DifferenceError("its processor is not one of a causal chat model: it gives labels, or no input_ids")
    return [
        key
        for key in outputs[0].keys() - {"input_ids", "attention_mask"}
        if all(getattr(output.get(key), "shape", None) == output["input_ids"].shape for output in outputs)
    ]


def _with_quick_blanks(family: ProcessorFamily, media: TrialMedia) -> ProcessorFamily:
    """Tokens are counted before anything is decoded. That costs next to nothing if the processor needs no values."""
    kind = media.first.plan.kind
    quick = with_facts(family, kind, is_shape_enough=True)

    def outline(each: ProcessorFamily, item: TrialItem) -> Any:
        output = items.on_blanks(each, [item.plan])
        small = {key: tensor.tolist() for key, tensor in output.tensors.items() if not tensor.is_meta}
        return (
            output.texts,
            {key: tensor.shape for key, tensor in output.tensors.items()},
            small.get(f"{kind}_grid_thw"),
        )

    with suppress(RowError):
        if all(outline(quick, item) == outline(family, item) for item in (media.first, media.unlike)):
            return quick
    return family


def _with_tokens(calibration: Calibration, family: ProcessorFamily, media: TrialMedia) -> ProcessorFamily:
    """The token that an item's text has most often is the one whose places its features take."""
    kind = media.first.plan.kind
    texts = [text for item in (media.first, media.unlike) for text in items.on_blanks(family, [item.plan]).texts]
    counts = Counter(_added_tokens(calibration, "".join(texts)))
    if not counts:
        raise DifferenceError(f"its processor writes no special token for {kind}")
    pad = counts.most_common(1)[0][0]
    around = Counter(_added_tokens(calibration, calibration.render((media.first,)))) - Counter(
        _added_tokens(calibration, calibration.render(()))
    )
    control = sorted({*family.control_tokens, family.media[kind].marker, *counts, *around})
    family = with_facts(family, kind, pad=pad, pad_id=calibration.runner.tokenizer.convert_tokens_to_ids(pad))
    return replace(family, control_tokens=tuple(control))


def with_token_arguments(
    calibration: Calibration, family: ProcessorFamily, samples: Sequence[Sample]
) -> ProcessorFamily:
    """Learn the value that each argument by token has for media, for the tokens around it, and for text."""
    arguments, added = dict(family.token_arguments), list(calibration.runner.tokenizer.get_added_vocab().values())
    for sample in samples:
        theirs, encoded = calibration.theirs((sample,)), calibration.encoded(family, sample)
        if theirs["input_ids"].shape[1] != len(encoded.ids):
            continue  # The check that follows says where they differ.
        for key in arguments.keys() & theirs.keys():
            values, known, is_media = theirs[key][0].numpy(), arguments[key], encoded.types > 0
            of_text = int(values[-1])
            # Values learnt for ordinary tokens would hold for the trial's words alone, and so pass its checks.
            is_special = np.isin(encoded.ids, added) & ~is_media & (values != of_text)
            of_ids = dict(known.of_ids) | dict(
                zip(encoded.ids[is_special].tolist(), map(int, values[is_special]), strict=True)
            )
            of_ids = (_stated_types(calibration) if of_ids else {}) | of_ids
            of_media = known.of_media | {item.plan.kind: int(values[is_media][0]) for item in sample}
            arguments[key] = TokenArgument(values.dtype.name, of_text, of_media, tuple(sorted(of_ids.items())))
    return replace(family, token_arguments=dict(sorted(arguments.items())))


def _stated_types(calibration: Calibration) -> dict[int, int]:
    """Return the types of all the tokens that the processor counts as media's. A trial may not meet every one."""
    processor, ids = calibration.runner.processor, list(calibration.runner.tokenizer.get_added_vocab().values())
    with suppress(AttributeError, TypeError, ValueError, IndexError):
        types = processor.create_mm_token_type_ids([[token] for token in ids])
        return {token: int(own) for token, (own,) in zip(ids, types, strict=True) if own}
    return {}


def _with_joins(calibration: Calibration, family: ProcessorFamily, media: TrialMedia) -> ProcessorFamily:
    """Find how items join across samples and within a sample. What cannot be joined is kept apart."""
    return _with_joins_within(calibration, _with_joins_across(calibration, family, media), media)


def _with_joins_across(calibration: Calibration, family: ProcessorFamily, media: TrialMedia) -> ProcessorFamily:
    """Try two samples whose items have different shapes, and failing that, two whose items have the same."""
    for other in (media.unlike, media.alike):
        family = with_facts(family, media.first.plan.kind, joins_any_shapes=other is media.unlike)
        if joining := _with_rules(calibration, family, ((media.first,), (other,)), "across"):
            return joining
    return replace(family, shares_batches=False)


def _with_joins_within(calibration: Calibration, family: ProcessorFamily, media: TrialMedia) -> ProcessorFamily:
    """Try a sample of two items that were processed apart, and failing that, of two that were processed in a batch."""
    kind = media.first.plan.kind
    joins_any_shapes = family.media[kind].joins_any_shapes
    other = media.unlike if joins_any_shapes else media.alike
    both = (media.first, other)
    for depends_on_batching in (False, True):
        assumed = with_facts(family, kind, depends_on_batching=depends_on_batching)
        if joining := _with_rules(calibration, assumed, (both,), "within"):
            if family.shares_batches and joins_any_shapes and not passes(calibration, joining, both, (other,)):
                return with_facts(joining, kind, joins_any_shapes=False)
            return joining
    return with_facts(family, kind, takes_several=False)


def _with_rules(
    calibration: Calibration, family: ProcessorFamily, samples: tuple[Sample, ...], level: str
) -> ProcessorFamily | None:
    """Add the joins that give the processor's tensors for two items, or return None if there are none.

    `level` is "within" a sample, or "across" samples.
    """
    try:
        theirs = calibration.theirs(samples)
        items = [data for sample in samples for _, data in calibration.items(family, sample)]
    except FAILURES:  # The processor does not take these together.
        return None
    stored, rules = [ProcessedItem.from_array(data).tensors for data in items], dict(family.rules)
    if any(stored[0].keys() - tensors.keys() for tensors in stored):
        return None
    for key in stored[0]:
        pieces, known = [tensors[key] for tensors in stored], rules.get(key, Rule())
        candidates = (getattr(known, level), *_joins(pieces))
        if (join := next((each for each in candidates if _gives(pieces, each, key, theirs.get(key))), None)) is None:
            return None
        rules[key] = replace(known, **{level: join})
    family = replace(family, rules=dict(sorted(rules.items())))
    return family if passes(calibration, family, *samples) else None


def _joins(pieces: Sequence[Tensor]) -> Iterator[Join]:
    yield from (Join(axis, fill) for axis in range(len(pieces[0].shape)) for fill in _FILLS)
    yield Join(None)


def _gives(pieces: Sequence[Tensor], join: Join, key: str, theirs: Any) -> bool:
    shapes = {piece.shape for piece in pieces}
    if len({len(shape) for shape in shapes}) > 1 or (
        len(shapes) > 1 if join.axis is None else join.axis >= len(pieces[0].shape)
    ):
        return False
    ours = Joined(pieces, join)
    with suppress(DifferenceError):
        if ours.shape == getattr(theirs, "shape", None):
            require_equal(key, torch.from_numpy(ours.array()), theirs)
            return True
    return False


def _with_stored_facts(calibration: Calibration, family: ProcessorFamily, media: TrialMedia) -> ProcessorFamily:
    """Add what the loader and the caches need: the arguments that hold pixels, a dummy, and a hash of the behaviour."""
    kind, part = media.first.plan.kind, calibration.runner.part(media.first.plan.kind)
    stored = [data for item in (media.first, media.unlike) for _, data in calibration.items(family, (item,))]
    scales = {}
    for key, tensor in ProcessedItem.from_array(stored[0]).tensors.items():
        if tensor.quantisation is not None:
            scales[key] = max(tensor.quantisation.scale)
        elif kind != "audio" and tensor.dtype.startswith("float") and "pixel" in key:
            scales[key] = float(np.ptp(tensor.array())) / 255
    settings = part.to_dict()
    plain = {
        key: value for key, value in settings.items() if isinstance(value, bool | int | float) and hasattr(part, key)
    }
    name = next(
        name for name in vars(calibration.runner.processor) if getattr(calibration.runner.processor, name) is part
    )
    texts = items.on_blanks(family, [media.first.plan]).texts
    encoded = calibration.encoded(family, (media.blank,))
    family = with_facts(
        family, kind, dummy=dummy_bytes(encoded.ids, encoded.types, calibration.items(family, (media.blank,))[0])
    )
    return replace(
        family,
        pixel_scales=family.pixel_scales | scales,
        settings=family.settings
        | {f"{name}.{key}": value for key, value in sorted(plain.items()) if key != "do_sample_frames"},
        behaviour=key_of(family.behaviour, part.to_json_string(), texts, list(map(checksum, stored))).hex(),
    )
