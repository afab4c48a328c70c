import pytest

import mmprep
from mmprep.dataset.reader import open_folder
from mmprep.inspect.diff import diff_versions
from tests.release.stored import pack_arguments
from tests.release.test_release import copy_of_dataset, copy_of_inputs
from tests.support.building import run, run_json
from tests.support.media import scene, write_video
from tests.support.rows import chat, image_row, video_row


def figures(found):
    return tuple(found[key] for key in ("added", "removed", "changed", "new_rejects", "fixed_rejects"))


def named(found, kind):
    return [example["id"] for example in found["examples"][kind]]


def last_diff(build):
    return diff_versions(open_folder(build.out), None, None)


@pytest.mark.slow
def test_a_week_of_nights(build, tmp_path):
    for number in range(3):
        scene(128, 128, number).save(tmp_path / f"{number}.png")
    write_video(tmp_path / "dog.mp4", 60)
    (excluded := tmp_path / "bad.txt").touch()
    rows = [chat(f"Question {n}?", "word " * n + "end", id=f"q{n}") for n in range(30)]
    rows += [*(image_row(f"{n}.png", id=f"image {n}") for n in range(3)), video_row("dog.mp4", id="dog")]
    settings, fingerprints = {"rows__exclude": str(excluded), "seq_len": 512}, []

    def night(**more):
        settings.update(more)
        fingerprints.append(build.summary(rows, **settings).fingerprint)
        return run_json("diff", build.out) if len(fingerprints) > 1 else None

    night()
    assert "only one version" in run("diff", build.out, code=1).stderr

    rows[:0] = [chat("New?", "Yes.", id="new"), image_row("late.png", id="late"), rows[5] | {"id": "again"}]
    found = night()
    assert figures(found) == (2, 0, 0, 1, 0) and (found["unchanged"], found["settings"]) == (34, {})
    assert (named(found, "added"), named(found, "new_rejects")) == (["new", "again"], ["late"])

    scene(128, 128, 9).save(tmp_path / "late.png")
    excluded.write_text("image 1\nq7\n")
    found = night()
    assert figures(found) == (1, 2, 0, 0, 1) and named(found, "removed") == ["q7", "image 1"]
    assert found["left_out"] == {"excluded": {"old": 0, "new": 2}}

    found = night(video__fps=1, seq_len=256)
    assert figures(found) == (0, 0, 1, 0, 0) and found["examples"]["changed"][0]["what"] == ["tokens", "media"]
    assert found["settings"] == {"video.fps": {"old": 2, "new": 1}, "pack.seq_len": {"old": 512, "new": 256}}
    for side, fingerprint in zip(("old", "new"), fingerprints[-2:], strict=True):
        batches = list(mmprep.PackedDataset(build.out, version=fingerprint))
        assert found["tokens"]["video"][side] == sum((batch["mm_token_type_ids"] == 2).sum() for batch in batches)
        assert found["sources"][build.manifest.name][side]["tokens"] == sum(b["input_ids"].numel() for b in batches)

    scene(128, 128, 7).save(tmp_path / "0.png")
    rows[3], rows[4] = chat("Question 0?", "Corrected.", id="q0"), rows[4] | {"score": 1}
    found = night()
    changed = {example["id"]: example["what"] for example in found["examples"]["changed"]}
    assert figures(found) == (0, 0, 3, 0, 0) and changed == {"q0": ["tokens"], "q1": ["extras"], "image 0": ["media"]}

    found = night(rows__duplicates="drop")
    assert figures(found) == (0, 1, 0, 0, 0) and named(found, "removed") == ["q5"]

    week = run_json("diff", build.out, fingerprints[0][:8])
    assert figures(week) == (2, 2, 5, 0, 0)  # The copy of q5 stands for it, under another id.
    assert figures(run_json("diff", build.out, fingerprints[-1], fingerprints[0])) == (2, 2, 5, 0, 0)
    listed = run_json("versions", build.out)["versions"]
    assert [each["fingerprint"] for each in listed] == fingerprints[::-1]
    assert [each["samples"] for each in listed] == [34, 35, 35, 35, 36, 34] and listed[0]["current"]

    before = run_json("diff", build.out, fingerprints[3])
    run("gc", build.out, "--keep-days", 0)
    assert run_json("diff", build.out, fingerprints[3]) == before
    assert len(run("versions", build.out).stdout.splitlines()) == 1 + 3
    assert "`mmprep gc` or `erase` may have removed it" in run("diff", build.out, fingerprints[0], code=1).stderr
    after_gc = build.summary(rows, **settings)
    assert (after_gc.fingerprint, after_gc.media_decoded) == (fingerprints[-1], 0)
    assert 'rows.duplicates: "keep" → "drop"' in run("diff", build.out).stdout


