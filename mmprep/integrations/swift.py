"""`python -m mmprep.integrations.swift sft ARGUMENTS` is `swift sft`, on shards."""

import os
import sys
from typing import Any

from mmprep.errors import UsageError
from mmprep.integrations._hooks import Host, exiting_on_errors, open_packs

__all__: list[str] = []

_HOST = Host("ms-swift", "4.6")
_COMMAND = "sft"  # the one of its commands that is hooked
# Its flags and variables that the shards have fixed, each with the recipe's key that decides in its place.
_FIXED = (
    dict.fromkeys(("template", "agent_template", "template_backend", "use_chat_template"), "prompt.chat_template")
    | dict.fromkeys(("system", "preserve_thinking", "add_non_thinking_prefix"), "prompt.chat_template")
    | dict.fromkeys(("max_length", "packing_length"), "pack.seq_len")
    | dict.fromkeys(("packing", "padding_free"), "pack.layout")
    | dict.fromkeys(("max_pixels", "MAX_PIXELS", "IMAGE_MAX_TOKEN_NUM"), "image.max_pixels")
    | dict.fromkeys(("MIN_PIXELS", "IMAGE_MIN_TOKEN_NUM"), "image.min_pixels")
    | dict.fromkeys(("VIDEO_MAX_PIXELS", "VIDEO_MAX_TOKEN_NUM"), "video.max_pixels")
    | dict.fromkeys(("VIDEO_MIN_PIXELS", "VIDEO_MIN_TOKEN_NUM"), "video.min_pixels")
    | {"VIDEO_TOTAL_PIXELS": "video.total_pixels", "FPS": "video.fps"}
    | {"FPS_MIN_FRAMES": "video.min_frames", "FPS_MAX_FRAMES": "video.max_frames"}
    | {"loss_scale": "prompt.train_on", "truncation_strategy": "pack.overlong"}
    | {"enable_thinking": "prompt.enable_thinking", "response_prefix": "prompt.response_prefix"}
    | {"split_dataset_ratio": "split.validation"}
    | dict.fromkeys(("streaming", "columns", "norm_bbox", "group_by_length", "train_dataloader_shuffle"), "")
    | dict.fromkeys(("model_name", "model_author", "enable_channel_loss"), "")
)
_REFUSED = ("use_ray", "cached_dataset", "cached_val_dataset")


def _given(arguments: Any, variables: dict[str, str]) -> dict[str, Any]:
    """Return the fixed settings that the user gave. ms-swift fills others in, so its command line says which."""
    flags = {word[2:].partition("=")[0].replace("-", "_") for word in sys.argv if word.startswith("--")}
    return variables | {name: getattr(arguments, name, None) for name in _FIXED if name in flags}


def _check(arguments: Any) -> None:
    refused = [name for name in _REFUSED if getattr(arguments, name, None)]
    refused += ["sequence_parallel_size"] * (arguments.sequence_parallel_size > 1)
    refused += ["task_type"] * (arguments.task_type != "causal_lm")
    refused += ["acc_strategy"] * (getattr(arguments, "acc_strategy", "token") != "token")
    if refused:
        raise UsageError(f"--{refused[0]} does not work with packs. Remove it.")


def _pipeline(variables: dict[str, str]) -> Any:
    """Return ms-swift's SFT pipeline, with our data and its own trainer made fit for packs."""
    from mmprep.integrations._checks import report_fixed
    from mmprep.integrations._training import PackTraining

    module = _HOST.find(
        "swift.pipelines.train.sft", "SwiftSft._prepare_dataset", "SwiftSft.train", "TrainerFactory.get_trainer_cls"
    )
    _HOST.find("swift.template", "Template.register_post_encode_hook")
    trainer_class = module.TrainerFactory.get_trainer_cls
    module.TrainerFactory.get_trainer_cls = lambda arguments: type(
        "PackSeq2SeqTrainer", (PackTraining, trainer_class(arguments)), {}
    )

    class PackSft(module.SwiftSft):  # type: ignore[name-defined]
        def _prepare_dataset(self) -> Any:
            arguments = self.args
            _check(arguments)
            trained, evaluated = open_packs(
                arguments.dataset,
                arguments.val_dataset,
                wants_split=arguments.split_dataset_ratio > 0,
                weights=arguments.interleave_prob,
                world_size=arguments.training_args.world_size,
            )
            if trained is None:
                raise UsageError("No dataset is named. Give --dataset the folder of the shards.")
            report_fixed(_given(arguments, variables), _FIXED, trained)
            # The template would rewrite each batch, and drop arguments that keep its samples apart.
            self.template.register_post_encode_hook = lambda models: None
            self.template.packing = self.template.padding_free = False
            return trained, evaluated

        def train(self, trainer: Any) -> Any:
            if not isinstance(trainer, PackTraining):
                raise _HOST.moved("a pipeline that takes its trainer from TrainerFactory")
            return super().train(trainer)

    return PackSft()


def _train() -> None:
    with exiting_on_errors():
        variables = {name: os.environ[name] for name in _FIXED if name.isupper() and name in os.environ}
        # `swift sft` does these two before it imports torch.
        _HOST.find("swift.cli.utils", "try_use_single_device_mode").try_use_single_device_mode()
        _HOST.find("swift.cli.sft", "try_init_unsloth").try_init_unsloth()
        _pipeline(variables).main()


def _main() -> None:
    with exiting_on_errors():
        if sys.argv[1:2] != [_COMMAND]:
            raise UsageError("Run: python -m mmprep.integrations.swift sft --model MODEL --dataset SHARDS ...")
        _HOST.find("swift.cli.main", "cli_main").cli_main({_COMMAND: "mmprep.integrations.entries.train_swift"})


if __name__ == "__main__":
    _main()
