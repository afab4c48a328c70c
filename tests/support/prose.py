"""Real text that every machine with our dependencies has: their documentation, comments and code."""

import sysconfig
from importlib.util import find_spec
from pathlib import Path

PACKAGES = ("numpy", "pyarrow", "rich", "huggingface_hub", "accelerate", "torch", "transformers")


def paragraphs():
    """Yield the paragraphs of Python's library and of some packages, none twice, and without their indentation."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    files += sorted(Path(sysconfig.get_path("stdlib"), "pydoc_data").glob("*.py"))
    for package in PACKAGES:
        files += sorted(Path(find_spec(package).origin).parent.rglob("*.py"))
    seen = set()
    for file in files:
        for block in file.read_text("utf-8", "replace").split("\n\n"):
            paragraph = "\n".join(line.strip() for line in block.strip().splitlines())
            if paragraph and paragraph not in seen:
                seen.add(paragraph)
                yield paragraph


def passages(characters):
    """Yield runs of paragraphs that have about so many characters."""
    run, length = [], 0
    for paragraph in paragraphs():
        run.append(paragraph[: 2 * characters])
        if (length := length + len(run[-1])) >= characters:
            yield "\n\n".join(run)
            run, length = [], 0
