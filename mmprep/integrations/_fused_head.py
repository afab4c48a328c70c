"""TRL saves memory by running only a model's `base_model` and its head. Some models need their whole forward."""

from typing import Any

import torch
from trl.trainer.utils import FusedCausalLMOutput

from mmprep.models.batch_formats import IGNORE


def suits_fused_head(model: Any) -> bool:
    """Say whether those two are all the parts of a model. Any other, such as an encoder, would be skipped."""
    inner = next(module for module in model.modules() if hasattr(type(module), "get_output_embeddings"))
    body = inner.base_model
    return all(part is body or part is inner.get_output_embeddings() for part in inner.children()) and body is not inner


def of_logits(logits: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return what TRL's fused head gives, for a model that cannot use it."""
    targets, log_probs = targets.to(logits.device), logits.log_softmax(-1)
    with torch.no_grad():
        statistics = {
            "log_sum_sq_probs": (2 * log_probs).logsumexp(-1),
            "mean_logits": logits.mean(-1),
            "is_top1": logits.argmax(-1) == targets,
        }
    entropy = -(log_probs.exp() * log_probs).sum(-1)  # GRPO may have it in its loss.
    return statistics | {"entropy": entropy, "log_probs": log_probs.gather(-1, targets[:, None])[:, 0]}


def falling_back_to_logits(model: Any, *, temperature: float = 1.0) -> None:
    """If the fused head does not suit a model, have its calls for that head answered from its whole forward."""
    if suits_fused_head(model):
        return
    waiting: list[torch.Tensor] = []  # the labels of the call under way

    def before(_: Any, arguments: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        waiting[:] = [given["labels"][:, 1:]] if given.get("fused_lm_head") else []
        left_out = ("labels", "fused_lm_head") if waiting else ()
        return arguments, {key: value for key, value in given.items() if key not in left_out}

    def after(_: Any, __: Any, output: Any) -> Any:
        if not waiting:
            return output
        labels = waiting.pop().to(output.logits.device)
        is_trained = labels != IGNORE
        found = of_logits(output.logits[:, :-1][is_trained].float() / temperature, labels[is_trained])
        spread = {name: own.new_zeros(labels.shape).masked_scatter(is_trained, own) for name, own in found.items()}
        return FusedCausalLMOutput(**spread, label_mask=is_trained, aux_loss=output.get("aux_loss"))

    model.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
    model.register_forward_hook(after)
