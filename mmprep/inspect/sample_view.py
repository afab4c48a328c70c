"""One sample as the model will see it: its text in pieces, and its media as small pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, Literal

import numpy as np
import pyarrow.compute as compute
import tokenizers
from PIL import Image, ImageDraw

from mmprep.dataset.index import SAMPLES
from mmprep.dataset.reader import Reader
from mmprep.errors import UsageError
from mmprep.inspect.outlines import draw_outlines
from mmprep.inspect.previews import decoded
from mmprep.media.frames import detailed_frames
from mmprep.media.types import Plan, decode_plan
from mmprep.models.base import TOKEN_TYPES, Item
from mmprep.models.batch_formats import TRAINED, TYPE_SHIFT
from mmprep.rows.parsed import Outline

Segment = tuple[Literal["text", "trained", "media", "heading"], str]
_LARGER_WITH_BOXES = 3  # At the usual size, a small box would be hidden by its own name.
_SHOWN_GAPS = 6  # half of them at each end of a video
_GRID_COLOUR = (128, 128, 128, 190)


@dataclass(frozen=True)
class SampleView:
    number: int
    row: dict[str, Any]  # of the samples table
    pieces: list[Segment]
    notes: dict[str, Any]  # a prompt's ground truth, a clip's window
    outlines: dict[int, list[Outline]]  # by the number of their item in the media table


def media_label(plan: Plan, tokens: int | None) -> str:
    if plan.kind == "audio":
        size = f"{plan.samples / plan.sample_rate:.2f} s"
    else:
        size = "×".join(map(str, plan.shape[plan.shape[0] == 1 and plan.kind == "image" : 3]))
    if plan.encoded is not None:
        size += f" as {'codes' if plan.kind == 'audio' else 'latents'} {'×'.join(map(str, plan.encoded.shape[-4:]))}"
    return f"<{plan.kind} {size}{'' if tokens is None else f': {tokens:,} tokens'}>"


class SampleViewer:
    def __init__(self, reader: Reader, split: str = "train") -> None:
        self.reader, self.split, self._family = reader, split, reader.family
        self.shifts_labels = self._family.batch_format.shifts_labels
        self.task = reader.task
        self.samples, self.packs = reader.samples(split), reader.packs(split)

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self.reader.tokenizer_json().decode())
        if tokenizer.get_vocab_size() in self._family.added_tokens:
            tokenizer.add_special_tokens(list(self._family.added_tokens.values()))
        return tokenizer

    def find(self, name: str, *, by_id: bool) -> list[int]:
        """Return the sample with this number, or else those with this id."""
        if not by_id and name.isascii() and name.isdigit() and int(name) < self.samples.rows:
            return [int(name)]
        found = compute.indices_nonzero(compute.equal(self.samples.column("id"), name)).to_pylist()
        if not found:
            rejects = self.reader.rejects
            for row in rejects.filter(compute.equal(rejects["id"], name)).slice(0, 1).to_pylist():
                raise UsageError(f"That row was rejected. {row['source']}:{row['line']}: {row['message']}")
            raise UsageError(
                f"No sample has the number or id {name!r}. This split has {self.samples.rows:,}, counted from 0."
            )
        return found

    def media(self, view: SampleView, *, latent_frames: int | None = None) -> list[tuple[Item, list[Outline]]]:
        """Return a sample's media, each with its boxes. What its sequences share is given once.

        Codes and latents are decoded, the latter up to `latent_frames`.
        """
        numbers = view.row["media"] if len(self.task.sequence_names) == 1 else dict.fromkeys(view.row["media"])
        items = ((self.reader.media(number), view.outlines.get(number, [])) for number in numbers)
        return [
            (decoded(self.reader, item, latent_frames=latent_frames) if item[0].encoded else item, outlines)
            for item, outlines in items
            if item[0].kind != "text"
        ]

    def view(self, number: int) -> SampleView:
        row = dict(zip(SAMPLES.names, self.samples.row(number, SAMPLES.names), strict=True))
        details = self.task.details_type.from_json(row["details"])
        plans = [decode_plan(self.reader.items.row(item, ["plan"])[0]) for item in row["media"]]
        plans = [plan for plan in plans if plan.kind != "text"]
        among_tokens = plans if self._family.batch_format.has_media_tokens else []
        pieces: list[Segment] = [] if among_tokens else [("media", media_label(plan, None)) for plan in plans]
        if self.task.needs_model:
            spans = self.task.sequences(details, row["length"], len(among_tokens))
            for name, (tokens, media) in zip(self.task.sequence_names, spans, strict=True):
                pieces += [("heading", f"\n── {name} ──\n")] if name else []
                pieces += self._token_pieces(number, tokens, among_tokens[media], details.last_token)
        else:
            pieces.append(("text", self.task.caption(details)))
        outlines: dict[int, list[Outline]] = {}
        for outline in details.boxes or ():
            outlines.setdefault(row["media"][outline.media], []).append(outline)
        return SampleView(number, row, pieces, self.task.notes(details, plans), outlines)

    def decode(self, number: int, start: int, stop: int) -> str:
        """Return the text of some of a sample's tokens."""
        return self._tokenizer.decode(self.tokens(number)["input_ids"][start:stop].tolist(), skip_special_tokens=False)

    def tokens(self, number: int) -> dict[str, np.ndarray]:
        return self.reader.tokens(self.reader.sample_run(self.split, number))

    def _token_pieces(self, number: int, span: slice, plans: list[Plan], last_token: int | None) -> list[Segment]:
        """Decode the tokens of one of a sample's sequences, with a label in place of each media item's."""
        tokens = {name: values[span] for name, values in self.tokens(number).items()}
        ids, trained = tokens["input_ids"].tolist(), tokens["token_flags"] & TRAINED
        if last_token is not None:  # Labels are shifted, so each flag speaks of the next token.
            ids, trained = [*ids, last_token], np.append(0, trained)
        pieces: list[Segment] = []
        types, done = tokens["token_flags"] >> TYPE_SHIFT, 0
        places = {kind: np.flatnonzero(types == number) for kind, number in TOKEN_TYPES.items()}
        for plan in plans:
            own, places[plan.kind] = np.split(places[plan.kind], [self._family.media_tokens(plan)])
            pieces += [*self._text(ids[done : own[0]], trained[done : own[0]]), ("media", media_label(plan, len(own)))]
            pieces += self._between_frames(ids, types, own) if plan.kind == "video" else []
            done = max(done, own[-1] + 1)  # A sound track may end before the video that it is interleaved with.
        return pieces + self._text(ids[done:], trained[done:])

    def _between_frames(self, ids: list[int], types: np.ndarray, own: np.ndarray) -> list[Segment]:
        """Return the text within a video, such as its frames' times. Of a long one, the middle is left out."""
        gaps = [slice(before + 1, after) for before, after in pairwise(own.tolist()) if after > before + 1]
        texts = [self._tokenizer.decode(ids[gap], skip_special_tokens=False) for gap in gaps if not types[gap].any()]
        pieces: list[Segment] = [piece for text in texts for piece in (("text", text), ("media", "<…>"))]
        if (hidden := len(texts) - _SHOWN_GAPS) > 1:
            pieces[_SHOWN_GAPS - 1 : -_SHOWN_GAPS] = [("media", f"<… and {hidden:,} more>")]
        return pieces

    def _text(self, ids: list[int], trained: np.ndarray) -> list[Segment]:
        runs = groupby(zip(ids, trained.tolist(), strict=True), key=lambda pair: pair[1])
        return [
            (
                "trained" if is_trained else "text",
                self._tokenizer.decode([token for token, _ in run], skip_special_tokens=False),
            )
            for is_trained, run in runs
        ]


