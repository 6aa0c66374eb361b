"""Pictures of particle worlds."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

_SIDE = 480
_SUPERSAMPLING = 2
_OPACITY = 200


def draw_discs(
    centres: np.ndarray,
    radii: np.ndarray,
    colors: np.ndarray,
    half_range: float,
    captions: Sequence[str] = (),
    lines: Sequence[Sequence[np.ndarray]] = (),
) -> np.ndarray:
    """Draw lines, then translucent discs, later ones on top. The view extends ``half_range`` from the origin."""
    side = _SIDE * _SUPERSAMPLING
    image = Image.new("RGB", (side, side), "white")
    pen = ImageDraw.Draw(image, "RGBA")
    pixels_per_unit = side / (2 * half_range)

    def to_pixels(point: np.ndarray) -> tuple[float, float]:
        # An image's y grows downwards.
        return side / 2 + point[0] * pixels_per_unit, side / 2 - point[1] * pixels_per_unit

    for ends in lines:
        pen.line([to_pixels(end) for end in ends], fill="red", width=4)
    for centre, radius, color in zip(centres, radii * pixels_per_unit, colors, strict=True):
        x, y = to_pixels(centre)
        left = x - radius
        top = y - radius
        fill = (*np.clip(color * 255, 0, 255).astype(int).tolist(), _OPACITY)
        pen.ellipse((left, top, left + 2 * radius, top + 2 * radius), fill=fill, outline="black", width=_SUPERSAMPLING)
    for line, caption in enumerate(captions):
        pen.text((16, side - 40 * (line + 1)), caption, fill="black", font_size=28)
    return np.array(image.reduce(_SUPERSAMPLING))
