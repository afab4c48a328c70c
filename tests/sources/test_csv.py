"""A CSV file gives the rows that Python's csv module wrote into it, or a message that names the cause."""

import csv
import gzip
import io
import json
import random

import fsspec
import pytest

from mmprep.config.loading import load_recipe
from mmprep.errors import MmprepError, RowError, settings_in
from mmprep.rows.settings import ParseSettings
from mmprep.sources.reading import read_records, slices_of
from mmprep.sources.readings import TextUse, readings_of
from mmprep.tasks.parsing import account_for
from tests.rows.test_fields import account
from tests.support.media import scene
from tests.support.rows import chat, reasons
from tests.support.strict_text import StrictComparison

ROWS = [
    {"id": "007", "file_name": "a b.png", "text": 'A "red" fox;\tit runs,\nand then\n\nrests.'},
    {"id": "1e3", "file_name": "b.png", "text": " Füchse 狐 "},
    {"file_name": "c.png", "text": "NULL"},
]
HEADER = ["id", "file_name", "text"]


def written(rows=ROWS, header=None, **options):
    names, text = list(dict.fromkeys(key for row in rows for key in row)), io.StringIO()
    csv.writer(text, **options).writerows([header or names, *([row.get(name) for name in names] for row in rows)])
    return text.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return save


def by_line(path):
    """Return each row's fields, or the reason why it is rejected."""
    found = {}
    for record in read_records(path):
        try:
            found[record.line] = record.fields()
        except RowError as error:
            found[record.line] = error.reason
    return found


def accounts(path, *assignments):
    settings = ParseSettings.of(load_recipe(name=None, assignments=assignments))
    return [account_for(record, settings) for record in read_records(path)]


@pytest.mark.parametrize(
    "content",
    [
        written(),
        written(delimiter=";"),
        written(delimiter="\t", lineterminator="\n"),
        written(quoting=csv.QUOTE_ALL),
        written(header=["ID", " File Name", "TEXT "]),
        written().encode("utf-8-sig"),
        written(delimiter="\t").encode("utf-16"),
        gzip.compress(written().encode()),
        "sep=;\r\n" + written(delimiter=";"),
        "\r\n,,\r\n" + written().replace("\r\n", "\r\n\r\n,,\r\n"),
        written().replace("\r\n", ",,\r\n"),
        written(ROWS[:1]) + "\ufeff" + written(ROWS[1:]),
    ],
    ids=range(12),
)
def test_every_way_to_save_it_gives_the_same_rows(saved, content):
    assert list(by_line(saved(content)).values()) == ROWS


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "above",
    [
        "Foxes\n\n",
        "Foxes, 2024,\n",
        "[Draft] Foxes,,\nExported by,Ann\n,,\n",
        "# columns: id, file_name, text\n# such as 1, a.png, Fox\n",
        "Images, text, and their sources\n",
        '"The ""fox"" set"\n',
    ],
)
def test_a_title_or_comments_above_the_header_are_passed_over(saved, above, delimiter):
    found = by_line(saved(above + written(delimiter=delimiter)))
    assert list(found.values()) == ROWS and min(found) == above.count("\n") + 2


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ("Foxes\nbild,wort\na.png,Fox\n", {"bild": "a.png", "wort": "Fox"}),
        ("# image,text\na.png,Fox\n", {"image": "a.png", "text": "Fox"}),
        ("#,image,text\n1,a.png,Fox\n", {"#": "1", "image": "a.png", "text": "Fox"}),
        ("# Foxes\ntext\nA fox\n", {"text": "A fox"}),
    ],
)
def test_a_header_is_found_whatever_its_names(saved, content, row):
    assert list(by_line(saved(content)).values()) == [row]


