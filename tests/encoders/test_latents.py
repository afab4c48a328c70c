"""Latents and embeddings equal their models' own, and each is made once."""

import json

import diffusers
import numpy as np
import pytest
import torch
import transformers

import mmprep
from mmprep.cli import inspecting
from mmprep.errors import UsageError
from mmprep.verify.reference import Comparison
from tests.support.building import erase
from tests.support.copies import write_picture_copy
from tests.support.encoders import SD_VAE, T5, hunyuan_pipeline, wan_pipeline
from tests.support.footage import panning, write_frames
from tests.support.media import scene
from tests.support.rows import reasons

SMALL = {"model": None, "clips__pixels": 32 * 48, "clips__num_frames": [1, 9, 17], "bucket__max_samples": 2}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    videos = [write_frames(folder / f"{seed}.mp4", panning(seed, frames)) for seed, frames in enumerate((27, 27, 15))]
    scene(96, 64).save(folder / "still.png")
    captions = ("A  red &amp; warm picture moves.", "A green one moves slowly to the left.", "Blue.")
    clips = [{"video": str(path), "caption": caption} for path, caption in zip(videos, captions, strict=True)]
    return [*clips, {"image": str(folder / "still.png"), "caption": "A still."}]


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    (pipeline := wan_pipeline()).save_pretrained(folder := tmp_path_factory.mktemp("wan"))
    return pipeline, SMALL | {"recipe": "wan", "encode__video": str(folder), "encode__text": str(folder)}


def assert_near(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=2e-4)


@torch.no_grad()
def assert_own_latents(dataset, vae):
    """The dataset has kept its pixels, and the VAE takes each clip alone."""
    for sample in range(len(dataset.samples)):
        pixels = diffusers.video_processor.VideoProcessor().preprocess_video(dataset.media(sample)[0].data / 255)
        pixels, ours = pixels.float(), dataset.encoded(sample)
        theirs = vae.encode(pixels[:, :, 0] if isinstance(vae, diffusers.AutoencoderKL) else pixels).latent_dist
        assert_near(ours["latent_mean"].squeeze(), theirs.mean.squeeze())
        assert_near(ours["latent_logvar"].squeeze(), theirs.logvar.squeeze())


@torch.no_grad()
def test_wan_gets_what_its_pipeline_makes(build, rows, wan):
    pipeline, settings = wan
    dataset = build(rows, **settings, encode__keep_pixels=True)
    assert sorted(tuple(batch["latent_mean"].shape) for batch in dataset) == [
        (1, 16, 1, 4, 6),
        (1, 16, 3, 4, 6),
        (2, 16, 5, 4, 6),
    ]
    assert_own_latents(dataset, pipeline.vae)
    mean, deviation = (
        torch.tensor(pipeline.vae.config[key]).view(16, 1, 1, 1) for key in ("latents_mean", "latents_std")
    )
    for batch in dataset:
        texts, empty = pipeline.encode_prompt(batch["captions"], max_sequence_length=512)
        assert_near(batch["text_embeddings"], texts)
        assert_near(batch["empty_text_embeddings"], empty[:1])
        assert_near(dataset.latents(batch, draw=False), (batch["latent_mean"] - mean) / deviation)
        moments = torch.cat([batch["latent_mean"], batch["latent_logvar"]], 1)
        drawn = diffusers.models.autoencoders.vae.DiagonalGaussianDistribution(moments).sample(torch.manual_seed(3))
        assert_near(dataset.latents(batch, generator=torch.manual_seed(3)), (drawn - mean) / deviation)
    assert len(dataset.encoded(2)["text_embeddings"]) == len(pipeline.tokenizer("Blue.").input_ids)


@torch.no_grad()
def test_hunyuan_video_gets_what_its_pipeline_makes(build, rows, tmp_path):
    (pipeline := hunyuan_pipeline()).save_pretrained(folder := str(tmp_path / "model"))
    rows = [row | {"caption": row["caption"] + " It goes on." * 10} for row in rows]
    dataset = build(
        rows, **SMALL, recipe="hunyuan-video", encode__video=folder, encode__text=folder, encode__keep_pixels=True
    )
    assert_own_latents(dataset, pipeline.vae)
    for batch in dataset:
        texts, pooled, mask = pipeline.encode_prompt(batch["captions"])
        width = batch["text_mask"].shape[1]
        assert torch.equal(batch["text_mask"], mask[:, :width].bool()) and not mask[:, width:].any()
        assert_near(batch["text_embeddings"][batch["text_mask"]], texts[mask.bool()])
        assert_near(batch["pooled_text_embeddings"], pooled)
        assert_near(dataset.latents(batch, draw=False), batch["latent_mean"] * pipeline.vae.config.scaling_factor)


@pytest.mark.slow
@torch.no_grad()
def test_a_real_vae_and_a_real_text_encoder(build, rows):
    settings = SMALL | {"task": "clips", "clips__num_frames": 1, "clips__pixels": 64 * 96, "encode__keep_pixels": True}
    dataset = build([*rows, rows[0] | {"caption": "word " * 600}], **settings, encode__video=SD_VAE, encode__text=T5)
    assert reasons(dataset) == {5: "overlong"}
    assert_own_latents(dataset, diffusers.AutoencoderKL.from_pretrained(SD_VAE))
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(T5), transformers.T5EncoderModel.from_pretrained(T5)
    for sample, row in enumerate(rows):
        for name, text in (("text_embeddings", row["caption"]), ("empty_text_embeddings", "")):
            assert_near(dataset.encoded(sample)[name], model(**tokenizer(text, return_tensors="pt"))[0][0])


