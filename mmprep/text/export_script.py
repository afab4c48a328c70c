"""Run as a script: load a checkpoint's tokenizer with transformers, and save it as JSON.

transformers rebuilds a tokenizer from its class, so tokenizer.json alone may tokenize differently. Doing that once,
in a process of its own, spares every worker and every later build the seconds that its import takes.
"""

import json
import sys
from typing import Any

from mmprep.executors.worker import die_with_parent

WRITE_FAILED = 100  # The exit code is this plus the errno.


def export(folder: str) -> dict[str, Any]:
    sys.modules.update(torch=None, torchvision=None)  # type: ignore[call-overload]  # Not needed, and slow to import.
    from transformers import AutoTokenizer

    return describe(AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True))


def describe(tokenizer: Any) -> dict[str, Any]:
    """Return the fields of `TokenizerInfo`, with the tokenizer's definition in place of its file."""
    bare, wrapped = (tokenizer("a", add_special_tokens=add).input_ids for add in (False, True))
    if not bare:
        sys.exit("it has no vocabulary: save its tokenizer.json beside it")
    start = next(at for at in range(len(wrapped)) if wrapped[at : at + len(bare)] == bare)
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    pad = tokenizer.pad_token_id if tokenizer.pad_token_id is not None else tokenizer.eos_token_id
    languages: dict[str, str] = {}
    if "Whisper" in type(tokenizer).__name__:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        languages = TO_LANGUAGE_CODE
    return {
        "languages": languages,
        "tokenizer": backend.to_str(),
        "special_tokens": {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        "pad_token_id": pad or 0,
        "prefix_ids": wrapped[:start],
        "suffix_ids": wrapped[start + len(bare) :],
    }


def main(folder: str, result: str, parent: str) -> None:
    die_with_parent(int(parent))
    exported = export(folder)
    try:
        with open(result, "w", encoding="utf-8") as file:
            json.dump(exported, file)
    except OSError as error:
        sys.exit(WRITE_FAILED + (error.errno or 1))


if __name__ == "__main__":
    main(*sys.argv[1:])
