"""What a build costs that appends a thousandth to the rows."""

import json
import random

from benchmarks.common import show
from benchmarks.scale import command, start
from tests.support.building import files_of
from tests.support.rows import chat

WORDS = "the a cat dog runs over under bright small picture what why how".split()  # noqa: SIM905


def rows(count, *, mean_words):
    draw = random.Random(0)
    for number in range(count):
        words = draw.choices(WORDS, k=min(4000, 1 + int(mean_words * draw.lognormvariate(-0.32, 0.8))))
        yield chat(f"Question {number}?", " ".join(words))


def published(bench):
    return json.loads((bench.out / "dataset.json").read_text()) | {"files": files_of(bench.out)}


def run(bench):
    results = []
    for count, mean_words in ((bench.count or 600_000, 10), (bench.count or 100_000, 296)):
        every_row = list(rows(count + count // 1000, mean_words=mean_words))
        start(bench, every_row[:count])
        first, before = command(bench, "pack")[0], published(bench)
        unchanged = command(bench, "pack")[0]
        with open(bench.scratch / "rows.jsonl", "a") as file:
            file.writelines(json.dumps(row) + "\n" for row in every_row[count:])
        rerun, after = command(bench, "pack")[0], published(bench)

        size = sum(info.bytes for info in before["files"].values())
        new = {name: info.bytes for name, info in after["files"].items() if name not in before["files"]}
        index = sum(size for name, size in new.items() if name.startswith("index/"))
        counts = after["counts"]
        shares = (f"{sum(new.values()) / size:.1%}", f"{index / size:.1%}", f"{counts['fill']:.2%}")
        results.append(
            (
                f"{count:,}",
                counts["tokens"]["total"] // counts["samples"],
                size // 10**6,
                *shares,
                first,
                unchanged,
                rerun,
            )
        )
    columns = ("Rows", "Tokens a row", "MB", "Added", "Of it, index", "Fill", "Build: s", "Unchanged: s", "Rerun: s")
    show("A thousandth more rows are appended", columns, results)
