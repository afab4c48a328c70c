"""A row for pre-training becomes a `Document`: one text, with its media in place."""

from typing import Any

from mmprep.codes import Reason, SampleWarning
from mmprep.errors import RowError
from mmprep.rows.conversation import with_audio_tracks
from mmprep.rows.dialects import chat
from mmprep.rows.media_entries import KINDS, ROW_LEVEL_OPTIONS, media_ref, row_level_options
from mmprep.rows.media_fields import listed_media
from mmprep.rows.parsed import Document, MediaRef, ParsedRow, Turn
from mmprep.rows.placeholders import pair_media
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.rows.text_media import place_own_media
from mmprep.rows.turns import DraftTurn, turn_of
from mmprep.rows.values import as_text, bad_field

FIELD_NAMES = (
    *("text", "texts", "messages", "conversations"),
    *(name for kind in KINDS for name in (kind, f"{kind}s")),
    *(name for names in ROW_LEVEL_OPTIONS.values() for name in names),
)
_PARAGRAPH_BREAK = "\n\n"


def read_document(row: Row, settings: ParseSettings) -> ParsedRow[Document]:
    """Read plain text, text with tags beside lists of media, one assistant turn, or OBELICS' parallel lists."""
    warnings: list[SampleWarning] = []
    if row.peek("text") is None and row.peek("texts") is not None:
        turn, media = _parallel_lists(row)
    else:
        draft = _draft(row)
        listed = listed_media(row, [draft])
        if draft.own_media or any(listed.values()):  # In plain text, <image>logo.png</image> is only XML.
            place_own_media([draft], row, listed)
        is_like_a_caption = sum(map(len, listed.values())) == 1
        (turn,), media, warnings = pair_media([draft], listed, settings, is_untagged=is_like_a_caption)
    if not any(isinstance(part, str) and part.strip() for part in turn.parts):
        raise RowError(Reason.NOTHING_TO_TRAIN, "the document has no text. Leave the row out.")
    if settings.with_audio:
        media = with_audio_tracks([turn], media)
    return ParsedRow(Document(turn.parts), media, warnings)


def _draft(row: Row) -> DraftTurn:
    """Return the text as a user's turn, since that is where tags are paired with media."""
    if row.peek("text") is not None:
        return turn_of("user", row.take("text"), row, "text")
    # LLaMA-Factory's dataset_info.json names a document's column as its prompt.
    is_mapped = "instruction" in row.renames and row.peek("instruction") is not None
    if is_mapped and not row.peek("input") and not row.peek("output"):
        return turn_of("user", row.take("instruction"), row, "instruction")
    if not chat.recognises(row):
        found = [key[:50] for key in row.values][:20]
        raise RowError(
            Reason.UNKNOWN_SHAPE,
            f'the keys {found} hold no document. Name its field with fields.text, or use task = "sft".',
        )
    (draft, *others), _ = chat.read(row)
    if others or draft.role != "assistant" or draft.reasoning or draft.tool_calls:
        cause = "it is a conversation, and a document is one assistant turn of text and media"
        raise RowError(Reason.UNKNOWN_SHAPE, f'{cause}. Use task = "sft" for it.')
    if not draft.is_trained or draft.untrained_text:
        cause = "some of it is marked as not trained on, and all of a document is trained on"
        raise RowError(Reason.BAD_FIELD, f'{cause}. Remove the mark, or use task = "sft".')
    draft.role = "user"
    return draft


def _parallel_lists(row: Row) -> tuple[Turn, list[MediaRef]]:
    """Each place holds a text or an image. Nothing in these texts is a tag."""
    texts, images = row.take("texts"), row.take("images")
    if not isinstance(texts, list) or any(isinstance(text, dict) for text in texts):
        raise bad_field("texts", texts, 'a list of texts and nulls, or use task = "sft" for questions and answers')
    images = images or [None] * len(texts)
    if not isinstance(images, list) or len(images) != len(texts):
        raise bad_field("images", images, f'a list as long as "texts" ({len(texts)}), with null beside each text')
    stretches: list[list[str]] = [[]]  # the texts before each image, and after the last
    media = []
    for place, (text, image) in enumerate(zip(texts, images, strict=True), 1):
        if _is_absent(image):
            stretches[-1] += [] if text is None else [as_text(text, "texts")]
        elif text:
            cause = f'place {place} of "texts" and "images" has both a text and an image, so their order is unknown'
            raise RowError(Reason.BAD_FIELD, f"{cause}. Give each a place of its own, with null in the other list.")
        else:
            media.append(media_ref("image", image, row, row.own_key("images"), row_level_options(row, "image")))
            stretches.append([])
    parts: list[str | int] = []
    for number, stretch in enumerate(stretches):
        parts += [_PARAGRAPH_BREAK.join(stretch), number]
    return Turn("user", [part for part in parts[:-1] if part != ""]), media


def _is_absent(image: Any) -> bool:
    """A table may spell a missing image as a struct of nulls."""
    return not any(image.values()) if isinstance(image, dict) else image is None or image == ""
