"""Write a small dataset of shapes, still and moving, with true captions: python make_demo_data.py FOLDER"""

import json
import sys
from itertools import product
from pathlib import Path

import av
from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "orange")
SHAPES = ("circle", "square", "triangle")
MOVES = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}


def picture(colour, shape, x=160, y=120, radius=36):
    canvas = Image.new("RGB", (320, 240), "white")
    draw = ImageDraw.Draw(canvas)
    if shape == "circle":
        draw.circle((x, y), radius, colour)
    else:
        draw.regular_polygon((x, y, radius * 1.3), 4 if shape == "square" else 3, fill=colour)
    return canvas


def write_video(path, colour, shape, move):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=12, width=320, height=240)
        for step in range(-18, 18):
            frame = picture(colour, shape, 160 + 4 * step * move[0], 120 + 4 * step * move[1])
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def row(*texts, **media):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)], **media}


def main(folder):
    (folder / "media").mkdir(parents=True, exist_ok=True)
    (folder / "clips").mkdir(exist_ok=True)  # The videos lie here, each beside its caption.
    rows = []
    for number, (colour, shape) in enumerate(product(COLOURS, SHAPES)):
        name, way = f"media/{colour}-{shape}", list(MOVES)[number % 4]
        picture(colour, shape).save(folder / f"{name}.png")
        clip, caption = f"clips/{colour}-{shape}", f"The {colour} {shape} moves {way}."
        write_video(folder / f"{clip}.mp4", colour, shape, MOVES[way])
        (folder / f"{clip}.txt").write_text(caption)
        rows += [
            row(
                "<image>What shape is this?", f"A {shape}.", "What colour?", f"It is {colour}.", images=[f"{name}.png"]
            ),
            row("<video>What happens?", caption, videos=[f"{clip}.mp4"]),
        ]
    rows.append(row("How many sides has a triangle?", "Three."))
    (folder / "manifest.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    print(f"Wrote {len(rows)} rows to {folder / 'manifest.jsonl'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
