"""The options, the recipe and the checkpoint become the settings of one build. Any mistake in them shows here."""

import datetime
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mmprep.common.reporter import Reporter
from mmprep.config.checkpoint import Checkpoint, find_checkpoint
from mmprep.config.loading import load_recipe
from mmprep.config.recipe import Recipe
from mmprep.dataset.codecs.registry import is_store, stores
from mmprep.dataset.folder import CURRENT, MARKER
from mmprep.dataset.reader import open_folder
from mmprep.dataset.version import Version
from mmprep.encoders.source import EncoderSource
from mmprep.errors import UsageError
from mmprep.executors.base import Executor
from mmprep.io.containers.archives import check_media_root
from mmprep.io.locations import checked_argument, storable
from mmprep.models.base import Family
from mmprep.models.choosing import checkpoints_named, choose_family
from mmprep.models.no_model import NoModel
from mmprep.pipeline.checkpoint_setup import tried
from mmprep.pipeline.encoder_setup import try_encoders
from mmprep.pipeline.guards import refuse_lost_transform, refuse_replacement
from mmprep.pipeline.history import LastBuild, find_move
from mmprep.pipeline.options import BuildOptions
from mmprep.rows.settings import check_parse_settings
from mmprep.sources.exclusions import Exclusions, read_exclusions
from mmprep.sources.sources import SourceFiles, find_sources
from mmprep.sources.transform import Transform, read_transform
from mmprep.tasks.base import Task
from mmprep.tasks.choosing import refuse_other_tasks_keys, resolve_task
from mmprep.tasks.registry import TASKS
from mmprep.text.template import uses_date

_PLAIN_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@dataclass(frozen=True)
class Settings:
    given: Recipe  # as the user wrote it, which a later build without --recipe starts from
    recipe: Recipe  # with the task's and the family's defaults
    sources: list[SourceFiles]
    transform: Transform | None
    task: Task
    family: Family
    checkpoint: Checkpoint | None  # None for a task that needs no model
    chat_template: str
    checkpoint_folders: dict[str, str]  # where each hub repository was found, so that a rerun needs no network
    commits: dict[str, str]  # of each hub repository
    trials: dict[str, dict[str, Any]] = field(default_factory=dict)  # See `LastBuild`.
    exclusions: Exclusions | None = None
    encoders: dict[str, EncoderSource] = field(default_factory=dict)  # by role


def resolve_settings(
    options: BuildOptions, previous: Version | None, last: LastBuild, executor: Executor, reporter: Reporter
) -> Settings:
    """Return the settings, or raise `UsageError`. With no recipe and no model, a dataset keeps those that it has."""
    _check_folders(options)
    if options.revision is not None and not (isinstance(options.revision, str) and options.revision.strip()):
        raise UsageError(f"--revision is {options.revision!r}. Give a branch, a tag or a commit, as text.")
    move, stored = find_move(previous, last, storable(open_folder(options.out).location)), None
    if options.recipe is None and options.model is None:
        stored = previous.recipe_as_given if previous else last.recipe_as_given
        if move is not None:
            stored = move.of_recipe(stored)
            reporter.note(f"The stored recipe was made in {move.old}. Its paths there are now read in {move.new}.")
    given = load_recipe(
        name=options.recipe,
        stored=stored,
        model=options.model,
        seq_len=options.seq_len,
        assignments=options.assignments,
        settings=options.settings,
    )
    _check_recipe(given)
    exclusions = None if given.rows.exclude is None else read_exclusions(given.rows.exclude)
    refuse_lost_transform(options, previous, last, reporter)
    transform = None if options.transform is None else read_transform(options.transform)
    sources = find_sources(
        options.manifests,
        given,
        transform=transform,
        revisions=_revisions(previous, last),
        note=reporter.note,
        takes_pairs=len(TASKS[given.task].sequence_names) == 2,
    )
    model = _announced_model(given, options, reporter, is_stored=bool(stored))
    given = replace(given, model=model)
    model_before = previous.model.name if previous else None
    is_models_copy = move is not None and model_before is not None and move.of(model_before) == model
    refuse_replacement(options, previous, model_before if is_models_copy else model, reporter)
    if model is None and options.revision is not None:
        raise UsageError(f'--revision pins a model, and the task "{given.task}" needs none. Remove it.')
    if options.until == "encode" and not given.encode.roles:
        raise UsageError("The recipe names no encoder. Set encode.audio, encode.video or encode.text.")
    pinned = last.commits | (previous.model.commits if previous else {})
    encoders = try_encoders(given.encode, pinned, last, executor, reporter)
    folders = dict(encoders.snapshots)
    if model is None:
        family = TASKS[given.task].own_family(given, None, encoders.facts) or NoModel()
        task, recipe = resolve_task(given, family)
        found = folders, _commits(folders), encoders.trials, exclusions, encoders.sources
        return Settings(given, recipe, sources, transform, task, family, None, "", *found)

    checkpoints = {
        name: find_checkpoint(
            name,
            revision=options.revision if name == model else None,
            pinned=pinned,
            known_folders=last.checkpoint_folders,
        )
        for name in checkpoints_named(given)
    }
    if base := checkpoints[model].base:
        reporter.note(f"It is an adapter of {base}.")
    family = TASKS[given.task].own_family(given, checkpoints[model], encoders.facts) or choose_family(
        given, checkpoints
    )
    template = _chat_template(given, family, checkpoints[model], model)
    _check_template(template, previous)
    date = given.prompt.date or _default_date(template, previous, last)
    dated = replace(given, prompt=replace(given.prompt, date=date))
    family, trials = tried(family, dated, checkpoints[model], template, last, executor, reporter)
    if not TASKS[given.task].uses_chat_template and not (family.needs_trial and family.kinds):
        template = ""
    for note in family.notes():
        reporter.note(note)
    task, recipe = resolve_task(dated, family)
    sources = [files.for_task(recipe.task) for files in sources]
    folders |= {key: folder for each in checkpoints.values() for key, folder in each.snapshots.items()}
    return Settings(
        given,
        recipe,
        sources,
        transform,
        task,
        family,
        checkpoints[model],
        template,
        folders,
        _commits(folders),
        trials | encoders.trials,
        exclusions,
        encoders.sources,
    )


