"""Every unused key of a row is put to the rules that select it, and those that are only data are listed."""

from functools import lru_cache
from typing import Any

from mmprep.rows.key_words import key_words
from mmprep.rows.row import Inference, Level, UnusedField
from mmprep.rows.unused import media_choices, options, preferences, text, timing, training
from mmprep.rows.unused.base import KEY_CHARACTERS, Key, Reading, Rule

RULES = (*preferences.RULES, *training.RULES, *text.RULES, *options.RULES, *timing.RULES, *media_choices.RULES)


def judge(unused_fields: list[UnusedField], reading: Reading) -> Inference | None:
    """Return the first thing that a rule infers, or raise `RowError`. With None, all the keys are only data."""
    row = reading.row
    if row.is_all_text:
        unused_fields = [each._replace(value=row.as_meant(each.value)) for each in unused_fields]
    signature: Any = tuple([(each.key, each.level, each.in_list, type(each.value)) for each in unused_fields])
    for rule, places in _selected(signature):
        if reading.parsed is not None or rule.explains_failures:
            keys = [unused_fields[place] for place in places if not row.is_plain(unused_fields[place].path)]
            if keys and (inference := rule.judge(keys, reading)):
                return inference
    return None


@lru_cache(256)
def _selected(signature: tuple[tuple[str, Level, bool, type], ...]) -> list[tuple[Rule, list[int]]]:
    """Return each rule with the places of its keys. The rows of a manifest mostly have the same, so this is kept."""
    rules_of_place = [_rules_of(*key) for key in signature]
    found = ((rule, [place for place, own in enumerate(rules_of_place) if rule in own]) for rule in RULES)
    return [(rule, places) for rule, places in found if places]


@lru_cache(4096)
def _rules_of(name: str, level: Level, in_list: bool, value_type: type) -> frozenset[Rule]:
    key = Key(name, key_words(name), level, in_list, value_type)
    return frozenset(rule for rule in RULES if rule.selects(key))


_MOST_KEYS = 64  # An object that is keyed by ids would otherwise fill the list.


def unused_keys(unused_fields: list[UnusedField]) -> tuple[str, ...]:
    """Return the dotted keys to report. An object is reported by the keys within it, unless they are too many."""
    return _keys_to_report(tuple([(unused_field.path, unused_field.level) for unused_field in unused_fields]))


@lru_cache(256)
def _keys_to_report(unused_fields: tuple[tuple[str, Level], ...]) -> tuple[str, ...]:
    """The rows of a manifest mostly have the same keys, so the answer is kept."""
    paths = dict.fromkeys(path[:KEY_CHARACTERS] for path, _ in unused_fields)
    holders = {path.rpartition(".")[0] for path in paths}
    keys = [path for path in paths if path not in holders]
    if len(keys) > _MOST_KEYS:
        keys = list(dict.fromkeys(path[:KEY_CHARACTERS] for path, level in unused_fields if level != "object"))
    return tuple(keys[:_MOST_KEYS])
