"""Work that could easily be quadratic, at one size and at ten times that."""

import shutil
from functools import partial
from statistics import median

import numpy as np

from benchmarks.common import show, timed
from mmprep.dataset.folder import Folder
from mmprep.io.secrets import redacted
from mmprep.pipeline.stages.decode_reuse import media_cache_with
from mmprep.pipeline.work.cache import WorkCache
from mmprep.pipeline.work.media_writer import MediaWriter
from mmprep.sources.exclusions import Exclusions


def reusing(bench, scale):
    """One item is wanted of each shard, so each is listed, checked and copied."""
    other, keys = Folder(str(bench.scratch / f"other-{scale}")), np.random.default_rng(0).bytes(16 * 800 * scale)
    WorkCache(other)
    writer = MediaWriter(other, tensors=2)
    for start in range(0, len(keys), 16):
        writer.add(keys[start : start + 16], np.frombuffer(keys[start : start + 16], np.uint8))

    def reuse():
        shutil.rmtree(bench.out, ignore_errors=True)
        wanted = np.frombuffer(keys, "S16")[::2].copy()
        assert (media_cache_with(WorkCache(Folder(str(bench.out))), wanted, other).find(wanted) >= 0).all()

    return reuse


def redacting(_, scale):
    return partial(redacted, ",".join(f"https://example.org/{number}.jpg" for number in range(2500 * scale)))


def excluding(_, scale):
    exclusions = Exclusions("bad.txt", {f"video{number}:30": number for number in range(2500 * scale)})
    return partial(exclusions.places, [f"data/{number}.jsonl" for number in range(500 * scale)])


def run(bench):
    works = {
        "--reuse from 400 media shards": reusing,
        "Redacting 2,500 URLs, joined by commas": redacting,
        "2,500 ids such as video7:30, and 500 manifests": excluding,
    }
    rows = []
    for title, prepare in works.items():
        actions = (prepare(bench, scale) for scale in (1, 10))
        small, large = (1000 * median(timed(action).cpu for _ in range(bench.repeats)) for action in actions)
        rows.append((title, small, large, large / small))
    show("CPU ms", ("", "At that size", "At ten times", "Ratio"), rows)
