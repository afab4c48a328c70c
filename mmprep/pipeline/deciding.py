"""The settings that the rejects end with are collected into one block, to paste into the recipe."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from mmprep.common.deciding import grows, merged, settings_in, settings_text
from mmprep.config.loading import as_table, dotted
from mmprep.config.recipe import Recipe

_MEDIA_FIELDS = {"fields.images", "fields.videos", "fields.audios"}  # Each may name several keys.


def deciding_settings(rejects: Iterable[pa.Table], recipe: Recipe, *, has_samples: bool) -> dict[str, Any]:
    """Return the settings that would build rejected rows. Where two rows want other values, the commoner wins.

    Another task is no fix while this one makes samples of other rows.
    """
    texts: Counter[str] = Counter()
    for table in rejects:
        texts.update(filter(None, map(settings_text, table["message"].to_pylist())))
    found: dict[str, Any] = {}
    for text, _ in texts.most_common():
        settings = settings_in(text)
        for key in _MEDIA_FIELDS & settings.keys() & found.keys():
            names = list(dict.fromkeys([*_as_list(found[key]), *_as_list(settings[key])]))
            found[key] = settings[key] = names if len(names) > 1 else names[0]
        is_at_odds = any(found.get(key, value) != value for key, value in settings.items() if not grows(key, value))
        if not is_at_odds and not (has_samples and "task" in settings):
            found = merged(found, settings)
    given = dict(dotted(as_table(recipe)))
    return merged({key: given[key] for key, value in found.items() if grows(key, value)}, found)


def _as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
