"""How many requests a build and the loader make of a real S3-protocol server, and what they notice all the same."""

import io
import threading
from concurrent.futures import wait

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import mmprep
from mmprep.errors import DatasetError, RowError
from mmprep.executors.local import LocalExecutor
from mmprep.io import locations, objects
from mmprep.io.content import content_id, open_media
from mmprep.io.copies import LocalCopies
from mmprep.io.search import Search, locate
from mmprep.io.types import MediaSource
from mmprep.loader import read_ahead
from mmprep.pipeline.stages import probe
from tests.pipeline.test_changing_files import around
from tests.support.building import KeptWorkers
from tests.support.media import scene
from tests.support.rows import image_row, reasons, video_row
from tests.support.s3 import s3_server

IMAGES = 40


def png(seed):
    scene(256, 256, seed).save(data := io.BytesIO(), "PNG", compress_level=0)  # So all are of one size.
    return data.getvalue()


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as proxy:
        proxy.storage.pipe({f"data/images/{number}.png": png(number) for number in range(IMAGES)})
        yield proxy


@pytest.fixture
def server(running_server):
    running_server.fault = lambda *_: None
    running_server.log.clear()
    return running_server


@pytest.fixture(scope="module")
def workers(running_server):
    """These start after the server, so their environment points to it."""
    yield (executor := KeptWorkers(2))
    LocalExecutor.close(executor)


@pytest.fixture
def build(build, workers):
    build.executor = workers
    return build


def drained(server, part=""):
    """Return the methods of the requests since the last call, where a listing is "LIST"."""
    methods = ["LIST" if "list-type" in path else method for method, path, _ in server.log if part in path]
    server.log.clear()
    return methods


ROWS = [image_row(f"{number}.png") for number in range(IMAGES)]
IN_BUCKET = {"media_roots": ("s3://data/images",)}


@pytest.mark.slow
def test_a_build_fetches_each_image_once_and_a_rerun_lists(server, build, tmp_path):
    first = build(ROWS, **IN_BUCKET)
    assert drained(server, ".png").count("GET") == IMAGES
    assert not list(build.out.glob("work/tmp/*"))
    build(**IN_BUCKET)
    assert build.last.files_probed == 0 and len(server.log) < 8 and "GET" not in drained(server)

    # Asking for each object gives the stamps that the listing gave, so nothing is read again.
    server.fault = lambda _, path: 403 if "list-type" in path and "start-after" in path else None
    assert build(**IN_BUCKET).fingerprint == first.fingerprint
    assert [method for method in drained(server, ".png") if method != "LIST"] == ["HEAD"] * IMAGES

    server.fault = lambda *_: None
    server.storage.pipe_file("data/images/7.png", png(99))
    try:
        assert np.array_equal(build(**IN_BUCKET).media(7)[0].data[0], scene(256, 256, 99))
    finally:
        server.storage.pipe_file("data/images/7.png", png(7))
    assert drained(server, ".png").count("GET") == build.last.media_decoded == 1

    for number in range(IMAGES):
        (tmp_path / f"{number}.png").write_bytes(png(number))
    local = build(out=tmp_path / "local")
    assert all(np.array_equal(local.media(n)[0].data, first.media(n)[0].data) for n in range(IMAGES))


@pytest.mark.slow
def test_a_folder_of_frames_is_fetched_once(server, build):
    server.storage.pipe({f"data/frames/{number}.png": png(number) for number in range(4)})
    server.log.clear()
    assert reasons(build([video_row("s3://data/frames")])) == {}
    assert drained(server, ".png") == ["GET"] * 4


@pytest.mark.slow
@pytest.mark.parametrize("step", ["_identify_files", "run_passes"])
def test_a_replaced_object_never_lends_its_pixels_to_the_old_one(step, server, build, monkeypatch):
    server.storage.pipe_file(url := f"s3://data/{step}.png", png(1))

    def replace():
        server.storage.pipe_file(url, png(2))
        for path in build.out.glob("work/tmp/copies/??/*"):  # Another machine would have no copy.
            path.unlink()

    around(monkeypatch, step, replace)
    assert reasons(build([image_row(url), image_row("s3://data/images/3.png")])) == {1: "media_changed"}
    server.storage.pipe_file(url, png(1))
    assert np.array_equal(build().media(0)[0].data[0], scene(256, 256, 1))


def located(url, folder, max_bytes=1 << 30):
    return locate(MediaSource("image", url), Search(copies=LocalCopies(bytes(folder), max_bytes)))[0]


def test_copies_stop_at_their_limit_and_the_latest_stay(server, tmp_path):
    limit = 6 * len(png(0))
    files = [located(f"s3://data/images/{number}.png", tmp_path, limit) for number in range(12)]
    assert [open_media(file).read() for file in files] == [png(number) for number in range(12)]
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("??/*")) <= limit
    drained(server)
    assert [open_media(files[number]).read() for number in (10, 11, 0)] == [png(10), png(11), png(0)]
    assert drained(server) == ["GET"]


def test_empty_emptied_and_removed_objects(server, tmp_path):
    server.storage.pipe({"data/empty": b"", "data/emptied": b"a", "data/grown": b"a", "data/removed": b"a"})
    empty, *others = [located(f"s3://data/{name}", tmp_path) for name in ("empty", "emptied", "grown", "removed")]
    server.storage.pipe({"data/emptied": b"", "data/grown": b"ab"})
    server.storage.rm_file("data/removed")
    assert open_media(empty).read() == b""
    for file in others:
        with pytest.raises(RowError, match="changed while"):
            content_id(file)


