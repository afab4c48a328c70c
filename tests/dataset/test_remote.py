"""Against a real S3-protocol server, behind a proxy that counts requests and injects faults."""

import os
import pickle
import signal
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import mmprep
from mmprep.dataset.reader import open_folder
from mmprep.dataset.version import load_version
from mmprep.errors import FolderBusy
from mmprep.executors.local import LocalExecutor
from mmprep.io import locations
from tests.support.archives import picture, write_loose, write_tar, write_zip
from tests.support.building import run, run_json
from tests.support.media import scene, write_video
from tests.support.processes import started
from tests.support.rows import chat, image_row, reasons, video_row, write_rows
from tests.support.s3 import SECRET, Proxy, s3_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as proxy:
        yield proxy


@pytest.fixture
def bucket(server, build, tmp_path):
    """A manifest and its media, here and in the bucket. Return the command that builds the bucket's."""
    server.fault = lambda *_: None
    (media := tmp_path / "media").mkdir()
    for number in range(3):
        scene(320, 256, number).save(media / f"{number}.png")
        write_video(media / f"{number}.mp4", 40, (320, 192), seed=number)
    rows = [chat("a", "b"), image_row("media/gone.png")]
    rows += [row for n in range(3) for row in (image_row(f"./media/{n}.png"), video_row(f"media/{n}.mp4"))]
    build.local = build(rows, seq_len=300)
    build.url = f"s3://data/{tmp_path.name}"
    for path in (build.manifest, *media.iterdir()):
        server.storage.put_file(path, f"{build.url}/{path.relative_to(tmp_path)}")
    return [
        "pack",
        f"{build.url}/train.jsonl",
        "--out",
        f"{build.url}/out",
        "--model",
        build.checkpoint("qwen3_vl"),
        "--seq-len",
        300,
    ]


@pytest.mark.slow
def test_everything_in_the_bucket(server, bucket, build, tmp_path):
    done = run(*bucket, "--json")
    assert build.local.fingerprint in done.stdout and SECRET not in done.stderr + done.stdout
    assert not any(
        SECRET.encode() in data
        for data in server.storage.cat(f"{build.url}/out", recursive=True, on_error="omit").values()
    )
    server.log.clear()
    again = run_json(*bucket)
    assert (again["media_decoded"], again["packs_written"]) == (0, 0)
    assert not [path for method, path, _ in server.log if method == "GET" and path.endswith((".mp4", ".png"))]

    options = {"cache_dir": tmp_path / "cache", "cache_bytes": 20_000_000}
    dataset = pickle.loads(pickle.dumps(mmprep.PackedDataset(f"{build.url}/out", **options)))
    dataset[0]  # The workers are forked from a process that has a connection open.
    for ours, theirs in zip(DataLoader(dataset, batch_size=None, num_workers=2), build.local, strict=True):
        assert all(torch.equal(*map(torch.as_tensor, (ours[key], value))) for key, value in theirs.items())
    server.log.clear()
    list(dataset)
    assert all(size <= 1024 for *_, size in server.log) and len(server.log) < 4  # only the heads of shards
    list(mmprep.PackedDataset(f"{build.url}/out", cache_dir=tmp_path / "small", cache_bytes=1_500_000))
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("small/copies/??/*")) <= 1_500_000

    scene(320, 256, 9).save(tmp_path / "new.png")
    server.storage.put_file(tmp_path / "new.png", f"{build.url}/media/0.png")
    assert run_json(*bucket, "--gc")["media_decoded"] == 1
    assert "are intact" in run("verify", f"{build.url}/out").stdout


@pytest.mark.slow
def test_workers_read_a_manifest_in_the_bucket_and_nobody_an_unchanged_one(server, build, tmp_path, monkeypatch):
    server.fault = lambda *_: None
    url = f"s3://data/{tmp_path.name}/train.jsonl"
    monkeypatch.setattr("mmprep.pipeline.stages.read.SLICE_ROWS", 4)
    monkeypatch.setattr(
        "mmprep.pipeline.stages.read_slices.slices_of", lambda *_, **__: pytest.fail("The driver reads the rows.")
    )
    monkeypatch.setattr(build, "executor", LocalExecutor(1))  # New workers inherit the server's address.

    def ids_after_upload(ids):
        server.storage.put_file(write_rows(build.manifest, [chat("a", "b", id=each) for each in ids]), url)
        server.log.clear()
        return "".join(build(manifests=[url]).samples["id"].to_pylist())

    assert ids_after_upload("abcdefghij") == "abcdefghij"
    assert ids_after_upload("abcdefghij") == "abcdefghij"
    assert not [path for method, path, _ in server.log if method == "GET" and path.endswith(".jsonl")]
    assert (ids_after_upload("abcdeXghij"), build.last.rows_read) == ("abcdeXghij", 4)


@pytest.mark.slow
def test_a_killed_build_resumes(server, bucket, build):
    release, reached = threading.Event(), threading.Event()

    def hold(method, path):
        if method == "PUT" and "/out/media/" in path:
            reached.set()
            release.wait(60)
            return "drop"

    server.fault = hold
    with started(bucket, start_new_session=True) as process:
        assert reached.wait(60)
        assert "Another build holds" in run(*bucket, code=4).stderr
        os.killpg(process.pid, signal.SIGKILL)
    release.set()
    server.fault = lambda *_: None
    again = run_json(*bucket)
    assert again["fingerprint"] == build.local.fingerprint and again["media_decoded"] == 0


