"""The media, rows and recipes that the fixtures were made from. The tests read the stored files, not this module."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet

from tests.release.stored import HERE
from tests.support.media import chirp, scene, write_sound, write_video
from tests.support.rows import chat, image_row, video_row, write_rows


@dataclass(frozen=True)
class Case:
    """One tiny dataset. `settings` maps the recipe's dotted keys to their values."""

    settings: dict
    rows: list
    is_parquet: bool = False

    def write(self, name, folder):
        """Write the recipe and the manifest. A Parquet manifest holds its images' bytes."""
        lines = [f"{key} = {_toml(value)}\n" for key, value in self.settings.items()]
        (folder / "recipes" / f"{name}.toml").write_text("".join(lines))
        if not self.is_parquet:
            write_rows(folder / "manifests" / f"{name}.jsonl", self.rows)
            return
        records = []
        for row in self.rows:
            images = [{"bytes": (folder / "media" / path).read_bytes(), "path": None} for path in row.get("images", [])]
            records.append({"videos": None, "score": None} | row | {"images": images})
        parquet.write_table(pa.Table.from_pylist(records), folder / "manifests" / f"{name}.parquet")


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def _audio(seconds, rate, seed):
    """Return a tone with some noise, without which most of a spectrogram would be rounding error."""
    tone = chirp(seconds, rate, start_hertz=200 + 150 * seed)
    return tone + np.random.default_rng(seed).normal(0, 0.02, len(tone))


MEDIA_MAKERS = {
    "wide.jpg": lambda path: scene(70, 36, 1).save(path, quality=90),
    "tall.png": lambda path: scene(24, 50, 2).save(path),
    "square.webp": lambda path: scene(40, 40, 3).save(path),
    "bars.mp4": lambda path: write_video(path, 30, (48, 32), options={"g": "10"}),
    "upright.mp4": lambda path: write_video(path, 24, (32, 48), fps="30000/1001", seed=3),
    "talk.mkv": lambda path: write_sound(path, _audio(0.3, 8000, 3), 8000, codec="flac", with_video=True),
    "short.wav": lambda path: write_sound(path, _audio(0.2, 16_000, 0)),
    "stereo.flac": lambda path: write_sound(path, [_audio(0.3, 8000, 1), _audio(0.3, 8000, 2)], 8000, codec="flac"),
    "long.flac": lambda path: write_sound(path, _audio(1.1, 8000, 4), 8000, codec="flac"),
    "broken.png": lambda path: path.write_bytes(b"This is not an image."),
}

_TEXT_ROWS = [
    chat("What is 2 + 2?", "4", "And 3 + 3?", "It is 6.", id="sums"),
    {"instruction": "Translate.", "input": "Füchse 狐", "output": "Foxes", "history": [["Hi", "Hello"]]},
    {"conversations": [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "A fox."}], "system": "Be brief."},
]
_VISION_ROWS = [
    image_row("wide.jpg", score=0.5),
    chat("Compare <image> with <image>.", "They differ.", images=["wide.jpg", "tall.png"]),
    chat("This row has no tag.", "It gets a warning.", images=["tall.png"]),
    video_row("bars.mp4"),
    chat("<video><image>", "Both.", videos=["bars.mp4"], images=["tall.png"]),
]
_BAD_ROWS = [image_row("gone.png"), image_row("broken.png")]
_COUNTING_ROWS = [chat(f"What follows {number}?", str(number + 1)) for number in range(10)]
_LONG_ROW = chat("<image>Count.", " ".join(map(str, range(150))), images=["wide.jpg"])
_LONG_QUESTION_ROW = chat("<image>" + "Well? " * 60 + "<image>", "Yes.", images=["wide.jpg", "tall.png"])

