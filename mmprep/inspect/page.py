"""The HTML report: one page that fetches nothing and runs nothing."""

import base64
import io
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from mmprep.common.arrays import to_numpy
from mmprep.common.units import size_text
from mmprep.dataset.index import SPLITS
from mmprep.dataset.paths import PublishedPaths, with_texts
from mmprep.dataset.reader import Reader
from mmprep.errors import DatasetError, UsageError
from mmprep.inspect.dead_media import find_dead_media
from mmprep.inspect.info import chosen_settings, describe
from mmprep.inspect.near_copies import NearCopyFinder
from mmprep.inspect.previews import sound_uri
from mmprep.inspect.repeated_answers import RepeatedAnswer, find_repeated_answers
from mmprep.inspect.sample_view import SampleViewer, Segment, pictures
from mmprep.inspect.suspects import dead_media_groups, extreme_groups, samples_using, warning_groups
from mmprep.io.locations import storable

_BINS = 40
_PACKS = 14
_SAMPLES_A_PACK = 400
_MEDIA_A_SAMPLE = 4
_PIECE_CHARACTERS = 700
_PIECES = 40
_COPIES = 12
_LATENT_FRAMES = 2  # Decoding whole clips would make a report slow.
_SOUND_SECONDS = 10
_KINDS = ("image", "video", "audio")


def render_report(reader: Reader) -> str:
    paths = PublishedPaths(reader.version.base(reader.folder))
    info = with_texts(describe(reader), paths.without_folders)
    if not info["samples"]:
        raise DatasetError(f"{reader.location} has no samples left, so there is nothing to report.")
    viewers = [SampleViewer(reader, split) for split in SPLITS if info["splits"][split]]
    viewer, finder = viewers[0], NearCopyFinder(reader)
    dead, copies = find_dead_media(reader, finder.add), finder.found()
    groups = [*dead_media_groups(viewers, dead), *warning_groups(viewers, info["warnings"]), *extreme_groups(viewer)]
    repeated = find_repeated_answers(viewer)
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"count": "{:,.0f}".format, "percent": "{:.1%}".format, "size": size_text}
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        info=info,
        name=storable(reader.location).rstrip("/").rpartition("/")[2],
        published=datetime.fromtimestamp(info["published_at"], UTC).strftime("%Y-%m-%d %H:%M UTC"),
        unit=f"{viewer.task.unit}s",
        has_tokens=viewer.task.needs_model,
        settings=chosen_settings(info["recipe"]),
        lengths=_lengths(to_numpy(viewer.samples.column("length"))),
        mix=_mix(info),
        packs=_packs(viewer, info),
        rejects=with_texts(_rejects(reader, info["rejects"]), paths.without_folders),
        dead=dead,
        copies=copies,
        copies_shown=[[_copy(viewers, item) for item in pair[::-1]] for pair in copies.pairs[:_COPIES]],
        groups=[(group, [_card(*pick) for pick in group.shown]) for group in groups],
        answers=[_answer_row(viewer, answer) for answer in repeated.answers],
        answers_checked=repeated.checked if repeated.checked < viewer.samples.rows else None,
    )


def _copy(viewers: list[SampleViewer], item: int) -> dict[str, Any]:
    """Return an item's pictures, with the first sample that has it."""
    viewer, sample = next((each, int(found[0])) for each in viewers if len(found := samples_using(each, [item])))
    source, line = viewer.samples.row(sample, ["source", "line"])
    stored = viewer.reader.media(item)
    return {
        "place": f"{source}:{line}",
        "split": viewer.split,
        "size": "{1}×{0}".format(*stored[0].source_size),
        "pictures": [_data_uri(picture) for picture, _ in pictures(stored, [], height=150, most=2)],
    }


def _answer_row(viewer: SampleViewer, answer: RepeatedAnswer) -> dict[str, Any]:
    source, line = viewer.samples.row(answer.sample, ["source", "line"])
    return {"text": _shortened(answer.text), "copies": answer.copies, "source": source, "line": line}


