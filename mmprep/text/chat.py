"""A conversation and its media plans become token ids, flags and positions.

The conversation is rendered and tokenized with each run of media tokens folded into one token. That token is then
repeated, which is far cheaper than tokenizing thousands.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from mmprep.codes import Reason, SampleWarning, WarningCode
from mmprep.errors import RowError
from mmprep.media.types import Plan
from mmprep.models.base import TOKEN_TYPES, Family
from mmprep.packing.chunks import ChunkPlan, Step, split_into_chunks
from mmprep.rows.parsed import Conversation
from mmprep.text.control_tokens import Guard
from mmprep.text.delimiters import Delimiters
from mmprep.text.encoded import Encoded, Run
from mmprep.text.render import Rendered, Renderer
from mmprep.text.settings import Chunking, Cut, TokenSettings
from mmprep.text.spans import Span
from mmprep.text.template import ChatTemplate

if TYPE_CHECKING:
    from mmprep.text.tokenizer import Tokenizer


@dataclass
class _Unfolded:
    """These are a render's tokens, with every run of media tokens at its full length."""

    encoded: Encoded
    runs: list[Run]
    token_span: Callable[[Span], Span]  # from characters of the render to tokens, before any cut


class ChatEncoder:
    def __init__(self, tokenizer: "Tokenizer", family: Family, settings: TokenSettings) -> None:
        self._tokenizer, self._family, self._settings = tokenizer, family, settings
        special = tokenizer.info.special_tokens
        thinking = {} if settings.enable_thinking is None else {"enable_thinking": settings.enable_thinking}
        template = ChatTemplate(settings.chat_template, variables=special | thinking, date=settings.date)
        delimiters = Delimiters(template, tokenizer.added_tokens, special.get("bos_token", ""))
        ends = [special[name] for name in ("bos_token", "eos_token", "pad_token") if name in special]
        guard = Guard([*family.control_texts(tokenizer.token_text), *delimiters.control_texts, *ends])
        self._renderer = Renderer(template, delimiters, family, tokenizer.token_text, guard, special.get("eos_token"))
        pad_ids = tokenizer.ensure_tokens(family.pad_texts(tokenizer.token_text))
        self._is_pad = np.zeros(max(pad_ids, default=0) + 2, bool)  # by id; the last place stands for all higher ids
        self._is_pad[pad_ids] = True
        turns = [template.turn(role, "A probe.") for role in ("user", "assistant") * 2]
        tokenizer.own_probes += [template.trial(*turns), template.trial(turns[0], add_generation_prompt=True)]
        self._media_ids = family.media_token_ids()

    def for_training(self, conversation: Conversation, plans: Sequence[Plan]) -> Encoded:
        """Return the whole conversation, with its assistant turns marked as trained on."""
        return self._with_labels(self._renderer.with_answers(conversation, plans), plans, self._settings.cut)

    def for_preference(self, conversation: Conversation, plans: Sequence[Plan], *, cut: Cut | None) -> Encoded:
        """Return one side of a pair. As in TRL, its last answer is all that follows the generation prompt."""
        rendered = self._renderer.with_answers(conversation, plans)
        if rendered.trained:
            start, end = rendered.trained.pop()
            if conversation.turns[-2].role == "user":
                start = self._renderer.delimiters.generation_prompt_end(rendered.text, start)
            is_ending_trained = all(stop < end for _, stop in rendered.untrained)
            rendered.trained.append((start, len(rendered.text) if is_ending_trained else end))
        return self._with_labels(rendered, plans, cut)

    def _with_labels(self, rendered: Rendered, plans: Sequence[Plan], cut: Cut | None) -> Encoded:
        tokens = self._unfold(rendered, plans, cut)
        encoded, full_length = tokens.encoded, len(tokens.encoded.ids)
        for span in rendered.trained:
            encoded.trained[slice(*tokens.token_span(span))] = True
        if any(weight != 1 for weight in rendered.loss_weights):
            encoded.loss_weights = np.ones(full_length, np.float32)
            for span, weight in zip(rendered.trained, rendered.loss_weights, strict=True):
                encoded.loss_weights[slice(*tokens.token_span(span))] = weight
        for span in rendered.untrained:
            encoded.trained[slice(*tokens.token_span(span))] = False
        for run in tokens.runs:  # An answer may hold media, which no model writes.
            encoded.trained[run.start : run.start + run.length] = False
        was_cut = self._cut(tokens, rendered, cut) is not None
        encoded.trained[0] = False  # Nothing predicts a sample's first token.
        if not encoded.trained.any():
            if not was_cut:
                cause = "the chat template writes nothing of an answer that is marked as trained on"
                raise RowError(Reason.NOTHING_TO_TRAIN, f"{cause}. Add such an answer.")
            cause = f"cut from {_length_text(full_length, rendered)} to {len(encoded.ids):,} tokens, no answer is left"
            raise RowError(Reason.NOTHING_TO_TRAIN, f"{cause}. Raise --seq-len.")
        self._add_positions_and_chunks(tokens, plans)
        return encoded.shifted() if self._family.batch_format.shifts_labels else encoded

    def for_generation(self, conversation: Conversation, plans: Sequence[Plan]) -> tuple[Encoded, list[int]]:
        """Return the conversation with the generation prompt; and its ids with one placeholder for each media item."""
        rendered = self._renderer.with_generation_prompt(conversation, plans, self._settings.response_prefix)
        tokens = self._unfold(rendered, plans, self._settings.cut)
        uncut_ids = tokens.encoded.ids
        if (dropped := self._cut(tokens, rendered, self._settings.cut)) is None:
            prefix, suffix = self._wrapping(rendered.text)
            raw_ids = [*prefix, *self._tokenizer.encode(rendered.unexpanded).ids, *suffix]
        else:
            raw_ids = self._folded_again(
                uncut_ids, list(map(tokens.token_span, rendered.media)), rendered.markers, dropped
            )
        self._add_positions_and_chunks(tokens, plans)
        return tokens.encoded, raw_ids

    def _wrapping(self, text: str) -> tuple[Sequence[int], Sequence[int]]:
        """Return the tokens that the processor adds around a render: none if the template wrote the first itself."""
        info = self._tokenizer.info
        begins = "bos_token" in info.special_tokens and text.startswith(info.special_tokens["bos_token"])
        return ((), ()) if begins or not self._family.adds_special_tokens() else (info.prefix_ids, info.suffix_ids)

    def _unfold(self, rendered: Rendered, plans: Sequence[Plan], cut: Cut | None) -> _Unfolded:
        if cut is not None:
            abridge(rendered, cut, self._tokenizer)
        tokens = self._tokenizer.encode(rendered.text, is_bounded=cut is not None)
        prefix, suffix = self._wrapping(rendered.text)
        ids = np.concatenate([prefix, tokens.array, suffix]).astype(np.int32) if prefix or suffix else tokens.array
        pads = self._is_pad.take(ids, mode="clip").nonzero()[0].tolist()
        if len(pads) != len(rendered.runs):
            raise RowError(
                Reason.TEMPLATE_ERROR,
                f"the chat template wrote {len(pads)} media tokens where {len(rendered.runs)} belong. "
                "Give a template that writes one for each media part with prompt.chat_template.",
            )
        starts: Sequence[int] = range(len(ids) + 1)  # of each folded token
        if pads:
            repeats = np.ones(len(ids), np.int64)
            repeats[pads] = [length for length, _ in rendered.runs]
            ids, starts = np.repeat(ids, repeats), [0, *np.cumsum(repeats).tolist()]

        encoded = Encoded.plain(ids, media_count=len(plans))
        encoded.warnings = rendered.warnings
        runs = [Run(starts[place], *run) for place, run in zip(pads, rendered.runs, strict=True)]
        for start, length, number in runs:
            encoded.types[start : start + length] = TOKEN_TYPES[plans[number].kind]
            encoded.ids[start : start + length] = self._media_ids[plans[number].kind]

        def token_span(span: Span) -> Span:
            first, stop = tokens.overlapping(span)
            return starts[len(prefix) + first], starts[len(prefix) + stop]

        return _Unfolded(encoded, runs, token_span)

    def _cut(self, tokens: _Unfolded, rendered: Rendered, cut: Cut | None) -> range | None:
        """Cut an overlong sample, if the recipe asks for that. Return the tokens that were dropped."""
        length = len(tokens.encoded.ids)
        if cut is None or length <= cut.max_tokens:
            return None
        media = list(map(tokens.token_span, rendered.media))
        closing = length if rendered.closing is None else tokens.token_span((rendered.closing, rendered.closing))[0]
        dropped = _drop_tokens(tokens.encoded, cut, media, _length_text(length, rendered), keep_end=length - closing)
        tokens.runs = [
            run if run.start < dropped.start else run._replace(start=run.start - len(dropped))
            for run in tokens.runs
            if run.start not in dropped
        ]
        return dropped

    def _add_positions_and_chunks(self, tokens: _Unfolded, plans: Sequence[Plan]) -> None:
        length = len(tokens.encoded.ids)
        if tokens.runs and self._family.position_rows:
            encoded, runs = tokens.encoded, [(run.start, plans[run.number]) for run in tokens.runs]
            kept = [plans[number] for number in encoded.media]
            encoded.positions = self._family.positions_of(encoded.ids, encoded.types, runs, kept)
        if self._settings.chunking is not None:
            tokens.encoded.details.chunks = self._chunks(length, tokens.runs, plans, self._settings.chunking)

    def _chunks(self, length: int, runs: list[Run], plans: Sequence[Plan], chunking: Chunking) -> list[ChunkPlan]:
        steps = []
        for run in runs:
            plan = plans[run.number]
            count, rows, columns = self._family.run_grid(plan)
            size = run.length // count
            starts = range(run.start, run.start + run.length, size)
            steps += [Step(start, start + size, plan.kind, run.number, rows, columns) for start in starts]
        return split_into_chunks(length, steps, max_tokens=chunking.max_tokens, steps_together=chunking.steps_together)

    def _folded_again(self, ids: np.ndarray, media: list[Span], markers: list[str], dropped: range) -> list[int]:
        """Return `ids` without the dropped ones, and with each media span as the placeholder that it came from."""
        pieces = [[token] for token in ids.tolist()]
        for (start, end), marker in zip(media, markers, strict=True):
            pieces[start:end] = [self._tokenizer.encode(marker).ids, *([] for _ in range(end - start - 1))]
        return [token for piece in pieces[: dropped.start] + pieces[dropped.stop :] for token in piece]


