"""From prepared images to the backbone's input."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image
from torch import Tensor

from fedduet.backbone.clip import Backbone
from fedduet.data.store import Store

CACHE_BYTES = 1 << 29


class Pixels:
    """The backbone's own preprocessing, cut in two: bytes on the host, floats on the device."""

    def __init__(self, store: Store, backbone: Backbone) -> None:
        self.store, self.device = store, backbone.device
        transform = image_transform_v2(PreprocessCfg(**backbone.preprocess), is_train=False)
        *self._geometry, _, normalise = transform.transforms
        self._size: tuple[int, int] = backbone.model.visual.image_size
        self._mean, self._std = (
            torch.tensor(values, device=self.device)[:, None, None]
            for values in (normalise.mean, normalise.std)
        )
        self._cache: dict[int, np.ndarray] = {}

    def load(self, rows: Sequence[int], crop: np.random.Generator | None = None) -> Tensor:
        """uint8 [B, H, W, 3] on the host; with `crop`, a random resized crop of each image."""
        images = [self._cropped(row, crop) if crop else self._plain(row) for row in rows]
        batch = torch.from_numpy(np.stack(images))
        return batch.pin_memory() if self.device.type == "cuda" else batch

    def finish(self, loaded: Tensor) -> Tensor:
        """Normalised [B, 3, H, W] on the device."""
        x = loaded.to(self.device, non_blocking=True).permute(0, 3, 1, 2).contiguous()
        return (x.float() / 255 - self._mean) / self._std

    def _plain(self, row: int) -> np.ndarray:
        if row in self._cache:
            return self._cache[row]
        image = self.store.image(row)
        for step in self._geometry:
            image = step(image)
        pixels = np.asarray(image)
        if len(self._cache) * pixels.nbytes < CACHE_BYTES:
            self._cache[row] = pixels
        return pixels

    def _cropped(self, row: int, rng: np.random.Generator) -> np.ndarray:
        # torchvision's crop draws from the global generator, which a loading thread must not touch.
        image = self.store.image(row)
        area = rng.uniform(0.9, 1)
        stretch = math.exp(rng.uniform(math.log(area), -math.log(area)))
        width = min(image.width, image.width * math.sqrt(area * stretch))
        height = min(image.height, image.height * math.sqrt(area / stretch))
        left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
        box = (left, top, left + width, top + height)
        return np.asarray(image.resize(self._size[::-1], Image.Resampling.BICUBIC, box))
