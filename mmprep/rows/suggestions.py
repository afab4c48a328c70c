"""A rejected row's message suggests settings, but only those with which the row is seen to parse."""

import difflib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from mmprep.codes import Reason
from mmprep.config.loading import merged
from mmprep.errors import RowError
from mmprep.io.types import Kind
from mmprep.rows.captions import CAPTION_KEYS, has_media_tag
from mmprep.rows.key_words import key_words, words
from mmprep.rows.media_entries import KINDS
from mmprep.rows.media_values import kind_in_key, media_in
from mmprep.rows.row import UnusedField
from mmprep.rows.turns import ROLES
from mmprep.rows.unused.media import UnusedMedia

_Mapping = dict[str, Any]  # our name → the row's key, or a tuple of them
_Settings = dict[str, Any]  # by the recipe's dotted keys
_MOST_STEPS = 6  # Its question, its answer and its media may each be under another name, and more keys in doubt.
_MOST_TRIES = 40
_MOST_KEYS = 50
_QUESTION_WORDS = words("q question questions query prompt input instruction problem user human request ask")
_ANSWER_WORDS = words("a ans answer output response completion target reply assistant gpt label gt caption")
_TRANSCRIPT_WORDS = words("text txt transcript transcription sentence normalized words answer label caption target tgt")
_CAPTION_WORDS = words("caption captions cap description desc text txt summary alt title sentence narration label name")
_DOCUMENT_WORDS = words("text content body document article story code passage")
_ID_WORDS = words("id videoid vid")
_NEVER_WORDS = words("id timestamp type rejected wrong negative bad incorrect lang language path url")


def settings_that_build(
    values: dict[str, Any], error: RowError, field_names: Collection[str], parse: Callable[[_Settings], object]
) -> _Settings:
    """Return all the settings with which `parse` reads a row that it has rejected with `error`, if there are any."""
    tries = iter(range(_MOST_TRIES))

    def steps(settings: _Settings, error: RowError) -> Iterator[_Settings]:
        mapping = {key.removeprefix("fields."): value for key, value in settings.items() if key.startswith("fields.")}
        for step in _steps(values, error, field_names, mapping) if len(values) <= _MOST_KEYS else ():
            if step and step.keys().isdisjoint(mapping) and step.keys() <= set(field_names):
                yield {f"fields.{ours}": theirs for ours, theirs in step.items()}
        if merged(settings, error.settings) != settings:
            yield error.settings

    def search(settings: _Settings, error: RowError, steps_left: int) -> _Settings | None:
        for step, _ in zip(steps(settings, error), tries, strict=False):
            try:
                parse(merged(settings, step))
                return merged(settings, step)
            except RowError as next_error:
                if steps_left > 1 and (found := search(merged(settings, step), next_error, steps_left - 1)):
                    return found
        return None

    return search({}, error, _MOST_STEPS) or {}


def _steps(values: dict[str, Any], error: RowError, names: Collection[str], so_far: _Mapping) -> Iterator[_Mapping]:
    """Yield the mappings that may clear one error. Each takes only values of the kind that its fields hold."""
    free = {key: value for key, value in values.items() if key not in names and key not in so_far.values()}
    if isinstance(error, UnusedMedia):
        yield _media_mapping(values, {kind: list(map(_mappable_path, own)) for kind, own in error.found.items()})
    elif error.reason == Reason.PLACEHOLDER_MISMATCH:
        yield _media_mapping(values, {kind: keys for kind in KINDS if (keys := _keys_with(kind, free))})
    elif error.reason == Reason.NOTHING_TO_TRAIN:
        yield from ({"answer": key} for key in _text_keys(free, _ANSWER_WORDS))
        yield from ({"text": key} for key in _text_keys(free, _TRANSCRIPT_WORDS))
    elif error.reason in (Reason.UNKNOWN_SHAPE, Reason.BAD_ROLE, Reason.BAD_FIELD):
        yield from (_turns_mapping(key, value) for key, value in values.items() if key not in so_far.values())
    elif error.reason == Reason.NO_CAPTION:
        yield from ({"caption": key} for key in _text_keys(free, _CAPTION_WORDS))
    if error.reason == Reason.UNKNOWN_SHAPE:
        asking = [key for key, value in free.items() if isinstance(value, str) and _asks(value)]
        yield from (
            {"question": key} for key in [*_text_keys(free, _QUESTION_WORDS), *filter(_may_be_text, asking)][:2]
        )
        yield from ({"text": key} for key in _text_keys(free, _DOCUMENT_WORDS) if "question" not in names)
        if any(media_in(key, value) for key, value in values.items()) and values.keys().isdisjoint(CAPTION_KEYS):
            yield from ({"caption": key} for key in _text_keys(free, _CAPTION_WORDS))
        yield from ({"audio_filepath": key} for key in _keys_with("audio", free)[:1])
        yield from ({"video": key} for key in _keys_with("video", free)[:1] if "videos" not in names)
        if not any(media_in(key, value) for key, value in values.items()):
            yield from _by_id(values, names, so_far)
        texts = [key for key, value in values.items() if _is_text(key, value) and key not in so_far.values()]
        if len(texts) == 2:
            yield {"question": texts[0], "answer": texts[1]}
        if "caption" in so_far or not values.keys().isdisjoint(CAPTION_KEYS):
            yield _media_mapping(values, {kind: keys for kind in KINDS if (keys := _keys_with(kind, free))})


