"""These datasets are for verl's `data.custom_cls`: `SFTDataset` for its SFT trainer, and `PromptDataset` for RL."""

import asyncio
import copy
import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib import import_module, metadata
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from mmprep.codes import WarningCode
from mmprep.common.arrays import to_numpy
from mmprep.dataset.reader import Reader
from mmprep.errors import DatasetError, UsageError
from mmprep.integrations._hooks import Host
from mmprep.loader.compatibility import processor_differences
from mmprep.loader.dataset import PackedDataset
from mmprep.loader.items import MediaItem
from mmprep.models.base import TOKEN_TYPES
from mmprep.models.batch_formats import IGNORE, TransformersFormat

__all__ = ["PromptDataset", "SFTDataset"]

_LOCATION = re.compile(r"(?P<folder>.+?)(@(?P<version>[0-9a-f]{4,32}))?(:(?P<split>train|validation))?")
_TURN = re.compile(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>\n", re.DOTALL)
_MEDIA_MARKER = re.compile(r"<\|vision_start\|><\|(image|video)_pad\|><\|vision_end\|>")
_TOKEN_KEYS = ("input_ids", "labels", "attention_mask", "position_ids", "mm_token_type_ids", "use_cache")
# verl's settings for what a build has already decided: their defaults, and where mmprep takes each.
_FIXED_SETTINGS = {
    "truncation": ("error", "pack.overlong"),
    **{f"{field}_key": (field, "fields") for field in ("messages", "prompt", "tools")},
    **{f"{kind}_key": (f"{kind}s", "fields") for kind in TOKEN_TYPES},
    "enable_thinking_key": ("enable_thinking", "prompt.enable_thinking"),
    "enable_thinking_default": ("none", "prompt.enable_thinking"),
    "image_patch_size": (14, "--model"),
}
_SINGLE_TURN = "single_turn_agent"
_Messages = list[dict[str, Any]]

# A worker of verl's rollouts imports this module for the dataset's class, and then finds the agent loop that rows name.
if "verl.experimental.agent_loop.agent_loop" in sys.modules:
    import_module("mmprep.integrations._verl_agent")


_HOST = Host("verl", "0.9.1")


def _run_setting(config: Any, key: str) -> Any:
    """Return a setting under `actor_rollout_ref`, which lies beside the `data` section that a dataset is given."""
    from omegaconf import OmegaConf

    return OmegaConf.select(config, f"..actor_rollout_ref.{key}", throw_on_resolution_failure=False)


def _report(setting: str, recipe_key: str) -> None:
    fix = f"To change it, build them again with {recipe_key}"
    warnings.warn(f"mmprep: {setting} has no effect, as the shards have fixed it. {fix}.", stacklevel=2)


def _open(location: str) -> PackedDataset:
    """Open FOLDER[@VERSION][:SPLIT]."""
    named = _LOCATION.fullmatch(location)
    if named is None or named["folder"].endswith((".parquet", ".json", ".jsonl")):
        raise UsageError(f"{location!r} is no folder of shards. Set data.train_files and data.val_files to one.")
    folder = os.path.expanduser(named["folder"])
    dataset = PackedDataset(folder, version=named["version"], split=named["split"] or "train")
    if not len(dataset):
        raise DatasetError(f"{location} has no samples. To hold some out, build it with --set split.validation=0.05.")
    return dataset


def _name(dataset: PackedDataset, sample: int | None = None) -> str:
    """Return how a message names a dataset, or one of its samples."""
    folder = dataset.stored.reader.location
    return folder if sample is None else f"{folder}, sample {dataset.stored.row('sample', sample, 'id')[0]}"


def _first_with_media(dataset: PackedDataset) -> dict[str, int]:
    """Return the first sample with each kind of media that the dataset has."""
    having = {kind: np.flatnonzero(to_numpy(dataset.stored.samples.column(f"{kind}_tokens"))) for kind in TOKEN_TYPES}
    return {kind: int(samples[0]) for kind, samples in having.items() if len(samples)}


class _Samples(Dataset[dict[str, Any]]):
    """The samples of one or several folders, checked against verl's model and settings."""

    _task: ClassVar[str]
    _always_shuffles: ClassVar[bool] = False  # as verl's SFT trainer does

    def __init__(self, files: str | Sequence[str], tokenizer: Any, processor: Any, config: Any, limit: int) -> None:
        self._datasets = [_open(str(each)) for each in ([files] if isinstance(files, str) else files)]
        for dataset in self._datasets:
            self._check_model(dataset, tokenizer, processor)
            is_shuffled = self._always_shuffles or config.get("shuffle", True)
            if dataset.stored.is_ordered and dataset.stored.options.split == "train" and is_shuffled:
                raise UsageError(
                    f'verl would shuffle {_name(dataset)}, which was built with pack.order = "manifest". '
                    "Build it without that; or for RL, set data.shuffle=False."
                )
        for key, (default, recipe_key) in _FIXED_SETTINGS.items():
            if config.get(key) not in (None, default):
                _report(f"data.{key}={config[key]}", recipe_key)

        # A row of `_places` is a dataset's number, a sample's number in it, and the sample's length.
        places = []
        for at, dataset in enumerate(self._datasets):
            samples, lengths = dataset.stored.epoch_samples(), to_numpy(dataset.stored.samples.column("length"))
            places.append(np.column_stack([np.full(len(samples), at), samples, lengths[samples]]))
        self._places = np.concatenate(places)
        if 0 < limit < len(self):
            # With no seed, each rank and each resumed run must still choose the same samples.
            generator = np.random.default_rng(config.get("seed") or 0)
            chosen = generator.choice(len(self), limit, replace=False) if config.get("shuffle") else np.arange(limit)
            self._places = self._places[chosen]

    def __len__(self) -> int:
        return len(self._places)

    def _place(self, index: int) -> tuple[PackedDataset, int]:
        number, sample, _ = self._places[index].tolist()
        return self._datasets[number], sample

    def _check_model(self, dataset: PackedDataset, tokenizer: Any, processor: Any) -> None:
        stored, name = dataset.stored, _name(dataset)
        if stored.layout.task != self._task:
            raise DatasetError(
                f'{name} has the task "{stored.layout.task}", and {type(self).__name__} takes "{self._task}". '
                f"Check data.custom_cls.name, or build it with --set task={self._task}."
            )
        stored.refuse_loss_weights("verl")
        if not isinstance(stored.family.batch_format, TransformersFormat):
            raise DatasetError(f"{name} is not in the batch format of transformers, which verl takes. Build it so.")
        runs = map(stored.sample_run, _first_with_media(dataset).values())
        plans = [plan for run in runs for plan, _ in stored.read(run)[1][0]]
        if not all(map(stored.family.engine_takes, plans)):
            raise DatasetError(
                f"{name} holds {stored.family.title}'s media as tiles, which verl cannot batch or roll out. "
                "Build it with a Qwen-VL --model, or use another trainer."
            )
        if stored.family.engine_arguments(plans):
            raise DatasetError(f"{name} holds videos whose timing verl cannot pass to the model. Use another trainer.")
        differences = processor_differences(stored.reader, processor or tokenizer)
        if "chat template" in differences and not stored.task.ends_with_generation_prompt:
            _report("the model's own chat template", "prompt.chat_template")
        # How the processor would write a conversation does not matter for SFT, and each prompt is checked for it.
        if differences := sorted(set(differences) - {"chat template"}):
            raise DatasetError(
                f"{name} was built for {stored.reader.version.model.name}, and verl's model has another "
                f"{', '.join(differences)}. Build the dataset again with --model."
            )
        if plans and processor is None:
            raise UsageError(f"{name} has media, and verl loaded no processor for this model. Use a Qwen-VL model.")

    def _refuse_overlong(self, setting: str, limit: int, other_fix: str = "") -> None:
        if (longest := int(self._places[:, 2].max())) > limit:
            raise UsageError(
                f"{setting} is {limit:,}, and the longest sample has {longest:,} tokens; stored samples are not cut. "
                f"Set {setting}={longest}{other_fix}, or build the dataset again with --seq-len {limit}."
            )


class SFTDataset(_Samples):
    """The samples of datasets whose task is "sft", one to a row. verl packs its micro-batches itself."""

    _task = "sft"
    _always_shuffles = True

    def __init__(
        self, parquet_files: Any, tokenizer: Any, config: Any, processor: Any = None, max_samples: int = -1
    ) -> None:
        _HOST.find("verl.utils.dataset.dataset_utils", "SFTTensorCollator.collate_variable_batch")
        _HOST.find("verl.utils.model", "extract_multi_modal_inputs")
        super().__init__(parquet_files, tokenizer, processor, config, max_samples)
        pad_mode, max_length = config.get("pad_mode", "right"), config.get("max_length", 1024)
        has_media = any(map(_first_with_media, self._datasets))
        if pad_mode != "no_padding" and (has_media or pad_mode != "right"):
            cause = "verl's collator would drop or fail to stack the media" if has_media else "verl's SFT lacks it"
            raise UsageError(f"data.pad_mode is {pad_mode}, and {cause}. Set data.pad_mode=no_padding.")
        self._refuse_overlong("data.max_length", max_length)
        self._pad_to = max_length if pad_mode == "right" else None
        for key in filter(config.get, ("apply_chat_template_kwargs", "mm_processor_kwargs")):
            _report(f"data.{key}={config[key]}", "prompt.*, image.* or video.*")

    def __getitem__(self, index: int) -> dict[str, Any]:
        dataset, sample = self._place(index)
        stored = dataset.stored
        tokens, items = stored.read(run := stored.sample_run(sample))
        width = self._pad_to or int(tokens.lengths[0])
        batch = stored.batch([run], tokens, items, stored.arrangement("padded", pad_to=width))
        row = {
            "input_ids": batch["input_ids"][0],
            "position_ids": batch.get("position_ids", batch["attention_mask"].cumsum(1) - 1).squeeze(-2),
            "loss_mask": (batch["labels"][0] != IGNORE).long(),
        }
        if self._pad_to:
            return row | {"attention_mask": batch["attention_mask"][0]}
        # Text gets an empty dict, as the collator looks every key up in a batch's first row.
        return row | {"multi_modal_inputs": {key: value for key, value in batch.items() if key not in _TOKEN_KEYS}}


class PromptDataset(_Samples):
    """The prompts of datasets whose task is "prompt", as messages whose media parts point into the shards.

    verl renders and tokenizes the messages itself. So a row is handed out only after verl's own code has made the
    stored ids and pixels from it.
    """

    _task = "prompt"

    def __init__(
        self, data_files: Any, tokenizer: Any, config: Any, processor: Any = None, max_samples: int = -1
    ) -> None:
        _HOST.find("verl.experimental.agent_loop.agent_loop", "AgentLoopBase.process_multi_modal_info")
        _HOST.find("verl.experimental.agent_loop.agent_loop", "AgentLoopBase.ct_build_initial_tokens")
        super().__init__(data_files, tokenizer, processor, config, max_samples)
        self._check_settings(config)
        self._drop_or_refuse_overlong(config)
        self._tokenizer, self._builder = tokenizer, _token_builder(tokenizer, processor, config)
        self._reward_key = config.get("reward_fn_key") or "data_source"
        self._agent = _run_setting(config, "rollout.agent.default_agent_loop") or _SINGLE_TURN
        self._uses_vllm = _run_setting(config, "rollout.name") != "sglang"
        has_video = any("video" in _first_with_media(dataset) for dataset in self._datasets)
        self._is_video_bare = has_video and _keeps_video_markers(processor)
        # One row for each kind of media finds a wrong setting before verl loads its models.
        for number, dataset in enumerate(self._datasets):
            kept = self._places[self._places[:, 0] == number, 1]
            for column in ("length", "image_tokens", "video_tokens"):
                for sample in kept[to_numpy(dataset.stored.samples.column(column))[kept] > 0][:1].tolist():
                    self._checked_messages(dataset, sample)
                    self._engine_prompt(dataset, sample)

    def _check_settings(self, config: Any) -> None:
        for key in ("tool_config_path", "function_tool_path"):
            if config.get(key):
                raise UsageError(f"data.{key} adds tools to a prompt, whose tokens the shards have fixed. Unset it.")
        options = config.get("mm_processor_kwargs") or {}
        # verl's SGLang server takes no such options. Its processor may then resize, which each row is checked for.
        takes_options = _run_setting(config, "rollout.name") != "sglang"
        if takes_options and options.get("do_resize") is not False and any(map(_first_with_media, self._datasets)):
            raise UsageError(
                "verl's processor would resize the stored media a second time. "
                "Add +data.mm_processor_kwargs.do_resize=False."
            )
        for key, value in options.items():
            if key not in ("do_resize", "do_sample_frames") or value:
                _report(f"data.mm_processor_kwargs.{key}={value}", "image.* or video.*")
        for key, value in (config.get("apply_chat_template_kwargs") or {}).items():
            if any(each.stored.reader.version.recipe["prompt"].get(key) != value for each in self._datasets):
                _report(f"data.apply_chat_template_kwargs.{key}={value}", "prompt.*")

    def _drop_or_refuse_overlong(self, config: Any) -> None:
        limits = {"data.max_prompt_length": config.get("max_prompt_length", 1024)}
        if rollout_limit := _run_setting(config, "rollout.prompt_length"):
            limits["actor_rollout_ref.rollout.prompt_length"] = rollout_limit
        setting, limit = min(limits.items(), key=lambda each: each[1])
        was_cut: np.ndarray = np.zeros(len(self), bool)
        for number, dataset in enumerate(self._datasets):
            notes = dataset.stored.samples.column("warnings").to_pylist()
            cut = [at for at, own in enumerate(notes) if any(each.startswith(WarningCode.TRUNCATED) for each in own)]
            was_cut |= (self._places[:, 0] == number) & np.isin(self._places[:, 1], cut)
        is_overlong = was_cut | (self._places[:, 2] > limit)
        if config.get("filter_overlong_prompts") and is_overlong.any() and not is_overlong.all():
            counts = f"{is_overlong.sum():,} of {len(self):,} prompts"
            warnings.warn(f"mmprep: left out {counts}, which are over {limit:,} tokens or were cut.", stacklevel=2)
            self._places = self._places[~is_overlong]
        elif was_cut.any():
            raise DatasetError(
                f"{_name(*self._place(int(was_cut.argmax())))} was cut by pack.overlong, and verl takes only whole "
                "messages. Set data.filter_overlong_prompts=True, or build the dataset again with a higher --seq-len."
            )
        self._refuse_overlong(setting, limit, " or data.filter_overlong_prompts=True")

    def __getitem__(self, index: int) -> dict[str, Any]:
        dataset, sample = self._place(index)
        fields = dataset.extras(sample)
        source, name = dataset.stored.row("sample", sample, "source", "id")
        nested = {key: fields.pop(key) for key in ("reward_model", "extra_info") if isinstance(fields.get(key), dict)}
        truth = {"ground_truth": dataset.stored.details(sample).ground_truth}
        routing = {key: fields.pop(key, os.path.basename(source)) for key in {"data_source", self._reward_key}}
        agent, engine_ids = fields.pop("agent_name", None) or self._agent, self._engine_prompt(dataset, sample)
        if engine_ids is not None:
            if agent != _SINGLE_TURN:
                raise UsageError(
                    f"{_name(dataset, sample)}: the agent loop {agent} would give vLLM another prompt for its video "
                    f"than is trained on. Use {_SINGLE_TURN}, or SGLang."
                )
            agent = f"mmprep_{_SINGLE_TURN}"
        extra_info = {"id": name, "index": int(index)} | fields | nested.get("extra_info", {})
        # Every row has the same keys, or verl's collator would give columns of different lengths.
        return routing | {
            "raw_prompt": self._checked_messages(dataset, sample),
            "reward_model": {"style": "rule"} | nested.get("reward_model", {}) | truth,
            "extra_info": extra_info,
            "index": extra_info["index"],
            "agent_name": agent,
            "engine_prompt_ids": engine_ids,
            **{key: extra_info.get(key) or {} for key in ("tools_kwargs", "interaction_kwargs")},
            "dummy_tensor": torch.zeros(1, dtype=torch.uint8),  # A verl batch needs one tensor.
        }

    def _engine_prompt(self, dataset: PackedDataset, sample: int) -> list[int] | None:
        """Return the ids for vLLM, if those that verl would send have another number of placeholders."""
        stored = dataset.stored
        if not self._uses_vllm or not stored.row("sample", sample, "video_tokens")[0]:
            return None
        folded, pad = stored.details(sample).raw_prompt_ids, stored.family.media_token_ids()["video"]
        if sum(token == pad for token, _ in groupby(stored.tokens(sample).input_ids.tolist())) == folded.count(pad):
            return None
        if self._is_video_bare and _vllm_follows_transformers():
            raise UsageError(
                "With this version of transformers, vLLM writes other tokens around a video than the shards have. "
                "Install transformers>=5.25, or vllm==0.24."
            )
        return list(folded)

    @classmethod
    async def process_multi_modal_info(
        cls, messages: _Messages, image_patch_size: int | None = None, config: Any = None
    ) -> tuple[list[Any] | None, list[Any] | None, None]:
        """Return the images, videos and audio of a `raw_prompt`. verl's agent loop calls this."""
        return *await asyncio.to_thread(_stored_media, messages), None

    def _messages(self, dataset: PackedDataset, sample: int) -> _Messages:
        """Return the turns of a stored prompt. Shards keep no messages, so they are read back from its tokens."""
        stored = dataset.stored
        ids = stored.details(sample).raw_prompt_ids
        text = self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        if self._tokenizer.encode(text, add_special_tokens=False) != ids:
            raise DatasetError(
                f"{_name(dataset, sample)}: its text spells a control token, which verl would take for a real one. "
                "Remove it from the row, and build the dataset again."
            )
        turns = _TURN.findall(text)
        if not turns:
            raise DatasetError(f"{_name(dataset)}: only ChatML prompts can go to verl. Build it with a Qwen --model.")
        version = {"folder": _name(dataset), "version": dataset.fingerprint}
        pointers = (version | {"item": item} for item in stored.row("sample", sample, "media")[0])

        def part(place: int, piece: str) -> dict[str, Any]:
            if place % 2 == 0:
                return {"type": "text", "text": piece}
            if piece == "video" and self._is_video_bare:  # As text, it gets no markers from the template.
                return {"type": "text", "text": "<|video_pad|>", "mmprep": next(pointers)}
            return {"type": piece, "mmprep": next(pointers)}

        def content(body: str) -> str | list[dict[str, Any]]:
            pieces = _MEDIA_MARKER.split(body)  # text, kind, text, kind, ..., text
            return body if len(pieces) == 1 else [part(place, piece) for place, piece in enumerate(pieces) if piece]

        return [{"role": role, "content": content(body)} for role, body in turns]

    def _checked_messages(self, dataset: PackedDataset, sample: int) -> _Messages:
        """Return a sample's messages, once verl's code has made the stored inputs from them."""
        messages, ours = self._messages(dataset, sample), dataset.sample(sample)
        images, videos = _stored_media(messages)
        theirs: dict[str, Any] = {}
        ids = self._builder.build_initial_tokens(messages, images=images, videos=videos, mm_inputs_out=theirs)
        for key in sorted(ours.keys() - _TOKEN_KEYS):
            value = torch.as_tensor(theirs.get(key, ())).to(ours[key].dtype)
            if value.shape != ours[key].shape or not torch.allclose(value, ours[key], rtol=0, atol=1e-4):
                raise DatasetError(
                    f"{_name(dataset, sample)}: verl would make other {key}. Keep only do_resize in "
                    "data.mm_processor_kwargs. For SGLang, build with pixel limits that lie within the processor's."
                )
        if ids != (stored_ids := ours["input_ids"][0].tolist()):
            same = len(os.path.commonprefix([ids, stored_ids]))
            made, wanted = (self._tokenizer.decode(each[max(same - 3, 0) : same + 8]) for each in (ids, stored_ids))
            fix = _fix_for(dataset.stored.reader.version.recipe["prompt"])
            raise DatasetError(f"{_name(dataset, sample)}: verl would write {made!r} for {wanted!r}. {fix}")
        return messages


def _fix_for(prompt_settings: Mapping[str, Any]) -> str:
    template = "actor_rollout_ref.model.custom_chat_template"
    if prefix := prompt_settings["response_prefix"]:
        return f"End the generation prompt of {template} with {prefix!r}, or build without prompt.response_prefix."
    if (thinking := prompt_settings["enable_thinking"]) is not None:
        return f"Set +data.apply_chat_template_kwargs.enable_thinking={thinking}, as the dataset was built with."
    return f"Make {template} and data.apply_chat_template_kwargs agree with the dataset's recipe."


def _keeps_video_markers(processor: Any) -> bool:
    """Say whether the processor keeps a template's markers around its own, as some versions of Qwen3-VL's do."""
    one_step = {"videos": [torch.zeros(2, 3, 224, 224, dtype=torch.uint8)], "do_sample_frames": False}
    about = {"fps": 2, "frames_indices": [0, 1], "total_num_frames": 2}
    inputs = processor(text="<|vision_start|><|video_pad|><|vision_end|>", video_metadata=[about], **one_step)
    return processor.tokenizer.decode(inputs["input_ids"][0]).count("<|vision_start|>") > 1


def _vllm_follows_transformers() -> bool:
    """Up to 0.24, vLLM replaces a video's markers together with its token, whatever the processor does."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version("vllm"))[:2])) > (0, 24)
    except metadata.PackageNotFoundError:
        return False


def _token_builder(tokenizer: Any, processor: Any, config: Any) -> Any:
    """Return what turns messages into tokens, set up as in verl's agent loop."""
    wiring = _HOST.find("verl.utils.tokenizer.continuous_token_wiring", "create_continuous_token_builder")
    create = wiring.create_continuous_token_builder
    template = _run_setting(config, "model.custom_chat_template")
    template_options = {"chat_template": template} if template else {}
    if (processor := copy.copy(processor)) is not None:
        for name in ("get_rope_index", "get_vision_position_ids"):  # verl attaches these, and they cannot be pickled.
            vars(processor).pop(name, None)
    return create(
        tokenizer,
        processor=processor,
        hf_model_type=getattr(getattr(processor, "config", None), "model_type", None),
        chat_template_kwargs=template_options | dict(config.get("apply_chat_template_kwargs") or {}),
        mm_processor_kwargs=dict(config.get("mm_processor_kwargs") or {}),
    )


@lru_cache(maxsize=64)
def _reader(folder: str, version: str) -> Reader:
    return PackedDataset(folder, version=version).stored.reader


def _stored_media(messages: _Messages) -> tuple[list[Any] | None, list[Any] | None]:
    """Return the images and the videos that messages point to, in the forms that verl hands to its engines."""
    images: list[Any] = []
    videos: list[Any] = []
    for part in (part for turn in messages if not isinstance(turn["content"], str) for part in turn["content"]):
        if pointer := part.get("mmprep"):
            item = MediaItem.of(*_reader(pointer["folder"], pointer["version"]).media(pointer["item"]))
            if item.kind == "image":
                images.append(Image.fromarray(item.data[0]))
            else:
                about = {**(item.metadata or {}), "video_backend": "pyav"}
                videos.append((torch.from_numpy(item.data).permute(0, 3, 1, 2), about))
        elif part["type"] != "text":
            raise UsageError(f"a message has {part['type']} that is not in the shards. Put it in the manifest's row.")
    return images or None, videos or None
