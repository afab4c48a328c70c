"""Whatever a build writes under work/ is checked by `verify`, and goes once no build needs it."""

import numpy as np

from mmprep.dataset.reader import open_folder
from mmprep.verify.files import verify
from tests.support.media import scene
from tests.support.rows import image_row


def pictures(folder, seeds):
    for seed in seeds:
        scene(64, 64, seed).save(folder / f"{seed}.png")
    return [image_row(f"{seed}.png") for seed in seeds]


def work_files(build, namespace="*"):
    return {path for path in build.out.glob(f"work/{namespace}/*") if path.parent.name != "tmp"}


def test_verify_names_each_damaged_work_file_and_a_build_makes_it_again(build, tmp_path):
    fingerprint = build(pictures(tmp_path, [0, 1])).fingerprint
    files = work_files(build)
    for path in files:
        path.write_bytes(path.read_bytes()[:-1])
    damaged = verify(open_folder(build.out), lambda _: None).damaged
    assert len(files) > 9 and {build.out / name for name in damaged} == files
    assert build().fingerprint == fingerprint and not verify(open_folder(build.out), lambda _: None).damaged


def test_the_hashes_and_probes_of_files_that_are_gone_are_pruned(build, tmp_path):
    build(pictures(tmp_path, [0, 1]))
    before = work_files(build, "files") | work_files(build, "probes")
    build(pictures(tmp_path, [2, 3]))
    assert len(before) == 2 and not before & work_files(build)
    assert build.summary().files_probed == 0


def test_a_cache_of_another_layout_is_emptied_and_no_media_is_decoded_again(build, tmp_path):
    expected = build(pictures(tmp_path, [0, 1])).media(1)[0].data.copy()
    (build.out / "work/layout").write_text("0")
    dataset = build()
    assert (build.last.rows_read, build.last.media_decoded) == (2, 0)
    assert np.array_equal(dataset.media(1)[0].data, expected)
    assert build.summary().rows_read == 0
