"""Before a build starts, a worker tries the checkpoint's processor, if its family asks for that."""

from importlib.metadata import version
from typing import Any

from mmprep.common.hashing import key_of
from mmprep.common.reporter import Reporter
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import Recipe
from mmprep.errors import BuildError, UsageError
from mmprep.executors.base import Executor, Job, Lost
from mmprep.models.base import Family
from mmprep.models.registry import family_from_settings
from mmprep.pipeline.history import LastBuild
from mmprep.pipeline.work.context import ALGORITHMS

_TIMEOUT_SECONDS = 1800


def tried(
    family: Family,
    recipe: Recipe,
    checkpoint: Checkpoint,
    template: str,
    last: LastBuild,
    executor: Executor,
    reporter: Reporter,
) -> tuple[Family, dict[str, dict[str, Any]]]:
    """Return the family as its trial proves it, and what spares the next build that trial."""
    if not family.needs_trial:
        return family, {}
    releases = [version(package) for package in ("transformers", "torch")]
    key = key_of(
        ALGORITHMS["trial"], checkpoint.settings_key(), releases, template, recipe.prompt.enable_thinking
    ).hex()
    if (settings := last.trials.get(key)) is None:
        job = Job(_run_trial, (family, recipe, checkpoint.name, template), timeout_seconds=_TIMEOUT_SECONDS)
        with reporter.progress("Trying the model's processor", None, ""):
            ((_, settings),) = executor.run([job])
        if isinstance(settings, Lost):
            raise BuildError(
                f"The worker that tried {checkpoint.name} was lost ({settings.detail}). If memory is short, free some."
            )
    return family_from_settings(settings).in_folder(str(checkpoint.folder.absolute())), {key: settings}


def _run_trial(family: Any, recipe: Recipe, name: str, template: str) -> dict[str, Any]:
    from mmprep.oracles.trial import trial  # It imports torch, which a build's driver does without.

    try:
        return trial.run(family, recipe, template).stored_settings()
    except UsageError as error:
        raise UsageError(f"{name} is refused: {error}") from None
