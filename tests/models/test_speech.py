import numpy as np
import pytest
import torch

import mmprep
from tests.support import reference
from tests.support.building import run
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, write_sound
from tests.support.rows import chat, reasons, write_rows


@pytest.fixture
def sound(tmp_path):
    return str(write_sound(tmp_path / "a.wav", chirp(31, 16_000) + np.random.default_rng(0).normal(0, 0.01, 496_000)))


def test_qwen2_audio_equals_its_processor_and_its_samples_alone(build, sound, processor, model):
    def clips(*seconds):
        return [{"path": sound, "duration": each} for each in seconds]

    rows = [chat("<audio>What is it?", "A tone.", audios=clips(each)) for each in (0.071, 0.5, 1.23, 2.0001, 30)]
    rows += [chat("Hi", "Hello"), chat("<audio> or <audio>?", "Both.", audios=clips(1, 2))]
    dataset = build([*rows, chat("<audio>", "a", audios=clips(0.03))], "qwen2_audio")
    assert reasons(dataset) == {8: "audio_too_short"}
    for number, row in enumerate(rows):
        text = processor("qwen2_audio").apply_chat_template(reference.with_parts(row), tokenize=False)
        waveforms = [item.data for item in dataset.media(number)] or None
        theirs, ours = processor("qwen2_audio")(text=text, audio=waveforms, return_tensors="pt"), dataset.sample(number)
        assert ours.keys() - {"labels"} == set(theirs.keys())
        assert all(torch.allclose(ours[key], value, atol=2e-3, rtol=0) for key, value in theirs.items())
    reference.assert_packs_equal_samples_alone(model("qwen2_audio"), dataset)


def test_media_that_the_model_cannot_take_names_a_recipe(build, sound, mixed_rows):
    rows = [chat("a", "b"), chat("<audio>", "a", audios=[sound]), mixed_rows[1], mixed_rows[1] | {"audios": [sound]}]

    def advice(name):
        return [
            message.split("--recipe ")[1].split()[0]
            for message in build(rows, name).rejects["message"].to_pylist()[-2:]
        ]

    assert (advice("qwen3_vl"), advice("qwen2_audio")) == (
        ["qwen2-audio", "qwen2.5-omni"],
        ["qwen3-vl", "qwen2.5-omni"],
    )


def test_whisper_batches_equal_its_processors(build, sound, processor, model):
    languages = [None, "fr", "German", "pt-BR"]
    rows = [
        {"audio_filepath": sound, "offset": n, "duration": n + 1, "text": "Héllo " * (n + 1), "language": language}
        for n, language in enumerate(languages)
    ]
    more = [rows[0] | {"language": "elvish"}, rows[0] | {"duration": 30, "text": "a " * 500}]
    dataset = build(rows + more, WHISPER, audio__language="es")
    assert reasons(dataset) == {5: "bad_language", 6: "overlong"}
    batch, tokenizer = dataset[0], processor(WHISPER).tokenizer
    for place, sample in enumerate(dataset.pack_samples(0)):
        labels = batch["labels"][place][batch["labels"][place] >= 0].tolist()
        assert labels.count(tokenizer.eos_token_id) == 1
        theirs = processor(WHISPER)(dataset.media(sample)[0].data, sampling_rate=16_000, return_tensors="pt")
        assert (batch["input_features"][place] - theirs["input_features"][0]).abs().max() < 0.01
        tokenizer.set_prefix_tokens(language=["es", "fr", "de", "pt"][sample], task="transcribe")
        assert labels == tokenizer(rows[sample]["text"]).input_ids[1:]
    assert model(WHISPER)(**batch).loss.isfinite()


def test_augmentation_comes_before_features_and_keeps_the_length(build, sound, processor):
    plain = build([{"audio_filepath": sound, "duration": 2, "text": "a", "language": "en"}], WHISPER)
    quiet = mmprep.PackedDataset(build.out, augment=lambda waveform: waveform * 0.1)
    theirs = processor(WHISPER)(plain.media(0)[0].data * 0.1, sampling_rate=16_000, return_tensors="pt")
    assert (quiet[0]["input_features"] - theirs["input_features"]).abs().max() < 0.01
    with pytest.raises(ValueError, match="must keep the length"):
        mmprep.PackedDataset(build.out, augment=lambda waveform: waveform[1:])[0]


@pytest.mark.parametrize(
    "settings", [{}, {"bucket__order": "random"}, {"bucket__spacing": "quantile"}, {"bucket__drop_last": True}]
)
def test_duration_buckets(settings, build, sound):
    seconds = np.random.default_rng(1).uniform(0.2, 5.5, 150).round(2)
    rows = [{"audio_filepath": sound, "duration": float(each), "text": "a", "language": "en"} for each in seconds]
    limits = {"bucket__count": 4, "bucket__min": 1, "bucket__max": 5, "bucket__budget": 20, "bucket__max_samples": 9}
    dataset = build(rows, WHISPER, **limits, **settings)
    outside = {int(line) + 1: "out_of_range" for line in np.flatnonzero((seconds < 1) | (seconds > 5))}
    dropped = {line for line, reason in reasons(dataset).items() if outside.get(line) != reason}
    assert outside.keys() <= reasons(dataset).keys() and bool(dropped) == ("bucket__drop_last" in settings)
    kept = seconds[dataset.samples["line"].to_numpy() - 1]
    batches = [kept[dataset.pack_samples(pack)] for pack in range(len(dataset))]
    assert all(batch.max() * len(batch) <= 20 and len(batch) <= 9 for batch in batches)
    assert build.last.padding == pytest.approx(1 - kept.sum() / sum(batch.max() * len(batch) for batch in batches))
    assert (build.last.padding > 0.06) == ("bucket__order" in settings)
    if "bucket__spacing" in settings:
        assert np.ptp([row["samples"] for row in build.last.histogram]) <= 3
    else:
        assert all(len(set(np.minimum(batch, 4.99).astype(int))) == 1 for batch in batches)


def test_the_bucket_command_draws_the_histogram(build, sound):
    write_rows(
        build.manifest, [{"audio_filepath": sound, "duration": n + 1, "text": "a", "language": "en"} for n in range(9)]
    )
    shown = run(*build.command("--recipe", "whisper", model=WHISPER, stage="bucket")).stderr
    assert "Seconds" in shown and "█" in shown and "Padding" in shown
