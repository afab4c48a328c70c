"""Each trainer's real entry point, in an environment at its own pins, on packs whose source media is gone."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import mmprep
from tests.integrations.environments import ROOT, TRAINERS, environment, run_in
from tests.integrations.expected import build_without_sources, dft, gradient_norm, plain_loss, smoothed, token_losses
from tests.support.building import run
from tests.support.cluster import free_port
from tests.support.rows import chat

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
each_way = pytest.mark.parametrize(("ranks", "tuner"), [(1, "full"), (2, "lora")])


@pytest.fixture(scope="module")
def job(make_builder, checkpoint, model):
    """Four packs make one step, so its loss is that of the whole dataset."""
    build, network = make_builder(), model()
    dataset = build_without_sources(build, 8)
    held_out = build([chat("Count.", "word " * n) for n in (1, 5, 20)], out=build.folder / "held", pack__max_samples=1)
    return SimpleNamespace(
        model=checkpoint("qwen3_vl"),
        shards=build.out,
        held_out=build.folder / "held",
        loss=plain_loss(network, dataset),
        gradient_norm=gradient_norm(network),
        eval_loss=plain_loss(model(), held_out),
        tokens=sum(dataset.samples["length"].to_pylist()),
    )


def variables(folder, ranks):
    found = {"PYTHONPATH": f"{ROOT}{os.pathsep}{HERE / 'probe'}", "PROBE_FILE": str(folder / "probe.jsonl")}
    found |= {"HF_HUB_OFFLINE": "1", "USE_HF": "1", "MODELSCOPE_CACHE": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    several = {"NPROC_PER_NODE": "2", "FORCE_TORCHRUN": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return found | (several | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} if ranks > 1 else {})


def checked_steps(job, folder, ranks):
    """Hold a run of three steps to the plain model, and return its log."""
    history = json.loads(next(folder.glob("**/checkpoint-3/trainer_state.json")).read_text())["log_history"]
    steps = [entry for entry in history if "loss" in entry]
    assert steps[0]["loss"] == pytest.approx(job.loss, abs=2e-4) and steps[2]["loss"] < steps[0]["loss"]
    assert (steps[2]["samples_seen"], steps[2]["tokens_seen"]) == (24, 3 * job.tokens)
    assert history[0]["eval_loss"] == pytest.approx(job.eval_loss, abs=2e-4)
    probes = [json.loads(line) for line in (folder / "probe.jsonl").read_text().splitlines()]
    assert len(probes) == 12 and len({probe["rank"] for probe in probes}) == ranks
    for probe in probes:
        assert probe["neighbours"] < 1e-5 and min(probe["own"], probe["control"]) > 1e-2 and len(probe["media"]) == 2
    return steps


def noting_augmentation(folder):
    """Name a function that changes nothing, and notes a number from each generator that it is given."""
    (folder / "noting.py").write_text(
        "def note(frames, generator):\n"
        f"    with open({str(folder / 'draws.txt')!r}, 'a') as file:\n"
        "        print(generator.random(), file=file)\n"
        "    return frames\n"
    )
    return {"augment_pixels": f"{folder}/noting.py:note"}


def shared_settings(folder, ranks):
    settings = {"output_dir": str(folder / "run"), "gradient_accumulation_steps": 4 // ranks, "num_train_epochs": 3}
    settings |= {"learning_rate": 1e-3, "logging_steps": 1, "eval_on_start": True, "eval_strategy": "epoch"}
    settings |= {"use_cpu": True, "bf16": False, "fp16": False, "report_to": "none", "per_device_train_batch_size": 2}
    return settings | ({"ddp_backend": "gloo"} if ranks > 1 else {})


@pytest.mark.parametrize("name", TRAINERS)
def test_installing_changes_none_of_a_trainers_packages(name):
    before, after = (json.loads((environment(name) / f"{when}.json").read_text()) for when in ("before", "after"))
    assert "mmprep" in after.keys() - before.keys() and before.items() <= after.items()


def test_trl(job, tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    launch += ["--master-port", free_port(), HERE / "scripts/train_trl.py"]
    arguments = job.model, job.shards, job.held_out, tmp_path / "run"
    log = run_in(environment("trl"), *launch, *arguments, more=variables(tmp_path, 2), cwd=tmp_path)
    assert checked_steps(job, tmp_path, 2)[2]["num_tokens"] == 3 * job.tokens
    assert log.count("max_length=77 has no effect") == log.count("packing=True has no effect") == 1


@each_way
def test_swift(ranks, tuner, job, tmp_path):
    settings = shared_settings(tmp_path, ranks) | {"model": job.model, "model_type": "qwen3_vl", "template": "qwen3_vl"}
    settings |= {"dataset": job.shards, "val_dataset": job.held_out, "max_length": 77, "torch_dtype": "float32"}
    settings |= {"tuner_type": tuner, "lora_dropout": 0, "check_model": False, "dataloader_num_workers": 0}
    settings |= {"freeze_vit": False, "freeze_aligner": False} if tuner == "full" else {}
    settings |= noting_augmentation(tmp_path)
    flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    more = variables(tmp_path, ranks) | {"MAX_PIXELS": "5000"}
    log = run_in(environment("swift"), "-m", "mmprep.integrations.swift", "sft", *flags, more=more, cwd=tmp_path)
    steps = checked_steps(job, tmp_path, ranks)
    assert len(set((tmp_path / "draws.txt").read_text().split())) == 24  # for each sample, in each epoch
    assert tuner == "lora" or steps[0]["grad_norm"] == pytest.approx(job.gradient_norm, 1e-3)
    for setting in ("max_length=77", "MAX_PIXELS='5000'", "template='qwen3_vl'", "per_device_train_batch_size=2"):
        assert log.count(f"{setting} has no effect") == 1


@each_way
def test_llamafactory(ranks, tuner, job, tmp_path):
    settings = shared_settings(tmp_path, ranks) | {"model_name_or_path": job.model, "stage": "sft", "do_train": True}
    settings |= {"dataset_dir": str(job.shards.parent), "dataset": job.shards.name, "eval_dataset": str(job.held_out)}
    settings |= {"template": "qwen3_vl_nothink", "cutoff_len": 77, "video_fps": 1.0, "finetuning_type": tuner}
    settings |= {"freeze_vision_tower": False, "freeze_multi_modal_projector": False} if tuner == "full" else {}
    (tmp_path / "sft.yaml").write_text(json.dumps(settings | noting_augmentation(tmp_path)))
    command = ["-m", "mmprep.integrations.llamafactory", "train", "sft.yaml"]
    log = run_in(environment("llamafactory"), *command, more=variables(tmp_path, ranks), cwd=tmp_path)
    steps = checked_steps(job, tmp_path, ranks)
    assert len(set((tmp_path / "draws.txt").read_text().split())) == 24  # for each sample, in each epoch
    assert tuner == "lora" or steps[0]["grad_norm"] == pytest.approx(job.gradient_norm, 1e-3)
    for setting in ("cutoff_len=77", "video_fps=1.0", "template='qwen3_vl_nothink'"):
        assert log.count(f"{setting} has no effect") == 1


def test_llamafactory_by_itself_trains_on_exported_files(build, mixed_rows, checkpoint, tmp_path):
    samples = build(mixed_rows[:4]).samples.num_rows  # Its own plugin fails on the last row's video in a later turn.
    run("export", build.out, "--out", files := tmp_path / "files", "--as", "files")
    settings = shared_settings(tmp_path, 1) | {"model_name_or_path": checkpoint("qwen3_vl"), "stage": "sft"}
    settings |= {"dataset_dir": ".", "dataset": "train", "template": "qwen3_vl_nothink", "do_train": True}
    settings |= {"eval_on_start": False, "eval_strategy": "no", "num_train_epochs": 1, "cutoff_len": 4096}
    (tmp_path / "sft.yaml").write_text(json.dumps(settings))
    command = ["-m", "llamafactory.cli", "train", tmp_path / "sft.yaml"]
    more = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "CUDA_VISIBLE_DEVICES": ""}
    log = run_in(environment("llamafactory"), *command, more=more, cwd=files)
    assert f"Num examples = {samples}\n" in log
    assert json.loads((tmp_path / "run/train_results.json").read_text())["train_loss"] > 0


@pytest.fixture(scope="module")
def two_datasets(make_builder, checkpoint, model):
    """Each has two packs to train on and a validation split. Four packs make a step, so all of both are in it."""
    build, datasets = make_builder(), []
    for channel in ("short", "long"):
        answers = ["word " * (number + 9 * len(datasets)) for number in range(1, 7)]
        rows = [
            chat("Count.", answer, channel=channel if number % 2 else "even", split="test" if number > 3 else "train")
            for number, answer in enumerate(answers)
        ]
        datasets.append(build(rows, out=build.folder / channel, pack__max_samples=2))
    folders = [build.folder / "short", build.folder / "long"]

    def losses(split, by_token):
        """Return the losses of each sample's tokens, with its channel."""
        opened = [mmprep.PackedDataset(folder, split=split) for folder in folders]
        numbers = [(dataset, number) for dataset in opened for number in range(len(dataset.samples))]
        with torch.no_grad():
            return [(each.extras(n)["channel"], token_losses(network, each.sample(n), by_token)) for each, n in numbers]

    def mean(split, by_token, channel=None):
        return torch.cat([own for name, own in losses(split, by_token) if channel in (None, name)]).mean().item()

    network = model()
    return SimpleNamespace(model=checkpoint("qwen3_vl"), folders=list(map(str, folders)), mean=mean)


