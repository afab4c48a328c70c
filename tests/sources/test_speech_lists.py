"""Speech lists and Kaldi folders give the rows that their own projects read from them."""

import numpy as np
import pytest
import soundfile

from mmprep.config.loading import load_recipe
from mmprep.errors import RowError, UsageError, settings_in
from mmprep.rows.settings import ParseSettings
from mmprep.sources.discovery.finding import find
from mmprep.sources.reading import read_records
from mmprep.sources.readings import TextUse, readings_of
from mmprep.tasks.parsing import account_for
from tests.sources.test_folders import folder, put  # noqa: F401
from tests.support.checkpoints import WHISPER
from tests.support.rows import reasons
from tests.support.strict_text import StrictComparison

SAID = ['"It rained," she said.', '"Open the door', "We left in 1984, at noon."]
SPELLED = [*SAID[:2], "We left in nineteen eighty-four, at noon."]


def parse_settings(**settings):
    settings = {"task": "asr"} | settings
    return ParseSettings.of(load_recipe(name=None, assignments=[f"{key}={value}" for key, value in settings.items()]))


def rows(name, **settings):
    """Return each row's fields, or the error that rejects it."""
    found, parse = [], parse_settings(**settings)
    for record in (record for manifest in find(str(name)).manifests for record in read_records(manifest.location)):
        try:
            found += [row.fields() for row in readings_of(record, parse, TextUse(False, 30_000))]
        except RowError as error:
            found.append(error)
    return found


def lines(form):
    return "".join(form.format(n=n, text=SAID[n], spelled=SPELLED[n]) + "\n" for n in range(3))


@pytest.mark.parametrize(
    ("name", "form", "more"),
    [
        ("list.txt", "wavs/a{n}.wav|{text}", {}),
        ("metadata.csv", "a{n}.wav|{text}|", {}),
        ("list.tsv", "wavs/a{n}.wav\t{text}\r", {}),
        ("list.txt", "wavs/a{n}.wav {text}", {}),
        ("list.txt", "{text}|wavs/a{n}.wav", {}),
        ("vits.txt", "wavs/a{n}.wav|7|{text}", {"speaker": "7"}),
        ("mellotron.txt", "wavs/a{n}.wav | {text} | 7", {"speaker": "7"}),
        ("list.csv", "wavs/a{n}.wav|Linda Johnson|{text}", {"speaker": "Linda Johnson"}),
        ("list.csv", "wavs/a{n}.wav|ben|{text}", {"speaker": "ben"}),
        ("sovits.list", "wavs/a{n}.wav|派蒙|EN|{text}", {"speaker": "派蒙", "language": "EN"}),
        ("list.txt", "wavs/a{n}.wav|{text}|ann|en-us", {"speaker": "ann", "language": "en-us"}),
        ("list.txt", "wavs/a{n}.wav|en|{text}", {"language": "en"}),
        ("list.txt", "wavs/a{n}.wav\t1.5\t{text}", {"column_2": "1.5"}),
        ("metadata.csv", "a{n}|{text}|{spelled}", {"id": "a2", "normalized_text": SPELLED[2]}),
        ("metadata.csv", "a{n}|ann|{text}", {"id": "a2", "speaker": "ann"}),
        ("line_index.tsv", "a{n}\t{text}", {"id": "a2"}),
    ],
)
def test_a_list_is_read_as_a_file_and_as_its_folder(folder, name, form, more):  # noqa: F811
    put(folder, {name: "\ufeff# Spoken by Ann\n\n" + lines(form)} | {f"wavs/a{n}.wav": "" for n in range(3)})
    for found in (rows(folder), rows(f"{folder}/{name}")):
        assert [(row["audio"], row["text"]) for row in found] == [(f"wavs/a{n}.wav", SAID[n]) for n in range(3)]
        assert found[2] == {"audio": "wavs/a2.wav", "text": SAID[2]} | more
    accounts = [account_for(record, parse_settings()) for record in read_records(f"{folder}/{name}")]
    assert [account.error for account in accounts] == [None] * 3


def test_a_bad_line_costs_only_itself(tmp_path):
    put(tmp_path, {"list.txt": b"a.wav|One.\nb.wav\nc.wav|ann|Three.\nd.wav|caf\xe9\ne.wav|Five.\n"})
    outcomes = [row["text"] if isinstance(row, dict) else row.reason for row in rows(tmp_path / "list.txt")]
    assert outcomes == ["One.", "bad_csv", "bad_csv", "bad_encoding", "Five."]


@pytest.mark.parametrize(
    "form", ["a.wav|ann|seven\nb.wav|ben|three", "a.wav|Wie oft?|seven times, he said\nb.wav|Und nun?|three."]
)
def test_two_columns_that_may_be_the_transcript_are_a_reject_until_one_is_mapped(tmp_path, form):
    put(tmp_path, {"list.txt": form})
    settings = settings_in(rows(tmp_path)[0].message)
    record = next(read_records(str(tmp_path / "list.txt")))
    assert account_for(record, parse_settings(**settings)).parsed.content.text.startswith("seven")
    assert isinstance(rows(tmp_path, **settings)[0], dict)


@pytest.mark.parametrize("cells", ["p225|seven", "seven|SPK_1", "ann|SEVEN TIMES", "3|seven", "ann|en|seven", "seven"])
def test_a_short_transcript_is_told_from_its_speaker(tmp_path, cells):
    put(tmp_path, {"list.txt": f"a.wav|{cells}"})
    assert rows(tmp_path)[0]["text"].lower().startswith("seven")


def test_times_without_a_header_are_not_guessed_at(tmp_path):
    put(tmp_path, {"list.txt": "a.wav|1.5|2.5|It rained."})
    with pytest.raises(UsageError, match="may be times"):
        rows(tmp_path)


