"""Every multimodal model type of the installed transformers is built, and held to its own processor and model.

    python -m benchmarks.model_sweep [TYPE ...] [--results FILE] [--real FOLDER]

Results are added to the file as they come. Without types, those that it lacks are run, so a sweep can be resumed.
The exit code is 1 if any type ends as WRONG or TRACEBACK.
"""

import argparse
import gc
import json
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, BinaryIO
from unittest.mock import patch

import torch
import transformers
from transformers import AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

import mmprep
from mmprep.common.reporter import Reporter
from mmprep.errors import MmprepError
from mmprep.executors.base import Executor, Job, Worker
from mmprep.executors.worker import outcome
from mmprep.pipeline import tokenizer_setup
from mmprep.pipeline.options import BuildOptions
from mmprep.pipeline.run import run_build
from mmprep.text import export_script
from mmprep.verify.reference import Comparison
from tests.support import default_checkpoints, media, processor_checkpoints
from tests.support.rows import chat, write_rows

TYPES = sorted({*MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES, "audioflamingo3", "musicflamingo"})
Result = dict[str, Any]
_MEMORY_BYTES = 8 << 30
_FAULTS = ("WRONG", "TRACEBACK")
_ROWS = [
    ("text", chat("Say something.", "Something.")),
    ("image", chat("<image>What is this?", "A picture.", "Sure?", "Yes.", images=["wide.png"])),
    ("images", chat("<image>Is this the same as <image>?", "No.", images=["tall.png", "wide.png"])),
    ("video", chat("<video>What happens?", "Things move.", videos=["clip.mp4"])),
    ("audio", chat("<audio>What is this?", "A tone.", audios=["short.wav"])),
    ("audio", chat("Listen: <audio>", "A longer tone.", audios=["long.wav"])),
]


class _InlineWorker(Worker):
    answer: tuple[Any, Exception | None] = (None, None)

    def send(self, job: Job) -> None:
        self.answer = outcome(job.function, job.arguments)

    def receive(self) -> tuple[Any, Exception | None]:
        return self.answer

    def stop(self) -> None:
        pass


class _InlineExecutor(Executor[_InlineWorker]):
    """Jobs run in this process, since a new worker would take longer to import transformers than to do them."""

    is_distributed = False

    def _new_worker(self) -> _InlineWorker:
        return _InlineWorker()

    def _wait(self, seconds: float) -> list[_InlineWorker]:
        return self._running

    def on_every_node(self, function: Any, *arguments: Any) -> dict[str, Any]:
        return {}


class _InlineExport:
    """This stands for the process that saves a build's tokenizer, and runs its script here for the same reason."""

    def __init__(self, module: str, folder: str, result: str, parent: str, stderr: BinaryIO) -> None:
        self._code = 0
        try:
            Path(result).write_text(json.dumps(export_script.describe(AutoTokenizer.from_pretrained(folder))))
        except Exception as error:
            stderr.write(repr(error).encode())
            stderr.flush()
            self._code = 1

    def wait(self) -> int:
        return self._code

    def kill(self) -> None:
        pass


def _write_manifest(folder: Path) -> Path:
    media.scene(200, 120).save(folder / "wide.png")
    media.scene(90, 150, seed=1).save(folder / "tall.png")
    media.write_video(folder / "clip.mp4", frames=40)
    media.write_sound(folder / "short.wav", media.chirp(1.3, 16_000))
    media.write_sound(folder / "long.wav", media.chirp(2.9, 16_000))
    return write_rows(folder / "train.jsonl", [row for _, row in _ROWS])


def _make_checkpoint(model_type: str, folder: Path, real: str | None) -> str:
    is_at_hand = real is not None or model_type not in processor_checkpoints.REAL
    if model_type in processor_checkpoints.NAMES and is_at_hand:
        return processor_checkpoints.make(model_type, folder, real)
    return default_checkpoints.make(model_type, folder)


def _try_type(model_type: str, manifest: Path, folder: Path, real: str | None) -> Result:
    try:
        checkpoint = _make_checkpoint(model_type, folder / "checkpoint", real)
    except Exception as error:
        return {"outcome": "not built", "why": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}
    out = str(folder / "shards")
    options = BuildOptions(manifests=(str(manifest),), out=out, model=checkpoint, seq_len=32_768, max_rejects=1.0)
    try:
        with patch.object(tokenizer_setup, "start_module", _InlineExport):
            run_build(options, _InlineExecutor(1), Reporter())
    except MmprepError as error:
        return {"outcome": "refused", "why": str(error).replace(checkpoint, model_type)}
    return _judged(out)