def _length_text(length: int, rendered: Rendered) -> str:
    return f"over {length:,}" if rendered.is_abridged else f"{length:,}"


def _drop_tokens(encoded: Encoded, cut: Cut, media: list[Span], full_length: str, *, keep_end: int) -> range:
    length = len(encoded.ids)
    dropped = range(*dropped_range(length=length, limit=cut.max_tokens, side=cut.side, media=media, keep_end=keep_end))
    if length - len(dropped) <= keep_end:
        cause = f"cut to {cut.max_tokens:,} tokens, nothing of the sample is left"
        raise RowError(Reason.NOTHING_TO_TRAIN, f"{cause}. Raise --seq-len.")
    encoded.ids, encoded.types, encoded.trained = (
        np.delete(values, slice(dropped.start, dropped.stop))
        for values in (encoded.ids, encoded.types, encoded.trained)
    )
    if encoded.loss_weights is not None:
        encoded.loss_weights = np.delete(encoded.loss_weights, slice(dropped.start, dropped.stop))
    kept = [number for number, (start, _) in enumerate(media) if start not in dropped]
    encoded.media = range(kept[0], kept[-1] + 1) if kept else range(0)
    lost = f", dropping {len(media) - len(kept)} media item(s)" if len(kept) < len(media) else ""
    message = f"cut on the {cut.side} from {full_length} to {len(encoded.ids):,} tokens{lost}"
    encoded.warnings.append(SampleWarning(WarningCode.TRUNCATED, message))
    return dropped


