"""The command `processor` saves a dataset's processor, and prints what else serving needs."""

import shlex
from dataclasses import asdict

from mmprep.cli.output import print_json
from mmprep.dataset.reader import Reader, open_folder
from mmprep.serving.processor import SavedProcessor, save_processor
from mmprep.terminal.text import console, plain


def processor(directory: str, *, out: str, model: str | None, version: str | None, as_json: bool) -> None:
    saved = save_processor(Reader(open_folder(directory), version), out, model=model)
    if as_json:
        print_json(asdict(saved))
        return
    screen = console(stderr=False)
    revision = f" at {saved.revision}" if saved.revision else ""
    screen.print(plain(f"Saved the processor of {saved.model}{revision} in {saved.out}: {', '.join(saved.files)}"))
    for title, lines in _sections(saved).items():
        if lines:
            screen.print()
            screen.print(plain(title, "bold"))
            for line in lines:
                screen.print(plain(f"  {line}"))


def _sections(saved: SavedProcessor) -> dict[str, list[str]]:
    """Return the lines under each title. Arguments are Python literals, or words quoted for a shell."""
    arguments = saved.qwen_vl_utils | {
        "apply_chat_template": saved.template_arguments,
        "processor": saved.processor_arguments,
        "video_frames": saved.video_frames,
    }
    return {
        "Arguments for qwen-vl-utils and transformers" if saved.qwen_vl_utils else "Arguments for transformers": [
            f"{name}: {values!r}" for name, values in arguments.items() if values
        ],
        "Arguments for vLLM": [shlex.join(["vllm", "serve", "MODEL", *saved.vllm])] if saved.vllm else [],
        "Not carried over": [f"{caveat.code}: {caveat.message}" for caveat in saved.caveats],
    }
