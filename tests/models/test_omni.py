"""The Qwen-Omni families against their processors, and against tiny thinkers."""

import copy
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import mmprep
from mmprep.config.checkpoint import find_checkpoint
from mmprep.integrations.transformers import PackTrainer
from mmprep.media.types import Plan, View
from mmprep.models.batch_formats import Arrangement, StoredTokens
from mmprep.models.choosing import detect_family
from mmprep.oracles.flash import flash_attention
from mmprep.serving.processor import save_processor
from tests.integrations.expected import plain_loss
from tests.support import real_checkpoints, reference
from tests.support.building import run
from tests.support.media import chirp, plain_sound, scene, write_sound, write_video
from tests.support.omni_checkpoints import OMNI, make_omni
from tests.support.rows import chat, reasons
from tests.support.strict_text import StrictComparison

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:__array__ implementation")]


@pytest.fixture(scope="module", params=OMNI)
def folder(request, tmp_path_factory):
    make_omni(request.param, made := tmp_path_factory.mktemp(request.param))
    return str(made)


@cache
def thinker(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()


@cache
def processor_of(folder):
    return transformers.AutoProcessor.from_pretrained(folder)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("media")
    scene(130, 70).save(root / "picture.png")
    write_video(root / "silent.mp4", 37, fps=12)
    write_sound(root / "talk.mkv", chirp(5.317, 16_000), codec="flac", with_video=True)
    write_sound(root / "late.mkv", chirp(2, 16_000), codec="flac", with_video=True, delay=1)
    write_sound(root / "brief.mkv", chirp(2.7, 16_000), codec="flac", with_video=True)
    for name, seconds in {"long": 2.1234, "other": 1.0843, "word": 0.413}.items():
        write_sound(root / f"{name}.wav", chirp(seconds, 16_000, start_hertz=500))
    return {path.stem: str(path) for path in root.iterdir()}


@pytest.fixture(scope="module")
def rows(files):
    def row(*texts, **media):
        return chat(*texts, **{kind: [files[name] for name in names.split()] for kind, names in media.items()})

    return [
        row("What is 2 + 2?", "4"),
        row("<image>What is this?", "A picture.", images="picture"),
        row("<audio>What is this?", "A tone.", audios="long"),
        row("<audio><audio>Alike?", "Yes.", audios="other long"),
        row("<audio>Which word?", "None.", audios="word"),
        row("<video>What happens?", "Bars count.", videos="talk"),
        row("<video><audio>And here?", "The same.", videos="silent", audios="other"),
        row(
            "<audio><video><audio>",
            "All.",
            "And <image>?",
            "Still.",
            videos="talk",
            audios="other word",
            images="picture",
        ),
        row("<video>, <video>", "Two.", videos="talk brief"),
        row("<video><video>", "Mixed.", videos="talk silent"),
        row("<video>", "Late.", videos="late"),
    ]


@pytest.fixture(scope="module")
def built(folder, rows, make_builder):
    builder = make_builder()
    builder(rows, folder, video__with_audio=True, pack__seq_len=2048)
    return builder


def by_line(dataset):
    return {line: number for number, line in enumerate(dataset.samples["line"].to_pylist())}


def their_inputs(processor, row, **template_options):
    """Run qwen-vl-utils and the processor on a row that has at most one video."""
    from qwen_vl_utils import process_vision_info

    patch = processor.image_processor.patch_size
    messages = reference.with_parts(row, {"min_pixels": 3136}, {"min_pixels": 4 * (2 * patch) ** 2})
    images, videos = process_vision_info(messages, return_video_metadata=True, image_patch_size=patch)
    parts = [part for turn in messages for part in turn["content"]]
    heard = [part for part in parts if part["type"] == "audio" or part.get("video", "").endswith(".mkv")]
    options = {"audio": [plain_sound(part[part["type"]])[0][0] for part in heard] or None}
    if videos:
        ((frames, about),) = videos
        options |= {"videos": [frames], "fps": len(frames) / about["total_num_frames"] * about["fps"]}
    if any("video" in part for part in heard):
        owners = [0 if "video" in part else None for part in heard]
        options |= {"load_audio_from_video": True, "audio_from_video_indices": owners}
    text = processor.apply_chat_template(messages, tokenize=False, **template_options)
    return processor(text=text, images=images, do_resize=False, return_tensors="pt", **options)


def assert_rows_equal_the_processors(dataset, rows, processor):
    for line, row in enumerate(rows, 1):
        ours, theirs = dataset.sample(by_line(dataset)[line]), their_inputs(processor, row)
        assert ours.pop("use_audio_in_video", False) == any("talk" in path for path in row.get("videos", ()))
        if "input_features" in theirs:
            torch.testing.assert_close(ours.pop("input_features"), theirs.pop("input_features"), atol=5e-3, rtol=0)
        reference.assert_same_inputs(ours, theirs, std=processor.image_processor.image_std[0])
        answers = [turn["content"] + "<|im_end|>" for turn in row["messages"][1::2]]
        assert reference.trained_texts(processor.tokenizer, ours["labels"]) == answers


def assert_verified(out, count):
    found = list(StrictComparison(str(out), model=None, recipe_template=False).check(99))
    assert len(found) == count
    for finding in found:
        assert finding.verdict in ("same", "on purpose"), finding
        assert {"ids", "positions", "pack logits"} <= set(finding.checked), finding


def test_samples_equal_the_processors(built, rows, folder):
    assert_rows_equal_the_processors(mmprep.PackedDataset(built.out), rows[:8], processor_of(folder))


def test_sound_that_the_model_would_misplace_is_rejected(built):
    assert reasons(mmprep.PackedDataset(built.out)) == dict.fromkeys((10, 11), "sound_not_interleaved")


@pytest.mark.slow
def test_packs_are_exact_under_flash_attention(built, folder):
    with flash_attention(thinker(folder)):
        reference.assert_packs_equal_samples_alone(thinker(folder), mmprep.PackedDataset(built.out))


def test_batches_equal_their_samples_alone(built, folder, rows, build):
    reference.assert_packs_equal_samples_alone(thinker(folder), mmprep.PackedDataset(built.out))
    padded = build(rows, folder, video__with_audio=True, pack__layout="padded")
    reference.assert_packs_equal_samples_alone(thinker(folder), padded)


def test_dummy_media_leaves_the_loss_as_it_is(built, folder):
    plain, filled = mmprep.PackedDataset(built.out), mmprep.PackedDataset(built.out, dummy_media=True)
    for pack in range(len(plain)):
        assert {"pixel_values", "pixel_values_videos", "input_features"} <= filled[pack].keys()
        torch.testing.assert_close(thinker(folder)(**filled[pack]).loss, thinker(folder)(**plain[pack]).loss)


def test_pack_trainer_gives_the_plain_loss_and_keeps_positions_exact(built, folder, tmp_path, monkeypatch):
    dataset, network = mmprep.PackedDataset(built.out), copy.deepcopy(thinker(folder))
    options = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "max_steps": 1}
    arguments = transformers.TrainingArguments(tmp_path, gradient_accumulation_steps=len(dataset), **options)
    trainer = PackTrainer(network, arguments, train_dataset=dataset)
    assert trainer.train().training_loss == pytest.approx(plain_loss(copy.deepcopy(thinker(folder)), dataset), 1e-4)

    batch = dataset[0]
    plugin = SimpleNamespace(hf_ds_config=SimpleNamespace(dtype=lambda: torch.bfloat16))
    monkeypatch.setattr(type(trainer.accelerator.state), "deepspeed_plugin", plugin)
    trainer.is_deepspeed_enabled = True
    torch.testing.assert_close(trainer._prepare_inputs(batch)["position_ids"], batch["position_ids"], atol=0, rtol=0)