def test_a_list_with_a_header_is_a_table_whose_quotes_may_be_text(tmp_path):
    put(tmp_path, {"a.csv": 'audio_file|text\na.wav|"Hi," she said\nb.wav|Bye\n'})
    assert [row["text"] for row in rows(tmp_path)] == ['"Hi," she said', "Bye"]
    put(tmp_path, {"b.txt": "wav_filename|words\na.wav|Hi\n"})
    assert rows(tmp_path / "b.txt") == [{"wav_filename": "a.wav", "words": "Hi"}]


def test_librispeech_and_lists_have_their_splits(tmp_path):
    for split in ("train-clean-100", "dev-clean", "test-other"):
        put(tmp_path / "libri" / split / "19/198", {"19-198.trans.txt": "19-198-0 IT RAINED\n", "19-198-0.flac": ""})
        put(tmp_path / "tts", {f"filelists/{split}.txt": "wavs/a.wav|It rained."})
    put(tmp_path / "libri", {"SPEAKERS.TXT": "19 | F | train-clean-100"})
    for name in ("libri", "tts"):
        assert [manifest.split for manifest in find(str(tmp_path / name)).manifests] == ["train", "validation"]
    assert rows(tmp_path / "libri/test-other") == [{"id": "19-198-0", "audio": "19-198-0.flac", "text": "IT RAINED"}]


def test_a_kaldi_row_that_cannot_be_read_costs_only_itself(folder, tmp_path):  # noqa: F811
    recordings = f"a my a.wav\nb touch {tmp_path}/ran |\nc raw.ark:17\nd 1.wav\nd 2.wav\nf f.wav\n"
    put(folder, {"wav.scp": recordings, "text": "".join(f"{key}\tIt  rained\n" for key in "abcde"), "utt2lang": "a de"})
    for name in (folder, f"{folder}/wav.scp", f"{folder}/text"):
        sound, *faulty = rows(name)
        assert sound == {"id": "a", "audio": "my a.wav", "text": "It  rained", "language": "de"}
        reasons = ["bad_media_entry", "bad_media_entry", "bad_field", "media_missing", "nothing_to_train"]
        assert [error.reason for error in faulty] == reasons
    assert "wav.scp:2: this is a command" in faulty[0].message and not (tmp_path / "ran").exists()


def test_kaldi_folders_have_their_splits(tmp_path):
    for name in ("train", "train/split2/1", "dev", "test"):
        put(tmp_path / name, {"wav.scp": "a a.wav", "text": "a Hi"})
    found = [(manifest.location, manifest.split) for manifest in find(str(tmp_path)).manifests]
    assert found == [(f"{tmp_path}/train/text", "train"), (f"{tmp_path}/dev/text", "validation")]


def transcripts(dataset, tokenizer):
    labels = (dataset.sample(number)["labels"].flatten().tolist() for number in range(dataset.samples.num_rows))
    return [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in labels]


@pytest.mark.slow
def test_a_kaldi_folder_gives_what_lhotse_reads_and_a_rerun_sees_each_file_change(build, processor, tmp_path):
    lhotse = pytest.importorskip("lhotse")
    for seed, name in enumerate("ab"):
        soundfile.write(tmp_path / f"{name}.wav", np.random.default_rng(seed).uniform(-0.5, 0.5, 80_000), 16_000)
    files = {"wav.scp": f"r {tmp_path}/a.wav\n", "segments": "u1 r 0.25 1.75\nu2 r 2.5 -1\n"}
    files |= {"text": "u1 It rained\nu2 We left\n", "utt2spk": "u1 ann\nu2 ben\n", "utt2lang": "u1 en\nu2 en\n"}
    edits = [{}, {"segments": "u1 r 0.75 2.25\nu2 r 2.5 -1\n"}, {"wav.scp": f"r {tmp_path}/b.wav\n"}]
    for edit in [files, *edits, {"text": "u1 It snowed\nu2 We left\n"}]:
        put(tmp_path / "data", edit)
        dataset = build(None, WHISPER, manifests=[tmp_path / "data"])
        assert build.last.rows_read == (2 if edit else 0)
        recordings, supervisions, _ = lhotse.load_kaldi_data_dir(tmp_path / "data", 16_000)
        assert transcripts(dataset, processor(WHISPER).tokenizer) == [each.text for each in supervisions]
        for number, each in enumerate(supervisions):
            expected = recordings["r"].load_audio(offset=each.start, duration=each.duration)[0]
            np.testing.assert_allclose(dataset.media(number)[0].data, expected, atol=1e-4)
    assert {each.verdict for each in StrictComparison(str(build.out), model=None, recipe_template=False).check(2)} == {
        "same"
    }


@pytest.mark.slow
def test_ljspeech_builds_and_a_rerun_finds_a_recording_that_was_missing(build, processor, tmp_path):
    put(tmp_path / "lj", {"metadata.csv": lines("LJ-{n}|{text}|{spelled}"), "README": "", "wavs/.keep": ""})
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (3, 48_000))
    for number in (1, 2):
        soundfile.write(tmp_path / f"lj/wavs/LJ-{number}.wav", noise[number], 16_000)
    options = {"manifests": [tmp_path / "lj"], "audio__language": "en"}
    assert reasons(build(None, WHISPER, **options)) == {1: "media_missing"}
    soundfile.write(tmp_path / "lj/wavs/LJ-0.flac", noise[0], 16_000)
    dataset = build(None, WHISPER, **options)
    assert transcripts(dataset, processor(WHISPER).tokenizer) == SAID
    np.testing.assert_allclose([dataset.media(number)[0].data for number in range(3)], noise, atol=1e-4)
