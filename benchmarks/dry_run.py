"""A dry run against the build that it predicts."""

from benchmarks.common import SETTINGS, show
from tests.support.rows import chat, video_row


def run(bench):
    rows, summaries = [video_row(path) for path in bench.videos], {}

    def measure(rows, dry_run):
        cost = bench.build(rows, SETTINGS | {"pack.seq_len": 16_384}, until="pack", dry_run=dry_run)
        summaries[len(rows), dry_run] = bench.summary
        return cost

    # One line of text costs only the start: loading the tokenizer.
    start, dry, real = bench.medians(
        lambda: measure([chat("a", "b")], True), lambda: measure(rows, True), lambda: measure(rows, False)
    )
    predicted, built = summaries[len(rows), True], summaries[len(rows), False]
    show(
        "A dry run, after imports",
        ("", "Packs", "Bytes", "CPU s", "CPU s beyond loading the tokenizer"),
        [
            ("Dry run", predicted.packs, f"{predicted.bytes:,}", dry.cpu, dry.cpu - start.cpu),
            ("Build", built.packs, f"{built.bytes:,}", real.cpu, real.cpu - start.cpu),
        ],
    )
