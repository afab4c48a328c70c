"""A document and its media plans become tokens with no chat template, and those are divided into parts that fit."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.media.types import Plan
from mmprep.models.base import Expansion, Family
from mmprep.rows.parsed import Document
from mmprep.text.control_tokens import Guard, end_of_document, wrapped
from mmprep.text.encoded import Run
from mmprep.text.render import Rendered, expand_media
from mmprep.text.settings import TokenSettings
from mmprep.text.template import ChatTemplate

if TYPE_CHECKING:
    from mmprep.text.tokenizer import Tokenizer


class DocumentTokens(NamedTuple):
    ids: np.ndarray  # int32
    trained: np.ndarray  # bool
    runs: list[Run]
    media: list[tuple[int, int]]  # the tokens of each item, with all that the family writes around it


class DocumentEncoder:
    def __init__(self, tokenizer: "Tokenizer", family: Family, settings: TokenSettings) -> None:
        self._tokenizer, self._family, self._settings = tokenizer, family, settings
        named = tokenizer.info.special_tokens
        special = [*tokenizer.special_tokens, *named.values()]
        (self._end_id,) = tokenizer.ensure_tokens([end_of_document(named.get("eos_token"), special)])
        self._guard = Guard([*family.control_texts(tokenizer.token_text), *special])
        self._pad_ids = tokenizer.ensure_tokens(family.pad_texts(tokenizer.token_text))
        self._placeholders: dict[str, str] = {}

    def encode(self, document: Document, plans: Sequence[Plan]) -> DocumentTokens:
        """Return all of a document's tokens: what the tokenizer puts first, its text and media, and the end token."""
        expansions = self._family.expand_all(plans, self._tokenizer.token_text)
        rendered = self._render(document, expansions)
        prefix = self._tokenizer.info.prefix_ids
        body, spans = self._tokenize(rendered)
        folded = np.concatenate([prefix, body, [self._end_id]]).astype(np.int32)

        pads = np.flatnonzero(np.isin(body, self._pad_ids)) + len(prefix)
        if len(pads) != len(rendered.runs):
            cause = f"its text gives {len(pads)} media tokens where {len(rendered.runs)} belong"
            raise RowError(Reason.PLACEHOLDER_MISMATCH, f"{cause}. Take the model's own media tokens out of it.")
        repeats = np.ones(len(folded), np.int64)
        repeats[pads] = [length for length, _ in rendered.runs]
        ids, starts = np.repeat(folded, repeats), np.cumsum(repeats) - repeats
        runs = [Run(start, *run) for start, run in zip(starts[pads].tolist(), rendered.runs, strict=True)]
        for start, length, number in runs:
            ids[start : start + length] = self._family.media_token_ids()[plans[number].kind]

        media = [(start, stop) for start, stop in starts[spans + len(prefix)].tolist()]
        trained = np.ones(len(ids), bool)
        for start, stop in [(0, len(prefix)), *media]:
            trained[start:stop] = False
        return DocumentTokens(ids, trained, runs, media)

    def _render(self, document: Document, expansions: list[list[Expansion]]) -> Rendered:
        """Each item is expanded by itself, so that nothing is ever searched for in the row's own text."""
        pieces, spans, runs, length = [], [], [], 0
        for part in document.parts:
            if isinstance(part, str):
                piece = self._guard(part)
            elif expansions[part]:
                item = Rendered("".join(map(self._placeholder, expansions[part])))
                expand_media(item, [expansions[part]])
                piece = item.text
                spans.append((length, length + len(piece)))
                runs += [(count, part + owner) for count, owner in item.runs]
            else:  # Its tokens lie among those of the item before it.
                piece = ""
                spans.append(spans[-1])
            pieces.append(piece)
            length += len(piece)
        return Rendered("".join(pieces), media=spans, runs=runs)

    def _tokenize(self, rendered: Rendered) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids, and for each item its first token and the one after its last."""
        if not rendered.media and len(rendered.text) <= WINDOW_CHARACTERS:  # Most documents need no spans.
            return self._tokenizer.encode(rendered.text, is_bounded=True).array, np.empty((0, 2), np.int64)
        ids, starts, ends = tokens_with_spans(self._tokenizer, rendered.text).T
        spans = np.array(rendered.media, np.int64).reshape(-1, 2)
        return ids, np.column_stack([np.searchsorted(ends, spans[:, 0], "right"), np.searchsorted(starts, spans[:, 1])])

    def _placeholder(self, expansion: Expansion) -> str:
        """A family's first marker has the tokens around an item. A family that cannot know them keeps a template."""
        marker = expansion.markers[0]
        if not self._settings.chat_template:
            return marker
        if marker not in self._placeholders:
            text = {"type": "text", "text": "A"}
            with_media, without = (
                self._template.trial({"role": "user", "content": parts})
                for parts in ([text, expansion.part, text], [text])
            )
            found = wrapped(marker, with_media=with_media, without=without, added_tokens=self._tokenizer.added_tokens)
            self._placeholders[marker] = found or marker
        return self._placeholders[marker]

    @cached_property
    def _template(self) -> ChatTemplate:
        settings = self._settings
        return ChatTemplate(settings.chat_template, variables=self._tokenizer.info.special_tokens, date=settings.date)


