"""The boxes that the model is given are drawn on a picture."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from mmprep.rows.parsed import Outline

_COLOURS = ("#ff3b30", "#00c853", "#40a9ff", "#ffd600", "#e070ff", "#00e5ff")
_POINT_RADIUS = 5
_NAME_CHARACTERS = 40


def draw_outlines(picture: Image.Image, outlines: Sequence[Outline]) -> None:
    """Draw on the picture itself. Boxes of one name have one colour."""
    if not outlines:
        return
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(14)
    colours: dict[str, str] = {}
    for outline in outlines:
        colour = colours.setdefault(outline.name, _COLOURS[len(colours) % len(_COLOURS)])
        last_pixels = (picture.width - 1, picture.height - 1) * 2
        corners = [round(share * last) for share, last in zip(outline.shares, last_pixels, strict=False)]
        left, top = corners[:2]
        if len(corners) == 2:
            left, top = left - _POINT_RADIUS, top - _POINT_RADIUS
            draw.ellipse((left, top, left + 2 * _POINT_RADIUS, top + 2 * _POINT_RADIUS), colour, "black")
        else:
            draw.rectangle(corners, outline=colour, width=2)
        if name := " ".join(outline.name.split())[:_NAME_CHARACTERS]:
            _, _, width, height = draw.textbbox((2, 0), name, font)
            x, y = max(min(left, picture.width - width - 2), 0), max(top - height - 1, 0)
            draw.rectangle((x, y, x + width + 2, y + height), colour)
            draw.text((x + 2, y), name, "black", font)
