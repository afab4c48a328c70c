"""An example of each of a version's warnings."""

import pyarrow.compute as compute

from mmprep.dataset.folder import Folder
from mmprep.dataset.index import index_batches
from mmprep.dataset.version import SPLITS, Version


def warning_examples(folder: Folder, version: Version) -> dict[str, str]:
    """Return, by code, the first sample's place and what happened to it."""
    left = list(version.counts["warnings"])
    examples: dict[str, str] = {}
    for split in SPLITS if left else ():
        for batch in index_batches(folder, version.samples_file(split)):
            if not left:
                return examples
            notes = batch["warnings"].flatten()
            for code in list(left):
                if (at := compute.index(compute.starts_with(notes, f"{code}:"), True).as_py()) >= 0:
                    row = compute.list_parent_indices(batch["warnings"])[at].as_py()
                    examples[code] = (
                        f"{batch['source'][row]}:{batch['line'][row]}{notes[at].as_py().removeprefix(code)}"
                    )
                    left.remove(code)
    return examples
