"""One raw row → one `Sample`, or a `RowError`."""

import difflib
from typing import Any

import msgspec

from mmprep import jsonvalues
from mmprep.codes import Reason, SampleWarning, WarningCode
from mmprep.errors import RowError, UsageError
from mmprep.manifest.dialects import DIALECTS, clips, read_turns, speech, unknown_shape
from mmprep.manifest.media_entries import KINDS, ROW_LEVEL_OPTIONS, listed_media, source
from mmprep.manifest.placeholders import pair_media
from mmprep.manifest.prompt_template import apply_prompt_template, compile_prompt_template
from mmprep.manifest.row import Row, bad_field, kind_of
from mmprep.manifest.sample import MediaRef, Sample, Text, Turn
from mmprep.manifest.turns import DraftTurn, read_tools, turn_of
from mmprep.media.types import Kind
from mmprep.recipe.schema import Recipe

FIELD_NAMES = (
    *dict.fromkeys(key for dialect in (*DIALECTS, speech, clips) for shape in dialect.SHAPES for key in shape),
    *(name for kind in KINDS for name in (kind, f"{kind}s")),
    *("id", "role", "content", "system", "history", "tools", "ground_truth", "preprocessed_video"),
    *ROW_LEVEL_OPTIONS,
)


def check_settings(recipe: Recipe) -> None:
    for name in recipe.fields:
        if name not in FIELD_NAMES:
            nearest = difflib.get_close_matches(name, FIELD_NAMES, n=1, cutoff=0)[0]
            raise UsageError(
                f"fields.{name} is not a field that is read. Did you mean fields.{nearest}? "
                'Our name goes on the left, and the manifest\'s on the right: fields.messages = "dialog".'
            )
    if recipe.prompt.template is not None:
        compile_prompt_template(recipe.prompt.template)


def settings_read(recipe: Recipe) -> tuple[Any, ...]:
    """Return the part of the recipe that parsing depends on."""
    prompt = recipe.prompt
    return (
        recipe.task,
        recipe.fields,
        (prompt.template, prompt.placeholders, prompt.train_on),
        (recipe.video.preprocessed, recipe.video.with_audio),
        _custom_tags(recipe),
        (recipe.clips.windows_key, recipe.clips.caption_key),
        recipe.bucket.group_by,
    )


def row_id(row: Row) -> str | None:
    value = row.take("id")
    return value if value is None or isinstance(value, str) else jsonvalues.dumps(value)


def row_group(row: Row, field: str | None) -> str:
    if field is None:
        return ""
    value = row.nested(field)
    if isinstance(value, str) and value.strip():
        return value
    if value is None:
        fault = "null" if field in row.values else "missing"
    else:
        fault = "empty" if isinstance(value, str) else f"{kind_of(value)}, not a string"
    raise RowError(
        Reason.BAD_GROUP, f'bucket.group_by needs the field "{field}", which is {fault}. Give it a text value.'
    )


def parse_row(row: Row, recipe: Recipe) -> Sample:
    if recipe.task in ("asr", "clips"):
        sample = speech.read(row) if recipe.task == "asr" else clips.read(row, recipe.clips)
        if sample is None:
            raise unknown_shape(row, list(speech.SHAPES if recipe.task == "asr" else clips.SHAPES))
        return sample
    turns, ground_truth = read_turns(row)
    if turns[0].role != "system" and (system := row.take("system", "system_prompt")):
        turns.insert(0, turn_of("system", system, "system"))
    tools = read_tools(value) if (value := row.take("tools")) else []
    listed = listed_media(row)
    if recipe.task == "prompt":
        truth_json = _end_at_question(turns, row, ground_truth)
    else:
        truth_json = ""
        _choose_trained(turns, row, ground_truth, recipe.prompt.train_on)
    _refuse_object_tags(row, turns)
    template = recipe.prompt.template
    warnings = [] if template is None else apply_prompt_template(template, row, turns, listed)
    _use_preprocessed(row, turns, listed, recipe.video.preprocessed)
    paired, media, notes = pair_media(
        turns, listed, row, strict=recipe.prompt.placeholders == "strict", custom_tags=_custom_tags(recipe)
    )
    warnings += notes
    if recipe.video.with_audio:
        media = _with_sound_tracks(paired, media)
    if any(turn.role == "assistant" and turn.weight not in (0, 1) for turn in turns):
        warnings.append(
            SampleWarning(
                WarningCode.WEIGHT_ROUNDED, "a turn has a loss weight other than 0 or 1; it is trained on in full"
            )
        )
    return Sample(Text(paired, jsonvalues.dumps(tools) if tools else "", truth_json), media, warnings)


