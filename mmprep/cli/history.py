"""The commands that list a dataset's versions, and compare two of them."""

import json
from datetime import datetime
from typing import Any

from rich.text import Text

from mmprep.cli.output import print_json
from mmprep.common.units import counted, size_text
from mmprep.dataset.reader import open_folder
from mmprep.inspect.diff import diff_versions
from mmprep.inspect.info import list_versions
from mmprep.terminal.text import console, labelled, plain

_LISTED = 20
_VALUE_CHARACTERS = 60


def versions(directory: str, *, as_json: bool) -> None:
    found = list_versions(open_folder(directory))
    if as_json:
        print_json(found)
        return
    rows = [["Version", "Published", "Samples", "Rejected", "Packs", "Tokens", "Size", "Not shared", ""]]
    for each in found["versions"]:
        counts = [f"{each[key]:,}" for key in ("samples", "rejected", "packs", "tokens")]
        sizes = [size_text(each["bytes"]), size_text(each["own_bytes"])]
        mark = "current" if each["current"] else ""
        rows.append([each["fingerprint"][:12], _time(each["published_at"]), *counts, *sizes, mark])
    widths, screen = [max(map(len, column)) for column in zip(*rows, strict=True)], console(stderr=False)
    for number, row in enumerate(rows):
        cells = [*map(str.ljust, row[:2], widths), *map(str.rjust, row[2:], widths[2:])]
        screen.print(plain("  ".join(cells).rstrip(), "" if number else "bold"))
    for name in found["damaged"]:
        screen.print(plain(f"{name} is damaged, and is not listed.", "yellow"))


def diff(directory: str, old: str | None, new: str | None, *, as_json: bool) -> None:
    found = diff_versions(open_folder(directory), old, new)
    if as_json:
        print_json(found)
        return
    for line in _diff_lines(found):
        console(stderr=False).print(line)


def _diff_lines(found: dict[str, Any]) -> list[Text]:
    old, new = (f"{found[side][:12]} ({_time(found['published_at'][side])})" for side in ("old", "new"))
    examples, lines = found["examples"], [plain(f"From {old} to {new}", "bold")]
    what = ", ".join(f"{name} in {count:,}" for name, count in found["changes"].items())
    for key, style in (("added", "green"), ("removed", "red"), ("changed", "yellow")):
        text = counted(found[key], "sample") + (f": {what}" if key == "changed" and what else "")
        lines.append(labelled(key.capitalize(), text, style if found[key] else ""))
        lines += _listed(list(map(_sample_text, examples[key])), found[key])
    lines.append(labelled("Same", counted(found["unchanged"], "sample")))

    lines.append(labelled("Rejects", f"{found['new_rejects']:,} new, {found['fixed_rejects']:,} fixed or removed"))
    came = [f"new: {_place(row)} [{row['reason']}] {row['message']}" for row in examples["new_rejects"]]
    gone = [f"gone: {_place(row)} [{row['reason']}]" for row in examples["fixed_rejects"]]
    lines += _listed(came, found["new_rejects"]) + _listed(gone, found["fixed_rejects"])

    sources = [
        f"{name}: samples {_count_change(both, 'samples')}, tokens {_count_change(both, 'tokens')}"
        for name, both in found["sources"].items()
        if both["old"] != both["new"]
    ]
    lines += _section("Left out", _count_changes(found["left_out"]))
    lines += _section("Settings", [_setting_text(key, both) for key, both in found["settings"].items()] or ["the same"])
    lines += _section("Tokens", _count_changes(found["tokens"]) or ["the same"])
    return lines + _section("Sources", sources)


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().strftime("%Y-%m-%d %H:%M %Z")


def _place(row: dict[str, Any]) -> str:
    place = f"{row['source']}:{row['line']}"
    return place if place.endswith(row["id"]) and ":" in row["id"] else f"{place}, id {row['id']}"


def _sample_text(row: dict[str, Any]) -> str:
    part = f", part {row['part']}" if row["part"] else ""
    return _place(row) + part + (f" ({', '.join(row['what'])})" if "what" in row else "")


def _listed(examples: list[str], total: int) -> list[Text]:
    rest = [f"and {total - len(examples):,} more"] if total > len(examples) else []
    return [labelled("", f"  {text}") for text in examples + rest]


def _section(label: str, texts: list[str]) -> list[Text]:
    if len(texts) > _LISTED:
        texts = [*texts[:_LISTED], f"and {len(texts) - _LISTED:,} more, which --json lists"]
    return [labelled("" if number else label, text) for number, text in enumerate(texts)]


def _count_change(both: dict[str, Any], key: str | None = None) -> str:
    old, new = (both[side] if key is None else both[side][key] for side in ("old", "new"))
    return f"{old:,} → {new:,} ({new - old:+,})"


def _count_changes(counts: dict[str, dict[str, int]]) -> list[str]:
    return [f"{name} {_count_change(both)}" for name, both in counts.items() if both["old"] != both["new"]]


def _setting_text(key: str, both: dict[str, Any]) -> str:
    old, new = ("unset" if value is None else json.dumps(value, ensure_ascii=False) for value in both.values())
    return f"{key}: {old} → {new}" if max(len(old), len(new)) <= _VALUE_CHARACTERS else f"{key} changed"
