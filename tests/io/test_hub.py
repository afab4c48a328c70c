"""Whole builds from a look-alike of the hub, which counts its requests and may limit their rate."""

import os
import time
from collections import Counter

import pytest

from tests.support.archives import picture, write_tar
from tests.support.building import run_json
from tests.support.hub import DATASET, serving_hub
from tests.support.rows import image_row, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tmp_path):
    with serving_hub() as server:
        server.environment = os.environ | {"HF_ENDPOINT": server.url, "XDG_CACHE_HOME": str(tmp_path / "cache")}
        server.environment |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_XET": "1", "TMPDIR": str(tmp_path)}
        (tmp_path / "repository").mkdir()
        yield server


def downloads(hub):
    return Counter(path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path)


def test_each_shard_is_fetched_once_by_two_workers_and_never_again(hub, build, tmp_path):
    for shard in range(2):
        members = [
            (f"{n}.{end}", picture(n + 50 * shard) if end == "png" else b"A caption.")
            for n in range(50)
            for end in ("png", "txt")
        ]
        write_tar(tmp_path / f"repository/{shard}.tar", members)
    hub.commit(tmp_path / "repository")
    build.manifest = f"hf://datasets/{DATASET}"
    summary = run_json(*build.command("--workers", 2), env=hub.environment)
    assert (summary["samples"], downloads(hub)) == (100, {"0.tar": 1, "1.tar": 1}) and len(hub.requests) < 15
    hub.requests.clear()
    run_json(*build.command("--workers", 2, out=tmp_path / "second"), env=hub.environment)
    assert not downloads(hub)


@pytest.mark.parametrize("refusals", [1, 7], ids=["the client waits", "the client gives up"])
def test_a_rate_limit_makes_the_build_wait_and_rejects_no_row(refusals, hub, build, tmp_path):
    for number in range(6):
        (tmp_path / f"repository/{number}.png").write_bytes(picture(number))
    hub.commit(tmp_path / "repository")
    write_rows(build.manifest, [image_row(f"{number}.png") for number in range(6)])
    waits = iter([5] if refusals == 1 else [0] * refusals)
    hub.limit = lambda path: next(waits, None) if path.endswith("/3.png") else None
    flags, began = ("--media-root", f"hf://datasets/{DATASET}", "--set", "decode.timeout_seconds=3"), time.monotonic()
    summary = run_json(*build.command(*flags), env=hub.environment)
    assert (summary["samples"], summary["rejected"]) == (6, 0) and time.monotonic() - began > 5
    assert downloads(hub) == {f"{number}.png": 1 + refusals * (number == 3) for number in range(6)}
    assert len(hub.requests) < 6 + refusals + 10