def _custom_tags(recipe: Recipe) -> dict[Kind, str]:
    if recipe.composed.tokenizer is None:
        return {}
    return {kind: tag for kind in KINDS if (tag := getattr(recipe.composed, f"{kind}_placeholder")) != f"<{kind}>"}


def _with_sound_tracks(turns: list[Turn], media: list[MediaRef]) -> list[MediaRef]:
    """Put each video's sound right after it."""
    extended: list[MediaRef] = []
    numbers = []
    for ref in media:
        start = len(extended)
        extended.append(ref)
        if ref.sources[-1].kind == "video":
            track = msgspec.structs.replace(ref.sources[-1], kind="audio")
            extended.append(MediaRef("audio", (track,), ref.options, is_sound_track=True))
        numbers.append(range(start, len(extended)))
    for turn in turns:
        turn.parts = [new for part in turn.parts for new in ([part] if isinstance(part, str) else numbers[part])]
    return extended


def _stated_truth(row: Row, ground_truth: Any) -> Any:
    if ground_truth is None:
        ground_truth = row.nested("reward_model.ground_truth")
    return row.take("ground_truth", "answer") if ground_truth is None else ground_truth


def _end_at_question(turns: list[DraftTurn], row: Row, ground_truth: Any) -> str:
    """Remove a closing answer, and return the ground truth as JSON: the stated one, else that answer."""
    ground_truth = _stated_truth(row, ground_truth)
    while turns and turns[-1].role == "assistant":
        answer = "".join(part for part in turns.pop().parts if isinstance(part, str))
        ground_truth = answer if ground_truth is None else ground_truth
    if not any(turn.role == "user" and any(turn.parts) for turn in turns):
        raise RowError(Reason.EMPTY_PROMPT, "the row has no question. Add a user turn.")
    return jsonvalues.dumps(ground_truth)


def _choose_trained(turns: list[DraftTurn], row: Row, ground_truth: Any, train_on: str) -> None:
    if turns[-1].role == "user" and (answer := _stated_truth(row, ground_truth)) is not None:
        if isinstance(answer, list) and sum(not isinstance(part, dict) for part in answer) > 1:
            raise bad_field("answer", answer, "one text to train on, or keep the list with --set task=prompt")
        turns.append(turn_of("assistant", answer, "answer"))
    answers = [turn for turn in turns if turn.role == "assistant"]
    if train_on == "last":
        for turn in answers[:-1]:
            turn.weight = 0.0
    if not any(turn.weight and _says_something(turn) for turn in answers):
        cause = "every assistant turn is empty or marked as not trained on" if answers else "it has no assistant turn"
        raise RowError(
            Reason.NOTHING_TO_TRAIN, f"{cause}. Add an answer, or prepare prompts alone with --set task=prompt."
        )


def _says_something(turn: DraftTurn) -> bool:
    return bool(turn.reasoning or turn.tool_calls) or any(not isinstance(p, str) or p.strip() for p in turn.parts)


def _refuse_object_tags(row: Row, turns: list[DraftTurn]) -> None:
    if row.peek("objects") is not None:
        texts = (part for turn in turns for part in turn.parts if isinstance(part, str))
        if any("<bbox>" in text or "<ref-object>" in text for text in texts):
            raise RowError(
                Reason.GROUNDING_TAGS,
                '<bbox> and <ref-object> tags are not expanded from "objects". '
                "Write the names and boxes into the text, in the model's own format.",
            )


def _use_preprocessed(row: Row, turns: list[DraftTurn], listed: dict[Kind, list[MediaRef]], mode: str) -> None:
    """Put each video's saved frames before it (`prefer`), or in its place (`only`)."""
    if mode == "never":
        return
    value = row.take("preprocessed_video") or []
    saved = [source("tensor", entry) for entry in (value if isinstance(value, list) else [value])]
    places: list[tuple[list[Any], int]] = [(listed["video"], place) for place in range(len(listed["video"]))]
    for turn in turns:
        places += [(turn.parts, at) for at, p in enumerate(turn.parts) if isinstance(p, MediaRef) and p.kind == "video"]
    if not places:
        listed["video"] = [MediaRef("video", (entry,)) for entry in saved]
    elif len(saved) == len(places):
        for (holder, place), entry in zip(places, saved, strict=True):
            fallback = holder[place].sources if mode == "prefer" else ()
            holder[place] = msgspec.structs.replace(holder[place], sources=(entry, *fallback))
    elif saved or mode == "only":
        raise RowError(
            Reason.PREPROCESSED_MISSING,
            f'{len(places)} video(s) but {len(saved)} "preprocessed_video" file(s). '
            'Give one for each video, or set video.preprocessed = "never".',
        )