def test_the_content_shows_a_csv_file_under_another_name_and_in_object_storage(saved):
    assert list(by_line(saved(written(), "rows.txt")).values()) == ROWS
    fsspec.filesystem("memory").pipe("/csv-test/a.csv", written().encode())
    assert list(by_line("memory://csv-test/a.csv").values()) == ROWS


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_any_text_comes_back_as_it_was_written(saved, delimiter):
    draw = random.Random(0)
    texts = ["x" + "".join(draw.choices('ab ,;\t"\n\r\\', k=draw.randrange(12))) for _ in range(1500)]
    rows = [{"question": texts[n], "image": f"{n}.png", "answer": texts[n + 1]} for n in range(0, 1500, 2)]
    path = saved(written(rows, delimiter=delimiter))
    assert [record.fields() for piece in slices_of(path, 100) for record in piece.records()] == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.png,A fox\nimage,text\nb.png,A dog\n", "a.csv:1: .* may be a part of the table"),
        ("Why?,So.\nquestion,answer\nWho?,Me.\n", "may be a part of the table"),
        ("kind,other\nimage,text\n", "may be a part of the table"),
        ("a.png,A fox\nb.png,A dog\n", "has no header"),
        ("image,Text,text\n", '"text" twice, in columns 2 and 3'),
        ('question,answer\nA,"b\nC,d\nE,f\n', "a.csv:2: a quote is not closed"),
        ('question,answer\nA,"b "c"\nand, d"\n', "a.csv:2: a quote is not closed"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(saved, content, message):
    with pytest.raises(MmprepError, match=message):
        by_line(saved(content))


def test_a_bad_row_costs_only_itself_and_has_its_true_line(saved):
    lines = ["image,text", 'a.png,"One', 'two"', "b.png,A, b", "c.png", 'd.png,"Open', "e.png,Kept", 'f.png,5"']
    found = by_line(saved("\n".join([*lines, 'g.png,"Hi" there', "h.png,Füchse"]).encode("latin-1")))
    assert found == {
        2: {"image": "a.png", "text": "One\ntwo"},
        **dict.fromkeys((4, 5, 6, 9), "bad_csv"),
        7: {"image": "e.png", "text": "Kept"},
        8: {"image": "f.png", "text": '5"'},
        10: "bad_encoding",
    }


def decided(path, **settings):
    recipe = load_recipe(name=None, assignments=[f"{key}={json.dumps(value)}" for key, value in settings.items()])
    (record,) = read_records(path)
    return [row.fields() for row in readings_of(record, ParseSettings.of(recipe), TextUse())]


def test_two_stray_quotes_that_make_valid_csv_are_a_reject_until_a_setting_decides(saved):
    content = 'question,answer\nA,"b\nC,d\nE,5"\n'
    with pytest.raises(RowError, match="spans lines 2 to 4") as reject:
        decided(saved(content))
    assert decided(saved(content), **settings_in(reject.value.message)) == list(csv.DictReader(io.StringIO(content)))


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "answer",
    [
        "Ann: Hello\nBen: Well, hello\nAnn: Yes, you",
        "It rained\nand then, it stopped; we left",
        "def f():\n    return 1,2",
        "def f():\n\treturn 1",
        "x = 1\nprint(x,2)",
        "int main()\nreturn 0;",
        "The price\nis 1,000 euros",
        "Roses\nare red,",
    ],
)
def test_an_ordinary_cell_of_several_lines_needs_no_setting(saved, answer, delimiter):
    rows = [{"question": "Why", "answer": answer}]
    assert decided(saved(written(rows, delimiter=delimiter))) == rows


def test_common_voice_has_no_quoting_and_its_audio_under_clips(saved, tmp_path):
    (tmp_path / "clips").mkdir()
    said = ['"Open', 'and closed"', '"Whole"', '"Hi," she said']
    lines = [f"x\t{number}.mp3\t{text}\t\tde\n" for number, text in enumerate(said)]
    found = accounts(saved("client_id\tpath\tsentence\tage\tlocale\n" + "".join(lines), "a.tsv"), "task=asr")
    assert [(each.parsed.content.text, each.parsed.content.language) for each in found] == [(s, "de") for s in said]
    assert found[0].parsed.media[0].sources[0].path == "clips/0.mp3"


