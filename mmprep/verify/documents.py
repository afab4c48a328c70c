"""A sample of a document is checked with all its other parts: joined, they must be the whole document's tokens."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from jinja2 import TemplateError

from mmprep.loader.dataset import PackedDataset
from mmprep.models.base import Expansion
from mmprep.oracles.answers import EITHER, TRAINED, UNTRAINED
from mmprep.oracles.base import (
    CONTROL_TOKENS,
    Case,
    ChatReference,
    Expected,
    Reference,
    SourceMedia,
    TheirDecoderError,
    any_of,
    broken_up,
)
from mmprep.rows.parsed import Conversation, Document, ParsedRow, Turn, with_only_media
from mmprep.sources.sources import SOURCE_NAME
from mmprep.tasks.text_boxes import document_with_text_boxes
from mmprep.text.control_tokens import end_of_document, wrapped
from mmprep.verify.findings import Evidence, MismatchError
from mmprep.verify.input_checks import check_inputs
from mmprep.verify.media_checks import MediaCheck

_MOST_CHARACTERS = 2_000_000  # The reference takes some 200 bytes of memory for each.


def check_document(
    dataset: PackedDataset,
    number: int,
    parsed: ParsedRow[Document],
    reference: Reference,
    check: MediaCheck,
    evidence: Evidence,
) -> dict[str, Any] | None:
    """Return the reference's arguments for the model once the sample's are found equal, or None if it makes none."""
    if not isinstance(reference, ChatReference):
        return None
    if sum(len(part) for part in parsed.content.parts if isinstance(part, str)) > _MOST_CHARACTERS:
        evidence.unchecked.append(f"the ids, since its document has over {_MOST_CHARACTERS:,} characters")
        return None
    parts, reader = _parts_beside(dataset, number), dataset.stored.reader
    if sum(part["length"] for part in parts.values()) < dataset.stored.details(number).document_tokens:
        evidence.unchecked.append("the ids, since another part of its document was rejected")
        return None
    stored = [item for part in parts.values() for item in part["media"]]
    found = [reader.items.row(item, ["kind", "path", "backend"]) for item in stored]
    parsed = without_silent_tracks(parsed, [(kind, path) for kind, path, _ in found])
    document, refs = parsed.content, parsed.media
    if len(refs) != len(stored):
        raise MismatchError(f"its document's parts have {len(stored)} media item(s), and its row has {len(refs)}")
    media = [
        check.check(ref, *reader.media(item), location=path, backend=backend)
        for ref, item, (_, path, backend) in zip(refs, stored, found, strict=True)
    ]
    plans = [item.plan for item in media]
    document = document_with_text_boxes(document, plans, reference.family, reference.recipe.prompt.text_boxes)
    try:
        whole = WholeDocument(reference, document, media)
    except TheirDecoderError:
        evidence.unchecked.append("the ids, since their decoder gives other frames than a start-to-end decode")
        return None
    if not np.array_equal(np.concatenate([dataset.sample(each)["input_ids"][0] for each in parts]), whole.ids):
        raise MismatchError("its document's parts, joined, are not the tokens of the whole document")

    earlier = [part for part in parts.values() if part["part"] < parts[number]["part"]]
    first_token, first_item = sum(part["length"] for part in earlier), sum(len(part["media"]) for part in earlier)
    expected = whole.part(
        slice(first_token, first_token + parts[number]["length"]),
        slice(first_item, first_item + len(parts[number]["media"])),
    )
    evidence.add(
        check_inputs(dataset.sample(number).with_labels(), expected, reference.family, min_psnr=check.min_psnr)
    )
    evidence.unchecked.append("the reading of the row, since a document's text is taken as the build parses it")
    return expected.inputs


def _parts_beside(dataset: PackedDataset, number: int) -> dict[int, dict[str, Any]]:
    """Return the index rows of all the samples that come from the same row, in their order, by their numbers."""
    samples = dataset.samples
    keys = ["source", "line", SOURCE_NAME, "output"]
    is_beside = np.logical_and.reduce([pc.equal(samples[key], samples[key][number]).to_numpy() for key in keys])
    numbers = np.flatnonzero(is_beside)
    rows = samples.select(["part", "length", "media"]).take(numbers).to_pylist()
    # A source may repeat its rows. The sample stands for its own part, and any copy for each other.
    by_part = {row["part"]: (each, row) for each, row in zip(numbers.tolist(), rows, strict=True)}
    own = rows[numbers.tolist().index(number)]
    by_part[own["part"]] = (number, own)
    return dict(by_part[part] for part in sorted(by_part))


def without_silent_tracks(parsed: ParsedRow[Any], stored: Sequence[Sequence[str]]) -> ParsedRow[Any]:
    """Return the row without the audio tracks that its videos lack. `stored` has each item's kind and path."""
    present: list[int] = []
    for number, ref in enumerate(parsed.media):
        at = len(present)
        follows_its_video = 0 < at < len(stored) and tuple(stored[at]) == ("audio", stored[at - 1][1])
        if follows_its_video or not ref.is_audio_track:
            present.append(number)
    return ParsedRow(with_only_media(parsed.content, present), [parsed.media[number] for number in present])


