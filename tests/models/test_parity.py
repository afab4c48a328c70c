"""Each family against its own processor and its own model."""

import json
import shutil
import wave

import numpy as np
import pytest
import torch

from tests.support import real_checkpoints, reference
from tests.support.checkpoints import IS_VERSION_4, QWEN, QWEN4, SMOLVLM
from tests.support.media import scene, write_video
from tests.support.rows import chat, image_row, reasons, video_row, warning_codes


def assert_equals_qwen(dataset, rows, processor, **settings):
    assert dataset.samples.num_rows == len(rows)
    for number, row in enumerate(rows):
        theirs, metadata = reference.qwen_inputs(processor, row, **settings)
        reference.assert_same_inputs(dataset.sample(number), theirs, std=max(processor.image_processor.image_std))
        ours = [item.frame_indices for item in dataset.media(number) if item.kind == "video"]
        assert ours == [about["frames_indices"] for about in metadata]


@pytest.mark.parametrize("name", [*QWEN, *(pytest.param(name, marks=pytest.mark.slow) for name in QWEN4)])
def test_qwen_equals_its_pipeline_and_its_samples_alone(name, build, mixed_rows, processor, model):
    dataset, network = build(mixed_rows, name), model(name)
    assert_equals_qwen(dataset, mixed_rows, processor(name))
    for pack in range(len(dataset)):
        batch = dataset[pack]
        for sample, span in reference.sample_spans(dataset, pack, batch):
            theirs, _ = reference.qwen_inputs(processor(name), mixed_rows[sample])
            positions = batch["position_ids"][(slice(None), *span)]
            if not reference.has_rounded_seconds(theirs):
                assert torch.equal(positions[1:], reference.rope_positions(network, theirs))
            assert positions[0].tolist() == list(range(positions.shape[1]))
    reference.assert_packs_equal_samples_alone(network, dataset)


@pytest.fixture
def real_checkpoint(corpus, tmp_path):
    source = corpus.parent / "checkpoints"
    if not source.is_dir():
        pytest.skip("there is no folder of real checkpoints' files beside MMPREP_CORPUS")
    return lambda name: real_checkpoints.assemble(name, source, tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen3-vl-thinking", "qwen3.5"])
def test_qwens_real_files_equal_their_pipeline(name, real_checkpoint, build, mixed_rows, processor):
    folder = real_checkpoint(name)
    later_system = chat("a", "b", "c", "d")
    later_system["messages"].insert(2, {"role": "system", "content": "Now be brief."})
    thoughts = ["<think>a</think>ONE<think>b</think>TWO", "LEAD <think>a</think> tail"]
    rows = [*mixed_rows, later_system, *(chat("a", answer) for answer in thoughts)]
    dataset = build(rows, folder)

    # Qwen3-VL drops a later system turn and Qwen3.5 refuses it. The templates that think lose ONE and LEAD.
    lost = {"qwen3-vl": [6], "qwen3-vl-thinking": [7, 8], "qwen3.5": [6, 7, 8]}.get(name, [])
    assert reasons(dataset) == dict.fromkeys(lost, "template_error")
    kept = [row for line, row in enumerate(rows, 1) if line not in lost]
    assert_equals_qwen(dataset, kept, processor(folder))
    for number, row in enumerate(kept):
        answers = [turn["content"] + "<|im_end|>" for turn in row["messages"] if turn["role"] == "assistant"]
        assert reference.trained_texts(processor(folder).tokenizer, dataset.sample(number)["labels"]) == answers
        assert not warning_codes(dataset, number)


@pytest.mark.slow
def test_qwen2_audios_real_files_equal_its_processor(real_checkpoint, build, processor, tmp_path):
    folder, samples = real_checkpoint("qwen2-audio"), (8000 * np.sin(np.arange(24_000) / 9)).astype(np.int16)
    with wave.open(str(tmp_path / "tone.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    row = chat("<audio>What is this?", "A tone.", audios=["tone.wav"])
    ours = build([row], folder).sample(0)
    text = processor(folder).apply_chat_template(reference.with_parts(row), tokenize=False)
    theirs = processor(folder)(text=text, audio=[samples / 32768], sampling_rate=16_000, return_tensors="pt")
    assert torch.equal(ours["input_ids"], theirs["input_ids"])
    assert torch.allclose(ours["input_features"], theirs["input_features"], atol=1e-3)
    assert reference.trained_texts(processor(folder).tokenizer, ours["labels"]) == ["A tone.<|im_end|>"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"video__fps": 5.5, "video__max_frames": 9}, {"fps": 5.5, "max_frames": 9}),
        ({"video__num_frames": 7, "video__max_pixels": 9000}, {"nframes": 7, "max_pixels": 9000}),
        ({"video__min_pixels": 50_000}, {"min_pixels": 50_000}),
        ({"video__total_pixels": 20_000}, {"total_pixels": 20_000}),
    ],
)
def test_video_settings_mean_what_they_mean_to_qwen_vl_utils(ours, theirs, build, mixed_rows, processor, model):
    dataset = build(mixed_rows[3:], "qwen2_5_vl", **ours)
    assert_equals_qwen(dataset, mixed_rows[3:], processor("qwen2_5_vl"), video=theirs)
    reference.assert_packs_equal_samples_alone(model("qwen2_5_vl"), dataset)