def test_a_listing_describes_objects_as_their_heads_do(server):
    names = [f"s3://data/odd/{name}" for name in ("a b", "a+b", "a%20b", "é", "日本", "a&b", "a/b", *"cdefg")]
    server.storage.pipe({name: name.encode() for name in names})
    (group,) = objects.listable_groups({*names, "s3://data/odd/gone", "s3://other/a"}, 100)
    assert objects.describe_by_listing(group) == {name: locations.describe_object(name) for name in names}


def test_a_listing_that_spells_marks_otherwise_is_not_used(server, monkeypatch):
    describe = locations.describe_object
    monkeypatch.setattr(locations, "describe_object", lambda url: (describe(url)[0], describe(url)[1].strip('"')))
    assert objects.describe_by_listing(sorted(f"s3://data/images/{number}.png" for number in range(IMAGES))) == {}


def test_a_prefix_is_listed_only_where_the_wanted_objects_are_dense(server, monkeypatch):
    names = sorted(f"s3://data/images/{number}.png" for number in range(IMAGES))
    assert not list(objects.listable_groups(set(names[:11]), probe._LISTED_TOGETHER))
    monkeypatch.setattr(objects, "_PAGE_KEYS", 12)
    assert len(objects.describe_by_listing(names[:1] + names[14:])) >= 24 and drained(server).count("LIST") == 3
    monkeypatch.setattr(objects, "_PAGE_KEYS", 2)
    assert len(objects.describe_by_listing(names[::2])) < 5 and drained(server).count("LIST") == 2


def built_and_copied(builder, server, name, seq_len):
    """Return a local dataset, and the URL of its copy."""
    for number in range(IMAGES):
        (builder.folder / f"{number}.png").write_bytes(png(number))
    local = builder(ROWS, seq_len=seq_len)
    for path in builder.out.rglob("*"):
        if path.is_file() and not path.is_relative_to(builder.out / "work"):
            server.storage.put_file(path, f"data/{name}/{path.relative_to(builder.out)}")
    return local, f"s3://data/{name}"


@pytest.fixture(scope="module")
def stored(running_server, make_builder):
    local, url = built_and_copied(make_builder(), running_server, "stored", seq_len=200)
    assert len(local) >= 5
    return local, url


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(*map(torch.as_tensor, (ours[key], value))) for key, value in theirs.items())


def finish_reading_ahead(dataset):
    wait(dataset.stored._read_ahead._begun.values())


@pytest.mark.slow
def test_a_cold_pack_takes_few_requests_at_the_same_time(build, server, tmp_path):
    local, url = built_and_copied(build, server, "one-pack", seq_len=8192)
    remote = mmprep.PackedDataset(url, cache_dir=tmp_path / "cache")
    tokens_asked, media_asked = threading.Event(), threading.Event()

    def meet(_, path):
        """Neither kind of shard answers before the other was asked for."""
        if "/index/" in path:
            return None
        own, other = (media_asked, tokens_asked) if "/media/" in path else (tokens_asked, media_asked)
        own.set()
        return None if other.wait(30) else 403

    server.fault = meet
    server.log.clear()
    assert_same(remote[0], local[0])
    shards = len(set(build.table("media")["shard"].to_pylist()))
    assert len(drained(server, "/media/")) <= 4 * shards < IMAGES == len(local.pack_samples(0))
    assert_same(remote[0], local[0])
    assert not server.log


@pytest.mark.parametrize("mixed", [False, True])
def test_the_next_packs_are_fetched_ahead(mixed, stored, server, tmp_path, monkeypatch):
    local, url = stored
    remote = mmprep.PackedDataset(url, cache_dir=tmp_path, cache_bytes=0)
    dataset, offset = (mmprep.MixedDataset([local, remote]), len(local)) if mixed else (remote, 0)
    order = [pack for pack in mmprep.PackSampler(dataset) if pack >= offset]
    dataset[order[0]]
    finish_reading_ahead(remote)
    server.fault = lambda *_: 403
    for pack in order[1:3]:
        assert_same(dataset[pack], local[pack - offset])
    with pytest.raises(PermissionError):  # Only now, though it was met two packs ago.
        dataset[order[3]]
    finish_reading_ahead(remote)
    server.fault = lambda *_: None
    monkeypatch.setattr(read_ahead, "_MAX_BYTES", 1000)
    assert_same(dataset[order[4]], local[order[4] - offset])
    dataset[order[0]]
    assert [begun.result() for begun in remote.stored._read_ahead._begun.values()] == [None, None]


@pytest.mark.slow
def test_forked_workers_read_ahead_and_fetch_nothing_twice(stored, server, tmp_path):
    local, url = stored
    remote = mmprep.PackedDataset(url, cache_dir=tmp_path, cache_bytes=0)
    list(remote)
    server.log.clear()
    list(remote)
    one_pass = len(drained(server))
    sampler = mmprep.PackSampler(remote)
    loader = DataLoader(remote, batch_size=None, sampler=sampler, num_workers=2, timeout=120)
    for ours, pack in zip(loader, mmprep.PackSampler(local), strict=True):
        assert_same(ours, local[pack])
    assert len(drained(server)) == one_pass

    remote[next(iter(sampler))]  # The workers are now forked while packs are on their way.
    for ours, pack in zip(loader, mmprep.PackSampler(local), strict=True):
        assert_same(ours, local[pack])


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:2000], lambda data: bytes(len(data))])
def test_a_damaged_shard_is_named_and_leaves_nothing_in_the_cache(damage, stored, server, tmp_path):
    local, url = stored
    remote = mmprep.PackedDataset(url, cache_dir=tmp_path)
    intact = server.storage.cat(server.storage.glob(f"{url}/media/*.safetensors"))
    server.storage.pipe({path: damage(data) for path, data in intact.items()})
    try:
        with pytest.raises(DatasetError, match="mmprep pack"):
            remote[0]
    finally:
        server.storage.pipe(intact)
    assert_same(remote[0], local[0])
