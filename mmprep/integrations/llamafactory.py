"""`python -m mmprep.integrations.llamafactory train CONFIG` is `llamafactory-cli train`, on shards.

LLaMA-Factory has no hook, so three names in its SFT workflow are replaced: the data, the collator and the trainer.
"""

import os
import sys
from pathlib import Path
from typing import Any

from mmprep.errors import UsageError
from mmprep.integrations._arguments import ARGUMENTS
from mmprep.integrations._hooks import Host, changed_settings, exiting_on_errors, open_packs, take_augmentation

__all__: list[str] = []

_HOST = Host("llamafactory", "0.9.5")
_STAGE = "sft"  # LLaMA-Factory's name for the one workflow that is hooked
_COLLATOR = "SFTDataCollatorWith4DAttentionMask"
_RULES = ARGUMENTS["llamafactory"]


def _install_hooks() -> None:
    from mmprep.integrations._checks import judge_arguments
    from mmprep.integrations._training import PackTraining

    workflow = _HOST.find("llamafactory.train.sft.workflow", "get_dataset", _COLLATOR, "CustomSeq2SeqTrainer")
    tuner = _HOST.find("llamafactory.train.tuner", "get_train_args", "_ray_training_function", "run_exp")
    parse = tuner.get_train_args
    datasets: dict[str, Any] = {}

    def parse_and_open(arguments: Any) -> Any:
        """The shards are opened here, so that a mistake in them is found before the model is loaded."""
        augmentation = take_augmentation(arguments)
        parsed = parse(arguments)
        model, data, training, finetuning = parsed[:4]
        if finetuning.stage != _STAGE:
            raise UsageError(f"stage is {finetuning.stage}, and shards serve only sft. Use llamafactory-cli for it.")
        takes_turns = data.mix_strategy != "concat" and data.dataset
        trained, evaluated = open_packs(
            [_folder(name, data.dataset_dir) for name in data.dataset or []],
            [_folder(name, data.dataset_dir) for name in data.eval_dataset or []],
            wants_split=data.val_size > 0,
            weights=data.interleave_probs or ([1] * len(data.dataset) if takes_turns else None),
            world_size=training.world_size,
            augmentation=augmentation,
        )
        if (packs := evaluated if trained is None else trained) is None:
            raise UsageError("No dataset is named. Set dataset to the folder of the shards.")
        given = {
            name: value for each in (data, model, finetuning) for name, value in changed_settings(each, _RULES).items()
        }
        if given.get("packing") is False:  # The parser has filled it in.
            del given["packing"]
        judge_arguments("llamafactory", given, packs)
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
