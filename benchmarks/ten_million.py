"""Ten million short rows. It takes about half an hour on two cores, and 20 GiB of disk."""

from benchmarks.scale import text_rows


def run(bench):
    text_rows(bench, 10_000_000)