def part_edges(tokens: DocumentTokens, is_visual: Sequence[bool], max_tokens: int, max_visual: int | None) -> list[int]:
    """Return where each part starts, and the document's length. Parts are as long as may be, and cut outside media.

    A part that would have no label, such as one of media alone, starts a token or two earlier if it then has one. An
    item that fits no part gets one of its own, which is rejected as any overlong sample is.
    """
    length = len(tokens.ids)
    is_edge, visual = np.ones(length + 1, bool), np.zeros(length + 1, np.int64)
    for start, stop in tokens.media:
        is_edge[start + 1 : stop] = False
    for run in tokens.runs:
        visual[run.start + 1] = run.length * is_visual[run.number]
    allowed = np.flatnonzero(is_edge)
    visual_before = np.cumsum(visual)[allowed]

    def farthest(place: int) -> int:
        beyond = np.searchsorted(allowed, allowed[place] + max_tokens, "right")
        if max_visual is not None:
            beyond = min(beyond, np.searchsorted(visual_before, visual_before[place] + max_visual, "right"))
        return int(beyond) - 1

    def has_label(first: int, last: int) -> bool:
        return bool(tokens.trained[allowed[first] + 1 : allowed[last]].any())  # Nothing predicts a first token.

    places = [0]
    while (place := places[-1]) < len(allowed) - 1:
        stop = max(farthest(place), place + 1)
        if len(places) > 1 and not has_label(place, stop):
            for start in range(place - 1, max(place - 3, places[-2]), -1):
                if farthest(start) >= stop and has_label(start, stop) and has_label(places[-2], start):
                    places[-1] = start
                    break
        places.append(stop)
    return allowed[places].tolist()


WINDOW_CHARACTERS = 1 << 17
_OVERLAP_SHARE = 32


def tokens_with_spans(tokenizer: "Tokenizer", text: str, window: int = WINDOW_CHARACTERS) -> np.ndarray:
    """Return [tokens, 3]: each token's id, its first character, and the character after its last.

    The text is tokenized in windows that overlap, so that memory stays small. Only the tokens near a window's edges
    depend on where it was cut. So two windows are joined in the middle of their overlap, once they are seen to agree
    there. Where they do not, the first one grows, and the join is tried further on.
    """

    def tokens_between(start: int, stop: int) -> np.ndarray:
        tokens = tokenizer.encode(text[start:stop], is_bounded=True)
        return np.column_stack([tokens.array, tokens.spans() + start])

    overlap, done = window // _OVERLAP_SHARE, []
    start, stop, taken = 0, window, 0  # `taken` of this window's tokens are done
    current = tokens_between(start, stop)
    while stop < len(text):
        # The next window begins where a token does, which keeps a run of digits or of one letter in step.
        begins = current[np.searchsorted(current[:, 1], stop - overlap) :, 1]
        next_start = int(begins[0]) if len(begins) else stop - overlap
        following = tokens_between(next_start, next_start + window)
        middle = [stop - overlap * 3 // 4, stop - overlap // 4]
        ours, theirs = (slice(*np.searchsorted(each[:, 1], middle)) for each in (current, following))
        if len(current[ours]) and np.array_equal(current[ours], following[theirs]):
            done.append(current[taken : ours.start])
            start, stop, taken, current = next_start, next_start + window, theirs.start, following
        else:
            stop += stop - start
            current = tokens_between(start, stop)
    return np.concatenate([*done, current[taken:]])
