"""The command line. Commands import their work when they run, so that `--help` is quick."""


def main() -> None:
    from mmprep.cli.commands import app

    app(prog_name="mmprep")
