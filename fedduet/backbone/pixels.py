"""From prepared images to the backbone's input."""

import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image
from torch import Tensor

from fedduet.backbone.clip import Backbone
from fedduet.core.errors import UserError
from fedduet.core.seeds import derive
from fedduet.data.store import Store

HELD_BYTES = 2 << 30
"""The most that a dataset may take in order to be held on the device."""


def whole_pixel_box(width: int, height: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
    """Left, top, right and bottom, distributed as in `RandomResizedCrop(scale=(0.9, 1))`.

    Test images need this very crop. On CIFAR's 32 pixels, CLIP scores about two points more under
    one that may start between two pixels.
    """
    for _ in range(10):
        area = width * height * rng.uniform(0.9, 1)
        ratio = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = int(rng.integers(width - across + 1)), int(rng.integers(height - down + 1))
            return left, top, left + across, top + down
    # No draw has fitted, so take the largest central part with a ratio in that range.
    across, down = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


class Pixels:
    """The backbone's own preprocessing, cut in two: bytes on the host, floats on the device.

    With `crop_tests`, each test image has a random crop, which is drawn from the image's bytes.
    """

    def __init__(self, store: Store, backbone: Backbone, crop_tests: bool = False) -> None:
        self.store, self.device, self._crop_tests = store, backbone.device, crop_tests
        self._config = PreprocessCfg(**backbone.preprocess)
        if self._config.resize_mode != "shortest" and store.cropped:
            raise UserError(
                f"this backbone expects whole images (resize_mode {self._config.resize_mode}), and "
                "photographs are stored centre-cropped. Choose one that crops, as OpenAI's do."
            )
        *self._geometry, _, normalise = image_transform_v2(self._config, is_train=False).transforms
        self._size: tuple[int, int] = backbone.model.visual.image_size
        self._mean, self._std = (
            torch.tensor(values, device=self.device)[:, None, None]
            for values in (normalise.mean, normalise.std)
        )

    @cached_property
    def held(self) -> Tensor | None:
        """The whole store as uint8 [N, S, S, 3] on the device, if it is equal squares that fit."""
        side = self.store.image(0).width
        plain_resize = self._size[0] == self._size[1] and self._config.interpolation == "bicubic"
        if not plain_resize or len(self.store) * 3 * side**2 > HELD_BYTES:
            return None
        images = np.empty((len(self.store), side, side, 3), np.uint8)
        for row in range(len(images)):
            image = self.store.image(row)
            if image.size != (side, side):
                return None
            images[row] = np.asarray(image)
        return torch.from_numpy(images).to(self.device)

    def held_bytes(self) -> int:
        held = vars(self).get("held")
        return 0 if held is None else held.nbytes

    def crops(self, rows: Sequence[int] | np.ndarray) -> bool:
        """Whether any of these is a test image that is cropped, and so cannot come from `held`."""
        return self._crop_tests and bool(self.store.is_test[rows].any())

    def digest(self, row: int) -> bytes:
        """Images with the same digest have the same pixels."""
        mark = b"cropped at whole pixels" if self.crops([row]) else b""
        return hashlib.sha256(mark + self.store.encoded(row)).digest()

    def load(self, rows: Sequence[int], crop: np.random.Generator | None = None) -> Tensor:
        """uint8 [B, H, W, 3] on the host; with `crop`, a random resized crop of each image."""
        pinned, (height, width) = self.device.type == "cuda", self._size
        batch = torch.empty(len(rows), height, width, 3, dtype=torch.uint8, pin_memory=pinned)
        out = batch.numpy()
        if crop or self.crops(rows) or height != width or not self.store.squares(rows, height, out):
            draws = [crop.random(4).tolist() for _ in rows] if crop else []
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Pillow frees the GIL
                images = (
                    pool.map(self._cropped, rows, draws) if crop else pool.map(self._plain, rows)
                )
                np.stack(list(images), out=out)
        return batch

    def finish(self, loaded: Tensor) -> Tensor:
        """Loaded or held images -> normalised [B, 3, H, W] on the device."""
        x = loaded.to(self.device, non_blocking=True).permute(0, 3, 1, 2).contiguous().float()
        if x.shape[2:] != self._size:
            # As Pillow does it: across, then down, and each rounded to bytes.
            for size in ((x.shape[2], self._size[1]), self._size):
                x = F.interpolate(x, size, mode="bicubic", antialias=True)
                x = x.add_(0.5).floor_().clamp_(0, 255)
        return (x / 255 - self._mean) / self._std

    def _plain(self, row: int) -> np.ndarray:
        image = self.store.image(row)
        if self.crops([row]):
            box = whole_pixel_box(*image.size, derive("test crop", self.digest(row).hex()))
            return np.asarray(image.crop(box).resize(self._size[::-1], Image.Resampling.BICUBIC))
        for step in self._geometry:
            image = step(image)
        return np.asarray(image)

    def _cropped(self, row: int, draws: Sequence[float]) -> np.ndarray:
        """`draws` are four numbers from 0 to 1."""
        # torchvision's crop draws from the global generator, which a loading thread must not touch.
        image = self.store.image(row)
        area = 0.9 + (1 - 0.9) * draws[0]
        stretch = math.exp(math.log(area) - 2 * math.log(area) * draws[1])
        width = min(image.width, image.width * math.sqrt(area * stretch))
        height = min(image.height, image.height * math.sqrt(area / stretch))
        left, top = (image.width - width) * draws[2], (image.height - height) * draws[3]
        box = (left, top, left + width, top + height)
        return np.asarray(image.resize(self._size[::-1], Image.Resampling.BICUBIC, box))
