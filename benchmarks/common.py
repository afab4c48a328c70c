"""Inputs, timing and tables."""

import compileall
import csv
import json
import logging
import os
import resource
import shutil
import subprocess
import time
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import psutil
from huggingface_hub import constants
from rich.console import Console
from rich.table import Table

import mmprep
from mmprep.common.reporter import Reporter
from mmprep.executors.base import Job
from mmprep.executors.local import LocalExecutor
from mmprep.pipeline.options import BuildOptions
from mmprep.pipeline.run import run_build
from tests.support.building import COMMAND
from tests.support.media import write_video
from tests.support.rows import chat, write_rows

# 2 frames a second, at most 128 frames, at most 131,072 pixels a frame; the total never binds.
VIDEO = {"fps": 2, "max_frames": 128, "min_pixels": 4096, "max_pixels": 131_072, "total_pixels": 2**27}
SETTINGS = {f"video.{key}": value for key, value in VIDEO.items()}
_WORKER_MODULES = (
    *(f"mmprep.pipeline.stages.{name}" for name in ("read", "probe", "plan", "decode", "tokenize")),
    "mmprep.pipeline.warm_up",
    "mmprep.media.decode",
    "mmprep.text.compiling",
)


@dataclass(frozen=True)
class Cost:
    cpu: float
    wall: float
    worker_peak_bytes: int = 0


def timed(action):
    cpu, wall = time.process_time(), time.perf_counter()
    action()
    return Cost(time.process_time() - cpu, time.perf_counter() - wall)


def _cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def show(title, columns, rows):
    table = Table(*columns, title=title, title_justify="left")
    for row in rows:
        table.add_row(*(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    Console(width=110).print(table)


def qwen_vl_utils():
    os.environ["FORCE_QWENVL_VIDEO_READER"] = "decord"
    import decord  # noqa: F401  Imported here so that it is not timed.
    from qwen_vl_utils import vision_process

    vision_process.logger.setLevel(logging.ERROR)
    return vision_process


class _MeteredWorkers(LocalExecutor):
    """Workers whose imports are over before the clock starts, as the peers' are."""

    def __init__(self, workers, preload=()):
        super().__init__(workers, preload=[*_WORKER_MODULES, *preload])
        self.start(workers)
        while not all(worker.ready for worker in self._running):
            list(self.run([Job(time.sleep, (0.05,))] * workers))
        self._before, self.cpu, self.peak = self._cpu(), None, 0

    def _cpu(self):
        return sum(sum(psutil.Process(worker.process.pid).cpu_times()[:2]) for worker in self._running)

    def close(self):
        if self.cpu is None:
            self.cpu = self._cpu() - self._before
            self.peak = max(peak_bytes(worker.process.pid) for worker in self._running)
        super().close()


def peak_bytes(pid):
    status = Path(f"/proc/{pid}/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM")), 0)


@dataclass
class Bench:
    scratch: Path
    video_folder: Path | None
    repeats: int
    count: int | None = None
    checkpoint: str | None = None

    def __post_init__(self):
        """Where Python may not write bytecode, each process would compile the package again."""
        compileall.compile_dir(Path(mmprep.__file__).parent, quiet=1)

    @cached_property
    def model(self):
        """The checkpoint that was asked for, or a stand-in with Qwen3-VL's preprocessing settings."""
        if self.checkpoint:
            return self.checkpoint
        from tests.support.checkpoints import make_qwen

        make_qwen("qwen3_vl", self.scratch / "model")
        return str(self.scratch / "model")

    @cached_property
    def videos(self):
        folder = self.video_folder
        if folder is None:
            sizes = [(1280, 720)] * 4 + [(768, 432)] * 2
            options = {"preset": "fast", "g": "60"}
            return [
                str(write_video(self.scratch / f"{n}.mp4", 240, size, fps=30, seed=n, options=options))
                for n, size in enumerate(sizes)
            ]
        if (folder / "FILES.tsv").exists():  # A list of the folder's files may mark the clips to use.
            with open(folder / "FILES.tsv") as file:
                rows = csv.DictReader(file, delimiter="\t")
                return [str(folder.absolute() / row["path"]) for row in rows if row["benchmark"] == "yes"]
        suffixes = (".mp4", ".mkv", ".mov", ".webm", ".avi")
        return sorted(str(path.absolute()) for path in folder.rglob("*") if path.suffix.lower() in suffixes)

    def medians(self, *measures):
        """Run the measures in turn, several times, so that drift hits all alike. Return each one's median."""
        runs = [[measure() for measure in measures] for _ in range(self.repeats)]
        return [Cost(*map(median, zip(*map(astuple, costs), strict=True))) for costs in zip(*runs, strict=True)]

    def build(
        self,
        rows,
        settings,
        *,
        workers=1,
        until="decode",
        model=True,
        manifests=None,
        preload=(),
        after_trial=False,
        **options,
    ):
        """Build from nothing, and return the cost to the driver and the workers together.

        `after_trial` leaves out the processor family's trial, which a dataset pays for once, whatever its size.
        """
        shutil.rmtree(self.out, ignore_errors=True)
        os.sync()  # Otherwise the build's own syncs wait for what was written before it.
        options = BuildOptions(
            manifests=manifests or (str(write_rows(self.scratch / "manifest.jsonl", rows)),),
            out=str(self.out),
            until=until,
            model=self.model if model is True else model or None,
            assignments=tuple(f"{key}={json.dumps(value)}" for key, value in settings.items()),
            **options,
        )
        if after_trial:
            text = str(write_rows(self.scratch / "text.jsonl", [chat("A question?", "An answer.")]))
            run_build(replace(options, manifests=(text,), until="decode"), LocalExecutor(1), Reporter())
        executor = _MeteredWorkers(workers, preload)
        own = timed(lambda: setattr(self, "summary", run_build(options, executor, Reporter())))
        assert not self.summary.rejected, self.summary.examples
        return Cost(own.cpu + executor.cpu, own.wall, executor.peak)

    def command(self, manifest, *flags, workers=1, stage="pack"):
        """Run the command on a new folder, as a user would, and return the cost to all of its processes."""
        shutil.rmtree(self.out, ignore_errors=True)
        os.sync()
        arguments = [stage, manifest, "--out", self.out, "--model", self.model, "--workers", str(workers), *flags]
        environment = os.environ | {"XDG_CACHE_HOME": str(self.user_cache), "HF_HOME": constants.HF_HOME}
        cpu, wall = _cpu_of_children(), time.perf_counter()
        printed = subprocess.check_output([*COMMAND, *arguments, "--quiet", "--json"], env=environment)
        cost = Cost(_cpu_of_children() - cpu, time.perf_counter() - wall)
        self.summary = SimpleNamespace(**json.loads(printed))
        return cost

    @property
    def user_cache(self):
        return self.scratch / "cache"

    @property
    def out(self):
        return self.scratch / "shards"
