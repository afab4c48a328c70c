import os
import pickle

import numpy as np
import pytest
import torch

import mmprep
from tests.support import reference
from tests.support.checkpoints import IS_VERSION_4, WHISPER
from tests.support.media import chirp, number_in, numbered, scene, write_sound, write_video
from tests.support.rows import chat, reasons, warning_codes


def questions(rows):
    return [row | {"messages": row["messages"][:-1]} for row in rows]


def text_of(dataset, number, processor):
    return processor.tokenizer.decode(dataset.prompt(number).raw_prompt_ids)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "smolvlm"])
def test_a_left_padded_batch_generates_what_each_prompt_does_alone(name, build, mixed_rows, model):
    dataset, network = build(mixed_rows, name, task="prompt", image__max_pixels=512**2), model(name)
    assert len(dataset) == 1
    batch, options = dataset[0], {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    assert batch["attention_mask"][:, -1].all() and not batch["attention_mask"][:, 0].all() and "labels" not in batch
    assert name == "smolvlm" or IS_VERSION_4 or len(batch["position_ids"]) == 4
    together = network.generate(**batch, **options)[:, -5:]
    alone = [network.generate(**dataset.sample(sample), **options)[0, -5:] for sample in dataset.pack_samples(0)]
    assert torch.equal(together, torch.stack(alone)) and len(together.unique()) > 2


@pytest.mark.parametrize("name", ["qwen2_5_vl", "smolvlm"])
def test_a_batch_of_single_samples_goes_to_generate(name, build, mixed_rows, model):
    dataset, network = build(mixed_rows, name, task="prompt", image__max_pixels=512**2), model(name)
    samples, options = mmprep.SampleDataset(dataset), {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    batch = pickle.loads(pickle.dumps(samples.collate([samples[1], samples[3]])))  # as from a DataLoader's worker
    batch = dataset.to_device(batch.to("cpu"), "cpu")
    together = network.generate(**batch.for_generate(), **options)[:, -3:]
    alone = [network.generate(**dataset.sample(sample), **options)[0, -3:] for sample in (1, 3)]
    assert torch.equal(together, torch.stack(alone)) and batch["score"] == [0.5, None]


def test_speech_goes_to_generate_and_a_conversation_with_its_answer_does_not(build, model, tmp_path):
    samples = mmprep.SampleDataset(build([chat("a", "b")]))
    with pytest.raises(ValueError, match='the task "prompt"'):
        samples.collate([samples[0]]).for_generate()
    row = {"audio_filepath": str(write_sound(tmp_path / "a.wav", chirp(1, 16_000))), "text": "Hello"}
    samples = mmprep.SampleDataset(build([row | {"lang": "en"}], WHISPER, task="asr", out=tmp_path / "speech"))
    arguments = samples.collate([samples[0]]).for_generate()
    assert arguments.keys() == {"input_features", "attention_mask"}
    assert len(model(WHISPER).generate(**arguments, language="en", max_new_tokens=1)) == 1


def test_a_rollout_engines_inputs_give_the_stored_tokens_and_pixels(build, mixed_rows, processor, tmp_path):
    uneven = write_video(tmp_path / "vfr.mkv", milliseconds=[*range(0, 1000, 20), *range(1000, 6000, 250)])
    rows = [*mixed_rows, chat("<video>Uneven?", "Yes.", videos=[str(uneven)])]
    dataset = build(rows, task="prompt")
    for number, row in enumerate(questions(rows)):
        prompt = dataset.prompt(number)
        assert prompt.ground_truth == rows[number]["messages"][-1]["content"]
        written = processor().apply_chat_template(reference.with_parts(row), tokenize=False, add_generation_prompt=True)
        assert prompt.raw_prompt_ids == processor().tokenizer(written).input_ids
        videos = prompt.multi_modal_data.get("video", [])
        metadata = [{key: value for key, value in about.items() if key != "do_sample_frames"} for _, about in videos]
        theirs = processor()(
            text=written,
            images=prompt.multi_modal_data.get("image"),
            **({"videos": [frames for frames, _ in videos], "video_metadata": metadata} if videos else {}),
            return_tensors="pt",
            **prompt.mm_processor_kwargs,
        )
        assert all(torch.allclose(dataset.sample(number)[key], value, atol=1e-5) for key, value in theirs.items())


def test_thinking_and_the_response_prefix(build, processor):
    rows = [{"prompt": [{"role": "user", "content": "Hi"}], "reward_model": {"style": "rule", "ground_truth": [1, 2]}}]
    dataset = build(rows, "qwen3_5", task="prompt")
    assert text_of(dataset, 0, processor("qwen3_5")).endswith("assistant\n<think>\n")
    assert dataset.prompt(0).ground_truth == [1, 2] and dataset.extras(0)["reward_model"]["style"] == "rule"
    dataset = build(None, "qwen3_5", task="prompt", prompt__enable_thinking=False, prompt__response_prefix="So")
    assert text_of(dataset, 0, processor("qwen3_5")).endswith("<think>\n\n</think>\n\nSo")


def test_the_prompt_template_sees_the_row_and_never_runs_it(build, mixed_rows, processor):
    video = {"videos": mixed_rows[3]["videos"], "answer": "A"}
    rows = [
        {
            "problem": "<video>Is {{ 6 * 7 }}?",
            "options": ["A. {% raw %}", "B. No"],
            "problem_type": "multiple choice",
            **video,
        },
        {"problem": "How many?", "problem_type": "numerical", "answer": 3},
    ]
    dataset = build(rows, recipe="rl-video")
    first, second = (text_of(dataset, number, processor()) for number in range(2))
    assert "<|vision_end|>Is {{ 6 * 7 }}?\nOptions:\nA. {% raw %}\nB. No\n" in first and "option's letter" in first
    assert "Options" not in second and "a number" in second and dataset.prompt(1).ground_truth == 3
    escape = "{{ problem }}{% if options %}{{ problem.__class__.__mro__ }}{% endif %}"
    assert reasons(build(None, task="prompt", prompt__template=escape)) == {1: "template_error"}


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_cut_prompt_still_ends_with_the_generation_prompt(side, build, mixed_rows, processor, model):
    row = chat("<image>" + "word " * 40 + "<image>", images=mixed_rows[2]["images"])
    dataset = build([row], task="prompt", seq_len=100, pack__overlong=side)
    text = text_of(dataset, 0, processor())
    assert (
        text.endswith("<|im_end|>\n<|im_start|>assistant\n")
        and text.count("<|image_pad|>") == len(dataset.media(0)) == 1
    )
    assert torch.equal(dataset[0]["position_ids"][1:], model().model.get_rope_index(**dataset.sample(0))[0])


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_preprocessed_frames_stand_in_for_decoding(build, tmp_path):
    write_video(tmp_path / "a.mp4", 40)
    frames = np.stack([numbered(100 + number, np.asarray(scene(96, 64))) for number in range(4)])
    metadata = {"fps": 10.0, "frames_indices": [0, 10, 20, 30], "total_num_frames": 40}
    torch.save({"frames": torch.tensor(frames).permute(0, 3, 1, 2).float(), "metadata": metadata}, tmp_path / "a.pt")
    torch.save({"frames": Hostile(str(tmp_path / "ran"))}, tmp_path / "bad.pt")
    rows = [
        {"problem": "<video>a", "videos": ["a.mp4"], "preprocessed_video": name} for name in ("a.pt", "bad.pt", None)
    ]

    def first_numbers(dataset):
        return [number_in(dataset.media(number)[0].data[0]) for number in range(dataset.samples.num_rows)]

    dataset = build(rows, task="prompt")
    assert first_numbers(dataset) == [100, 0, 0] and warning_codes(dataset, 1) == {
        "preprocessed_unusable",
        "no_ground_truth",
    }
    assert np.array_equal(dataset.media(0)[0].data, frames) and dataset.media(0)[0].timestamps_seconds == [0, 1, 2, 3]
    assert reasons(build(None, task="prompt", video__preprocessed="only")) == {
        2: "media_unreadable",
        3: "preprocessed_missing",
    }
    assert first_numbers(build(None, task="prompt", video__preprocessed="never")) == [0, 0, 0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["qwen3_vl", "smolvlm"])
def test_saved_frames_in_uint8_shrink_to_the_budget(name, build, tmp_path):
    frames = np.stack([numbered(number, np.asarray(scene(256, 256))) for number in range(16)])
    torch.save({"frames": torch.tensor(frames).permute(0, 3, 1, 2), "metadata": {"fps": 2}}, tmp_path / "a.pt")
    rows = [{"problem": "<video>a", "preprocessed_video": "a.pt"}]
    assert len(build(rows, name, task="prompt").media(0)[0].data) == 16
    dataset = build(None, name, task="prompt", media__max_tokens_per_sample=300)
    assert 150 < dataset.samples["video_tokens"][0].as_py() <= 300
    assert warning_codes(dataset, 0) == {"media_shrunk", "no_ground_truth"}
    video = dataset.media(0)[0]
    assert [number_in(frame) for frame in video.data] == video.frame_indices


def test_a_template_keeps_the_order_of_media_and_rejects_a_missing_field(build, tmp_path):
    for name, width in (("inline", 512), ("listed", 768)):
        scene(width, 256).save(tmp_path / f"{name}.png")
    parts = [{"type": "image", "path": "inline.png"}, {"type": "image"}, {"type": "text", "text": "Which?"}]
    row = {"prompt": [{"role": "user", "content": parts}], "images": ["listed.png"]}
    template = "{{ content }}{{ hint }}{{ '!' if loud }}{{ more | default('') }}"
    dataset = build([row | {"hint": "Look."}, row], task="prompt", prompt__template=template)
    assert [item.data.shape[2] for item in dataset.media(0)] == [512, 768]
    assert reasons(dataset) == {2: "template_error"}
