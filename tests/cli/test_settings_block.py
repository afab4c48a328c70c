"""A summary ends with all the settings that would decide its rejects, and a dry run says what the build says."""

import pytest

import mmprep
from tests.support.building import run
from tests.support.media import scene, write_video
from tests.support.reference import trained_texts
from tests.support.rows import chat, write_rows


@pytest.mark.slow
def test_the_block_pastes_into_a_recipe_and_builds_every_row(build, processor, tmp_path):
    scene(64, 64).save(tmp_path / "a.png")
    rows = [
        chat("Fine?", "Yes."),
        {"Q": "What?", "A": "Green.", "pic": "a.png"},
        chat("2+2?", "5", "Sure?", "4", keep=[0, 0, 0, 1]),
        chat("Heavy?", "No.", sample_weight=2, kept="as data"),
        chat("Which?", "This.", name="a.png"),
        {"text": "A document, which only another task would read."},
    ]
    write_rows(build.manifest, rows)
    printed = run(*build.command("--dry-run", "--set", 'rows.plain_fields=["kept"]')).stderr
    (tmp_path / "recipe.toml").write_text(printed[printed.index("\n# ") :])
    run(*build.command("--recipe", tmp_path / "recipe.toml"))
    dataset = mmprep.PackedDataset(build.out)
    answers = [trained_texts(processor().tokenizer, dataset.sample(number)["labels"]) for number in range(5)]
    assert answers == [[f"{text}<|im_end|>"] for text in ("Yes.", "Green.", "4", "No.", "This.")]
    assert len(dataset.media(1)) == 1 and dataset.rejects["line"].to_pylist() == [6] and '"kept"' in printed


def test_another_task_is_named_only_where_no_row_suits_this_one(build):
    assert build.summary([{"prompt": "2+2?", "chosen": "4", "rejected": "5"}]).settings == {"task": "preference"}


@pytest.mark.slow
def test_a_dry_run_has_the_builds_warnings_and_costs(build, tmp_path):
    write_video(tmp_path / "v.mp4", 200)
    rows = [chat(f"What, {n}?", "Bars.", video="v.mp4", start=n, end=n + 2) for n in range(3)]
    rows.append(chat("<video>All?", "Bars.", video={"path": "v.mp4", "nframes": 20}))
    dry, real = (build.summary(rows, dry_run=dry_run, video__max_frames=8) for dry_run in (True, False))
    assert dry.warnings == {"tags_added": 3, "frames_capped": 1}
    for name in ("warnings", "warning_examples", "tokens", "packs", "splits", "assumed"):
        assert getattr(dry, name) == getattr(real, name), name
