"""Runs in verl's environment: its real factories, collators and agent loop on the folders that test_verl.py built."""

import asyncio
import pickle
import sys
import warnings
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
import verl
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopWorker
from verl.trainer.ppo.utils import create_rl_dataset, create_rl_sampler
from verl.trainer.sft_trainer import create_sft_dataset
from verl.utils import hf_processor, hf_tokenizer, tensordict_utils
from verl.utils.dataset.dataset_utils import SFTTensorCollator
from verl.utils.dataset.rl_dataset import collate_fn
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.utils import qwen2_5_vl_dedup_image_tokens
from verl.workers.utils.losses import sft_loss

from mmprep import MmprepError

NO_RESIZE = {"data.mm_processor_kwargs": {"do_resize": False}}


@cache
def defaults(name):
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return compose(name)


@cache
def loaded(model):
    return hf_tokenizer(model), hf_processor(model)


def configured(name, class_name, settings):
    config = defaults(name).copy()
    custom = {"data.custom_cls": {"path": "pkg://mmprep.integrations.verl", "name": class_name}}
    for key, value in (custom | settings).items():
        OmegaConf.update(config, key, value, force_add=True)
    return config


def sft(files, settings=None, *, model="qwen3_vl", **options):
    config = configured("sft_trainer_engine", "SFTDataset", settings or {})
    return create_sft_dataset(files, config.data, *loaded(model), **options)


def rl_config(settings):
    return configured("ppo_trainer", "PromptDataset", {"actor_rollout_ref.rollout.name": "vllm"} | settings)


def rl(files, settings=NO_RESIZE, *, model="qwen3_vl", **options):
    return create_rl_dataset(files, rl_config(settings).data, *loaded(model), **options)


@torch.no_grad()
def forward(model, rows, *, leak=False):
    """Return each row's logits and the loss, with the rows joined by verl's FSDP engine."""
    facts = {"temperature": 1.0, "dp_size": 1, "batch_num_tokens": sum(int(row["loss_mask"].sum()) for row in rows)}
    batch = tensordict_utils.get_tensordict(SFTTensorCollator("no_padding")(rows), facts)
    engine = SimpleNamespace(pad_to_length=False, use_ulysses_sp=False, _get_packed_pad_size=lambda length: 0)
    inputs, extra = FSDPEngineWithLMHead.prepare_model_inputs(engine, batch)
    if leak:
        inputs["position_ids"] = inputs["position_ids"][1:]
    logits = model(**inputs, use_cache=False).logits[0]
    chosen = logits.log_softmax(-1).gather(1, extra["input_ids_rmpad_rolled"][:, None])[:, 0]
    log_probs = torch.nested.nested_tensor_from_jagged(chosen, batch["input_ids"].offsets())
    loss, _ = sft_loss(None, {"log_probs": log_probs}, batch)
    return logits.split([len(row["input_ids"]) for row in rows]), float(loss)


def train():
    model = transformers.AutoModelForImageTextToText.from_pretrained("qwen3_vl").eval()
    rows = list(pickle.loads(pickle.dumps(sft("sft"))))
    changed = [rows[0] | {"input_ids": rows[0]["input_ids"].roll(1)}, *rows[1:]]
    found = {"rows": rows}
    for name, leak in (("control", True), ("real", False)):
        (before, found["loss"]), (after, _) = (forward(model, each, leak=leak) for each in (rows, changed))
        found[name] = [float((one - other).abs().max()) for one, other in zip(before, after, strict=True)]
    padded = {"data.pad_mode": "right", "data.max_length": 64}
    return found | {"padded": SFTTensorCollator("right")(list(sft("text", padded))), "text": list(sft("text"))}


class Engine:
    """Stands for the rollout server, which needs a GPU."""

    def __init__(self):
        self.prompts = []

    async def generate(self, **request):
        self.prompts.append(request["prompt_ids"])
        return TokenOutput(token_ids=[100, 101])