def test_rows_without_ids_are_followed_as_their_lines_move(build):
    rows = [chat(f"Question {n}?", f"Answer {n}.") for n in range(20)]
    build(rows)
    edited, reshaped = chat("Question 10?", "Better."), {"query": "Question 15?", "response": "Answer 15."}
    new = [*rows[1:5], *rows[6:10], edited, *rows[11:13], *rows[13:15][::-1], reshaped, *rows[16:], rows[3], rows[0]]
    build([*new, chat("New?", "Yes.")])
    found = last_diff(build)
    assert figures(found) == (2, 1, 1, 0, 0)
    assert (named(found, "removed"), named(found, "changed")) == (["train.jsonl:6"], ["train.jsonl:9"])


def test_another_seed_changes_no_sample_and_a_split_changes_those_that_move(build):
    rows = [chat(f"Question {n}?", "word " * n + "end") for n in range(40)]
    build(rows, seq_len=128)
    build(rows, seq_len=128, seed=1)
    assert figures(last_diff(build)) == (0, 0, 0, 0, 0)
    build(rows, seq_len=128, seed=1, split__validation=0.3)
    assert last_diff(build)["changes"] == {"split": build.last.splits["validation"]}


def test_an_id_cannot_steer_the_terminal(build):
    build([chat("a", "b")])
    build([chat("a", "b"), chat("c", "d", id="\x1b[2J[red]")])
    assert "\\x1b[2J[red]" in run("diff", build.out).stdout


@pytest.mark.slow
def test_a_version_of_the_first_release_is_compared_with_one_of_today(tmp_path):
    dataset = copy_of_dataset("qwen3_vl-chunks", copy_of_inputs(tmp_path))
    released = run_json("info", dataset)["fingerprint"]
    run(*pack_arguments(tmp_path, "qwen3_vl-chunks"), "--set=pack.align=8", cwd=tmp_path)
    found = run_json("diff", dataset)
    assert found["old"] == released and figures(found) == (0, 0, 5, 0, 0) and found["unchanged"] == 3
    assert found["changes"] == {"media": 5}  # These have pixels, which that release resized otherwise.


@pytest.mark.parametrize("naming", ["{}", "{'id': row['id'] + kind}"])
def test_a_transform_that_drops_one_of_its_rows_removes_that_one(naming, build, tmp_path):
    for kinds in ("xyz", "yz"):
        row = f"{{'query': row['id'], 'response': kind}} | {naming}"
        (tmp_path / "t.py").write_text(f"def f(row):\n    return [{row} for kind in {kinds!r}]\n")
        build([{"id": "a"}, {"id": "b"}], transform=f"{tmp_path}/t.py:f")
    found = last_diff(build)
    assert figures(found) == (0, 2, 0, 0, 0) and [each["sample"] for each in found["examples"]["removed"]] == [0, 3]


def test_a_row_that_is_edited_and_still_rejected_is_no_news(build):
    build([chat("a", "b"), {"messages": 5}])
    build([chat("a", "b"), {"messages": 6}, chat("c", "d")])
    assert figures(last_diff(build)) == (1, 0, 0, 0, 0)