_TOOL_ROW = {
    "tools": [{"type": "function", "function": {"name": "zoom", "parameters": {"type": "object"}}}],
    "messages": [
        {"role": "user", "content": "<image>Look closer."},
        {
            "role": "assistant",
            "tool_calls": [{"type": "function", "function": {"name": "zoom", "arguments": {"x": 2}}}],
        },
        {"role": "tool", "content": "A fox."},
        {"role": "assistant", "content": "It is a fox."},
    ],
    "images": ["wide.jpg"],
}
_TOOL_TEMPLATE = """
{%- if tools -%}{{ "<|im_start|>system\\n" ~ tools | tojson ~ "<|im_end|>\\n" }}{%- endif -%}
{%- for turn in messages -%}
  {{- "<|im_start|>" ~ turn.role ~ "\\n" -}}
  {%- for part in ([{"type": "text", "text": turn.content}] if turn.content is string else turn.content) -%}
    {{- part.text if part.type == "text" else "<|vision_start|><|" ~ part.type ~ "_pad|><|vision_end|>" -}}
  {%- endfor -%}
  {%- for call in turn.tool_calls or [] -%}{{ "<tool_call>" ~ call.function | tojson ~ "</tool_call>" }}{%- endfor -%}
  {{- "<|im_end|>\\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\\n" }}{%- endif -%}
"""
_REASONING_ROW = {
    "messages": [
        {"role": "user", "content": "Is 7 prime?"},
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Nothing divides it."},
    ]
}


def _model(name):
    return {"model": f"{HERE}/checkpoints/{name}"}


def _qwen(name, *, token_side, tokens=2, frames=4):
    """Return settings that give an image at most `tokens` tokens, and a video about one token for each time step."""
    pixels = token_side**2
    images = {"image.min_pixels": pixels, "image.max_pixels": tokens * pixels}
    videos = {"video.min_pixels": pixels, "video.max_pixels": 2 * pixels, "video.num_frames": frames}
    return _model(name) | images | videos


def _grouped(rows):
    return [row | {"meta": {"topic": "ab"[number % 2]}} for number, row in enumerate(rows)]


def _windows(*bounds):
    return [{"start_frame": start, "end_frame": end, "caption": f"From frame {start}."} for start, end in bounds]


