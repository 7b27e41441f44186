"""Images as a method sees them: a client's shard or a test stream, in batches on the device."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from fedduet.backbone.clip import Backbone
from fedduet.backbone.pixels import Pixels
from fedduet.data.store import Store

INFERENCE_BATCH = 100
_LOADER = ThreadPoolExecutor(1, "images")


class Images:
    """A store, a backbone, and the cached features by name, if the method asked for them."""

    def __init__(
        self,
        store: Store,
        backbone: Backbone,
        features: Callable[[str], np.ndarray] | None = None,
        crop_tests: bool = False,
    ) -> None:
        self.store, self.backbone = store, backbone
        self.pixels = Pixels(store, backbone, crop_tests)
        self._features = cache(features) if features else None

    def features(self, name: str) -> np.ndarray:
        if self._features is None:
            raise TypeError("a method that reads frozen features declares About(features=True)")
        return self._features(name)


class Examples:
    """Some rows of the store. A test stream has no `labels`; `augment` crops when shuffling."""

    def __init__(
        self,
        images: Images,
        rows: np.ndarray,
        labels: np.ndarray | None = None,
        augment: bool = False,
    ) -> None:
        self.images, self.rows, self.augment = images, rows, augment
        self.device = images.backbone.device
        self._labels = None if labels is None else torch.as_tensor(labels, device=self.device)
        self._frozen: dict[str, Tensor] = {}
        self._memos: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def device_rows(self) -> Tensor:
        return torch.from_numpy(self.rows).to(self.device)

    @property
    def count(self) -> Tensor:
        """The number of images, ready for a message."""
        return torch.tensor(len(self))

    @property
    def labels(self) -> Tensor:
        """Positions [N] in the task's classes."""
        if self._labels is None:
            raise TypeError("test labels are not given to methods")
        return self._labels

    def frozen(self, name: str) -> Tensor:
        """One of `Backbone.frozen_features` for all the images, uncropped: [N, ...]."""
        if name not in self._frozen:
            # Counted from the end, since a cache of the test images alone has only the last rows.
            values = self.images.features(name)[self.rows - len(self.images.store)]
            self._frozen[name] = torch.from_numpy(values).to(self.device)
        return self._frozen[name]

    def held_bytes(self) -> int:
        """Of the images and frozen features that are kept on the device to save time."""
        return self.images.pixels.held_bytes() + sum(x.nbytes for x in self._frozen.values())

    def batches(self, size: int, shuffle: np.random.Generator | None = None) -> Iterator["Batch"]:
        """One pass. The last batch may be smaller."""
        order = shuffle.permutation(len(self)) if shuffle else np.arange(len(self))
        index = torch.from_numpy(order).to(self.device)
        previous = None
        for start in range(0, len(self), size):
            crop = shuffle.spawn(1)[0] if shuffle and self.augment else None
            part = slice(start, start + size)
            batch = Batch(self, self.rows[order[part]], index[part], crop)
            if previous is not None:
                previous.following = batch
                yield previous
            previous = batch
        if previous is not None:
            yield previous

    def memo(self, name: str, compute: Callable[["Batch"], Tensor]) -> Callable[["Batch"], Tensor]:
        """`compute` without gradients, done once per task for each image unless images are cropped.

        `compute` must treat each image on its own, and stay the same for the rest of the task.
        """
        compute = torch.no_grad()(compute)
        if self.augment:
            return compute
        if name not in self._memos:
            self._memos[name] = torch.cat([compute(b) for b in self.batches(INFERENCE_BATCH)])
        return lambda batch: self._memos[name][batch.index]


class Batch:
    """Pixels are read only when asked for: from the device, or in the background a batch ahead."""

    def __init__(
        self, examples: Examples, rows: np.ndarray, index: Tensor, crop: np.random.Generator | None
    ) -> None:
        self.index = index
        self.following: Batch | None = None
        self._examples, self._rows, self._crop = examples, rows, crop
        self._loading: Future[Tensor] | None = None

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def labels(self) -> Tensor:
        return self._examples.labels[self.index]

    @cached_property
    def pixels(self) -> Tensor:
        pixels = self._examples.images.pixels
        if self._crop is None and pixels.held is not None and not pixels.crops(self._rows):
            return pixels.finish(pixels.held[self._examples.device_rows[self.index]])
        loading = self._load()
        if self.following is not None:
            self.following._load()
        return pixels.finish(loading.result())

    def frozen(self, name: str) -> Tensor:
        """One of `Backbone.frozen_features`: from the cache, unless the images are cropped."""
        if self._crop is None:
            return self._examples.frozen(name)[self.index]
        return self._computed[name]

    @cached_property
    def _computed(self) -> dict[str, Tensor]:
        return self._examples.images.backbone.frozen_features(self.pixels)

    def _load(self) -> Future[Tensor]:
        if self._loading is None:
            load = self._examples.images.pixels.load
            self._loading = _LOADER.submit(load, self._rows.tolist(), self._crop)
        return self._loading