async def roll_out(folder, settings, model="qwen3_vl"):
    settings = NO_RESIZE | settings | {"actor_rollout_ref.model.path": model}
    dataset = pickle.loads(pickle.dumps(rl(folder, settings, model=model)))
    batch = verl.DataProto.from_single_dict(collate_fn(list(dataset)))
    engine = Engine()
    output = await AgentLoopWorker(rl_config(settings), engine).generate_sequences(pickle.loads(pickle.dumps(batch)))
    width = output.batch["prompts"].shape[1]
    return [
        {key: row.non_tensor_batch[key] for key in ("multi_modal_inputs", "data_source", "reward_model", "extra_info")}
        | {"sent": [qwen2_5_vl_dedup_image_tokens(ids, loaded(model)[1]) for ids in engine.prompts]}
        | {"input_ids": row.batch["prompts"][row.batch["attention_mask"][:width].bool()]}
        for row in (output[at] for at in range(len(output)))
    ]


def resume():
    def loader():
        sampler = create_rl_sampler(rl_config({"data.seed": 1}).data, dataset := rl("prompt"))
        return StatefulDataLoader(dataset, sampler=sampler, collate_fn=collate_fn)

    first, second = loader(), loader()
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    return [[batch["index"][0] for batch in each] for each in (batches, second)]


def outcome(make, *arguments, **options):
    """Return a dataset's length and what was reported, or its error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            rows = list(make(*arguments, **options))
        except MmprepError as error:
            return f"refused: {error}"
    return " ".join([f"{len(rows)} rows.", *(str(each.message) for each in caught if "mmprep:" in str(each.message))])


def outcomes():
    short = NO_RESIZE | {"data.max_prompt_length": 40}
    filtered = {"data.filter_overlong_prompts": True}
    found = {
        "defaults": outcome(sft, "sft"),
        "several": outcome(sft, ["sft", "text", "text:validation"]),
        "validation": outcome(sft, "text:validation"),
        "no validation": outcome(sft, "sft:validation"),
        "max_samples": outcome(rl, "prompt", max_samples=2),
        "wrong task": outcome(sft, "prompt"),
        "wrong tokenizer": outcome(sft, "text", model="llava_next"),
        "tiles": outcome(rl, "tiles", model="llava_next"),
        "padded media": outcome(sft, "sft", {"data.pad_mode": "right"}),
        "max_length": outcome(sft, "sft", {"data.max_length": 40, "data.truncation": "right"}),
        "truncation": outcome(sft, "sft", {"data.truncation": "left"}),
        "template arguments": outcome(sft, "sft", {"data.apply_chat_template_kwargs": {"enable_thinking": False}}),
        "resize": outcome(rl, "prompt", {}),
        "sglang resizes": outcome(rl, "prompt", {"actor_rollout_ref.rollout.name": "sglang"}),
        "pixels": outcome(rl, "prompt", NO_RESIZE | {"data.mm_processor_kwargs.max_pixels": 4096}),
        "other pixels": outcome(rl, "prompt", NO_RESIZE | {"data.mm_processor_kwargs.do_normalize": False}),
        "overlong": outcome(rl, "prompt", short),
        "filtered": outcome(rl, "prompt", short | filtered),
        "tools": outcome(rl, "prompt", NO_RESIZE | {"actor_rollout_ref.rollout.multi_turn.tool_config_path": "a"}),
        "prefix": outcome(rl, "prefix"),
        "curriculum": outcome(sft, "ordered"),
        "cut": outcome(rl, "odd"),
        "control token": outcome(rl, "odd", filtered),
    }
    del AgentLoopBase.process_multi_modal_info
    return found | {"moved hook": outcome(rl, "prompt")}


if __name__ == "__main__":
    template = loaded("qwen3_vl")[1].chat_template + "{{ '<think>' if add_generation_prompt }}"
    results = {
        "sft": train(),
        "prompt": asyncio.run(roll_out("prompt", {})),
        "older": asyncio.run(roll_out("older", {}, "qwen2_5_vl")),
        "prefix": asyncio.run(roll_out("prefix", {"actor_rollout_ref.model.custom_chat_template": template})),
        "resume": resume(),
        "outcomes": outcomes(),
    }
    torch.save(results, sys.argv[1])
