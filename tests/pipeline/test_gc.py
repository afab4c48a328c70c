import pickle
import time
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import UNSET

import mmprep
from mmprep.dataset.reader import Reader, open_folder
from mmprep.pipeline.gc import collect
from tests.support.building import run, run_json
from tests.support.media import scene
from tests.support.rows import chat, image_row, write_rows


def listing(folder):
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def versions(build, tmp_path):
    """Five versions. The last three use one image of the first's shard."""
    for number in range(8):
        scene(320, 256, number).save(tmp_path / f"{number}.png")
    first = build([image_row(f"{number}.png") for number in range(6)])
    second = build([image_row("6.png")])
    return [first, second, *(build([image_row("0.png"), chat("a", str(number))]) for number in range(3))]


@pytest.mark.slow
def test_gc_keeps_three_versions_compacts_and_disturbs_no_reader(build, versions):
    strangers = [build.out / name for name in ("notes.txt", "media/mine.safetensors", "index/mine.arrow", "work/tmp/x")]
    for path in strangers:
        path.write_text("mine")
    expected, saved = versions[0].media(0)[0].data, pickle.dumps(versions[2])
    assert "5 versions kept" in run("gc", build.out).stdout  # All are young.

    before = listing(build.out)
    planned = run_json("gc", build.out, "--keep-days", 0, "--dry-run")
    assert listing(build.out) == before
    done = run_json("gc", build.out, "--keep-days", 0)
    freed = sum(before.values()) - sum(listing(build.out).values())
    assert (
        done["bytes_freed"] == pytest.approx(freed, abs=99)
        and freed == pytest.approx(planned["bytes_freed"], rel=0.02)
        and freed > 6 * expected.nbytes
    )
    assert (
        done["versions_kept"] == [dataset.fingerprint for dataset in versions[:1:-1]] and done["shards_compacted"] == 1
    )
    assert all(path.read_text() == "mine" for path in strangers)

    for reader in (*versions[2:], pickle.loads(saved), mmprep.PackedDataset(build.out)):
        assert np.array_equal(reader.media(0)[0].data, expected)
    with pytest.raises(mmprep.DatasetError, match="gc"):
        mmprep.PackedDataset(build.out, version=versions[1].fingerprint)
    assert build().fingerprint == versions[-1].fingerprint and build.last.media_decoded == 0


def test_gc_spares_the_media_of_an_unfinished_build(build, versions):
    build.summary([image_row("7.png")], until="decode")
    collect(open_folder(build.out), keep_days=0, dry_run=False)
    assert build.summary(force=True).media_decoded == 0


def test_pack_can_collect_after_publishing(build, versions):
    write_rows(build.manifest, [image_row("0.png"), chat("a", "new")])
    assert len(run_json(*build.command("--gc", "--keep-days", 0))["gc"]["versions_removed"]) == 3


@pytest.mark.parametrize("names_what_it_replaces", [True, False], ids=["today", "release"])
def test_a_versions_age_counts_from_when_it_was_replaced(names_what_it_replaces, build, monkeypatch):
    def publish(text, *, days_ago):
        monkeypatch.setattr(
            "mmprep.pipeline.stages.publish.time", SimpleNamespace(time=lambda: time.time() - days_ago * 86_400)
        )
        return build([chat("a", text)]).fingerprint

    if not names_what_it_replaces:
        monkeypatch.setattr("mmprep.pipeline.stages.publish._replaced", lambda *_: UNSET)
    publish("returns", days_ago=50)
    old = publish("old", days_ago=40)
    returned = publish("returns", days_ago=20)
    if names_what_it_replaces:  # A build dies between its version's file and its commit.
        current = (build.out / "dataset.json").read_bytes()
        publish("never current", days_ago=19)
        (build.out / "dataset.json").write_bytes(current)
    for text in "xyz":
        publish(text, days_ago=1)
    assert collect(open_folder(build.out), keep_days=14, dry_run=False).versions_removed == [old]
    assert returned in collect(open_folder(build.out), keep_days=0.5, dry_run=False).versions_removed


def test_a_compaction_while_a_dataset_is_opened_is_no_damage(build, versions):
    reader = Reader(open_folder(build.out))
    assert collect(open_folder(build.out), keep_days=0, dry_run=False).shards_compacted
    reader.check_sizes()
