"""Users' text is printed as plain text, which cannot steer the terminal."""

import re
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from mmprep.codes import LeftOut
from mmprep.common.units import counted

# Control characters, the marks that reverse the direction of text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LISTED_KEYS = 8
_LISTED_SOURCES = 20
_KEY_CHARACTERS = 40


def console(*, stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def plain(text: str, style: str = "", *, lines: bool = False) -> Text:
    """Return text that cannot move the cursor, restyle the terminal or, unless `lines`, start a new line."""
    text = _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    return Text(text if lines else text.replace("\n", "\\n"), style)


def labelled(label: str, text: str, style: str = "") -> Text:
    return Text.assemble((f"  {label:<10}", "bold"), plain(text, style))


def unused_lines(counts: dict[str, int]) -> list[Text]:
    """Return a line about the first few of the keys that nothing used, or no line if there are none."""
    listed = [
        f"{key if len(key) <= _KEY_CHARACTERS else key[:_KEY_CHARACTERS] + '…'} ({counted(rows, 'row')})"
        for key, rows in list(counts.items())[:_LISTED_KEYS]
    ]
    if len(counts) > _LISTED_KEYS:
        listed.append("and more, which --json lists")
    return [labelled("Unused", ", ".join(listed), "dim")] if listed else []


def left_out_lines(counts: dict[str, int]) -> list[Text]:
    listed = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
    return [labelled("Left out", listed)] if counts else []


def duplicate_lines(counts: Mapping[str, Any]) -> list[Text]:
    """Return the lines about duplicates, from a summary's fields or a version's counts."""
    lines = []
    if counts["duplicates"]:
        most, repeats = counts["most_repeated"][0], counted(counts["duplicates"], "duplicate sample")
        lines.append(labelled("Repeats", f"{repeats}, such as {most['second']}, which repeats {most['first']}"))
        dropped = sum(counts["left_out"].get(code, 0) for code in (LeftOut.DUPLICATE, LeftOut.IN_VALIDATION))
        if counts["duplicates"] > dropped:
            lines.append(labelled("", "--set rows.duplicates=drop keeps only the first of each"))
    if example := counts["in_validation_example"]:
        count = counted(
            sum(counts["left_out"].get(code, 0) for code in (LeftOut.IN_VALIDATION, LeftOut.NEAR_COPY)), "sample"
        )
        lines.append(labelled("Held out", f"{count} left out of training: {example}", "yellow"))
    return lines


def source_lines(sources: dict[str, dict[str, Any]]) -> list[Text]:
    """Return a line for each of the first few sources. A lone one has none, unless it is split or has a revision."""
    if len(sources) < 2 and not any("train" in source or "revision" in source for source in sources.values()):
        return []
    lines: list[Text] = []
    for name, source in list(sources.items())[:_LISTED_SOURCES]:
        facts = [f"{counted(source['samples'], 'sample')} from {counted(source['rows'], 'row')}"]
        if "train" in source or source.get("validation"):
            held_out = source["validation"]
            facts += [f"{source['samples'] - held_out:,} for training", f"{held_out:,} for validation"]
        titles = {"rejected": "rejected", "left_out": "left out", "tokens": "tokens"}
        facts += [f"{source[key]:,} {title}" for key, title in titles.items() if source.get(key)]
        facts += [f"at {source['revision']}"] if "revision" in source else []
        style = "" if source["samples"] else "yellow"
        lines.append(labelled("" if lines else "Sources", f"{name}: {', '.join(facts)}", style))
        if len(sources) > 1 and source.get("epoch_samples"):
            lines.append(labelled("", f"  {_shares_text(source)}"))
    if len(sources) > _LISTED_SOURCES:
        lines.append(labelled("", f"and {len(sources) - _LISTED_SOURCES:,} more, which --json lists"))
    return lines


def _shares_text(source: dict[str, Any]) -> str:
    titles = [title for title in ("samples", "tokens", "trained_tokens") if source[f"epoch_{title}"]]
    shares = ", ".join(f"{source[f'share_of_{title}']:.1%} of the {title.replace('_', ' ')}" for title in titles)
    repeat = source["epoch_samples"] // (source["samples"] - source["validation"])
    return f"in an epoch{f', {repeat} times over' if repeat > 1 else ''}: {shares}"


def warning_lines(counts: dict[str, int], examples: dict[str, str]) -> list[Text]:
    lines: list[Text] = []
    for code, count in counts.items():
        lines += [
            labelled("" if lines else "Warnings", f"{count:,} {code}", "yellow"),
            labelled("", f"  {examples[code]}"),
        ]
    return lines
