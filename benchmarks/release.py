"""Today's command against the last release's, which is taken from git: reading rows, and whole builds."""

import json
import os
import random
import resource
import shutil
import subprocess
import sys
import time
from functools import partial
from operator import itemgetter
from pathlib import Path

from benchmarks.common import Cost, show
from tests.support.media import scene
from tests.support.rows import chat, video_row, write_rows

ROOT = Path(__file__).parent.parent
RELEASE_COMMIT = "df7ed3ba9a741d2d5a7480b38c3b1898c07a7746"
ROWS = 30_000


def manifests(bench):
    """Return each case's stage and its rows. On rows with little or no media, `decode` is nearly all reading."""
    draw, words = (
        random.Random(0),
        ["the", "a", "cat", "dog", "runs", "over", "under", "bright", "small", "picture", "what", "why", "how"],
    )

    def sentence(length):
        return " ".join(draw.choices(words, k=length)) + "."

    def metadata():
        return {
            "score": 0.5,
            "source": "https://example.org/a",
            "note": sentence(12),
            "meta": {"year": 2020, "by": "b"},
        }

    scene(64, 64).save(bench.scratch / "a.png")
    text = [chat(sentence(20), sentence(30), id=number) for number in range(ROWS)]
    pictures = [chat(f"<image>{sentence(20)}", sentence(30), images=["a.png"], **metadata()) for _ in range(ROWS)]
    return {
        "Reading text": ("decode", text),
        "Reading text with five unused keys": ("decode", [row | metadata() for row in text]),
        "Reading an image with five unused keys": ("decode", pictures),
        "Building text": ("pack", text),
        "Building videos": ("pack", list(map(video_row, bench.videos))),
    }


def code_at(commit, folder):
    """Put a commit's package into `folder`. It and today's are compiled, as an installed package is."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "mmprep"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder, ROOT / "mmprep"], check=True)
    return folder


def run(bench):
    release = code_at(RELEASE_COMMIT, bench.scratch / "release")
    outcomes = set()

    def measure(code, stage, manifest):
        shutil.rmtree(bench.out, ignore_errors=True)
        command = [sys.executable, "-P", "-m", "mmprep", stage, manifest, "--out", bench.out, "--model", bench.model]
        before, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
        printed = subprocess.check_output([*command, "--json", "--quiet"], env=os.environ | {"PYTHONPATH": str(code)})
        outcomes.add(json.dumps(itemgetter("rows", "samples", "tokens", "rejected")(json.loads(printed))))
        return Cost(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, time.perf_counter() - started)

    table = []
    for title, (stage, rows) in manifests(bench).items():
        manifest = write_rows(bench.scratch / "rows.jsonl", rows)
        outcomes.clear()
        theirs, ours = bench.medians(*(partial(measure, code, stage, manifest) for code in (release, ROOT)))
        assert len(outcomes) == 1, (title, outcomes)
        table.append((title, theirs.cpu, ours.cpu, ours.cpu / theirs.cpu))
    show("The whole command, in CPU seconds", ("", "The release", "Today", "Ratio"), table)
