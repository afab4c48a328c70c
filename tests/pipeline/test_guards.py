import json

import pytest

import mmprep
from mmprep.errors import MmprepError, UsageError
from tests.support.building import run
from tests.support.rows import chat, image_row, write_rows


def rows(good, bad=0):
    return [chat(f"{n}?", "Yes.") for n in range(good)] + [image_row(f"gone-{n}.png") for n in range(bad)]


@pytest.mark.parametrize(
    ("good", "bad", "allowed", "published"),
    [(0, 1, None, False), (1, 10, None, True), (1, 11, None, False), (300, 15, None, True), (300, 16, None, False),
     (300, 1, 0.0, False), (1, 11, 0.95, True), (0, 3, 1.0, False)],
)  # fmt: skip
def test_how_many_rejects_are_too_many(good, bad, allowed, published, build):
    assert build.summary(rows(good, bad), max_rejects=allowed).published == published
    assert (build.out / "dataset.json").exists() == published


def test_a_nights_rows_that_all_fail_keep_yesterdays_dataset(build):
    yesterday = build(rows(1000, 2)).fingerprint
    write_rows(build.manifest, rows(1000, 14))
    done = run(*build.command("--json", "--quiet"), code=3)
    summary = json.loads(done.stdout)
    assert (summary["rejected"], summary["new_rejects"], summary["published"]) == (14, 12, False)
    assert "12 of 12 new or changed rows" in done.stderr and "gone-0.png" in done.stderr and "\x1b" not in done.stderr
    with open(summary["rejects_file"]) as listed:
        assert [json.loads(line)["line"] for line in listed] == list(range(1001, 1015))
    assert mmprep.PackedDataset(build.out).fingerprint == yesterday


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slip", "error"),
    [({"model": "qwen3_5"}, UsageError), ({"limit": 19}, UsageError), ({"rows": rows(15)}, MmprepError)],
)
def test_one_slip_never_replaces_a_dataset(slip, error, build):
    before = build(rows(20)).fingerprint
    with pytest.raises(error, match="--force"):
        build.summary(**slip)
    assert mmprep.PackedDataset(build.out).fingerprint == before
    assert build.summary(**slip, force=True).fingerprint not in (None, before)


def test_other_peoples_files_are_refused_and_left_alone(build, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "dataset.json").write_text("{}")
    with pytest.raises(UsageError, match="did not write"):
        build(rows(1), out=home)
    assert [path.name for path in home.iterdir()] == ["dataset.json"]


def test_an_empty_manifest_publishes_nothing(build):
    with pytest.raises(MmprepError, match="no rows"):
        build([])


@pytest.mark.parametrize(("allowed", "text"), [(0.004, "0.4%"), (0.07, "7%"), (0.0, "0%"), (1e-7, "0.00001%")])
def test_the_allowed_share_is_printed_as_given(allowed, text, build):
    assert f"over the {text} that" in build.summary(rows(1, 1), max_rejects=allowed).error


def test_excluding_a_row_with_many_samples_is_no_loss(build, tmp_path):
    documents = [{"id": "long", "text": " ".join(map(str, range(400)))}, *({"text": f"Short {n}."} for n in range(5))]
    (listed := tmp_path / "bad.txt").touch()
    settings = {"task": "pretrain", "seq_len": 64, "rows__exclude": str(listed)}
    assert build.summary(documents, **settings).samples > 20
    with pytest.raises(MmprepError, match="--force"):
        build.summary(documents[1:], **settings)
    listed.write_text("long")
    assert build.summary(documents, **settings).samples == 5 and build.last.published