@pytest.mark.slow
def test_passing_faults_are_retried_and_refusals_are_not(server, bucket, build):
    faults, asked = {"0.png": [503, 500], "1.mp4": ["drop", 429, "drop"], "dataset.json": [503]}, []

    def inject(method, path):
        name = path.rpartition("/")[2]
        if name == "2.png" and method == "GET":
            asked.append(name)
            return 403
        return faults[name].pop() if faults.get(name) else None

    server.fault = inject
    run(*bucket, "--set", "decode.retry_delay_seconds=0.01")
    assert reasons(mmprep.PackedDataset(f"{build.url}/out")) == {2: "media_missing", 7: "media_io_error"}
    assert not any(faults.values()) and len(asked) == 1


@pytest.mark.slow
def test_a_window_of_a_long_video_is_read_by_range(server, bucket, build, tmp_path):
    options = {"g": "50", "preset": "ultrafast", "crf": "1"}
    long = write_video(tmp_path / "long.mp4", 2500, (640, 360), fps=25, options=options)
    server.storage.put_file(long, f"{build.url}/long.mp4")
    write_rows(build.manifest, [video_row({"video": f"{build.url}/long.mp4", "video_start": 60, "video_end": 62})])
    server.log.clear()
    assert run_json(*build.command(stage="decode"))["media_decoded"] == 1
    assert sum(size for *_, size in server.log) < long.stat().st_size / 3


@pytest.mark.parametrize("first", [True, False])
def test_two_builds_cannot_overwrite_each_others_commit(first, server, build, monkeypatch):
    build([chat("a", "b")])
    server.fault, url = lambda *_: None, f"s3://data/race-{first}"
    theirs, slow = (build.out / "dataset.json").read_bytes(), open_folder(url)
    if not first:
        server.storage.pipe_file(f"{url}/dataset.json", theirs + b" ")
    with slow.locked():
        seen = slow.tag("dataset.json")
        server.storage.pipe_file(f"{url}/dataset.json", theirs)
        monkeypatch.setattr(slow, "tag", lambda _: seen)  # The other's commit lands just after our check.
        with pytest.raises(FolderBusy, match="published"):
            slow.commit(b"ours")
    assert load_version(open_folder(url)).fingerprint == build.last.fingerprint


def test_a_service_without_conditional_writes_has_the_lease_and_the_plain_check(server, monkeypatch):
    forward, refused = Proxy.forward, []

    def put(request):
        if "If-Match" not in request.headers and "If-None-Match" not in request.headers:
            return forward(request)
        request.rfile.read(int(request.headers.get("Content-Length", 0)))
        refused.append(request.path)
        body = b"<Error><Code>NotImplemented</Code><Message>A header is not implemented</Message></Error>"
        request.send_response_only(501)
        request.send_header("Content-Length", str(len(body)))
        request.end_headers()
        request.wfile.write(body)

    monkeypatch.setattr(Proxy, "do_PUT", put)
    server.fault, folder = lambda *_: None, open_folder("s3://data/plain")
    with folder.locked():
        for data in (b"first", b"second"):
            folder.commit(data)
            assert folder.read("dataset.json") == data and folder.exists("work/lease.json")
        assert len(refused) == 3
        server.storage.pipe_file("s3://data/plain/dataset.json", b"theirs")
        with pytest.raises(FolderBusy, match="published"):
            folder.commit(b"third")


@pytest.mark.parametrize(
    "url", ["s3://", "s3:///a.png", "s3://data", "s3://no such bucket/a.png", "s3://data/?versionId"]
)
def test_an_odd_url_is_a_storage_error_and_no_bug(url, server):
    with pytest.raises(OSError):
        locations.describe_object(url)


@pytest.mark.slow
def test_archives_and_frames_in_the_bucket(server, build, tmp_path):
    server.fault, url, local = lambda *_: None, f"s3://data/{tmp_path.name}", tmp_path / "local"
    frames = [(f"{number}.png", picture(number)) for number in (1, 2, 10)]
    write_loose(local / "frames", frames)
    write_zip(local / "media.zip", [(f"top/zipped/{name}", data) for name, data in frames[1:]])
    write_tar(local / "shard.tar", [("1.png", picture(7)), ("1.txt", b"A caption.")])
    write_rows(local / "rows.jsonl", [image_row("zipped/2.png"), video_row("zipped"), video_row("frames")])
    expected = build(manifests=[local / "rows.jsonl", local / "shard.tar"], media_roots=(str(local / "media.zip"),))
    server.storage.put(str(local), url, recursive=True)

    command = ["pack", f"{url}/rows.jsonl", f"{url}/shard.tar", "--media-root", f"{url}/media.zip"]
    command += ["--out", f"{url}/out", "--model", build.checkpoint("qwen3_vl")]
    summary = run_json(*command)
    assert (summary["samples"], summary["fingerprint"]) == (4, expected.fingerprint)
    server.log.clear()
    assert run_json(*command)["media_decoded"] == 0
    fetched = [path for method, path, _ in server.log if method == "GET" and path.endswith((".zip", ".png"))]
    assert len(fetched) == 1  # the zip's first bytes
