"""`python -m mmprep.integrations.llamafactory train CONFIG` is `llamafactory-cli train`, on shards.

LLaMA-Factory has no hook, so three names in its SFT workflow are replaced: the data, the collator and the trainer.
"""

import os
import sys
from pathlib import Path
from typing import Any

from mmprep.errors import UsageError
from mmprep.integrations._hooks import Host, changed_settings, exiting_on_errors, open_packs

__all__: list[str] = []

_HOST = Host("llamafactory", "0.9.5")
_STAGE = "sft"  # LLaMA-Factory's name for the one workflow that is hooked
_COLLATOR = "SFTDataCollatorWith4DAttentionMask"
# Its settings that the shards have fixed, each with the recipe's key that decides in its place.
_FIXED = {
    "template": "prompt.chat_template",
    "tool_format": "prompt.chat_template",
    "enable_thinking": "prompt.enable_thinking",
    "preserve_thinking": "prompt.chat_template",
    "default_system": "prompt.chat_template",
    "train_on_prompt": "prompt.train_on",
    "mask_history": "prompt.train_on",
    "cutoff_len": "pack.seq_len",
    "packing": "pack.layout",
    "neat_packing": "pack.layout",
    "val_size": "split.validation",
    "image_max_pixels": "image.max_pixels",
    "image_min_pixels": "image.min_pixels",
    "video_max_pixels": "video.max_pixels",
    "video_min_pixels": "video.min_pixels",
    "video_fps": "video.fps",
    "video_maxlen": "video.max_frames",
} | dict.fromkeys(
    ("max_samples", "streaming", "tokenized_path", "disable_shuffling", "use_audio_in_video", "eval_on_each_dataset"),
    "",
)
# These go round the SFT workflow, or need what a pack does not have.
_REFUSED = ("use_mca", "use_hyper_parallel", "use_asft_loss", "include_effective_tokens_per_second")


def _install_hooks() -> None:
    from mmprep.integrations._checks import report_fixed
    from mmprep.integrations._training import PackTraining

    workflow = _HOST.find("llamafactory.train.sft.workflow", "get_dataset", _COLLATOR, "CustomSeq2SeqTrainer")
    tuner = _HOST.find("llamafactory.train.tuner", "get_train_args", "_ray_training_function", "run_exp")
    parse = tuner.get_train_args
    datasets: dict[str, Any] = {}

    def parse_and_open(*arguments: Any) -> Any:
        """The shards are opened here, so that a mistake in them is found before the model is loaded."""
        parsed = parse(*arguments)
        model, data, training, finetuning = parsed[:4]
        if finetuning.stage != _STAGE:
            raise UsageError(f"stage is {finetuning.stage}, and shards serve only sft. Use llamafactory-cli for it.")
        for name in changed_settings(finetuning, _REFUSED):
            raise UsageError(f"{name} does not work with packs. Turn it off.")
        trained, evaluated = open_packs(
            [_folder(name, data.dataset_dir) for name in data.dataset or []],
            [_folder(name, data.dataset_dir) for name in data.eval_dataset or []],
            wants_split=data.val_size > 0,
            weights=data.interleave_probs,
            world_size=training.world_size,
        )
        if (packs := evaluated if trained is None else trained) is None:
            raise UsageError("No dataset is named. Set dataset to the folder of the shards.")
        given = {
            name: value for each in (data, model, finetuning) for name, value in changed_settings(each, _FIXED).items()
        }
        if given.get("packing") is False:  # The parser has filled it in.
            del given["packing"]
        report_fixed(given, _FIXED, packs)
        model.block_diag_attn = False  # That patch expects LLaMA-Factory's own masks.
        datasets.update(train_dataset=trained, eval_dataset=evaluated)
        return parsed

    def refuse_ray(*_: Any, **__: Any) -> None:
        raise UsageError(
            "USE_RAY starts workers that know nothing of shards. Unset it, and set NNODES for several machines."
        )

    def refuse_collating(*_: Any) -> None:
        raise _HOST.moved("a workflow that trains with CustomSeq2SeqTrainer")

    tuner.get_train_args, tuner._ray_training_function = parse_and_open, refuse_ray
    workflow.get_dataset = lambda *_, **__: dict(datasets)
    setattr(workflow, _COLLATOR, lambda *_, **__: refuse_collating)
    workflow.CustomSeq2SeqTrainer = type("PackSeq2SeqTrainer", (PackTraining, workflow.CustomSeq2SeqTrainer), {})


def _folder(name: str, dataset_dir: str) -> str:
    within = os.path.join(dataset_dir, name)
    return within if os.path.isdir(within) and not os.path.isdir(name) else name


def _train() -> None:
    with exiting_on_errors():
        _install_hooks()
        _HOST.find("llamafactory.train.tuner").run_exp()


def _main() -> None:
    with exiting_on_errors():
        if sys.argv[1:2] != ["train"]:
            raise UsageError("Run: python -m mmprep.integrations.llamafactory train CONFIG.yaml [KEY=VALUE ...]")
        launcher = _HOST.find("llamafactory.launcher", "launch")
        if "__file__" not in launcher.launch.__code__.co_names:
            raise _HOST.moved("a launcher that starts its own file for each device")
        _install_hooks()
        launcher.__file__ = str(Path(__file__).with_name("entries") / "train_llamafactory.py")
        launcher.launch()


if __name__ == "__main__":
    _main()