def test_common_voice_that_a_program_has_saved_with_quoting_is_the_same(saved):
    rows = [{"path": f"{number}.mp3", "sentence": text} for number, text in enumerate(['"Hi," she said', "A\nb", "c"])]
    assert list(by_line(saved(written(rows, delimiter="\t"), "a.tsv")).values()) == rows


@pytest.mark.parametrize(
    ("row", "assignments"),
    [
        (chat("<image><image>Who?", "007", images=["a.png", "b.png"]), ()),
        ({"prompt": chat("Who?")["messages"], "completion": "[1, 2]"}, ()),
        ({"texts": [{"user": "Who?", "assistant": "Me."}], "Pics": ["a.png"]}, ("fields.images=Pics",)),
        ({"path": "[1] a.wav", "text": "Hi", "offset": 1.5, "duration": 2, "channel": 1}, ("task=asr",)),
        ({"video": "a.mp4", "prompt": "A fox.", "start_frame": 3, "end_frame": 9}, ("task=clips",)),
        ({"image": "a.png", "Text": "Who?", "answer": "Me."}, ("fields.question=Text",)),
        ({"question": "Who?", "answer": "Me.", "loss_weight": 0}, ()),
    ],
)
def test_cells_mean_what_the_same_row_means_in_json(saved, row, assignments):
    cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}
    (found,), expected = accounts(saved(written([cells])), *assignments), account(row, *assignments)
    assert (found.parsed, found.error and found.error.reason) == (
        expected.parsed,
        expected.error and "marked_untrained",
    )


@pytest.mark.parametrize(
    ("row", "assignments"),
    [
        ({"path": "a.wav", "text": "Hi", "offset": 0.25, "duration": 1.5}, ("task=asr",)),
        ({"video": "a.mp4", "question": "Who?", "answer": "Me.", "start_time": 0.125, "end_time": 2.5}, ()),
        ({"video": "a.mp4", "question": "Who?", "answer": "Me.", "cut_ms": 1500.5}, ("fields.video_end=cut_ms",)),
        ({"question": "Who?", "answer": "1,5", "loss_weight": 0.5}, ()),
    ],
)
def test_a_decimal_comma_is_read_in_numbers_and_kept_in_text(saved, row, assignments):
    cells = {key: value if isinstance(value, str) else str(value).replace(".", ",") for key, value in row.items()}
    (found,), expected = accounts(saved(written([cells], delimiter=";")), *assignments), account(row, *assignments)
    assert (found.parsed, bool(found.error)) == (expected.parsed, "loss_weight" in row)


def test_a_comma_that_may_part_thousands_is_not_guessed_at(saved):
    (found,) = accounts(saved("path;text;offset\na.wav;Hi;1,500\n"), "task=asr")
    assert found.error.reason == "bad_field" and '"1,500"' in found.error.message


def test_a_prompt_whose_answer_cell_is_empty_is_no_caption(saved):
    (found,) = accounts(saved("video,prompt,answer\na.mp4,The animal is,\n"))
    assert found.error.reason == "nothing_to_train"


def test_a_list_as_python_prints_it_says_why_it_is_not_read(saved):
    (found,) = accounts(saved(written([{"images": ["a.png"], "text": "A fox."}])))
    assert "double quotes" in found.error.message


@pytest.mark.slow
def test_a_csv_file_builds_and_verifies(build, saved):
    for row in ROWS:
        scene(64, 64).save(build.folder / row["file_name"])
    expected = build(ROWS, out=build.folder / "from-json")
    dataset = build(manifests=[saved(written(delimiter=";") + "1;2\n")])
    for number in range(3):
        assert dataset.sample(number)["input_ids"].tolist() == expected.sample(number)["input_ids"].tolist()
    assert reasons(dataset) == {8: "bad_csv"}
    findings = StrictComparison(str(build.out), model=None, recipe_template=False, transform=None).check(8)
    assert {finding.verdict for finding in findings} == {"same"}