CASES = {
    "qwen2_vl-split-groups": Case(
        _qwen("qwen2_vl", token_side=28)
        | {"split.validation": 0.3, "bucket.group_by": "meta.topic", "pack.seq_len": 200, "seed": 3},
        [*_grouped([*_TEXT_ROWS, *_VISION_ROWS, *_COUNTING_ROWS, *_BAD_ROWS]), "{not json"],
    ),
    "qwen2_5_vl-jpeg-tools-cut": Case(
        _qwen("qwen2_5_vl", token_side=28, tokens=6)
        | {"decode.store": "jpeg", "prompt.chat_template": _TOOL_TEMPLATE}
        | {"pack.seq_len": 256, "pack.overlong": "right", "pack.align": 8},
        [*_TEXT_ROWS, *_VISION_ROWS, _TOOL_ROW, _LONG_ROW],
    ),
    "qwen3_vl-chunks": Case(
        _model("qwen3_vl")
        | {"image.min_pixels": 4096, "image.max_pixels": 8192, "video.min_pixels": 4096, "video.max_pixels": 4096}
        | {"video.num_frames": 4, "pack.seq_len": 160}
        | {"chunks.max_tokens": 24, "chunks.focus_size": 2, "chunks.focus_pool": "center"},
        [*_TEXT_ROWS, *_VISION_ROWS],
    ),
    "qwen3_vl-prompt": Case(
        _qwen("qwen3_vl", token_side=32)
        | {"task": "prompt", "bucket.group_by": "kind", "pack.seq_len": 200}
        | {"prompt.template": "{{ content }} {{ hint }}", "prompt.response_prefix": "<think>"},
        [
            {
                "problem": "<image>Find x.",
                "answer": "4",
                "images": ["wide.jpg"],
                "kind": "maths",
                "hint": "It is even.",
            },
            {
                "prompt": [{"role": "user", "content": "Find y."}],
                "reward_model": {"ground_truth": [1]},
                "kind": "maths",
            },
            {"problem": "Find z.", "answer": 7, "kind": "maths", "hint": "It is odd.", "index": "taken"},
            video_row({"video": "bars.mp4", "video_start": 1, "video_end": 2.5}, kind="video", hint="Look."),
            video_row({"video": ["wide.jpg", "wide.jpg"], "sample_fps": 2}, kind="video", hint="Look again."),
            image_row("tall.png", kind="maths", hint="Look."),
            image_row("tall.png", kind=["not", "text"]),
        ],
    ),
    "qwen3_5-buckets-left-cut": Case(
        _qwen("qwen3_5", token_side=32) | {"bucket.count": 2, "pack.seq_len": 200, "pack.overlong": "left"},
        [*_TEXT_ROWS, *_VISION_ROWS, _REASONING_ROW, _LONG_QUESTION_ROW],
    ),
    "smolvlm-parquet": Case(
        _model("smolvlm") | {"pack.seq_len": 320},
        [_TEXT_ROWS[0], *_VISION_ROWS, image_row("square.webp"), image_row("broken.png")],
        is_parquet=True,
    ),
    "llava_next": Case(
        _model("llava_next") | {"video.num_frames": 2, "pack.seq_len": 320, "prompt.train_on": "last"},
        [*_TEXT_ROWS[:2], *_VISION_ROWS, image_row("square.webp"), _LONG_ROW],
    ),
    "qwen2_audio": Case(
        _model("qwen2_audio") | {"audio.overlong": "cut", "pack.seq_len": 220},
        [
            *_TEXT_ROWS,
            chat("<audio>What is this?", "A tone.", audios=["short.wav"]),
            chat("<audio>And <audio>?", "Two tones.", audios=["stereo.flac", "short.wav"]),
            chat("<audio>Is it long?", "Too long.", audios=["long.flac"]),
            image_row("wide.jpg"),
        ],
    ),
    "whisper-asr": Case(
        _model("whisper") | {"task": "asr", "bucket.count": 2, "bucket.budget": 0.6},
        [
            {"audio_filepath": "short.wav", "text": "Good morning.", "speaker": 3},
            {"audio_filepath": "stereo.flac", "text": "Guten Morgen.", "language": "de"},
            *(
                {"audio_filepath": "long.flac", "offset": number / 4, "duration": 0.1, "text": f"Part {number}."}
                for number in range(4)
            ),
            {"audio_filepath": "long.flac", "text": "This is longer than the window."},
            {"audio_filepath": "short.wav", "text": "Nobody speaks this.", "language": "xx"},
        ],
    ),
    "composed": Case(
        {"composed.tokenizer": f"{HERE}/checkpoints/tokenizer", "composed.image_processor": "tiled"}
        | {"composed.image_size": 16, "composed.patch_size": 8}
        | {"video.num_frames": 2, "video.with_audio": True, "pack.seq_len": 192},
        [
            *_TEXT_ROWS,
            *_VISION_ROWS,
            video_row("talk.mkv"),
            chat("<audio><image>Do they match?", "No.", audios=["short.wav"], images=["square.webp"]),
        ],
    ),
    "clips": Case(
        {"task": "clips", "clips.table": {"tiny": {"4:3": [24, 16], "1:1": [16, 16]}}, "clips.resolution": "tiny"}
        | {"clips.num_frames": 3, "clips.fit": "crop", "clips.windows": "all", "clips.context_frame": True}
        | {"bucket.max_samples": 2},
        [
            {"video": "bars.mp4", "t2w_windows": _windows((0, 9), (9, 16), (16, 24), (24, 30)), "score": 0.5},
            {"video": "upright.mp4", "t2w_windows": _windows((0, 10), (10, 20), (20, 24))},
            {"video": "upright.mp4", "caption": "The whole file."},
            {"video": "bars.mp4", "t2w_windows": _windows((0, 2))},
        ],
    ),
}
