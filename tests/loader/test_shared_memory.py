"""A DataLoader's workers hand over large packs though /dev/shm is as small as Docker makes it."""

import shutil
import subprocess
import sys

import pytest

from tests.support.media import scene
from tests.support.rows import image_row

SMALL_SHM = [
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs -o size=64m shm /dev/shm && "$@"',
    "-",
]
READ = """
import sys, torch, mmprep
dataset = mmprep.PackedDataset(sys.argv[1])
batches = list(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1))
assert sum(batch["pixel_values"].nbytes for batch in batches) > 128 << 20
assert all(batch["pixel_values"].equal(dataset[pack]["pixel_values"]) for pack, batch in enumerate(batches))
"""


@pytest.mark.slow
def test_packs_of_49_mb_pass_through_64_mb_of_shared_memory(build, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*SMALL_SHM, "true"], capture_output=True).returncode:
        pytest.skip("this machine cannot give a process a /dev/shm of its own")
    scene(1024, 1024).save(tmp_path / "a.png")
    build([image_row("a.png")] * 6, pack__max_samples=2)
    done = subprocess.run([*SMALL_SHM, sys.executable, "-c", READ, build.out], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
