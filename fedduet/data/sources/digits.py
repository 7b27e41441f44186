"""The demo's data: the numbers 00 to 99, each composed of two handwritten digits.

The digits are those that scikit-learn ships (Alpaydin and Kaynak, "Optical Recognition of
Handwritten Digits", UCI, 1998). Training and test numbers use different source images.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from fedduet.core.seeds import derive
from fedduet.data.source import Contents, Entry, Size, Source, png

CLASSES = [f"{number:02}" for number in range(100)]
PER_CLASS = {"train": 100, "test": 50}

SOURCE = Source(
    label="Digit pairs",
    size=Size(100, 10_000, 5000, image_kb=0.3),
    archives=(),
    class_order=tuple(derive("digit order").permutation(100).tolist()),
)


def compose(tens: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Two [..., 8, 8] digits side by side, stretched to a square [..., 16, 16]."""
    return np.concatenate([tens, units], axis=-1).repeat(2, axis=-2)


@contextmanager
def read() -> Iterator[Contents]:
    from sklearn.datasets import load_digits  # slow to import, and planning needs only SOURCE

    digits = load_digits()
    images = (digits.images * (255 / 16)).astype(np.uint8)
    cut = 2 * len(images) // 3

    def entries(split: str, part: slice) -> Iterator[Entry]:
        pools = [images[part][digits.target[part] == digit] for digit in range(10)]
        for number, name in enumerate(CLASSES):
            rng = derive("digits", split, number)
            tens, units = (rng.choice(pools[d], PER_CLASS[split]) for d in divmod(number, 10))
            for i, image in enumerate(compose(tens, units)):
                yield Entry(f"{split}_{name}_{i:03}.png", number, partial(png, image))

    yield Contents(CLASSES, entries("train", slice(cut)), entries("test", slice(cut, None)))