_OPENING = 256  # characters, which show whether the template wrote the BOS token itself


def abridge(rendered: Rendered, cut: Cut, tokenizer: "Tokenizer") -> None:
    """Remove text that the cut is sure to drop from a huge render, so that it is never tokenized. Media stays."""
    text = rendered.text
    excess = tokenizer.excess(text, cut.max_tokens, from_end=cut.side == "left")
    if excess is None:
        return
    if cut.side == "left":
        start, end = _OPENING, len(text) - excess.characters
    else:
        start, end = excess.characters, len(text) if rendered.closing is None else rendered.closing
    edits = []
    for media_start, media_end in [*rendered.media, (end, end)]:
        if start < min(media_start, end):
            edits.append((start, min(media_start, end), ""))
        start = max(start, media_end)
    rendered.edit(edits)
    rendered.is_abridged = bool(edits)


def dropped_range(
    *, length: int, limit: int, side: Literal["left", "right"], media: Sequence[tuple[int, int]], keep_end: int = 0
) -> tuple[int, int]:
    """Return the tokens to drop so that at most `limit` remain. A media span is kept or dropped whole.

    A cut on the right spares the last `keep_end` tokens: a prompt must still end with its generation prompt.
    """
    if side == "left":
        stop = length - limit
        return 0, next((end for start, end in media if start < stop < end), stop)
    first = max(limit - keep_end, 0)
    return next((start for start, end in media if start < first < end), first), length - keep_end
