"""A Hugging Face dataset is read as `datasets` reads it: from the hub, from a clone, and from `save_to_disk`."""

import json
import os
import random
import shutil

import datasets
import huggingface_hub
import pytest

import mmprep
from mmprep.errors import UsageError
from mmprep.io import locations
from mmprep.sources.discovery.finding import find
from mmprep.sources.reading import read_records
from tests.support.building import run, run_json
from tests.support.hub import DATASET, serving_hub
from tests.support.media import scene
from tests.support.rows import write_rows

HUB_NAME = f"hf://datasets/{DATASET}"
QUIET = ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_IMPLICIT_TOKEN")


def table(label, count=2):
    return datasets.Dataset.from_list([{"question": f"{label} {n}", "answer": "a"} for n in range(count)])


def write(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (table(path).to_parquet if path.endswith(".parquet") else table(path).to_json)(folder / path)


def write_card(folder, *configs):
    huggingface_hub.DatasetCard(f"---\n{json.dumps({'configs': configs})}\n---\n# Pets").save(folder / "README.md")


def config(name, **more):
    files = [{"split": split, "path": f"{name}/{split}-*"} for split in ("train", "validation", "test")]
    return {"config_name": name, "data_files": files} | more


def shards(folder, *splits):
    return [
        f"{folder}/{split}-0000{n}-of-00002.parquet"
        for split in splits or ("train", "validation", "test")
        for n in (0, 1)
    ]


def ours(name, key="question", **options):
    rows = {}
    for manifest in find(str(name), **options).manifests:
        rows.setdefault(manifest.split, []).extend(record.fields()[key] for record in read_records(manifest.location))
    return rows


def kept(loaded):
    return {split: list(loaded[split]["question"]) for split in ("train", "validation") if split in loaded}


@pytest.fixture
def clone(tmp_path):
    (folder := tmp_path / "pets").mkdir()
    return folder


@pytest.fixture
def theirs(clone, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return lambda *name: kept(datasets.load_dataset(str(clone), *name, cache_dir=str(tmp_path / "cache")))


@pytest.fixture
def hub(monkeypatch):
    with serving_hub() as server:
        constants = huggingface_hub.constants  # It has read HF_ENDPOINT into these two when it was imported.
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        assert huggingface_hub.hf_hub_url(DATASET, "a").startswith(server.url)
        for name in QUIET:
            monkeypatch.setattr(constants, name, True)
        locations._filesystem.cache_clear()
        yield server
        locations._filesystem.cache_clear()


def test_a_clone_without_a_card(clone, theirs):
    write(clone, *shards("data"))
    assert ours(clone) == theirs()
    (note,) = find(str(clone)).notes
    assert "split 'test' is left out" in note
    with pytest.raises(UsageError, match="held-out"):
        find(str(clone / "data"))
    (clone / shards("data")[1]).unlink()
    with pytest.raises(UsageError, match="only 1 of the 2 files of data/train"):
        find(str(clone))


def test_configs_are_chosen_by_name_or_by_default(clone, theirs):
    write(clone, *shards("cats"), *shards("dogs"), "lists/b.parquet", "lists/a.parquet", "lists/c.parquet")
    listed = {"config_name": "listed", "data_dir": "lists", "data_files": ["b.parquet", "a.parquet"]}
    write_card(clone, config("cats"), config("dogs"), listed)
    with pytest.raises(UsageError, match=f"as in {clone}/cats. Its configs are cats, dogs, listed"):
        find(str(clone))
    with pytest.raises(UsageError, match=r"no manifest at .*birds.*cats, dogs, listed"):
        find(str(clone / "birds"))
    assert ours(clone / "dogs") == theirs("dogs")
    assert ours(clone / "listed") == theirs("listed")
    write_card(clone, config("cats", default=True), config("dogs"))
    assert ours(clone) == theirs()
    assert "not dogs" in find(str(clone)).notes[0]


def test_splits_by_the_names_of_files(clone, theirs):
    write(clone, "train.jsonl", "dev.jsonl", "test.jsonl", "eval.jsonl")
    with pytest.raises(UsageError, match="held-out"):
        find(str(clone))
    (clone / "README.md").write_text("---\nlicense: mit\n---\n")
    expected = theirs()
    for name in ("scan.png", "scan.txt", "metadata.csv"):
        (clone / name).touch()
    assert ours(clone) == expected


def their_files(folder):
    patterns = datasets.data_files.get_data_patterns(str(folder))
    files = datasets.data_files.DataFilesDict.from_patterns(patterns, str(folder))
    return {str(split): set(paths) for split, paths in files.items()}


def our_files(folder):
    files = {}
    for manifest in find(str(folder)).manifests:
        files.setdefault(manifest.split, set()).add(manifest.location)
    return files


def random_layout(draw):
    words = ["train"] * 8 + [
        "training",
        "val",
        "dev",
        "validation",
        "test",
        "evaluation",
        "eval",
        "latest",
        "a",
        "b",
    ] * 2

    def name():
        return draw.choice(["{}", "{}", "{}_like", "x-{}", "{}2017", "v1.{}", "{}s"]).format(draw.choice(words))

    def path():
        if draw.random() < 0.05:
            return f"data/{draw.choice(words)}-00000-of-00001.jsonl"
        folders = [draw.choice(["data", "data", "en", "__old__", name()]) for _ in range(draw.randrange(3))]
        return "/".join([*folders, f"{name()}.jsonl"])

    return [path() for _ in range(draw.randrange(1, 5))]


@pytest.mark.slow
def test_any_layout_has_the_splits_that_datasets_gives_it(tmp_path):
    draw, compared = random.Random(0), 0
    layouts = [["data/train.jsonl", other] for other in ("data/evaluation.jsonl", "data/__old__/train.jsonl")]
    layouts += [["train/a.jsonl", "test/train_like.jsonl"], ["data/a.jsonl", "data/__old__/b.jsonl"]]
    for number, layout in enumerate(layouts + [random_layout(draw) for _ in range(150)]):
        folder = tmp_path / str(number)
        for path in [*layout, "README.md"]:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text("---\nlicense: mit\n---\n" if path == "README.md" else "{}\n")
        try:
            expected = their_files(folder)
        except FileNotFoundError:
            expected = {}
        trained = expected.pop("train", set()) | expected.pop("training", set())
        if not trained or any(trained & held_out for held_out in expected.values()):
            with pytest.raises(UsageError):
                find(str(folder))
            continue
        found = our_files(folder)
        validation = set().union(*(expected.get(split, ()) for split in ("validation", "val", "dev")))
        assert (found["train"], found.get("validation", set())) == (trained, validation), layout
        compared += 1
    assert compared > 60


def test_a_card_is_followed_wherever_its_files_lie(clone, theirs):
    write(clone, "a.jsonl", "b.jsonl", "more/c.jsonl", "more/__old__/d.jsonl")
    files = [{"split": "train", "path": ["a.jsonl", "more/**"]}, {"split": "test", "path": "b.jsonl"}]
    write_card(clone, {"config_name": "default", "data_files": files})
    assert ours(clone) == theirs()
    write_card(clone, {"config_name": "default", "data_files": files, "filters": [["answer", "==", "b"]]})
    with pytest.raises(UsageError, match="only some rows"):
        find(str(clone))


def test_a_held_out_name_that_datasets_does_not_know_is_not_trained_on(clone):
    write(clone, "data/Train.jsonl", "data/Test.jsonl")
    write_card(clone)
    with pytest.raises(UsageError, match=r"held-out data \(data/Test.jsonl"):
        find(str(clone))


def test_the_hubs_partial_copy_is_read_only_if_it_is_named(hub, clone):
    write(clone, "default/partial-train/0000.parquet", "default/partial-test/0000.parquet")
    hub.commit(clone, "refs/convert/parquet")
    copy = f"{HUB_NAME}@refs/convert/parquet"
    for name in (copy, f"{copy}/default", f"{copy}/default/*train/*.parquet"):
        with pytest.raises(UsageError, match="first 5 GB") as refusal:
            find(name)
    advised = str(refusal.value).rpartition(" ")[2].removesuffix(".")
    for name in (advised, f"{copy}/default/partial-train/*.parquet", f"{copy}/default/partial-train/0000.parquet"):
        assert len(find(name).manifests) == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([{"split": "test", "path": "data/test-*"}], "no train split, only test"),
        ([{"split": "train", "path": "gone/*"}], r"no file that matches gone/\*"),
        ([{"split": "train", "path": "data/*"}, {"split": "test", "path": "data/test-*"}], "and into another"),
        ([{"split": "train", "path": "../other/*"}], "outside the dataset"),
        ([{"split": "train"}], "'path' is missing"),
        (7, "cannot be read as a dataset's card"),
    ],
)
def test_a_card_that_cannot_be_followed(clone, files, message):
    write(clone, *shards("data"))
    write_card(clone, {"config_name": "default", "data_files": files})
    with pytest.raises(UsageError, match=message):
        find(str(clone))


