"""Speech codes equal those of each clip encoded alone, and speech generators train on them."""

import os
import wave
from contextlib import closing

import numpy as np
import pytest
import soundfile
import torch
import transformers

import mmprep
from mmprep.cli import inspecting
from mmprep.config.recipe import EncodeSettings
from mmprep.encoders.audio_codec import AudioCodec
from mmprep.encoders.source import find_source
from mmprep.errors import BuildError, RowError, UsageError
from mmprep.executors.base import Job
from mmprep.executors.local import LocalExecutor
from mmprep.integrations.transformers import PackTrainer
from mmprep.verify.reference import Comparison
from tests.support.building import run_json
from tests.support.encoders import MIMI, save_codec, save_csm
from tests.support.media import chirp
from tests.support.processes import started, wait_for
from tests.support.rows import reasons, write_rows
from tests.support.text_models import save_text_checkpoint, tiny_model

TEXTS = ("It rained.", "The ship came in.", "Good day.", "Nobody knew <|AUDIO|>.")


def write_clip(path, seconds, seed, rate=24_000):
    noise = np.random.default_rng(seed).normal(0, 0.1, round(seconds * rate))
    soundfile.write(path, chirp(seconds, rate, start_hertz=100 + 50 * seed) + noise, rate, subtype="FLOAT")
    return str(path)