_KEYS_BY_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")


class WholeDocument:
    """`ids` are all that the pipeline makes of a document, and then the end token."""

    def __init__(self, reference: ChatReference, document: Document, media: list[SourceMedia]) -> None:
        self._reference, self._media = reference, media
        tokenizer, family = reference.tokenizer, reference.family.in_folder(str(reference.checkpoint))
        self._special = {
            number: str(token) for number, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        special = [*self._special.values(), *tokenizer.all_special_tokens]
        control = any_of([*special, *family.control_texts(tokenizer.convert_ids_to_tokens)])
        parts = broken_up(document.parts, control)
        self._purposes = [] if parts == document.parts else [CONTROL_TOKENS]
        expansions = family.expand_all([item.plan for item in media], tokenizer.convert_ids_to_tokens)
        self._placeholders = ["".join(map(self._placeholder, group)) for group in expansions]

        text = "".join(part if isinstance(part, str) else self._placeholders[part] for part in parts)
        if family.kinds and not family.adds_special_tokens() and tokenizer("A").input_ids[0] == tokenizer.bos_token_id:
            text = tokenizer.bos_token + text  # This processor leaves it to the chat template.
        made = reference.process(text, media) if family.kinds else tokenizer(text, return_tensors="pt")
        length = made["input_ids"].shape[1] - int(made["input_ids"][0, -1] == tokenizer.eos_token_id)
        end = tokenizer.convert_tokens_to_ids(end_of_document(tokenizer.eos_token, special))
        last = {"input_ids": end, "attention_mask": 1}
        self._by_token = {
            key: torch.nn.functional.pad(made[key][:, :length], (0, 1), value=last.get(key, 0))
            for key in (_KEYS_BY_TOKEN if family.kinds else last)
            if key in made
        }
        self.ids: np.ndarray = self._by_token["input_ids"][0].numpy()
        self._trained = self._token_states()

    def part(self, tokens: slice, media: slice) -> Expected:
        """Return the sample that has these of the document's tokens, and these of its media."""
        own = self._media[media]
        inputs: dict[str, Any] = self._reference.process("".join(self._placeholders[media]), own) if own else {}
        inputs |= {key: value[:, tokens] for key, value in self._by_token.items()}
        trained = self._trained[tokens].copy()
        trained[0] = UNTRAINED
        return Expected(inputs, trained, list(self._purposes))

    def _placeholder(self, expansion: Expansion) -> str:
        """Return an item's placeholder, within the tokens that the model's template puts around it in a chat."""
        reference, kind = self._reference, expansion.part["type"]
        template = reference.recipe.prompt.chat_template
        with suppress(TemplateError, ValueError):  # A base model has no template.
            with_media, without = (
                reference.render(Case(Conversation([Turn("user", parts)]), [kind], [], False, template)) or ""  # type: ignore[list-item]
                for parts in list[list[str | int]]([["A", 0, "A"], ["A"]])
            )
            tokens = reference.tokenizer.get_added_vocab()
            if found := wrapped(expansion.markers[-1], with_media=with_media, without=without, added_tokens=tokens):
                return found
        return expansion.markers[0]

    def _token_states(self) -> np.ndarray:
        """No item's tokens are trained on. Those are found by making each item alone, and looking for that."""
        states, done = np.full(len(self.ids), TRAINED), 0
        states[: int(self.ids[0] == self._reference.tokenizer.bos_token_id)] = UNTRAINED
        ends = (self._reference.tokenizer.bos_token_id, self._reference.tokenizer.eos_token_id)
        starts = [number for number, placeholder in enumerate(self._placeholders) if placeholder]
        for first, stop in zip(starts, [*starts[1:], len(self._media)], strict=False):  # A video takes its track along.
            alone = self._reference.process(self._placeholders[first], self._media[first:stop])["input_ids"][0].numpy()
            alone = alone[~np.isin(alone, ends)]
            # Plain text at an item's edge may share a token with the document's.
            marks = np.flatnonzero(np.isin(alone, [*self._special, *self._reference.family.media_token_ids().values()]))
            before, core, after = marks[0], alone[marks[0] : marks[-1] + 1], len(alone) - 1 - marks[-1]
            candidates = done + np.flatnonzero(self.ids[done:] == core[0])
            start = next((at for at in candidates if np.array_equal(self.ids[at : at + len(core)], core)), None)
            if start is None:  # The pipeline makes it otherwise beside other media.
                states[done:] = EITHER
                break
            done = int(start) + len(core)
            edges = slice(max(start - before - bool(before), 0), done + after + bool(after))
            states[edges] = np.where(states[edges] == UNTRAINED, UNTRAINED, EITHER)
            states[start:done] = UNTRAINED
        return states
