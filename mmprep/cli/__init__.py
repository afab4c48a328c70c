"""The command line. Commands import their work when they run, so that `--help` is quick."""


def main() -> None:
    from mmprep.cli.streams import open_closed_streams

    open_closed_streams()  # before an import can open a file
    import gc

    from mmprep.cli.commands import app

    try:
        app(prog_name="mmprep")
    finally:
        gc.freeze()  # Python would otherwise search all its objects for garbage, several times, as it ends.
