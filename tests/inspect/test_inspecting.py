import json
import os
import re
import shutil
import tomllib

import pytest
from PIL import Image

from mmprep.dataset.reader import Reader, open_folder
from mmprep.errors import UsageError
from mmprep.inspect.page import render_report
from mmprep.inspect.sample_view import SampleViewer
from tests.support.building import run, run_json
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, write_sound
from tests.support.rows import chat, image_row, write_rows

HOSTILE = "</pre><script>document.title='owned'</script><img src=http://127.0.0.1:9/x>\x1b[2J[red]{{7*7}}"


@pytest.fixture(scope="module")
def built(make_builder, mixed_rows):
    build = make_builder()
    rows = [row | {"kind": "ab"[number % 2]} for number, row in enumerate(mixed_rows)]
    rows += [chat(HOSTILE, HOSTILE, id=HOSTILE, kind=HOSTILE), image_row(HOSTILE, kind="a", id="lost"), '{"broken"']
    build.dataset = build(rows, bucket__group_by="kind")
    return build


@pytest.mark.slow
def test_a_dry_run_writes_nothing_and_predicts_the_build(build, mixed_rows, tmp_path):
    write_rows(build.manifest, [*mixed_rows * 3, image_row("gone.png"), chat("a", "word " * 700)])
    before = set(tmp_path.rglob("*"))
    command = ["pack", build.manifest, "--out", build.out, "--model", build.checkpoint("qwen3_vl"), "--seq-len", 400]
    dry = run_json(*command, "--dry-run")
    assert set(tmp_path.rglob("*")) == before and dry["media_decoded"] == 0
    assert dry["fits"] == {"400": 15 / 16, "512": 15 / 16, "1024": 1.0}
    real = run_json(*command)
    assert all(dry[key] == real[key] for key in ("rows", "samples", "rejects", "packs", "fill", "tokens"))
    assert dry["bytes"] == pytest.approx(real["bytes"], rel=0.02)
    shown = run(*command, "--dry-run", "--limit", 4).stderr
    assert "4 from 4 rows" in shown and "█" in shown and "Would fit" in shown


def test_info(built):
    about, batches = run_json("info", built.out), list(built.dataset)
    assert about["tokens"]["trained"] == sum((batch["labels"] >= 0).sum() for batch in batches)
    assert about["tokens"]["video"] == sum((batch["mm_token_type_ids"] == 2).sum() for batch in batches)
    assert about["groups"] == {"a": 3, "b": 2, HOSTILE: 1} and about["rejects"] == {"media_missing": 1, "bad_json": 1}
    shown = run("info", built.out).stdout + run("info", built.out, "--rejects").stdout
    assert (
        "6 from 8 rows" in shown and "train.jsonl:8: [bad_json]" in shown and "\x1b" not in shown and "[red]" in shown
    )


def test_rejected_rows_are_written_out_as_they_stood(built, tmp_path):
    run("info", built.out, "--rejects", "--out", tmp_path / "fix.jsonl")
    assert (tmp_path / "fix.jsonl").read_text().splitlines() == built.manifest.read_text().splitlines()[6:]
    assert "exists already" in run("info", built.out, "--rejects", "--out", built.manifest, code=2).stderr


def test_show(built, tmp_path):
    shown = run("show", built.out, 3, "--frames", tmp_path / "sheet.png").stdout
    assert "train.jsonl:4" in shown and "⟦Bars count up.<|im_end|>⟧" in shown
    assert "Look:<0.3 seconds><|vision_start|><video 6×96×160: 45 tokens><|vision_end|><1.5 seconds>" in shown
    assert Image.open(tmp_path / "sheet.png").width >= 6 * 160
    assert "⟦It's 6.<|im_end|>⟧" in run("show", built.out, "sums").stdout
    assert "\x1b[2J" not in run("show", built.out, 5, env=os.environ | {"FORCE_COLOR": "1"}).stdout
    assert "That row was rejected" in run("show", built.out, "lost", code=2).stderr


