"""A sample of a document is checked with all its other parts: joined, they must be the whole document's tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from mmprep.loader.dataset import PackedDataset
from mmprep.oracles.base import ChatReference, Reference, TheirDecoderError
from mmprep.rows.parsed import Document, ParsedRow, with_only_media
from mmprep.sources.sources import SOURCE_NAME
from mmprep.tasks.text_boxes import document_with_text_boxes
from mmprep.verify.findings import Evidence, MismatchError
from mmprep.verify.input_checks import check_inputs
from mmprep.verify.media_checks import MediaCheck
from mmprep.verify.whole_document import WholeDocument

_MOST_CHARACTERS = 2_000_000  # The reference takes some 200 bytes of memory for each.


def check_document(
    dataset: PackedDataset,
    number: int,
    parsed: ParsedRow[Document],
    reference: Reference,
    check: MediaCheck,
    min_psnr: float,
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
    psnr = min_psnr if check.has_true_pictures else None
    evidence.add(check_inputs(dataset.sample(number), expected, reference.family, min_psnr=psnr))
    evidence.unchecked.append("the reading of the row, since a document's text is taken as the build parses it")
    return expected.inputs


def _parts_beside(dataset: PackedDataset, number: int) -> dict[int, dict[str, Any]]:
    """Return the index rows of all the samples that come from the same row, in their order, by their numbers."""
    samples = dataset.samples
    keys = [key for key in ("source", "line", SOURCE_NAME, "output") if key in samples.column_names]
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
