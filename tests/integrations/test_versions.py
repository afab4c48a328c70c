"""Datasets that are built here are right on the transformers and the PyAV that each trainer pins."""

import json
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
import torch

import mmprep
from mmprep.models.text_llm import PACKS_SINCE
from tests.integrations.environments import environment, run_in, variables
from tests.integrations.test_lowest import lowest_environment
from tests.support.checkpoints import QWEN
from tests.support.media import psnr, scene, write_video
from tests.support.rows import chat, image_row, video_row, write_rows

pytestmark = pytest.mark.slow
FAMILIES = (*QWEN, "smolvlm", "llava_next", "qwen2_audio")


def write_tone(path, rate=16_000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((8000 * np.sin(np.arange(rate // 2) / 9)).astype(np.int16).tobytes())
    return str(path)


@pytest.fixture(scope="module")
def datasets(make_builder, tmp_path_factory):
    """A folder with one pack of three samples, for each chat family in each layout."""
    folder, build = tmp_path_factory.mktemp("datasets"), make_builder()
    scene(90, 60).save(build.folder / "a.png")
    visual = [image_row("a.png"), video_row(write_video(build.folder / "a.mp4", 20))]
    heard = [chat("<audio>What?", answer, audios=[write_tone(build.folder / "a.wav")]) for answer in ("A tone.", "Hm")]
    for name in FAMILIES:
        rows = [*(heard if name == "qwen2_audio" else visual), chat("What is 2 + 2?", "4")]
        small = {"image__max_pixels": 512**2} if name == "smolvlm" else {}
        for layout in ("packed", "padded"):
            dataset = build(rows, name, pack__layout=layout, **small)
            assert len(dataset.pack_samples(0)) > 1
            shutil.copytree(build.out, folder / f"{name}-{layout}")
    return folder


@pytest.mark.parametrize(
    ("name", "spelled_otherwise"),
    [("lowest", ()), ("llamafactory", ()), ("verl", ("qwen3_vl", "qwen3_5")), ("swift", ("qwen3_vl", "qwen3_5"))],
)
def test_no_pack_leaks_or_crashes_and_another_spelling_is_noticed(name, spelled_otherwise, datasets, tmp_path):
    folder = lowest_environment() if name == "lowest" else environment(name)
    run_in(folder, Path(__file__).with_name("try_version.py"), datasets, tmp_path / "found.json")
    found = json.loads((tmp_path / "found.json").read_text())
    assert set(FAMILIES) - set(found) == ({"qwen3_5"} if name == "lowest" else set())
    for family, result in found.items():
        assert result["padded"]["plain"] < 1e-4, family
        if family == "qwen3_5":
            assert "pack.layout=padded" in result["packed"]["refused"]
        else:
            assert result["packed"]["plain"] < 1e-4, family
            assert name == "llamafactory" or result["packed"]["flash"] < 1e-4, family
            assert result["packed"]["with a mask"] > 0.1, family  # A mask lets the samples see each other.
        if family in spelled_otherwise:
            assert "other tokens around video than" in result["processor"], family
        elif name == "lowest" and family != "smolvlm":  # There, a stand-in keeps its vocabulary's own pre-tokenizer.
            assert "another tokenizer" in result["processor"], family
        else:
            assert result["processor"] is None, family


@pytest.mark.parametrize(
    ("name", "release"), [("lowest", (4, 57)), ("llamafactory", (5, 6)), ("verl", (5, 10)), ("swift", (5, 19))]
)
def test_a_text_models_packs_are_refused_just_where_they_leak(name, release, tmp_path):
    folder = lowest_environment() if name == "lowest" else environment(name)
    run_in(folder, "-m", "tests.support.text_models", tmp_path / "leaks.json")
    leaking = {each for each, leak in json.loads((tmp_path / "leaks.json").read_text()).items() if not leak < 1e-4}
    assert leaking == {each for each, since in PACKS_SINCE.items() if release < since}


def refusal(folder, *arguments):
    """Return what the command line says of a usage error."""
    command = [folder / "bin/python", "-m", "mmprep", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=variables(), timeout=300)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    return " ".join(done.stderr.split())


def test_a_model_that_transformers_lacks_is_refused_with_the_fix(build):
    write_rows(build.manifest, [chat("a", "b")])
    said = refusal(lowest_environment(), *build.command(model="qwen3_5"))
    assert "has no Qwen3.5" in said and "transformers>=5.2" in said


def test_an_old_pyav_decodes_no_video_and_does_all_the_rest(build, tmp_path):
    old = environment("llamafactory")
    scene(2400, 1600).save(tmp_path / "large.jpg", quality=92)
    scene(90, 60).save(tmp_path / "small.png")
    others = [image_row("large.jpg"), image_row("small.png")]
    others.append(chat("<audio>", "a", audios=[write_tone(tmp_path / "a.wav")]))
    rows = [*others, video_row(write_video(tmp_path / "a.mp4"))]
    expected = build(rows, None, recipe="composed")

    def command(out, *more):
        return "pack", build.manifest, "--out", out, "--recipe", "composed", "--workers", 1, *more

    # A new video is refused, and so are other frames of one that is probed already.
    for arguments in (command(tmp_path / "new"), command(build.out, "--set", "video.num_frames=3")):
        assert 'pip install "av>=18.1"' in refusal(old, *arguments)
    assert not list((tmp_path / "new").glob("media/*"))

    run_in(old, "-m", "mmprep", *command(build.out, "--seq-len", 7000))
    again = mmprep.PackedDataset(build.out)
    assert again.fingerprint != expected.fingerprint and again.samples.num_rows == 4
    assert torch.equal(again.sample(3)["images"], expected.sample(3)["images"])

    write_rows(build.manifest, others)
    run_in(old, "-m", "mmprep", *command(tmp_path / "new"))
    built = mmprep.PackedDataset(tmp_path / "new")
    assert psnr(built.sample(0)["images"], expected.sample(0)["images"], peak=1 / 0.28) > 45
    assert torch.equal(built.sample(1)["images"], expected.sample(1)["images"])
    assert torch.allclose(built.sample(2)["audios"], expected.sample(2)["audios"], atol=1e-4)

    write_tone(tmp_path / "a.wav", 44_100)
    assert "Resampling audio needs PyAV 18" in refusal(old, *command(tmp_path / "new"))