def test_bfloat16_is_near_float32_and_shares_no_result_with_it(build, rows, wan):
    exact = build(rows[2:], **wan[1]).encoded(0)
    rounded = build(None, **wan[1], encode__dtype="bfloat16").encoded(0)
    assert build.last.encoded == {"video": 2, "text": 3}
    assert all(0 < (rounded[name] - values).norm() < 0.1 * values.norm() for name, values in exact.items())


def test_a_wan_transformer_trains(build, rows, wan):
    dataset, model, losses = build(rows, **wan[1]), wan_pipeline().transformer, []
    assert "video" not in dataset[0] and dataset.media(0) == []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for batch in list(dataset) * 20:
        latents = dataset.latents(batch)
        noise, time = torch.randn_like(latents), torch.rand(len(latents), 1, 1, 1, 1)
        velocity = model((1 - time) * latents + time * noise, 1000 * time.flatten(), batch["text_embeddings"]).sample
        losses.append(torch.nn.functional.mse_loss(velocity, noise - latents))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert sum(losses[-9:]) < 0.85 * sum(losses[:9])


def test_only_what_has_changed_is_encoded_again(build, rows, wan, tmp_path):
    pipeline, settings = wan
    assert build.summary(rows, **settings, until="decode").encoded == {}
    assert build.summary(None, **settings, until="encode").encoded == {"video": 4, "text": 5}
    before = build(None, **settings)
    assert build.last.encoded == {"video": 0, "text": 0}
    changed = [rows[0] | {"caption": "Another caption."}, *rows[1:]]
    after = build(changed, **settings)
    assert build.last.encoded == {"video": 0, "text": 1}
    assert not torch.equal(before.encoded(0)["text_embeddings"][0], after.encoded(0)["text_embeddings"][0])

    vae = diffusers.AutoencoderKLWan.from_config(pipeline.vae.config)
    for _ in range(2):  # The same folder holds other weights each time.
        torch.nn.init.normal_(vae.quant_conv.bias)
        vae.save_pretrained(tmp_path / "vae")
        dataset = build(None, **settings | {"encode__video": str(tmp_path / "vae"), "encode__keep_pixels": True})
        assert build.last.encoded == {"video": 4, "text": 0}
        assert_own_latents(dataset, vae)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"clips__num_frames": [1, 50]}, r"has 50, and this VAE takes 4n \+ 1 frames. Use 49 or 53"),
        ({"clips__multiple": 12}, "this VAE takes multiples of 8"),
        ({"encode__video": "/no/such/folder"}, "encode.video: The model folder /no/such/folder does not exist"),
        ({"encode__device": "abacus"}, "encode.device is 'abacus'"),
    ],
)
def test_what_cannot_be_encoded_is_refused_before_decoding(build, rows, wan, setting, message):
    with pytest.raises(UsageError, match=message):
        build(rows, **wan[1] | setting)
    assert not build.out.exists()


def test_a_dry_run_gives_the_size_and_the_time(build, rows, wan):
    dry = build.summary(rows, **wan[1], dry_run=True)
    assert dry.encode_seconds.keys() == {"video", "text"} and not build.out.exists()
    assert 0.5 < dry.bytes / build.summary(None, **wan[1]).bytes < 2


def test_a_near_copy_of_a_validation_picture_is_left_out(build, wan, tmp_path):
    pictures = [scene(320, 240, seed) for seed in range(3)]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    names = {"train": ["1.png", "2.png", write_picture_copy(pictures[0], tmp_path / "copy", 0)], "held": ["0.png"]}
    for title, own in names.items():
        (tmp_path / f"{title}.jsonl").write_text(
            "\n".join(json.dumps({"image": str(name), "caption": "A."}) for name in own)
        )
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('task = "clips"\n[[sources]]\npath = "held.jsonl"\nsplit = "validation"\n')
    settings = wan[1] | {"recipe": str(recipe), "clips__pixels": 128 * 96, "manifests": [tmp_path / "train.jsonl"]}
    assert build.summary(None, **settings).left_out == {"near_copy": 1}


def test_latents_are_shown_verified_and_erased(build, rows, wan, tmp_path, capsys):
    dataset, out = build(rows, **wan[1]), str(build.out)
    inspecting.show(out, "0", version=None, split="train", by_id=False, frames=str(tmp_path / "a.png"), audio=None)
    assert "<video 17×32×48 as latents 16×5×4×6>" in capsys.readouterr().out and (tmp_path / "a.png").exists()
    inspecting.report(out, version=None, out=None)
    assert (build.out / "report.html").read_text().count("data:image/jpeg") > 4

    def findings():
        return list(Comparison(out, model=None, recipe_template=False).check(4))

    assert {each.verdict for each in findings()} == {"same"}
    assert {"frames", "latents", "text embeddings"} <= set(findings()[0].checked)
    tensor = dataset.stored.reader.stored_tensors(dataset.stored.sample_run(1).all_items)[0]
    with open(build.out / tensor.shard, "r+b") as shard:
        shard.seek(tensor.offset)
        kept = shard.read(200)
        shard.seek(tensor.offset)
        shard.write(np.ones(100, np.float16).tobytes())
        shard.flush()
        assert [each.verdict for each in findings()] == ["same", "differs", "same", "same"]
        shard.seek(tensor.offset)
        shard.write(kept)

    before = dataset.encoded(2)["latent_mean"]
    erase(build.out, rows[1]["video"])
    assert not any(b"A green one" in path.read_bytes() for path in build.out.rglob("*") if path.is_file())
    assert torch.equal(mmprep.PackedDataset(out).encoded(1)["latent_mean"], before)
