"""These keys make a row a preference pair: a chosen and a rejected answer, or two answers and a choice between them."""

from typing import Any, NamedTuple

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.key_words import Words, is_named, key_words, words
from mmprep.rows.media_values import media_in
from mmprep.rows.parsed import Pair
from mmprep.rows.row import Inference, Row, UnusedField
from mmprep.rows.unused.base import Key, Reading, Rule, inferred, quoted, refusal
from mmprep.rows.values import as_flag

_CHOSEN = words("chosen selected preferred accepted winning winner win better good positive pos")
_REJECTED = words("rejected reject dispreferred unpreferred non losing loser lose worse bad negative neg")
_ANSWERS = words(
    "response responses answer answers output outputs completion completions reply replies generation generations "
    "summary summaries messages conversation candidate candidates"
)
_OF_A_SIDE = _ANSWERS | words("text content images videos audios")
_LABELS = (("0", "1"), ("1", "2"), ("a", "b"), ("first", "second"), ("left", "right"))
_BETTER = words("better best preferred preference prefer winner chosen selected choice")
_MAY_CHOOSE = _BETTER | words("label labels rank ranks ranking worse loser safer vote votes")
_SCORES = words("score scores reward rewards rating ratings")
_PLACES = words("id index idx")
_COUNTERS = _PLACES | words("prompt question row sample example turn turns round num number count version seed")


class _Candidates(NamedTuple):
    """These are two answers whose names or places do not say which is better."""

    keys: tuple[str, ...]  # of each, or of the list of both
    labels: tuple[str, str]  # what tells them apart
    values: tuple[Any, Any]


def _judge_sides(keys: list[UnusedField], reading: Reading) -> Inference | None:
    """Keys such as "rejected" or "bad_response" make a pair, for a task that trains on one answer too."""
    sides = [key for key in keys if key.value and as_flag(key.value) is None]
    rejected = [key for key in sides if key_words(key.key) & _REJECTED]
    chosen = [key for key in sides if key not in rejected]
    if reading.content_type is Pair:
        # A side under its usual name has been read, and needs no other key.
        lacking = {
            side: own for side, own in (("chosen", chosen), ("rejected", rejected)) if reading.row.peek(side) is None
        }
        is_sure = all(len(own) == 1 for own in lacking.values()) and len(sides) == len(lacking) > 0
        if reading.parsed is None and is_sure and not any(map(reading.row.is_named, lacking)):
            what = f"the {' and the '.join(lacking)} answer"
            return inferred(chosen + rejected, what, **{side: own[0].value for side, own in lacking.items()})
    elif reading.is_trained and (
        named := [key for key in sides if key_words(key.key) & words("chosen rejected preferred")]
    ):
        raise _is_a_pair(named)
    return None


def _is_a_pair(keys: list[UnusedField]) -> RowError:
    says = "makes the row a preference pair, and this sample would not hold that pair"
    fix = 'Pairs need task = "preference". To fine-tune on the better answer alone, make it the last turn'
    return refusal(Reason.PREFERENCE_PAIR, keys, says, fix, {"task": "preference"})


def _judge_choice(keys: list[UnusedField], reading: Reading) -> Inference | None:
    """A key chooses between two sibling fields, such as "response_0" and "response_1"."""
    row = reading.row
    is_settled = reading.parsed is not None and not row.renames
    if is_settled or not reading.is_trained or row.is_supplied("chosen"):
        return None
    mapped = [
        key
        for name in ("chosen", "rejected", "answer", "response", "output", "completion")
        if (key := row.mapped(name))
    ]
    if (reading.parsed is not None and not mapped) or (candidates := _candidates(row, mapped)) is None:
        return None
    choosers = [key for key in keys if key.path not in candidates.keys and _may_choose(key, candidates)]
    named = [key for key in keys if key.path == row.mapped("better")]
    if not choosers and not named:
        return None
    if reading.content_type is not Pair:
        raise _is_a_pair(choosers or named)
    better, used = (_place_named(named[0], candidates), named) if named else _surely_better(choosers, candidates)
    if named and better is None:
        cause = f"{quoted([named[0].path])} names neither of {quoted(candidates.keys, ' and ')} as the better"
        raise RowError(Reason.BAD_PAIR, f"{cause}. Leave ties out.")
    if better is None or (mapped and not named):  # A mapping gives every row the same side, whatever its key says.
        naming = used or choosers
        settings = {} if _place_named(naming[0], candidates) is None else {"fields.better": naming[0].path}
        says = f"may choose between {quoted(candidates.keys, ' and ')}"
        fix = "If its value names the better one, map it with fields.better; leave ties out"
        raise refusal(Reason.UNUSED_FIELD, naming, says, fix, settings)
    sides = {"chosen": candidates.values[better], "rejected": candidates.values[1 - better]}
    inference = inferred(used, f"the choice between {quoted(candidates.keys, ' and ')}", **sides)
    return inference._replace(paths=inference.paths + candidates.keys)


