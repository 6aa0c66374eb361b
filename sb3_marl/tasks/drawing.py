"""Pictures of particle worlds."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

_SIDE = 480
_SUPERSAMPLING = 2


def draw_discs(
    centres: np.ndarray,
    radii: np.ndarray,
    colors: np.ndarray,
    reach: float,
    captions: Sequence[str] = (),
    lines: Sequence[Sequence[np.ndarray]] = (),
) -> np.ndarray:
    """Draw lines, then translucent discs, later ones on top, in a view that extends ``reach`` from the origin."""
    side = _SIDE * _SUPERSAMPLING
    image = Image.new("RGB", (side, side), "white")
    pen = ImageDraw.Draw(image, "RGBA")
    pixels_per_unit = side / (2 * reach)
    for ends in lines:
        pen.line([(side / 2 + x * pixels_per_unit, side / 2 - y * pixels_per_unit) for x, y in ends], "red", 4)
    for (x, y), radius, color in zip(centres, radii * pixels_per_unit, colors, strict=True):
        left, top = side / 2 + x * pixels_per_unit - radius, side / 2 - y * pixels_per_unit - radius
        fill = (*np.clip(color * 255, 0, 255).astype(int).tolist(), 200)
        pen.ellipse((left, top, left + 2 * radius, top + 2 * radius), fill=fill, outline="black", width=_SUPERSAMPLING)
    for line, caption in enumerate(captions):
        pen.text((16, side - 40 * (line + 1)), caption, fill="black", font_size=28)
    return np.array(image.reduce(_SUPERSAMPLING))
