"""The keys that nothing used are listed in the summary, by their dotted paths."""

from functools import lru_cache

from mmprep.rows.row import Level, UnusedField
from mmprep.rows.unused.base import KEY_CHARACTERS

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
