"""A histogram is drawn as bars in the terminal."""

from typing import Any

from rich.text import Text

_WIDTH = 32


def histogram_lines(rows: list[dict[str, Any]], unit: str) -> list[Text]:
    digits, title = (2, "Seconds") if unit == "duration" else (0, unit.capitalize())
    labels = [f"{row['low']:,.{digits}f} to {row['high']:,.{digits}f}" for row in rows]
    most, indent = max(row["samples"] for row in rows), max(map(len, labels))
    lines = []
    for place, (label, row) in enumerate(zip(labels, rows, strict=True)):
        bar = "█" * -(-_WIDTH * row["samples"] // most)
        padding = "" if row["padding"] is None else f", {row['padding']:.1%} padding"
        heading = f"  {'' if place else title:<10}", "bold"
        lines.append(
            Text.assemble(heading, f"{label:>{indent}} ", (f"{bar:<{_WIDTH}}", "cyan"), f" {row['samples']:,}{padding}")
        )
    return lines
