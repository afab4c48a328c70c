"""ms-swift's own templates are the oracle for the text of boxes."""

import json
import random
from pathlib import Path

import pytest
from PIL import Image

from tests.integrations.environments import environment, run_in
from tests.support import real_checkpoints
from tests.support.rows import chat

pytestmark = pytest.mark.slow
JOBS = [
    ("qwen2-vl", "qwen2_vl", "tokens"),
    ("qwen2.5-vl", "qwen2_5_vl", "tokens"),
    ("qwen2.5-vl", "qwen2_5_vl", "plain"),
    ("qwen3-vl", "qwen3_vl", "tokens"),
]
SIZES = [(333, 250), (280, 420), (401, 303), (2000, 80)]  # In the last, every odd x is a tie in thousandths.
NAMES = ["a dog", 'the "red" car', "左边的人", " x < y ", "7"]


def random_row(draw, paths):
    chosen = draw.sample(range(len(SIZES)), draw.choice([1, 2]))
    image_ids = [draw.randrange(len(chosen)) for _ in range(25)]
    unit, boxes = draw.choice(["real", "norm1"]), []
    for image_id in image_ids:
        sides = (1, 1) if unit == "norm1" else SIZES[chosen[image_id]]
        pick = draw.choice([draw.uniform, draw.uniform, draw.randint])
        (left, right), (top, bottom) = (sorted(pick(0, side) for _ in range(2)) for side in sides)
        boxes.append([left, top, right, bottom][: draw.choice([2, 4, 4])])
    objects = {"ref": draw.choices(NAMES, k=13), "bbox": boxes, "bbox_type": unit, "image_id": image_ids}
    question = "<image>" * len(chosen) + "Find <ref-object> near <bbox>."
    answer = "See " + "<ref-object><bbox> and <bbox>\n" * 12 + "Done."
    return chat(question, answer, images=[paths[number] for number in chosen], objects=objects)


def test_tokens_equal_those_of_swifts_templates(corpus, make_builder, tmp_path):
    if not (source := corpus.parent / "checkpoints").is_dir():
        pytest.skip("there is no folder of real checkpoints' files beside MMPREP_CORPUS")
    paths = [str(tmp_path / f"{number}.png") for number in range(len(SIZES))]
    for path, size in zip(paths, SIZES, strict=True):
        Image.new("RGB", size).save(path)
    draw = random.Random(0)
    rows = [random_row(draw, paths) for _ in range(16)]
    models = {name: real_checkpoints.assemble(name, source, tmp_path / name) for name in {job[0] for job in JOBS}}
    formats = {"tokens": "legacy", "plain": "new"}
    jobs = [{"model": models[name], "type": kind, "format": formats[form], "rows": rows} for name, kind, form in JOBS]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    script = Path(__file__).parent / "scripts/swift_boxes.py"
    run_in(environment("swift"), script, "jobs.json", "made.json", more={"HF_HUB_OFFLINE": "1"}, cwd=tmp_path)

    build = make_builder(tmp_path)
    for (name, _, form), theirs in zip(JOBS, json.loads((tmp_path / "made.json").read_text()), strict=True):
        dataset = build(
            rows, models[name], out=tmp_path / f"{name}-out", prompt__box_format=form, image__min_pixels=4096
        )
        lines = dataset.samples["line"].to_pylist()
        assert sorted(lines) == list(range(1, len(rows) + 1))
        for number, line in enumerate(lines):
            ours = dataset.sample(number)
            assert ours["image_grid_thw"].tolist() == theirs[line - 1]["grids"]
            assert ours["input_ids"][0].tolist() == theirs[line - 1]["ids"], (name, form, line)