def test_an_older_transformers_gets_samples_and_no_batches(built, monkeypatch):
    monkeypatch.setattr("mmprep.models.transformers_versions.installed_release", lambda: (4, 57))
    dataset = mmprep.PackedDataset(built.out)
    assert "input_ids" in dataset.sample(0)
    with pytest.raises(mmprep.DatasetError, match=r"transformers>=5\.27"):
        dataset[0]


def test_verify_compares_everything(built):
    assert_verified(built.out, 9)


def test_show_names_a_video_and_its_track(built):
    shown = run("show", built.out, by_line(mmprep.PackedDataset(built.out))[6]).stdout
    assert shown.index("<video 10×") < shown.index("<audio 5.32 s") < shown.index("What happens?")
    assert "_pad|>" not in shown


def test_the_saved_processor_suits_the_dataset(built, folder, tmp_path):
    dataset = mmprep.PackedDataset(built.out)
    saved = save_processor(dataset.stored.reader, str(tmp_path / "served"), model=None)
    assert "omni_timing" in {caveat.code for caveat in saved.caveats}
    served = transformers.AutoProcessor.from_pretrained(saved.out)
    assert served.image_processor.size["longest_edge"] == 1024 * (2 * served.image_processor.patch_size) ** 2
    dataset.check_processor(served)
    served.position_id_per_seconds = 7
    with pytest.raises(mmprep.MmprepError, match="position_id_per_seconds"):
        dataset.check_processor(served)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_cut_keeps_or_drops_a_video_with_its_track(side, built, folder, rows, files, build):
    whole = mmprep.PackedDataset(built.out)
    limit = whole.samples["length"][by_line(whole)[9]].as_py() - 25
    row = chat("<video>", "One.", "<video>", "Two.", videos=[files["talk"], files["brief"]])
    dataset = build([row], folder, video__with_audio=True, pack__seq_len=limit, pack__overlong=side)
    video, track = dataset.media(0)
    assert (video.kind, len(track.data)) == ("video", 43_200 if side == "left" else 85_072)
    assert_verified(build.out, 1)


