"""The job that tries to recover images from a client's summary (§6.4.2)."""

from pathlib import Path

from pydantic import NonNegativeInt

from fedduet.backbone.jobs import DemoWeights, Weights
from fedduet.core.files import Format
from fedduet.core.job import Job
from fedduet.data.jobs import Data

FORMAT = Format("fedduet-inversion", 3)


class Inversion(Job):
    builder = "fedduet.evaluation.inversion"

    data: Data
    weights: Weights | DemoWeights
    seed: NonNegativeInt
    attacks: tuple[tuple[int, float], ...] = ((16, 0), (16, 10), (1, 0), (1, 10))
    """The images in a summary, and σ. A batch of one shows whether the attack can work at all."""
    steps: tuple[int, ...] = (200, 600, 800, 1000)
    """When the pictures are kept."""

    def output(self, results: Path) -> Path:
        return results / "inversions" / self.key / "pictures.npz"