def _commits(snapshots: dict[str, str]) -> dict[str, str]:
    """The hub's cache names its folders by their commits."""
    return {name: Path(folder).name for name, folder in snapshots.items()}


def _chat_template(recipe: Recipe, family: Family, checkpoint: Checkpoint, model: str) -> str:
    """A task that renders no template needs one only for a family that learns from it how media is written."""
    template = recipe.prompt.chat_template or family.chat_template(checkpoint)
    fix = "Give one with --set prompt.chat_template=FILE.jinja"
    if TASKS[recipe.task].uses_chat_template:
        if template is None:
            raise UsageError(f"{model} has no chat template. {fix}, or pack documents with --set task=pretrain.")
        return template
    if not family.needs_trial:
        if recipe.prompt.chat_template:
            raise UsageError(f'The task "{recipe.task}" uses no chat template. Remove prompt.chat_template.')
        return ""
    if template is None and checkpoint.has_processor:
        cause = f"{model} has no chat template, and only that says which tokens belong around its media"
        raise UsageError(f"{cause}. {fix}, such as that of its instruct model. No text is passed through it.")
    return template or _PLAIN_TEMPLATE


def _check_template(template: str, previous: Version | None) -> None:
    """Raise `UsageError` if the template does not compile. The one that the dataset was built with is known to."""
    if previous is None or previous.model.chat_template != template:
        from mmprep.text.compiling import compile_chat_template

        compile_chat_template(template)


def _revisions(previous: Version | None, last: LastBuild) -> dict[str, str]:
    """Return the commit at which each hub dataset was read, by its path."""
    stored = [*last.sources.values(), *(previous.sources.values() if previous else ())]
    return {source["path"]: source["revision"] for source in stored if "revision" in source}


def _default_date(template: str, previous: Version | None, last: LastBuild) -> datetime.date | None:
    """Return the date that the dataset has already, or else today's if the chat template asks for one."""
    for recipe in (previous.recipe if previous else {}, last.recipe):
        if stored := recipe.get("prompt", {}).get("date"):
            return datetime.date.fromisoformat(stored)
    return datetime.date.today() if uses_date(template) else None


def _check_recipe(recipe: Recipe) -> None:
    _check_choice("task", recipe.task, TASKS)
    if not is_store(recipe.decode.store):  # Listing them would import every codec.
        _check_choice("decode.store", recipe.decode.store, stores())
    refuse_other_tasks_keys(recipe)
    known_fields = [name for task in TASKS.values() for name in task.field_names]
    check = partial(check_parse_settings, known_fields=known_fields, task_fields=TASKS[recipe.task].field_names)
    check(recipe)
    for source in recipe.sources:
        try:
            check(replace(recipe, fields=source.fields))
            for root in source.media_roots:
                check_media_root(root, "media_root")
        except UsageError as error:
            raise UsageError(f'The source "{source.name}": {error}') from None
    if recipe.decode.backend == "decord" and find_spec("decord") is None:
        raise UsageError(
            'decode.backend is "decord", which is not installed (it has wheels for x86-64 only). Use "auto".'
        )


def _announced_model(given: Recipe, options: BuildOptions, reporter: Reporter, *, is_stored: bool) -> str | None:
    """Say which model the build is for, and return it: None for a task that needs none."""
    task = TASKS[given.task]
    if not task.needs_model:
        reporter.note(f'Building for the task "{given.task}", which needs no model.')
        return None
    named = given.composed.tokenizer or given.model
    model = named or task.default_model
    if named is None:
        reporter.note(f"Building for {model}, the default. Choose another with --model or --recipe.")
    elif is_stored:
        reporter.note(
            f"Building for {model}, with the recipe stored in {options.out}. --model or --recipe replaces it."
        )
    else:
        reporter.note(f"Building for {model}.")
    return model


def _check_choice(key: str, name: str, choices: Iterable[str]) -> None:
    if name not in choices:
        raise UsageError(f"The recipe: {key}: {name!r} will not do. Choose one of: {', '.join(choices)}.")


def _check_folders(options: BuildOptions) -> None:
    for root in map(checked_argument, options.media_roots):
        check_media_root(root, "--media-root")
    if options.reuse is not None and not any(map(open_folder(options.reuse).exists, (CURRENT, MARKER))):
        raise UsageError(f"--reuse {options.reuse} is not an mmprep dataset. Name the --out of an earlier build.")
