import base64
import datetime
import gzip
import json
import math
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmprep.errors import MmprepError, UsageError
from mmprep.sources.reading import read_records
from tests.support import reference
from tests.support.media import scene, write_video
from tests.support.rows import chat, image_row, reasons, video_row, warning_codes, write_rows

QUESTION, ANSWER, SYSTEM = "What is\u2028thïs?", "A cat", "Be brief."


def ids(dataset):
    return [
        (row["input_ids"].tolist(), row["labels"].tolist())
        for row in map(dataset.sample, range(dataset.samples.num_rows))
    ]


@pytest.fixture
def picture(tmp_path):
    scene(64, 64).save(tmp_path / "a b.png")
    return tmp_path / "a b.png"


def spellings(picture):
    tagged, name = f"<image>{QUESTION}", picture.name
    encoded = base64.b64encode(picture.read_bytes()).decode()
    system, text = {"role": "system", "content": SYSTEM}, {"type": "text", "text": QUESTION}
    user, answer = {"role": "user", "content": tagged}, {"role": "assistant", "content": ANSWER}
    share = [{"from": "Human", "value": tagged}, {"from": "GPT", "value": ANSWER}]

    def parts(image, **fields):
        return {"messages": [system, {"role": "user", "content": [image, text]}, answer], **fields}

    typed = [
        {
            "role": "user",
            "content": [{"type": "image_url", "value": name}, {"type": "text", "value": QUESTION}],
            "loss_weight": 0,
        },
        {"role": "assistant", "content": [{"type": "text", "value": ANSWER}], "loss_weight": 1},
    ]
    return [
        {"messages": [system, user, answer], "images": [name], "videos": None, "audios": []},
        {"conversations": share, "image": name, "system": SYSTEM},
        {"conversations": share, "image": [str(picture)], "system_prompt": SYSTEM},
        parts({"type": "image", "text": None}, images=[{"path": name, "bytes": None}]),
        parts({"type": "image"}, images=[{"bytes": encoded}]),
        *(parts({"type": "image", key: name}) for key in ("image", "url", "path")),
        parts({"type": "image", "image": picture.as_uri()}),
        parts({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}),
        {
            "messages": [system, user | {"content": [{"type": "text", "text": tagged, "image": None}]}, answer],
            "image": name,
        },
        {"messages": typed, "system": SYSTEM},
        {"instruction": tagged, "input": "", "output": ANSWER, "system": SYSTEM, "images": [name]},
        {"query": tagged, "response": ANSWER, "system": SYSTEM, "images": [name], "history": []},
        {"prompt": tagged, "completion": ANSWER, "system": SYSTEM, "images": [name]},
        {"prompt": [system, user], "completion": [answer], "images": [name]},
        {"problem": tagged, "answer": ANSWER, "system": SYSTEM, "images": [name]},
        {"prompt": [system, user], "reward_model": {"ground_truth": ANSWER}, "images": [name]},
    ]


def test_one_conversation_in_every_dialect_gives_the_processors_tokens(build, picture, processor):
    dataset = build(rows := spellings(picture))
    theirs, _ = reference.qwen_inputs(processor(), rows[0] | {"images": [str(picture)], "videos": []})
    assert ids(dataset) == [(theirs["input_ids"].tolist(), ids(dataset)[0][1])] * len(rows)
    assert build.last.media_decoded == 1 and not build.last.warnings