def write_clips(folder, rate=24_000):
    lengths = (0.8, 1.337, 0.8, 1.01)
    return [
        {"audio": write_clip(folder / f"{seed}.wav", lengths[seed], seed, rate), "text": text}
        for seed, text in enumerate(TEXTS)
    ]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("speech"))


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    return save_codec(tmp_path_factory.mktemp("mimi"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return str(save_text_checkpoint(tmp_path_factory.mktemp("llama"), "llama"))


@torch.no_grad()
def own_codes(name, paths, **options):
    model, extractor = (
        transformers.AutoModel.from_pretrained(name),
        transformers.AutoFeatureExtractor.from_pretrained(name),
    )
    waveforms = (soundfile.read(path, dtype="float32") for path in paths)
    inputs = (extractor(samples, sampling_rate=rate, return_tensors="pt") for samples, rate in waveforms)
    return [model.encode(each["input_values"], **options).audio_codes.flatten(0, -2) for each in inputs]


def falls(model, loss_of, batches):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for batch in batches * (12 // len(batches)):
        losses.append(loss_of(batch))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses[-len(batches)] < 0.7 * losses[0]


@pytest.mark.parametrize(("model_type", "options"), [("mimi", {}), ("encodec", {"bandwidth": 1.8}), ("dac", {})])
def test_codes_are_those_of_each_clip_alone(build, llama, tmp_path, model_type, options):
    name, rows = (
        save_codec(tmp_path / "codec", model_type),
        write_clips(tmp_path, 16_000 if model_type == "dac" else 24_000),
    )
    dataset = build(rows, llama, task="tts", encode__audio=name, encode__codebooks=3)
    expected = [codes[:3] for codes in own_codes(name, [row["audio"] for row in rows], **options)]
    assert len(torch.cat(expected, 1).unique()) > 5
    assert [dataset.encoded(sample)["audio_codes"].tolist() for sample in range(4)] == [
        each.tolist() for each in expected
    ]
    (batch,) = dataset
    in_order = torch.cat([expected[sample] for sample in dataset.pack_samples(0)], 1)
    assert torch.equal(batch["audio_codes"][0][:, batch["audio_mask"][0]], in_order)
    assert batch["texts"] == [TEXTS[sample] for sample in dataset.pack_samples(0)]


@pytest.mark.slow
def test_the_real_mimi_on_real_speech(build, llama, corpus, tmp_path):
    speech, rate = soundfile.read(corpus / "whisper/tests/jfk.flac", dtype="float32")
    speech = np.interp(np.arange(0, len(speech), rate / 24_000), np.arange(len(speech)), speech.mean(axis=1))
    paths = [str(tmp_path / f"{number}.wav") for number in range(4)]
    for path, piece in zip(paths, np.split(speech, [40_000, 80_000, 131_111, 170_000]), strict=False):
        soundfile.write(path, piece, 24_000, subtype="FLOAT")
    dataset = build([{"audio": path, "text": "Ask not."} for path in paths], llama, task="tts", encode__audio=MIMI)
    ours = torch.cat([dataset.encoded(sample)["audio_codes"] for sample in range(4)], 1)
    assert len(ours) == 32 and (ours == torch.cat(own_codes(MIMI, paths), 1)).float().mean() > 0.995


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_csm_has_the_loss_that_its_processor_gives_and_trains(build, rows, codec, tmp_path, layout):
    model, processor = save_csm(tmp_path / "csm", codec)
    rows = [row | {"speaker": number % 2} for number, row in enumerate(rows[:3])]
    dataset = build(rows, tmp_path / "csm", task="tts", encode__audio=codec, pack__layout=layout)
    conversations = [
        [{"role": str(row["speaker"]), "content": [{"type": "text", "text": row["text"]}, audio]}]
        for row in rows
        for audio in [{"type": "audio", "audio": soundfile.read(row["audio"], dtype="float32")[0]}]
    ]
    theirs = processor.apply_chat_template(conversations, tokenize=True, return_dict=True, output_labels=True)
    (batch,) = dataset
    with torch.no_grad():
        torch.testing.assert_close(model(**batch.for_csm(model)).loss, model(**theirs).loss)
    assert falls(model, lambda batch: model(**batch.for_csm(model)).loss, [batch])


def test_csm_takes_a_named_speaker_only_beside_a_reference(build, rows, codec, tmp_path):
    _, processor = save_csm(tmp_path / "csm", codec)
    named = rows[3] | {"speaker": "anna"}
    referring = named | {"ref_audio": rows[0]["audio"], "ref_text": TEXTS[0]}
    dataset = build([named, referring], tmp_path / "csm", task="tts", encode__audio=codec)
    assert reasons(dataset) == {1: "bad_field"}
    sample, codes = dataset.sample(0), dataset.encoded(0)
    text = processor.tokenizer.decode(sample["text_ids"][~sample["audio_mask"]])
    assert text == f"<|im_start|>[0]{TEXTS[0]}<|im_end|><|im_start|>[0]{TEXTS[3]}<|im_end|>"
    assert torch.equal(codes["reference_audio_codes"], own_codes(codec, [rows[0]["audio"]])[0])
    assert torch.equal(sample["labels"][0][:, sample["labels"][0, 0] >= 0][:, :-1], codes["audio_codes"])


def test_a_causal_model_trains_on_codes_as_ids(build, rows, codec, llama, tmp_path):
    rows = [row | {"speaker": "tara"} for row in rows]
    dataset = build(rows, llama, recipe="orpheus", encode__audio=codec, encode__codebooks=3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    first, codes = len(tokenizer), own_codes(codec, [rows[0]["audio"]])[0]
    spoken = [first + 10 + 64 * slot + frame[slot] for frame in codes.T.tolist() for slot in range(3)]
    prompt = [
        first + 3,
        *tokenizer("tara: It rained.").input_ids,
        tokenizer.eos_token_id,
        first + 4,
        first + 5,
        first + 1,
    ]
    assert dataset.sample(0)["input_ids"][0].tolist() == [*prompt, *spoken, first + 2, first + 6]
    assert dataset.sample(0)["labels"][0].tolist() == [-100] * len(prompt) + [*spoken, first + 2, first + 6]

    model = tiny_model(transformers.AutoConfig.from_pretrained(llama))
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=1, report_to=[], use_cpu=True, save_strategy="no"
    )
    with pytest.raises(mmprep.MmprepError, match="resize_token_embeddings"):
        PackTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer).train()
    model.resize_token_embeddings(dataset.vocab_size, mean_resizing=False)
    assert PackTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer).train().training_loss > 0
    assert falls(model, lambda batch: model(**batch).loss, list(dataset))


def test_an_ljspeech_folder_and_rows_that_are_no_speech(build, rows, codec, llama, tmp_path):
    (tmp_path / "lj/wavs").mkdir(parents=True)
    for number in (1, 2):
        write_clip(tmp_path / f"lj/wavs/LJ001-000{number}.wav", 1, number, 22_050)
    (tmp_path / "lj/metadata.csv").write_text('LJ001-0001|In 1470.|In fourteen seventy.\nLJ001-0002|"Yes."|"Yes."\n')
    dataset = build(None, llama, manifests=[tmp_path / "lj"], task="tts", encode__audio=codec)
    assert [dataset.sample(sample)["texts"][0] for sample in range(2)] == ["In 1470.", '"Yes."']
    dataset = build(
        None, llama, manifests=[tmp_path / "lj"], task="tts", encode__audio=codec, fields__text="normalized_text"
    )
    assert dataset.sample(0)["texts"] == ["In fourteen seventy."] and build.last.encoded == {"audio": 0}

    translated = rows[0] | {"language": "de", "target_lang": "en"}
    long = {"audio": write_clip(tmp_path / "long.wav", 9, 0), "text": "Long."}
    bad = [rows[0] | {"text": " "}, translated, rows[0] | {"text": "word " * 99}, long, rows[0] | {"audio": "gone.wav"}]
    dataset = build([*bad, rows[0] | {"language": "en"}], llama, task="tts", encode__audio=codec, seq_len=99)
    assert list(reasons(dataset).values()) == [
        "nothing_to_train",
        "bad_language",
        "bad_transcript",
        "overlong",
        "media_missing",
    ]
    assert dataset[0]["languages"] == ["en"] and build.last.encoded == {"audio": 1}


def test_both_splits_may_use_one_reference_clip(build, codec, llama, tmp_path):
    paths = [write_clip(tmp_path / f"{seed}.wav", 0.3, seed) for seed in range(12)]
    rows = [{"audio": path, "text": "Hi.", "reference_audio": paths[0]} for path in paths[1:]]
    summary = build.summary(rows, llama, task="tts", encode__audio=codec, split__validation=0.5)
    assert summary.samples == 11 and min(summary.splits.values()) > 1


def test_what_is_no_codec_is_refused(build, rows, codec, llama):
    for settings, message in (
        ({}, "needs a codec"),
        ({"encode__audio": llama}, "cannot be loaded"),
        ({"encode__audio": codec, "encode__codebooks": 9}, "codebooks|quantizers"),
    ):
        with pytest.raises(UsageError, match=message):
            build(rows, llama, task="tts", **settings)


def test_codes_are_heard_and_verified(build, rows, codec, llama, tmp_path, capsys):
    rows = [rows[0] | {"reference_audio": rows[1]["audio"]}, rows[2]]
    dataset, out = build(rows, llama, recipe="orpheus", encode__audio=codec, encode__codebooks=3), str(build.out)
    inspecting.show(out, "1", version=None, split="train", by_id=False, frames=None, audio=str(tmp_path / "a.wav"))
    assert "<|start_of_speech|><audio 0.80 s as codes 3×10: 30 tokens>⟦<|end_of_speech|>" in capsys.readouterr().out
    with torch.no_grad(), wave.open(str(tmp_path / "a.wav")) as sound:
        theirs = transformers.AutoModel.from_pretrained(codec).decode(dataset.encoded(1)["audio_codes"][None])[0]
        heard = np.frombuffer(sound.readframes(10**6), np.int16) / 32768
    np.testing.assert_allclose(heard, theirs.flatten().clip(-1, 1), atol=1e-4)
    inspecting.report(out, version=None, out=None)
    assert "<audio controls" in (build.out / "report.html").read_text()
    findings = list(Comparison(out, model=None, recipe_template=False).check(2))
    assert [(each.verdict, "audio codes" in each.checked) for each in findings] == [("same", True)] * 2


def test_a_batch_that_fails_is_made_smaller_and_a_bad_item_is_rejected(codec):
    encoder, sizes = AudioCodec(find_source("audio", EncodeSettings(audio=codec), {}, {})[0]), []
    clips = list(np.random.default_rng(0).uniform(-0.5, 0.5, (9, 4000)).astype(np.float32))
    alone = [encoder.run([clip])[0]["audio_codes"].tolist() for clip in clips]
    clips[7][0] = 99

    def as_a_small_device(_, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > 2:
            raise torch.OutOfMemoryError
        if inputs[0].max() > 1 or sizes[0] < 0:
            raise RuntimeError("device-side assert")

    next(layer for layer in encoder._model.modules() if isinstance(layer, torch.nn.Conv1d)).register_forward_pre_hook(
        as_a_small_device
    )
    results = encoder.encode(clips)
    assert sizes[:4] == [9, 4, 2, 2] and isinstance(results[7], RowError) and results.pop(7).reason == "encode_failed"
    assert [each["audio_codes"].tolist() for each in results] == alone[:7] + alone[8:]
    sizes[0] = -1
    with pytest.raises(BuildError, match="fails on any input"):
        encoder.encode(clips[:1])


@pytest.mark.slow
def test_a_killed_build_resumes_and_ray_makes_the_same(build, codec, llama, tmp_path):
    source = write_clip(tmp_path / "long.wav", 50, 0)
    rows = [{"audio": source, "offset": n / 2, "duration": 2 + n / 100, "text": "Hi."} for n in range(80)]
    write_rows(build.manifest, rows)
    flags = ("--workers", 1, "--set", "task=tts", "--set", f"encode.audio={codec}")
    with started(build.command(*flags, model=llama)) as process:
        wait_for(lambda: any(path.stat().st_size for path in build.out.rglob("*.journal")), 120)
        process.kill()
    resumed = build(None, llama, task="tts", encode__audio=codec)
    assert 0 < build.last.media_reused < 80 and build.last.encoded["audio"] == 80 - build.last.media_reused

    on_ray = run_json(*build.command(*flags, "--ray", "local", model=llama, out=tmp_path / "ray"))
    whole = mmprep.PackedDataset(tmp_path / "ray")
    assert on_ray["encoded"] == {"audio": 80} and whole.fingerprint == resumed.fingerprint
    assert all(torch.equal(one["audio_codes"], other["audio_codes"]) for one, other in zip(whole, resumed, strict=True))


def test_each_gpu_gets_a_worker_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with closing(LocalExecutor(4)) as executor:
        workers, seen = executor.for_encoders("auto"), set()
        while len(seen) < workers.workers:
            seen |= {gpu for _, gpu in workers.run([Job(os.getenv, ("CUDA_VISIBLE_DEVICES",))] * 4)}
        assert (seen, workers.threads, executor.for_encoders("cpu").workers) == ({"3", "5"}, 2, 1)
