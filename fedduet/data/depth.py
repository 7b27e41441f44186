"""Images of more than 8 bits, whose values seldom fill their type."""

import io
from collections.abc import Iterable

import numpy as np
from PIL import Image

from fedduet.core.errors import UserError

FULL = 65535.0
LEVELS = (255.0, 1023.0, 4095.0, 16383.0, FULL)


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def white_level(images: Iterable[tuple[str, bytes]], cure: str) -> float | None:
    """The least usual range that holds all the deep ones, so that they keep their differences.

    None if no image is deep.
    """
    highest, floats = None, False
    for name, encoded in images:
        try:
            image = Image.open(io.BytesIO(encoded))
            values = np.asarray(image) if is_deep(image) else None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            continue  # preparing it names the fault
        if values is not None:
            if not 0 <= values.min() <= values.max() <= FULL:
                span = f"{values.min():g} to {values.max():g}"
                raise UserError(f"{name} has values from {span}, so white is unknown. Set {cure}.")
            highest, floats = max(highest or 0, float(values.max())), floats or image.mode == "F"
    if highest is None:
        return None
    if floats and 1.001 < highest < 32:
        raise UserError(f"the images' values end at {highest:g}, so white is unknown. Set {cure}.")
    return 1.0 if floats and highest <= 1.001 else next(top for top in LEVELS if highest <= top)


def eight_bits(image: Image.Image, white: float) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, np.float64)).clip(0, white)
    scaled = values // 256 if white == FULL else np.rint(values * (255 / white))
    return Image.fromarray(scaled.astype(np.uint8))
