"""Each supervision of a cut gives the audio that Lhotse itself loads for it."""

import json

import numpy as np
import pytest
import soundfile

import mmprep
from mmprep.errors import RowError
from mmprep.rows.dialects.lhotse_cuts import supervised_rows
from mmprep.rows.records import TextRecord
from mmprep.verify.findings import MismatchError
from tests.rows.test_fields import account, outcome
from tests.support.checkpoints import WHISPER
from tests.support.source_cuts import check_supervision
from tests.support.strict_text import StrictComparison

RATE = 16000
RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0, 1], "source": "a.wav"}]}


def said(start, duration, **more):
    return {"id": f"s{start}", "start": start, "duration": duration, "channel": 0, "text": "Hi"} | more


def cut(*supervisions, **more):
    whole = {"id": "c", "start": 1, "duration": 6, "channel": 0, "recording": RECORDING, "type": "MonoCut"}
    return whole | {"supervisions": supervisions} | more


def rows_of(values):
    """Return each supervision's row or the message of its reject, or else the message for the whole cut."""

    def fields(record):
        try:
            return record.fields()
        except RowError as error:
            return error.message

    try:
        return [fields(record) for record in supervised_rows(TextRecord(1, json.dumps(values)))]
    except RowError as error:
        return [error.message]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (cut(said(0, 1), recording={"sources": [{"type": "command", "channels": [0], "source": "x"}]}), "never run"),
        (cut(said(0, 1), recording=RECORDING | {"transforms": [{"name": "Speed"}]}), "Speed"),
        ({"id": "m", "tracks": [], "type": "MixedCut"}, "save_audios"),
        ({"id": "p", "duration": 1, "type": "PaddingCut"}, "Leave it out"),
        (cut(said(0, 1), recording=None), "features are not read"),
        (cut(), "no supervision"),
        (cut(said(0, 1, text=None)), 'no "text"'),
        (cut(said(-0.5, 1)), "reaches out"),
        (cut(said(5.5, 1)), "reaches out"),
        (cut(said(0, 1, channel=1)), "another channel"),
        (cut(said("soon", 1)), "not a cut as Lhotse writes"),
        (cut(said(0, 1, channel=[0, 2]), channel=[0, 2], type="MultiCut"), "channels [0, 2]"),
    ],
)
def test_what_cannot_be_reproduced_is_a_reject(values, cause):
    (message,) = rows_of(values)
    assert cause in message


def test_only_the_supervisions_that_overlap_on_a_channel_are_rejected():
    spans = [said(0, 3), said(0.5, 0.5), said(2, 0.5), said(2.95, 1), said(3, 1, channel=1), said(5, 1), said(5, 1)]
    found = rows_of(cut(*spans, channel=[0, 1], type="MultiCut"))
    assert ["overlaps another" in row for row in found] == [True] * 3 + [False] * 4


def test_a_supervision_is_a_caption_for_sft_and_keeps_its_other_fields():
    values = cut(said(2, 1.5, channel=1, speaker="Ann", custom={"a": 1}), channel=1, custom={"b": 2})
    (row,) = rows_of(values)
    found = account(row)
    assert (found.id, found.extras, found.parsed.warnings) == ("c", {"speaker": "Ann", "custom": {"a": 1, "b": 2}}, [])
    check_supervision(values, 0, found.parsed)
    for wrong in ({"text": "Ho"}, *({"audio": row["audio"] | each} for each in ({"offset": 2}, {"channel": 0}))):
        with pytest.raises(MismatchError):
            check_supervision(values, 0, account(row | wrong).parsed)


def test_recordings_and_supervisions_alone_are_named_as_such():
    for row in (RECORDING | {"sampling_rate": RATE}, said(0, 1, recording_id="r")):
        assert outcome(row, "task=asr") == "unknown_shape"
        assert "CutSet.from_manifests" in account(row, "task=asr").error.message


def assert_same_as_lhotse(dataset, cuts, tokenizer):
    trimmed = [each for whole in cuts for each in whole.trim_to_supervisions(keep_overlapping=False)]
    assert (dataset.rejects.num_rows, dataset.samples.num_rows) == (0, len(trimmed))
    for number, expected in enumerate(trimmed):
        labels = dataset.sample(number)["labels"].flatten().tolist()
        assert tokenizer.decode(labels, skip_special_tokens=True).strip() == expected.supervisions[0].text
        (audio,) = dataset.media(number)
        np.testing.assert_allclose(audio.data, expected.load_audio().mean(axis=0), atol=1e-4)


@pytest.mark.slow
def test_the_audio_is_what_lhotse_loads(build, processor):
    lhotse = pytest.importorskip("lhotse")
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (6 * RATE, 3))
    soundfile.write(build.folder / "one.wav", noise[:, 0], RATE)
    soundfile.write(build.folder / "two.wav", noise[:, 1:], RATE)
    files = (([0], "one.wav"), ([1, 2], "two.wav"))
    sources = [lhotse.AudioSource("file", channels, str(build.folder / name)) for channels, name in files]
    recording = lhotse.Recording("r", sources, RATE, 6 * RATE, 6.0)

    def made(kind, channel):
        spans = [(0.25, 1.0, f"Early on {channel}"), (1.7031, 2.11, f"Late on {channel}")]
        own = [lhotse.SupervisionSegment(text, "r", start, length, channel, text) for start, length, text in spans]
        return kind(f"cut-{channel}", 1.5, 4.0, channel, own, recording=recording)

    cuts = [*(made(lhotse.MonoCut, channel) for channel in range(3)), made(lhotse.MultiCut, [1, 2])]
    lhotse.CutSet.from_cuts(cuts).to_file(build.folder / "cuts.jsonl.gz")
    dataset = build(None, WHISPER, manifests=[build.folder / "cuts.jsonl.gz"], audio__language="en")
    assert_same_as_lhotse(dataset, cuts, processor(WHISPER).tokenizer)
    findings = StrictComparison(str(build.out), model=None, recipe_template=False, transform=None).check(8)
    assert {finding.verdict for finding in findings} == {"same"}


@pytest.mark.slow
def test_published_cuts_pack_unedited(corpus, processor, tmp_path):
    lhotse = pytest.importorskip("lhotse")
    paths, root = sorted((corpus.parent / "published").glob("lhotse_*_cuts.json")), corpus / "lhotse"
    if not paths:
        pytest.skip("no published cuts lie beside the corpus")
    mmprep.pack(paths, out=tmp_path / "out", model=WHISPER, media_root=root, settings={"audio.language": "en"})
    cuts = [each.with_recording_path_prefix(root) for path in paths for each in lhotse.CutSet.from_file(path)]
    assert_same_as_lhotse(mmprep.PackedDataset(tmp_path / "out"), cuts, processor(WHISPER).tokenizer)
