"""A build of one image in a new folder, on a machine that has met its model before, and on one that has not."""

import shutil

from benchmarks.common import show
from tests.support.media import scene
from tests.support.rows import image_row, write_rows


def run(bench):
    scene(640, 480).save(path := bench.scratch / "photo.jpg")
    manifest = write_rows(bench.scratch / "one.jsonl", [image_row(path)])

    def on_a_new_machine():
        shutil.rmtree(bench.user_cache, ignore_errors=True)
        return bench.command(manifest, workers=2)

    first, later = bench.medians(on_a_new_machine, lambda: bench.command(manifest, workers=2))
    rows = [("The machine's first", first.wall, first.cpu), ("A later one", later.wall, later.cpu)]
    show("One image, in a new folder", ("", "Wall s", "CPU s"), rows)
