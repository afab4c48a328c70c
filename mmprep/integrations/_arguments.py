"""This table has the trainers' arguments that touch the loss, the labels, the attention, the sampler or the batch.

An argument is right with packs, or has been decided by the build and is reported, or is refused. A test holds the table
to the installed trainers, and the loss under each right argument to that of the same samples unpacked.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shards:
    """This is what the rules ask about the datasets to train on."""

    is_packed: bool  # whether any of them joins samples into one row
    is_ordered: bool  # whether all of them are curricula
    trained_on: frozenset[str]  # for each: "all" or "last" of its answers, or its whole "text"
    most_samples: int


@dataclass(frozen=True)
class Right:
    """The argument does with packs what it does with samples."""


@dataclass(frozen=True)
class Unrelated:
    """Only the argument's name suggests that it matters, or it belongs to a stage that shards do not serve."""


@dataclass(frozen=True)
class Fixed:
    """The build has decided this, by `recipe_key` if it has one. A given value has no effect, and is reported."""

    recipe_key: str = ""


@dataclass(frozen=True)
class Limited:
    """A value that is given is refused, unless `allows` it for these shards."""

    allows: Callable[[Any, Shards], bool]
    fix: str


Rule = Right | Unrelated | Fixed | Limited


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _refused(fix: str = "") -> Limited:
    return Limited(lambda value, _: not value, f"Turn it off. {fix}".strip())


def _one_of(*values: Any) -> Limited:
    return Limited(lambda value, _: value in values, f"Use {' or '.join(repr(each) for each in values if each)}.")


def _only_padded(is_on: Callable[[Any], bool] = bool) -> Limited:
    fix = "Turn it off, or build again with --set pack.layout=padded, which decodes nothing."
    return Limited(lambda value, shards: not (is_on(value) and shards.is_packed), fix)


def _keeps_order(is_on: Callable[[Any], bool]) -> Limited:
    fix = "To train in the manifest's order, build again with --set pack.order=manifest."
    return Limited(lambda value, shards: not is_on(value) or shards.is_ordered, fix)


def _trains_on(wanted: Callable[[Any], set[str]]) -> Limited:
    """`wanted` gives those of `Shards.trained_on` that have the labels which a value asks for."""
    fix = 'The shards have other labels. Remove it, or build again with prompt.train_on, or with task = "pretrain".'
    return Limited(lambda value, shards: shards.trained_on <= wanted(value), fix)


def _of_loss_scale(value: str) -> set[str]:
    strategy = value.replace("ignore_empty_think", "").strip("+") or "default"  # No build trains on an empty thought.
    return {"default": {"all", "text"}, "last_round": {"last"}, "all": {"text"}}.get(strategy, set())


_ANY_LABELS = {"all", "last", "text"}

_TRANSFORMERS: dict[str, Rule] = {
    **_each("label_smoothing_factor gradient_accumulation_steps average_tokens_across_devices use_cache", Right()),
    **_each("gradient_checkpointing gradient_checkpointing_kwargs prediction_loss_only label_names", Right()),
    **_each("activation_checkpointing activation_checkpointing_kwargs remove_unused_columns", Right()),
    **_each("seed data_seed ignore_data_skip dataloader_drop_last dataloader_num_workers", Right()),
    **_each("dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor", Right()),
    **_each("dataloader_multiprocessing_context ddp_find_unused_parameters", Right()),
    **_each("use_liger_kernel liger_kernel_config", _only_padded()),
    # `PackTraining` sets these to 1, and says so.
    **_each("per_device_train_batch_size per_device_eval_batch_size", Right()),
    **_each("length_column_name group_by_length sortish_sampler dataloader_in_order", Fixed()),
    "train_sampling_strategy": _keeps_order(lambda strategy: strategy == "sequential"),
    "neftune_noise_alpha": _only_padded(),  # Its noise shrinks with the length of a row.
    "predict_with_generate": _refused("Call mmprep.generate in a callback, or after training."),
    "batch_eval_metrics": _refused("Use preprocess_logits_for_metrics to save memory."),
    "auto_find_batch_size": _refused("For smaller batches, build again with a lower --seq-len."),
    "ddp_static_graph": _refused("Packs differ in the encoders that they use."),
    "parallelism_config": Limited(
        lambda config, _: getattr(config, "non_data_parallel_size", 1) == 1, "Use DDP, FSDP or ZeRO."
    ),
    **_each("eval_accumulation_steps eval_do_concat_batches generation_max_length", Unrelated()),
    **_each("torch_empty_cache_steps", Unrelated()),
}

