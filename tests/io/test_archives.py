"""Media is read where it lies in a zip or a tar. The oracles are `zipfile`, and the same bytes as loose files."""

import os
import random
import struct
import tarfile
import time
import tracemalloc
import zipfile

import fsspec
import pytest
from msgspec.structs import replace

from mmprep.errors import BuildError, RowError, UsageError
from mmprep.io import locations
from mmprep.io.containers.archive_index import Index, index_table
from mmprep.io.containers.archives import archive_at, check_media_root, list_archive
from mmprep.io.content import SPLIT_BYTES, Watch, content_id, open_media
from mmprep.io.media_files import file_at, member_file
from mmprep.media.decode import decode
from mmprep.media.probe import probe
from mmprep.media.types import Plan, View
from tests.support.archives import picture, samples_of, write_loose, write_tar, write_zip
from tests.support.media import number_in, write_video
from tests.support.rows import chat, image_row, reasons, video_row, write_rows
from tests.support.strict_text import StrictComparison

WRITERS = {
    "deflated.zip": write_zip,
    "stored.zip": lambda path, members: write_zip(path, members, zipfile.ZIP_STORED),
    "plain.tar": write_tar,
}


def member(path, name, kind="image"):
    archive = archive_at(str(path))
    index = Index(index_table(archive))
    return member_file(kind, index.member(archive, index.numbers_of(name.encode())[0]))


def bytes_of(path, name):
    with open_media(member(path, name)) as stream:
        return stream.read()


def patch(path, place, data):
    with open(path, "r+b") as file:
        file.seek(place)
        file.write(data)


@pytest.mark.parametrize("is_zip64", [False, True])
def test_a_zips_members_have_the_bytes_that_zipfile_gives(tmp_path, monkeypatch, is_zip64):
    if is_zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 150)
        monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 2)
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.comment = b"a comment"
        archive.mkdir("top")
        for number, name in enumerate(names := ["top/b", "top/é猫", "top/a b", "empty"]):
            about = zipfile.ZipInfo(name)
            about.extra = struct.pack("<HH", 0x7777, 100 * number) + bytes(100 * number)
            archive.writestr(about, random.Random(number).randbytes(300 - 100 * number), 8 * (number % 2))
    assert (b"PK\x06\x06" in path.read_bytes()) == is_zip64
    assert [each.name.decode() for each in list_archive(archive_at(str(path)))] == names
    with zipfile.ZipFile(path) as archive:
        assert all(bytes_of(path, name) == archive.read(name) for name in names)


