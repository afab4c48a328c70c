"""These keys say what to train on: which turns, whether the answer is good, and whether the row is held out."""

from typing import Any

from mmprep.codes import Reason
from mmprep.rows.key_words import WEIGHT_WORDS, is_named, key_words, trains_if_true, words
from mmprep.rows.parsed import Conversation
from mmprep.rows.row import Inference, UnusedField
from mmprep.rows.turns import flags_of_answers, written_roles
from mmprep.rows.unused.base import Key, Reading, Rule, doubt, inferred, refusal
from mmprep.rows.values import as_flag, as_flags, as_list, as_typed

_GOOD = words("correct correctness valid good verified accepted passed desirable success successful kto")
_BAD = words("rejected deleted bad wrong incorrect invalid undesirable")
_LABEL = words("label labels")
_BESIDE_A_MARK = words("is was answer response output completion solution final sample example row data tag flag")
_OF_A_QUESTION = words("is was")
_YES_OR_NO = {"yes": True, "y": True, "no": False, "n": False}
_WEIGHT_OF_ROW = words("sample example row data")
_PIECES = words("detail details span spans range ranges mask masks")
# A list of 0 and 1 under one of these is a list of numbers that happen to be small.
_NUMBERS = words(
    "id ids index indices idx order count counts num size shape length lengths rating ratings score scores box bbox "
    "point points time times timestamp timestamps span range segment frame frames channel channels answer answers "
    "gt truth target version"
)
_SPLIT = words("split set subset partition")
_HELD_OUT = words("test testing testmini val valid validation dev eval evaluation holdout heldout")


def _judge_turn_flags(keys: list[UnusedField], reading: Reading) -> Inference | None:
    """A list with a flag for each turn, or for each answer, says which to train on."""
    for key in keys if reading.is_trained else ():
        if (flags := as_flags(key.value)) is None or reading.conversation is None:
            continue
        sense = trains_if_true(key.key)
        if (on_answers := _on_answers(flags, reading)) is None:
            if sense is not None and any(flag != sense for flag in flags):
                says = "says what to train on, and its flags are not as many as the turns"
                raise doubt([key], says, 'Give each turn that is not trained on "train": false')
            continue
        if all(flag == (sense is not False) for flag in on_answers):
            continue  # It asks for what is done anyway.
        if sense is None or reading.content_type is not Conversation or reading.row.is_named("loss_mask"):
            says, fix = "has a flag for each turn, and may say which to train on", "Map it with fields.loss_mask"
            raise doubt([key], says, fix, {"fields.loss_mask": key.path} if any(on_answers) else None)
        return inferred([key], "the turns to train on", loss_mask=[flag == sense for flag in flags])
    return None


def _on_answers(flags: list[bool], reading: Reading) -> list[bool] | None:
    as_written = written_roles(reading.row.peek("messages", "conversations"), reading.row)
    as_read = [turn.role for turn in reading.conversation.turns] if reading.conversation else []
    return flags_of_answers(flags, as_written) or flags_of_answers(flags, as_read)


def _names_a_mark(key: Key) -> bool:
    if is_named(key.words, by=_LABEL, beside=_BESIDE_A_MARK):
        return key.level != "object"
    is_about_training = trains_if_true(" ".join(key.words - _WEIGHT_OF_ROW)) is not None
    if key.is_in_turn:
        return is_about_training or key.words == {"mask"} or not key.words.isdisjoint(_GOOD | _BAD)
    is_verdict = is_named(key.words, by=_GOOD | _BAD, beside=_BESIDE_A_MARK)
    return key.is_of_row and (is_verdict or (is_about_training and key.level == "row"))