_TRL: dict[str, Rule] = {
    "router_aux_loss_coef": Right(),
    **_each("packing eval_packing packing_strategy padding_free", Fixed("pack.layout")),
    "max_length": Fixed("pack.seq_len"),
    "truncation_mode": Fixed("pack.overlong"),
    "pad_to_multiple_of": Fixed("pack.align"),
    **_each("pad_token dataset_num_proc", Unrelated()),
}

_TRL_SFT: dict[str, Rule] = {
    **_TRL,
    "loss_type": _one_of("nll", "dft"),
    "chat_template_path": Fixed("prompt.chat_template"),
    **_each("dataset_text_field dataset_kwargs shuffle_dataset", Fixed()),
    "assistant_only_loss": _trains_on(lambda is_on: {"all", "last"} if is_on else _ANY_LABELS),
    "completion_only_loss": _trains_on(lambda is_on: {"text"} if is_on is False else _ANY_LABELS),
}

_TRL_DPO: dict[str, Rule] = {
    **_TRL,
    # TRL's own code computes these from each sequence's log-probabilities.
    **_each("loss_type loss_weights label_smoothing", Right()),
    "precompute_ref_log_probs": _refused("To do without a second model in memory, train an adapter with peft_config."),
    "precompute_ref_batch_size": Unrelated(),
    "use_liger_kernel": _refused("TRL's own fused head already does without the logits."),
}

_OWN_ROLLOUTS = "It would make a prompt's media anew, and not take it from the shards."

# TRL batches, samples and weighs its prompts itself, so its other arguments do what they do with a table.
_TRL_GRPO: dict[str, Rule] = {
    **_each("use_vllm use_transformers_continuous_batching use_transformers_paged", _refused(_OWN_ROLLOUTS)),
    "chat_template_kwargs": Fixed("prompt.chat_template"),
}

_SWIFT: dict[str, Rule] = {
    **_each("enable_dft_loss enable_channel_loss use_logits_to_keep router_aux_loss_coef", Right()),
    **_each("dataset val_dataset interleave_prob vit_gradient_checkpointing", Right()),
    **_each("template agent_template template_backend use_chat_template system", Fixed("prompt.chat_template")),
    **_each("preserve_thinking add_non_thinking_prefix disable_ignore_empty_think", Fixed("prompt.chat_template")),
    **_each("max_length packing_length", Fixed("pack.seq_len")),
    **_each("packing packing_strategy padding_free padding_side", Fixed("pack.layout")),
    # Those in capitals are variables of the environment.
    **_each("max_pixels MAX_PIXELS IMAGE_MAX_TOKEN_NUM", Fixed("image.max_pixels")),
    **_each("MIN_PIXELS IMAGE_MIN_TOKEN_NUM", Fixed("image.min_pixels")),
    **_each("VIDEO_MAX_PIXELS VIDEO_MAX_TOKEN_NUM", Fixed("video.max_pixels")),
    **_each("VIDEO_MIN_PIXELS VIDEO_MIN_TOKEN_NUM", Fixed("video.min_pixels")),
    "VIDEO_TOTAL_PIXELS": Fixed("video.total_pixels"),
    "FPS": Fixed("video.fps"),
    "FPS_MIN_FRAMES": Fixed("video.min_frames"),
    "FPS_MAX_FRAMES": Fixed("video.max_frames"),
    "truncation_strategy": Fixed("pack.overlong"),
    "enable_thinking": Fixed("prompt.enable_thinking"),
    "response_prefix": Fixed("prompt.response_prefix"),
    "split_dataset_ratio": Fixed("split.validation"),
    **_each("streaming shuffle_buffer_size stopping_strategy dataset_shuffle val_dataset_shuffle", Fixed()),
    **_each("columns norm_bbox model_name model_author is_binary_loss_scale custom_dataset_info", Fixed()),
    "loss_scale": _trains_on(_of_loss_scale),
    "loss_type": _one_of(None, "cross_entropy"),
    "train_dataloader_shuffle": _keeps_order(lambda shuffles: not shuffles),
    "attn_impl": Right(),  # The model's attention is checked, whichever argument has chosen it.
    "tuner_backend": _only_padded(lambda backend: backend == "unsloth"),
    "tuner_type": _only_padded(lambda tuner: tuner in ("longlora", "reft")),  # Both go by places within a row.
    "init_weights": Limited(lambda how, _: how != "lora-ga", "It would collate rows of its own. Choose another."),
    "task_type": _one_of(None, "causal_lm"),
    "acc_strategy": _one_of("token"),
    "sequence_parallel_size": Right(),  # The launcher checks what it needs of the model and the shards.
    **_each("use_ray cached_dataset cached_val_dataset deepspeed_autotp_size", _refused()),
    **_each("dataset_num_proc packing_num_proc load_from_cache_file eval_dataset eval_dataset_args", Unrelated()),
    **_each("lora_ga_batch_size lora_ga_max_length adapter_length num_labels stream", Unrelated()),
    **_each("decision_subsample_options decision_shuffle_fields", Unrelated()),
}

