"""A real S3-protocol server gives wrong bytes, a cache's disk is full, and a build stalls past its lease."""

import json
import pickle
import resource
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

import mmprep
from mmprep.dataset import lease, shard_reader
from mmprep.dataset.reader import open_folder
from mmprep.dataset.remote import RemoteFolder
from mmprep.errors import DatasetError, FolderBusy
from tests.dataset.test_requests import assert_same, built_and_copied
from tests.release.stored import STORED
from tests.support.building import run, run_json, samples_by_id
from tests.support.marks import holders, marked_picture
from tests.support.rows import chat, image_row, write_rows
from tests.support.s3 import s3_server


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as proxy:
        yield proxy


@pytest.fixture
def server(running_server, monkeypatch):
    monkeypatch.setattr(shard_reader, "_RETRY_SECONDS", (0, 0, 0))
    running_server.tamper, running_server.ignores_ranges = lambda _, data: data, False
    running_server.log.clear()
    return running_server


@pytest.fixture(scope="module")
def stored(running_server, make_builder):
    return built_and_copied(make_builder(), running_server, "stored", seq_len=200)


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize("subfolder", ["media", "packs", "index"])
@pytest.mark.parametrize("change", [flipped, lambda data: data[: len(data) // 2]], ids=["flipped", "short"])
def test_wrong_bytes_are_asked_for_again_and_never_used_or_cached(change, subfolder, stored, server, tmp_path):
    (local, url), faults = stored, iter([True])

    def is_hit(path, data):
        return f"/{subfolder}/" in path and len(data) != 1024  # A shard's first bytes need not be in any pack.

    server.tamper = lambda path, data: change(data) if is_hit(path, data) and next(faults, False) else data
    assert_same(mmprep.PackedDataset(url, cache_dir=tmp_path / "once")[0], local[0])
    assert not list(faults)

    server.tamper = lambda path, data: change(data) if is_hit(path, data) else data
    with pytest.raises(DatasetError, match=rf"{subfolder}/.*checksum"):
        mmprep.PackedDataset(url, cache_dir=tmp_path / "always")[0]
    server.tamper = lambda _, data: data
    assert_same(mmprep.PackedDataset(url, cache_dir=tmp_path / "always")[0], local[0])


def test_a_damaged_copy_in_the_cache_is_fetched_again(stored, server, tmp_path):
    local, url = stored
    (remote := mmprep.PackedDataset(url, cache_dir=tmp_path))[0]
    ranges = [path for path in tmp_path.glob("copies/??/*") if not path.read_bytes().startswith(b"ARROW")]
    for path in ranges:
        path.write_bytes(flipped(path.read_bytes()))
    assert len(ranges) > 1
    assert_same(remote[0], local[0])


def test_the_pixels_of_an_earlier_format_are_checked_too(server, tmp_path):
    server.storage.put(str(folder := STORED / "datasets/qwen3_vl-chunks"), "data/first", recursive=True)
    assert samples_by_id("s3://data/first") == samples_by_id(folder)
    server.tamper = lambda path, data: flipped(data) if "/media/" in path else data
    with pytest.raises(DatasetError, match="checksum"):
        list(mmprep.PackedDataset("s3://data/first", cache_dir=tmp_path))


def test_a_server_that_ignores_ranges(stored, server, tmp_path):
    (local, url), server.ignores_ranges = stored, True
    assert_same(mmprep.PackedDataset(url, cache_dir=tmp_path)[1], local[1])


@pytest.mark.slow
def test_a_cache_whose_disk_is_full_only_costs_time(stored, server, tmp_path):
    local, url = stored
    code = f"import mmprep; print(mmprep.PackedDataset({url!r}, cache_dir={str(tmp_path)!r})[0]['input_ids'].tolist())"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    )
    assert json.loads(printed) == local[0]["input_ids"].tolist()


def test_a_reader_fetches_only_the_part_that_it_reads(server, make_builder, tmp_path, monkeypatch):
    monkeypatch.setattr("mmprep.pipeline.stages.publish_index.SHARD_TOKENS", 200)
    local, url = built_and_copied(make_builder(), server, "parts", seq_len=200)
    server.log.clear()
    remote = mmprep.PackedDataset(url, cache_dir=tmp_path)
    assert_same(remote[pack := int(next(iter(mmprep.PackSampler(remote))))], local[pack])
    assert len(local.stored.reader.catalog.parts) > 5
    assert len({path for _, path, _ in server.log if "/index/samples-" in path}) == 1


def on_another_machine(url, tmp_path):
    class Elsewhere(RemoteFolder):
        scratch = tmp_path

    return Elsewhere(url, open_folder(url).cache)


def test_a_build_that_has_lost_its_lease_writes_and_deletes_nothing(server, tmp_path, monkeypatch):
    stalled, url = open_folder("s3://data/lease"), "s3://data/lease"
    with ExitStack() as first:
        first.enter_context(stalled.locked())
        stalled.write("work/rows/a", b"ours")
        in_a_worker, other = pickle.loads(pickle.dumps(stalled)), on_another_machine(url, tmp_path)
        with pytest.raises(FolderBusy, match="holds"), other.locked():
            pass
        clock = time.time
        monkeypatch.setattr(lease, "time", type("Later", (), {"time": lambda: clock() + lease.LEASE_SECONDS + 1}))
        with other.locked():
            other.write("work/rows/a", b"theirs")
            before = server.storage.cat(url, recursive=True, on_error="omit")
            for folder in (stalled, in_a_worker):
                for change, *arguments in (("write", "work/rows/a", b""), ("delete", "work/rows/a"), ("commit", b"")):
                    with pytest.raises(FolderBusy, match="stalled"):
                        getattr(folder, change)(*arguments)
            first.close()
            assert server.storage.cat(url, recursive=True, on_error="omit") == before
        assert not other.exists(lease.LEASE_FILE)


def test_a_build_that_stalled_alone_goes_on(server, monkeypatch):
    folder, clock = open_folder("s3://data/alone"), time.time
    with folder.locked():
        monkeypatch.setattr(lease, "time", type("Later", (), {"time": lambda: clock() + 1000}))
        folder.write("work/rows/a", b"ours")
        assert json.loads(folder.read(lease.LEASE_FILE))["until"] > clock() + 1000


def test_of_two_that_take_over_one_lease_only_one_has_it(server, tmp_path):
    folder = open_folder("s3://data/takeover")
    folder.write(lease.LEASE_FILE, json.dumps({"holder": "dead", "until": 0}).encode())
    expired = folder.tag(lease.LEASE_FILE), folder.read(lease.LEASE_FILE)
    late, reads = on_another_machine(folder.location, tmp_path), iter([expired[1]])
    late.tag, late.read = lambda _: expired[0], lambda name: next(reads, None) or folder.read(name)
    with lease.Lease("first").held(folder), pytest.raises(FolderBusy), lease.Lease("second").held(late):
        pass


@pytest.mark.slow
def test_a_rerun_in_a_bucket_fetches_no_work_file_and_still_finds_damage(server, build, tmp_path):
    mark = marked_picture(tmp_path / "a.png", 1)
    rows = [image_row("a.png", id="photo"), *(chat("a", str(number)) for number in range(5))]
    command = ["pack", write_rows(build.manifest, rows), "--out", url := "s3://data/work"]
    fingerprint = run_json(*command, "--model", build.checkpoint("qwen3_vl"))["fingerprint"]
    server.log.clear()
    assert run_json(*command)["packs_written"] == 0
    assert [path for method, path, _ in server.log if method == "GET" and path.endswith(".arrow")] == []

    (part,) = server.storage.glob(f"{url}/index/samples-*")
    server.storage.pipe_file(part, flipped(server.storage.cat_file(part)))
    assert run_json(*command)["fingerprint"] == fingerprint
    run("verify", url)

    list(mmprep.PackedDataset(url))
    assert holders(server.machine, mark)
    run("export", url, "--out", "s3://data/exported")
    assert "if the bucket keeps those" in run("erase", url, "photo", "--yes").stdout
    assert not holders(server.machine, mark)
    assert not any(mark in data for data in server.storage.cat(url, recursive=True, on_error="omit").values())
    assert mmprep.PackedDataset("s3://data/exported").fingerprint == fingerprint
