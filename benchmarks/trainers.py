"""An epoch of our loader, beside ms-swift's and LLaMA-Factory's own data paths. It makes their environments."""

import json
from pathlib import Path

import torch

import mmprep
from benchmarks.common import SETTINGS, show, timed
from tests.integrations.environments import environment, run_in
from tests.support.rows import video_row

EPOCHS = 10
# The limits of `SETTINGS`, as ms-swift takes them.
VARIABLES = {"FPS": "2", "FPS_MAX_FRAMES": "128", "VIDEO_MAX_TOKEN_NUM": "128", "VIDEO_MIN_TOKEN_NUM": "4"}
VARIABLES |= {"FORCE_QWENVL_VIDEO_READER": "decord", "USE_HF": "1", "HF_HUB_OFFLINE": "1"}


def run(bench):
    rows = [video_row(path) for path in bench.videos]
    bench.build(rows, SETTINGS | {"pack.seq_len": 16_384}, workers=2, until="pack")

    def ours(pixels):
        def epoch():
            return sum(len(batch["pixel_values_videos"]) for batch in mmprep.PackedDataset(bench.out, pixels=pixels))

        (many,) = bench.medians(lambda: timed(lambda: [epoch() for _ in range(EPOCHS)]))
        return {"cpu": many.cpu / EPOCHS, "patches": epoch()}

    def theirs(name):
        script, manifest = Path(__file__).parent / "peers/epoch.py", bench.scratch / "manifest.jsonl"
        variables = VARIABLES | {"HF_DATASETS_CACHE": str(bench.scratch / "cache")}
        log = run_in(environment(name), script, name, bench.model, manifest, bench.repeats, more=variables)
        return json.loads(next(line for line in log.splitlines() if line.startswith('{"cpu"')))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a DataLoader's worker
    found = {"mmprep, float32": ours("float32"), "mmprep, uint8": ours("uint8")}
    torch.set_num_threads(threads)
    found |= {"ms-swift": theirs("swift"), "LLaMA-Factory": theirs("llamafactory")}
    base = found["mmprep, float32"]["cpu"]
    show(
        f"One epoch of {len(rows)} videos, to model inputs",
        ("", "Patches", "CPU s", "× mmprep"),
        [(name, each["patches"], each["cpu"], each["cpu"] / base) for name, each in found.items()],
    )
