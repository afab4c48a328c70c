"""The plan stage takes `Rows` and `Files`, and makes `Plans`: which frames of which file each candidate wants."""

from itertools import starmap
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from mmprep.codes import LeftOut, Reason, SampleWarning, WarningCode
from mmprep.common.arrays import list_offsets, table_of
from mmprep.common.hashing import checksum, key_of
from mmprep.dataset.codecs.registry import CODECS, encoding_for
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import read_table, write_table
from mmprep.errors import RowError
from mmprep.media.types import AudioProbe, ImageProbe, Plan, Probe, VideoProbe, as_played, decode_probe
from mmprep.models.planning import PlanSettings, Probed
from mmprep.models.registry import family_from_settings
from mmprep.pipeline.tokenizer_setup import text_encoder
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import ALGORITHMS, CachedJob, Context, run_cached
from mmprep.pipeline.work.items import item_key
from mmprep.pipeline.work.plans import CANDIDATES, FileFacts, Files, Plans
from mmprep.pipeline.work.rows import Rows
from mmprep.rows.parsed import MediaRef, ParsedRow
from mmprep.tasks.base import PartLimits, Planned
from mmprep.tasks.registry import TASKS
from mmprep.text.settings import TokenSettings

_NO_MEDIA = bytes(16)


class _Division(NamedTuple):
    """The plans of a task that divides rows by their tokens also depend on this."""

    token_settings: bytes
    limits: PartLimits


def plan(
    context: Context, rows: Rows, files: Files, token_settings: TokenSettings | None = None, *, chat_template: str = ""
) -> Plans:
    """Plan each fragment of rows, unless an earlier build has planned it with the same files and settings.

    `token_settings` are given for a task that divides rows by their tokens.
    """
    settings = PlanSettings.of(context.recipe, context.family, chat_template)
    limits = PartLimits(context.recipe.pack.capacity, context.recipe.pack.max_visual_tokens)
    division = None if token_settings is None else _Division(msgspec.msgpack.encode(token_settings), limits)
    digests = files.table.column("digest")

    def job(number: int, rows_name: str) -> CachedJob:
        named_files = files.file_of_ref[rows.file_refs.span(number)]
        files_digest = checksum(digests[named_files].tobytes())
        key = key_of(ALGORITHMS["plan"], ALGORITHMS["decode"], settings, rows_name, files_digest)
        if division is not None:
            key = key_of(key, ALGORITHMS["tokenize"], division)

        def arguments() -> tuple[Any, ...]:
            needed, facts_of_ref = np.unique(named_files, return_inverse=True)
            facts = files.table.take(needed, FileFacts._fields)
            return rows_name, settings, ALGORITHMS["decode"], facts, facts_of_ref, division

        return CachedJob(key, _plan_fragment, arguments)

    row_counts = np.diff(rows.table.offsets).tolist()
    with context.reporter.progress("Planning", len(rows), "rows") as advance:
        jobs = starmap(job, enumerate(rows.table.names))
        return Plans(rows, run_cached(context, Namespace.PLANS, jobs, lambda number: advance(row_counts[number])))


# What follows runs in a worker.


def _plan_fragment(
    folder: Folder,
    prefix: str,
    rows_name: str,
    settings: PlanSettings,
    decode_algorithm: int,
    facts: pa.Table,
    facts_of_ref: np.ndarray,
    division: _Division | None,
) -> str:
    distinct_facts = list(map(FileFacts, *facts.to_pydict().values()))
    named_files = [distinct_facts[place] for place in facts_of_ref.tolist()]
    planner = _Planner(folder, settings, decode_algorithm, named_files, division)
    rows = read_table(folder, rows_name)
    first_refs = list_offsets(rows["file_refs"]).tolist()
    candidates = []
    for number, row in enumerate(rows.select(["parsed", "reason", "message"]).to_pylist()):
        if row["reason"]:
            by_part = {0: {"requests": [], "warnings": [], "reason": row["reason"], "message": row["message"]}}
        else:
            by_part = planner.candidates(row["parsed"], first_refs[number])
        candidates += [{"row": number, "part": part, **columns} for part, columns in by_part.items()]
    return write_table(folder, prefix, table_of(candidates, CANDIDATES))


