"""The command line. Commands import their work when they run, so that `--help` is quick."""


def main() -> None:
    from mmprep.cli.streams import open_closed_streams

    open_closed_streams()  # before an import can open a file
    from mmprep.cli.commands import app

    app(prog_name="mmprep")
