"""The oracle is the dataset as it was before: all that was not named must stay just as it was."""

import base64
import shutil

import numpy as np
import pytest

import mmprep
from mmprep.errors import DatasetError
from tests.release.stored import STORED
from tests.support.building import erase, run, run_json, samples_by_id
from tests.support.checkpoints import WHISPER
from tests.support.marks import holders, marked_picture
from tests.support.media import chirp, write_sound, write_video
from tests.support.rows import chat, image_row, video_row


@pytest.fixture
def rows(tmp_path):
    for number in range(6):
        marked_picture(tmp_path / f"{number}.png", number)
    texts = [chat(f"Question {n}", "word " * n, id=f"text-{n}") for n in range(1, 30)]
    return [image_row(f"{n % 6}.png", id=f"picture-{n}") for n in range(8)] + texts


@pytest.mark.parametrize("settings", [{}, {"pack__layout": "padded"}, {"pack__max_samples": 1}])
def test_the_other_samples_stay_as_they_were(settings, build, rows):
    build(rows, seq_len=200, split__validation=0.3, **settings)
    before = samples_by_id(build.out)
    erasure = erase(build.out, "text-7", "text-20", build.folder / "1.png")
    gone = {"text-7", "text-20", "picture-1", "picture-7"}
    assert {row["id"] for row in erasure.rows} == gone and erasure.media == [str(build.folder / "1.png")]
    assert samples_by_id(build.out) == {name: sample for name, sample in before.items() if name not in gone}

    info, total = run_json("info", build.out), 0
    for split in ("train", "validation"):
        dataset = mmprep.PackedDataset(build.out, split=split)
        listed = [sample for pack in mmprep.PackSampler(dataset) for sample in dataset.pack_samples(pack)]
        assert sorted(listed) == list(range(info["splits"][split]))
        total += sum(int((dataset[pack]["labels"] != -100).sum()) for pack in range(len(dataset)))
    assert (info["samples"], info["tokens"]["trained"], info["left_out"]) == (33, total, {"erased": 4})
    assert info["sources"]["train.jsonl"]["samples"] == 33
    run("verify", build.out)


def test_it_shows_what_it_will_remove_and_asks_first(build, rows):
    fingerprint = build(rows).fingerprint
    for answer in ("", "no\n"):
        done = run("erase", build.out, "picture-0", code=2, input=answer)
        assert "train.jsonl:1, id picture-0" in done.stdout
        assert f"{build.folder}/0.png, which other rows use" in done.stdout
        assert mmprep.PackedDataset(build.out).fingerprint == fingerprint and not (build.out / "erased.json").exists()
    done = run("erase", build.out, "picture-0", input="y\n")
    assert "Erased 1 row and 0 media files" in done.stdout and "the caches of other machines" in done.stdout
    with pytest.raises(DatasetError, match="erase"):
        mmprep.PackedDataset(build.out, version=fingerprint)
    assert "Erased 0 rows" in run("erase", build.out, "picture-0", "--yes").stdout


def test_inline_pictures_are_named_by_their_rows_and_found_by_a_copy(build, rows, tmp_path):
    encoded = [base64.b64encode((tmp_path / f"{number}.png").read_bytes()).decode() for number in range(3)]
    build([image_row(f"data:image/png;base64,{text}", id=name) for name, text in zip("abc", encoded, strict=True)])
    assert erase(build.out, "a", tmp_path / "1.png").media == ["the inline image of a", "the inline image of b"]
    assert list(samples_by_id(build.out)) == build(None).samples["id"].to_pylist() == ["c"]


def test_a_name_that_is_not_found_erases_nothing(build, rows):
    fingerprint = build(rows).fingerprint
    assert "is no row's id" in run("erase", build.out, "text-1", "text-77", "--yes", code=2).stderr
    assert mmprep.PackedDataset(build.out).fingerprint == fingerprint


def test_the_search_names_a_file_that_mmprep_did_not_write(build, rows):
    build(rows)
    shutil.copytree(build.out / "media", build.out / "backup")
    done = run("erase", build.out, "picture-3", "--yes", code=1)
    assert "backup/" in done.stdout and "holds some of its media" in done.stdout and list(build.out.glob("backup/*"))


def test_a_file_and_line_name_the_row_of_the_current_version(build):
    first = build([chat("a", "first"), chat("b", "second")])
    build([chat("b", "second"), chat("c", "third")])
    erasure = erase(build.out, "train.jsonl:1")
    earlier = mmprep.PackedDataset(build.out, version=erasure.versions[first.fingerprint])
    assert earlier.samples["line"].to_pylist() == [1]
    assert mmprep.PackedDataset(build.out).samples["line"].to_pylist() == [2]


def test_a_file_that_is_gone_is_named_as_its_manifest_names_it(build, rows, tmp_path):
    (tmp_path / "clips").mkdir()
    video = write_video(tmp_path / "clips/a.mp4", 20)
    overlong = chat("<video>?", "word " * 9000, videos=["clips/a.mp4"])
    build([*rows, video_row("clips/a.mp4"), overlong])
    data = video.read_bytes()
    video.unlink()
    assert len(erase(build.out, "clips/a.mp4").rows) == 2 and holders(build.out, b"a.mp4") == []
    video.write_bytes(data)
    assert build.summary().left_out == {"erased": 2}


def test_every_sample_may_be_erased(build):
    build([chat("a", "b", id="only")])
    erase(build.out, "only")
    assert len(mmprep.PackedDataset(build.out)) == 0
    for command in ("info", "verify", "gc", "versions"):
        run(command, build.out)
    assert "has no samples" in run("report", build.out, code=1).stderr


def test_a_damaged_record_stops_the_build(build, rows):
    build(rows)
    erase(build.out, "text-1")
    (build.out / "erased.json").write_text('{"rows": [1')
    with pytest.raises(DatasetError, match="could bring back"):
        build()


@pytest.mark.parametrize("case", ["qwen2_vl-split-groups", "whisper-asr", "clips"])
def test_a_dataset_of_the_first_release(case, tmp_path):
    out = shutil.copytree(STORED / "datasets" / case, tmp_path / case)
    before, dataset = samples_by_id(out), mmprep.PackedDataset(out)
    sample = int(np.argmax([len(own) for own in dataset.samples["media"].to_pylist()]))
    erase(out, name := dataset.samples["id"][sample].as_py())
    assert samples_by_id(out) == {key: value for key, value in before.items() if key != name}
    assert holders(out, b'"/proc/self') == []
    run("verify", out)


def test_a_recording_that_shares_only_its_silence_stays(build, tmp_path):
    for name, hertz in (("a.wav", 200), ("b.wav", 300)):
        write_sound(tmp_path / name, np.concatenate([np.zeros(16_000), chirp(1, 16_000, start_hertz=hertz)]))
    rows = [
        {"id": f"{name} {start}", "audio": name, "offset": start, "duration": 1, "text": "Hm", "language": "en"}
        for name in ("a.wav", "b.wav")
        for start in (0, 1)
    ]
    build(rows, WHISPER)
    assert len(set(build.table("media")["tensor"].to_pylist())) == 3
    erase(build.out, tmp_path / "a.wav")
    assert list(samples_by_id(build.out)) == build(None, WHISPER).samples["id"].to_pylist() == ["b.wav 0", "b.wav 1"]
