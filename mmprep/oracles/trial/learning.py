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
from mmprep.oracles.control_tokens import any_of
from mmprep.oracles.trial.calibration import Bench, DifferenceError, require_equal
from mmprep.oracles.trial.media import Sample, TrialItem, TrialMedia, sampled_by_processor, trial_media

FAILURES = (DifferenceError, RowError, DatasetError)
_FILLS = (0, -1, 1)


def with_kind(bench: Bench, family: ProcessorFamily, kind: Kind) -> tuple[ProcessorFamily, TrialMedia]:
    """Return the family that also takes this kind of media, and its trial media; or raise one of `FAILURES`."""
    part = bench.runner.part(kind)
    if kind == "audio":
        family = replace(family, sample_rate=part.sampling_rate)
    media, failures = trial_media(family, kind), []
    for marker in _markers(bench, media.first):  # Some processors need, or replace, the tokens around their own.
        try:
            return _with_marker(bench, family, media, marker), media
        except FAILURES as error:
            failures.append(error)
    raise failures[0]


def _with_marker(bench: Bench, family: ProcessorFamily, media: TrialMedia, marker: str) -> ProcessorFamily:
    kind = media.first.plan.kind
    part = bench.runner.part(kind)
    singles = [(media.first,), (media.unlike,)]
    facts = KindFacts(marker=marker, samples_frames=bool(getattr(part, "do_sample_frames", False)))
    by_token = {key: TokenArgument() for key in _keys_by_token(bench, singles)} | family.token_arguments
    family = replace(family, media=family.media | {kind: facts}, token_arguments=by_token)
    family = _with_tokens(bench, _with_quick_blanks(family, media), media)
    family = with_token_arguments(bench, family, singles)
    for sample in singles:
        bench.check(family, sample)
    if facts.samples_frames:
        bench.check(family, (sampled_by_processor(family),))
    return _with_stored_facts(bench, _with_joins(bench, family, media), media)


def with_facts(family: ProcessorFamily, kind: Kind, **changes: Any) -> ProcessorFamily:
    return replace(family, media=family.media | {kind: replace(family.media[kind], **changes)})


def passes(bench: Bench, family: ProcessorFamily, *samples: Sample) -> bool:
    with suppress(*FAILURES):
        bench.check(family, *samples)
        return True
    return False


def _added_tokens(bench: Bench, text: str) -> list[str]:
    return re.findall(any_of(bench.runner.tokenizer.get_added_vocab()), text)


def _markers(bench: Bench, item: TrialItem) -> list[str]:
    """Return what may be the placeholder for such an item: the processor's token, and all that the template writes."""
    kind = item.plan.kind
    stated = getattr(bench.runner.processor, f"{kind}_token", None)
    if stated and not bench.reference.takes_parts(bench.template):
        return [str(stated)]
    written = bench.render((item,))
    markers = [str(stated)] if stated and str(stated) in written else []
    if new := list(Counter(_added_tokens(bench, written)) - Counter(_added_tokens(bench, bench.render(())))):
        markers.append(written[written.index(new[0]) : written.rindex(new[-1]) + len(new[-1])])
    if not markers:
        raise DifferenceError(f"its chat template writes no placeholder for {kind}")
    return list(dict.fromkeys(markers))


def _keys_by_token(bench: Bench, samples: Sequence[Sample]) -> list[str]:
    """Return the outputs that have a value for each token, whatever the length of the text."""
    outputs = [bench.theirs((sample,), variant) for variant, sample in enumerate(samples)]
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


def _with_tokens(bench: Bench, family: ProcessorFamily, media: TrialMedia) -> ProcessorFamily:
    """The token that an item's text has most often is the one whose places its features take."""
    kind = media.first.plan.kind
    texts = [text for item in (media.first, media.unlike) for text in items.on_blanks(family, [item.plan]).texts]
    counts = Counter(_added_tokens(bench, "".join(texts)))
    if not counts:
        raise DifferenceError(f"its processor writes no special token for {kind}")
    pad = counts.most_common(1)[0][0]
    around = Counter(_added_tokens(bench, bench.render((media.first,)))) - Counter(
        _added_tokens(bench, bench.render(()))
    )
    control = sorted({*family.control_tokens, family.media[kind].marker, *counts, *around})
    family = with_facts(family, kind, pad=pad, pad_id=bench.runner.tokenizer.convert_tokens_to_ids(pad))
    return replace(family, control_tokens=tuple(control))


