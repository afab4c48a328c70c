"""vLLM's own loader and processor, given the printed flags and the source files, make the prompts that were trained."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.integrations.environments import ROOT, run_in, vllm_environment
from tests.serving.test_processor import codes, save
from tests.support.media import scene, write_video
from tests.support.rows import image_row, video_row

pytestmark = pytest.mark.slow
SCRIPT = ROOT / "tests/integrations/scripts/vllm_prompts.py"
RECIPES = {
    "defaults": {},
    "budget": {"video__fps": 3, "video__max_frames": 14, "video__total_pixels": 900_000, "image__max_pixels": 90_000},
    "frame limit": {"video__fps": 1, "video__max_pixels": 50_000},
    "count": {"video__num_frames": 7, "video__max_pixels": 200_000},
}
CASES = [(name, recipe) for name in ("qwen3_vl", "qwen2_5_vl") for recipe in RECIPES]
FRAMES = (9, 47, 77)  # at 10 a second: under the fewest to take, and an odd number at the recipe's rate


def flags_of(saved):
    flags = dict(zip(saved["vllm"][::2], saved["vllm"][1::2], strict=True))
    return {flag: json.loads(value) for flag, value in flags.items() if flag != "--chat-template"}


def request_for_stored_frames(dataset, number, folder):
    """This is what `dataset.prompt` gives an engine, and what verl's rollout is given."""
    prompt = dataset.prompt(number)
    ((frames, metadata),) = prompt.multi_modal_data["video"]
    np.save(path := folder / "frames.npy", frames)
    about = {"frames": str(path), "metadata": metadata}
    return about | {"ids": prompt.raw_prompt_ids, "arguments": prompt.mm_processor_kwargs}


@pytest.fixture(scope="module")
def served(make_builder, checkpoint, tmp_path_factory):
    """Return each case's dataset, and the ids that vLLM makes: for each source file, and for one video's frames."""
    folder = tmp_path_factory.mktemp("served")
    scene(700, 500).save(image := folder / "a.png")
    files = [("image", image), *(("video", write_video(folder / f"{n}.mp4", n, (640, 384), fps=10)) for n in FRAMES)]
    rows = [image_row(path) if kind == "image" else video_row(path) for kind, path in files]
    datasets, requests = {}, []
    for name, recipe in CASES:
        build = make_builder()
        dataset = datasets[name, recipe] = build(rows, name, task="prompt", **RECIPES[recipe])
        prompts = [
            {kind: str(path), "ids": dataset.prompt(number).raw_prompt_ids, "arguments": {}}
            for number, (kind, path) in enumerate(files)
        ]
        prompts.append(request_for_stored_frames(dataset, len(files) - 1, build.folder))
        flags = flags_of(save(build))
        assert "--limit-mm-per-prompt" not in flags
        requests.append({"model": checkpoint(name), "flags": flags, "prompts": prompts})
    (folder / "requests.json").write_text(json.dumps(requests))
    quiet = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_CACHE_ROOT": str(folder)}
    run_in(vllm_environment(), SCRIPT, "requests.json", "ids.json", more=quiet, cwd=folder)
    ids = json.loads(Path(folder, "ids.json").read_text())
    return {case: (datasets[case], own) for case, own in zip(CASES, ids, strict=True)}


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_the_served_prompt_is_the_trained_one(case, served, processor):
    dataset, (*of_files, of_frames) = served[case]
    trained = [dataset.sample(number)["input_ids"][0].tolist() for number in range(len(of_files))]
    digits = processor(case[0]).tokenizer.convert_tokens_to_ids(list("0123456789"))

    def without_times(ids):
        return [None if token in digits else token for token in ids]

    assert list(map(without_times, of_files)) == list(map(without_times, trained))
    assert of_frames == trained[-1]


def test_the_flags_refuse_videos_that_they_cannot_size(build, tmp_path):
    build([video_row(write_video(tmp_path / "small.mp4", 30, (160, 96)))], video__min_pixels=50_000)
    saved = save(build)
    assert "vllm_video_size" in codes(saved) and flags_of(saved)["--limit-mm-per-prompt"] == {"video": 0}
    build(video__min_pixels=1024)
    assert "--limit-mm-per-prompt" not in flags_of(save(build))
