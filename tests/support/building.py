"""Running builds: in this process with workers that are kept between tests, or as a user would."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa

import mmprep
from mmprep.common.reporter import Reporter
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
    def close(self):
        if any(worker.job for worker in self._running):
            super().close()


class Builder:
    """Builds `rows` in one test's folder. Recipe keys are keywords, with `__` for the dot."""

    def __init__(self, folder, checkpoint, executor, tokenizers):
        self.folder, self.checkpoint, self.executor, self._tokenizers = folder, checkpoint, executor, tokenizers
        self.manifest, self.out = folder / "train.jsonl", folder / "shards"

    def seed_tokenizers(self, out):
        """Give a new folder the tokenizers that earlier tests exported, which saves seconds each time."""
        if not out.exists():
            shutil.copytree(self._tokenizers, out)

    def summary(self, rows=None, model="qwen3_vl", *, out=None, manifests=None, **settings):
        if rows is not None:
            write_rows(self.manifest, rows)
        out = Path(out or self.out)
        self.seed_tokenizers(out)
        options = {name: settings.pop(name) for name in BuildOptions.__annotations__ if name in settings}
        options = BuildOptions(
            manifests=tuple(map(str, manifests or [self.manifest])),
            out=str(out),
            model=model and self.checkpoint(model),
            assignments=tuple(f"{key.replace('__', '.')}={json.dumps(value)}" for key, value in settings.items()),
            **{"max_rejects": 1.0} | options,
        )
        self.last = run_build(options, self.executor, Reporter())
        if (out / "work/layout").exists():
            (self._tokenizers / "work").mkdir(parents=True, exist_ok=True)
            shutil.copy(out / "work/layout", self._tokenizers / "work")
        for name in ("tokenizer", "work/tokenizer"):
            if (out / name).exists():
                shutil.copytree(out / name, self._tokenizers / name, dirs_exist_ok=True)
        return self.last

    def __call__(self, rows=None, model="qwen3_vl", **settings):
        summary = self.summary(rows, model, **{"force": True} | settings)
        assert summary.published, summary
        return mmprep.PackedDataset(summary.out)

    def table(self, title):
        name = json.loads((self.out / "dataset.json").read_text())["tables"][title]
        return pa.ipc.open_file(self.out / name).read_all()

    def command(self, *more, model="qwen3_vl", out=None, stage="pack"):
        """Return the command line for this manifest."""
        self.seed_tokenizers(out or self.out)
        arguments = (stage, self.manifest, "--out", out or self.out, "--model", self.checkpoint(model), *more)
        return list(map(str, arguments))
