"""Stored samples are compared with what their family's reference makes of their source rows and files.

Each sample goes through `text_checks`, `media_checks`, `input_checks` and `pack_checks`. A difference that is made on
purpose excuses nothing: the reference is given the corrected input, and must then agree.
"""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
from av import FFmpegError
from jinja2 import TemplateError
from PIL import UnidentifiedImageError

from mmprep.codes import WarningCode, code_of
from mmprep.config.checkpoint import find_checkpoint
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.index import SAMPLES
from mmprep.errors import MmprepError, RowError, UsageError
from mmprep.loader.dataset import PackedDataset
from mmprep.media.types import Plan
from mmprep.models.no_model import NoModel
from mmprep.oracles.base import Case, Expected, SourceMedia, TheirDecoderError
from mmprep.oracles.families import reference_for
from mmprep.packing.order import permutation
from mmprep.rows.parsed import Conversation, Document, MediaRef, ParsedRow, with_only_media
from mmprep.rows.records import Record, row_hash
from mmprep.rows.settings import ParseSettings
from mmprep.sources.reading import read_records
from mmprep.sources.readings import TextUse, readings_of
from mmprep.sources.sources import SOURCE_NAME, source_as_stored
from mmprep.sources.transform import read_transform
from mmprep.tasks.chat import media_count
from mmprep.tasks.grounding import fill_objects, has_objects
from mmprep.tasks.parsing import parse_record
from mmprep.tasks.text_boxes import with_text_boxes
from mmprep.text.reasoning import divide_by_reasoning
from mmprep.verify.documents import check_document, without_silent_tracks
from mmprep.verify.encoded_checks import check_encoded
from mmprep.verify.findings import Evidence, Finding, MismatchError
from mmprep.verify.input_checks import PixelMismatchError, check_inputs, cut_like, unshifted
from mmprep.verify.media_checks import MediaCheck, blank_media
from mmprep.verify.pack_checks import PackCheck, TinyModel
from mmprep.verify.sequences import StoredSequence, check_pair_cut, parsed_sequences, stored_sequences
from mmprep.verify.text_checks import SourceRow, check_caption, check_words

_PIPELINE_ERRORS = (ValueError, RuntimeError, AssertionError, ZeroDivisionError, AttributeError, TemplateError)


@dataclass(frozen=True)
class _Sample:
    """This is one of the samples that were chosen to be checked."""

    dataset: PackedDataset
    packs: PackCheck
    number: int
    row: dict[str, Any]  # of the index
    place: str
    sequence: StoredSequence  # the one that is being checked
    lost_tokens: dict[str, int] = field(default_factory=dict)  # to a cut, by each side of a pair that has been checked

    @property
    def warnings(self) -> set[str]:
        return set(map(code_of, self.row["warnings"]))


