"""Pre-training trains on all the text of a document. One that is longer than a pack becomes several samples."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
from msgspec import Struct

from mmprep.codes import Reason
from mmprep.config.recipe import Recipe
from mmprep.errors import RowError, UsageError
from mmprep.media.types import Plan
from mmprep.models.base import TOKEN_TYPES, Family
from mmprep.models.batch_formats import TransformersFormat
from mmprep.models.planning import PlanSettings, Probed, plan_media, source_warnings
from mmprep.rows import documents
from mmprep.rows.parsed import Document, ParsedRow, with_only_media
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.tasks.base import PartLimits, Planned, Task
from mmprep.tasks.chat import ChatTask
from mmprep.tasks.text_boxes import document_with_text_boxes, has_written_boxes
from mmprep.text.document import part_edges
from mmprep.text.encoded import Details, Encoded, Run
from mmprep.text.encoder import TextEncoder


class Part(Struct):
    """This is a stretch of a document's tokens. Its runs count tokens and media from its own first."""

    ids: bytes  # int32
    trained: bytes  # bool
    runs: list[Run]
    first_token: int
    document_tokens: int
    fits: bool  # If not, the bucket stage rejects it.
    has_written_boxes: bool  # anywhere in its document


class PartDetails(Details):
    provenance = (*Details.provenance, "first_token", "document_tokens")

    first_token: int  # where the sample starts in its document
    document_tokens: int


class Pretrain(Task[Document]):
    content_type = Document
    planned_type = Part
    details_type = PartDetails
    field_names = documents.FIELD_NAMES
    default_model = ChatTask.default_model
    batch_formats = (TransformersFormat,)
    can_pack = True
    uses_chat_template = False
    divides_by_tokens = True
    overlong_fix = "A media item is never cut. Raise --seq-len, or shrink it with image.max_pixels or video.max_frames"

    def resolve(self, recipe: Recipe) -> Recipe:
        if recipe.pack.overlong in ("left", "right"):
            raise UsageError("A long document goes on in further samples, and is never cut. Remove pack.overlong.")
        if recipe.chunks.is_set:
            raise UsageError("[chunks] works on conversations, and not on documents. Remove it.")
        if key := recipe.prompt.key_for_conversations:
            raise UsageError(f"prompt.{key} works on conversations, and not on documents. Remove it.")
        if recipe.video.preprocessed == "only":
            raise UsageError("A document's videos are always decoded. Remove video.preprocessed.")
        return recipe

    def parse(self, row: Row, settings: ParseSettings) -> ParsedRow[Document]:
        return documents.read_document(row, settings)

    def plan(
        self, content: Document, media: list[Probed], family: Family, settings: PlanSettings
    ) -> dict[int, Planned | RowError]:
        """Plan the whole document, without media that was left out, such as the audio track of a silent video."""
        plans, warnings = plan_media(family, settings, media)
        document = with_only_media(content, [item.number for item in media])
        document = document_with_text_boxes(document, plans, family, settings.prompt.text_boxes)
        return {0: Planned(document, media, plans, warnings + source_warnings(media))}

    def divide(self, whole: Planned, text: TextEncoder, limits: PartLimits) -> list[Planned]:
        tokens = text.document.encode(whole.content, whole.plans)
        is_visual = [plan.kind != "audio" for plan in whole.plans]
        has_boxes = any(is_visual) and has_written_boxes("\n".join(map(str, whole.content.parts)))
        parts = []
        for start, stop in pairwise(part_edges(tokens, is_visual, limits.tokens, limits.visual_tokens)):
            own = slice(*(bisect_left(tokens.media, edge, key=itemgetter(0)) for edge in (start, stop)))
            own_runs = slice(*(bisect_left(tokens.runs, edge, key=attrgetter("start")) for edge in (start, stop)))
            runs = [Run(run.start - start, run.length, run.number - own.start) for run in tokens.runs[own_runs]]
            ids, trained = tokens.ids[start:stop].tobytes(), tokens.trained[start:stop].tobytes()
            visual_tokens = sum(run.length for run in tokens.runs[own_runs] if is_visual[run.number])
            fits = stop - start <= limits.tokens and visual_tokens <= (limits.visual_tokens or visual_tokens)
            part, plans = Part(ids, trained, runs, start, len(tokens.ids), fits, has_boxes), whole.plans[own]
            parts.append(Planned(part, whole.media[own], plans, whole.warnings, text.family.shape_key(plans)))
        return parts

    def encode(self, content: Part, plans: Sequence[Plan], text: TextEncoder) -> Encoded:
        encoded = Encoded.plain(np.frombuffer(content.ids, np.int32), media_count=len(plans))
        encoded.trained[1:] = np.frombuffer(content.trained, bool)[1:]  # Nothing predicts a sample's first token.
        if content.fits and not encoded.trained.any():
            cause = "this part of the document has room only for media, and so nothing to train on"
            fix = "Raise --seq-len, or shrink the media with media.max_tokens_per_sample"
            raise RowError(Reason.NOTHING_TO_TRAIN, f"{cause}. {fix}.")
        for start, length, number in content.runs:
            encoded.types[start : start + length] = TOKEN_TYPES[plans[number].kind]
        if content.runs and text.family.position_rows:
            runs = [(run.start, plans[run.number]) for run in content.runs]
            encoded.positions = text.family.positions_of(encoded.ids, encoded.types, runs, plans)
        encoded.details = PartDetails(content.first_token, content.document_tokens)
        encoded.details.has_written_boxes = (content.has_written_boxes and bool(plans)) or None
        return encoded

    def notes(self, details: PartDetails, plans: Sequence[Plan]) -> dict[str, Any]:
        return {"document": f"{details.document_tokens:,} tokens; this sample starts at token {details.first_token:,}"}


PRETRAIN = Pretrain()
