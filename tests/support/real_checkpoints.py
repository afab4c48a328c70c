"""Qwen's real settings, templates and vocabulary, put together from files that are not part of the project."""

import json
import shutil

import tokenizers


def assemble(name, source, folder):
    """Make `folder` a checkpoint without weights. `source` has a folder for each model, and Qwen2's vocabulary."""
    shutil.copytree(source / name.removesuffix("-thinking"), folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    if name.endswith("-thinking"):
        (folder / "chat_template.json").unlink()
        shutil.copyfile(source / name / "chat_template.jinja", folder / "chat_template.jinja")
    if name == "qwen3.5":
        _rebuild_vocabulary(source / "vocabulary/vocab.json", folder)
    else:
        for file in ("vocab.json", "merges.txt"):
            shutil.copyfile(source / "vocabulary" / file, folder / file)
    return str(folder)


def _rebuild_vocabulary(older, folder):
    """Qwen3.5's vocabulary is the 256 bytes, a token for each merge, and fillers up to its first special token."""
    ids = json.loads(older.read_bytes())
    merges = [tuple(line.split(" ")) for line in (folder / "merges.txt").read_text(encoding="utf-8").splitlines()]
    tokens = sorted(ids, key=ids.get)[:256] + ["".join(pair) for pair in merges]
    tokens += [f"<filler{number}>" for number in range(len(tokens), 248_044)]
    model = tokenizers.models.BPE({token: number for number, token in enumerate(tokens)}, merges)
    tokenizers.Tokenizer(model).save(str(folder / "tokenizer.json"))  # Its tokenizer's class reads no vocab.json.
