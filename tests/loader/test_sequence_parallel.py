"""A batch's shares hold each of its labels once, and ms-swift trains on split packs as the plain model does."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import mmprep
from mmprep.errors import UsageError
from mmprep.integrations._swift_trainer import check_sequence_parallel
from tests.integrations.environments import ROOT, environment, run_in
from tests.integrations.expected import gradient_norm, plain_loss
from tests.integrations.test_entry_points import history_of, variables
from tests.integrations.test_pack_trainer import counting_rows
from tests.support.checkpoints import VOCABULARY
from tests.support.cluster import free_port
from tests.support.rows import chat


@pytest.fixture(scope="module")
def rows(mixed_rows):
    weighted = chat("Count.", "one two three")
    weighted["messages"][1]["weight"] = 4
    return [*mixed_rows[:4], weighted]


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
@pytest.mark.parametrize("stored_as", ["packed", "padded"])
def test_the_shares_together_give_the_whole_loss(layout, stored_as, build, rows, model):
    (batch,) = dataset = build(rows, pack__layout=stored_as)
    with torch.no_grad():
        logits = model()(**batch).logits
    shares = [mmprep.split_sequence(batch, rank, 3, layout) for rank in range(3)]
    assert len({share["input_ids"].shape for share in shares}) == 1 and not any("labels" in each for each in shares)

    places = torch.cat([share.places for share in shares])
    assert places[places >= 0].sort().values.tolist() == list(range(batch["input_ids"].shape[1]))
    losses = [share.loss_scale * mmprep.loss(logits[:, share.places], share) for share in shares]
    assert float(sum(losses) / 3) == pytest.approx(mmprep.loss(logits, batch).item(), 1e-5)

    # Each label follows its own token within one sample.
    found = [
        (int(share["position_ids"][0][at]), int(share["input_ids"][at]), int(share["shift_labels"][at]))
        for share in shares
        for at in map(tuple, (share["shift_labels"] >= 0).nonzero())
    ]
    expected = [
        (at - 1, int(sample["input_ids"][0, at - 1]), label)
        for sample in (dataset.sample(number).with_labels() for number in range(len(rows)))
        for at, label in enumerate(sample["labels"][0].tolist())
        if label >= 0
    ]
    assert sorted(found) == sorted(expected)
    if stored_as == "packed":
        assert shares[0]["cu_seq_lens_q"][-1] == len(places)


def test_megatron_gets_each_sample_padded_and_two_runs_of_it(build):
    (batch,) = build(counting_rows(3), None, composed__tokenizer=VOCABULARY, pack__align=1)
    share = mmprep.split_sequence(batch, 0, 2, "zigzag")
    lengths = batch["packed_seq_params"]["cu_seqlens_q"].diff()
    sizes = share["packed_seq_params"]["cu_seqlens_q_padded"].diff()
    assert (lengths % 4).any() and sizes.tolist() == [-(-length // 4) * 4 for length in lengths.tolist()]
    quarter = int(sizes[0]) // 4
    assert share["position_ids"][0, : quarter + 1].tolist() == [*range(quarter), 3 * quarter]
    both = [share, mmprep.split_sequence(batch, 1, 2, "zigzag")]
    assert sum(each["loss_mask"].sum() for each in both) == batch["loss_mask"].sum()
    assert torch.equal(share["labels"][0][share.places >= 0], batch["labels"][0, share.places[share.places >= 0]])


def test_a_group_gets_the_same_packs(build):
    dataset = build(counting_rows(6), pack__max_samples=1)
    packs = [list(mmprep.PackSampler(dataset, rank, 4, sequence_parallel_size=2)) for rank in range(4)]
    assert packs[0] == packs[1] and packs[2] == packs[3] and sorted(packs[0] + packs[2]) == list(range(6))
    with pytest.raises(ValueError, match="must divide"):
        mmprep.PackSampler(dataset, 0, 4, sequence_parallel_size=3)
    with pytest.raises(ValueError, match="with position_ids"):
        mmprep.split_sequence(dataset.sample(0), 0, 2)
    with pytest.raises(UsageError, match="only flash attention keeps packed samples apart"):
        check_sequence_parallel(SimpleNamespace(attn_impl="sdpa"), [dataset, None])


@pytest.mark.slow
def test_ms_swift_splits_as_we_do_and_trains_on_split_packs(build, mixed_rows, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "model")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config.num_key_value_heads = 2  # With fewer than ranks, it would need the kernels of ring attention.
    torch.manual_seed(0)
    (network := transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)

    settings = {"model": str(folder), "model_type": "qwen3_vl", "template": "qwen3_vl", "sequence_parallel_size": 2}
    settings |= {"tuner_type": "full", "freeze_vit": False, "freeze_aligner": False, "torch_dtype": "float32"}
    settings |= {"use_cpu": True, "bf16": False, "fp16": False, "report_to": "none", "ddp_backend": "gloo"}
    settings |= {"gradient_accumulation_steps": 3, "max_steps": 1, "logging_steps": 1, "check_model": False}
    settings |= {"dataloader_num_workers": 0, "eval_on_start": True, "eval_strategy": "epoch"}
    runs = []
    for layout, attention in (("packed", "flash_attn"), ("padded", "sdpa")):
        dataset = build(mixed_rows, out=tmp_path / layout, pack__layout=layout, pack__max_samples=2)
        held_out = build(mixed_rows[:2], out=tmp_path / f"{layout}-held", pack__layout=layout)
        own = {"dataset": str(tmp_path / layout), "val_dataset": str(tmp_path / f"{layout}-held")}
        runs.append(settings | own | {"attn_impl": attention, "output_dir": str(tmp_path / layout / "run")})
        assert len(dataset) == 3
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    launch += [
        "--master-port",
        free_port(),
        Path(__file__).parents[1] / "integrations/scripts/swift_sequence_parallel.py",
    ]
    run_in(
        environment("swift"),
        *launch,
        json.dumps(runs),
        more=variables(tmp_path, 2) | {"PYTHONPATH": str(ROOT)},
        cwd=tmp_path,
    )

    loss, norm = plain_loss(network, dataset), gradient_norm(network)
    for layout in ("packed", "padded"):
        evaluation, step, *_ = history_of(tmp_path / layout, 1)
        assert (step["loss"], step["grad_norm"]) == (pytest.approx(loss, abs=2e-4), pytest.approx(norm, 1e-3))
        assert evaluation["eval_loss"] == pytest.approx(plain_loss(network, held_out), abs=2e-4)
        assert (step["samples_seen"], evaluation["eval_samples"]) == (5, 2)
