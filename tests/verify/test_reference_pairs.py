"""`verify --reference` holds each side of a preference pair to its row, its processor and its pack."""

import msgspec
import pytest

from mmprep.dataset.reader import Reader
from mmprep.inspect import page
from mmprep.inspect.info import describe
from mmprep.inspect.sample_view import SampleViewer
from mmprep.models.batch_formats import TRAINED
from mmprep.tasks import preference
from mmprep.verify import reference
from tests.support.encoding import trl_templates
from tests.support.media import scene, write_video
from tests.support.rows import chat
from tests.support.strict_text import StrictComparison
from tests.verify.test_reference_mutations import assert_all_differ, changing

pytestmark = pytest.mark.slow
WORDS = "one two three four five six seven eight nine ten "


def turns(*texts):
    return chat(*texts)["messages"]


def comparison_of(build):
    return StrictComparison(str(build.out), model=None, recipe_template=False)


@pytest.fixture(scope="module")
def comparison(make_builder):
    build = make_builder()
    scene(64, 64).save(build.folder / "a.png")
    scene(96, 64).save(build.folder / "b.png")
    write_video(build.folder / "a.mp4", 20, (64, 64), fps=10)
    said = "\n\nHuman: Hi\n\nAssistant: Hello.\n\nHuman: Well?\n\nAssistant: "
    rows = [
        {"prompt": "Q", "chosen": "Yes.", "rejected": "No.", "system": "Be brief."},
        {"chosen": turns("Q", "A", "And?", "Yes."), "rejected": turns("Q", "A", "And?", "No.")},
        {"chosen": said + "Yes.", "rejected": said + "No."},
        {"instruction": "Q", "output": ["Yes.", "No."]},
        {"prompt": turns("Q", "A", "And?"), "chosen": {"from": "gpt", "value": "Yes."}, "rejected": "No."},
        chat("<image>Q", "Yes.", images=["a.png"], rejected_response="No.", rejected_images=["b.png"]),
        chat("<video>Q", "Yes.", videos=["a.mp4"], rejected_response="No, not at all."),
    ]
    build(rows, task="preference", image__min_pixels=4096)
    return comparison_of(build)


def test_every_shape_of_row_is_compared_in_full(comparison):
    findings = list(comparison.check(99))
    assert [finding.verdict for finding in findings] == ["same"] * 7, findings
    for finding in findings:
        assert {"text", "ids", "labels", "positions", "pack boundaries", "pack logits"} <= {*finding.checked}, finding


def test_sides_that_the_parser_swaps(comparison, monkeypatch):
    def swap(parsed):
        pair = parsed.content
        swapped = msgspec.structs.replace(pair, chosen=pair.rejected, rejected=pair.chosen)
        return msgspec.structs.replace(parsed, content=swapped)

    changing(monkeypatch, reference, "parse_record", swap)
    findings = list(comparison.check(99))
    assert_all_differ(findings, "on its chosen side, ")
    causes = ("on its chosen side, the text of turn", "on its chosen side, its answer is not its row's chosen one")
    assert all(any(cause in finding.detail for cause in causes) for finding in findings), findings


def test_a_last_line_break_that_is_not_trained_on(comparison, monkeypatch):
    rows, original = comparison._splits["train"].samples.to_pylist(), Reader.pack_tokens
    places = [row["token_start"] + row["length"] - 1 for row in rows]

    def tokens(self, pack, *more):
        columns, start, stop = original(self, pack, *more), pack.start, pack.stop
        flags = columns["token_flags"].copy()
        flags[[at - start for at in places if start <= at < stop]] ^= TRAINED
        return columns | {"token_flags": flags}

    monkeypatch.setattr(Reader, "pack_tokens", tokens)
    assert_all_differ(comparison.check(99), "on its rejected side, labels differ")


def test_a_pack_that_keeps_each_pairs_sides_together(comparison, monkeypatch):
    def collate(self, samples, *more):
        return preference.Task.collate(self, preference.StoredSamples.joined(self.split(samples)), *more)

    monkeypatch.setattr(preference.Preference, "collate", collate)
    assert_all_differ(comparison.check(99), "in its pack")


@pytest.mark.parametrize("side", ["left", "right"])
def test_cuts(side, build):
    long = chat(WORDS * 4, "Yes.", rejected_response="No, not at all.")
    rows = [long if side == "left" else chat("Q", WORDS, rejected_response=WORDS * 9)]
    options = {"task": "preference", "seq_len": 90, "pack__overlong": side, "pack__layout": "padded"}
    build(rows, **options)
    (finding,) = comparison_of(build).check(1)
    assert (finding.verdict, finding.detail) == ("on purpose", "the sample is cut") and "pack logits" in finding.checked


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507"])
def test_a_think_block_that_the_template_adds(name, build):
    rows = [{"prompt": "Q", "chosen": "<think>\nHm.\n</think>\n\nYes.", "rejected": "No."}]
    build(rows, task="preference", prompt__chat_template=(trl_templates() / f"{name}.jinja").read_text())
    (finding,) = StrictComparison(str(build.out), model=None, recipe_template=True).check(1)
    assert finding.verdict == "same" and "labels" in finding.checked, finding


def test_the_figures_of_padded_pairs_are_those_of_their_batch(build):
    rows = [chat("Q", "Yes.", rejected_response=WORDS), chat("Why?", WORDS, rejected_response="No.")]
    dataset = build(rows, task="preference", pack__layout="padded")
    (batch,), reader = dataset, dataset.stored.reader
    info, slots, used = describe(reader), batch["attention_mask"].numel(), int(batch["attention_mask"].sum())
    trained = int((batch["labels"] >= 0).sum())
    assert [info["tokens"][key] for key in ("total", "padding", "trained")] == [used, slots - used, trained]
    (drawn,) = page._packs(SampleViewer(reader), info)
    assert (drawn["used"], drawn["slots"]) == (used, slots)
