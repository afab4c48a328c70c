"""No single row stops the tokenize stage, or takes unbounded memory in it."""

import resource

import pytest
import torch

from mmprep.errors import BuildError
from mmprep.executors.base import Job, Lost
from mmprep.executors.supervision import run_bisecting
from mmprep.pipeline.stages import read
from tests.support.building import run_json
from tests.support.evaluate import InThisProcess, evaluate
from tests.support.rows import chat, reasons, write_rows

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def words(characters):
    return "".join(f"word {number:06} " for number in range(characters // 12))


def test_a_huge_row_is_overlong_until_the_limit_is_raised(build):
    rows = [chat("a", "b"), chat("Go.", "a " * 270_000)]
    assert reasons(build(rows, seq_len=512)) == {2: "overlong"}
    assert build.summary(None, seq_len=1024).samples_tokenized == 0
    with pytest.raises(BuildError, match=r"train\.jsonl:2: .*limit of 512"):
        build(None, seq_len=512, pack__overlong="error")
    assert reasons(build(None, seq_len=200_000)) == {2: "overlong"}
    assert reasons(build(None, seq_len=280_000)) == {} and build.last.samples_tokenized == 1


@pytest.mark.slow
@pytest.mark.parametrize(("task", "side"), [("sft", "left"), ("sft", "right"), ("prompt", "left"), ("prompt", "right")])
def test_a_huge_row_is_cut_as_a_smaller_one_with_the_same_ends(task, side, build, mixed_rows):
    def row(middle):
        texts = "<image>One", words(6000) + middle + words(6000), "<image>Two", "Done."
        return chat(*texts, images=mixed_rows[2]["images"])

    dataset = build([row(words(6000)), row(words(2_000_000))], task=task, seq_len=1024, pack__overlong=side)
    small, huge = dataset.sample(0), dataset.sample(1)
    assert small.keys() == huge.keys() and all(torch.equal(small[key], huge[key]) for key in small)
    assert len(dataset.media(1)) == 1 and "from over" in dataset.samples["warnings"][1].as_py()[0]


@pytest.mark.slow
@pytest.mark.parametrize(("overlong", "samples"), [("reject", 1), ("left", 2), ("right", 2)])
def test_20_mb_of_text_under_2_gib(overlong, samples, build):
    write_rows(build.manifest, [chat("a", "b"), chat("Go.", words(20_000_000))])
    summary = run_json(
        *build.command("--max-rejects", 1, "--workers", 1, "--set", f"pack.overlong={overlong}"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)),
    )
    assert summary["samples"] == samples and list(summary["rejects"]) == ["overlong"] * (2 - samples)


def test_a_row_that_exhausts_its_workers_memory_costs_only_itself(build):
    greedy = "{{ messages[0].content * 2**48 if messages[0].content == 'greedy' }}" + CHATML
    rows = [chat("greedy" if number in (3, 7) else f"q{number}", "a") for number in range(1, 11)]
    assert reasons(build(rows, prompt__chat_template=greedy)) == {3: "worker_crash", 7: "worker_crash"}
    assert build.summary(None, prompt__chat_template=greedy).samples_tokenized == 2


def halves(job):
    shared, items = job.arguments
    middle = len(items) // 2
    return [Job(job.function, (shared, half)) for half in (items[:middle], items[middle:])] if middle else []


def test_an_item_that_kills_its_worker_is_found(build):
    killer = "__import__('os')._exit(3)"
    job = Job(evaluate, (None, ["1", "2", killer, "4"]))
    results = {tuple(done.arguments[1]): result for done, result in run_bisecting(build.executor, [job], halves)}
    assert results == {("1", "2"): [1, 2], ("4",): [4], (killer,): Lost("crash", "exit code 3")}


def test_a_stage_in_which_nothing_succeeds_stops_early():
    calls = []

    def fail(shared, items):
        calls.append(items)
        raise MemoryError

    with pytest.raises(BuildError, match="every row"):
        list(run_bisecting(InThisProcess(), [Job(fail, (None, range(100_000)))], halves))
    assert len(calls) < 100


def test_a_row_that_cannot_be_read_in_memory_is_rejected_and_tried_again(build, monkeypatch):
    account_for = read.account_for

    def run_out_on_line_6(record, settings):
        if record.line == 6:
            raise MemoryError
        return account_for(record, settings)

    build.executor = InThisProcess()
    with monkeypatch.context() as patch:
        patch.setattr(read, "account_for", run_out_on_line_6)
        dataset = build([chat(f"Question {number}?", "Yes.") for number in range(9)])
    assert (len(dataset.samples), reasons(dataset)) == (8, {6: "worker_crash"})
    assert len(build().samples) == 9