class Comparison:
    """This compares the current version of a dataset with a checkpoint's own pipeline."""

    def __init__(
        self, location: str, *, model: str | None, recipe_template: bool, transform: str | None = None
    ) -> None:
        train = PackedDataset(location)
        self._reader, self._task, self._family = train.stored.reader, train.stored.task, train.stored.family
        self._version = self._reader.version
        if self._version.transform and transform is None:
            raise UsageError(
                f"{location} was built with --transform {self._version.transform}, which runs only when it is named. "
                "Name it here too."
            )
        self._transform = read_transform(transform) if transform and self._version.transform else None
        validation = PackedDataset(location, version=train.fingerprint, split="validation")
        self._splits = {"train": train, "validation": validation}
        self._recipe = self._reader.recipe
        self._template = self._recipe.prompt.chat_template if recipe_template else None
        self._store = CODECS[self._recipe.decode.store]
        name = model or self._version.model.name
        # An adapter's joined folder lasts only as long as its checkpoint is held.
        self._checkpoint = find_checkpoint(name, pinned=self._version.model.commits) if name else None
        folder = str(self._checkpoint.folder) if self._checkpoint else None
        # What passes through an encoder is compared with that, and with no processor.
        self._reference = reference_for(NoModel() if self._family.encoders else self._family, self._recipe, folder)

    def check(self, count: int) -> Iterator[Finding]:
        """Check `count` seeded samples, which the splits share by their sizes."""
        samples = list(self._chosen(count))
        records = self._source_records({(sample.row["source"], sample.row["line"]) for sample in samples})
        for sample in samples:
            record = records.get((sample.row["source"], sample.row["line"]))
            if record is None or row_hash(record.text) != sample.row["row_hash"]:
                yield Finding(sample.place, "skipped", "its manifest has changed or moved since the build")
            else:
                yield self._finding(sample, record)

    def _chosen(self, count: int) -> Iterator[_Sample]:
        sizes = {name: dataset.stored.samples.rows for name, dataset in self._splits.items()}
        validation = sizes.get("validation", 0)
        held_out = max(count * validation // sum(sizes.values()), 1) if validation else 0
        counts = {"train": min(max(count - held_out, 1), sizes["train"])}
        counts["validation"] = count - counts["train"]
        model = TinyModel(self._reference)
        for name, dataset in self._splits.items():
            packs, noun = PackCheck(dataset, model), "sample" if name == "train" else f"{name} sample"
            for number in sorted(permutation(sizes[name], self._recipe.seed, "verify")[: counts[name]].tolist()):
                row = dict(zip(SAMPLES.names, dataset.stored.row("sample", number, *SAMPLES.names), strict=True))
                place = f"{noun} {number} ({row['source']}:{row['line']})"
                yield _Sample(dataset, packs, number, row, place, stored_sequences(dataset, number)[0])

    def _source_records(self, wanted: set[tuple[str, int]]) -> dict[tuple[str, int], Record]:
        found: dict[tuple[str, int], Record] = {}
        for source in {source for source, _ in wanted}:
            with suppress(MmprepError):
                records = read_records(self._version.manifests.get(source, source))
                found |= {(source, record.line): record for record in records if (source, record.line) in wanted}
        return found

    def _finding(self, sample: _Sample, record: Record) -> Finding:
        evidence = Evidence()
        try:
            with ExitStack() as files:
                self._compare(sample, record, evidence, files)
        except MismatchError as error:
            return evidence.finding(sample.place, "differs", str(error))
        except FileNotFoundError as error:
            return evidence.finding(sample.place, "skipped", f"its source file is gone: {error}")
        except (UnidentifiedImageError, FFmpegError) as error:
            return evidence.finding(sample.place, "skipped", f"a plain decoder cannot read its source: {error}")
        except RowError as error:
            return evidence.finding(sample.place, "skipped", f"its row would now be rejected: {error.message}")
        has_tokens = self._task.needs_model and not self._family.encoders
        if has_tokens and "ids" not in evidence.checked:
            return evidence.finding(sample.place, "skipped", "the reference cannot make its tokens")
        if not has_tokens and {"frames", "pixels", "audio"}.isdisjoint(evidence.checked):
            return evidence.finding(sample.place, "skipped", "its frames cannot be compared with their source")
        purposes = "; ".join(dict.fromkeys(evidence.purposes))
        return evidence.finding(sample.place, "on purpose" if purposes else "same", purposes)

    def _compare(self, sample: _Sample, record: Record, evidence: Evidence, files: ExitStack) -> None:
        record, settings = self._as_parsed(sample, record)
        parsed, is_prompt = parse_record(record, settings), self._task.ends_with_generation_prompt
        recipe = msgspec.structs.replace(self._recipe, fields=settings.fields)
        extras = sample.dataset.extras(sample.number)
        source = SourceRow(record.fields(), extras, sample.warnings, recipe, is_prompt)
        if caption := self._task.caption(sample.dataset.stored.details(sample.number)):
            evidence.add(check_caption(source, caption))
        if self._family.encoders:
            self._compare_encoded(sample, source, parsed, evidence, files)
            return
        sequences = stored_sequences(sample.dataset, sample.number)
        for sequence, own in zip(sequences, parsed_sequences(parsed), strict=True):
            try:
                own_source = replace(source, side=sequence.side)
                self._compare_sequence(replace(sample, sequence=sequence), own_source, own, evidence, files)
            except MismatchError as error:
                raise MismatchError(f"on its {sequence.side} side, {error}" if sequence.side else str(error)) from error
        if len(sample.lost_tokens) == 2:
            lengths = [sequence.length for sequence in sequences]
            check_pair_cut(lengths, list(sample.lost_tokens.values()), self._recipe.pack.overlong)

    def _compare_encoded(
        self, sample: _Sample, source: SourceRow, parsed: ParsedRow[Any], evidence: Evidence, files: ExitStack
    ) -> None:
        """All of a clip's items are of its row's one file. Speech has its reference clip first, and its row last."""
        check = MediaCheck(self._reference, sample.warnings, self._store, evidence, files)
        numbers = sample.row["media"]
        refs = parsed.media * len(numbers) if len(parsed.media) == 1 else parsed.media[::-1]
        for ref, number in zip(refs, numbers, strict=True):
            check_encoded(self._reader, number, ref, check)
        if self._task.needs_model:
            evidence.unchecked.append("the tokens around its codes")

    def _compare_sequence(
        self, sample: _Sample, source: SourceRow, parsed: ParsedRow[Any], evidence: Evidence, files: ExitStack
    ) -> None:
        text = self._check_text(source, parsed)
        check = MediaCheck(self._reference, sample.warnings, self._store, evidence, files)
        if isinstance(parsed.content, Document):
            inputs = check_document(sample.dataset, sample.number, parsed, self._reference, check, evidence)
            sample.packs.check(sample.row["pack"], sample.sequence, inputs, evidence)
            return
        is_divided = isinstance(parsed.content, Conversation) and not source.is_prompt and not source.side
        parsed, kept = self._stored_part(sample, self._own_turns(sample, parsed) if is_divided else parsed)
        media = [self._stand_in(ref) for ref in parsed.media[: kept.start]]
        for ref, number in zip(parsed.media[kept.start : kept.stop], sample.sequence.media, strict=True):
            location, backend = self._reader.items.row(number, ["path", "backend"])
            media.append(check.check(ref, *self._reader.media(number), location=location, backend=backend))
        media += [self._stand_in(ref) for ref in parsed.media[kept.stop :]]

        kinds, plans = [ref.kind for ref in parsed.media], [item.plan for item in media]
        adds_end_tokens = WarningCode.END_TOKEN_ADDED in sample.warnings
        content, meaning = parsed.content, self._recipe.prompt.text_boxes
        if meaning == "source" and isinstance(content, Conversation):
            content = with_text_boxes(content, plans, self._family, meaning)
            evidence.unchecked.append("the scaling of boxes in the text, which is done as the build does it")
        content = self._with_objects(content, source, plans, evidence)
        case = Case(content, kinds, plans, source.is_prompt, self._template, adds_end_tokens, bool(source.side))
        try:
            inputs = self._compare_inputs(sample, case, media, kept, check.min_psnr, evidence)
        except (PixelMismatchError, TheirDecoderError):
            if all(item.path is None for item in media):
                raise
            media = [replace(item, path=None) for item in media]  # These frames were found to be the right ones.
            inputs = self._compare_inputs(sample, case, media, kept, check.min_psnr, evidence)
            evidence.purposes.append("their decoder gives other frames than a start-to-end decode")
        if inputs:  # The text was that of the parsed row, and only the ids tie it to what is stored.
            evidence.add(text)
        sample.packs.check(sample.row["pack"], sample.sequence, inputs, evidence)

    def _check_text(self, source: SourceRow, parsed: ParsedRow[Any]) -> Evidence:
        return check_words(source, parsed)

    def _with_objects(self, content: Any, source: SourceRow, plans: list[Plan], evidence: Evidence) -> Any:
        """Return the content with the row's names and boxes in the place of their tags."""
        if not isinstance(content, Conversation) or not has_objects(content):
            return content
        evidence.unchecked.append("the numbers of its boxes, which are worked out as the build does it")
        return fill_objects(content, plans, self._family)

    def _as_parsed(self, sample: _Sample, record: Record) -> tuple[Record, ParseSettings]:
        """Return the row that the sample's source makes of its record, and the settings that it was parsed with."""
        name, output = sample.row[SOURCE_NAME], sample.row["output"]
        source = source_as_stored(name, self._version.sources.get(name, {}), self._recipe, self._transform)
        use = TextUse.of(self._task.content_type, self._family.audio_window(), self._recipe.audio.sample_rate)
        rows = [row for reading in readings_of(record, source.parse, use) for row in source.rows_of(reading)]
        if output >= len(rows):
            raise MismatchError("the transform no longer makes its row")
        return rows[output], source.parse

    def _own_turns(self, sample: _Sample, parsed: ParsedRow[Conversation]) -> ParsedRow[Conversation]:
        """Return the sample's part of a row whose answers are trained on in several, each with its reasoning."""
        prompt = msgspec.structs.replace(self._recipe.prompt, chat_template=self._version.model.chat_template)
        parts = divide_by_reasoning(parsed.content, prompt)
        if sample.row["part"] >= len(parts):
            raise MismatchError(f"it is part {sample.row['part']} of a row that has {len(parts)}")
        own = parts[sample.row["part"]]
        return ParsedRow(own, parsed.media[: media_count(own)])

    def _stored_part(self, sample: _Sample, parsed: ParsedRow[Any]) -> tuple[ParsedRow[Any], range]:
        """Return the row without the audio tracks that its videos lack, and which of its media a cut has left."""
        stored = [self._reader.items.row(number, ["kind", "path"]) for number in sample.sequence.media]
        if not isinstance(parsed.content, Conversation):
            # A clip and its context frame are both taken from the row's one video.
            media = parsed.media * len(stored) if len(parsed.media) == 1 else parsed.media
            parsed = msgspec.structs.replace(parsed, media=media)
        elif WarningCode.NO_SOUND_TRACK in sample.warnings:
            parsed = without_silent_tracks(parsed, stored)
        lost = len(parsed.media) - len(stored)
        if lost < 0 or (lost and WarningCode.TRUNCATED not in sample.warnings):
            raise MismatchError(f"it has {len(stored)} media item(s), and its row has {len(parsed.media)}")
        first = lost if self._recipe.pack.overlong == "left" else 0
        return parsed, range(first, first + len(stored))

    def _stand_in(self, ref: MediaRef) -> SourceMedia:
        """Return a small blank item for one that a cut has dropped, so that the text around it is written the same."""
        plan = self._family.dummy_plan(ref.kind)
        if ref.kind == "video":
            plan = msgspec.structs.replace(plan, frame_indices=(0, 1), timestamps_seconds=(0.0, 1.0), source_frames=2)
        if ref.is_audio_track:
            plan = self._family.plan_track(plan, 0.0)
        return blank_media(ref, plan, np.zeros(plan.shape, np.float32))

    def _compare_inputs(
        self,
        sample: _Sample,
        case: Case,
        media: list[SourceMedia],
        kept: range,
        min_psnr: float | None,
        evidence: Evidence,
    ) -> dict[str, Any] | None:
        """Return the reference's arguments for the model once ours are found equal, or None if it makes none."""
        ours: dict[str, Any] = sample.sequence.alone(sample.dataset)
        if "tokens" in ours:
            ours = unshifted(ours, sample.dataset.stored.details(sample.number).last_token)
        try:
            self._check_template(case)
            expected = self._reference.expected(case, media)
            if expected and WarningCode.TRUNCATED in sample.warnings:
                expected = self._cut(sample, ours, expected, case, media, kept)
        except _PIPELINE_ERRORS as error:
            raise MismatchError(f"the reference pipeline fails: {str(error)[:200]}") from error
        if expected is None:
            return None
        evidence.add(check_inputs(ours, expected, self._family, min_psnr=min_psnr))
        return expected.inputs

    def _cut(
        self, sample: _Sample, ours: dict[str, Any], whole: Expected, case: Case, media: list[SourceMedia], kept: range
    ) -> Expected:
        left: Expected | None = whole
        if len(kept) < len(media):
            part = slice(kept.start, kept.stop)
            case = replace(
                case, content=with_only_media(case.content, kept), kinds=case.kinds[part], plans=case.plans[part]
            )
            left = self._reference.expected(case, media[part])
        elif sample.row["length"] + len(self._task.sequence_names) <= self._recipe.pack.capacity:  # a token for each
            raise MismatchError(f"it is cut to {sample.row['length']:,} tokens, and more would fit")
        whole.purposes.append("the sample is cut")
        if sample.sequence.side:
            lost = sample.lost_tokens[sample.sequence.side] = (
                whole.inputs["input_ids"].shape[1] - sample.sequence.length
            )
            if not lost:  # The other side has yielded.
                return whole
        side = self._recipe.pack.overlong
        return cut_like(ours["input_ids"], whole, left or whole, side=side, is_prompt=case.is_prompt)

    def _check_template(self, case: Case) -> None:
        templates = (
            self._template or getattr(self._reference.processor, "chat_template", None),
            self._version.model.chat_template,
        )
        theirs, ours = (self._reference.render(replace(case, chat_template=template)) for template in templates)
        if theirs != ours:
            has_own = self._recipe.prompt.chat_template
            hint = " Its recipe supplies one; --recipe-template compares with that." if has_own else ""
            raise MismatchError(f"it was built with another chat template than the model's.{hint}")