def _judge_marks(keys: list[UnusedField], reading: Reading) -> None:
    """A flag marks the answer as bad or as not to be trained on, or a number weighs it."""
    for key in keys if reading.is_trained else ():
        own, is_in_turn = key_words(key.key), key.level in ("turn", "part")
        sense = trains_if_true(" ".join(own - _WEIGHT_OF_ROW))
        is_true_if_good = own.isdisjoint(_BAD) and sense is not False and own != {"mask"}
        # As a label, 0 is as often a class. It is a mark beside a completion, where TRL has it, and in a turn.
        is_class = bool(own & _LABEL) and not is_in_turn and reading.row.peek("completion") is None
        flags = _flags_of(key.value, are_numbers_flags=not is_class)
        # Under "label" or "correct", a "no" may be the answer itself.
        takes_yes_or_no = sense is not None or not own.isdisjoint(_OF_A_QUESTION)
        if takes_yes_or_no and (said := str(key.value).strip().lower()) in _YES_OR_NO:
            flags = [_YES_OR_NO[said]]
        if any(flag != is_true_if_good for flag in flags) and not (isinstance(key.value, list) and sense is not None):
            if is_in_turn:
                raise doubt([key], "may mark a turn as not to be trained on", 'Write "train": false')
            says = "marks the answer as a bad one, or as not to be trained on"
            raise refusal(Reason.MARKED_UNTRAINED, [key], says, "Leave such rows out", {})
        if is_class and key.value == 0 and reading.row.peek("caption") is not None:
            raise doubt([key], "is 0, which may say that the caption is false", "Leave such rows out")
        is_of_a_thing = own <= {"weight", "weights"} and not is_in_turn  # as a person's is
        is_a_weight = is_in_turn or not own.isdisjoint(WEIGHT_WORDS)  # A row's "loss" is a measure.
        if sense and is_a_weight and not is_of_a_thing:
            _refuse_weight(key)


def _flags_of(value: Any, *, are_numbers_flags: bool) -> list[bool]:
    items = value if isinstance(value, list) else [value]
    flags = [bool(item) if are_numbers_flags and item in (0, 1) else as_flag(item) for item in items]
    return [flag for flag in flags if flag is not None]


def _refuse_weight(key: UnusedField) -> None:
    weights = as_list(key.value) or [as_typed(key.value)]
    is_a_percentage = str(key.value).strip().endswith("%")
    if is_a_percentage or any(type(weight) in (int, float) and weight not in (0, 1) for weight in weights):
        says = "is a loss weight other than 0 or 1, where none is read"
        raise doubt([key], says, 'Give an assistant turn a "weight", or a source a loss_weight')


def _judge_pieces(keys: list[UnusedField], reading: Reading) -> None:
    if reading.is_trained and (keys := [key for key in keys if key.value]):
        fix = 'Write them as text parts, with "train": false on the others'
        raise refusal(Reason.UNUSED_FIELD, keys, "says which pieces of a turn to train on", fix, {})


def _names_pieces(key: Key) -> bool:
    is_about_training = trains_if_true(" ".join(key.words - _PIECES)) is not None
    return key.is_in_turn and key.type in (list, dict) and is_about_training


def _judge_split(keys: list[UnusedField], reading: Reading) -> Inference | None:
    held_out = [key for key in keys if _names_a_held_out_split(key.value)]
    return inferred(held_out, "holding the row out, for validation", is_held_out=True) if held_out else None


def _names_a_held_out_split(name: str) -> bool:
    own = key_words(name)
    is_in_two_words = own >= {"held", "out"} or own >= {"hold", "out"}
    return (is_in_two_words or not own.isdisjoint(_HELD_OUT)) and "train" not in name.lower()


RULES = (
    Rule(lambda key: key.is_of_row and key.type in (list, str) and key.words.isdisjoint(_NUMBERS), _judge_turn_flags),
    Rule(_names_pieces, _judge_pieces),
    Rule(_names_a_mark, _judge_marks, explains_failures=True),
    Rule(
        lambda key: (
            key.level == "row" and key.type is str and is_named(key.words, by=_SPLIT, beside=words("data name"))
        ),
        _judge_split,
    ),
)