def test_prompts_generate_as_the_processors_do(folder, rows, build):
    dataset = build(rows[5:8], folder, video__with_audio=True, task="prompt")
    processor, options = processor_of(folder), {"max_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    together = torch.stack(thinker(folder).generate(**dataset[0], **options).logits, 1)
    for row, number in enumerate(dataset.pack_samples(0)):
        alone = torch.stack(thinker(folder).generate(**dataset.sample(number), **options).logits, 1)
        torch.testing.assert_close(together[row], alone[0], atol=1e-3, rtol=0)
    prompt = dataset.prompt(by_line(dataset)[1])
    text = processor.apply_chat_template(reference.with_parts(rows[5])[:1], tokenize=False, add_generation_prompt=True)
    assert prompt.raw_prompt_ids == processor.tokenizer.encode(text)
    assert prompt.mm_processor_kwargs["use_audio_in_video"]
    assert prompt.mm_processor_kwargs["fps"] == pytest.approx(10 / 5.3)


def test_order_and_positions_at_any_rate(folder):
    """Sparse frames, tracks that end early or late, and times on which float32 and float64 disagree."""
    family, processor, random = detect_family(find_checkpoint(folder)), processor_of(folder), np.random.default_rng(0)
    tokenizer = processor.tokenizer
    settings = {name: getattr(processor, name) for name in ("position_id_per_seconds", "seconds_per_chunk")}
    for _ in range(150):
        steps, rows, columns = random.integers(1, (16, 4, 4)).tolist()
        size, frames = (rows * family.unit, columns * family.unit), int(random.integers(2 * steps, 600))
        fps = float(random.choice([10, 13, 24, 25, 30, 30_000 / 1001]))
        video = Plan(
            "video", size, (View((size,)),), frame_indices=(0,) * 2 * steps, source_fps=fps, source_frames=frames
        )
        mel_frames = int(random.integers(4, 20 + 150 * frames / fps))
        plans = [video, Plan("audio", samples=160 * mel_frames, is_track=True)] * 2
        grid, seconds = torch.tensor([[steps, 2 * rows, 2 * columns]]), 2 / (2 * steps / frames * fps)
        theirs = processor.replace_video_with_audio_token(
            {"video_grid_thw": grid, "video_second_per_grid": [seconds]},
            0,
            {"num_audio_tokens": [processor._get_num_audio_tokens(160 * mel_frames)]},
            0,
            **settings,
        )
        (ours,), *_ = family.expand_all(plans, tokenizer.convert_ids_to_tokens)
        pads = "<|video_pad|>", "<|audio_pad|>"
        written = "".join(pads[owner] * length for owner, length in zip(ours.owners, ours.runs, strict=True))
        assert f"<|audio_start|>{written}<|audio_end|>" == theirs

        ids = torch.tensor([tokenizer.encode(f"a b<|vision_start|>{theirs}<|vision_end|>" * 2 + "c d")])
        types = np.isin(ids[0], tokenizer.convert_tokens_to_ids(pads)).astype(np.uint8)
        stored = family.positions_of(ids[0].numpy(), types, [], plans)
        tokens = StoredTokens(np.array([len(types)]), ids[0].numpy(), types, stored.T)
        positions = family.batch_format.token_inputs(tokens, Arrangement(kind="packed", pad_token_id=0))["position_ids"]
        lengths, times = torch.tensor([mel_frames] * 2), torch.tensor([seconds] * 2)
        expected, _ = thinker(folder).get_rope_index(ids, None, grid.repeat(2, 1), ids >= 0, True, lengths, times)
        torch.testing.assert_close(torch.from_numpy(positions[1:]), expected, atol=0, rtol=0)


def test_the_real_files_of_a_whole_checkpoint(corpus, rows, build, tmp_path):
    if not (source := corpus.parent / "checkpoints").is_dir():
        pytest.skip("there is no folder of real checkpoints' files beside MMPREP_CORPUS")
    real = real_checkpoints.assemble("qwen2.5-omni", source, tmp_path / "real")
    dataset = build(rows[:8], real, recipe="qwen2.5-omni", video__with_audio=True)
    assert_rows_equal_the_processors(dataset, rows[:8], processor_of(real))
    assert_verified(build.out, 8)
