import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mmprep.config.recipe import ComposedSettings, ImageSettings, Recipe
from mmprep.media.types import Plan
from mmprep.models.composed import Composed
from tests.support import reference
from tests.support.checkpoints import VOCABULARY
from tests.support.media import chirp, number_in, plain_decode, psnr, scene, write_sound
from tests.support.rows import chat, image_row, video_row, warning_codes

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}


def family(**settings):
    return Composed.from_recipe(Recipe(composed=ComposedSettings(tokenizer="any", **settings)), None)


def audio_tokens(samples, **settings):
    return family(**settings).media_tokens(Plan("audio", samples=samples))


@pytest.mark.parametrize("samples", [400, 719, 720, 16_000, 16_159, 16_160, 33_333, 480_000])
@torch.no_grad()
def test_audio_token_counts_equal_the_encoders_output_lengths(samples):
    sound = np.zeros(samples, np.float32)
    config = transformers.WhisperConfig(d_model=16, encoder_layers=1, encoder_attention_heads=1, encoder_ffn_dim=16)
    encoder = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    features = transformers.WhisperFeatureExtractor()(
        sound, padding="longest", sampling_rate=16_000, return_tensors="pt"
    )
    assert (
        audio_tokens(samples, whisper_frames="extractor")
        == encoder.conv2(encoder.conv1(features["input_features"])).shape[-1]
    )
    # NeMo's preprocessor is a centred short-time Fourier transform that keeps every frame.
    frames = torch.stft(torch.tensor(sound), 400, 160, window=torch.hann_window(400), return_complex=True).shape[-1]
    assert audio_tokens(samples) == encoder.conv2(torch.zeros(1, 16, frames)).shape[-1]
    whole = encoder(torch.zeros(1, 80, 3000)).last_hidden_state.shape[1]
    assert [audio_tokens(samples, audio_fixed_seconds=30, whisper_frames=f) for f in ("extractor", "nemo")] == [
        whole,
        1501,
    ]
    wavlm = transformers.WavLMModel(transformers.WavLMConfig(conv_dim=[8] * 7, **TINY)).eval()
    assert audio_tokens(samples, audio_encoder="wavlm") == wavlm(torch.tensor(sound)[None]).last_hidden_state.shape[1]


@pytest.mark.parametrize(("mels", "length", "strides"), [(128, 1024, (10, 10)), (64, 300, (16, 7)), (80, 101, (9, 16))])
def test_ast_token_counts(mels, length, strides):
    config = transformers.ASTConfig(
        num_mel_bins=mels, max_length=length, frequency_stride=strides[0], time_stride=strides[1], **TINY
    )
    settings = {
        "ast_mels": mels,
        "ast_max_length": length,
        "ast_frequency_stride": strides[0],
        "ast_time_stride": strides[1],
    }
    theirs = transformers.ASTModel(config)(torch.zeros(1, length, mels)).last_hidden_state.shape[1]
    assert audio_tokens(8000, audio_encoder="ast", **settings) == theirs


