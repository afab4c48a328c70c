"""A row is on the same side in every build, and no media stands on both."""

import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mmprep
from mmprep.io.content import content_id
from mmprep.io.types import MediaFile
from mmprep.pipeline.stages.bucket_splits import conflicting_uses
from mmprep.pipeline.stages.split_points import split_point_of
from tests.support.building import run
from tests.support.media import scene, write_video
from tests.support.rows import chat, image_row, reasons, video_row, write_rows

TALK = Path(__file__).parents[1] / "release/0.1.0/media/talk.mkv"


def point(path, kind):
    return split_point_of(content_id(MediaFile(kind, str(path), path.stat().st_size)))


@pytest.fixture
def image(tmp_path):
    """Return a function that makes a new image whose rows are held out, or not, at a share of 0.5."""
    seeds = count()

    def make(*, held_out):
        for seed in seeds:
            scene(64, 64, seed).save(path := tmp_path / f"{seed}.png")
            if (point(path, "image") < 0.5) == held_out:
                return str(path)

    return make


def test_the_row_that_bridges_is_rejected_in_any_order(build, image, tmp_path):
    video = write_video(tmp_path / "v.mp4", 12, (64, 64))
    copy = str(shutil.copy(video, tmp_path / "copy.mp4"))
    side = point(video, "video") < 0.5
    rows = [
        video_row(video, id="video"),
        chat(
            "<image><video>", "A.", images=[image(held_out=not side)], videos=[{"video": copy, "fps": 4}], id="bridge"
        ),
        chat("<image><video>", "B.", images=[image(held_out=side)], videos=[copy], id="same side"),
        chat("<image><image>", "C.", images=[image(held_out=True), image(held_out=False)], id="own files"),
        chat("Text?", "Yes.", id="text"),
    ]
    for ordered in (rows, rows[::-1]):
        (reject,) = build(ordered, split__validation=0.5).rejects.to_pylist()
        assert (reject["id"], reject["reason"]) == ("bridge", "split_conflict") and "copy.mp4" in reject["message"]
    assert not build(rows[1:2] + rows[3:], split__validation=0.5).rejects  # The folder's history plays no part.
    assert not build(rows).rejects


def test_a_frame_of_a_list_counts_and_a_rejected_row_does_not(build, image):
    held_out, trained, other = image(held_out=True), image(held_out=False), image(held_out=False)
    rows = [video_row([trained, held_out]), image_row(held_out), image_row(other)]
    assert reasons(build(rows, split__validation=0.5, seq_len=500)) == {1: "split_conflict"}
    rows[1] = chat("<image>", "Too long. " * 500, images=[held_out])
    assert reasons(build(rows, split__validation=0.5, seq_len=500)) == {2: "overlong"}


@pytest.mark.parametrize("name", ["talk.mkv", "copy.mkv"])
def test_a_video_and_its_audio_track_are_one_file(name, build, tmp_path):
    for each in {"talk.mkv", name}:
        shutil.copy(TALK, tmp_path / each)
    as_video, as_audio = point(TALK, "video"), point(TALK, "audio")
    side = "validation" if as_video < as_audio else "train"
    rows = [chat("<audio>What is said?", "Little.", audios=[name]), video_row("talk.mkv")]
    for taken in (1, 2):  # The second build finds the hash in its cache.
        summary = build.summary(rows[:taken], split__validation=(as_video + as_audio) / 2, recipe="composed")
        assert summary.splits[side] == summary.samples == taken


def test_the_releases_dataset_had_a_file_in_both_splits():
    """This is why building it again rejects one row more."""
    folder = TALK.parents[1] / "datasets/qwen2_vl-split-groups"
    train, validation = (mmprep.PackedDataset(folder, split=split) for split in ("train", "validation"))
    items = [{item for row in each.samples["media"].to_pylist() for item in row} for each in (train, validation)]
    assert items[0] & items[1]


@given(st.lists(st.lists(st.integers(0, 7), min_size=1, max_size=3), min_size=1, max_size=9), st.randoms())
def test_only_true_conflicts_are_rejected_and_none_is_left(rows, random):
    def side(row):
        return row[0] % 2 == 1

    def kept_of(rows):
        uses = [(number, file, side(row), file == row[0]) for number, row in enumerate(rows) for file in row]
        columns = [np.array(column) for column in zip(*uses, strict=True)]
        rejected = set(columns[0][conflicting_uses(*columns)].tolist())
        return sorted(row for number, row in enumerate(rows) if number not in rejected)

    kept = kept_of(rows)
    for row in rows:
        clashes = any(side(other) != side(row) and set(other) & set(row) for other in kept)
        assert clashes == (row not in kept)
        assert len(row) > 1 or row in kept
    assert kept_of(random.sample(rows, len(rows))) == kept


def held_out(build, rows=None, **settings):
    build(rows, **{"split__validation": 0.3} | settings)
    return set(build.table("samples/validation")["id"].to_pylist())


