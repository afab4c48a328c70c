"""The keys that nothing used are counted, kept and shown."""

from pathlib import Path

from mmprep.cli.inspecting import _info_lines
from mmprep.dataset.reader import Reader, open_folder
from mmprep.inspect.info import describe
from mmprep.inspect.page import render_report
from mmprep.terminal.summary import print_summary
from tests.support.rows import chat, image_row


def test_keys_are_counted_over_fragments_and_capped(build, monkeypatch):
    monkeypatch.setattr("mmprep.pipeline.stages.read.SLICE_ROWS", 50)
    rows = [chat("q", "a", y=1, z=1), *[chat("q", "a")] * 60, chat("q", "a", z=1, x=1)]
    assert list(build.summary(rows, until="decode").unused_fields.items()) == [("z", 2), ("x", 1), ("y", 1)]
    many = build.summary([chat("q", "a", score=1, **{f"key{n}": 1}) for n in range(220)], until="decode").unused_fields
    assert len(many) == 200 and next(iter(many.items())) == ("score", 220)


def test_the_summary_info_and_the_report_show_them_as_plain_text(build, monkeypatch, capsys):
    counts = {"<b>meta\x1b[2J": 1200, **{f"key{number}": 1 for number in range(30)}}
    for module in ("run", "stages.publish"):
        monkeypatch.setattr(f"mmprep.pipeline.{module}.unused_fields", lambda rows: counts)
    assert build.summary([image_row("gone.png")]).unused_fields == counts
    assert build.summary([chat("a", "b")], until="decode").unused_fields == counts
    print_summary(build.summary())
    reader = Reader(open_folder(build.out))
    assert describe(reader)["unused_fields"] == counts
    for text in (capsys.readouterr().err, "\n".join(map(str, _info_lines(describe(reader))))):
        assert "<b>meta\\x1b[2J (1,200 rows), key0 (1 row)" in text and "key9" not in text
    page = render_report(reader)
    assert "&lt;b&gt;meta" in page and "key9" in page and "key29" not in page


def test_a_dataset_of_the_release_has_none():
    about = describe(Reader(open_folder(Path(__file__).parents[1] / "release/0.1.0/datasets/clips")))
    assert about["unused_fields"] == {} and "Unused" not in "".join(map(str, _info_lines(about)))
