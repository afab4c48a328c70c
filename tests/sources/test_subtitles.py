"""A recording beside its subtitles gives windows that hold each cue's words once, with the audio that says them."""

import random

import numpy as np
import pysubs2
import pytest
import soundfile

from mmprep.errors import RowError, settings_in
from mmprep.sources.reading import read_records
from mmprep.sources.readings import TextUse, readings_of
from tests.sources.test_folders import folder, put  # noqa: F401
from tests.sources.test_speech_lists import parse_settings, rows, transcripts
from tests.support.checkpoints import WHISPER
from tests.support.strict_text import StrictComparison


def written(cues, kind="srt"):
    subtitles = pysubs2.SSAFile()
    subtitles.extend(pysubs2.SSAEvent(start, end, text) for start, end, text in cues)
    return subtitles.to_string(kind)


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_windows_are_cut_between_cues_and_hold_each_once(folder, kind):  # noqa: F811
    draw, cues, now = random.Random(0), [], 0
    for number in range(300):
        start = now + draw.choice([0, 0, 300, 2000, 40_000, -400 if number else 0])
        now = start + draw.randrange(1000, 6000)
        cues.append((start, now, f"word{number}"))
    put(folder, {"talk.mp4": "", f"talk.de.{kind}": written(cues, kind), "talk.jpg": "", "talk.info.json": "{}"})
    windows = rows(folder)
    assert [word for row in windows for word in row["text"].split()] == [text for _, _, text in cues]
    assert len(windows) < 100 and {(row["audio"]["path"], row["language"]) for row in windows} == {("talk.mp4", "de")}
    for row in windows:
        first, length = (round(1000 * row["audio"][key]) for key in ("offset", "duration"))
        heard = [cue for cue in cues if cue[0] < first + length and cue[1] > first]
        assert length <= 30_000 and row["text"].split() == [text for _, _, text in heard]
        assert (first, first + length) == (heard[0][0], heard[-1][1])
    assert [row["text"] for row in rows(f"{folder}/*.{kind}")] == [row["text"] for row in windows]


MARKED_UP = """WEBVTT - a talk

STYLE
::cue { color: red }

intro
00:01.000 --> 00:02.000 align:start
<v Ann><i>Tom</i> &amp;&nbsp;Jerry</v>

NOTE checked
by Ben

second cue
00:02.000 --> 00:03.000
{\\an8}<c.loud>left in</c>
1984
"""
ROLLING = """WEBVTT

00:00:01.000 --> 00:00:02.000
\x20
it<00:00:01.200><c> rained</c><00:00:01.600><c> today</c>

00:00:02.000 --> 00:00:02.010
it rained today
\x20

00:00:02.010 --> 00:00:03.000
it rained today
we<00:00:02.500><c> left</c>

00:00:03.000 --> 00:00:03.010
we left
"""


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (MARKED_UP, "Tom & Jerry left in 1984"),
        (MARKED_UP.replace("\n", "\r\n").encode("utf-16"), "Tom & Jerry left in 1984"),
        (ROLLING, "it rained today we left"),
        (written([(0, 900, "No."), (900, 1800, "No."), (1800, 1900, ""), (1900, 2500, "42")]), "No. No. 42"),
        (written([(0, 900, r"{\u1}It{\u0} rained"), (900, 1800, r"It {\u1}rained{\u0}")]), "It rained"),
        (written([(2000, 3000, "later"), (0, 900, "Once"), (0, 900, "Once")]), "Once later"),
        ("1\n00:00:01,000 --> 00:00:02,000\nIt\n\nrained\n2\n00:00:02,000 --> 00:00:03,000\ntoday", "It rained today"),
    ],
    ids=range(7),
)
def test_the_words_are_those_that_are_said(tmp_path, content, text):
    put(tmp_path, {"talk.wav": "", "talk.srt": content})
    assert [row["text"] for row in rows(tmp_path)] == [text]


