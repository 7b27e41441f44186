"""The job that trains and scores one method in one setting with one seed."""

from pathlib import Path
from typing import Any, Literal

from fedduet.backbone.jobs import Anchors, AnyWeights, Features, MixedPrecision
from fedduet.data.jobs import Data, Partition
from fedduet.job import Job

Protocol = Literal["dealt", "full", "matched"]
CHECKPOINT = "checkpoint.npz"


class Run(Job):
    builder = "fedduet.federation.train"

    method: str
    settings: dict[str, Any]
    """Every field of the method's `Settings`, validated."""
    data: Data
    partition: Partition
    """It also holds the number of tasks and clients, and the run's seed."""
    weights: AnyWeights
    features: Features | None = None
    anchors: Anchors | None = None
    evaluation: Protocol = "dealt"
    mixed_precision: MixedPrecision = True

    @property
    def name(self) -> str:
        split = self.partition
        return f"{self.method}/{self.data.name}_{split.scheme}_T{split.tasks}_seed{split.seed}"

    def modules(self) -> tuple[str, ...]:
        return (self.builder, f"fedduet.methods.{self.method}")

    def output(self, results: Path) -> Path:
        return results / "runs" / self.name / self.key / "record.json"


class Models(Job):
    """Each client's final model. A record keeps no weights, so this trains its run anew."""

    builder = "fedduet.federation.saved"

    run: Run

    def inputs(self) -> list[Job]:
        return self.run.inputs()

    def output(self, results: Path) -> Path:
        return results / "models" / self.run.name / self.key / "client0.npz"