def _lengths(lengths: np.ndarray) -> dict[str, Any]:
    step = max(1, -(-int(lengths.max() + 1) // _BINS))
    round_to = 10 ** (len(str(step)) - 1)
    step = -(-step // round_to) * round_to
    counts = np.bincount(lengths // step, minlength=_BINS).tolist()
    median, high = np.percentile(lengths, [50, 95])
    return {"counts": counts, "step": step, "median": median, "high": high, "longest": int(lengths.max())}


def _mix(info: dict[str, Any]) -> list[tuple[str, int]]:
    tokens = info["tokens"]
    parts = {"trained": tokens["trained"], "text": tokens["text"] - tokens["trained"]}
    return [
        (kind, count)
        for kind, count in (parts | {kind: tokens[kind] for kind in (*_KINDS, "padding")}).items()
        if count
    ]


def _packs(viewer: SampleViewer, info: dict[str, Any]) -> list[dict[str, Any]]:
    """Return some packs, each as its samples' parts by kind, in tokens."""
    columns, drawn = ("length", "trained_tokens", *(f"{kind}_tokens" for kind in _KINDS)), []
    for pack in range(min(viewer.packs.rows, _PACKS)):
        numbers = viewer.packs.row(pack, ["samples"])[0]
        rows = [viewer.samples.row(sample, columns) for sample in numbers]
        longest, samples = max(_padded_size(viewer, sample) for sample in numbers), []
        for group in np.array_split(np.array(rows), min(len(rows), _SAMPLES_A_PACK)):
            length, trained, *media = group.sum(axis=0).tolist()
            padding = longest * len(group) - length if info["layout"] == "padded" else 0
            parts = dict(zip(_KINDS, media, strict=True)) | {"text": length - trained - sum(media), "trained": trained}
            parts = parts if viewer.task.needs_model else {"video": length}
            samples.append({kind: count for kind, count in (parts | {"padding": padding}).items() if count})
        slots = info["seq_len"] if info["layout"] == "packed" else longest * len(rows)
        drawn.append(
            {"number": pack, "size": len(rows), "samples": samples, "slots": slots, "used": sum(row[0] for row in rows)}
        )
    return drawn


def _padded_size(viewer: SampleViewer, sample: int) -> int:
    """Return the room that a sample takes when each of its sequences has a row as long as their longest."""
    length, details = viewer.samples.row(sample, ["length", "details"])
    spans = viewer.task.sequences(viewer.task.details_type.from_json(details), length, 0)
    return len(spans) * max(span.tokens.stop - span.tokens.start for span in spans)


def _rejects(reader: Reader, counts: dict[str, int]) -> list[dict[str, Any]]:
    table = reader.rejects.select(["reason", "source", "line", "message"])
    return [
        table.slice(table["reason"].index(reason).as_py(), 1).to_pylist()[0] | {"count": n}
        for reason, n in counts.items()
    ]


def _card(viewer: SampleViewer, number: int) -> dict[str, Any]:
    view = viewer.view(number)
    notes = {name: _shortened(str(value)) for name, value in view.notes.items()}
    try:
        items = viewer.media(view, latent_frames=_LATENT_FRAMES)[:_MEDIA_A_SAMPLE]
    except UsageError as error:  # The rest of the report needs no encoder.
        items, notes["Not decoded"] = [], PublishedPaths(viewer.reader.folder.base).without_folders(str(error))
    has_codes = "audio" in viewer.reader.family.encoders
    strips = [
        [(_data_uri(picture), caption) for picture, caption in pictures(item, outlines, height=150, most=4)]
        for item, outlines in items
    ]
    pieces: list[Segment] = [(kind, _shortened(text)) for kind, text in view.pieces]
    if len(pieces) > _PIECES:
        pieces[_PIECES // 2 : -_PIECES // 2] = [("text", "\n…\n")]
    return {
        "number": number,
        "split": viewer.split,
        "row": view.row,
        "pieces": pieces,
        "notes": notes,
        "strips": strips,
        "sounds": [sound_uri(item, most_seconds=_SOUND_SECONDS) for item, _ in items if has_codes],
    }


def _shortened(text: str) -> str:
    half = _PIECE_CHARACTERS // 2
    return text if len(text) <= _PIECE_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def _data_uri(picture: Image.Image) -> str:
    picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