def test_pointers_and_scripts_are_refused_with_a_fix(clone):
    (clone / "pets.py").write_text(f"open({str(clone / 'ran')!r}, 'w')")
    for _ in ("without a card", "with one"):
        with pytest.raises(UsageError, match=r"its script pets.py.*refs/convert/parquet"):
            find(str(clone))
        (clone / "README.md").write_text("---\nlicense: mit\n---\n")
    write(clone, *shards("data"))
    assert len(find(str(clone)).manifests) == 4 and not (clone / "ran").exists()
    (clone / shards("data")[1]).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(UsageError, match="git lfs pull"):
        find(str(clone))


def test_save_to_disk(clone):
    saved = datasets.DatasetDict({split: table(split, 6) for split in ("test", "validation", "train")})
    saved.save_to_disk(clone, num_shards=dict.fromkeys(saved, 3))
    shutil.copy(clone / "test/data-00000-of-00003.arrow", clone / "train/cache-0123.arrow")  # as `map` leaves it
    state = json.loads((clone / "train/state.json").read_text())
    (clone / "train/state.json").write_text(json.dumps(state | {"_data_files": state["_data_files"][::-1]}))
    assert ours(clone) == kept(datasets.load_from_disk(clone))
    assert ours(clone / "test") == {"train": list(saved["test"]["question"])}
    (clone / "train/data-00001-of-00003.arrow").unlink()
    with pytest.raises(UsageError, match="lacks train/data-00001"):
        find(str(clone))


