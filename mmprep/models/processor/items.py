"""A plan is given its tokens and its tensors by the checkpoint's processor. Importing this module imports torch."""

import math
import re
from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.common.hashing import checksum, key_of, unit_interval
from mmprep.errors import RowError
from mmprep.media.processed import ProcessedItem, Tensor, preview_of
from mmprep.media.types import Plan, Processed
from mmprep.models.base import Expansion, ShortcutError
from mmprep.models.processor.facts import ProcessorFacts
from mmprep.models.processor.running import Output, ProcessorError, as_array, as_input, runner_for

_CHECKED_FROM_SECONDS = 10  # Longer audio may be cut by the processor, which says nothing of that.
_COMPARED_SHARE = 1 / 32  # of the items whose floats are skipped, chosen by their pixels
_PREVIEW_BYTES = 30_000  # for a frame, about


def on_blanks(family: ProcessorFacts, plans: Sequence[Plan]) -> Output:
    """Return the processor's output for blank media of a sample's sizes and times."""
    facts = [family.media[plan.kind] for plan in plans]
    bare = tuple(replace(plan, processed=None, first_sample=0, channel=None) for plan in plans)
    # A processor may join the tensors of two kinds, so either all or none of them have values.
    without_values = all(each.is_shape_enough for each, plan in zip(facts, plans, strict=True) if plan.kind != "audio")
    try:
        runner = runner_for(family.folder)
        return runner.on_blanks(
            bare, tuple(each.marker for each in facts), frozenset(family.token_arguments), without_values
        )
    except ProcessorError as error:
        raise _refused(error) from error


def measured(family: ProcessorFacts, plan: Plan, *, is_batched: bool) -> Plan:
    """Return the plan with what the processor will make of it."""
    output = _first_item(on_blanks(family, [plan] * (1 + is_batched)))
    is_audio = plan.kind == "audio"
    sizes = [
        each.numel() * (1 if each.is_floating_point() and not is_audio else each.element_size())
        for each in output.tensors.values()
    ]
    nbytes = sum(sizes) + (plan.nbytes if is_audio else min(plan.nbytes, plan.shape[0] * _PREVIEW_BYTES))
    tokens = output.texts[0].count(family.media[plan.kind].pad)
    return replace(plan, processed=Processed(family.behaviour, tokens, nbytes, _shapes(output), is_batched))


