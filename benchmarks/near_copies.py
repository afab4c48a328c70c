"""How many planted copies a build finds, how many other files it takes for some, and what the search costs."""

from functools import partial
from itertools import islice

import av
import numpy as np
from PIL import Image

import mmprep
from benchmarks.common import show, timed
from mmprep.common.hamming import nearest
from mmprep.media.near_copies import MOST_DIFFERENT_BITS
from tests.support.copies import form, write_clip, write_clip_copy, write_picture_copy
from tests.support.media import scene
from tests.support.rows import image_row, video_row, write_rows

CLIP_FRAMES = 16


def footage(path):
    """Return up to 100 s of a video, at 10 frames a second and 640 wide."""
    with av.open(path) as container:
        step = max(round(container.streams.video[0].average_rate / 10), 1)
        frames = islice(container.decode(video=0), 0, 1000 * step, step)
        return [frame.to_ndarray(format="rgb24", width=640, height=360) for frame in frames]


def write_originals(folder, videos, count):
    """Return files by their kind. No two show the same, and many look alike."""
    random, films, files = np.random.default_rng(0), list(map(footage, videos)), {}

    def saved(kind, picture, suffix):
        picture.save(path := f"{folder}/{kind}-{len(files.setdefault(kind, []))}{suffix}", quality=92)
        files[kind].append(path)

    # Each corner of a video is taken as a camera of its own.
    corners = [np.s_[top : top + 216, left : left + 384] for top in (0, 144) for left in (0, 256)]
    clips = [
        [frame[corner] for frame in film[start : start + CLIP_FRAMES]]
        for film in films
        for start in range(0, len(film) - CLIP_FRAMES, CLIP_FRAMES)
        for corner in corners
    ]
    chosen = random.permutation(len(clips))[: count // 20]
    files["clips"] = [write_clip(folder / f"clip-{number}.mp4", clips[number]) for number in chosen]
    for number in range(count // 10):
        saved("pages", form(number), ".png")
    for number in range(count // 50):
        saved("forms", form(number, lines=0), ".png")
    for number in range(count // 100):
        saved("blanks", Image.new("RGB", (300 + number, 200), ("white", "black")[number % 2]), ".jpg")
    for _ in range(count - sum(map(len, files.values()))):
        film, width = films[random.integers(len(films))], random.integers(200, 480)
        height = random.integers(150, 330)
        top, left = random.integers(360 - height), random.integers(640 - width)
        saved(
            "photos", Image.fromarray(film[random.integers(len(film))][top : top + height, left : left + width]), ".jpg"
        )
    return files


def planted_rows(folder, videos, count):
    """A fifth of the originals is held out, and half of those have a copy among the training rows."""
    rows = []
    for kind, paths in write_originals(folder, videos, round(count / 1.1)).items():
        row = video_row if kind == "clips" else image_row
        for number, path in enumerate(paths):
            rows.append(row(path, id=f"{kind} other {number}", split="train" if number % 5 else "test"))
            if number % 10 == 0 and kind != "blanks":
                stem = folder / f"copy-of-{kind}-{number}"
                copy = (
                    write_clip_copy(path, stem, number)
                    if kind == "clips"
                    else write_picture_copy(Image.open(path), stem, number)
                )
                rows.append(row(copy, id=f"{kind} copy {number}", split="train"))
    return rows


def show_accuracy(rows, out):
    kept, table = set(mmprep.PackedDataset(out).samples["id"].to_pylist()), []
    trained = [row["id"] for row in rows if row["split"] == "train"]
    for kind in ("photos", "pages", "forms", "clips", "blanks", ""):
        groups = ([name for name in trained if name.startswith(kind) and role in name] for role in ("copy", "other"))
        table.append((kind or "All", *(f"{len(set(own) - kept):,} of {len(own):,}" for own in groups)))
    show(f"Near copies among {len(rows):,} files", ("", "Copies found", "Others left out"), table)


def show_scaling():
    """A tenth of the hashes is held out, and each of those has a copy that differs in 12 bits."""
    random, table = np.random.default_rng(0), []
    for count in (10_000, 100_000, 1_000_000):
        known, asked = (random.integers(256, size=(size, 32), dtype=np.uint8) for size in (count // 10, count))
        flips = np.packbits(random.permuted(np.tile(np.arange(256) < 12, (len(known), 1)), axis=1), axis=1)
        asked[: len(known)], found = known ^ flips, []
        cost = timed(lambda: found.append(nearest(asked, known, most_bits=MOST_DIFFERENT_BITS, count=3)))  # noqa: B023
        table.append(
            (f"{count:,}", 1e6 * cost.cpu / count, 100 * (found[0].asked == found[0].known).sum() / len(known))
        )
    show("The search by hash", ("Items", "CPU µs for each", "Percent found"), table)


def run(bench):
    (folder := bench.scratch / "copies").mkdir()
    rows = planted_rows(folder, bench.videos, bench.count or 10_000)
    manifest = write_rows(bench.scratch / "copies.jsonl", rows)
    bench.command(manifest, workers=2)
    show_accuracy(rows, bench.out)

    table = []
    large = []
    for number in range(300):
        scene(480, 270, number).resize((1920, 1080)).save(path := folder / f"large-{number}.jpg", quality=90)
        large.append(image_row(path, split="train" if number % 10 else "test"))
    videos = [video_row(path, split="train" if number else "test") for number, path in enumerate(bench.videos)]
    for title, own in (("All those files", rows), ("300 JPEGs of 1080p", large), ("The videos", videos)):
        write_rows(manifest, own)
        builds = (
            partial(bench.command, manifest, "--set", f"split.near_copies={how}", workers=2) for how in ("keep", "drop")
        )
        plain, searching = bench.medians(*builds)
        table.append((title, plain.cpu, searching.cpu, searching.cpu / plain.cpu))
    show("A build, in CPU seconds", ("", "Without the search", "With it", "Ratio"), table)
    show_scaling()
