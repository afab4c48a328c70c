"""Plan: rows and probes → work/plans. Each entry is a sample to be, with what to decode for it, or a reject."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from mmprep import jsonvalues
from mmprep.codes import Reason, SampleWarning, WarningCode
from mmprep.errors import RowError
from mmprep.executors.base import Job
from mmprep.executors.supervision import run_or_stop
from mmprep.families.base import Family
from mmprep.families.clip_planning import plan_clips
from mmprep.families.planning import Probed, plan_sample, settings_planned
from mmprep.hashing import checksum, key_of, unit_interval
from mmprep.manifest.sample import Clip, MediaRef, Sample, Text, decode_sample
from mmprep.media.files import NAMELESS_BYTES
from mmprep.media.types import AudioProbe, Plan, VideoProbe, decode_probe
from mmprep.recipe.schema import Recipe
from mmprep.stages.context import ALGORITHMS, Build
from mmprep.stages.probe import Probes
from mmprep.stages.read import Rows
from mmprep.store.cache import Memo
from mmprep.store.codecs.registry import CODECS, encoding_for, encoding_key
from mmprep.store.folder import Folder
from mmprep.store.schemas import TEXT, WARNINGS
from mmprep.store.tables import KEY, FragmentedTable, list_offsets, read_table, table_of, write_table

_REQUEST = pa.struct(
    {
        "key": KEY,
        "kind": pa.string(),
        "path": TEXT,
        "plan": TEXT,
        "first_source": pa.int32(),  # among the sources of this chunk's rows
        "source_count": pa.int32(),
        "nbytes": pa.int64(),
        "cost_seconds": pa.float32(),
    }
)
PLANS = pa.schema(
    {
        "row": pa.int32(),  # in this chunk
        "part": pa.int32(),
        "text_key": KEY,  # of the text and the plans
        "text": pa.large_binary(),  # only where it is not the row's
        "split_point": pa.float64(),
        "seconds": pa.float64(),  # of its sound, or if it has none, of its video
        "shape": pa.uint64(),  # Samples of different shapes never share a batch.
        "media": pa.list_(_REQUEST),
        "warnings": WARNINGS,
        "reason": pa.string(),
        "message": TEXT,
    }
)


@dataclass(frozen=True)
class Plans:
    entries: FragmentedTable  # a file for each file of rows
    requests: FragmentedTable  # the media of every entry
    request_offsets: np.ndarray  # entry n has the requests from [n] to [n + 1]


def plan(build: Build, rows: Rows, probes: Probes) -> Plans:
    recipe, memo = build.recipe, Memo(build.folder, "plans")
    versions = ALGORITHMS["plan"], ALGORITHMS["decode"]
    settings = (versions, build.family, settings_planned(recipe), recipe.decode.backend, recipe.decode.store)
    digests = probes.facts.column("digest")
    names: dict[int, str] = {}

    def tasks() -> Iterator[Job]:
        for number, rows_name in enumerate(rows.parts.names):
            numbers = probes.numbers[probes.sources.span(number)]
            key = key_of(settings, rows_name, checksum(digests[numbers].tobytes()))
            if name := memo.get(key):
                names[number] = name
                continue
            needed, places = np.unique(numbers, return_inverse=True)
            facts = probes.facts.take(needed, ["name", "content", "probe", "reason", "message"])
            arguments = (build.folder, memo.prefix(key), rows_name, _Planner(build.family, recipe, facts, places))
            yield Job(_plan_chunk, arguments, label=number)

    with build.reporter.progress("Planning", len(rows.parts), "rows") as advance:
        for task, name in run_or_stop(build.executor, tasks()):
            names[task.label] = name
            advance(int(rows.parts.offsets[task.label + 1] - rows.parts.offsets[task.label]))
    build.used.update(names.values())
    entries = FragmentedTable(build.folder, [names[number] for number in sorted(names)], PLANS)
    requests = FragmentedTable(build.folder, entries.names, PLANS, inner="media")
    starts = [list_offsets(table["media"])[:-1] + requests.offsets[number] for number, table in enumerate(entries)]
    return Plans(entries, requests, np.concatenate([*starts, [len(requests)]]))


def _plan_chunk(folder: Folder, prefix: str, rows_name: str, planner: "_Planner") -> str:
    rows = read_table(folder, rows_name)
    first_sources = list_offsets(rows["sources"]).tolist()
    records = []
    for number, row in enumerate(rows.select(["sample", "reason", "message"]).to_pylist()):
        blank = {"row": number, "media": [], "warnings": []}
        try:
            if row["reason"]:
                raise RowError(row["reason"], row["message"])
            entries = planner.entries(decode_sample(row["sample"]), first_sources[number])
        except RowError as error:
            entries = {0: error}
        for part, entry in entries.items():
            about = {"reason": entry.reason, "message": entry.message} if isinstance(entry, RowError) else entry
            records.append(blank | {"part": part} | about)
    return write_table(folder, prefix, table_of(records, PLANS))


class _Planner:
    """`places` gives the row of `facts` for each source of the chunk."""

    def __init__(self, family: Family, recipe: Recipe, facts: pa.Table, places: np.ndarray) -> None:
        self._family, self._recipe, self._table, self._places = family, recipe, facts, places
        self._algorithm = ALGORITHMS["decode"]
        self._facts: list[dict[str, Any]] | None = None

    def _fact(self, source: int) -> dict[str, Any]:
        self._facts = self._facts or self._table.to_pylist()
        return self._facts[self._places[source]]

    def entries(self, sample: Sample, first_source: int) -> dict[int, dict[str, Any] | RowError]:
        """Return the row's entries by part."""
        media: list[Probed] = []
        spans, warnings = [], list(sample.warnings)
        side = self._split_point(sample, first_source)
        self._check_kinds(sample.media)
        for ref in sample.media:
            span = range(first_source, first_source := first_source + len(ref.sources))
            if ref.is_sound_track and self._fact(span[0])["reason"] == Reason.NO_AUDIO:
                warnings.append(
                    SampleWarning(WarningCode.NO_SOUND_TRACK, "video.with_audio is set, and a video is silent")
                )
                _drop_media(sample.text, len(media))
                continue
            item, span = self._usable(ref, span, warnings)
            media.append(item)
            spans.append(span)
        if sample.clip is not None:
            return self._clip_entries(sample.clip, media[0], spans[0], side)
        plans, notes = plan_sample(self._family, self._recipe, sample.text, media) if media else ([], [])
        entry = self._entry(sample.text, plans, media, spans, warnings + notes, side)
        return {0: entry | ({"text": msgspec.msgpack.encode(sample.text)} if len(media) < len(sample.media) else {})}

    def _split_point(self, sample: Sample, first_source: int) -> float:
        if not sample.media:
            return unit_interval(sample.text)
        sources = sample.media[0].sources
        if sources[0].kind == "tensor" and len(sources) > 1 and not self._fact(first_source + 1)["reason"]:
            first_source += 1  # Saved frames stand on their video's side.
        return unit_interval(self._fact(first_source)["content"][:NAMELESS_BYTES])

    def _clip_entries(
        self, clip: Clip, video: Probed, span: range, side: float
    ) -> dict[int, dict[str, Any] | RowError]:
        entries: dict[int, dict[str, Any] | RowError] = {}
        seed = self._recipe.seed, self._fact(span[0])["content"], clip
        for part, planned in plan_clips(clip, video, self._recipe, seed).items():
            if isinstance(planned, RowError):
                entries[part] = planned
                continue
            text, plans = Text(details=jsonvalues.dumps(planned.details)), planned.plans
            entry = self._entry(text, plans, [video] * len(plans), [span] * len(plans), planned.warnings, side)
            shape = int.from_bytes(key_of([each.shape for each in plans])[:8])
            entries[part] = entry | {"text": msgspec.msgpack.encode(text), "shape": shape}
        return entries

    def _entry(
        self,
        text: Text,
        plans: list[Plan],
        media: list[Probed],
        spans: list[range],
        warnings: list[SampleWarning],
        side: float,
    ) -> dict[str, Any]:
        requests = [self._request(*each) for each in zip(plans, media, spans, strict=True)]
        return {
            "text_key": key_of(text, [request["plan"] for request in requests]),
            "seconds": sum(p.duration_seconds for p in plans if p.samples) or sum(p.duration_seconds for p in plans),
            "split_point": side,
            "media": requests,
            "warnings": list(map(str, dict.fromkeys(warnings))),
        }

    def _check_kinds(self, media: list[MediaRef]) -> None:
        kinds = {ref.kind for ref in media}
        if foreign := kinds.difference(self._family.kinds):
            recipe = "qwen3-vl" if "audio" not in kinds else "qwen2-audio" if len(kinds) == 1 else "composed"
            cause = f"{self._family.title} takes no {' or '.join(sorted(foreign))}"
            raise RowError(Reason.UNSUPPORTED_MEDIA, f"{cause}. Use --recipe {recipe} for this row.")

    def _usable(self, ref: MediaRef, span: range, warnings: list[SampleWarning]) -> tuple[Probed, range]:
        if ref.sources[0].kind == "tensor" and len(span) > 1:
            if reason := self._fact(span[0])["reason"]:
                warnings.append(
                    SampleWarning(WarningCode.PREPROCESSED_UNUSABLE, f"{reason}; the video itself was decoded")
                )
            chosen = slice(1, None) if reason else slice(1)
            ref, span = replace(ref, sources=ref.sources[chosen]), span[chosen]
        for fact in map(self._fact, span):
            if fact["reason"]:
                raise RowError(fact["reason"], f"{fact['name']}: {fact['message']}")
        first = self._fact(span[0])
        return Probed(ref, decode_probe(first["probe"]), first["name"]), span

    def _request(self, plan: Plan, item: Probed, span: range) -> dict[str, Any]:
        settings, text = self._recipe.decode, msgspec.json.encode(plan)
        contents = [self._fact(source)["content"] for source in span]
        backend = item.probe.backend if isinstance(item.probe, VideoProbe) else None
        return {
            "key": key_of(self._algorithm, contents, text, encoding_key(settings.store, plan.kind), backend),
            "kind": plan.kind,
            "path": item.name,
            "plan": text,
            "first_source": span[0],
            "source_count": len(span),
            "nbytes": round(plan.nbytes * CODECS[encoding_for(settings.store, plan.kind)].size_share),
            "cost_seconds": _cost_seconds(plan, item),
        }


def _drop_media(text: Text, number: int) -> None:
    for turn in text.turns:
        turn.parts = [
            part if isinstance(part, str) else part - (part > number) for part in turn.parts if part != number
        ]


def _cost_seconds(plan: Plan, item: Probed) -> float:
    """Estimate the decode, for ordering the work and for its time limit."""
    if isinstance(item.probe, AudioProbe):
        return 1e-3 + 2e-3 * plan.duration_seconds + 1e-4 * plan.first_sample / plan.sample_rate
    pixels, wanted = item.probe.size[0] * item.probe.size[1], max(len(plan.frame_indices), 1)
    if not isinstance(item.probe, VideoProbe):
        return wanted * (5e-4 + 1e-8 * pixels) + 1e-8 * plan.nbytes
    passed = plan.source_frames if item.probe.table is not None else max(plan.frame_indices) + 1
    return 0.02 + passed * (1e-4 + 2e-9 * pixels) + wanted * 5e-9 * pixels + 3e-9 * plan.nbytes
