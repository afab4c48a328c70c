"""A stored sample becomes a row of a manifest again: its text as the model is given it, with a tag for each item."""

import re
from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from mmprep.config.checkpoint import find_checkpoint
from mmprep.dataset.reader import Reader, Run
from mmprep.export.turns import TurnFinder
from mmprep.media.types import Plan, decode_plan
from mmprep.models.base import TOKEN_TYPES, Expansion
from mmprep.models.batch_formats import TRAINED, TYPE_SHIFT
from mmprep.rows.parsed import Document

Row = dict[str, Any]
_LANGUAGE = re.compile(r"<\|([a-z]{2,3})\|>")
_TIMESTAMP_SECONDS = 0.02


class _Item(NamedTuple):
    plan: Plan
    file: str


class _Text(NamedTuple):
    text: str
    weights: np.ndarray  # the loss weight of each character; 0 where it is not trained on


class RowMaker:
    """`file_of` gives the file that an item is exported to."""

    def __init__(self, reader: Reader, file_of: Callable[[int], str]) -> None:
        self._reader, self._file_of, self._task, self._family = reader, file_of, reader.task, reader.family
        if self._family.needs_trial and self._family.kinds:  # Only its processor knows what stands around its media.
            model = reader.version.model
            self._family = self._family.in_folder(str(find_checkpoint(str(model.name), pinned=model.commits).folder))

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._reader.tokenizer_json().decode())

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {number: token.content for number, token in added.items() if token.special}

    @cached_property
    def _turns(self) -> TurnFinder:
        template = self._reader.version.model.chat_template or ""
        return TurnFinder(template, self._reader.recipe, sorted(self._special_tokens.values(), key=len, reverse=True))

    def row(self, run: Run) -> Row:
        details: Any = self._task.details_type.from_json(run.details[0].as_py())
        if not self._task.needs_model:  # A clip's context frame follows from its video, and is left out.
            return {"video": self._file_of(run.all_items[0]), "caption": self._task.caption(details)}
        plans = (decode_plan(self._reader.items.row(item, ["plan"])[0]) for item in run.all_items)
        items = list(map(_Item, plans, map(self._file_of, run.all_items)))
        tokens = self._reader.tokens(run)
        ids, flags = tokens["input_ids"].astype(np.int64), tokens["token_flags"]
        if not self._family.batch_format.has_media_tokens:
            weight = _weight_field(tokens["loss_weights"]) if "loss_weights" in tokens else {}
            return {"audio": items[0].file, **self._transcript([*ids.tolist(), details.last_token]), **weight}
        weights, types = (flags & TRAINED) * tokens.get("loss_weights", np.float32(1)), flags >> TYPE_SHIFT
        if details.last_token is not None:  # Labels are shifted, so each flag speaks of the next token.
            ids, weights, types = (
                np.append(ids, details.last_token),
                np.append(0, weights),
                np.append(types, 0),
            )

        sides = []
        for span, media in self._task.sequences(details, len(ids), len(items)):
            text = self._text(ids[span], weights[span], types[span], [item.plan for item in items[media]])
            sides.append((text, _media_fields(items[media])))
        if self._task.content_type is Document:
            weight = _weight_field(tokens["loss_weights"]) if "loss_weights" in tokens else {}
            return {"text": self._without_ends(sides[0][0].text), **sides[0][1], **weight}
        if len(sides) == 2:
            return self._pair(*sides)
        truth = {"ground_truth": details.ground_truth} if hasattr(details, "ground_truth") else {}
        return {"messages": self._messages(sides[0][0]), **sides[0][1], **truth}

    def _token_text(self, token: int) -> str:
        """A model that is composed of parts may stand for media by ids that no tokenizer has."""
        return (self._tokenizer.id_to_token(token) if token >= 0 else None) or f"<|{token}|>"

    def _text(self, ids: np.ndarray, weights: np.ndarray, types: np.ndarray, plans: list[Plan]) -> _Text:
        places = {kind: np.flatnonzero(types == number) for kind, number in TOKEN_TYPES.items()}
        pieces, done, closings = [], 0, [""]
        for plan, expansions in zip(plans, self._family.expand_all(plans, self._token_text), strict=True):
            own, places[plan.kind] = np.split(places[plan.kind], [self._family.media_tokens(plan)])
            if expansions:  # Otherwise it is a sound track, whose tokens lie among its video's.
                openings, next_closings = self._around(expansions)
                pieces += [_trimmed(self._decoded(ids[done : own[0]], weights[done : own[0]]), closings, openings)]
                closings = next_closings
            pieces.append(_Text(tag := f"<{plan.kind}>", np.zeros(len(tag), bool)))
            done = max(done, own[-1] + 1)
        pieces.append(_trimmed(self._decoded(ids[done:], weights[done:]), closings, [""]))
        return _joined(pieces)

    def _around(self, expansions: list[Expansion]) -> tuple[list[str], list[str]]:
        """Return what may stand before an item's first media token, and what after its last."""
        media = "|".join(re.escape(self._token_text(token)) for token in self._family.media_token_ids().values())
        known = "".join(each.text or each.markers[0] for each in expansions)
        texts = [known] if expansions[0].text or len(expansions) > 1 else expansions[0].markers
        splits = [re.split(media, text) for text in texts]
        return [split[0] for split in splits], [split[-1] for split in splits]

    def _decoded(self, ids: np.ndarray, weights: np.ndarray) -> _Text:
        pieces = []
        for flag, run in groupby(zip(ids.tolist(), weights.tolist(), strict=True), lambda each: each[1]):
            text = self._tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
            pieces.append(_Text(text, np.full(len(text), flag)))
        whole, joined = self._tokenizer.decode(ids.tolist(), skip_special_tokens=False), _joined(pieces)
        if whole == joined.text:
            return joined
        # Some tokenizers drop the space that begins a piece. The flags are then stretched over the right text.
        return _Text(whole, joined.weights[np.linspace(0, len(joined.text) - 1, len(whole)).round().astype(int)])

    def _messages(self, text: _Text) -> list[Row]:
        messages: list[Row] = []
        is_prompt = self._task.ends_with_generation_prompt
        for role, start, end in self._turns.spans(text.text, is_prompt=is_prompt):
            weight = _weight_field(text.weights[start : end + 1]) if role == "assistant" and not is_prompt else {}
            messages.append({"role": role, "content": text.text[start:end], **weight})
        return messages

    def _pair(self, chosen: tuple[_Text, Row], rejected: tuple[_Text, Row]) -> Row:
        """Sides that differ only in their last answer get the form that LLaMA-Factory reads."""
        good, bad = (
            [{"role": turn["role"], "content": turn["content"]} for turn in self._messages(text)]
            for text, _ in (chosen, rejected)
        )
        other_media = {f"rejected_{key}": files for key, files in rejected[1].items() if files != chosen[1].get(key)}
        if good[:-1] == bad[:-1]:
            return {"messages": good[:-1], "chosen": good[-1], "rejected": bad[-1], **chosen[1], **other_media}
        return {"messages": good, "rejected_messages": bad, **chosen[1], **other_media}

    def _without_ends(self, text: str) -> str:
        """Return a document without the tokens that the build put around it."""
        special = "|".join(map(re.escape, self._special_tokens.values())) or "$^"
        return re.sub(rf"\A(?:{special})|(?:{special})\Z", "", text)

    def _transcript(self, ids: list[int]) -> Row:
        """Return what a speech recogniser's decoder is trained to write."""
        controls = [self._special_tokens[token] for token in ids if token in self._special_tokens]
        first_time = (self._tokenizer.token_to_id("<|notimestamps|>") or self._tokenizer.get_vocab_size()) + 1
        text = ""
        for is_time, run in groupby(ids, lambda token: token >= first_time):
            if is_time:
                text += "".join(f"<|{(token - first_time) * _TIMESTAMP_SECONDS:.2f}|>" for token in run)
            else:
                text += self._tokenizer.decode(list(run), skip_special_tokens=True)
        languages = [found[1] for token in controls if (found := _LANGUAGE.fullmatch(token))]
        row = {"text": text or "<|nospeech|>", "language": next(iter(languages), None)}
        return row | ({"task": "translate"} if "<|translate|>" in controls else {})


def _weight_field(weights: np.ndarray) -> Row:
    """Return what says how a text with these loss weights is trained on."""
    weight = float(f"{weights.max(initial=0):.7g}")
    return {"loss": False} if weight == 0 else {} if weight == 1 else {"loss_weight": weight}


def _media_fields(items: list[_Item]) -> Row:
    files = {f"{kind}s": [item.file for item in items if item.plan.kind == kind] for kind in TOKEN_TYPES}
    return {key: own for key, own in files.items() if own}


def _joined(pieces: list[_Text]) -> _Text:
    flags = np.concatenate([np.empty(0, bool), *(piece.weights for piece in pieces)])
    return _Text("".join(piece.text for piece in pieces), flags)


def _trimmed(piece: _Text, starts: list[str], ends: list[str]) -> _Text:
    """Return a text without the longest of `starts` that it begins with, and likewise at its end."""
    first = max((len(start) for start in starts if piece.text.startswith(start)), default=0)
    stop = len(piece.text) - max((len(end) for end in ends if piece.text[first:].endswith(end)), default=0)
    return _Text(piece.text[first:stop], piece.weights[first:stop])
