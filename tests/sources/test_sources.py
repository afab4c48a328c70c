"""Several sources are packed together, each with its own root, fields, share and split."""

import json

import pytest

import mmprep
from mmprep.config.loading import load_recipe
from mmprep.errors import UsageError
from mmprep.rows.records import TextRecord, ValueRecord
from mmprep.sources.sources import find_sources
from tests.support.building import run, run_json
from tests.support.media import scene
from tests.support.rows import chat, write_rows


def sources_of(tmp_path, text, *names):
    (tmp_path / "mix.toml").write_text(text)
    recipe = load_recipe(name=str(tmp_path / "mix.toml"))
    return find_sources([str(tmp_path / name) for name in names], recipe, transform=None, revisions={}, note=print)


def test_a_share_follows_from_the_seed_and_the_rows_content(tmp_path):
    (tmp_path / "a.jsonl").touch()
    rows = [chat(f"{number}?", "Yes.") for number in range(2000)]

    def chosen(fraction, seed=0, record=lambda line, row: TextRecord(line, json.dumps(row))):
        (files,) = sources_of(tmp_path, f'seed = {seed}\n[[sources]]\npath = "a.jsonl"\nfraction = {fraction}')
        return {line for line, row in enumerate(rows) if files.source.is_in_share(record(line, row))}

    quarter = chosen(0.25)
    assert 440 < len(quarter) < 560 and quarter < chosen(0.5) and quarter != chosen(0.25, seed=1)
    assert quarter == chosen(0.25, record=lambda line, row: ValueRecord(line + 7, row))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "Name a MANIFEST, or give a recipe"),
        ('[sources]\npath = "a.jsonl"', r"begin each source with \[\[sources"),
        ('[[sources]]\npath = "a.jsonl"\nweight = 2', "source 1: .*weight.*A source takes path, name"),
        ('[[sources]]\npath = "a.jsonl"\nfraction = 2', "source 1: fraction"),
        ('[[sources]]\npath = "a.jsonl"\n[[sources]]\npath = "a.jsonl"', "Two sources are named"),
        ('[[sources]]\npath = "a.jsonl"\n[[sources]]\npath = "*.jsonl"\nsplit = "validation"', "both read"),
        ('[[sources]]\npath = "dataset_info.json"\nname = "kt"', "no entry .* kto"),
        ('[[sources]]\npath = "dataset_info.json"\nname = "kto"', "kto_tag is not read"),
        ('[[sources]]\npath = "dataset_info.json"\nname = "script"', "no script is run"),
        ('[[sources]]\npath = "dataset_info.json"\nname = "some"', "Give the source a fraction"),
    ],
)
def test_a_mistake_in_the_sources_is_named(tmp_path, text, words):
    (tmp_path / "a.jsonl").touch()
    entries = {
        "kto": {"file_name": "a.jsonl", "columns": {"kto_tag": "good"}},
        "script": {"script_url": "loader"},
        "some": {"file_name": "a.jsonl", "num_samples": 5},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps(entries))
    with pytest.raises(UsageError, match=words):
        sources_of(tmp_path, text)


@pytest.mark.slow
def test_each_source_gives_the_samples_of_a_plain_manifest(build, tmp_path):
    for number, name in enumerate(("one", "two")):
        (tmp_path / name).mkdir()
        scene(64, 64, number).save(tmp_path / name / "a.png")
    scene(64, 64, 2).save(tmp_path / "talk.png")
    write_rows(tmp_path / "one.jsonl", [{"q": "<image>Which?", "answer": "One.", "imgs": ["a.png"]}, "{broken"])
    write_rows(tmp_path / "two.jsonl", [chat("<image>Which?", "Two.", images=["a.png"])])
    write_rows(tmp_path / "many.jsonl", [chat(f"{number}?", "Yes.") for number in range(200)])
    turns = [{"who": "guest", "says": "<image>Hi"}, {"who": "user", "says": "Hello."}]
    write_rows(tmp_path / "talks.jsonl", [{"talk": turns, "pics": ["talk.png"]}])
    tags = {"role_tag": "who", "content_tag": "says", "user_tag": "guest", "assistant_tag": "user"}
    entry = {"file_name": "talks.jsonl", "formatting": "sharegpt", "tags": tags}
    entry["columns"] = {"messages": "talk", "images": "pics"}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"talks": entry}))
    (recipe := tmp_path / "mix.toml").write_text("""
        bucket.group_by = "source_name"
        [[sources]]
        path = "one.jsonl"
        name = "one"
        media_root = "one"
        fields = { images = "imgs", question = "q" }
        [[sources]]
        path = "dataset_info.json"
        name = "talks"
        [[sources]]
        path = "two.jsonl"
        media_root = "two"
        split = "validation"
        [[sources]]
        path = "many.jsonl"
        name = "many"
        fraction = 0.1
    """)
    out = tmp_path / "mixed"
    summary = run_json("pack", "--recipe", recipe, "--out", out, "--model", build.checkpoint("qwen3_vl"))
    taken = summary["sources"]["many"]["samples"]
    assert 8 < taken < 35 and summary["left_out"] == {"not_in_share": 200 - taken}
    assert (summary["rows"], summary["samples"], summary["rejected"]) == (204, taken + 3, 1)
    assert summary["sources"]["one"]["rejected"] == summary["sources"]["two.jsonl"]["validation"] == 1

    train, validation = mmprep.PackedDataset(out), mmprep.PackedDataset(out, split="validation")
    assert train.samples["source_name"].to_pylist() == ["one", "talks", *["many"] * taken]
    assert len(train) == 3 and train.samples["group"] == train.samples["source_name"]
    plain = build(
        [
            chat("<image>Which?", "One.", images=["one/a.png"]),
            chat("<image>Hi", "Hello.", images=["talk.png"]),
            chat("<image>Which?", "Two.", images=["two/a.png"]),
        ]
    )
    for number, ours in enumerate([train.sample(0), train.sample(1), validation.sample(0)]):
        theirs = plain.sample(number)
        assert all(ours[key].equal(theirs[key]) for key in ("input_ids", "labels", "pixel_values"))

    assert "one: 1 sample from 2 rows, 1 for training, 0 for validation, 1 rejected" in run("info", out).stdout
    assert run_json("pack", "--out", out)["packs_written"] == 0  # The dataset keeps its sources.
    findings = run_json("verify", out, "--reference", 100)["reference"]
    assert {finding["verdict"] for finding in findings} == {"same"}
