"""Store the cases that are not stored yet, as the release builds and reads them.

The fixtures stand for what users have on disk, so a stored file is never made again, and nothing is made with newer
code. To add a case, add it to `cases.py`, and run this in the repository's root:

    release=$(mktemp -d)
    git archive 8570c33ed1685af5cb77bf3f5ca60e6a179399f4 mmprep | tar -x -C "$release"
    PYTHONPATH="$release:$PWD" .venv/bin/python -P -m tests.release.make_fixtures
"""

import gzip
import json
import shutil
import sys
import tempfile
from pathlib import Path

import mmprep
from tests.release.stored import INPUT_FOLDERS, RELEASE_COMMIT, STORED, build_with_release, is_release, stored_cases

PACKAGE = Path(mmprep.__file__).parent


def main():
    """Make the missing cases in a scratch folder, and store them once all have been made."""
    if not is_release(PACKAGE):
        sys.exit(f"{PACKAGE} is not the release's code. Put that of commit {RELEASE_COMMIT} first on PYTHONPATH.")
    from tests.release.cases import CASES

    with tempfile.TemporaryDirectory(prefix="mmprep-release-") as scratch:
        folder = Path(scratch)
        _gather_inputs(folder)
        for name in sorted(CASES.keys() - set(stored_cases())):
            CASES[name].write(name, folder)
            _build_and_observe(folder, name)
        shutil.copytree(folder, STORED, dirs_exist_ok=True, copy_function=_copy_if_new)


def _gather_inputs(folder):
    from tests.release.cases import MEDIA_MAKERS
    from tests.release.tiny_checkpoints import MAKERS

    for name in (*INPUT_FOLDERS, "expected"):
        if (STORED / name).exists():
            shutil.copytree(STORED / name, folder / name)
        (folder / name).mkdir(exist_ok=True)
    for name, make in MEDIA_MAKERS.items():
        path = folder / "media" / name
        if not path.exists():
            make(path)
    for name, make in MAKERS.items():
        path = folder / "checkpoints" / name
        if not path.exists():
            path.mkdir()
            make(name, path)


def _build_and_observe(folder, case):
    from tests.release import observing

    summary = build_with_release(PACKAGE, folder, case)
    dataset = folder / "datasets" / case
    states = observing.saved_states(dataset)
    expected = {
        "summary": {key: value for key, value in summary.items() if key not in ("out", "seconds")},
        "loader": observing.loader_notes(dataset),
        "orders": observing.order_notes(dataset),
        "states": states,
        "resumed": observing.resumed_notes(dataset, states),
    }
    (folder / "expected" / f"{case}.json.gz").write_bytes(gzip.compress(json.dumps(expected).encode(), mtime=0))
    print(case, {key: summary[key] for key in ("splits", "packs", "rejects", "warnings")})


def _copy_if_new(source, target):
    if not Path(target).exists():
        shutil.copy(source, target)


if __name__ == "__main__":
    main()
