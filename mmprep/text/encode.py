"""Samples → token ids, flags and positions, in batches."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

import numpy as np
from msgspec import Struct
from tokenizers import Encoding

from mmprep import jsonvalues
from mmprep.codes import Reason, SampleWarning, WarningCode
from mmprep.errors import RowError
from mmprep.families.base import TOKEN_TYPES, Family
from mmprep.manifest.sample import Text
from mmprep.media.types import Plan
from mmprep.packing.chunks import ChunkPlan, Step, split_into_chunks
from mmprep.recipe.schema import Recipe
from mmprep.text.cut import dropped_range
from mmprep.text.render import Rendered, Renderer, Span
from mmprep.text.template import ChatTemplate
from mmprep.text.tokenizer import Guard, Tokenizer


class TextSettings(Struct, frozen=True):
    """The part of the recipe that tokens depend on."""

    chat_template: str
    response_prefix: str | None  # None unless the task is "prompt"
    enable_thinking: bool | None
    cut: tuple[Literal["left", "right"], int] | None
    language: str | None  # None unless the task is "asr"
    chunks: tuple[int, int] | None  # the most tokens in one, and the time steps that stay together

    @classmethod
    def of(cls, recipe: Recipe, family: Family, chat_template: str) -> "TextSettings":
        side, chunks = recipe.pack.overlong, recipe.chunks
        return cls(
            chat_template,
            recipe.prompt.response_prefix if recipe.task == "prompt" else None,
            recipe.prompt.enable_thinking,
            (side, recipe.pack.capacity + family.shifts_labels) if side == "left" or side == "right" else None,
            recipe.audio.language if recipe.task == "asr" else None,
            (chunks.max_tokens or recipe.pack.seq_len, chunks.focus_size if chunks.pool_time else 1)
            if chunks.is_set
            else None,
        )


@dataclass
class Tokens:
    ids: np.ndarray
    types: np.ndarray  # 0 for text, else from TOKEN_TYPES
    trained: np.ndarray
    media: Span  # the sample's media items that are kept
    positions: np.ndarray | None = None  # None where they only count up
    details: dict[str, Any] = field(default_factory=dict)
    warnings: list[SampleWarning] = field(default_factory=list)

    def shifted(self) -> "Tokens":
        """Drop the last token, which is only ever a label. `trained` then marks the tokens whose next is trained on."""
        details = self.details | {"last_token": int(self.ids[-1])}
        return replace(self, ids=self.ids[:-1], types=self.types[:-1], trained=self.trained[1:], details=details)


class Encoder:
    def __init__(self, tokenizer: Tokenizer, family: Family, settings: TextSettings) -> None:
        self._tokenizer, self._family, self._settings = tokenizer, family, settings
        special = tokenizer.info.special_tokens
        thinking = {} if settings.enable_thinking is None else {"enable_thinking": settings.enable_thinking}
        template = ChatTemplate(
            settings.chat_template, variables=special | thinking, added_tokens=tokenizer.added_tokens
        )
        ends = [special[name] for name in ("bos_token", "eos_token", "pad_token") if name in special]
        guard = Guard([*family.control_texts(tokenizer.spell), *template.control_texts, *ends])
        self._render = Renderer(template, family, tokenizer.spell, guard, settings.response_prefix)
        self._pad_ids = frozenset(tokenizer.ensure_tokens(family.pad_texts(tokenizer.spell)))
        self._media_ids = family.media_token_ids()

    def encode(self, samples: Sequence[tuple[Text, Sequence[Plan]]]) -> list[Tokens | RowError]:
        results: dict[int, Tokens | RowError] = {}
        renders = {}
        for number, (text, plans) in enumerate(samples):
            try:
                renders[number] = self._render(text, plans)
            except RowError as error:
                results[number] = error
        encodings = self._tokenizer.encode([rendered.text for rendered in renders.values()])
        for (number, rendered), encoding in zip(renders.items(), encodings, strict=True):
            try:
                results[number] = self._tokens(rendered, encoding, *samples[number])
            except RowError as error:
                results[number] = error
        return [results[number] for number in range(len(samples))]

    def _wrapping(self, text: str) -> tuple[Sequence[int], Sequence[int]]:
        """Return the tokens that the processor adds around a render: none if the template wrote the first itself."""
        info = self._tokenizer.info
        begins = "bos_token" in info.special_tokens and text.startswith(info.special_tokens["bos_token"])
        return ((), ()) if begins else (info.prefix_ids, info.suffix_ids)

    def _tokens(self, rendered: Rendered, encoding: Encoding, text: Text, plans: Sequence[Plan]) -> Tokens:
        prefix, suffix = self._wrapping(rendered.text)
        folded = [*prefix, *encoding.ids, *suffix]
        pads = [] if self._pad_ids.isdisjoint(folded) else [at for at, id_ in enumerate(folded) if id_ in self._pad_ids]
        if len(pads) != len(rendered.runs):
            raise RowError(
                Reason.TEMPLATE_ERROR,
                f"the chat template wrote {len(pads)} media tokens where {len(rendered.runs)} belong. "
                "Give a template that writes one for each media part with prompt.chat_template.",
            )
        repeats = np.ones(len(folded), np.int64)
        repeats[pads] = [length for length, _ in rendered.runs]
        starts = [0, *np.cumsum(repeats).tolist()] if pads else range(len(folded) + 1)

        # Listing every token's characters would add a fifth to the cost of tokenizing.
        places, characters = range(len(encoding)), cast("Callable[[int], Span]", encoding.token_to_chars)

        def token_span(span: Span) -> Span:
            first = bisect_right(places, span[0], key=lambda place: characters(place)[1])
            stop = bisect_left(places, span[1], key=lambda place: characters(place)[0])
            return starts[len(prefix) + first], starts[len(prefix) + stop]

        ids = np.repeat(np.array(folded, np.int32), repeats)
        tokens = Tokens(ids, np.zeros(len(ids), np.uint8), np.zeros(len(ids), bool), (0, len(plans)))
        tokens.warnings = rendered.warnings
        for span in rendered.trained:
            tokens.trained[slice(*token_span(span))] = True
        runs = [(starts[place], plans[number]) for place, (_, number) in zip(pads, rendered.runs, strict=True)]
        for (start, plan), (length, _) in zip(runs, rendered.runs, strict=True):
            tokens.types[start : start + length] = TOKEN_TYPES[plan.kind]
            ids[start : start + length] = self._media_ids[plan.kind]

        raw_ids, numbers = None, [number for _, number in rendered.runs]
        if self._settings.cut is not None and len(ids) > self._settings.cut[1]:
            spans = [token_span(span) for span in rendered.media]
            closing = len(ids) if rendered.closing is None else token_span((rendered.closing, rendered.closing))[0]
            first, stop = self._cut(tokens, spans, keep_end=len(ids) - closing)
            numbers = [number for number in numbers if number in range(*tokens.media)]
            runs = [(at - (stop - first) * (at >= stop), plan) for at, plan in runs if not first <= at < stop]
            raw_ids = self._folded_again(ids, spans, rendered.markers, first, stop)
        tokens.trained[0] = False  # Nothing predicts a sample's first token.
        if rendered.closing is not None:
            raw_ids = raw_ids or [*prefix, *self._tokenizer.encode([rendered.unexpanded])[0].ids, *suffix]
            tokens.details = {"ground_truth": jsonvalues.loads(text.ground_truth), "raw_prompt_ids": raw_ids}
        elif not tokens.trained.any():
            raise RowError(
                Reason.NOTHING_TO_TRAIN,
                f"cut from {len(ids):,} to {len(tokens.ids):,} tokens, no answer is left. Raise --seq-len.",
            )
        if runs and self._family.position_rows:
            tokens.positions = self._family.positions(len(tokens.ids), runs)
        if self._settings.chunks is not None:
            tokens.details["chunks"] = self._chunks(tokens, runs, numbers)
        return tokens.shifted() if self._family.shifts_labels else tokens

    def _chunks(self, tokens: Tokens, runs: list[tuple[int, Plan]], numbers: list[int]) -> list[ChunkPlan]:
        """`numbers` says which media item each run belongs to."""
        assert self._settings.chunks is not None
        steps = []
        for (start, plan), number in zip(runs, numbers, strict=True):
            count, rows, columns = self._family.run_grid(plan)
            size = self._family.media_tokens(plan) // (count * numbers.count(number))
            steps += [
                Step(start + n * size, start + (n + 1) * size, plan.kind, number, rows, columns) for n in range(count)
            ]
        max_tokens, together = self._settings.chunks
        return split_into_chunks(len(tokens.ids), steps, max_tokens=max_tokens, steps_together=together)

    def _cut(self, tokens: Tokens, media: list[Span], *, keep_end: int) -> Span:
        assert self._settings.cut is not None
        (side, limit), length = self._settings.cut, len(tokens.ids)
        first, stop = dropped_range(length=length, limit=limit, side=side, media=media, keep_end=keep_end)
        if length - (stop - first) <= keep_end:
            raise RowError(
                Reason.NOTHING_TO_TRAIN, f"cut to {limit:,} tokens, nothing of the sample is left. Raise --seq-len."
            )
        tokens.ids, tokens.types, tokens.trained = (
            np.delete(values, slice(first, stop)) for values in (tokens.ids, tokens.types, tokens.trained)
        )
        kept = [number for number, (start, _) in enumerate(media) if not first <= start < stop]
        tokens.media = (kept[0], kept[-1] + 1) if kept else (0, 0)
        lost = f", dropping {len(media) - len(kept)} media item(s)" if len(kept) < len(media) else ""
        tokens.warnings.append(
            SampleWarning(
                WarningCode.TRUNCATED, f"cut on the {side} from {length:,} to {len(tokens.ids):,} tokens{lost}"
            )
        )
        return first, stop

    def _folded_again(self, ids: np.ndarray, media: list[Span], markers: list[str], first: int, stop: int) -> list[int]:
        """Return `ids` without the cut, and with each media span as the placeholder that it came from."""
        pieces = [[token] for token in ids.tolist()]
        for (start, end), marker in zip(media, self._tokenizer.encode(markers), strict=True):
            pieces[start:end] = [marker.ids, *([] for _ in range(end - start - 1))]
        return [token for piece in pieces[:first] + pieces[stop:] for token in piece]