@pytest.mark.slow
def test_a_text_rows_side_is_the_same_under_every_task_and_setting(build, tmp_path):
    questions = {f"row {number}": f"What is {number} and one?" for number in range(60)}

    def rows(make):
        return [make(question) | {"id": name} for name, question in questions.items()]

    def pair(question):
        return {"chosen": chat(question, "More.")["messages"], "rejected": chat(question, "Less.")["messages"]}

    chats = rows(lambda question: chat(question, "More."))
    expected = held_out(build, chats)
    assert 8 < len(expected) < 30
    pq.write_table(pa.Table.from_pylist(chats), table := tmp_path / "rows.parquet")
    (tmp_path / "wrap.py").write_text("def f(row): return {'id': row['id'], 'problem': f'Solve {row}', 'answer': '1'}")
    system = {"role": "system", "content": "Be brief."}
    for others, settings in [
        (chats, {"task": "prompt"}),
        (chats[::-1], {"seed": 5, "prompt__template": "{{ content }} Think first.", "prompt__train_on": "last"}),
        (chats, {"model": "qwen2_5_vl", "manifests": [table]}),
        (chats, {"task": "prompt", "transform": f"{tmp_path}/wrap.py:f"}),
        (rows(lambda question: {"messages": [system, *chat(question, "Two.", "Why?", "So.")["messages"]]}), {}),
        (rows(lambda text: {"q": f"{text}\n", "a": "Else."}), {"fields__question": "q", "fields__answer": "a"}),
        (
            rows(lambda text: {"question": text, "easier": f"Simply: {text}", "answer": "1"}),
            {"fields__question": "easier", "rows__plain_fields": ["question"]},
        ),
        (rows(lambda question: {"prompt": question, "chosen": "More.", "rejected": "Less."}), {"task": "preference"}),
        (rows(pair), {"task": "preference"}),
        (
            rows(lambda question: chat(question, "More.") | {"text": f"On: {question}"}),
            {"task": "pretrain", "rows__plain_fields": ["messages"]},
        ),
    ]:
        assert held_out(build, others, **settings) == expected, settings


def test_saved_frames_are_on_the_side_of_their_video_under_every_setting(build, tmp_path):
    rows = []
    for number in range(8):
        write_video(tmp_path / f"{number}.mp4", 4, (64, 64), seed=number)
        torch.save({"frames": torch.full((2, 3, 64, 64), number), "metadata": {"fps": 1}}, tmp_path / f"{number}.pt")
        rows.append(video_row(f"{number}.mp4", preprocessed_video=f"{number}.pt", id=str(number)))
    never = held_out(
        build, rows, video__preprocessed="never", rows__plain_fields=["preprocessed_video"], split__validation=0.5
    )
    assert 0 < len(never) < 8
    assert all(held_out(build, video__preprocessed=mode, split__validation=0.5) == never for mode in ("prefer", "only"))


def test_training_rows_that_use_a_file_of_a_validation_source_are_left_out(build, image, tmp_path):
    video, picture, own = write_video(tmp_path / "v.mp4", 12, (64, 64)), image(held_out=False), image(held_out=False)
    copy = str(shutil.copy(video, tmp_path / "copy.mp4"))
    write_rows(tmp_path / "v.jsonl", [video_row(video), chat("<image>", "Too long. " * 500, images=[picture])])
    (recipe := tmp_path / "mix.toml").write_text('[[sources]]\npath = "v.jsonl"\nsplit = "validation"')
    rows = [
        chat("<image><video>Another question?", "Yes.", images=[own], videos=[copy]),
        image_row(picture),
        image_row(own, id="own"),
    ]
    assert build(rows, recipe=str(recipe), seq_len=800).samples["id"].to_pylist() == ["own"]
    assert (build.last.left_out, build.last.splits) == ({"in_validation": 2}, {"train": 1, "validation": 1})
    said = run("info", build.out).stdout
    assert "train.jsonl:1 uses ../copy.mp4, as does ../v.jsonl:1" in said
    assert "1 for training, 0 for validation" in said and "0 for training, 1 for validation" in said


def test_a_fraction_leaves_the_validation_split_whole(build, tmp_path):
    (tmp_path / "set").mkdir()
    for number in range(20):
        scene(64, 64, number).save(tmp_path / f"set/{number}.png")
    rows = [image_row(f"{number}.png", id=f"picture {number}") for number in range(20)]
    rows += [chat("<image><image>", "Two.", images=[f"{n}.png", f"{n + 1}.png"], id=f"two {n}") for n in range(19)]
    rows += [chat(f"{number}?", "Yes.", id=f"text {number}") for number in range(40)]
    write_rows(tmp_path / "set/train.jsonl", [*rows, image_row("gone.png", id="gone")])
    write_rows(tmp_path / "set/validation.jsonl", [chat(f"Own {n}?", "Yes.", id=f"own {n}") for n in range(20)])
    splits = "".join(f"  - split: {name}\n    path: {name}.jsonl\n" for name in ("train", "validation"))
    (tmp_path / "set/README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files:\n{splits}---\n")

    def sides(fraction, share):
        (recipe := tmp_path / "mix.toml").write_text(f'[[sources]]\npath = "set"\nfraction = {fraction}')
        validation = held_out(
            build, [chat("Beside?", "Yes.", id="beside")], recipe=str(recipe), split__validation=share
        )
        return set(build.table("samples/train")["id"].to_pylist()), validation

    share, own = sides(0.25, 0)
    assert len(own) == 20 and 5 < len(share) < 40
    trained, whole = sides(1, 0.3)
    assert {name.split()[0] for name in whole} >= {"picture", "text", "own"}
    assert sides(0.25, 0.3) == (share & trained, whole)
    assert build.last.left_out["not_in_share"] + build.last.samples + build.last.rejected == 101


def test_a_split_that_holds_out_nothing_says_so(build):
    build([chat("Alone?", "Yes.")], split__validation=1e-9)
    assert "1 for training, 0 for validation" in run("info", build.out).stdout