def with_token_arguments(bench: Bench, family: ProcessorFamily, samples: Sequence[Sample]) -> ProcessorFamily:
    """Learn the value that each argument by token has for media, for the tokens around it, and for text."""
    arguments, added = dict(family.token_arguments), list(bench.runner.tokenizer.get_added_vocab().values())
    for sample in samples:
        theirs, encoded = bench.theirs((sample,)), bench.encoded(family, sample)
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
            of_ids = (_stated_types(bench) if of_ids else {}) | of_ids
            of_media = known.of_media | {item.plan.kind: int(values[is_media][0]) for item in sample}
            arguments[key] = TokenArgument(values.dtype.name, of_text, of_media, tuple(sorted(of_ids.items())))
    return replace(family, token_arguments=dict(sorted(arguments.items())))


def _stated_types(bench: Bench) -> dict[int, int]:
    """Return the types of all the tokens that the processor counts as media's. A trial may not meet every one."""
    processor, ids = bench.runner.processor, list(bench.runner.tokenizer.get_added_vocab().values())
    with suppress(AttributeError, TypeError, ValueError, IndexError):
        types = processor.create_mm_token_type_ids([[token] for token in ids])
        return {token: int(own) for token, (own,) in zip(ids, types, strict=True) if own}
    return {}


def _with_joins(bench: Bench, family: ProcessorFamily, media: TrialMedia) -> ProcessorFamily:
    """Find how items join within a sample and across samples. What cannot be joined is kept apart."""
    kind, first = media.first.plan.kind, media.first
    for other in (media.unlike, media.alike):
        with suppress(*FAILURES):
            family = with_facts(family, kind, joins_any_shapes=other is media.unlike)
            family = _with_rules(bench, family, ((first,), (other,)), "across")
            break
    else:
        family = replace(family, shares_batches=False)
    other = media.unlike if family.media[kind].joins_any_shapes else media.alike
    for depends_on_batching in (False, True):
        with suppress(*FAILURES):
            candidate = _with_rules(
                bench, with_facts(family, kind, depends_on_batching=depends_on_batching), ((first, other),), "within"
            )
            if (
                family.shares_batches
                and other is media.unlike
                and not passes(bench, candidate, (first, other), (other,))
            ):
                candidate = with_facts(candidate, kind, joins_any_shapes=False)
            return candidate
    return with_facts(family, kind, takes_several=False)


def _with_rules(bench: Bench, family: ProcessorFamily, samples: tuple[Sample, ...], level: str) -> ProcessorFamily:
    """Add the joins that give the processor's tensors for two items. `level` is "within" a sample, or "across"."""
    theirs, rules = bench.theirs(samples), dict(family.rules)
    stored = [ProcessedItem.from_array(data).tensors for sample in samples for _, data in bench.items(family, sample)]
    for key in stored[0]:
        pieces, known = [tensors[key] for tensors in stored], rules.get(key, Rule())
        fitting = (
            join for join in (getattr(known, level), *_joins(pieces)) if _gives(pieces, join, key, theirs.get(key))
        )
        if (join := next(fitting, None)) is None:
            raise DifferenceError(f"the {key} of two items cannot be joined")
        rules[key] = replace(known, **{level: join})
    family = replace(family, rules=dict(sorted(rules.items())))
    bench.check(family, *samples)
    return family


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


def _with_stored_facts(bench: Bench, family: ProcessorFamily, media: TrialMedia) -> ProcessorFamily:
    """Add what the loader and the caches need: the arguments that hold pixels, a dummy, and a hash of the behaviour."""
    kind, part = media.first.plan.kind, bench.runner.part(media.first.plan.kind)
    stored = [data for item in (media.first, media.unlike) for _, data in bench.items(family, (item,))]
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
    name = next(name for name in vars(bench.runner.processor) if getattr(bench.runner.processor, name) is part)
    texts = items.on_blanks(family, [media.first.plan]).texts
    encoded = bench.encoded(family, (media.blank,))
    family = with_facts(
        family, kind, dummy=dummy_bytes(encoded.ids, encoded.types, bench.items(family, (media.blank,))[0])
    )
    return replace(
        family,
        pixel_scales=family.pixel_scales | scales,
        settings=family.settings
        | {f"{name}.{key}": value for key, value in sorted(plain.items()) if key != "do_sample_frames"},
        behaviour=key_of(family.behaviour, part.to_json_string(), texts, list(map(checksum, stored))).hex(),
    )