def expansions(family: ProcessorFacts, plans: Sequence[Plan]) -> list[list[Expansion]]:
    """Return what takes the place of each of a sample's placeholders, with each run of its pad token folded to one."""
    result = []
    for plan, text in zip(plans, on_blanks(family, plans).texts, strict=True):
        facts = family.media[plan.kind]
        run = re.compile(f"(?:{re.escape(facts.pad)})+")
        lengths = tuple(len(found) // len(facts.pad) for found in run.findall(text))
        if sum(lengths) != family.media_tokens(plan):
            raise RowError(
                Reason.UNSUPPORTED_MEDIA,
                "the model's processor treats this media otherwise beside the row's other media. Split the row.",
            )
        folded = facts.pad.join(run.split(text))
        result.append([Expansion({"type": plan.kind, plan.kind: ""}, (facts.marker,), folded, lengths)])
    return result


def processed(family: ProcessorFacts, plan: Plan, decoded: np.ndarray) -> ProcessedItem:
    """Return the item to store. Raise `ShortcutError` if it is one that is made in both ways, and they differ."""
    preview, tensors = preview_of(decoded, plan.kind), _by_shortcut(family, plan, decoded)
    if tensors is None:
        tensors = _by_floats(family, plan, decoded)
    elif unit_interval(checksum(preview)) < _COMPARED_SHARE:
        by_floats = _by_floats(family, plan, decoded)
        if not all(tensors[key].equals(each) for key, each in by_floats.items()):
            cause = f"the model's processor does more than normalise the pixels of one {plan.kind}"
            raise ShortcutError(cause, family.without_shortcut())
    return ProcessedItem(tensors, Tensor.of(preview))


def _by_shortcut(family: ProcessorFacts, plan: Plan, decoded: np.ndarray) -> dict[str, Tensor] | None:
    """Return None where there is no shortcut, or it fails. Only the processor's usual way may reject an item."""
    if not (channels := family.media[plan.kind].channels):
        return None
    try:
        output = on_media(family, plan, decoded, unscaled=True)
        _require_like_blanks(family, plan, output)
    except RowError:
        return None
    return {key: of_unscaled(family, plan, each, channels.get(key)) for key, each in output.tensors.items()}


def of_unscaled(family: ProcessorFacts, plan: Plan, tensor: torch.Tensor, channels: int | None) -> Tensor:
    """Return a tensor that the processor gave without normalising. It holds pixels if `channels` is given."""
    if channels is None:
        return Tensor.of(as_array(tensor))
    run = channels if channels > 0 else math.prod(tensor.shape[channels:][1:])
    pixels = tensor.to(torch.uint8).contiguous().numpy().reshape(-1)
    return Tensor("float32", tuple(tensor.shape), pixels.data, runner_for(family.folder).quantisation(plan.kind, run))


def _by_floats(family: ProcessorFacts, plan: Plan, decoded: np.ndarray) -> dict[str, Tensor]:
    output, runner = on_media(family, plan, decoded), runner_for(family.folder)
    _require_like_blanks(family, plan, output)
    if plan.kind == "audio" and plan.duration_seconds > _CHECKED_FROM_SECONDS:
        _refuse_unheard_end(family, plan, decoded, output)
    return {
        key: Tensor.of(as_array(each), runner.quantisations(plan.kind, each.shape))
        for key, each in output.tensors.items()
    }


def _require_like_blanks(family: ProcessorFacts, plan: Plan, output: Output) -> None:
    """An item's tokens were counted on blanks, so it must have come out as those did."""
    assert plan.processed is not None
    blank = _first_item(on_blanks(family, [plan] * (1 + plan.processed.is_batched)))
    if output.texts != blank.texts or _shapes(output) != plan.processed.shapes:
        cause = (
            "the model's processor gives it a number of tokens that depends on its content, and not only on its size"
        )
        raise RowError(Reason.MEDIA_SHAPE, f"{cause}. Turn that off in the processor's settings.")


def on_media(family: ProcessorFacts, plan: Plan, decoded: np.ndarray, *, unscaled: bool = False) -> Output:
    """Return the processor's output for one item. `unscaled` leaves its pixels as they are before normalising."""
    count = 2 if plan.processed and plan.processed.is_batched else 1
    markers, media = [family.media[plan.kind].marker] * count, [as_input(decoded)] * count
    runner, by_token = runner_for(family.folder), frozenset(family.token_arguments)
    try:
        return _first_item(runner.run([plan] * count, markers, media, by_token, unscaled=unscaled))
    except ProcessorError as error:
        raise _refused(error) from error


def _refuse_unheard_end(family: ProcessorFacts, plan: Plan, decoded: np.ndarray, output: Output) -> None:
    changed, count = decoded.copy(), plan.sample_rate // 10
    changed[-count:] = np.random.default_rng(0).integers(-10_000, 10_000, count)
    other = on_media(family, plan, changed)
    if all(torch.equal(each, other.tensors[key]) for key, each in output.tensors.items()):
        cause = f"it lasts {plan.duration_seconds:.2f} s, and the model's processor drops its end"
        raise RowError(Reason.AUDIO_TOO_LONG, f"{cause}. Split it with offset and duration.")


def _first_item(output: Output) -> Output:
    """Return the output of the first item alone.

    A processor that pads to its batch's largest item gets each item twice, and the second result is dropped.
    """
    if len(output.texts) == 1:
        return output
    return Output(output.texts[:1], {key: _half(each) for key, each in output.tensors.items()})


def _half(twice: torch.Tensor) -> torch.Tensor:
    """Return the first half along the first axis that has one; or else, of a count, half its value."""
    for axis, side in enumerate(twice.shape):
        if side % 2 == 0:
            return twice.narrow(axis, 0, side // 2)
    return twice // 2


def _shapes(output: Output) -> str:
    return key_of([(key, list(each.shape)) for key, each in sorted(output.tensors.items())]).hex()[:16]


def _refused(error: ProcessorError) -> RowError:
    return RowError(Reason.MEDIA_SHAPE, f"the model's processor fails on its media ({error}). Change or split the row.")
