"""A project that is copied or moved, and built again with its stored recipe, reads its own files."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

import mmprep
from mmprep.common.reporter import Reporter
from mmprep.config.loading import load_recipe
from mmprep.config.recipe import Recipe
from mmprep.dataset.folder import Folder
from mmprep.dataset.version import load_version
from mmprep.errors import UsageError
from mmprep.pipeline.history import LastBuild, Move, find_move
from mmprep.pipeline.options import BuildOptions
from mmprep.pipeline.run import run_build
from tests.support.media import scene
from tests.support.rows import chat, image_row, write_rows

RECIPE = """
model = "model"
rows.exclude = "lists/bad.txt"
[[sources]]
path = "data/*.jsonl"
media_root = "pictures"
[[sources]]
path = "{shared}"
"""


def fill(project, number):
    for name in ("data", "lists", "pictures"):
        (project / name).mkdir(parents=True, exist_ok=True)
    write_rows(
        project / "data/train.jsonl",
        [image_row("a.png", id=f"own {number}"), chat("q", "0", id="0"), chat("q", "1", id="1")],
    )
    (project / "lists/bad.txt").write_text(str(number))
    scene(256, 256, number).save(project / "pictures/a.png")


def pack(build, out, **options):
    run_build(BuildOptions(manifests=(), out=str(out), **options), build.executor, Reporter())
    return mmprep.PackedDataset(out)


def assert_is_of(dataset, number):
    assert dataset.samples["id"].to_pylist() == [f"own {number}", str(1 - number), "shared"]
    assert np.array_equal(dataset.media(0)[0].data[0], scene(256, 256, number))


@pytest.fixture
def project(build, tmp_path):
    fill(project := tmp_path / "first", 0)
    shutil.copytree(build.checkpoint("qwen3_vl"), project / "model")
    shared = write_rows(tmp_path / "shared.jsonl", [chat("q", "s", id="shared")])
    (project / "recipe.toml").write_text(RECIPE.format(shared=shared))
    assert_is_of(pack(build, project / "out/shards", recipe=str(project / "recipe.toml")), 0)
    return project


@pytest.mark.parametrize("has_work", [True, False], ids=["with work", "without work"])
@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move])
def test_a_copy_reads_its_own_sources_list_and_media(carry, has_work, project, build, tmp_path):
    (tmp_path / "deeper").mkdir()
    fill(second := Path(carry(project, tmp_path / "deeper/second")), 1)
    if not has_work:  # All the paths are then relative, also that of a source outside the project.
        shutil.rmtree(second / "out/shards/work")
        shutil.copy(tmp_path / "shared.jsonl", tmp_path / "deeper")
    assert_is_of(pack(build, second / "out/shards"), 1)
    assert load_version(Folder(str(second / "out/shards"))).model.name == str(second / "model")
    if project.exists():
        assert_is_of(pack(build, project / "out/shards"), 0)


@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move])
def test_a_copy_of_what_the_last_release_built_reads_its_own_too(carry, project, build, tmp_path):
    """That stored absolute paths, and did not say where it lay."""
    folder = Folder(str(project / "out/shards"))
    released = msgspec.structs.replace(load_version(folder), location=msgspec.UNSET)
    (tmp_path / "deeper").mkdir()
    second = Path(carry(project, tmp_path / "deeper/second"))
    assert find_move(released, LastBuild(), str(second / "out/shards")) == Move(project, second)


def test_a_dataset_that_is_moved_alone_keeps_its_inputs(project, build, tmp_path):
    (tmp_path / "elsewhere/out").mkdir(parents=True)
    shutil.move(project / "out/shards", moved := tmp_path / "elsewhere/out/shards")
    fill(project, 1)
    assert_is_of(pack(build, moved), 1)


def test_a_copy_that_lacks_its_list_does_not_take_the_originals(project, build, tmp_path):
    second = shutil.copytree(project, tmp_path / "second", ignore=shutil.ignore_patterns("bad.txt"))
    with pytest.raises(UsageError, match=r"second/lists/bad.txt, which cannot be read"):
        pack(build, second / "out/shards")


def test_the_defaults_that_an_earlier_release_stored_are_not_taken_for_choices():
    stored = json.loads((Path(__file__).parents[1] / "release/0.1.0/datasets/whisper-asr/dataset.json").read_text())
    given = stored["recipe_as_given"]
    given["audio"]["language"], given["prompt"]["placeholders"] = "en", "lenient"
    recipe = load_recipe(name=None, stored=given)
    assert (recipe.audio.language, recipe.prompt.placeholders) == (None, Recipe().prompt.placeholders)
    assert recipe.composed == Recipe().composed
    given["prompt"]["text_boxes"], given["composed"] = None, {}  # Today's recipes have that key.
    recipe = load_recipe(name=None, stored=given)
    assert (recipe.audio.language, recipe.prompt.placeholders) == ("en", "lenient")
