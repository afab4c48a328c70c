import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.common import Bench

NAMES = (
    "decode",
    "loader",
    "packing",
    "images",
    "text",
    "start_up",
    "long_video",
    "photos",
    "compact",
    "processor",
    "containers",
    "big_parquet",
    "scale",
    "incremental",
    "diff",
    "ten_million",
    "linear",
    "speech",
    "clips",
    "training",
    "trainers",
    "dry_run",
    "cluster",
    "object_storage",
    "rerun",
    "augmenting",
    "near_copies",
    "encoding",
    "scenes",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; the first three by default, or all"
)
parser.add_argument("--videos", type=Path, help="a folder of videos; without it, clips are generated")
parser.add_argument("--model", help="a checkpoint of Qwen3-VL; without it, a stand-in with a smaller vocabulary")
parser.add_argument("--repeats", type=int, default=3, help="the median of this many runs counts")
parser.add_argument("--count", type=int, help="of images or rows in the large benchmarks, for a quick trial")
arguments = parser.parse_args()
names = NAMES if arguments.names == ["all"] else arguments.names or NAMES[:3]
if unknown := set(names) - set(NAMES):
    parser.error(f"there is no benchmark named {unknown.pop()}")

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Peers have one thread, as a worker has.
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
with tempfile.TemporaryDirectory(prefix="mmprep-bench-") as scratch:
    bench = Bench(Path(scratch), arguments.videos, arguments.repeats, arguments.count, arguments.model)
    for name in names:
        import_module(f"benchmarks.{name}").run(bench)