def pictures(
    item: Item, outlines: Sequence[Outline] = (), *, height: int, most: int | None = None
) -> list[tuple[Image.Image, str]]:
    """Return an item's frames, each with a caption and the grid of its tiles; for audio, its waveform."""
    plan, data = item
    height *= _LARGER_WITH_BOXES if outlines else 1
    if plan.kind == "audio":
        return [(_waveform(data, 3 * height, height), media_label(plan, None))]
    frames, shown = detailed_frames(item), []
    for at in np.unique(np.linspace(0, frames.total - 1, min(frames.total, most or frames.total)).round()).tolist():
        picture = Image.fromarray(frames.frame(int(at)))
        picture.thumbnail((min(4 * height, 1500), height))
        _draw_grid(picture, *frames.grid)
        draw_outlines(picture, outlines)
        caption = "image" if frames.grid == (1, 1) else "{}×{} tiles".format(*frames.grid)
        if len(plan.timestamps_seconds) == frames.total:
            caption = f"frame {plan.frame_indices[int(at)]}, {plan.timestamps_seconds[int(at)]:.2f} s"
        shown.append((picture, caption))
    return shown


def _draw_grid(picture: Image.Image, rows: int, columns: int) -> None:
    draw = ImageDraw.Draw(picture, "RGBA")
    for y in (picture.height * row // rows for row in range(1, rows)):
        draw.line((0, y, picture.width, y), _GRID_COLOUR)
    for x in (picture.width * column // columns for column in range(1, columns)):
        draw.line((x, 0, x, picture.height), _GRID_COLOUR)


def _waveform(samples: np.ndarray, width: int, height: int) -> Image.Image:
    picture = Image.new("RGB", (width, height), "#1b2333")
    draw, scale = ImageDraw.Draw(picture), 0.45 * height / max(float(np.abs(samples).max()), 1e-3)
    for x, column in enumerate(np.array_split(samples, width)):
        draw.line(
            (x, height / 2 - scale * column.max(initial=0), x, height / 2 - scale * column.min(initial=0)), "#f2b24c"
        )
    return picture


def contact_sheet(items: list[tuple[Item, list[Outline]]], *, width: int = 1600, height: int = 200) -> Image.Image:
    """Lay out every frame, with a new row for each media item."""
    places, y = [], 6
    for item, outlines in items:
        x = 6
        for picture, caption in pictures(item, outlines, height=height):
            if x + picture.width > width:
                x, y = 6, y + picture.height + 22
            places.append((x, y, picture, caption))
            x += max(picture.width, 100) + 6
        y += places[-1][2].height + 22
    sheet = Image.new("RGB", (max(x + max(picture.width, 100) for x, _, picture, _ in places) + 6, y), "#e8e8e8")
    for x, y, picture, caption in places:
        sheet.paste(picture, (x, y))
        ImageDraw.Draw(sheet).text((x, y + picture.height + 2), caption, "black")
    return sheet
