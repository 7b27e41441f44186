"""Restyled copies of the demo's digit pairs, which stand in for domains."""

import io
from collections.abc import Callable
from functools import partial

from PIL import Image, ImageFilter, ImageOps

from fedduet.data.source import Entry

STYLES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "plain": lambda image: image,
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(0.8)),
    "tinted": lambda image: ImageOps.colorize(image, "navy", "yellow"),
    "tilted": lambda image: image.rotate(8, Image.Resampling.BILINEAR),
    "stark": lambda image: image.point(lambda level: 255 * (level > 110)),
    "inverted": ImageOps.invert,
}


def restyled(entry: Entry, part: int) -> Entry:
    """`entry` in the style numbered `part`."""
    return entry._replace(load=partial(_load, entry, list(STYLES)[part]), part=part)


def _load(entry: Entry, style: str) -> bytes:
    buffer = io.BytesIO()
    STYLES[style](Image.open(io.BytesIO(entry.load()))).save(buffer, "PNG")
    return buffer.getvalue()