def _candidates(row: Row, mapped: list[str]) -> _Candidates | None:
    """Return the two siblings that the recipe maps, or else those that are most likely answers."""
    answers = {key: value for key, value in row.values.items() if _may_be_answer(key, value) and not row.is_plain(key)}
    key_by_words = {key_words(key): key for key in answers}
    found = [
        _Candidates((key, other), (first, second), (answers[key], answers[other]))
        for key in answers
        for first, second in _LABELS
        if first in key_words(key) and (other := key_by_words.get(key_words(key) - {first} | {second}))
        if other != key
    ]
    if len(mapped) == 2 and not any(set(each.keys) == set(mapped) for each in found):
        return _Candidates(tuple(mapped), (mapped[0], mapped[1]), (row.nested(mapped[0]), row.nested(mapped[1])))
    if mapped:
        return next((each for each in found if set(mapped) <= set(each.keys)), None)
    found += [
        _Candidates((key,), ("0", "1"), (value[0], value[1]))
        for key, value in answers.items()
        if key_words(key) <= _ANSWERS and isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)
    ]
    named = [each for each in found if is_named(key_words(each.keys[0]) - set(each.labels), by=_OF_A_SIDE)]
    return max(named or found, key=lambda each: len(str(each.values)), default=None)


def _may_be_answer(key: str, value: Any) -> bool:
    return isinstance(value, str | list | dict) and bool(value) and not media_in(key, value)


def _may_choose(key: UnusedField, candidates: _Candidates) -> bool:
    own = key_words(key.key)
    is_about_one = not own.isdisjoint(candidates.labels)
    are_siblings = candidates.labels in _LABELS
    if own & _SCORES:
        return are_siblings and (is_about_one or isinstance(key.value, list))
    if own & _MAY_CHOOSE and are_siblings:
        return not isinstance(key.value, str) or len(key.value) < 40
    is_small_number = are_siblings and type(key.value) is int and key.value in (0, 1)
    return not is_about_one and not own <= _COUNTERS and (is_small_number or _place_named(key, candidates) is not None)


def _place_named(key: UnusedField, candidates: _Candidates) -> int | None:
    """Return which of the two a value names, as 1, "B", "response_b" or "model_b" does."""
    if len(candidates.keys) == 2 and key.value in candidates.keys:
        return candidates.keys.index(key.value)
    if type(key.value) not in (str, int, float) or len(text := str(key.value).removesuffix(".0")) > 40:
        return None
    named: Words = frozenset() if text.startswith("-") or len(key_words(text)) > 2 else key_words(text)
    places = [place for place, label in enumerate(candidates.labels) if label in named or label == text]
    return places[0] if len(places) == 1 else None


def _surely_better(choosers: list[UnusedField], candidates: _Candidates) -> tuple[int | None, list[UnusedField]]:
    """Return the better answer's place, if only one reading gives it, and the keys that say so.

    A bare number may be a grade, or count from 0 or from 1. It is sure only as the id of one of "0" and "1".
    """
    naming = [key for key in choosers if key_words(key.key) & _BETTER]
    if naming:
        is_number = any(str(key.value).lstrip("-").replace(".", "").isdigit() for key in naming)
        places = {_place_named(key, candidates) for key in naming}
        is_sure = len(places) == 1 and (not is_number or candidates.labels == ("0", "1"))
        return places.pop() if is_sure else None, naming
    scoring = [
        key for key in choosers if is_named(key_words(key.key) - set(candidates.labels), by=_SCORES, beside=_ANSWERS)
    ]
    scoring.sort(key=lambda key: candidates.labels[1] in key_words(key.key))
    scores = [score for key in scoring for score in (key.value if isinstance(key.value, list) else [key.value])]
    if len(scores) != 2 or not all(type(score) in (int, float) for score in scores):
        return None, []
    return None if scores[0] == scores[1] else int(scores[1] > scores[0]), scoring


def _names_a_side(key: Key) -> bool:
    is_answer = key.level == "row" and key.type in (str, list, dict)
    return is_answer and is_named(key.words, by=_CHOSEN | _REJECTED, beside=_OF_A_SIDE)


RULES = (
    Rule(lambda key: key.is_of_row and key.type is not dict, _judge_choice, explains_failures=True),
    Rule(_names_a_side, _judge_sides, explains_failures=True),
)