def _judged(out: str) -> Result:
    """Return how a finished build compares with the processor. One with only text left counts as refused."""
    dataset = mmprep.PackedDataset(out)
    family = dataset.stored.family
    findings = list(Comparison(out, model=None, recipe_template=False).check(len(_ROWS)))
    lines = sorted(dataset.samples["line"].to_pylist())
    result = {
        "outcome": "packed" if dataset.stored.layout.kind == "packed" else "padded",
        "why": getattr(family, "why_padded", None) or "",
        "family": type(family).__name__,
        "media": list(dict.fromkeys(_ROWS[line - 1][0] for line in lines)),
        "rejected": {_ROWS[row["line"] - 1][0]: row["message"] for row in dataset.rejects.to_pylist()},
        "unchecked": sorted({each for finding in findings for each in finding.unchecked}),
    }
    if faults := [finding for finding in findings if finding.verdict in ("differs", "skipped")]:
        return result | {"outcome": "WRONG", "why": f"{faults[0].place.rpartition('/')[2]} {faults[0].detail}"}
    if result["outcome"] == "packed":
        is_shown = any("pack logits under flash attention" in finding.checked for finding in findings)
        with_boundaries = "" if "cu_seq_lens_q" in dataset[0] else ", with no boundaries in the batch"
        result["why"] = f"exact under flash attention{with_boundaries}" if is_shown else "it runs no flash attention"
    if result["media"] == ["text"]:
        return result | {"outcome": "refused", "why": "every row with media is rejected"}
    return result


def _child(model_type: str, manifest: Path, folder: Path, real: str | None, seconds: int) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 2)
    try:
        result = _try_type(model_type, manifest, folder, real)
    except Exception as error:
        why = str(error).strip().rpartition("\n")[2]
        result = {"outcome": "TRACEBACK", "why": f"{type(error).__name__}: {why}", "trace": traceback.format_exc()}
    (folder / "result.json").write_text(json.dumps(result))


def _run(model_type: str, manifest: Path, real: str | None, seconds: int) -> Result:
    """Try one type in a forked process, which has this one's imports and limits of its own."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        child = multiprocessing.get_context("fork").Process(
            target=_child, args=(model_type, manifest, folder, real, seconds)
        )
        child.start()
        child.join()
        if child.exitcode == 0:
            result = json.loads((folder / "result.json").read_bytes())
        elif child.exitcode in (-signal.SIGKILL, -signal.SIGXCPU):
            result = {"outcome": "unfinished", "why": f"it was stopped at {seconds} s of CPU time, or for memory"}
        else:
            result = {"outcome": "TRACEBACK", "why": f"its process ended with the code {child.exitcode}"}
    return {"type": model_type, **result, "seconds": round(time.monotonic() - start, 1)}


def _warm_up(manifest: Path, real: str | None) -> None:
    """Import here what each child would import again."""
    with tempfile.TemporaryDirectory() as name:
        _try_type("llava", manifest, Path(name), real)
    gc.freeze()  # Or each child's collector would copy the whole heap.


def _read(path: Path) -> dict[str, Result]:
    """Return the last result of each type."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {result["type"]: result for result in map(json.loads, lines)}


def table(results: dict[str, Result]) -> str:
    groups = defaultdict(list)
    for name, result in sorted(results.items()):
        why = result["why"][:160].replace("|", "\\|").replace("\n", " ")
        groups[result["outcome"], ", ".join(result.get("media", [])), why].append(f"`{name}`")
    lines = ["| Outcome | Rows kept | Why | Types |", "| --- | --- | --- | --- |"]
    lines += [f"| {' | '.join(key)} | {', '.join(names)} |" for key, names in sorted(groups.items())]
    counts = Counter(result["outcome"] for result in results.values())
    totals = ", ".join(f"{count} {name}" for name, count in counts.most_common())
    return "\n".join([*lines, "", f"transformers {transformers.__version__}: {totals}"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="run these, also if they have a result")
    parser.add_argument("--results", type=Path, default=Path("sweep-results.jsonl"))
    parser.add_argument("--real", metavar="FOLDER", help="has real settings in gemma-4, glm-4.1v and minicpm-v-4.6")
    parser.add_argument("--seconds", type=int, default=300, help="the CPU time that one type may take")
    arguments = parser.parse_args()
    if unknown := set(arguments.types) - set(TYPES):
        parser.error(f"transformers has no multimodal model type {min(unknown)}")
    done = _read(arguments.results)
    wanted = arguments.types or [name for name in TYPES if name not in done]
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Threads do not survive a fork.
    with tempfile.TemporaryDirectory() as name:
        manifest = _write_manifest(Path(name))
        if len(wanted) > 1:
            _warm_up(manifest, arguments.real)
        for model_type in wanted:
            result = _run(model_type, manifest, arguments.real, arguments.seconds)
            with arguments.results.open("a") as file:
                print(json.dumps(result), file=file)
            print(f"{model_type}: {result['outcome']} ({result['seconds']} s) {result['why']}", file=sys.stderr)
    results = _read(arguments.results)
    print(table(results))
    return any(result["outcome"] in _FAULTS for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
