"""A build with an encoder, against a bare loop over that encoder; and a build's memory at ten times the rows."""

import subprocess
import time
from contextlib import suppress

import diffusers
import numpy as np
import psutil
import soundfile
import torch
import transformers
from PIL import Image

from benchmarks.common import peak_bytes, show, timed
from tests.support.building import COMMAND
from tests.support.encoders import MIMI, SD_VAE, save_codec
from tests.support.media import chirp, scene
from tests.support.rows import write_rows

CORES = 2


def speech(folder, count, seconds):
    paths = [str(folder / f"{number}.flac") for number in range(count)]
    for number, path in enumerate(paths):
        soundfile.write(path, chirp(seconds * (1 + number % 10 / 10), 24_000, start_hertz=100 + number), 24_000)
    return [{"audio": path, "text": "Hello."} for path in paths]


def cases(bench):
    """Yield a title, the rows, the recipe's settings, and the bare loop with its inputs in memory."""
    rows, codec = speech(bench.scratch, bench.count or 200, 5), transformers.AutoModel.from_pretrained(MIMI)
    clips = [torch.from_numpy(soundfile.read(row["audio"], dtype="float32")[0])[None, None] for row in rows]
    yield "Mimi", rows, {"task": "tts", "encode.audio": MIMI}, lambda: [codec.encode(clip) for clip in clips]

    paths = [bench.scratch / f"{number}.jpg" for number in range(bench.count or 200)]
    for number, path in enumerate(paths):
        scene(256, 256, number).save(path)
    rows, vae = (
        [{"image": str(path), "caption": "A."} for path in paths],
        diffusers.AutoencoderKL.from_pretrained(SD_VAE),
    )
    stills = [
        torch.tensor(np.array(Image.open(path))).permute(2, 0, 1)[None].contiguous() / 127.5 - 1 for path in paths
    ]
    yield "SD's VAE", rows, {"task": "clips", "encode.video": SD_VAE}, lambda: [vae.encode(still) for still in stills]


def peaks(bench, rows, codec):
    """Return the peak memory of the driver and of its largest worker, in MiB."""
    manifest, out = write_rows(bench.scratch / "rows.jsonl", rows), bench.scratch / f"out-{len(rows)}"
    flags = ["--set", "task=tts", "--set", f"encode.audio={codec}", "--quiet"]
    driver, seen = subprocess.Popen([*COMMAND, "pack", manifest, "--out", out, *flags]), {}
    while driver.poll() is None:
        with suppress(psutil.Error, OSError):
            for pid in (driver.pid, *(child.pid for child in psutil.Process(driver.pid).children())):
                seen[pid] = max(seen.get(pid, 0), peak_bytes(pid) >> 20)
        time.sleep(0.05)
    assert driver.returncode == 0
    return seen.pop(driver.pid), max(seen.values())


def run(bench):
    threads, table = torch.get_num_threads(), []
    torch.set_num_threads(CORES)
    for title, rows, settings, loop in cases(bench):

        def building(rows, settings=settings):
            return lambda: bench.build(rows, settings, workers=CORES, until="pack", model=None)

        bare, ours, least = bench.medians(
            lambda loop=loop: timed(torch.inference_mode()(loop)), building(rows), building(rows[:1])
        )
        further = (ours.wall - least.wall) / (bare.wall * (1 - 1 / len(rows)))
        table.append((title, len(rows), bare.wall, ours.wall, least.wall, further))
    torch.set_num_threads(threads)
    show("Encoding", ("", "Rows", "Bare loop: s", "Build: s", "Build of one row: s", "Each further row: ratio"), table)

    codec, rows = save_codec(bench.scratch / "codec"), speech(bench.scratch, 5000, 0.5)
    table = [(count, *peaks(bench, rows[:count], codec)) for count in (len(rows) // 10, len(rows))]
    show("Peak memory, with a tiny codec", ("Rows", "Driver: MiB", "Largest worker: MiB"), table)