def history_of(folder, step):
    state = max(folder.glob(f"**/checkpoint-{step}/trainer_state.json"), key=os.path.getmtime)
    return json.loads(state.read_text())["log_history"]


def stopped_and_resumed(train, folder):
    """Train for three steps, and again from the first. Return the first run's log, which the second must repeat."""
    train({})
    unbroken = history_of(folder, 3)
    shutil.rmtree(next(folder.glob("**/checkpoint-3")))
    train({"resume_from_checkpoint": str(next(folder.glob("**/checkpoint-1"))), "eval_on_start": False})
    ours, theirs = ([each for each in log if "loss" in each] for log in (history_of(folder, 3), unbroken))
    for key in ("loss", "tokens_seen"):
        assert [step[key] for step in ours] == pytest.approx([step[key] for step in theirs], rel=1e-3)
    return unbroken


def settings_for_two(folder, ranks):
    return shared_settings(folder, ranks) | {"save_steps": 1, "save_strategy": "steps", "eval_steps": 3}


def test_swift_from_yaml_with_two_datasets_channels_and_resuming(two_datasets, tmp_path):
    job = two_datasets
    settings = settings_for_two(tmp_path, 2) | {"model": job.model, "model_type": "qwen3_vl", "template": "qwen3_vl"}
    settings |= {"dataset": job.folders, "split_dataset_ratio": 0.1, "torch_dtype": "float32", "lora_dropout": 0}
    settings |= {"enable_dft_loss": True, "enable_channel_loss": True, "check_model": False, "eval_strategy": "steps"}

    def train(more):
        (tmp_path / "sft.yaml").write_text(json.dumps(settings | {"dataloader_num_workers": 0} | more))
        found = variables(tmp_path, 2) | {"PYTHONPATH": str(ROOT)}
        run_in(environment("swift"), "-m", "mmprep.integrations.swift", "sft", "sft.yaml", more=found, cwd=tmp_path)

    evaluation, step, *_ = stopped_and_resumed(train, tmp_path)
    assert evaluation["eval_loss"] == pytest.approx(job.mean("validation", dft), rel=1e-2)
    assert step["loss"] == pytest.approx(job.mean("train", dft), rel=1e-2)
    for channel in ("short", "long", "even"):
        assert step[f"loss_{channel}"] == pytest.approx(job.mean("train", dft, channel), rel=1e-2)


