"""The trial finds which media the family can reproduce, and which samples may share a batch or a pack."""

from contextlib import suppress
from itertools import permutations

import transformers
from msgspec.structs import replace

from mmprep.config.recipe import Recipe
from mmprep.errors import RowError, UsageError
from mmprep.io.types import Kind
from mmprep.models.base import TOKEN_TYPES
from mmprep.models.processor.facts import TokenArgument
from mmprep.models.processor.family import ProcessorFamily
from mmprep.models.processor.running import first_line
from mmprep.oracles.trial.calibration import Calibration, Sample, TrialMedia, conversation
from mmprep.oracles.trial.learning import FAILURES, passes, with_facts, with_kind, with_token_arguments
from mmprep.oracles.trial.proof import ModelError, Proof
from mmprep.oracles.trial.shortcut import with_shortcut
from mmprep.rows.parsed import Conversation, Turn

_TEXT: Sample = ()
_NOT_CAUSAL = "its tokens attend to those after them, so it would see its labels. Choose a causal model."


def run(family: ProcessorFamily, recipe: Recipe, template: str) -> ProcessorFamily:
    """Return the family with all that the trial has proved, or raise `UsageError`."""
    _refuse_other_architectures(family.folder)
    calibration = Calibration(family.folder, recipe, template, family)
    family = _with_text(calibration, family)
    media: dict[Kind, TrialMedia] = {}
    for kind in (kind for kind in TOKEN_TYPES if calibration.runner.part(kind) is not None):
        try:
            family, media[kind] = with_kind(calibration, family, kind)
        except FAILURES as error:
            family = replace(family, refused=family.refused | {kind: _cause(error)})
    _refuse_if_no_media(family)
    for each in media.values():
        family = with_shortcut(calibration, family, each)
    mixed: list[Sample] = [(one.first, other.unlike) for one, other in permutations(media.values(), 2)]
    family = replace(family, mixes_kinds=_mixes_kinds(calibration, family, mixed))
    try:
        return _proved(calibration, Proof(calibration, family.folder), family, media, mixed)
    except ModelError as error:
        _require_causal_text(calibration, family.folder)
        # A padded batch that equals the processor's own needs no model to show that it is right.
        everything = [(each.first,) for each in media.values()]
        mixes = not media or passes(calibration, family, *everything, _TEXT)
        return replace(family, mixes_samples=mixes, why_padded=f"packing cannot be proved, since {error}")


def _cause(error: Exception) -> str:
    return error.message.partition(". ")[0] if isinstance(error, RowError) else str(error)


def _refuse_other_architectures(folder: str) -> None:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"transformers cannot read its config ({first_line(error)}). Upgrade transformers.") from None
    generating = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
    mappings = [getattr(transformers, f"MODEL_FOR_{name}_MAPPING", {}) for name in generating]
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    writes_token_by_token = any(issubclass(each, transformers.GenerationMixin) for each in classes)
    if getattr(config, "is_encoder_decoder", False) or not writes_token_by_token:
        raise UsageError("it is no decoder-only model that writes text token by token. Choose another.")


def _with_text(calibration: Calibration, family: ProcessorFamily) -> ProcessorFamily:
    """Check a conversation without media, and that its answers can be told apart."""
    try:
        theirs = calibration.theirs((_TEXT,))
        by_token = {key: TokenArgument() for key in theirs.keys() - {"input_ids", "attention_mask"}}
        family = with_token_arguments(calibration, replace(family, token_arguments=by_token), [_TEXT])
        calibration.check(family, _TEXT)
        calibration.encoder(family).for_training(
            Conversation([*conversation(_TEXT).turns, Turn("assistant", ["Yes."])]), []
        )
    except FAILURES as error:
        raise UsageError(f"for plain text, {_cause(error)}. Give another template with prompt.chat_template.") from None
    return family


def _refuse_if_no_media(family: ProcessorFamily) -> None:
    if family.refused and not family.media:
        causes = "; ".join(f"for {kind}, {why}" for kind, why in family.refused.items())
        raise UsageError(f"mmprep cannot repeat what its processor does: {causes}. Use that processor in your trainer.")


def _mixes_kinds(calibration: Calibration, family: ProcessorFamily, mixed: list[Sample]) -> bool:
    """Say whether a sample may have several kinds. An order that the template cannot write is rejected row by row."""
    written = []
    for sample in mixed:
        with suppress(RowError):
            calibration.encoded(family, sample)
            written.append(sample)
    return all(passes(calibration, family, sample) for sample in written) and (bool(written) or not mixed)


def _proved(
    calibration: Calibration, proof: Proof, family: ProcessorFamily, media: dict[Kind, TrialMedia], mixed: list[Sample]
) -> ProcessorFamily:
    """Return the family with the freest batches that the model gets right. Raise `ModelError` if it cannot tell."""
    failures = {kind: failure for kind, each in media.items() if (failure := proof.failure((each.first,)))}
    if media and len(failures) == len(media):
        raise ModelError(next(iter(failures.values())))
    for kind, failure in failures.items():  # The model lacks that encoder, though the processor has its part.
        left = {other: facts for other, facts in family.media.items() if other != kind}
        family = replace(
            family, media=left, refused=family.refused | {kind: f"on the processor's own output, {failure}"}
        )
    taken = [each for kind, each in media.items() if kind in family.media]
    samples: list[Sample] = [(item,) for each in taken for item in (each.first, each.unlike, each.alike)]
    several = [
        (each.first, each.unlike if family.media[each.first.plan.kind].joins_any_shapes else each.alike)
        for each in taken
    ]
    mixed = [sample for sample in mixed if _is_taken(calibration, family, sample)]
    if any(proof.failure(sample) for sample in mixed):  # A model may use one token for two kinds, and miscount.
        family, mixed = replace(family, mixes_kinds=False), []
    samples += [*mixed, *(sample for sample in several if _is_taken(calibration, family, sample))]
    if not media or not proof.failure(_TEXT):
        samples = [_TEXT, *samples, _TEXT]
    if not proof.is_causal(samples[min(1, len(samples) - 1)]):
        raise UsageError(_NOT_CAUSAL)

    apart = replace(family, mixes_samples=False)
    rigid = apart
    for kind in family.media:
        rigid = with_facts(rigid, kind, joins_any_shapes=False)
    fault: str | None = "its processor's tensors for two samples cannot be joined"
    with_text = replace(apart, text_joins=next(iter(family.media), None))
    for candidate in (family, with_text, apart, rigid) if family.shares_batches else ():
        if (fault := proof.fault(candidate, samples, "padded")) is None:
            return proof.with_packing(candidate, samples)
    return replace(rigid, shares_batches=False, why_padded=f"each has one sample, since {fault}")


def _require_causal_text(calibration: Calibration, folder: str) -> None:
    """Where the model cannot be run on media, its text still shows whether it would see its labels."""
    for of_decoder in (False, True):
        try:
            is_causal = Proof(calibration, folder, of_decoder=of_decoder).is_causal(_TEXT)
        except ModelError as error:
            failure = error
            continue
        if not is_causal:
            raise UsageError(_NOT_CAUSAL)
        return
    raise UsageError(
        f"nothing shows that it cannot see its labels, since {failure}. Use its processor in your trainer."
    )


def _is_taken(calibration: Calibration, family: ProcessorFamily, sample: Sample) -> bool:
    """Say whether a build would make a sample of such a row."""
    with suppress(RowError):
        return (
            all(item.plan.kind in family.media for item in sample) and calibration.encoded(family, sample) is not None
        )
    return False