def test_a_hub_dataset_is_read_at_one_commit(hub, clone, theirs):
    write(clone, *shards("cats"), *shards("dogs"))
    write_card(clone, config("cats", default=True), config("dogs"))
    first, cats = hub.commit(clone), theirs()
    assert hub.commit(clone, "refs/convert/parquet") == find(f"{HUB_NAME}@refs/convert/parquet/dogs").revision
    assert ours(f"{HUB_NAME}/dogs") == theirs("dogs")
    assert ours(f"{HUB_NAME}/cats/train-*") == ours(f"{HUB_NAME}/cats/train-0000{{0..1}}-of-00002.parquet")
    found = find(HUB_NAME)
    assert found.revision == first

    table("new").to_parquet(clone / shards("cats")[0])
    second = hub.commit(clone)
    assert next(read_records(found.manifests[0].location)).fields()["question"] == cats["train"][0]
    assert ours(HUB_NAME, pinned_revision=first) == ours(f"{HUB_NAME}@{first}") == cats
    assert ours(HUB_NAME)["train"][0] == "new 0"
    assert find(f"{HUB_NAME}@main", pinned_revision=first).revision == second


def test_a_folder_on_the_hub_is_not_listed_anew_for_each_file(hub, clone):
    for number in range(10):
        (clone / f"{number}.txt").write_text("a")
    root = f"{HUB_NAME}@{hub.commit(clone)}"
    assert all(locations.describe_object(f"{root}/{number}.txt")[1] for number in range(10))
    assert sum("/tree/" in path for path in hub.requests) == 1


def test_what_the_hub_does_not_have(hub, clone):
    write(clone, *shards("cats"))
    write_card(clone, config("cats"))
    hub.commit(clone)
    for name, message in {
        "hf://datasets/pets": "OWNER/NAME",
        "hf://datasets/owner/other": "could not be fetched.*HTTP 404",
        f"{HUB_NAME}@v9": "Revision 'v9'",
        f"{HUB_NAME}@{'0' * 40}": "The hub has no",
        f"{HUB_NAME}/dogs": "Its configs are cats",
    }.items():
        with pytest.raises(UsageError, match=message):
            find(name)


@pytest.mark.slow
def test_a_build_keeps_the_commit_of_an_imagefolder_on_the_hub(clone, build, request):
    for number, split in enumerate(("train", "validation", "test")):
        (clone / split).mkdir()
        scene(64, 64, number).save(clone / split / "a.png")
        write_rows(clone / split / "metadata.jsonl", [{"file_name": "a.png", "text": split}])
    local = build(manifests=[clone], out=build.folder / "local")
    hub = request.getfixturevalue("hub")  # only now, since the checkpoint's tokenizer comes from the real one
    first, build.manifest = hub.commit(clone), HUB_NAME
    environment = os.environ | dict.fromkeys(QUIET, "1") | {"HF_ENDPOINT": hub.url}
    assert "'test' is left out" in run(*build.command(), env=environment).stderr
    assert first in (build.out / "dataset.json").read_text()
    assert mmprep.PackedDataset(build.out)[0]["pixel_values"].equal(local[0]["pixel_values"])
    assert len(mmprep.PackedDataset(build.out, split="validation").samples) == 1

    scene(64, 64, 9).save(clone / "train/a.png")
    hub.commit(clone)
    assert run_json(*build.command(), env=environment)["rows_read"] == 0
    assert mmprep.PackedDataset(build.out)[0]["pixel_values"].equal(local[0]["pixel_values"])
    build.manifest = f"{HUB_NAME}@main"
    run(*build.command(), env=environment)
    assert not mmprep.PackedDataset(build.out)[0]["pixel_values"].equal(local[0]["pixel_values"])