def test_large_media_that_shrinks_equals_the_pipeline(build, tmp_path, processor):
    scene(3001, 2003).save(tmp_path / "photo.jpg", quality=92)
    rows = [image_row(tmp_path / "photo.jpg"), video_row(write_video(tmp_path / "large.mp4", 12, (854, 480)))]
    dataset = build(rows, image__max_pixels=200_000, video__max_pixels=131_072)
    assert_equals_qwen(dataset, rows, processor(), image={"max_pixels": 200_000}, video={"max_pixels": 131_072})


def test_windows_and_frame_lists_equal_the_pipeline(build, tmp_path, processor):
    clip = str(write_video(tmp_path / "clip.mp4", 120, fps=25))
    frames = [str(tmp_path / f"{number}.png") for number in range(5)]
    for number, frame in enumerate(frames):
        scene(210, 150, number).save(frame)
    entries = [{"video": clip, "video_start": 1.01, "video_end": 4.3}, {"video": clip, "video_start": 2}]
    rows = [video_row(entry) for entry in [*entries, {"video": frames[:4], "sample_fps": 3}]]
    for name in ("qwen2_5_vl", "qwen3_vl"):
        assert_equals_qwen(build(rows, name), rows, processor(name))
        odd = video_row({"video": frames, "sample_fps": 0.5})
        theirs, _ = reference.qwen_inputs(processor(name), odd)
        reference.assert_same_inputs(build([odd], name).sample(0), theirs, std=0.5)


def test_smolvlm_equals_its_processor(build, mixed_rows, processor, tmp_path):
    long = write_video(tmp_path / "long.mp4", 141, fps=2)
    rows = [*mixed_rows[:4], video_row(long), video_row(write_video(tmp_path / "large.mp4", 25, (1280, 720)))]
    dataset = build(rows, "smolvlm")
    for number, row in enumerate(rows):
        theirs, metadata = reference.smolvlm_inputs(processor("smolvlm"), row)
        reference.assert_same_inputs(dataset.sample(number), theirs, std=0.5)
        ours = [item.frame_indices for item in dataset.media(number) if item.kind == "video"]
        assert ours == [about["frames_indices"] for about in metadata]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_smolvlm_packs_equal_their_samples_alone(layout, build, mixed_rows, model):
    dataset = build(mixed_rows, "smolvlm", image__max_pixels=1024**2, pack__layout=layout, pack__align=8)
    reference.assert_packs_equal_samples_alone(model("smolvlm"), dataset)


def test_aligned_packs_equal_their_samples_alone(build, mixed_rows, model):
    dataset = build(mixed_rows, pack__align=64)
    assert not (dataset[0]["cu_seq_lens_q"] % 64).any()
    reference.assert_packs_equal_samples_alone(model(), dataset)


@pytest.mark.parametrize("name", ["qwen3_5", *(pytest.param(name, marks=pytest.mark.slow) for name in QWEN4)])
def test_linear_attention_is_padded_and_when_packed_does_not_leak_in_silence(name, build, mixed_rows, model):
    assert "attention_mask" in build(mixed_rows, name)[0]
    dataset = build(None, name, pack__layout="packed")
    assert {"seq_idx", "cu_seq_lens_q"} <= dataset[0].keys()
    with pytest.raises((ValueError, RuntimeError, NotImplementedError, ImportError)):
        model(name)(**dataset[0])


@pytest.mark.slow
def test_the_real_smolvlm_gives_a_low_loss_on_a_pack(build, tmp_path):
    from PIL import Image
    from transformers import AutoModelForImageTextToText

    Image.new("RGB", (64, 64), "red").save(tmp_path / "red.png")
    rows = [chat("<image>What colour is this?", "Red.", images=["red.png"]), chat("What is 2 + 2?", "4")]
    batch = build(rows, "smolvlm", image__max_pixels=512**2)[0]
    with torch.no_grad():
        assert 0 < AutoModelForImageTextToText.from_pretrained(SMOLVLM)(**batch).loss < 4


@pytest.mark.skipif(IS_VERSION_4, reason="it saves the older layout itself")
def test_the_older_checkpoint_layout_gives_the_same_dataset(build, mixed_rows, checkpoint, tmp_path):
    old = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "old")
    image = json.loads((old / "processor_config.json").read_text())["image_processor"]
    size = image.pop("size")
    image |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    config = json.loads((old / "config.json").read_text())
    (old / "config.json").write_text(json.dumps(config.pop("text_config") | config))
    (old / "preprocessor_config.json").write_text(json.dumps(image))
    (old / "chat_template.json").write_text(json.dumps({"chat_template": (old / "chat_template.jinja").read_text()}))
    for name in ("processor_config.json", "chat_template.jinja"):
        (old / name).unlink()
    assert build(mixed_rows, old).fingerprint == build(None, "qwen2_5_vl").fingerprint