def test_every_task_has_a_view_and_a_report(build, mixed_rows, tmp_path):
    sound = str(write_sound(tmp_path / "a.wav", chirp(2, 16_000)))
    cases = [
        ({"audio_filepath": sound, "text": "Hello", "lang": "en"}, WHISPER, {}, "<audio 2.00 s>", "Hello<|endoftext|>"),
        (
            chat("<audio>What?", "A tone.", audios=[sound]),
            None,
            {"recipe": "composed"},
            "<audio 2.00 s: 101 tokens>",
            "A tone.<|im_end|>",
        ),
        (mixed_rows[1], "smolvlm", {}, "<image 13×512×512: 832 tokens>", " A wide picture.<end_of_utterance>"),
        (mixed_rows[1], "qwen3_vl", {"task": "prompt"}, "<image 192×352: 66 tokens>", ""),
        ({"video": mixed_rows[3]["videos"][0], "caption": "Bars"}, None, {"task": "clips"}, "<video 37×96×160>", ""),
    ]
    for number, (row, name, settings, media, trained) in enumerate(cases):
        build([row], name, out=tmp_path / str(number), **settings)
        reader = Reader(open_folder(tmp_path / str(number)))
        pieces = SampleViewer(reader).view(0).pieces
        assert ("media", media) in pieces and "".join(text for kind, text in pieces if kind == "trained").endswith(
            trained
        )
        assert "data:image/jpeg" in render_report(reader)


def test_in_a_browser_a_caption_stays_text_and_the_page_fetches_nothing(built, tmp_path):
    from playwright.sync_api import sync_playwright

    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    run("report", built.out, "--out", tmp_path / "report.html")
    quiet = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser, fetched = playwright.chromium.launch(executable_path=chromium, args=quiet), []
        page = browser.new_context(bypass_csp=True).new_page()  # The escaping must hold without the page's policy.
        page.on("request", lambda request: fetched.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert page.title() != "owned" and page.locator("script").count() == 0
        assert HOSTILE + "<|im_end|>" in page.locator("mark").all_text_contents()
        assert page.evaluate("document.images.length > 5 && [...document.images].every(image => image.naturalWidth)")
        browser.close()
    assert [url for url in fetched if not url.startswith("data:")] == [(tmp_path / "report.html").as_uri()]


def test_recipes_are_listed_and_printed():
    assert re.search(r"^qwen3-vl +Fine-tune Qwen3-VL", run("recipes").stdout, re.MULTILINE)
    printed = run("recipes", "clips").stdout
    assert printed.startswith("#") and tomllib.loads(printed)["task"] == "clips"
    assert json.loads(run("info", "nowhere", "--json", code=1).stdout)["error"]


def test_the_keys_are_listed_where_help_and_errors_point(build):
    assert "mmprep recipes --keys" in " ".join(run("pack", "--help").stdout.split())
    listed = run("recipes", "--keys").stdout
    assert re.search(r'^rows.duplicates +"keep" +(keep . drop|drop . keep)$', listed, re.MULTILINE)
    assert "audio_filepath" in listed
    with pytest.raises(UsageError, match=r'The task "sft" reads: .*conversations.*messages'):
        build([chat("a", "b")], fields__dialog="messages")


def test_a_rejected_row_is_stored_without_its_queries_and_written_out_whole(build, tmp_path):
    text = 'See "https://example.com/watch?v=secret"\nThanks'
    rows = [json.dumps(chat(text, "b", images=["gone.png"])), json.dumps(chat(text, "")).replace("/", "\\/")]
    dataset = build([chat("a", "b"), *rows])
    stored = [json.loads(row)["messages"][0]["content"] for row in dataset.rejects["row"].to_pylist()]
    assert stored == ['See "https://example.com/watch?…"\nThanks'] * 2
    run("info", build.out, "--rejects", "--out", tmp_path / "fix.jsonl")
    assert (tmp_path / "fix.jsonl").read_text().splitlines() == rows


@pytest.mark.slow
def test_a_dry_run_says_what_would_stop_the_build(build, tmp_path):
    build([chat("a", "b"), chat("c", "d")])
    assert "would stop" not in run(*build.command("--dry-run")).stderr
    assert "--limit would leave" in run(*build.command("--dry-run", "--limit=1")).stderr
    assert "mmprep did not write" in run(*build.command("--dry-run", out=tmp_path)).stderr
