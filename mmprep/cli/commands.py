"""These are the commands and their flags. Each imports its work when it runs, so that `--help` is quick."""

from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from mmprep.cli.output import exits_on_error
from mmprep.pipeline.options import BuildOptions, Stage

app = typer.Typer(
    help="Decode, tokenize and pack multimodal training data once, offline.\n\n"
    "Start with: mmprep pack manifest.jsonl --out shards/",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Directory = Annotated[str, Argument(metavar="DIR", help="A dataset's folder.", show_default=False)]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
VersionName = Annotated[str | None, Option(metavar="FINGERPRINT", help="An earlier version.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print nothing unless something fails.")]
KeepDays = Annotated[
    float, Option(min=0, metavar="DAYS", help="Keep versions that were current within this time, and the last three.")
]

_STAGES: dict[Stage, str] = {
    "pack": "Do the whole job, and publish the dataset.",
    "decode": "Read the manifests, and decode their media.",
    "encode": "Decode what is missing, then run the encoders that [encode] names.",
    "tokenize": "Decode and encode what is missing, then make tokens, labels and positions.",
    "bucket": "Tokenize what is missing, then group the samples.",
}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"mmprep {version('mmprep')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    pass


def _command(function: Callable[..., None]) -> Callable[..., None]:
    """Register a command, which ends with a message and an exit code for any fault that the user can fix."""

    @wraps(function)
    def guarded(**arguments: Any) -> None:
        with exits_on_error(as_json=arguments.get("as_json", False)):
            function(**arguments)

    return app.command()(guarded)


def _build_command(stage: Stage) -> Callable[..., None]:
    def command(
        out: Annotated[str, Option("--out", "-o", metavar="DIR", help="The dataset's folder.")],
        manifests: Annotated[
            list[str] | None,
            Argument(
                metavar="[MANIFEST]...",
                help="JSONL, JSON, Parquet, Arrow, CSV or tar files, folders, globs, or hf://datasets/ID. "
                "A recipe's [[sources]] may stand in their place.",
            ),
        ] = None,
        recipe: Annotated[str | None, Option(metavar="NAME|FILE", help="A shipped recipe, or a TOML file.")] = None,
        model: Annotated[str | None, Option(metavar="ID|DIR", help="A hub model, or a checkpoint's folder.")] = None,
        revision: Annotated[
            str | None, Option(metavar="REV", help="The hub model's branch, tag or commit. Reruns keep to it.")
        ] = None,
        seq_len: Annotated[int | None, Option(min=1, metavar="N", help="Tokens in a pack.  [default: 8192]")] = None,
        assignments: Annotated[
            list[str] | None,
            Option(
                "--set",
                metavar="KEY=VALUE",
                help="Set a recipe key, as in video.fps=1. `mmprep recipes --keys` lists them.",
            ),
        ] = None,
        media_root: Annotated[
            list[str] | None,
            Option(metavar="DIR", help="Look for relative media paths in this folder, zip or tar first."),
        ] = None,
        transform: Annotated[
            str | None,
            Option(metavar="FILE.py:FUNCTION", help="Run this on each row. It returns a row, several, or None."),
        ] = None,
        workers: Annotated[int | None, Option(min=1, metavar="N", help="Processes.  [default: one a core]")] = None,
        max_rejects: Annotated[
            float | None,
            Option(min=0, max=1, metavar="FRACTION", help="Publish nothing above this.  [default: 0.05, or 10 rows]"),
        ] = None,
        limit: Annotated[int | None, Option(min=1, metavar="N", help="Take only the first N rows.")] = None,
        force: Annotated[
            bool, Option("--force", help="Replace a dataset by one for another model, or by a much smaller one.")
        ] = False,
        reuse: Annotated[str | None, Option(metavar="DIR", help="Take decoded media from this dataset.")] = None,
        dry_run: Annotated[
            bool, Option("--dry-run", help="Say what `pack` would make, without decoding or writing it.")
        ] = False,
        ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on Ray: an address, auto, or local.")] = None,
        allow_http: Annotated[bool, Option("--allow-http", help="Fetch media that rows name by http(s).")] = False,
        gc: Annotated[bool, Option("--gc", help="Run `mmprep gc` after publishing.")] = False,
        keep_days: KeepDays = 14,
        as_json: AsJson = False,
        quiet: Quiet = False,
    ) -> None:
        from mmprep.cli.building import build

        options = BuildOptions(
            manifests=tuple(manifests or ()),
            out=out,
            until="pack" if dry_run else stage,
            dry_run=dry_run,
            allow_http=allow_http,
            ray=ray,
            recipe=recipe,
            model=model,
            revision=revision,
            seq_len=seq_len,
            assignments=tuple(assignments or ()),
            media_roots=tuple(media_root or ()),
            transform=transform,
            workers=workers,
            max_rejects=max_rejects,
            limit=limit,
            force=force,
            reuse=reuse,
            gc_keep_days=keep_days if gc else None,
        )
        build(options, as_json=as_json, quiet=quiet)

    return command


for _stage, _help in _STAGES.items():
    app.command(_stage, help=_help)(_build_command(_stage))


@_command
def gc(
    directory: Directory,
    keep_days: KeepDays = 14,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be freed, and remove nothing.")] = False,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Remove old versions, and the files that only they need."""
    from mmprep.cli.building import collect_garbage

    collect_garbage(directory, keep_days=keep_days, dry_run=dry_run, as_json=as_json, quiet=quiet)


@_command
def export(
    directory: Directory,
    out: Annotated[str, Option("--out", "-o", metavar="FOLDER", help="A new or empty folder.")],
    version: VersionName = None,
    form: Annotated[
        Literal["dataset", "files"], Option("--as", help="A dataset, or plain media files with a manifest.")
    ] = "dataset",
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Copy one version to hand over, without rejected rows, history or local paths."""
    from mmprep.cli import handing_over

    handing_over.export(directory, out=out, version=version, form=form, as_json=as_json, quiet=quiet)


@_command
def erase(
    directory: Directory,
    what: Annotated[list[str], Argument(metavar="WHAT...", help="A media file, or a row's id.", show_default=False)],
    yes: Annotated[bool, Option("--yes", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove media files or rows from every version, cache and report, for good."""
    from mmprep.cli import handing_over

    handing_over.erase(directory, what, yes=yes, as_json=as_json)


@_command
def info(
    directory: Directory,
    rejects: Annotated[bool, Option("--rejects", help="List the rejected rows, each with its cause.")] = False,
    out: Annotated[
        str | None, Option("--out", "-o", metavar="FILE", help="Write the rejected rows as a manifest to fix.")
    ] = None,
    version: VersionName = None,
    as_json: AsJson = False,
) -> None:
    """Say what a dataset holds."""
    from mmprep.cli import inspecting

    inspecting.info(directory, version=version, as_json=as_json, rejects=rejects, out=out)


@_command
def versions(directory: Directory, as_json: AsJson = False) -> None:
    """List the versions that a dataset keeps, the current one first."""
    from mmprep.cli import history

    history.versions(directory, as_json=as_json)


@_command
def diff(
    directory: Directory,
    old: Annotated[
        str | None, Argument(metavar="OLD", help="The start of a fingerprint.  [default: the version before]")
    ] = None,
    new: Annotated[
        str | None, Argument(metavar="NEW", help="The start of another.  [default: the current version]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say what changed between two versions: samples, rejects, settings and tokens."""
    from mmprep.cli import history

    history.diff(directory, old, new, as_json=as_json)


@_command
def show(
    directory: Directory,
    sample: Annotated[str, Argument(metavar="SAMPLE", help="A number, counted from 0, or an id.")],
    frames: Annotated[str | None, Option(metavar="FILE", help="Save its frames as a contact sheet.")] = None,
    audio: Annotated[str | None, Option(metavar="FILE", help="Save its audio as a WAV file.")] = None,
    by_id: Annotated[bool, Option("--id", help="Take SAMPLE as an id even if it is a number.")] = False,
    split: Annotated[Literal["train", "validation"], Option(help="The split to look in.")] = "train",
    version: VersionName = None,
) -> None:
    """Print one sample as the model will see it."""
    from mmprep.cli import inspecting

    inspecting.show(directory, sample, version=version, split=split, by_id=by_id, frames=frames, audio=audio)


@_command
def report(
    directory: Directory,
    out: Annotated[
        str | None, Option("--out", "-o", metavar="FILE", help="The page.  [default: DIR/report.html]")
    ] = None,
    version: VersionName = None,
) -> None:
    """Write one self-contained HTML page about a dataset."""
    from mmprep.cli import inspecting

    inspecting.report(directory, version=version, out=out)


@_command
def verify(
    directory: Directory,
    reference: Annotated[
        int | None, Option(min=1, metavar="N", help="Also run N samples through the model's own pipeline.")
    ] = None,
    model: Annotated[str | None, Option(metavar="ID|DIR", help="Compare with this model's processor.")] = None,
    recipe_template: Annotated[
        bool, Option("--recipe-template", help="Compare using the recipe's chat template, not the model's.")
    ] = False,
    transform: Annotated[
        str | None, Option(metavar="FILE.py:FUNCTION", help="The transform that the dataset was built with.")
    ] = None,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Check every file, and name those that are damaged."""
    from mmprep.cli import verifying

    verifying.verify(
        directory,
        reference=reference,
        model=model,
        recipe_template=recipe_template,
        transform=transform,
        as_json=as_json,
        quiet=quiet,
    )


@_command
def processor(
    directory: Directory,
    out: Annotated[str, Option("--out", "-o", metavar="FOLDER", help="The trained model's folder, or a new one.")],
    model: Annotated[str | None, Option(metavar="ID|DIR", help="Start from this model's processor.")] = None,
    version: VersionName = None,
    as_json: AsJson = False,
) -> None:
    """Save the model's processor, set as the dataset was built."""
    from mmprep.cli import serving

    serving.processor(directory, out=out, model=model, version=version, as_json=as_json)


@_command
def recipes(
    name: Annotated[str | None, Argument(metavar="NAME", help="Print this one, ready to edit.")] = None,
    keys: Annotated[bool, Option("--keys", help="List the keys that a recipe and --set take.")] = False,
) -> None:
    """List the shipped recipes, or print one."""
    from mmprep.config.loading import find_recipe, shipped_recipes

    if keys:
        from mmprep.cli.recipe_keys import print_keys

        print_keys()
        return
    if name is not None:
        print(find_recipe(name).read_text(encoding="utf-8"), end="")
        return
    for each, path in shipped_recipes().items():
        print(f"{each:<14}", path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# "))