def test_automatic_captions_end_where_the_next_starts(tmp_path):
    put(tmp_path, {"a.wav": "", "a.srt": written([(n * 4000, n * 4000 + 8000, str(n)) for n in range(10)])})
    assert [(row["audio"]["offset"], row["text"]) for row in rows(tmp_path)] == [(0, "0 1 2 3 4 5 6"), (28, "7 8 9")]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"b.srt": written([(0, 1, "Lost")])}, "media_missing"),
        ({"b.wav": ""}, "no_caption"),
        ({"b.wav": "", "b.srt": "No cue"}, "nothing_to_train"),
        ({"b.wav": "", "b.srt": "1\n00:00:01,000 --> 00:00\nHi"}, "bad_field"),
        ({"b.wav": "", "b.srt": written([(0, 1, "café")]).encode("latin-1")}, "bad_encoding"),
    ],
)
def test_a_fault_costs_its_recording(tmp_path, files, reason):
    put(tmp_path, {"a.wav": "", "a.srt": written([(0, 1000, "Hi")])} | files)
    sound, faulty = rows(tmp_path)
    assert (sound["text"], faulty.reason) == ("Hi", reason)


def test_the_spoken_language_chooses_among_translations(tmp_path):
    put(tmp_path, {"a.wav": "", "a.de.srt": written([(0, 900, "Hallo")]), "a.en-US.srt": written([(0, 900, "Hello")])})
    (reject,) = rows(tmp_path)
    assert [(row["language"], row["text"]) for row in rows(tmp_path, **settings_in(reject.message))] == [
        ("de", "Hallo")
    ]
    assert [row["text"] for row in rows(tmp_path, **{"audio.language": "English"})] == ["Hello"]


def test_other_tasks_take_the_caption_or_say_what_subtitles_are_for(tmp_path):
    cues = [(0, 900, "Hi")]
    put(tmp_path, {"a.mp4": "", "a.srt": written(cues), "a.vtt": written(cues, "vtt"), "a.txt": "A fox.", "a.tsv": ""})
    put(tmp_path, {"b.mp4": "", "b.srt": written(cues)})
    assert [row["text"] for row in rows(tmp_path)] == ["Hi", "Hi"]
    captioned, subtitled = read_records(str(tmp_path))
    assert [row.fields()["text"] for row in readings_of(captioned, parse_settings(), TextUse())] == ["A fox."]
    with pytest.raises(RowError, match="only to train on speech"):
        readings_of(subtitled, parse_settings(), TextUse())


@pytest.mark.slow
def test_a_talk_builds_and_a_rerun_sees_its_subtitles_change(build, processor, tmp_path):
    noise, tokenizer = np.random.default_rng(0).uniform(-0.5, 0.5, 50 * 16_000), processor(WHISPER).tokenizer
    cues = [(1000, 15_000, "Guten Morgen."), (16_000, 31_000, "Es regnet."), (32_000, 40_500, "Wir gehen.")]
    put(talks := tmp_path / "talks", {"talk.de.vtt": written(cues, "vtt")})
    soundfile.write(talks / "talk.wav", noise, 16_000)
    dataset = build(None, WHISPER, manifests=[talks])
    assert transcripts(dataset, tokenizer) == ["Guten Morgen. Es regnet.", "Wir gehen."]
    assert "<|de|>" in tokenizer.decode(dataset.sample(0)["labels"].flatten().tolist())
    for number, (first, last) in enumerate([(16_000, 496_000), (512_000, 648_000)]):
        np.testing.assert_allclose(dataset.media(number)[0].data, noise[first:last], atol=1e-4)
    assert {each.verdict for each in StrictComparison(str(build.out), model=None, recipe_template=False).check(2)} == {
        "same"
    }
    assert build.summary(None, WHISPER, manifests=[talks]).rows_read == 0

    hindi = [(n * 3000, n * 3000 + 2900, "आज सुबह बहुत तेज़ बारिश हुई और हम घर पर ही रहे।") for n in range(10)]
    (talks / "talk.de.vtt").unlink()
    put(talks, {"talk.hi.srt": written(hindi)})
    assert " ".join(transcripts(build(None, WHISPER, manifests=[talks]), tokenizer)) == " ".join(
        cue[2] for cue in hindi
    )