def test_every_file_form_gives_the_same_tokens(build, picture, tmp_path):
    rows = spellings(picture)
    expected = ids(build(rows))[0]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    array = json.dumps(rows, indent=2, ensure_ascii=False)
    forms = {
        "plain.jsonl": "\n".join(lines).encode(),
        "windows.jsonl": ("\r\n\r\n".join(lines) + "\r\n").encode("utf-8-sig"),
        "wide.jsonl": "\n".join(lines).encode("utf-16"),
        "packed.jsonl.gz": gzip.compress("\n".join(lines).encode()),
        "array.json": array.encode(),
        "one-line.json": json.dumps(rows).encode("utf-8-sig"),
        "wide.json": array.encode("utf-16"),
        "array.json.gz": gzip.compress(array.encode()),
        "lines-in-disguise.json": "\n".join(lines).encode(),
        "indented.json": "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
    }
    (folder := tmp_path / "forms").mkdir()
    for name, data in forms.items():
        (folder / name).write_bytes(data)
    inline = rows[0] | {"images": [{"bytes": picture.read_bytes(), "path": "gone.png"}]}
    by_path = rows[1] | {"messages": None}
    pq.write_table(pa.Table.from_struct_array(pa.array([inline, by_path] * (len(rows) // 2))), folder / "table.parquet")
    for manifests in ([folder], [f"{folder}/*"], sorted(folder.iterdir())):
        assert ids(build(manifests=manifests, media_roots=(str(tmp_path),))) == [expected] * len(rows) * (
            len(forms) + 1
        )


def test_a_json_array_is_read_across_blocks_and_a_fault_names_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr("mmprep.sources.formats.json_array.BLOCK_CHARACTERS", 7)
    rows = [chat("é" * n, "]},", score=math.inf, count=10**30) for n in range(30)]
    (path := tmp_path / "a.json").write_text(text := json.dumps(rows, indent=1))
    assert [(row.line, json.loads(row.text)) for row in read_records(str(path))] == list(enumerate(rows, 1))
    for broken, line in ((text[:-200], text[:-200].count("\n") + 1), (text.replace('"role"', "role", 1), 5)):
        path.write_text(broken)
        with pytest.raises(MmprepError, match=rf"a\.json:{line}: not valid JSON"):
            list(read_records(str(path)))


def test_an_overlong_line_costs_only_itself(build, monkeypatch):
    monkeypatch.setattr("mmprep.rows.records.MAX_ROW_CHARACTERS", 30_000)
    rows = [chat("a", "b"), chat("a" * 40_000, "b"), chat("c", "d")]
    assert reasons(build(rows, limit=3)) == {2: "row_too_large"}  # With a limit, this process cuts the file.


def test_a_bad_row_costs_only_itself(build):
    bad = {
        '{"messages": [': "bad_json",
        "[1, 2]": "unknown_shape",
        '{"dialog": [], "imgs": []}': "unknown_shape",
        '{"messages": "hello"}': "bad_field",
        '{"messages": [{"role": "narrator", "content": "a"}]}': "bad_role",
        '{"messages": [{"role": "user", "content": [{"type": "hologram"}]}]}': "bad_field",
        '{"query": "\\ud83d", "response": "b"}': "bad_encoding",
        '{"query": "a", "response": "b", "x": ' + "[" * 200 + "]" * 200 + "}": "row_too_large",
        "[" * 20_000: "row_too_large",
        json.dumps(chat("a")): "nothing_to_train",
        json.dumps(chat("a", " ")): "nothing_to_train",
        json.dumps(chat("<image>", "b", images=[7])): "bad_media_entry",
        json.dumps(chat("<image>", "b", images=["data:image/png;base64,!!"])): "bad_media_entry",
        json.dumps(video_row({"video": "a.mp4", "fps": "fast"})): "bad_field",
        json.dumps(chat("<ref-object>", "<bbox>", objects={"ref": [], "bbox": [[1, 2, 3, 4]]})): "grounding_tags",
    }
    write_rows(build.manifest, [chat("a", "b"), *bad, chat("c", "d")])
    with open(build.manifest, "ab") as file:
        file.write(b'{"query": "caf\xe9", "response": "b"}')
    dataset = build()
    assert list(reasons(dataset).values()) == [*bad.values(), "bad_encoding"]
    assert dataset.samples["line"].to_pylist() == [1, len(bad) + 2]


def test_an_unknown_shape_names_the_nearest_and_fields_can_be_mapped(build, picture):
    row = {
        "conversation": [{"speaker": "user", "says": "<image>a"}, {"speaker": "gpt", "says": "b"}],
        "pic": picture.name,
    }
    message = build([chat("<image>a", "b", images=[picture.name]), row]).rejects["message"][0].as_py()
    assert "['conversation', 'pic']" in message and "fields.conversations=conversation" in message
    mapped = build(
        None, fields__conversations="conversation", fields__role="speaker", fields__content="says", fields__image="pic"
    )
    assert ids(mapped)[0] == ids(mapped)[1] and mapped.extras(1) == {}
    with pytest.raises(UsageError, match=r"Did you mean fields\.messages"):
        build(None, fields__mesages="x")


def test_extras_come_back_untouched(build, tmp_path):
    extras = [{"x": 1, "big": 10**30, "none": None}, {"x": "1", "deep": {"a": [1.5, {"b": None}]}}, {"x": math.inf}]
    dataset = build([chat("a", "b", **fields) for fields in extras])
    assert [dataset.extras(number) for number in range(3)] == extras
    typed = {"when": datetime.datetime(2026, 1, 2, 3), "blob": b"\0\xff"}
    pq.write_table(pa.Table.from_pylist([chat("a", "b", **typed)]), tmp_path / "a.parquet")
    assert build(manifests=[tmp_path / "a.parquet"]).extras(0) == typed


def test_alpaca_history_and_input(build):
    alpaca = {"instruction": "Add.", "input": "1 2", "output": 3, "history": [["Hi", "Hello"]]}
    first, second = ids(build([alpaca, chat("Hi", "Hello", "Add.\n1 2", "3")]))
    assert first == second


def test_a_relative_path_is_tried_under_the_roots_then_the_manifest_then_here(build, tmp_path, monkeypatch):
    places = [tmp_path / "root", tmp_path, tmp_path / "here"]
    for number, place in enumerate(places):
        place.mkdir(exist_ok=True)
        scene(64 * (number + 1), 64).save(place / "a.png")
    monkeypatch.chdir(places[2])
    for number, place in enumerate(places):
        dataset = build([image_row("a.png"), chat("a", "b")], media_roots=("../root",), image__min_pixels=1024)
        assert dataset.media(0)[0].data.shape[2] == 64 * (number + 1)
        (place / "a.png").unlink()
    message = build(None, media_roots=("../root",)).rejects["message"][0].as_py()
    assert ", ".join(os.path.relpath(place / "a.png", build.out) for place in places) in message


def test_a_row_may_lower_the_limits_but_not_raise_them(build, tmp_path):
    write_video(tmp_path / "a.mp4", 100, (256, 128))
    asks = [{}, {"fps": "0.6"}, {"video_fps": 1.4}, {"fps": 9}, {"nframes": 4.0}, {"nframes": 60}, {"max_frames": 90}]
    asks += [{"max_pixels": 8192}, {"max_pixels": 10**6}, {"min_pixels": 10**6}, {"total_pixels": 45_000}]
    dataset = build(
        [video_row({"path": "a.mp4", **ask}) for ask in asks],
        video__fps=1,
        video__max_frames=16,
        video__max_pixels=20_000,
    )
    shapes = [dataset.media(number)[0].data.shape[:3] for number in range(len(asks))]
    assert [shape[0] for shape in shapes[:7]] == [10, 6, 14, 16, 4, 16, 10]
    assert [shape[1:] for shape in shapes[6:]] == [(96, 192), (64, 128), (96, 192), (96, 192), (64, 128)]


PLACEHOLDERS = {
    "surplus": (
        chat("<image>a<image>", "b", "<image>c", "d", images=["i"]),
        chat("<image>a", "b", "c", "d", images=["i"]),
        "tags_removed",
    ),
    "no tags": (
        chat("a", "b", images=["i", "i"], videos=["v"]),
        chat("<image><image><video>a", "b", images=["i", "i"], videos=["v"]),
        "tags_added",
    ),
    "LLaVA-Video": (chat("<image>\na", "b", video="v"), chat("<video>\na", "b", videos=["v"]), None),
}


@pytest.mark.parametrize("case", PLACEHOLDERS)
def test_a_placeholder_mismatch_is_fixed_unless_strict(case, build, tmp_path):
    scene(64, 64).save(tmp_path / "i", "PNG")
    write_video(tmp_path / "v", 8, format="mp4")
    *rows, warning = PLACEHOLDERS[case]
    assert reasons(build(rows)) == ({1: "placeholder_mismatch"} if case == "surplus" else {})
    dataset = build(rows, **build.last.settings)
    assert ids(dataset)[0] == ids(dataset)[1] and warning_codes(dataset, 0) == {warning} - {None}
    assert reasons(build(None, prompt__placeholders="strict")) == {1: "placeholder_mismatch"}


def test_too_few_tags_are_rejected(build, picture):
    dataset = build([chat("a", "b"), chat("<image>a", "b", images=[picture.name] * 2)])
    assert dataset.rejects["message"][0].as_py().startswith("2 images but 1 <image> tag. Add a tag")