def _no_sample(why: RowError | LeftOut) -> dict[str, Any]:
    reason, message = (why, None) if isinstance(why, LeftOut) else (why.reason, why.message)
    return {"requests": [], "warnings": [], "reason": reason, "message": message}


def _joint_probe(files: list[FileFacts]) -> Probe:
    """Return the first file's probe. For a list of frames, it says whether any of them needs its colours converted."""
    probe = decode_probe(files[0].probe)
    if len(files) > 1 and isinstance(probe, ImageProbe):
        others = map(decode_probe, {file.probe for file in files})
        return replace(probe, to_srgb=any(isinstance(other, ImageProbe) and other.to_srgb for other in others))
    return probe


class _Planner:
    """This gives the task a sample's probed media, and turns the task's answer into rows of `CANDIDATES`."""

    def __init__(
        self,
        folder: Folder,
        settings: PlanSettings,
        decode_algorithm: int,
        facts: list[FileFacts],
        division: _Division | None,
    ) -> None:
        self._folder, self._division = folder, division
        self._settings, self._decode_algorithm = settings, decode_algorithm
        self._task, self._family = TASKS[settings.task], family_from_settings(settings.family)
        self._facts = facts  # for each file reference of the fragment

    def candidates(self, encoded_parsed: bytes, first_ref: int) -> dict[int, dict[str, Any]]:
        """Return the columns of a row's candidates, by part."""
        parsed = self._task.decode_parsed(encoded_parsed)
        warnings = list(parsed.warnings)
        try:
            self._check_kinds(parsed.media)
            media = self._probed_media(parsed.media, first_ref, warnings)
            by_part = self._task.plan(parsed.content, media, self._family, self._settings)
            if self._division is not None and isinstance(whole := by_part[0], Planned):
                text = text_encoder(self._folder.location, self._division.token_settings)
                by_part = dict(enumerate(self._task.divide(whole, text, self._division.limits)))
        except RowError as error:
            return {0: _no_sample(error)}
        return {
            part: self._candidate(parsed, planned, warnings) if isinstance(planned, Planned) else _no_sample(planned)
            for part, planned in by_part.items()
        }

    def _check_kinds(self, media: list[MediaRef]) -> None:
        kinds = {ref.kind for ref in media}
        if foreign := kinds.difference(self._family.kinds):
            fix = "--recipe qwen3-vl" if "audio" not in kinds else "--recipe qwen2-audio (or whisper, for a transcript)"
            fix = "--recipe qwen2.5-omni" if "audio" in kinds and len(kinds) > 1 else fix
            cause = f"{self._family.title} takes no {' or '.join(sorted(foreign))}"
            if refusal := self._family.refusal_of(min(foreign)):
                raise RowError(Reason.UNSUPPORTED_MEDIA, refusal)
            raise RowError(Reason.UNSUPPORTED_MEDIA, f"{cause}. Use {fix} for this row.")

    def _probed_media(self, refs: list[MediaRef], first_ref: int, warnings: list[SampleWarning]) -> list[Probed]:
        """Return the media with its probes. The audio track of a silent video is left out, with a warning."""
        media = []
        for number, ref in enumerate(refs):
            file_refs = range(first_ref, first_ref + len(ref.sources))
            first_ref = file_refs.stop
            first_fault = self._facts[file_refs[0]].reason
            if ref.is_audio_track and first_fault == Reason.NO_AUDIO:
                message = "video.with_audio is set, and a video is silent"
                warnings.append(SampleWarning(WarningCode.NO_SOUND_TRACK, message))
                continue
            if ref.has_video_behind_saved_frames:
                if first_fault:
                    message = f"{first_fault}; the video itself was decoded"
                    warnings.append(SampleWarning(WarningCode.PREPROCESSED_UNUSABLE, message))
                saved_frames, video = slice(1), slice(1, None)
                chosen = video if first_fault else saved_frames
                ref, file_refs = replace(ref, sources=ref.sources[chosen]), file_refs[chosen]
            files = self._facts[file_refs.start : file_refs.stop]
            for file in files:
                if file.reason:
                    raise RowError(file.reason, f"{file.name}: {file.message}")
            contents = [file.content for file in files]
            media.append(Probed(ref, number, _joint_probe(files), files[0].name, contents, file_refs[0]))
        return media

    def _candidate(self, parsed: ParsedRow[Any], planned: Planned, warnings: list[SampleWarning]) -> dict[str, Any]:
        requests = [self._request(item, plan) for item, plan in zip(planned.media, planned.plans, strict=True)]
        audio_seconds = sum(plan.duration_seconds for plan in planned.plans if plan.kind == "audio")
        return {
            "content_key": key_of(planned.content, [request["plan"] for request in requests]),
            "media_key": self._media_key(planned, requests),
            "content": None if planned.content is parsed.content else msgspec.msgpack.encode(planned.content),
            "seconds": audio_seconds or sum(plan.duration_seconds for plan in _without_twins(planned.plans)),
            "shape": planned.shape_key,
            "requests": requests,
            "warnings": list(map(str, dict.fromkeys(warnings + planned.warnings))),
        }

    def _media_key(self, planned: Planned, requests: list[dict[str, Any]]) -> bytes:
        contents = [content for item in planned.media for content in item.content_ids]
        return key_of(contents, [request["plan"] for request in requests]) if requests else _NO_MEDIA

    def _request(self, item: Probed, plan: Plan) -> dict[str, Any]:
        plan = as_played(plan, item.probe)
        store, plan_json = self._settings.store, msgspec.json.encode(plan)
        return {
            "key": item_key(self._decode_algorithm, item.content_ids, item.probe, plan, plan_json, store),
            "kind": plan.kind,
            "path": item.name,
            "contents": item.content_ids,
            "plan": plan_json,
            "first_ref": item.first_ref,
            "ref_count": len(item.content_ids),
            "nbytes": round(plan.stored_nbytes * CODECS[encoding_for(store, plan)].size_share),
            "cost_seconds": _cost_seconds(plan, item.probe) + _model_seconds(plan),
            "encoder": plan.encoded and plan.encoder_role,
        }