@pytest.mark.parametrize(("side", "patch", "downsample"), [(336, 14, 1), (224, 16, 2), (448, 14, 2), (100, 32, 1)])
def test_image_token_counts_equal_clips(side, patch, downsample):
    ours = family(image_processor="tiled", image_size=side, patch_size=patch, downsample=downsample)
    plan = ours.plan_image((500, 900), ImageSettings(), 1.0)
    encoder = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(image_size=side, patch_size=patch, **TINY))
    features = encoder(torch.zeros(plan.shape[0], 3, side, side)).last_hidden_state[:, 1:]
    grid = features.transpose(1, 2).unflatten(2, (side // patch, -1))
    assert ours.media_tokens(plan) == torch.nn.functional.pixel_unshuffle(grid, downsample)[:, 0].numel()


@pytest.mark.parametrize("kind", ["plain", "tiled", "a checkpoint"])
def test_pixels_equal_the_image_processors(kind, build, mixed_rows, tmp_path):
    sizes = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
    theirs = {"plain": transformers.CLIPImageProcessor(**sizes), "tiled": transformers.LlavaNextImageProcessor(**sizes)}
    if (processor := theirs.get(kind)) is None:
        (processor := transformers.SiglipImageProcessor()).save_pretrained(kind := str(tmp_path / "siglip"))
    paths = mixed_rows[2]["images"]
    dataset = build([image_row(path) for path in paths], None, recipe="composed", composed__image_processor=kind)
    for number, path in enumerate(paths):
        ours, expected = dataset.sample(number), processor(Image.open(path), return_tensors="pt")["pixel_values"]
        assert psnr(ours["images"], expected.flatten(0, -4), peak=2) > 45
        assert ours["image_sizes"].tolist() == [list(Image.open(path).size[::-1])]


def test_megatrons_layouts(build, mixed_rows, tmp_path):
    talk = write_sound(tmp_path / "talk.mkv", chirp(3, 16_000), codec="flac", with_video=True)
    rows = [
        mixed_rows[0],
        chat("[img] and <audio>", "Yes.", images=mixed_rows[1]["images"], audios=[str(talk)]),
        video_row(talk),
        mixed_rows[3],
    ]
    settings = {
        "recipe": "composed",
        "video__with_audio": True,
        "composed__image_size": 56,
        "composed__image_placeholder": "[img]",
    }
    dataset, tokenizer = build(rows, None, **settings), transformers.AutoTokenizer.from_pretrained(VOCABULARY)
    assert [[item.kind for item in dataset.media(n)] for n in range(4)] == [
        [],
        ["image", "audio"],
        ["video", "audio"],
        ["video"],
    ]
    assert (
        [number_in(frame) for frame in plain_decode(talk)[3:27:23]] == dataset.media(2)[0].frame_indices[::7] == [3, 26]
    )
    assert warning_codes(dataset, 3) == {"no_sound_track"}

    whole = tokenizer.apply_chat_template(rows[0]["messages"])["input_ids"]
    first = dataset.sample(0)
    assert (
        first["tokens"][0].tolist() == whole[:-1]
        and first["images"].shape == (0, 3, 56, 56)
        and not len(first["audios"])
    )
    assert all(label in (-100, token) for label, token in zip(first["labels"][0].tolist(), whole[1:], strict=True))
    assert reference.trained_texts(tokenizer, first["labels"]) == ["4<|im_end|>", "It's 6.<|im_end|>"]

    batch, samples = dataset[0], [dataset.sample(number) for number in dataset.pack_samples(0)]
    params, lengths = batch.to("cpu")["packed_seq_params"], [sample["tokens"].shape[1] for sample in samples]
    bounds = params["cu_seqlens_q_padded"].tolist()
    assert params["cu_seqlens_kv"].diff().tolist() == lengths and params["qkv_format"] == "thd"
    assert np.diff(bounds).tolist() == [-(-length // 64) * 64 for length in lengths] and params["max_seqlen_q"] == max(
        np.diff(bounds)
    )
    for start, stop, sample in zip(bounds, bounds[1:], samples, strict=False):
        for key in ("tokens", "labels"):
            assert torch.equal(batch[key][0, start:stop][: sample[key].shape[1]], sample[key][0])
        assert batch["position_ids"][0, start:stop].tolist() == list(range(stop - start))
    assert torch.equal(batch["loss_mask"], (batch["labels"] >= 0).float())
    assert [(batch["tokens"] == token).sum() for token in (-200, -300)] == [16 + 2 * 8 * 16, 2 * 151]
    assert (len(batch["images"]), batch["num_image_tiles"].sum(), batch["audio_lengths"].tolist()) == (
        17,
        17,
        [48_000] * 2,
    )

    padded = build(None, None, pack__layout="padded", **settings)[0]
    assert padded["tokens"].shape == (4, max(lengths)) and padded["loss_mask"].sum() == batch["loss_mask"].sum()


def test_llava_next_equals_its_processor_and_its_samples_alone(build, mixed_rows, processor, model, tmp_path):
    sizes = [(640, 428), (900, 200), (333, 1111), (50, 50), (701, 699)]
    for number, size in enumerate(sizes):
        scene(*size).save(tmp_path / f"{number}.png")
    rows = [*mixed_rows[:4], *(image_row(tmp_path / f"{number}.png") for number in range(len(sizes)))]
    dataset = build(rows, "llava_next", video__num_frames=4)
    for number, row in enumerate(rows):
        images = [Image.open(path) for path in row.get("images", ())]
        if "videos" in row:
            images = [Image.fromarray(frame) for frame in plain_decode(row["videos"][0])[::12]]
            row = chat(
                row["messages"][0]["content"].replace("<video>", "<image>" * 4), "Bars count up.", images=[""] * 4
            )
        text = processor("llava_next").apply_chat_template(reference.with_parts(row), tokenize=False)
        theirs = processor("llava_next")(text=text, images=images or None, return_tensors="pt")
        reference.assert_same_inputs(dataset.sample(number), theirs, std=0.28)
        answers = [f" {turn['content']}<|im_end|>" for turn in row["messages"][1::2]]
        assert reference.trained_texts(processor("llava_next").tokenizer, dataset.sample(number)["labels"]) == answers
    reference.assert_packs_equal_samples_alone(model("llava_next"), dataset)


def test_a_sound_track_that_starts_late_stays_in_step_with_its_picture(build, tmp_path):
    write_sound(tmp_path / "a.mkv", sound := chirp(4, 16_000), codec="flac", with_video=True, delay=2)
    rows = [video_row({"video": "a.mkv", "video_start": start, "video_end": start + 1}) for start in (3, 4.5, 1.5)]
    dataset = build(rows, None, composed__tokenizer=VOCABULARY, video__with_audio=True)
    for number, (first, stop) in enumerate([(16_000, 32_000), (40_000, 56_000), (0, 8000)]):
        np.testing.assert_allclose(dataset.media(number)[1].data, sound[first:stop], atol=1e-4)
