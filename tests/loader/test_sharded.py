"""Two ranks under FSDP2 or ZeRO-3, against one plain process that takes the same samples one by one."""

import re

import pytest
import torch
import torch.distributed.tensor
from transformers import AutoModelForImageTextToText

import mmprep
from mmprep.models.processor.tiny_model import tiny_config
from tests.integrations.environments import ROOT, deepspeed_environment, run_in
from tests.support import default_checkpoints
from tests.support.cluster import free_port
from tests.support.processes import torchrun

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples/train_sharded.py"
RATE = 1e-3


def with_weights(model_type, folder):
    """This model runs its tower once for images and once for video."""
    folder = default_checkpoints.make(model_type, folder)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(tiny_config(folder), dtype=torch.float32).save_pretrained(folder)
    return folder


def train_unsharded(network, dataset, optimizer_class):
    """Return each step's loss, and the kinds of media in each step's packs."""
    optimizer, losses, kinds = optimizer_class(network.parameters(), RATE), [], []
    for packs in zip(*(mmprep.PackSampler(dataset, rank, 2) for rank in range(2)), strict=True):
        numbers = [number for pack in packs for number in dataset.pack_samples(pack)]
        samples = [dataset.sample(number) for number in numbers]
        counts = [(sample["labels"] >= 0).sum() for sample in samples]
        loss = sum(network(**each).loss * count for each, count in zip(samples, counts, strict=True)) / sum(counts)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        kinds.append("+".join(sorted({item.kind for number in numbers for item in dataset.media(number)})))
    return losses, kinds


def build_all_kinds(build, mixed_rows, folder):
    text, image, images, _, _ = mixed_rows
    both = image | {"messages": [dict(turn) for turn in image["messages"]], "videos": mixed_rows[3]["videos"]}
    both["messages"][0]["content"] = "<image><video>Both?"
    rows = [text] * 6 + [image, images] * 3 + [both] * 6
    return build(rows, folder, pack__max_samples=2, pack__order="manifest", video__num_frames=4)


def assert_equal_to_unsharded(folder, dataset, log, trained, optimizer_class):
    network = AutoModelForImageTextToText.from_pretrained(folder).train()
    before = {key: weights.clone() for key, weights in network.state_dict().items()}
    losses, kinds = train_unsharded(network, dataset, optimizer_class)
    assert set(kinds) == {"", "image", "image+video"}
    assert list(map(float, re.findall(r"loss ([\d.]+)", log))) == pytest.approx(losses, abs=1e-4)
    steps = [(weights - before[key]).flatten() for key, weights in network.named_parameters()]
    errors = [(weights - trained[key]).flatten() for key, weights in network.named_parameters()]
    assert torch.cat(errors).norm() < 0.01 * torch.cat(steps).norm()


@pytest.mark.parametrize("name", ["qwen3_vl", "cosmos3_omni"])
def test_fsdp2_stopped_and_resumed(name, build, checkpoint, mixed_rows, tmp_path):
    folder = checkpoint(name) if name == "qwen3_vl" else with_weights(name, tmp_path / "model")
    dataset = build_all_kinds(build, mixed_rows, folder)
    command = [build.out, "--model", folder, "--checkpoint", tmp_path / "run", "--learning-rate", RATE]
    log = torchrun(2, EXAMPLE, *command, "--steps", 3) + torchrun(2, EXAMPLE, *command)
    shards = [torch.load(tmp_path / f"run/rank-{rank}-of-2.pt", weights_only=True)["model"] for rank in range(2)]
    trained = {key: torch.cat([shard[key]._local_tensor for shard in shards]) for key in shards[0]}
    assert_equal_to_unsharded(folder, dataset, log, trained, torch.optim.AdamW)


def test_zero3(build, checkpoint, mixed_rows, tmp_path):
    dataset = build_all_kinds(build, mixed_rows, folder := checkpoint("qwen3_vl"))
    launch = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    script = [ROOT / "tests/integrations/scripts/zero3.py", build.out, folder, RATE, tmp_path / "weights.pt"]
    on_cpus = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    log = run_in(deepspeed_environment(), *launch, "--nproc-per-node", 2, *script, more=on_cpus)
    trained = torch.load(tmp_path / "weights.pt", weights_only=True)
    assert_equal_to_unsharded(folder, dataset, log, trained, torch.optim.SGD)