def _without_twins(plans: list[Plan]) -> list[Plan]:
    """Pixels that are kept beside their latents are not more of the video."""
    encoded = [replace(plan, encoded=None) for plan in plans if plan.encoded]
    return [plan for plan in plans if plan not in encoded]


def _model_seconds(plan: Plan) -> float:
    """Estimate what a processor adds to the decode. An encoder's work counts against no time limit once it is long."""
    return 2e-8 * plan.processed.nbytes if plan.processed else 0.02 if plan.encoded else 0


def _cost_seconds(plan: Plan, probe: Probe) -> float:
    """Estimate the decode, for ordering the work and for its time limit."""
    if isinstance(probe, AudioProbe):
        return 1e-3 + 2e-3 * plan.duration_seconds + 1e-4 * plan.first_sample / plan.sample_rate
    pixels, wanted = probe.size[0] * probe.size[1], max(len(plan.frame_indices), 1)
    if not isinstance(probe, VideoProbe):
        return wanted * (5e-4 + 1e-8 * pixels) + 1e-8 * plan.nbytes
    passed = plan.source_frames if probe.table is not None and not plan.deinterlace else max(plan.frame_indices) + 1
    per_pixel = 5e-8 if plan.to_srgb else 5e-9
    return 0.02 + passed * (1e-4 + 2e-9 * pixels) + wanted * per_pixel * pixels + 3e-9 * plan.nbytes
