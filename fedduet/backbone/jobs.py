"""The jobs that provide a backbone and what is computed from it once."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from fedduet.core.job import Job
from fedduet.data.jobs import Data
from fedduet.data.protocol import TEST_CROP

CONFIG = "open_clip_config.json"
WEIGHTS = "open_clip_model.safetensors"
MixedPrecision = bool | Literal["always"]
"""Where the towers run in 16 bits: nowhere, on a GPU, or on a CPU as well."""


class Weights(Job):
    """A backbone as an open_clip folder in the store, so that later jobs need no network."""

    builder = "fedduet.backbone.fetch"
    unkeyed = frozenset({"source"})

    source: str
    """NAME:TAG, hf-hub:ID@COMMIT or local-dir:FOLDER."""
    identity: str
    """The source itself, or a folder's checksum."""

    def output(self, results: Path) -> Path:
        return results / "store" / "backbones" / self.key / CONFIG


class DemoWeights(Job):
    """The demo's tiny backbone."""

    builder = "fedduet.backbone.pretrain"

    source: str = "demo"
    steps: PositiveInt = 700

    def output(self, results: Path) -> Path:
        return results / "store" / "pretrained" / self.key / CONFIG


class Pruned(Job):
    """A backbone without the first two and last two blocks of both towers (§6.5.3)."""

    builder = "fedduet.backbone.prune"

    whole: Weights | DemoWeights

    def output(self, results: Path) -> Path:
        return results / "store" / "pruned" / self.key / CONFIG


class OnTowers(Job):
    """A job that runs the towers. In 16 bits it has one key on a GPU and on a CPU."""

    unkeyed = frozenset({"half_on_cpu"})

    mixed_precision: MixedPrecision = True
    half_on_cpu: bool = False

    @property
    def precision(self) -> MixedPrecision:
        return "always" if self.half_on_cpu else self.mixed_precision


class Student(OnTowers):
    """A backbone with fewer blocks, distilled on the training images of `data`."""

    builder = "fedduet.backbone.distil"
    images_per_step: ClassVar[int] = 16

    whole: Weights | DemoWeights
    data: Data
    steps: PositiveInt

    def output(self, results: Path) -> Path:
        return results / "store" / "students" / self.key / CONFIG


AnyWeights = Weights | DemoWeights | Pruned | Student
Compression = Literal["pruned", "student"]


class Features(OnTowers):
    """The frozen image tower's features of every prepared image."""

    builder = "fedduet.backbone.features"

    added = frozenset({"test_only", "crop_tests"})

    data: Data
    weights: AnyWeights
    test_only: bool = False
    """For a method that never trains. The cache then has the store's last rows alone."""
    crop_tests: bool = False
    """Test images get a random crop, as under `protocol: authors`."""

    def keyed(self) -> dict[str, Any]:
        return super().keyed() | TEST_CROP if self.crop_tests else super().keyed()

    @property
    def tower(self) -> str:
        """Caches with the same tower have the same features for the same image."""
        return f"{self.weights.key}-{self.code[:16]}"

    def output(self, results: Path) -> Path:
        return results / "store" / "features" / self.key / "manifest.json"


class Anchors(Job):
    """K-means centroids of word embeddings, for Fed-Duet's prompt pool."""

    builder = "fedduet.backbone.anchors"

    weights: AnyWeights
    clusters: PositiveInt
    seed: NonNegativeInt

    def output(self, results: Path) -> Path:
        return results / "store" / "anchors" / self.key / "anchors.npz"