def test_llamafactory_with_two_datasets_smoothing_and_resuming(two_datasets, tmp_path):
    job = two_datasets
    settings = settings_for_two(tmp_path, 1) | {"model_name_or_path": job.model, "stage": "sft", "do_train": True}
    settings |= {"dataset": ",".join(job.folders), "val_size": 0.1, "template": "qwen3_vl_nothink"}
    settings |= {"label_smoothing_factor": 0.2, "eval_strategy": "steps"}

    def train(more):
        (tmp_path / "sft.yaml").write_text(json.dumps(settings | more))
        command = ["-m", "mmprep.integrations.llamafactory", "train", "sft.yaml"]
        run_in(
            environment("llamafactory"), *command, more=variables(tmp_path, 1) | {"PYTHONPATH": str(ROOT)}, cwd=tmp_path
        )

    evaluation, step, *_ = stopped_and_resumed(train, tmp_path)
    assert evaluation["eval_loss"] == pytest.approx(job.mean("validation", smoothed), abs=2e-4)
    assert step["loss"] == pytest.approx(job.mean("train", smoothed), abs=2e-4)


def test_a_hook_that_has_moved_is_a_clear_error():
    script = (
        "import runpy, llamafactory.train.sft.workflow as workflow; del workflow.get_dataset; "
        "runpy.run_module('mmprep.integrations.llamafactory', run_name='__main__')"
    )
    log = run_in(environment("llamafactory"), "-c", script, "train", "sft.yaml", code=2)
    assert "no longer has llamafactory.train.sft.workflow.get_dataset" in log and "Traceback" not in log