def _by_id(values: dict[str, Any], names: Collection[str], so_far: _Mapping) -> Iterator[_Mapping]:
    """A row that names no file may have the id after which its file is called, as "video_id" or a bare "id" is."""
    ids = [key for key, value in values.items() if isinstance(value, str) and key_words(key) & _ID_WORDS]
    sole_field = next((name for name in ("audio_filepath", "video") if name in names and "videos" not in names), None)
    for key in sorted(ids, key=lambda key: kind_in_key(key) is None)[:1]:
        if (field := sole_field or kind_in_key(key)) and key not in so_far.values():
            yield {field: key}


def _asks(text: str) -> bool:
    return text.rstrip().endswith(("?", "？")) or has_media_tag(text)


def _may_be_text(key: str) -> bool:
    return key_words(key).isdisjoint(_NEVER_WORDS) and key != "chosen"


def _text_keys(free: dict[str, Any], vocabulary: frozenset[str]) -> list[str]:
    """Return the first few keys that have one of these words in their name, and text that is no path as their value."""
    keys = [key for key, value in free.items() if key_words(key) & vocabulary and _is_text(key, value)]
    return sorted(keys, key=lambda key: len(key_words(key) - vocabulary))[:2]  # "target" before "emotion_target"


def _is_text(key: str, value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and _may_be_text(key) and not media_in(key, value)


def _keys_with(kind: Kind, free: dict[str, Any]) -> list[str]:
    """Return the keys whose value is media of this kind, also in an entry such as {"bytes": …}."""

    def kinds(key: str, value: Any) -> set[str]:
        first = value[0] if isinstance(value, list) and value else value
        inner = [first.get("bytes"), first.get("path")] if isinstance(first, dict) else value
        return {kind for kind, _ in media_in(key, inner)}

    return [key for key, value in free.items() if key != "id" and kind in kinds(key, value)]


def _turns_mapping(key: str, value: Any) -> _Mapping:
    """Return the mapping for a list of objects in which one key always holds a role, and another the longest text."""
    if (
        not isinstance(value, list)
        or not value
        or not all(isinstance(turn, dict) for turn in value)
        or not _may_be_text(key)
    ):
        return {}
    shared = [name for name in value[0] if all(isinstance(turn.get(name), str | list) for turn in value)]
    role = next((name for name in shared if all(str(turn[name]).strip().lower() in ROLES for turn in value)), None)
    texts = [name for name in shared if name != role and _may_be_text(name)]
    if role is None or not texts:
        return {}
    content = max(texts, key=lambda name: sum(len(turn[name]) for turn in value))
    ours = difflib.get_close_matches(key, ["conversations"], cutoff=0.7) or ["messages"]
    mapping: _Mapping = {} if key in ("messages", "conversations") else {ours[0]: key}
    mapping |= {} if role in ("role", "from") else {"role": role}
    return mapping | ({} if {"content", "value", "text"} & set(shared) else {"content": content})


def _mappable_path(unused_field: UnusedField) -> str:
    """Return the field that holds the media. A turn's key is mapped by its name, and an entry by the key around it."""
    if unused_field.level == "turn":
        return unused_field.key
    is_in_entry = unused_field.level == "object" and unused_field.key in ("bytes", "path", "url", "array")
    return unused_field.path.rpartition(".")[0] if is_in_entry else unused_field.path


def _media_mapping(values: dict[str, Any], paths: dict[Kind, list[str]]) -> _Mapping:
    """Map each kind to these fields, after the one in which the row lists media of that kind already."""
    mapping: _Mapping = {}
    for kind, own in paths.items():
        keys = tuple(dict.fromkeys([*(key for key in (f"{kind}s", kind) if values.get(key)), *own]))
        mapping[f"{kind}s"] = keys[0] if len(keys) == 1 else keys
    return mapping
