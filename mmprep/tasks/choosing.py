"""A recipe and a family decide the task, and the three of them the defaults."""

from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from mmprep.config.recipe import Recipe
from mmprep.errors import UsageError
from mmprep.models.base import Family
from mmprep.tasks.base import Task
from mmprep.tasks.registry import TASKS

_DEFAULTS = Recipe()


def refuse_other_tasks_keys(recipe: Recipe) -> None:
    """Raise `UsageError` if the recipe sets what only another task would read."""
    for name in TASKS:
        for key in TASKS[name].own_keys:
            if name != recipe.task and attrgetter(key)(recipe) != attrgetter(key)(_DEFAULTS):
                raise UsageError(f'The recipe sets {key}, which needs task = "{name}". Set that, or remove it.')


def resolve_task(recipe: Recipe, family: Family) -> tuple[Task[Any], Recipe]:
    """Return the task, and the recipe with the task's defaults and then the family's."""
    recipe = replace(recipe, task=_suitable_task(recipe.task, family))
    task = TASKS[recipe.task]
    if recipe.pack.layout == "packed" and not task.can_pack:
        raise UsageError(f'The task "{recipe.task}" makes padded batches. Remove pack.layout.')
    if any(source.loss_weight != 1 for source in recipe.sources) and not (task.takes_loss_weights and task.needs_model):
        raise UsageError(f'The task "{recipe.task}" has no loss by token for a loss_weight to weigh. Use repeat.')
    if recipe.video.with_audio and "audio" not in family.kinds:
        raise UsageError(
            f"video.with_audio is set, and {family.title} takes no audio. "
            "Remove it, or give --model one that takes both, such as Qwen2.5-Omni."
        )
    layout = recipe.pack.layout or (family.default_layout if task.can_pack else "padded")
    recipe = task.resolve(replace(recipe, pack=replace(recipe.pack, layout=layout)))
    _check_buckets(recipe)
    recipe = family.resolve(recipe)
    return task, task.resolve(recipe) if family.encoders else recipe  # An encoder may set what the task must check.


def _suitable_task(name: str, family: Family) -> str:
    """Return `name`. The default task yields to the first that suits the family, so that `--model` alone will do."""
    if not TASKS[name].needs_model:
        return name
    suitable = [
        other
        for other in TASKS
        if TASKS[other].needs_model and isinstance(family.batch_format, TASKS[other].batch_formats)
    ]
    if name in suitable:
        return name
    if name == _DEFAULTS.task and suitable:
        return suitable[0]
    raise UsageError(f'task is "{name}", and {family.title} is for {" or ".join(suitable)}. Change one.')


def _check_buckets(recipe: Recipe) -> None:
    bucket, is_packed = recipe.bucket, recipe.pack.layout == "packed"
    if is_packed and (bucket.count > 1 or bucket.by == "duration" or bucket.drop_last):
        raise UsageError('Length buckets would ruin the fill of packs. Set pack.layout = "padded", or remove them.')
    if is_packed and bucket.budget is not None:
        raise UsageError('bucket.budget sizes padded batches. Set pack.layout = "padded", or use --seq-len.')
    if bucket.by == "duration" and bucket.budget is None:
        raise UsageError('bucket.by is "duration". Set bucket.budget, in seconds.')
