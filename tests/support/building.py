"""Running builds: in this process with workers that are kept between tests, or as a user would."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import mmprep
from mmprep.common.arrays import side_by_side
from mmprep.common.reporter import Reporter
from mmprep.dataset.index import MEDIA, tensors_in
from mmprep.dataset.reader import Reader, open_folder
from mmprep.erase.erasing import Eraser
from mmprep.executors.local import LocalExecutor
from mmprep.pipeline.options import BuildOptions
from mmprep.pipeline.run import run_build
from tests.support.rows import write_rows

COMMAND = [str(Path(sys.executable).with_name("mmprep"))]


def run(*arguments, code=0, **options):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert code is None or done.returncode == code, done.stderr
    return done


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


class KeptWorkers(LocalExecutor):
    def for_encoders(self, device):
        workers = super().for_encoders(device)
        workers.threads = 1  # Other tests have the other cores.
        return workers

    def close(self):
        executors = (self, *self._for_encoders.values())
        if any(worker.job for executor in executors for worker in executor._running):
            super().close()


class Builder:
    """Builds `rows` in one test's folder. Recipe keys are keywords, with `__` for the dot."""

    def __init__(self, folder, checkpoint, executor):
        self.folder, self.checkpoint, self.executor = folder, checkpoint, executor
        self.manifest, self.out = folder / "train.jsonl", folder / "shards"

    def summary(self, rows=None, model="qwen3_vl", *, out=None, manifests=None, **settings):
        if rows is not None:
            write_rows(self.manifest, rows)
        out = Path(out or self.out)
        options = {name: settings.pop(name) for name in BuildOptions.__annotations__ if name in settings}
        options = BuildOptions(
            manifests=tuple(map(str, manifests or [self.manifest])),
            out=str(out),
            model=model and self.checkpoint(model),
            assignments=tuple(f"{key.replace('__', '.')}={json.dumps(value)}" for key, value in settings.items()),
            **{"max_rejects": 1.0} | options,
        )
        self.last = run_build(options, self.executor, Reporter())
        return self.last

    def __call__(self, rows=None, model="qwen3_vl", **settings):
        summary = self.summary(rows, model, **{"force": True} | settings)
        assert summary.published, summary
        return mmprep.PackedDataset(summary.out)

    def table(self, title):
        """Return "samples/<split>", or "media" with one row for each item, beside the columns of its tensor."""
        reader = Reader(open_folder(self.out))
        if title != "media":
            return reader.samples(title.removeprefix("samples/")).table
        items = reader.distinct_items(MEDIA.names)
        return side_by_side(items, tensors_in(items))

    def command(self, *more, model="qwen3_vl", out=None, stage="pack"):
        """Return the command line for this manifest."""
        arguments = (stage, self.manifest, "--out", out or self.out, "--model", self.checkpoint(model), *more)
        return list(map(str, arguments))


def files_of(out):
    """Return the description of each file of a dataset's current version."""
    return Reader(open_folder(out)).catalog.files


def erase(out, *names):
    with (folder := open_folder(out)).locked():
        return Eraser(folder, list(map(str, names))).run(lambda _: None)


def samples_by_id(out, *, extras=True, **options):
    """Return all that the loader gives for each sample. With no `extras`, an id is only a sample's place."""
    found = {}
    for split in ("train", "validation"):
        dataset = mmprep.PackedDataset(out, split=split, **options)
        for number, row in enumerate(dataset.samples.select(["id"]).to_pylist()):
            name = row["id"] if extras else number
            tensors = {key: _digest(value) for key, value in dataset.sample(number).items()}
            own = dataset.extras(number) if extras else None, dataset.stored.details(number)
            found.setdefault(name, []).append((split, tensors, own))
    return found


def _digest(value):
    if isinstance(value, dict):
        return {key: _digest(each) for key, each in value.items()}
    return hashlib.sha1(value.contiguous().numpy()).hexdigest() if hasattr(value, "numpy") else repr(value)