_LLAMAFACTORY: dict[str, Rule] = {
    **_each("use_dft_loss use_eaft_loss moe_aux_loss_coef disable_gradient_checkpointing", Right()),
    **_each("dataset eval_dataset dataset_dir mix_strategy interleave_probs", Right()),
    **_each("template tool_format preserve_thinking default_system", Fixed("prompt.chat_template")),
    **_each("packing neat_packing", Fixed("pack.layout")),
    "enable_thinking": Fixed("prompt.enable_thinking"),
    "cutoff_len": Fixed("pack.seq_len"),
    "val_size": Fixed("split.validation"),
    "image_max_pixels": Fixed("image.max_pixels"),
    "image_min_pixels": Fixed("image.min_pixels"),
    "video_max_pixels": Fixed("video.max_pixels"),
    "video_min_pixels": Fixed("video.min_pixels"),
    "video_fps": Fixed("video.fps"),
    "video_maxlen": Fixed("video.max_frames"),
    "use_audio_in_video": Fixed("video.with_audio"),
    "audio_sampling_rate": Fixed("audio.sample_rate"),
    **_each("streaming tokenized_path eval_on_each_dataset", Fixed()),
    "train_on_prompt": _trains_on(lambda is_on: {"text"} if is_on else _ANY_LABELS),
    "mask_history": _trains_on(lambda is_on: {"last"} if is_on else _ANY_LABELS),
    "disable_shuffling": _keeps_order(bool),
    "max_samples": Limited(
        lambda most, shards: most is None or most >= shards.most_samples, "Remove it, or build again with --limit."
    ),
    "ignore_pad_token_for_loss": _one_of(True),
    "flash_attn": Right(),  # The model's attention is checked, whichever argument has chosen it.
    **_each("use_unsloth enable_liger_kernel use_v1_kernels shift_attn mixture_of_depths", _only_padded()),
    # These go round the SFT workflow, or need what a pack does not have.
    **_each("use_mca use_hyper_parallel use_kt use_asft_loss include_effective_tokens_per_second", _refused()),
    **_each("block_diag_attn model_max_length", Unrelated()),  # The parser fills these in.
    **_each("pref_loss dpo_label_smoothing plot_loss badam_mask_mode hyper_parallel_args use_unsloth_gc", Unrelated()),
    **_each("export_quantization_dataset export_quantization_nsamples preprocessing_batch_size", Unrelated()),
    **_each("cache_dir overwrite_cache use_kv_cache", Unrelated()),
}

ARGUMENTS: dict[str, dict[str, Rule]] = {
    "transformers": _TRANSFORMERS,  # Every other trainer has these too.
    "trl_sft": _TRL_SFT,
    "trl_dpo": _TRL_DPO,
    "trl_grpo": _TRL_GRPO,
    "swift": _SWIFT,
    "llamafactory": _LLAMAFACTORY,
}