@pytest.mark.parametrize("encoding", ["cp437", "utf-8"])
def test_a_zips_name_with_no_flag_is_read_as_windows_or_macos_wrote_it(tmp_path, encoding):
    written = "café.jpg".encode(encoding)
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("x" * len(written), b"content")
    path.write_bytes(path.read_bytes().replace(b"x" * len(written), written))
    assert bytes_of(path, "café.jpg") == b"content"


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("size", [100, 2 << 20, 9 << 20])
def test_a_member_has_the_bytes_and_the_hash_of_a_loose_file(tmp_path, name, size):
    data = random.Random(size).randbytes(size // 50) * 50
    members = [("first", b"x"), ("./top/a.mp4", data), ("last", b"y")]
    file = member(WRITERS[name](tmp_path / name, members), "top/a.mp4", "video")
    assert content_id(file) == content_id(file_at("video", str(write_loose(tmp_path, members) / "top/a.mp4")))
    with open_media(file) as stream:
        for place in (size // 2, 3, len(data) - 5):
            stream.seek(place)
            assert stream.read(70_000) == data[place : place + 70_000]


@pytest.mark.parametrize("name", ["stored.zip", "plain.tar"])
def test_a_large_member_in_object_storage_is_read_by_range(tmp_path, monkeypatch, name):
    data, fetched, read_range = random.Random(0).randbytes(12 << 20), [], locations.read_range
    fsspec.filesystem("memory").pipe(name, WRITERS[name](tmp_path / name, [("a.mp4", data)]).read_bytes())
    monkeypatch.setattr(locations, "read_range", lambda *given: fetched.append(given[2]) or read_range(*given))
    try:
        content = content_id(member(f"memory://{name}", "a.mp4", "video"))
    finally:
        fsspec.filesystem("memory").rm(name)
    loose = content_id(file_at("video", str(write_loose(tmp_path, [("a.mp4", data)]) / "a.mp4")))
    assert content[:SPLIT_BYTES] == loose[:SPLIT_BYTES]  # In the rest, a checksum stands in for the object's bytes.
    assert sum(fetched) < 2 << 20


@pytest.mark.parametrize("name", ["stored.zip", "plain.tar"])
def test_a_video_is_decoded_through_its_range(tmp_path, name):
    video = write_video(tmp_path / "a.mp4", 30, options={"g": "10"})
    data = video.read_bytes() + struct.pack(">I4s", 2 << 20, b"free").ljust(2 << 20, b"\0")
    file = member(WRITERS[name](tmp_path / name, [("first", b"x"), ("a.mp4", data)]), "a.mp4", "video")
    probed = probe(file, "pyav")
    plan = Plan("video", probed.size, (View((probed.size,)),), frame_indices=(3, 25))
    (decoded,) = decode([file], probed, [plan])
    assert probed.frames == 30 and list(map(number_in, decoded.data)) == [3, 25]


def test_a_tar_member_of_negative_size_is_refused(tmp_path):
    with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("a"))
        header = tarfile.TarInfo("b")
        header.pax_headers = {"size": "-1536"}
        archive.addfile(header)
    with pytest.raises(BuildError, match="damaged"):
        index_table(archive_at(str(path)))


def test_links_in_a_tar_lead_only_to_its_own_members(tmp_path):
    (tmp_path / "outside").write_bytes(b"outside")
    links = {"b/hard": (tarfile.LNKTYPE, "./a/file"), "b/soft": (tarfile.SYMTYPE, "../a/file")}
    broken = {"out": (tarfile.SYMTYPE, str(tmp_path / "outside")), "loop": (tarfile.SYMTYPE, "loop")}
    path = write_tar(tmp_path / "a.tar", [("./a/file", b"data"), *links.items(), *broken.items()])
    assert [bytes_of(path, name) for name in links] == [b"data"] * 2
    for name in broken:
        with pytest.raises(RowError, match="--dereference"):
            member(path, name)


def test_a_damaged_header_in_a_tar_hides_only_its_own_member(tmp_path):
    path = write_tar(tmp_path / "a.tar", [(f"top/{name}", b"data") for name in ("one", "two", "six")])
    path.write_bytes(path.read_bytes().replace(b"top/two", b"???????"))
    index = Index(index_table(archive_at(str(path))))
    found = [any(map(index.numbers_of, index.readings(name))) for name in (b"one", b"two", b"six")]
    assert found == [True, False, True] and [index.offset(number) for number in index.lost] == [1024]


def test_members_that_cannot_be_read_say_why(tmp_path):
    with pytest.raises(RowError, match="another method"):
        member(write_zip(tmp_path / "a.zip", [("a", b"data")], zipfile.ZIP_BZIP2), "a")
    path = write_zip(tmp_path / "a.zip", [("a", b"data")])
    patch(path, path.read_bytes().index(b"PK\x01\x02") + 8, b"\x01")
    with pytest.raises(RowError, match="encrypted"):
        member(path, "a")


@pytest.mark.parametrize("size", [1000, 2 << 20])
@pytest.mark.parametrize("name", ["deflated.zip", "stored.zip"])
def test_a_changed_byte_in_a_zip_is_noticed(tmp_path, name, size):
    path = WRITERS[name](tmp_path / name, [("a", random.Random(0).randbytes(size))])
    patch(path, 500, b"changed")
    with pytest.raises(RowError, match="damaged within its archive"):
        content_id(member(path, "a"))


def test_a_member_that_expands_too_far_is_refused_without_being_expanded(tmp_path):
    path = write_zip(tmp_path / "a.zip", [("a", bytes(32 << 20))])
    stated_size = path.read_bytes().index(b"PK\x01\x02") + 24
    patch(path, stated_size, struct.pack("<I", 600 << 20))
    with pytest.raises(RowError, match="expands to 600 MiB"):
        member(path, "a")
    patch(path, stated_size, struct.pack("<I", 1000))
    file = member(path, "a")
    tracemalloc.start()
    try:
        with pytest.raises(RowError, match="another size"):
            open_media(file)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", WRITERS)
def test_an_archive_that_is_cut_off_is_refused(tmp_path, name):
    data = WRITERS[name](path := tmp_path / name, [("a", b"1" * 1024), ("b", b"2" * 1024)]).read_bytes()
    for size in (len(data) - 30,) if name.endswith("zip") else (700, 1536, 1800, 3072):
        path.write_bytes(data[:size])
        with pytest.raises(BuildError, match="cut off"):
            index_table(archive_at(str(path)))


def test_a_root_that_cannot_be_read_in_place_is_refused_with_the_fix(tmp_path):
    (tmp_path / "text").write_text("text")
    write_tar(tmp_path / "a.tar.gz", [("a", b"1")], "w:gz")
    for name, message in {"a.tar.gz": "gzip -d", "text": "not a folder, a zip", "gone.zip": "Check the path"}.items():
        with pytest.raises(UsageError, match=message):
            check_media_root(str(tmp_path / name), "--media-root")


@pytest.mark.parametrize("name", WRITERS)
def test_a_member_counts_only_while_its_bytes_stay(tmp_path, name):
    file = member(WRITERS[name](path := tmp_path / name, [("a", b"old")]), "a")
    watch = Watch([replace(file, content=content_id(file))])
    os.utime(path, (time.time() + 5,) * 2)
    assert watch.read(lambda: "read") == "read"
    WRITERS[name](path, [("a", b"new")])
    with pytest.raises(RowError, match="changed while"):
        watch.read(lambda: "read")


@pytest.fixture(scope="module")
def loose(make_builder):
    """Return a builder that has packed loose files, and these files."""
    build = make_builder()
    members = [(f"images/{number}.png", picture(number)) for number in range(3)]
    members += [(f"frames/{number}.png", picture(number + 5)) for number in (10, 2, 1, 11)]
    members += [("frames/info.json", b"{}"), ("a.mp4", write_video(build.folder / "made.mp4", 12).read_bytes())]
    rows = [image_row("images/0.png"), image_row("./images/1.png"), image_row("images\\2.png"), video_row("a.mp4")]
    rows += [video_row("frames/"), video_row([f"frames/{number}.png" for number in (1, 2, 10, 11)])]
    dataset = build(rows, media_roots=(str(write_loose(build.folder / "loose", members)),))
    return build, members, samples_of(dataset)


def indexes_and_hashes(build):
    """A build that lists an archive, or hashes a member, writes one of these files."""
    paths = [*build.out.glob("work/archives/*"), *build.out.glob("work/files/*")]
    return {path: path.stat().st_mtime_ns for path in paths}


def assert_verified(build):
    findings = list(StrictComparison(str(build.out), model=None, recipe_template=False).check(20))
    assert findings and all({"pixels", "frames"} & set(finding.checked) for finding in findings), findings
    assert {finding.verdict for finding in findings} <= {"same", "on purpose"}, findings


@pytest.mark.slow
def test_a_folder_of_frames_is_the_list_of_its_frames_in_natural_order(loose):
    build, _, samples = loose
    assert len(samples) == 6 and samples[5] == samples[6]
    assert_verified(build)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_an_archive_gives_the_samples_of_loose_files(loose, build, tmp_path, name):
    first, members, samples = loose
    packed = [(f"./top/{name}", data) for name, data in members] + [("__MACOSX/top/._a.mp4", b"attributes")]
    options = {"manifests": [first.manifest], "media_roots": (str(WRITERS[name](tmp_path / name, packed)),)}
    assert samples_of(build(**options)) == samples
    assert_verified(build)

    before = indexes_and_hashes(build)
    again = build.summary(**options)
    assert (again.files_probed, again.media_decoded) == (0, 0)
    assert len(before) == 2 and indexes_and_hashes(build) == before
    assert build.summary(**options, out=tmp_path / "other", reuse=str(first.out)).media_decoded == 0


@pytest.mark.slow
def test_a_bad_member_costs_its_row_and_a_changed_one_is_read_again(build, tmp_path):
    members = [("a/good.png", picture(0)), ("a/bad.bmp", bad := picture(1, "BMP")), ("../escape.png", picture(2))]
    members += [("a/twice.png", picture(3)), ("a/twice.png", picture(4)), *[("a/same.png", picture(5))] * 2]
    members += [("a/mixed/1.png", picture(6)), ("a/mixed/1_mask.png", picture(7))]
    path = write_zip(tmp_path / "media.zip", members, zipfile.ZIP_STORED)
    patch(path, path.read_bytes().index(bad) + 500, b"changed")
    rows = [*map(image_row, ["good.png", "bad.bmp", "twice.png", "same.png", "gone.png", "mixed"]), video_row("mixed")]
    dataset = build(rows, media_roots=(f"{path}/a",))
    expected = {2: "media_damaged", 3: "media_ambiguous", 5: "media_missing", 6: "not_a_file", 7: "media_ambiguous"}
    assert reasons(dataset) == expected
    assert not list(tmp_path.parent.rglob("escape.png"))

    before = samples_of(dataset)
    write_zip(path, [("a/good.png", picture(9)), *members[1:]])
    after = samples_of(build(media_roots=(f"{path}/a",)))
    assert build.last.media_decoded == 2 and after[1] != before[1] and after[4] == before[4]


@pytest.mark.slow
def test_each_source_may_have_an_archive_of_its_own(build, tmp_path):
    recipe = ""
    for seed, name in enumerate(["deflated.zip", "plain.tar"]):
        root = WRITERS[name](tmp_path / name, [("1.png", picture(seed))])
        manifest = write_rows(tmp_path / f"{seed}.jsonl", [image_row("1.png")])
        recipe += f'[[sources]]\nname = "{name}"\npath = "{manifest}"\nmedia_root = "{root}"\n'
    (tmp_path / "recipe.toml").write_text(recipe)
    dataset = build([chat("a", "b")], recipe=str(tmp_path / "recipe.toml"))
    assert len({item.data.tobytes() for number in range(3) for item in dataset.media(number)}) == 2
